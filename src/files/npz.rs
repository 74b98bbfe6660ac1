//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{MAX_BYTES, check_count, npy};
use crate::Arrays;

/// Zeros compress a thousandfold, so a small file could otherwise ask for all the memory there is.
const MAX_EXPANSION: u64 = 100;
/// Any archive may unpack to this much.
const FREE_BYTES: u64 = 256 << 20;

pub(super) fn decode(bytes: &[u8]) -> Result<Arrays, String> {
    let corrupt = |error| format!("the .npz archive is truncated or corrupt ({error})");
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(corrupt)?;
    check_count(archive.len())?;
    let mut unpacked = 0_u64;
    for index in 0..archive.len() {
        unpacked = unpacked.saturating_add(archive.by_index_raw(index).map_err(corrupt)?.size());
    }
    if unpacked > FREE_BYTES.max(MAX_EXPANSION * bytes.len() as u64) {
        return Err(format!(
            "the archive would unpack to {unpacked} bytes, beyond the limit of {} MiB or {MAX_EXPANSION} times its \
             size; save it with `numpy.savez`, without compression",
            FREE_BYTES >> 20
        ));
    }
    let (mut arrays, mut room) = (Arrays::new(), MAX_BYTES);
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(corrupt)?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        // The Finder adds these to every archive that it makes.
        if member.is_dir() || name.starts_with("__MACOSX/") {
            continue;
        }
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        // A member may be longer than the directory says, so that is all that is read of it.
        let size = member.size();
        let array = npy::decode(std::io::Read::take(member, size.saturating_add(1)), &mut room);
        if arrays.insert(name, array.map_err(|problem| format!("array `{name}`: {problem}"))?).is_some() {
            return Err(format!("the archive has two arrays named `{name}`"));
        }
    }
    Ok(arrays)
}

pub(super) fn encode(arrays: &Arrays) -> Result<Vec<u8>, String> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, array) in arrays.iter() {
        archive.start_file(format!("{name}.npy"), options).map_err(|error| error.to_string())?;
        archive.write_all(&npy::encode(array)?).map_err(|error| error.to_string())?;
    }
    archive.finish().map(Cursor::into_inner).map_err(|error| error.to_string())
}
