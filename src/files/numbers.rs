//! Numbers of any dtype as little-endian bytes.

use std::io::{self, Write};

use half::{bf16, f16};
use wavefold_ir::Data;

use crate::array::room;
use crate::{Array, DType, Result};

/// An array of the numbers in little-endian `bytes`.
pub fn array_from_bytes(shape: Vec<usize>, dtype: DType, bytes: &[u8]) -> Result<Array> {
    let mut data = room(dtype, bytes.len() / dtype.bytes())?;
    decode(bytes, dtype, &mut data);
    Array::from_data(shape, dtype, data)
}

/// Appends the numbers in `bytes` to others of this dtype.
pub(super) fn decode(bytes: &[u8], dtype: DType, data: &mut Data) {
    fn all<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u8; N]> {
        bytes.as_chunks().0.iter().copied()
    }
    match (dtype, data) {
        (DType::Bool, Data::F32(numbers)) => numbers.extend(bytes.iter().map(|&byte| f32::from(byte != 0))),
        (DType::F16, Data::F32(numbers)) => {
            numbers.extend(all(bytes).map(|it| f16::from_le_bytes(it).to_f32()))
        }
        (DType::Bf16, Data::F32(numbers)) => {
            numbers.extend(all(bytes).map(|it| bf16::from_le_bytes(it).to_f32()))
        }
        (_, Data::F32(numbers)) => numbers.extend(all(bytes).map(f32::from_le_bytes)),
        (_, Data::F64(numbers)) => numbers.extend(all(bytes).map(f64::from_le_bytes)),
        (_, Data::I64(numbers)) => numbers.extend(bytes.chunks_exact(dtype.bytes()).map(|low| {
            let mut wide = [0; size_of::<i64>()];
            wide[..low.len()].copy_from_slice(low);
            dtype.wrap(i64::from_le_bytes(wide))
        })),
    }
}

/// Writes the numbers in the array's own dtype, a piece at a time, so that no array is ever copied whole.
pub fn write_numbers(array: &Array, file: &mut impl Write) -> io::Result<()> {
    fn write<T: Copy, const N: usize>(
        numbers: &[T],
        file: &mut impl Write,
        encode: impl Fn(T) -> [u8; N],
    ) -> io::Result<()> {
        numbers.chunks(1 << 16).try_for_each(|piece| {
            let bytes: Vec<_> = piece.iter().map(|&number| encode(number)).collect();
            file.write_all(bytes.as_flattened())
        })
    }
    match (array.dtype(), array.held()) {
        (DType::Bool, Data::F32(numbers)) => write(numbers, file, |it| [u8::from(it != 0.0)]),
        (DType::F16, Data::F32(numbers)) => write(numbers, file, |it| f16::from_f32(it).to_le_bytes()),
        (DType::Bf16, Data::F32(numbers)) => write(numbers, file, |it| bf16::from_f32(it).to_le_bytes()),
        (_, Data::F32(numbers)) => write(numbers, file, f32::to_le_bytes),
        (_, Data::F64(numbers)) => write(numbers, file, f64::to_le_bytes),
        (DType::U8 | DType::I8, Data::I64(numbers)) => write(numbers, file, |it| (it as i8).to_le_bytes()),
        (DType::U16 | DType::I16, Data::I64(numbers)) => write(numbers, file, |it| (it as i16).to_le_bytes()),
        (DType::U32 | DType::I32, Data::I64(numbers)) => write(numbers, file, |it| (it as i32).to_le_bytes()),
        (_, Data::I64(numbers)) => write(numbers, file, i64::to_le_bytes),
    }
}
