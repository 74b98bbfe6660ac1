//! Arrays in files: safetensors, `.npy`, `.npz` and PyTorch's checkpoints. A file is read by its content and written by its extension.

pub(crate) mod checkpoint;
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
pub use self::npy::{for_numpy, numpy_dtype};
pub use self::numbers::{array_from_bytes, write_numbers};
pub use self::pending::Pending;
pub(crate) use self::tensors::Tensors;
use crate::error::{quoted, quoted_briefly};
use crate::{Array, Arrays, Error, Result};

/// The tensor that marks a trainer's file, and holds the version of its format.
pub(crate) const TRAINER_VERSION_KEY: &str = "wavefold_trainer_version";

/// The most that is read of one file, and that its NumPy arrays may take in memory.
const MAX_BYTES: u64 = 16 << 30;
const MAX_ARRAYS: usize = 16_384;
const MAX_RANK: usize = 32;
/// Zeros compress a thousandfold, so a small file could otherwise ask for all the memory there is.
const MAX_EXPANSION: u64 = 100;
/// Any file may unpack to this much.
const FREE_BYTES: u64 = 256 << 20;
const OTHER_FORMATS: [&str; 15] = [
    "csv", "tsv", "txt", "json", "parquet", "arrow", "xlsx", "h5", "hdf5", "mat", "pt", "pth", "pkl", "onnx",
    "wav",
];

/// Reads every array of a safetensors, `.npz` or `torch.save` file, or the one of a `.npy` file under the file's own name.
///
/// Each keeps its dtype.
pub fn read_arrays(path: impl AsRef<Path>) -> Result<Arrays> {
    read_chosen(path.as_ref(), Choice::All)
}

/// Reads a `.npy` file, or any other that [`read_arrays`] finds exactly one array in.
pub fn read_array(path: impl AsRef<Path>) -> Result<Array> {
    read_one(path.as_ref(), None)
}

/// A file's array of this name, or else its only one. No other is decoded.
pub fn read_one(path: &Path, name: Option<&str>) -> Result<Array> {
    let arrays = read_chosen(path, Choice::One(name))?;
    Ok(arrays.iter().next().expect("one was chosen").1.clone())
}

fn read_chosen(path: &Path, choice: Choice) -> Result<Arrays> {
    let arrays = read(path).and_then(|(content, bytes)| match content {
        Content::Safetensors => Tensors::parse(&bytes)?.arrays(choice),
        Content::Checkpoint => checkpoint::convert(&bytes, checkpoint::Part::All)?.tensors()?.arrays(choice),
        Content::Npz => npz::decode(&bytes, choice),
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

/// Which of a file's arrays to decode.
#[derive(Clone, Copy)]
enum Choice<'a> {
    All,
    /// That of this name, or else the only one.
    One(Option<&'a str>),
}

impl Choice<'_> {
    fn among<T>(self, mut entries: Vec<T>, name_of: impl Fn(&T) -> &str) -> Result<Vec<T>, String> {
        let Self::One(wanted) = self else { return Ok(entries) };
        let named = entries.iter().position(|entry| Some(name_of(entry)) == wanted);
        if let Some(position) = named.or((entries.len() == 1).then_some(0)) {
            return Ok(vec![entries.swap_remove(position)]);
        }
        let other = wanted.map(|name| format!(", or one named `{name}`")).unwrap_or_default();
        let names =
            if entries.is_empty() { "none".into() } else { quoted_briefly(entries.iter().map(name_of)) };
        Err(format!("expected one array{other}, but it holds {names}"))
    }
}

/// Writes arrays in NumPy's format if the path ends in `.npz`, or in `.npy` and there is one array, and otherwise as
/// safetensors. A name that promises another format, such as `.csv` or `.pt`, is refused.
///
/// Each array keeps its dtype, except that NumPy has no `bf16` and gets the same numbers as `f32`. The file appears whole
/// or not at all.
pub fn write_arrays(path: impl AsRef<Path>, arrays: &Arrays) -> Result<()> {
    stage_arrays(path.as_ref(), arrays)?.commit()
}

/// The same, until the file is committed.
pub fn stage_arrays(path: &Path, arrays: &Arrays) -> Result<Pending> {
    let format = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("npz") => Format::Npz,
        Some("npy") => Format::Npy,
        Some(other) if OTHER_FORMATS.contains(&other) => {
            let problem =
                format!("wavefold does not write .{other} files; choose .safetensors, .npz or .npy");
            return Err(Error::file(path, problem));
        }
        _ => Format::Safetensors,
    };
    format.stage(path, arrays)
}

/// Writes safetensors, whatever the name.
pub(crate) fn write_safetensors(path: &Path, arrays: &Arrays) -> Result<()> {
    Format::Safetensors.stage(path, arrays)?.commit()
}

/// A format that can be written.
#[derive(Clone, Copy)]
enum Format {
    Safetensors,
    Npy,
    Npz,
}

impl Format {
    fn stage(self, path: &Path, arrays: &Arrays) -> Result<Pending> {
        self.check(arrays).map_err(|problem| Error::file(path, problem))?;
        // The clone shares the numbers.
        let arrays = arrays.clone();
        let content = move |mut file: &File| match self {
            Self::Safetensors => tensors::write(&arrays, &mut file),
            Self::Npy => arrays.iter().try_for_each(|(_, array)| npy::write(array, &mut file)),
            Self::Npz => npz::write(&arrays, file),
        };
        Pending::written_by(path, Box::new(content))
    }

    /// Refuses what the format cannot hold, before a pipe has been given any of it.
    fn check(self, arrays: &Arrays) -> Result<(), String> {
        match self {
            Self::Safetensors => tensors::check(arrays),
            Self::Npy if arrays.len() != 1 => {
                let names = quoted_briefly(arrays.iter().map(|(name, _)| name));
                let found = if names.is_empty() { "none" } else { &names };
                Err(format!(
                    "a .npy file holds one array, but there are {found}; choose one, or write a .npz file"
                ))
            }
            Self::Npy | Self::Npz => arrays.iter().try_for_each(|(_, array)| check_rank(array.shape().len())),
        }
    }
}

fn most_unpacked(file: &[u8]) -> u64 {
    FREE_BYTES.max(MAX_EXPANSION * file.len() as u64)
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
    let file = File::open(path).map_err(unreadable)?;
    read_from(&file, file.metadata().map_err(unreadable)?.len())
}

fn unreadable(error: io::Error) -> String {
    format!("cannot read it: {error}")
}

/// The same from anywhere. `size` is what it is known to hold.
pub(crate) fn read_from(mut file: impl Read, size: u64) -> Result<(Content, Vec<u8>), String> {
    let mut bytes = Vec::new();
    file.by_ref().take(content::HEAD_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    let content = Content::of(&bytes)?;
    let check = |size: u64| match size > MAX_BYTES {
        true => Err(format!("the file is beyond the limit of {} GiB", MAX_BYTES >> 30)),
        false => Ok(()),
    };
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
        file.extension().is_some_and(|end| {
            ["safetensors", "onnx", "npz", "npy", "pt", "pth", "ckpt"].iter().any(|known| end == *known)
        })
    };
    let mut files: Vec<_> = files.filter(is_readable).collect();
    files.sort();
    match quoted(files.iter().take(5).map(|file| file.display())) {
        names if names.is_empty() => "this is a folder, not a file".into(),
        names => format!("this is a folder, not a file; it holds {names}"),
    }
}
