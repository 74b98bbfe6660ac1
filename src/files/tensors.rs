//! The safetensors format.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};

use safetensors::tensor::{Metadata as Header, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::numbers::{array_from_bytes, write_numbers};
use super::{Choice, check_count, check_rank};
use crate::array::Metadata;
use crate::{Array, Arrays, DType};

/// The key that the format keeps for itself.
const METADATA_KEY: &str = "__metadata__";
/// wavefold's entry under that key: a JSON object of strings. Several entries would be written in a random order.
const OWN_ENTRY: &str = "wavefold";
/// Room for about 150 000 tensors.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const DTYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::U16, Dtype::U16),
    (DType::I16, Dtype::I16),
    (DType::U32, Dtype::U32),
    (DType::I32, Dtype::I32),
    (DType::U64, Dtype::U64),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// The tensors of a safetensors file, not yet decoded.
pub(crate) struct Tensors<'a> {
    file: SafeTensors<'a>,
    /// The names of further tensors, which the checkpoint that it was made from holds in some other form.
    unreadable: BTreeSet<String>,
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
        let file = SafeTensors::deserialize(bytes).map_err(corrupt)?;
        Ok(Self { file, unreadable: BTreeSet::new(), metadata })
    }

    pub(super) fn with_unreadable(self, unreadable: BTreeSet<String>) -> Self {
        Self { unreadable, ..self }
    }

    /// Fails if a tensor is there, but cannot be read.
    pub fn check_readable(&self, name: &str) -> Result<(), String> {
        match self.unreadable.contains(name) {
            true => Err(format!(
                "tensor `{name}` is corrupt, or of a kind that is not read, such as sparse, quantised or complex"
            )),
            false => Ok(()),
        }
    }

    pub fn names(&self) -> Vec<&str> {
        self.file.names().into_iter().chain(self.unreadable.iter().map(String::as_str)).collect()
    }

    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.file.tensor(name).ok().map(|tensor| tensor.shape().into())
    }

    /// A tensor as `f32`. It must not be stored as integers, which would be quantised and mean nothing without a scale.
    pub fn floats(&self, name: &str) -> Result<Array, String> {
        let stored = self.decode(name, DType::is_float, "a weight must be F16, BF16, F32 or F64")?;
        stored.converted(DType::F32).map_err(|problem| format!("tensor `{name}`: {problem}"))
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

    fn decode(&self, name: &str, accepts: fn(DType) -> bool, rule: &str) -> Result<Array, String> {
        self.check_readable(name)?;
        let tensor = self.file.tensor(name).map_err(|error| error.to_string())?;
        let known = DTYPES.iter().find(|&&(dtype, stored)| stored == tensor.dtype() && accepts(dtype));
        let Some(&(dtype, _)) = known else {
            return Err(format!("tensor `{name}` is stored as {}; {rule}", tensor.dtype()));
        };
        let array = check_rank(tensor.shape().len()).and_then(|()| {
            array_from_bytes(tensor.shape().into(), dtype, tensor.data()).map_err(|error| error.to_string())
        });
        array.map_err(|problem| format!("tensor `{name}`: {problem}"))
    }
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
    // With the widest first, every tensor is aligned and there are no gaps, which the format forbids.
    let mut ordered: Vec<_> = arrays.iter().collect();
    ordered.sort_by_key(|(_, array)| Reverse(array.dtype().bytes()));
    let mut end = 0;
    let tensors = ordered.iter().map(|&(name, array)| {
        let start = end;
        end += array.held().len() * array.dtype().bytes();
        let &(_, dtype) = DTYPES.iter().find(|(dtype, _)| *dtype == array.dtype()).expect("all are listed");
        (name.into(), TensorInfo { dtype, shape: array.shape().into(), data_offsets: (start, end) })
    });
    let own = serde_json::to_string(&arrays.metadata)?;
    let entries = (!arrays.metadata.is_empty()).then(|| HashMap::from([(OWN_ENTRY.into(), own)]));
    let mut header = serde_json::to_vec(&Header::new(entries, tensors.collect()).map_err(io::Error::other)?)?;
    // Readers that map the file expect aligned numbers.
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    ordered.iter().try_for_each(|(_, array)| write_numbers(array, file))
}
