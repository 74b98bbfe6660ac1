//! Stored numbers as `f32`: rounded if they are floats, and exact or refused if they are integers.

use std::io::{self, Write};

use half::{bf16, f16};

use crate::array::{from_f64, from_integer, reserve};

/// How one number is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Number {
    F16,
    Bf16,
    F32,
    F64,
    Bool,
    /// With its bytes.
    Signed(usize),
    Unsigned(usize),
}

impl Number {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Signed(bytes) | Self::Unsigned(bytes) => bytes,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The numbers in little-endian `bytes`.
    pub fn decode(self, bytes: &[u8]) -> Result<Vec<f32>, String> {
        fn all<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u8; N]> {
            bytes.as_chunks().0.iter().copied()
        }
        let mut numbers = reserve(bytes.len() / self.bytes()).map_err(|error| error.to_string())?;
        match self {
            Self::F16 => numbers.extend(all(bytes).map(|bytes| f16::from_le_bytes(bytes).to_f32())),
            Self::Bf16 => numbers.extend(all(bytes).map(|bytes| bf16::from_le_bytes(bytes).to_f32())),
            Self::F32 => numbers.extend(all(bytes).map(f32::from_le_bytes)),
            Self::Bool => numbers.extend(bytes.iter().map(|&byte| f32::from(byte != 0))),
            Self::F64 => {
                for bytes in all(bytes) {
                    numbers.push(from_f64(f64::from_le_bytes(bytes))?);
                }
            }
            Self::Signed(width) | Self::Unsigned(width) => {
                for bytes in bytes.chunks_exact(width) {
                    let is_negative = matches!(self, Self::Signed(_)) && bytes[width - 1] >= 0x80;
                    let mut wide = [if is_negative { 0xff } else { 0 }; 16];
                    wide[..width].copy_from_slice(bytes);
                    numbers.push(from_integer(i128::from_le_bytes(wide))?);
                }
            }
        }
        Ok(numbers)
    }
}

/// Writes little-endian `f32`s a piece at a time, so that no array is ever copied whole.
pub(super) fn write(numbers: &[f32], file: &mut impl Write) -> io::Result<()> {
    numbers.chunks(1 << 16).try_for_each(|piece| {
        let bytes: Vec<_> = piece.iter().map(|number| number.to_le_bytes()).collect();
        file.write_all(bytes.as_flattened())
    })
}
