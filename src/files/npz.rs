//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Choice, FREE_BYTES, MAX_BYTES, MAX_EXPANSION, check_count, most_unpacked, npy};
use crate::Arrays;

/// The chosen arrays. The others are not unpacked.
pub(super) fn decode(bytes: &[u8], choice: Choice) -> Result<Arrays, String> {
    let corrupt = |error| format!("the .npz archive is truncated or corrupt ({error})");
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(corrupt)?;
    check_count(archive.len())?;
    let (mut members, mut names) = (Vec::new(), BTreeSet::new());
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(corrupt)?;
        let name = String::from_utf8_lossy(member.name_raw());
        // The Finder adds these to every archive that it makes.
        if member.is_dir() || name.starts_with("__MACOSX/") {
            continue;
        }
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        if !names.insert(name.clone()) {
            return Err(format!("the archive has two arrays named `{name}`"));
        }
        members.push(Member { name, index, size: member.size() });
    }
    let members = choice.among(members, |member| &member.name)?;
    let unpacked = members.iter().map(|member| member.size).fold(0, u64::saturating_add);
    if unpacked > most_unpacked(bytes) {
        return Err(format!(
            "the archive would unpack to {unpacked} bytes, beyond the limit of {} MiB or {MAX_EXPANSION} times its \
             size; save it with `numpy.savez`, without compression",
            FREE_BYTES >> 20
        ));
    }
    let (mut arrays, mut room) = (Arrays::new(), MAX_BYTES);
    for Member { name, index, size } in members {
        // A member may be longer than the directory says, so that is all that is read of it.
        let content = archive.by_index(index).map_err(corrupt)?.take(size.saturating_add(1));
        let array =
            npy::decode(content, &mut room).map_err(|problem| format!("array `{name}`: {problem}"))?;
        arrays.insert(name, array);
    }
    Ok(arrays)
}

/// An array as the archive's directory lists it.
struct Member {
    name: String,
    index: usize,
    size: u64,
}

pub(super) fn write(arrays: &Arrays, file: &File) -> io::Result<()> {
    // In a pipe, a member's size must follow its data, which not every reader expects.
    match file.metadata()?.is_file() {
        true => write_members(arrays, ZipWriter::new(file)),
        false => write_members(arrays, ZipWriter::new_stream(file)),
    }
}

fn write_members(arrays: &Arrays, mut archive: ZipWriter<impl Write + Seek>) -> io::Result<()> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, array) in arrays.iter() {
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(array, &mut archive)?;
    }
    Ok(archive.finish().map(drop)?)
}
