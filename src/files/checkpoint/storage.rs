//! The two layouts of a checkpoint, and the tensors that its pickle describes as views of storages.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::Cursor;

use safetensors::{Dtype, View};
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use crate::files::MAX_RANK;

const CORRUPT: &str = "the `torch.save` checkpoint is truncated or corrupt";
/// What the layout of PyTorch before 1.6 starts with, after the protocol: a pickled number.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub(super) struct Checkpoint<'a> {
    pub pickle: Pickle<'a>,
    storages: HashMap<String, &'a [u8]>,
}

impl<'a> Checkpoint<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        if bytes.starts_with(b"PK") { Self::from_archive(bytes) } else { Self::from_stream(bytes) }
    }

    /// A zip archive of one folder, with `data.pkl` and a file for each storage.
    fn from_archive(bytes: &'a [u8]) -> Result<Self, String> {
        let corrupt = |error| {
            format!("the zip archive, such as `torch.save` writes, is truncated or corrupt ({error})")
        };
        let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(corrupt)?;
        let (mut pickle, mut storages) = (None, HashMap::new());
        for index in 0..archive.len() {
            let member = archive.by_index_raw(index).map_err(corrupt)?;
            let content = || {
                if member.compression() != CompressionMethod::Stored {
                    return Err("the checkpoint has been compressed; use it as `torch.save` wrote it");
                }
                let rest = member.data_start().and_then(|start| bytes.get(start as usize..));
                rest.and_then(|rest| rest.get(..member.size() as usize)).ok_or(CORRUPT)
            };
            let name = String::from_utf8_lossy(member.name_raw());
            match name.split('/').collect::<Vec<_>>()[..] {
                [_, "data.pkl"] => pickle = Some(content()?),
                [_, "data", key] => drop(storages.insert(key.to_owned(), content()?)),
                [_, "byteorder"] if content()? != b"little" => {
                    return Err("the checkpoint is big-endian".into());
                }
                _ => {}
            }
        }
        let mut pickle =
            pickle.ok_or("this zip archive is neither an .npz file nor a checkpoint of `torch.save`")?;
        Ok(Self { pickle: Pickle::read(&mut pickle)?, storages })
    }

    /// Three pickles of versions, that of the object, that of the storages' keys, and then the storages.
    fn from_stream(mut bytes: &'a [u8]) -> Result<Self, String> {
        if !bytes.windows(MAGIC.len()).take(16).any(|window| window == MAGIC) {
            return Err(
                "this is a pickle, but not a checkpoint of `torch.save`, and only Python can read it".into(),
            );
        }
        for _ in 0..3 {
            Pickle::read(&mut bytes)?;
        }
        let (pickle, keys) = (Pickle::read(&mut bytes)?, Pickle::read(&mut bytes)?);
        let described = pickle.persistent().filter_map(|id| storage(&pickle, id));
        let classes: HashMap<_, _> = described.map(|Storage { key, class }| (key, class)).collect();
        let storages = keys.list(keys.root).ok_or(CORRUPT)?.iter().map(|&key| {
            let (key, count) = (keys.text(key)?, bytes.split_off(..8)?.first_chunk()?);
            let size = usize::try_from(u64::from_le_bytes(*count))
                .ok()?
                .checked_mul(element_bytes(classes.get(key)?)?)?;
            Some((key.to_owned(), bytes.split_off(..size)?))
        });
        Ok(Self { storages: storages.collect::<Option<_>>().ok_or(CORRUPT)?, pickle })
    }

    /// The function that makes an object, and its arguments.
    pub fn call(&self, id: Id) -> Option<(&'a str, &'a str, &[Id])> {
        let &Object::Call { function, arguments } = self.pickle.get(id) else { return None };
        self.applied(function, arguments)
    }

    fn applied(&self, function: Id, arguments: Id) -> Option<(&'a str, &'a str, &[Id])> {
        let &Object::Global { module, name } = self.pickle.get(function) else { return None };
        Some((module, name, self.pickle.list(arguments)?))
    }

    /// Whether an object is a tensor of any kind.
    pub fn is_tensor(&self, id: Id) -> bool {
        self.call(id)
            .is_some_and(|(module, name, _)| module.starts_with("torch.") && name.starts_with("_rebuild"))
    }

    /// None unless it is a dense tensor of plain numbers that lies within its storage.
    pub fn tensor(&self, id: Id) -> Option<Strided<'a>> {
        let pickle = &self.pickle;
        let (_, function, arguments) = match self.call(id)? {
            (_, "_rebuild_parameter" | "_rebuild_parameter_with_state", &[data, ..]) => self.call(data)?,
            // A tensor with attributes of Python's.
            (_, "_rebuild_from_type_v2", &[function, _, arguments, _]) => {
                self.applied(function, arguments)?
            }
            call => call,
        };
        // A seventh argument would say that the numbers are to be negated.
        let ("_rebuild_tensor_v2", &[described, offset, shape, strides, _, _]) = (function, arguments) else {
            return None;
        };
        let &Object::Persistent(described) = pickle.get(described) else { return None };
        let Storage { key, class } = storage(pickle, described)?;
        let dtype = dtype(class)?;
        let counts = |id| -> Option<Vec<_>> {
            pickle
                .list(id)
                .filter(|list| list.len() <= MAX_RANK)?
                .iter()
                .map(|&id| pickle.count(id))
                .collect()
        };
        let (shape, strides, width) = (counts(shape)?, counts(strides)?, dtype.bitsize() / 8);
        let size = shape.iter().try_fold(width, |size, &length| size.checked_mul(length))?;
        let reach = |last: usize, (&length, &stride): (&usize, &usize)| {
            last.checked_add(length.saturating_sub(1).checked_mul(stride)?)
        };
        let span = shape.iter().zip(&strides).try_fold(1, reach)?.checked_mul(width)?;
        let start = pickle.count(offset)?.checked_mul(width)?;
        let bytes = if size == 0 { &[] } else { self.storages.get(key)?.get(start..)?.get(..span)? };
        (shape.len() == strides.len()).then_some(Strided { dtype, shape, strides, size, bytes })
    }
}

struct Storage<'a> {
    key: &'a str,
    /// The start of its class's name, such as `Float`.
    class: &'a str,
}

/// The storage that an object describes.
fn storage<'a>(pickle: &Pickle<'a>, id: Id) -> Option<Storage<'a>> {
    let (&[_, class, key, _, _], view) = pickle.list(id)?.split_first_chunk()?;
    let &Object::Global { name, .. } = pickle.get(class) else { return None };
    let storage = Storage { key: pickle.text(key)?, class: name.strip_suffix("Storage")? };
    // The first releases could store a part of another storage.
    view.iter().all(|&id| pickle.list(id).is_none()).then_some(storage)
}

/// That of a class of storage whose numbers are read.
fn dtype(class: &str) -> Option<Dtype> {
    Some(match class {
        "Bool" => Dtype::BOOL,
        "Byte" => Dtype::U8,
        "Char" => Dtype::I8,
        "Short" => Dtype::I16,
        "Int" => Dtype::I32,
        "Long" => Dtype::I64,
        "Half" => Dtype::F16,
        "BFloat16" => Dtype::BF16,
        "Float" => Dtype::F32,
        "Double" => Dtype::F64,
        _ => return None,
    })
}

/// In the old layout, even a storage that is not read must be measured to find the next.
fn element_bytes(class: &str) -> Option<usize> {
    match class {
        "Untyped" | "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => Some(1),
        "QInt32" => Some(4),
        "ComplexFloat" => Some(8),
        "ComplexDouble" => Some(16),
        _ => Some(dtype(class)?.bitsize() / 8),
    }
}

/// A tensor that may skip, repeat or reorder the numbers of its storage.
pub(super) struct Strided<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    strides: Vec<usize>,
    /// In bytes, once it is dense.
    size: usize,
    /// From its first number to its last.
    bytes: &'a [u8],
}

impl View for Strided<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data_len(&self) -> usize {
        self.size
    }

    fn data(&self) -> Cow<'_, [u8]> {
        if self.size == 0 {
            return Cow::Borrowed(&[]);
        }
        // The innermost axes that are dense already are copied as one run.
        let width = self.dtype.bitsize() / 8;
        let mut axes =
            self.shape.iter().zip(&self.strides).rev().filter(|(length, _)| **length > 1).peekable();
        let mut run = width;
        while let Some((length, _)) = axes.next_if(|(_, stride)| **stride * width == run) {
            run *= length;
        }
        let mut dense = Vec::with_capacity(self.size);
        for mut index in 0..self.size / run {
            let mut start = 0;
            for (length, stride) in axes.clone() {
                start += index % length * stride * width;
                index /= length;
            }
            dense.extend_from_slice(&self.bytes[start..start + run]);
        }
        dense.into()
    }
}
