//! Tells what a file is from its first bytes.

/// Enough bytes to tell by.
pub(super) const HEAD_BYTES: u64 = 1024;

/// A format that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Safetensors,
    Onnx,
    Npy,
    Npz,
    /// Of `torch.save`.
    Checkpoint,
}

impl Content {
    /// The format of a file that starts with `head`, or else what the file is and what to do about it.
    pub(super) fn of(head: &[u8]) -> Result<Self, String> {
        match head {
            [] => Err("the file is empty".into()),
            // The length of a JSON object, and the object. The length's first bytes can look like anything below.
            [_, _, _, _, _, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Ok(Self::Npy),
            [b'P', b'K', 5, 6, ..] => Ok(Self::Npz),
            [b'P', b'K', 3, 4, ..] if first_member(head).is_some_and(|name| name.ends_with(b".npy")) => {
                Ok(Self::Npz)
            }
            [b'P', b'K', 3, 4, ..] => Ok(Self::Checkpoint),
            [0x80, 2..=5, ..] if head.len() > 8 => Ok(Self::Checkpoint),
            // A flatbuffer's root offset, and its identifier.
            [_, _, _, _, b'O', b'R', b'T', b'M', ..] => Err(
                "this is ONNX Runtime's own `.ort` format; give the `.onnx` file that it was converted from"
                    .into(),
            ),
            [0x1f, 0x8b, 8, ..] => Err("the file is compressed with gzip; unpack it first".into()),
            [0x89, b'H', b'D', b'F', ..] => {
                Err("this is HDF5, such as Keras writes; export it to ONNX".into())
            }
            _ if head.len() <= 8 => Err(format!("the file is truncated: it has only {} bytes", head.len())),
            _ if is_text(head) => Err(explain_text(head)),
            // The tags of the fields that a `ModelProto` can start with.
            [0x08, 1..=0x7f, ..] | [0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42 | 0x72, ..] => {
                Ok(Self::Onnx)
            }
            _ => Err("this is not a safetensors, ONNX or NumPy file, or its start is corrupt".into()),
        }
    }
}

/// The name in a zip archive's first local header.
fn first_member(head: &[u8]) -> Option<&[u8]> {
    let length = u16::from_le_bytes(*head.get(26..)?.first_chunk()?);
    head.get(30..30 + usize::from(length))
}

fn is_text(head: &[u8]) -> bool {
    head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

fn explain_text(head: &[u8]) -> String {
    let text = String::from_utf8_lossy(head).to_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let explanation = match text.bytes().next() {
        _ if text.starts_with("version https://git-lfs") => {
            "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
        }
        Some(b'<') => {
            "this is an HTML page, not the file itself; download that from its direct link, which has `raw` or \
             `resolve` in place of `blob`"
        }
        Some(b'{') if text.contains("\"weight_map\"") => {
            "this is the JSON index of a sharded checkpoint; give the shard that holds the module"
        }
        _ => "this is text, not a safetensors, ONNX or NumPy file",
    };
    explanation.into()
}
