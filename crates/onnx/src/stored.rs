//! The constants of a file: their element types, and their numbers, inside it or in a file beside it.

use half::{bf16, f16};
use wavefold_dsl::element_count;
use wavefold_dsl::raw::Outcome;
use wavefold_ir::{DType, Scalar};

use crate::context::Context;
use crate::known::{Known, Numbers};
use crate::limits::MOST_RANK;
use crate::proto;

const EXTERNAL: i32 = 1;

/// The element type that `TensorProto.DataType` numbers so.
pub(crate) fn dtype_numbered(code: i64) -> Outcome<DType> {
    let refuse = |what: &str| Err(format!("elements of type {code} ({what}) are not supported"));
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::Bf16,
        8 => return refuse("string"),
        14 | 15 => return refuse("complex"),
        17..=26 => return refuse("a format of 8 bits or fewer"),
        _ => return refuse("unknown"),
    })
}

/// The numbers that have these bits.
fn from_bits(dtype: DType, words: impl Iterator<Item = u64>) -> Numbers {
    let scalar = |word: u64| -> Scalar {
        match dtype {
            DType::F16 => f16::from_bits(word as u16).to_f64().into(),
            DType::Bf16 => bf16::from_bits(word as u16).to_f64().into(),
            DType::F32 => f64::from(f32::from_bits(word as u32)).into(),
            DType::F64 => f64::from_bits(word).into(),
            DType::Bool => (word != 0).into(),
            _ => dtype.wrap(word as i64).into(),
        }
    };
    Numbers::of_scalars(dtype, words.map(scalar))
}

fn from_bytes(dtype: DType, bytes: &[u8]) -> Numbers {
    let word = |chunk: &[u8]| chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    from_bits(dtype, bytes.chunks_exact(dtype.bytes()).map(word))
}

impl Context<'_> {
    /// A stored tensor, which `name` calls for.
    pub fn read(&self, name: &str, tensor: &proto::Tensor) -> Outcome<Known> {
        self.read_unnamed(tensor)
            .map(|known| known.named(name))
            .map_err(|problem| format!("tensor `{name}`: {problem}"))
    }

    fn read_unnamed(&self, tensor: &proto::Tensor) -> Outcome<Known> {
        let dtype = dtype_numbered(tensor.data_type.into())?;
        if tensor.dims.len() > MOST_RANK {
            return Err(format!("its rank is beyond the limit of {MOST_RANK}"));
        }
        let shape: Result<Vec<_>, _> = tensor.dims.iter().map(|&length| usize::try_from(length)).collect();
        let shape = shape.map_err(|_| format!("its shape {:?} has a negative dimension", tensor.dims))?;
        let count = element_count(&shape);
        self.store(count.saturating_mul(dtype.words()))?;
        let holds = |found: usize, wanted: usize, what: &str| match found == wanted {
            true => Ok(()),
            false => Err(format!("its shape {shape:?} needs {wanted} {what}, but it holds {found}")),
        };
        let listed = |words: &mut dyn ExactSizeIterator<Item = u64>| {
            holds(words.len(), count, "numbers").map(|()| from_bits(dtype, words))
        };
        let numbers = match dtype {
            _ if tensor.data_location == EXTERNAL => {
                from_bytes(dtype, &self.folder.read(&tensor.external_data, count * dtype.bytes())?)
            }
            _ if !tensor.raw_data.is_empty() => {
                holds(tensor.raw_data.len(), count * dtype.bytes(), "bytes")?;
                from_bytes(dtype, &tensor.raw_data)
            }
            DType::F32 => listed(&mut tensor.float_data.iter().map(|x| x.to_bits().into()))?,
            DType::F64 => listed(&mut tensor.double_data.iter().map(|x| x.to_bits()))?,
            DType::I64 => listed(&mut tensor.int64_data.iter().map(|&x| x as u64))?,
            DType::U32 | DType::U64 => listed(&mut tensor.uint64_data.iter().copied())?,
            _ => listed(&mut tensor.int32_data.iter().map(|&x| x as u64))?,
        };
        Ok(Known::new(shape, dtype, numbers))
    }
}
