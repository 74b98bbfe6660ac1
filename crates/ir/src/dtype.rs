//! The kinds of number that a tensor can hold.

use std::fmt;

/// The kind of number in a tensor or an array.
///
/// Arithmetic on integers wraps around. Arithmetic on floats may be more exact than their dtype: only a cast, or storing
/// a result in an array, rounds to it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, strum::EnumString, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    Bf16,
    #[default]
    F32,
    F64,
}

impl DType {
    /// Whether it has fractions.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// Whether it is neither a float nor a boolean.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether it has negative numbers.
    pub fn is_signed(self) -> bool {
        !matches!(self, Self::Bool | Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// The size of one number in a file.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// The dtype that arithmetic on it is done in. Booleans are the floats 0 and 1, so a mask costs no conversion.
    #[doc(hidden)]
    pub fn computed_as(self) -> Self {
        if matches!(self, Self::Bool | Self::F16 | Self::Bf16) { Self::F32 } else { self }
    }

    /// How a running model holds it in memory: as `F32`, `F64` or `I64`. The last has the bits of a `U64`.
    #[doc(hidden)]
    pub fn held_as(self) -> Self {
        if self.is_integer() { Self::I64 } else { self.computed_as() }
    }

    /// How many 32-bit words one number takes there.
    #[doc(hidden)]
    pub fn words(self) -> usize {
        self.held_as().bytes() / size_of::<f32>()
    }

    /// The dtype of arithmetic on both, as in PyTorch: a float if either is one, and wide enough for both.
    #[doc(hidden)]
    pub fn promoted(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::F16, Self::Bf16) => Self::F32,
            (Self::U8, Self::I8) => Self::I16,
            (Self::I8, Self::U16) | (Self::U16, Self::I16) => Self::I32,
            (Self::I8 | Self::I16 | Self::I32, Self::U32 | Self::U64) | (Self::U32, Self::I32) => Self::I64,
            (_, high) => high,
        }
    }

    /// The integer of this dtype that has the same low bits, as it is held.
    #[doc(hidden)]
    #[inline]
    pub fn wrap(self, integer: i64) -> i64 {
        let unused = 64 - 8 * self.bytes() as u32;
        if self.is_signed() {
            integer << unused >> unused
        } else {
            ((integer as u64) << unused >> unused) as i64
        }
    }

    /// The value of an integer that is held so.
    #[doc(hidden)]
    #[inline]
    pub fn value_of(self, held: i64) -> i128 {
        if self == Self::U64 { (held as u64).into() } else { held.into() }
    }

    /// The nearest float of this dtype. Halves are rounded by way of `f32`, as by every back end.
    #[doc(hidden)]
    #[inline]
    pub fn round(self, number: f64) -> f64 {
        match self {
            Self::F16 => half::f16::from_f32(number as f32).to_f64(),
            Self::Bf16 => half::bf16::from_f32(number as f32).to_f64(),
            Self::F64 => number,
            _ => f64::from(number as f32),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::DType::{self, *};

    #[test]
    fn promotion_keeps_every_value_of_both_sides_where_a_dtype_can() {
        let cases: [[DType; 3]; 11] = [
            [Bool, U8, U8],
            [U8, I8, I16],
            [U8, I16, I16],
            [I8, U16, I32],
            [U16, I16, I32],
            [I16, U32, I64],
            [U32, I32, I64],
            [U8, U64, U64],
            [I64, F16, F16],
            [F16, Bf16, F32],
            [F32, F64, F64],
        ];
        for [a, b, both] in cases {
            assert_eq!([a.promoted(b), b.promoted(a)], [both; 2], "{a} and {b}");
        }
    }

    #[test]
    fn integers_wrap_to_their_own_width() {
        assert_eq!([U8, I8, U32, I64].map(|dtype| dtype.wrap(-10)), [246, -10, (1 << 32) - 10, -10]);
        assert_eq!(I16.wrap(40_000), -25_536);
        assert_eq!(U64.value_of(-1), u64::MAX.into());
    }
}
