//! NumPy's `.npy` format: a Python dict that describes one array, and then its numbers.
//!
//! The crate npyz cannot read it within our limits: it allocates whatever length a header claims, parses the header
//! recursively, and multiplies the dimensions unchecked.

use std::io::{self, Read, Write};

use super::numbers::{self, Number};
use super::{MAX_BYTES, check_rank};
use crate::Array;
use crate::array::{element_count, reserve};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;
const ALIGNMENT: usize = 64;
/// Numbers are decoded in pieces of this size, so that memory grows only with what the file really holds.
const PIECE_BYTES: usize = 1 << 20;

struct Header {
    number: Number,
    is_big_endian: bool,
    is_fortran_order: bool,
    shape: Vec<usize>,
}

/// Reads a whole file. `room` is how many bytes its `f32`s may still take, and is reduced by them.
pub(super) fn decode(mut file: impl Read, room: &mut u64) -> Result<Array, String> {
    let Header { number, is_big_endian, is_fortran_order, shape } = read_header(&mut file)?;
    let count = element_count(&shape);
    *room = room.checked_sub((count as u64).saturating_mul(size_of::<f32>() as u64)).ok_or_else(|| {
        format!("an array of shape {shape:?} takes the file beyond the limit of {} GiB", MAX_BYTES >> 30)
    })?;
    let (mut data, mut piece) = (Vec::new(), Vec::new());
    while data.len() < count {
        let numbers = (count - data.len()).min(PIECE_BYTES / number.bytes());
        piece.resize(numbers * number.bytes(), 0);
        file.read_exact(&mut piece).map_err(damaged)?;
        if is_big_endian {
            piece.chunks_exact_mut(number.bytes()).for_each(<[u8]>::reverse);
        }
        data.try_reserve(numbers)
            .map_err(|_| format!("main memory has no room for an array of shape {shape:?}"))?;
        data.extend(number.decode(&piece)?);
    }
    // Reading to the end also lets a zip archive compare its checksum.
    if file.read(&mut [0]).map_err(damaged)? != 0 {
        return Err(format!(
            "there is more data than shape {shape:?} holds: it is corrupt, or several arrays"
        ));
    }
    let data = if is_fortran_order { row_major(&data, &shape)? } else { data };
    Array::new(shape, data).map_err(|error| error.to_string())
}

fn damaged(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the NumPy array is truncated".into(),
        _ => format!("the NumPy array is corrupt ({error})"),
    }
}

fn read_header(file: &mut impl Read) -> Result<Header, String> {
    let (mut start, mut length) = ([0; 8], [0; 4]);
    file.read_exact(&mut start).map_err(damaged)?;
    let length_bytes = match start.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        Some([version, _]) => return Err(format!("version {version} of the NumPy format is unknown")),
        _ => return Err("this is not a NumPy array".into()),
    };
    file.read_exact(&mut length[..length_bytes]).map_err(damaged)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_HEADER_BYTES {
        return Err(format!("its header of {length} bytes is beyond the limit of {MAX_HEADER_BYTES}"));
    }
    let mut text = vec![0; length];
    file.read_exact(&mut text).map_err(damaged)?;
    // Writers differ only in their spaces, their quotes and the order of the three keys.
    parse_header(&String::from_utf8_lossy(&text).replace(char::is_whitespace, "").replace('"', "'"))
}

fn parse_header(text: &str) -> Result<Header, String> {
    let corrupt = |key: &str| format!("the NumPy header is corrupt: it has no valid `{key}`");
    let value = |key: &str| text.split_once(&format!("'{key}':")).map_or("", |(_, rest)| rest);
    let between = |key: &str, open: char, close: char| {
        let inside = value(key).strip_prefix(open).and_then(|rest| rest.split_once(close));
        inside.map(|(inside, _)| inside).ok_or_else(|| corrupt(key))
    };
    if value("descr").starts_with('[') {
        return Err("this is a structured array; save each of its fields as an array".into());
    }
    let descr = between("descr", '\'', '\'')?;
    let is_fortran_order = match value("fortran_order") {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => return Err(corrupt("fortran_order")),
    };
    // Python 2 wrote `3L`.
    let lengths =
        between("shape", '(', ')')?.split_terminator(',').map(|length| length.trim_end_matches('L').parse());
    let shape: Vec<usize> = lengths.collect::<Result<_, _>>().map_err(|_| corrupt("shape"))?;
    check_rank(shape.len())?;
    Ok(Header { number: number(descr)?, is_big_endian: descr.starts_with('>'), is_fortran_order, shape })
}

fn number(descr: &str) -> Result<Number, String> {
    Ok(match descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr).as_bytes() {
        b"f2" => Number::F16,
        b"f4" => Number::F32,
        b"f8" => Number::F64,
        b"b1" => Number::Bool,
        [b'i', bytes @ (b'1' | b'2' | b'4' | b'8')] => Number::Signed((bytes - b'0').into()),
        [b'u', bytes @ (b'1' | b'2' | b'4' | b'8')] => Number::Unsigned((bytes - b'0').into()),
        [b'O', ..] => {
            return Err(
                "the array holds pickled Python objects, such as a dict or rows of different lengths; \
                        save arrays of numbers, with `numpy.savez` if there are several"
                    .into(),
            );
        }
        _ => {
            return Err(format!(
                "the array is stored as `{descr}`; only float16, float32, float64, integers and booleans are read"
            ));
        }
    })
}

/// The numbers of an array whose first index changes fastest, with the last changing fastest instead.
fn row_major(data: &[f32], shape: &[usize]) -> Result<Vec<f32>, String> {
    let mut rows = reserve(data.len()).map_err(|error| error.to_string())?;
    rows.extend((0..data.len()).map(|position| {
        let step = |(rest, offset): (usize, usize), &length| (rest / length, offset * length + rest % length);
        data[shape.iter().rev().fold((position, 0), step).1]
    }));
    Ok(rows)
}

pub(super) fn write(array: &Array, file: &mut impl Write) -> io::Result<()> {
    let lengths: String = array.shape().iter().map(|length| format!("{length}, ")).collect();
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({lengths}), }}");
    let before = MAGIC.len() + 4;
    let length = (before + header.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let header = format!("{header:0$}\n", length - 1);
    file.write_all(&[&MAGIC[..], &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes()].concat())?;
    numbers::write(array.data(), file)
}
