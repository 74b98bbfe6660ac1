//! The folder of a model, which is the only place that its external data may come from.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use wavefold_dsl::raw::Outcome;

use crate::proto;

pub(crate) struct Folder {
    /// None for a model that came as bytes.
    model: Option<PathBuf>,
    opened: Mutex<BTreeSet<PathBuf>>,
}

impl Folder {
    pub fn of(model: Option<&Path>) -> Self {
        // It may be read again after the working directory has changed.
        let model = model.map(|model| std::path::absolute(model).unwrap_or_else(|_| model.into()));
        Self { model, opened: Mutex::default() }
    }

    /// The files that have been read.
    pub fn opened(&self) -> Vec<PathBuf> {
        self.opened.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    /// The `wanted` bytes that these entries point to.
    pub fn read(&self, entries: &[proto::Entry], wanted: usize) -> Outcome<Vec<u8>> {
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key: &str| {
            let parse =
                |text: &str| text.parse::<u64>().map_err(|_| format!("its external {key} is `{text}`"));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or("its data is external, but has no location")?;
        let (offset, length) = (number("offset")?.unwrap_or(0), number("length")?);
        // Some writers give a length of 0 for one that follows from the shape.
        if let Some(length) = length.filter(|&length| length != 0 && length != wanted as u64) {
            return Err(format!("its shape needs {wanted} bytes, but its external length is {length}"));
        }

        let unreadable = |error| format!("cannot read its external data `{location}`: {error}");
        let model = self.model.as_deref().ok_or_else(|| {
            format!("its data is in the file `{location}`, so the model must be opened by its path")
        })?;
        let path = Self::find(model, location).map_err(unreadable)?;
        let path =
            path.ok_or_else(|| format!("its external data `{location}` lies outside the model's folder"))?;
        // Opening a pipe would wait for a writer.
        let metadata = path.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(format!("its external data `{location}` is not a plain file"));
        }
        if offset.saturating_add(wanted as u64) > metadata.len() {
            return Err(format!(
                "its external data `{location}` is truncated: it has {} bytes, but {wanted} are needed at offset {offset}",
                metadata.len()
            ));
        }
        let (mut file, mut bytes) = (File::open(&path).map_err(unreadable)?, vec![0; wanted]);
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(unreadable)?;
        self.opened.lock().unwrap_or_else(PoisonError::into_inner).insert(path);
        Ok(bytes)
    }

    /// The file at a location, unless it lies outside. A model that is a link also has the folder that it leads to:
    /// download caches link a model and its data into one folder of blobs.
    fn find(model: &Path, location: &str) -> io::Result<Option<PathBuf>> {
        if !Path::new(location)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Ok(None);
        }
        let named = Path::new(".").join(model.parent().unwrap_or(model)).canonicalize()?;
        let target = model.canonicalize().ok();
        let real = target.as_deref().and_then(Path::parent).unwrap_or(&named);
        let path = named.join(location).canonicalize().or_else(|_| real.join(location).canonicalize())?;
        Ok((path.starts_with(&named) || path.starts_with(real)).then_some(path))
    }
}
