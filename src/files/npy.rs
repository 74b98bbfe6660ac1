//! NumPy's `.npy` format: a Python dict that describes one array, and then its numbers.
//!
//! The crate npyz cannot read it within our limits: it allocates whatever length a header claims, parses the header
//! recursively, and multiplies the dimensions unchecked.

use std::io::{self, Read, Write};

use wavefold_ir::Data;

use super::{MAX_BYTES, check_rank, numbers};
use crate::array::element_count;
use crate::{Array, DType};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;
const ALIGNMENT: usize = 64;
/// Numbers are decoded in pieces of this size, so that memory grows only with what the file really holds.
const PIECE_BYTES: usize = 1 << 20;
const CODES: [(DType, &str); 12] = [
    (DType::Bool, "|b1"),
    (DType::U8, "|u1"),
    (DType::I8, "|i1"),
    (DType::U16, "<u2"),
    (DType::I16, "<i2"),
    (DType::U32, "<u4"),
    (DType::I32, "<i4"),
    (DType::U64, "<u8"),
    (DType::I64, "<i8"),
    (DType::F16, "<f2"),
    (DType::F32, "<f4"),
    (DType::F64, "<f8"),
];

struct Header {
    dtype: DType,
    is_big_endian: bool,
    is_fortran_order: bool,
    shape: Vec<usize>,
}

/// Reads a whole file. `room` is how many bytes its numbers may still take in memory, and is reduced by them.
pub(super) fn decode(mut file: impl Read, room: &mut u64) -> Result<Array, String> {
    let Header { dtype, is_big_endian, is_fortran_order, shape } = read_header(&mut file)?;
    let count = element_count(&shape);
    *room =
        room.checked_sub((count as u64).saturating_mul(dtype.held_as().bytes() as u64)).ok_or_else(|| {
            format!("an array of shape {shape:?} takes the file beyond the limit of {} GiB", MAX_BYTES >> 30)
        })?;
    let (mut data, mut piece) = (Data::from_scalars(dtype, []), Vec::new());
    while data.len() < count {
        let numbers = (count - data.len()).min(PIECE_BYTES / dtype.held_as().bytes());
        piece.resize(numbers * dtype.bytes(), 0);
        file.read_exact(&mut piece).map_err(damaged)?;
        if is_big_endian {
            piece.chunks_exact_mut(dtype.bytes()).for_each(<[u8]>::reverse);
        }
        let grown = match &mut data {
            Data::F32(data) => data.try_reserve(numbers),
            Data::F64(data) => data.try_reserve(numbers),
            Data::I64(data) => data.try_reserve(numbers),
        };
        grown.map_err(|_| format!("main memory has no room for an array of shape {shape:?}"))?;
        numbers::decode(&piece, dtype, &mut data);
    }
    // Reading to the end also lets a zip archive compare its checksum.
    if file.read(&mut [0]).map_err(damaged)? != 0 {
        return Err(format!(
            "there is more data than shape {shape:?} holds: it is corrupt, or several arrays"
        ));
    }
    let array = Array::from_data(shape, dtype, data);
    (if is_fortran_order { array.and_then(|array| row_major(&array)) } else { array })
        .map_err(|error| error.to_string())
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
    Ok(Header { dtype: numpy_dtype(descr)?, is_big_endian: descr.starts_with('>'), is_fortran_order, shape })
}

/// The dtype of one of NumPy's codes, such as `<f4`, in either byte order.
pub fn numpy_dtype(descr: &str) -> Result<DType, String> {
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    match CODES.iter().find(|(_, known)| known[1..] == *code) {
        Some(&(dtype, _)) => Ok(dtype),
        None if code.starts_with('O') => {
            Err("the array holds pickled Python objects, such as a dict or rows of different lengths; \
             save arrays of numbers, with `numpy.savez` if there are several"
                .into())
        }
        None => Err(format!(
            "the array is stored as `{descr}`; only float16, float32, float64, integers and booleans are read"
        )),
    }
}

/// An array as NumPy can hold it, with the code of its dtype. `bf16` becomes `f32`, which has all its numbers.
pub fn for_numpy(array: &Array) -> (Array, &'static str) {
    match CODES.iter().find(|(dtype, _)| *dtype == array.dtype()) {
        Some((_, code)) => (array.clone(), code),
        None => for_numpy(&array.cast(DType::F32)),
    }
}

/// From numbers whose first index changes fastest, the array whose last does.
fn row_major(stored: &Array) -> crate::Result<Array> {
    let step = |(rest, offset): (usize, usize), &length| (rest / length, offset * length + rest % length);
    let source = |position| stored.shape().iter().rev().fold((position, 0), step).1;
    let scalars = (0..stored.held().len()).map(|position| stored.scalar(source(position)));
    Array::from_scalars(stored.shape().into(), stored.dtype(), scalars)
}

pub(super) fn write(array: &Array, file: &mut impl Write) -> io::Result<()> {
    let (array, code) = for_numpy(array);
    let lengths: String = array.shape().iter().map(|length| format!("{length}, ")).collect();
    let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({lengths}), }}");
    let before = MAGIC.len() + 4;
    let length = (before + header.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let header = format!("{header:0$}\n", length - 1);
    file.write_all(&[&MAGIC[..], &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes()].concat())?;
    numbers::write_numbers(&array, file)
}
