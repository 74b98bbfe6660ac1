//! The constants of a file: their element types, and their numbers, inside it or in a file beside it.

use half::{bf16, f16};
use wavefold_dsl::element_count;
use wavefold_dsl::raw::Outcome;

use crate::context::Context;
use crate::kind::Kind;
use crate::known::{Known, Numbers};
use crate::limits::{INTEGER_COST, MOST_RANK};
use crate::proto;
use crate::size::Size;

const EXTERNAL: i32 = 1;

/// An element type that can be read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Element {
    F16,
    Bf16,
    F32,
    F64,
    Signed { bytes: usize },
    Unsigned { bytes: usize },
    Bool,
}

impl Element {
    /// The type that `TensorProto.DataType` numbers so.
    pub fn numbered(code: i64) -> Outcome<Self> {
        let refuse = |what: &str| Err(format!("elements of type {code} ({what}) are not supported"));
        Ok(match code {
            1 => Self::F32,
            2 => Self::Unsigned { bytes: 1 },
            3 => Self::Signed { bytes: 1 },
            4 => Self::Unsigned { bytes: 2 },
            5 => Self::Signed { bytes: 2 },
            6 => Self::Signed { bytes: 4 },
            7 => Self::Signed { bytes: 8 },
            9 => Self::Bool,
            10 => Self::F16,
            11 => Self::F64,
            12 => Self::Unsigned { bytes: 4 },
            13 => Self::Unsigned { bytes: 8 },
            16 => Self::Bf16,
            8 => return refuse("string"),
            14 | 15 => return refuse("complex"),
            17..=26 => return refuse("a format of 8 bits or fewer"),
            _ => return refuse("unknown"),
        })
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::F16 | Self::Bf16 | Self::F32 | Self::F64 => Kind::Float,
            Self::Signed { .. } | Self::Unsigned { .. } => Kind::Integer,
            Self::Bool => Kind::Bool,
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Signed { bytes } | Self::Unsigned { bytes } => bytes,
        }
    }

    /// The numbers that have these bits.
    fn numbers(self, words: impl Iterator<Item = u64>) -> Numbers {
        let unused = 64 - 8 * self.bytes();
        match self {
            Self::F16 => words.map(|word| f16::from_bits(word as u16).to_f32()).collect(),
            Self::Bf16 => words.map(|word| bf16::from_bits(word as u16).to_f32()).collect(),
            Self::F32 => words.map(|word| f32::from_bits(word as u32)).collect(),
            Self::F64 => words.map(|word| f64::from_bits(word) as f32).collect(),
            Self::Signed { .. } => words.map(|word| Size::from((word << unused) as i64 >> unused)).collect(),
            Self::Unsigned { .. } => words.map(|word| Size::from(word.min(i64::MAX as u64) as i64)).collect(),
            Self::Bool => words.map(|word| Size::from(i64::from(word != 0))).collect(),
        }
    }

    fn decode(self, bytes: &[u8]) -> Numbers {
        let word = |chunk: &[u8]| chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        self.numbers(bytes.chunks_exact(self.bytes()).map(word))
    }
}

impl Context<'_> {
    /// A stored tensor, which `name` calls for.
    pub fn read(&self, name: &str, tensor: &proto::Tensor) -> Outcome<Known> {
        self.read_unnamed(tensor)
            .map(|known| known.named(name))
            .map_err(|problem| format!("tensor `{name}`: {problem}"))
    }

    fn read_unnamed(&self, tensor: &proto::Tensor) -> Outcome<Known> {
        let element = Element::numbered(tensor.data_type.into())?;
        if tensor.dims.len() > MOST_RANK {
            return Err(format!("its rank is beyond the limit of {MOST_RANK}"));
        }
        let shape: Result<Vec<_>, _> = tensor.dims.iter().map(|&length| usize::try_from(length)).collect();
        let shape = shape.map_err(|_| format!("its shape {:?} has a negative dimension", tensor.dims))?;
        let count = element_count(&shape);
        self.store(count.saturating_mul(if element.kind() == Kind::Float { 1 } else { INTEGER_COST }))?;
        let holds = |found: usize, wanted: usize, what: &str| match found == wanted {
            true => Ok(()),
            false => Err(format!("its shape {shape:?} needs {wanted} {what}, but it holds {found}")),
        };
        let listed = |words: &mut dyn ExactSizeIterator<Item = u64>| {
            holds(words.len(), count, "numbers").map(|()| element.numbers(words))
        };
        let numbers = match element {
            _ if tensor.data_location == EXTERNAL => {
                element.decode(&self.folder.read(&tensor.external_data, count * element.bytes())?)
            }
            _ if !tensor.raw_data.is_empty() => {
                holds(tensor.raw_data.len(), count * element.bytes(), "bytes")?;
                element.decode(&tensor.raw_data)
            }
            Element::F32 => listed(&mut tensor.float_data.iter().map(|x| x.to_bits().into()))?,
            Element::F64 => listed(&mut tensor.double_data.iter().map(|x| x.to_bits()))?,
            Element::Signed { bytes: 8 } => listed(&mut tensor.int64_data.iter().map(|&x| x as u64))?,
            Element::Unsigned { bytes: 4 | 8 } => listed(&mut tensor.uint64_data.iter().copied())?,
            _ => listed(&mut tensor.int32_data.iter().map(|&x| x as u64))?,
        };
        Ok(Known::new(shape, element.kind(), numbers))
    }
}
