//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Arrays, Error, Result};

/// A file that has been written under another name. Dropping it leaves no trace.
pub struct Pending {
    path: PathBuf,
    content: Staged,
}

enum Staged {
    Beside {
        file: NamedTempFile,
        target: PathBuf,
    },
    /// For a pipe or a device, which renaming would replace instead of writing through it.
    InMemory(Vec<u8>),
}

impl Pending {
    /// Arrays, in the format that [`write_arrays`](crate::write_arrays) chooses for the path.
    pub fn of_arrays(path: &Path, arrays: &Arrays) -> Result<Self> {
        Self::new(path, super::encode(path, arrays).map_err(|problem| Error::file(path, problem))?)
    }

    /// Any bytes.
    pub fn new(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        Ok(Self { path: path.into(), content: stage(path, bytes).map_err(|error| unwritable(path, &error))? })
    }

    /// Puts the file in its place.
    pub fn commit(self) -> Result<()> {
        let outcome = match self.content {
            Staged::Beside { file, target } => file.persist(target).map(drop).map_err(io::Error::from),
            Staged::InMemory(bytes) => fs::write(&self.path, bytes),
        };
        outcome.map_err(|error| unwritable(&self.path, &error))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::file(path, format!("cannot write it: {error}"))
}

fn stage(path: &Path, bytes: Vec<u8>) -> io::Result<Staged> {
    let existing = match fs::metadata(path) {
        Ok(existing) if existing.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        Ok(existing) if !existing.is_file() => return Ok(Staged::InMemory(bytes)),
        // Renaming asks only the folder's permission, and would replace a file that is protected.
        Ok(existing) => File::options().write(true).open(path).map(|_| Some(existing))?,
        Err(_) => None,
    };
    // A link stays, and what it points to is replaced.
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    // Created like any other file: a temporary one would be readable by its owner alone.
    let mut file = tempfile::Builder::new()
        .make_in(target.parent().unwrap_or(&target), |name| File::create_new(name))?;
    if let Some(existing) = existing {
        // Some file systems have no permissions to keep.
        _ = file.as_file().set_permissions(existing.permissions());
    }
    file.as_file_mut().write_all(&bytes)?;
    file.as_file().sync_all()?;
    Ok(Staged::Beside { file, target })
}
