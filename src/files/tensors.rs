//! The safetensors format.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::numbers::Number;
use super::{check_count, check_rank};
use crate::{Array, Arrays};

/// The key that the format keeps for itself.
const METADATA_KEY: &str = "__metadata__";
/// Room for about 150 000 tensors.
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// The tensors of a safetensors file, not yet decoded.
pub(crate) struct Tensors<'a>(SafeTensors<'a>);

impl<'a> Tensors<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let header = bytes.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        if header > MAX_HEADER_BYTES {
            let limit = MAX_HEADER_BYTES >> 20;
            return Err(format!(
                "its header of {header} bytes is corrupt, or beyond the limit of {limit} MiB"
            ));
        }
        let file = SafeTensors::deserialize(bytes);
        file.map(Self).map_err(|error| format!("the safetensors file is truncated or corrupt ({error})"))
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.names()
    }

    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.0.tensor(name).ok().map(|tensor| tensor.shape().into())
    }

    /// A tensor that must not be stored as integers, which would be quantised and mean nothing without a scale.
    pub fn floats(&self, name: &str) -> Result<Array, String> {
        self.decode(name, Number::is_float, "a weight must be F16, BF16, F32 or F64")
    }

    /// Every tensor, in order of name.
    pub fn arrays(&self) -> Result<Arrays, String> {
        let mut names = self.names();
        check_count(names.len())?;
        names.sort_unstable();
        let rule = "only F16, BF16, F32, F64, integers and booleans are read";
        names.into_iter().map(|name| Ok((name, self.decode(name, |_| true, rule)?))).collect()
    }

    fn decode(&self, name: &str, accepts: fn(Number) -> bool, rule: &str) -> Result<Array, String> {
        let tensor = self.0.tensor(name).map_err(|error| error.to_string())?;
        let Some(number) = number(tensor.dtype()).filter(|&number| accepts(number)) else {
            return Err(format!("tensor `{name}` is stored as {}; {rule}", tensor.dtype()));
        };
        let data = check_rank(tensor.shape().len()).and_then(|()| number.decode(tensor.data()));
        let array = data.and_then(|data| Array::new(tensor.shape(), data).map_err(|error| error.to_string()));
        array.map_err(|problem| format!("tensor `{name}`: {problem}"))
    }
}

fn number(dtype: Dtype) -> Option<Number> {
    Some(match dtype {
        Dtype::F16 => Number::F16,
        Dtype::BF16 => Number::Bf16,
        Dtype::F32 => Number::F32,
        Dtype::F64 => Number::F64,
        Dtype::BOOL => Number::Bool,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Number::Signed(dtype.bitsize() / 8),
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Number::Unsigned(dtype.bitsize() / 8),
        _ => return None,
    })
}

pub(super) fn encode(arrays: &Arrays) -> Result<Vec<u8>, String> {
    if arrays.get(METADATA_KEY).is_some() {
        return Err(format!("safetensors does not allow a tensor named `{METADATA_KEY}`"));
    }
    let data: Vec<_> = arrays.iter().map(|(_, array)| array.to_le_bytes()).collect();
    let views = arrays.iter().zip(&data).map(|((name, array), bytes)| {
        Ok((name, TensorView::new(Dtype::F32, array.shape().to_vec(), bytes)?))
    });
    let views: Result<Vec<_>, SafeTensorError> = views.collect();
    views.and_then(|views| safetensors::serialize(views, None)).map_err(|error| error.to_string())
}
