//! Arrays in files: safetensors, `.npy` and `.npz`. A file is read by its content and written by its extension.

mod content;
mod npy;
mod npz;
mod numbers;
mod pending;
mod tensors;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

pub(crate) use self::content::Content;
pub use self::pending::Pending;
pub(crate) use self::tensors::Tensors;
use crate::error::quoted;
use crate::{Array, Arrays, Error, Result};

/// The most that is read of one file, and that its NumPy arrays may take as `f32`.
const MAX_BYTES: u64 = 16 << 30;
const MAX_ARRAYS: usize = 16_384;
const MAX_RANK: usize = 32;
const OTHER_FORMATS: [&str; 15] = [
    "csv", "tsv", "txt", "json", "parquet", "arrow", "xlsx", "h5", "hdf5", "mat", "pt", "pth", "pkl", "onnx",
    "wav",
];

/// Reads every array of a safetensors or `.npz` file, or the one of a `.npy` file under the file's own name.
///
/// Floats of any width are rounded to `f32`. Booleans become 0 and 1, and integers must be within ±2^24, where they
/// stay exact.
pub fn read_arrays(path: impl AsRef<Path>) -> Result<Arrays> {
    let path = path.as_ref();
    let arrays = read(path).and_then(|(content, bytes)| match content {
        Content::Safetensors => Tensors::parse(&bytes)?.arrays(),
        Content::Npz => npz::decode(&bytes),
        Content::Npy => {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Ok(Arrays::from([(name, npy::decode(&bytes[..], &mut { MAX_BYTES })?)]))
        }
        Content::Onnx => {
            Err("this looks like an ONNX graph, but arrays must be safetensors, .npy or .npz".into())
        }
    });
    arrays.map_err(|problem| Error::file(path, problem))
}

/// Reads a `.npy` file, or any other that [`read_arrays`] finds exactly one array in.
pub fn read_array(path: impl AsRef<Path>) -> Result<Array> {
    let arrays = read_arrays(&path)?;
    only(&arrays)
        .cloned()
        .map_err(|found| Error::file(path.as_ref(), format!("expected one array, but {found}")))
}

/// Writes arrays as f32: in NumPy's format if the path ends in `.npz`, or in `.npy` and there is one array, and
/// otherwise as safetensors. A name that promises another format, such as `.csv` or `.pt`, is refused.
/// The file appears whole or not at all.
pub fn write_arrays(path: impl AsRef<Path>, arrays: &Arrays) -> Result<()> {
    Pending::of_arrays(path.as_ref(), arrays)?.commit()
}

/// The same as safetensors, whatever the name.
pub(crate) fn write_safetensors(path: &Path, arrays: &Arrays) -> Result<()> {
    Pending::new(path, tensors::encode(arrays).map_err(|problem| Error::file(path, problem))?)?.commit()
}

fn encode(path: &Path, arrays: &Arrays) -> Result<Vec<u8>, String> {
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("npz") => npz::encode(arrays),
        Some("npy") => only(arrays)
            .map_err(|found| {
                format!("a .npy file holds one array, but {found}; choose one, or write a .npz file")
            })
            .and_then(npy::encode),
        Some(other) if OTHER_FORMATS.contains(&other) => {
            Err(format!("wavefold does not write .{other} files; choose .safetensors, .npz or .npy"))
        }
        _ => tensors::encode(arrays),
    }
}

fn only(arrays: &Arrays) -> Result<&Array, String> {
    match arrays.iter().collect::<Vec<_>>()[..] {
        [(_, array)] => Ok(array),
        [] => Err("there are none".into()),
        ref all => Err(format!("there are {}", quoted(all.iter().map(|(name, _)| name)))),
    }
}

fn check_count(arrays: usize) -> Result<(), String> {
    if arrays > MAX_ARRAYS {
        return Err(format!("its {arrays} arrays are beyond the limit of {MAX_ARRAYS}"));
    }
    Ok(())
}

fn check_rank(rank: usize) -> Result<(), String> {
    if rank > MAX_RANK {
        return Err(format!("its {rank} dimensions are beyond the limit of {MAX_RANK}"));
    }
    Ok(())
}

/// The format and the bytes of a file or a pipe. One in no known format is refused before the rest is read.
pub(crate) fn read(path: &Path) -> Result<(Content, Vec<u8>), String> {
    if path.is_dir() {
        return Err(explain_folder(path));
    }
    let unreadable = |error: io::Error| format!("cannot read it: {error}");
    let (file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
    (&file).take(content::HEAD_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    let content = Content::of(&bytes)?;
    let check = |size: u64| match size > MAX_BYTES {
        true => Err(format!("the file is beyond the limit of {} GiB", MAX_BYTES >> 30)),
        false => Ok(()),
    };
    let size = file.metadata().map_err(unreadable)?.len();
    check(size)?;
    bytes
        .try_reserve_exact(size as usize)
        .map_err(|_| format!("main memory has no room for its {size} bytes"))?;
    // A pipe has no size beforehand.
    file.take(MAX_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    check(bytes.len() as u64)?;
    Ok((content, bytes))
}

fn explain_folder(path: &Path) -> String {
    let files = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_readable = |file: &std::path::PathBuf| {
        file.extension()
            .is_some_and(|end| ["safetensors", "onnx", "npz", "npy"].iter().any(|known| end == *known))
    };
    let mut files: Vec<_> = files.filter(is_readable).collect();
    files.sort();
    match quoted(files.iter().take(5).map(|file| file.display())) {
        names if names.is_empty() => "this is a folder, not a file".into(),
        names => format!("this is a folder, not a file; it holds {names}"),
    }
}
