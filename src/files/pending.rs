//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// A file that is not yet in its place. Dropping it leaves no trace.
pub struct Pending {
    path: PathBuf,
    staged: Staged,
}

/// Writes a file's content.
type Content = Box<dyn FnOnce(&File) -> io::Result<()>>;

enum Staged {
    Written {
        draft: Draft,
        target: PathBuf,
    },
    /// For a pipe or a device, which renaming would replace instead of writing through it.
    Deferred(Content),
}

impl Pending {
    /// Any bytes.
    pub fn new(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        Self::written_by(path, Box::new(move |mut file| file.write_all(&bytes)))
    }

    pub(super) fn written_by(path: &Path, content: Content) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            staged: stage(path, content).map_err(|error| unwritable(path, &error))?,
        })
    }

    /// Puts the file in its place.
    pub fn commit(self) -> Result<()> {
        let outcome = match self.staged {
            Staged::Written { draft, target } => draft.persist(&target),
            Staged::Deferred(content) => File::create(&self.path).and_then(|file| content(&file)),
        };
        outcome.map_err(|error| unwritable(&self.path, &error))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::file(path, format!("cannot write it: {error}"))
}

fn stage(path: &Path, content: Content) -> io::Result<Staged> {
    let existing = match fs::metadata(path) {
        Ok(existing) if existing.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        Ok(existing) if !existing.is_file() => return Ok(Staged::Deferred(content)),
        // Renaming asks only the folder's permission, and would replace a file that is protected.
        Ok(existing) => File::options().write(true).open(path).map(|_| Some(existing))?,
        Err(_) => None,
    };
    // A link stays, and what it points to is replaced.
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let draft = Draft::beside(&target)?;
    if let Some(existing) = existing {
        // Some file systems have no permissions to keep.
        _ = draft.file().set_permissions(existing.permissions());
    }
    content(draft.file())?;
    draft.file().sync_all()?;
    Ok(Staged::Written { draft, target })
}

/// A file being written in its target's folder.
enum Draft {
    /// It vanishes with the process, however that ends.
    #[cfg(target_os = "linux")]
    Unnamed(File),
    /// Where the file system has no unnamed files.
    Hidden(NamedTempFile),
}

impl Draft {
    fn beside(target: &Path) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if let Ok(file) = unnamed::create(folder(target)) {
            return Ok(Self::Unnamed(file));
        }
        // Created like any other file: a temporary one would be readable by its owner alone.
        tempfile::Builder::new().make_in(folder(target), |name| File::create_new(name)).map(Self::Hidden)
    }

    fn file(&self) -> &File {
        match self {
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => file,
            Self::Hidden(file) => file.as_file(),
        }
    }

    fn persist(self, target: &Path) -> io::Result<()> {
        match self {
            // A link cannot replace a file, so it gets another name for a moment.
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => {
                let linked =
                    tempfile::Builder::new().make_in(folder(target), |name| unnamed::link(&file, name))?;
                Ok(linked.persist(target)?)
            }
            Self::Hidden(file) => Ok(file.persist(target).map(drop)?),
        }
    }
}

fn folder(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

/// Linux's `O_TMPFILE`.
#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::{self, File};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    pub fn create(folder: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666))?);
        // Without /proc it could never get a name.
        fs::metadata(in_proc(&file)).map(|_| file)
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, in_proc(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn in_proc(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}
