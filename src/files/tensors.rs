//! The safetensors format.

use std::collections::HashMap;
use std::io::{self, Write};

use safetensors::tensor::{Metadata as Header, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::numbers::{self, Number};
use super::{Choice, check_count, check_rank};
use crate::array::Metadata;
use crate::{Array, Arrays};

/// The key that the format keeps for itself.
const METADATA_KEY: &str = "__metadata__";
/// wavefold's entry under that key: a JSON object of strings. Several entries would be written in a random order.
const OWN_ENTRY: &str = "wavefold";
/// Room for about 150 000 tensors.
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// The tensors of a safetensors file, not yet decoded.
pub(crate) struct Tensors<'a> {
    file: SafeTensors<'a>,
    pub metadata: Metadata,
}

impl<'a> Tensors<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let header = bytes.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        if header > MAX_HEADER_BYTES {
            let limit = MAX_HEADER_BYTES >> 20;
            return Err(format!(
                "its header of {header} bytes is corrupt, or beyond the limit of {limit} MiB"
            ));
        }
        let corrupt =
            |error: SafeTensorError| format!("the safetensors file is truncated or corrupt ({error})");
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(corrupt)?;
        let own = header.metadata().as_ref().and_then(|entries| entries.get(OWN_ENTRY));
        let metadata = serde_json::from_str(own.map_or("{}", String::as_str))
            .map_err(|error| format!("its `{OWN_ENTRY}` metadata is corrupt ({error})"))?;
        Ok(Self { file: SafeTensors::deserialize(bytes).map_err(corrupt)?, metadata })
    }

    pub fn names(&self) -> Vec<&str> {
        self.file.names()
    }

    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.file.tensor(name).ok().map(|tensor| tensor.shape().into())
    }

    /// A tensor that must not be stored as integers, which would be quantised and mean nothing without a scale.
    pub fn floats(&self, name: &str) -> Result<Array, String> {
        self.decode(name, Number::is_float, "a weight must be F16, BF16, F32 or F64")
    }

    /// The chosen tensors, in order of name.
    pub(super) fn arrays(&self, choice: Choice) -> Result<Arrays, String> {
        let mut names = self.names();
        names.sort_unstable();
        let names = choice.among(names, |name| name)?;
        check_count(names.len())?;
        let rule = "only F16, BF16, F32, F64, integers and booleans are read";
        let arrays = names.into_iter().map(|name| Ok((name, self.decode(name, |_| true, rule)?)));
        Ok(arrays.collect::<Result<Arrays, String>>()?.with_metadata(self.metadata.clone()))
    }

    fn decode(&self, name: &str, accepts: fn(Number) -> bool, rule: &str) -> Result<Array, String> {
        let tensor = self.file.tensor(name).map_err(|error| error.to_string())?;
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

/// Refuses what the format cannot hold.
pub(super) fn check(arrays: &Arrays) -> Result<(), String> {
    match arrays.get(METADATA_KEY) {
        Some(_) => Err(format!("safetensors does not allow a tensor named `{METADATA_KEY}`")),
        None => Ok(()),
    }
}

/// The crate's own writers want each tensor as bytes, and either a path or room for the whole file.
pub(super) fn write(arrays: &Arrays, file: &mut impl Write) -> io::Result<()> {
    let mut end = 0;
    let tensors = arrays.iter().map(|(name, array)| {
        let start = end;
        end += size_of_val(array.data());
        (
            name.into(),
            TensorInfo { dtype: Dtype::F32, shape: array.shape().into(), data_offsets: (start, end) },
        )
    });
    let own = serde_json::to_string(&arrays.metadata)?;
    let entries = (!arrays.metadata.is_empty()).then(|| HashMap::from([(OWN_ENTRY.into(), own)]));
    let mut header = serde_json::to_vec(&Header::new(entries, tensors.collect()).map_err(io::Error::other)?)?;
    // Readers that map the file expect aligned numbers.
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    arrays.iter().try_for_each(|(_, array)| numbers::write(array.data(), file))
}
