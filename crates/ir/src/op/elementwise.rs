//! The functions of one or two elements, with their definitions on floats and on integers.

use super::special;
use crate::{DType, Scalar};

/// A function of each element. Integers have only `Neg`, `Abs` and `Detach`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::EnumString, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    Sigmoid,
    Tanh,
    Exp,
    Log,
    Sqrt,
    Rsqrt,
    Expm1,
    Log1p,
    Erf,
    Floor,
    /// To the nearest whole number, and from halfway to the even one.
    Round,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    Erfc,
    Erfinv,
    /// The logarithm of the gamma function's absolute value.
    Lgamma,
    Digamma,
    /// Only gradients have it, so it needs no slope of its own.
    Trigamma,
    /// The element itself, through which no gradient passes. Only a Program has it.
    Detach,
}

impl Unary {
    /// The function's definition on floats.
    #[inline]
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Tanh => x.tanh(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Sqrt => x.sqrt(),
            Self::Rsqrt => 1.0 / x.sqrt(),
            Self::Expm1 => x.exp_m1(),
            Self::Log1p => x.ln_1p(),
            Self::Erf => libm::erf(x),
            Self::Floor => x.floor(),
            Self::Round => x.round_ties_even(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Tan => x.tan(),
            Self::Asin => x.asin(),
            Self::Acos => x.acos(),
            Self::Atan => x.atan(),
            Self::Sinh => x.sinh(),
            Self::Cosh => x.cosh(),
            Self::Asinh => libm::asinh(x),
            Self::Acosh => libm::acosh(x),
            Self::Atanh => libm::atanh(x),
            Self::Erfc => libm::erfc(x),
            Self::Erfinv => special::erfinv(x),
            Self::Lgamma => libm::lgamma(x),
            Self::Digamma => special::digamma(x),
            Self::Trigamma => special::trigamma(x),
            Self::Detach => x,
        }
    }

    /// The definition on a number of any dtype that it takes.
    #[inline]
    pub fn on(self, x: Scalar, dtype: DType) -> Scalar {
        match self {
            _ if !dtype.is_integer() => self.apply(x.float()).into(),
            Self::Abs if dtype.value_of(x.integer()) >= 0 => x,
            Self::Neg | Self::Abs => dtype.wrap(x.integer().wrapping_neg()).into(),
            _ => x,
        }
    }

    /// Whether it is defined on this dtype.
    pub fn takes(self, dtype: DType) -> bool {
        !dtype.is_integer() || matches!(self, Self::Neg | Self::Abs | Self::Detach)
    }
}

/// A function of two elements of one dtype. `Max` and `Min` pass a NaN on.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::EnumString, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Of integers, rounded towards zero; 0 for a divisor of 0.
    Div,
    Max,
    Min,
    /// Of integers, rounded towards zero; 0 for a negative power of 0.
    Pow,
    Less,
    Equal,
    /// What a division that rounds towards zero leaves, exactly. Of integers, 0 for a divisor of 0.
    Fmod,
    Atan2,
    CopySign,
    And,
    Or,
    Xor,
    /// A count that is negative, or at least the number of bits, shifts all of them out.
    ShiftLeft,
    /// The same. It keeps the sign.
    ShiftRight,
    /// Number `b` of the SplitMix64 generator that starts from `a`: 64 bits that look random.
    Hash,
}

impl Binary {
    /// The function's definition on floats. A comparison gives 1 or 0.
    #[inline]
    pub fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Max | Self::Min if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Pow => a.powf(b),
            Self::Less => f64::from(a < b),
            Self::Equal => f64::from(a == b),
            Self::Fmod => a % b,
            Self::Atan2 => a.atan2(b),
            Self::CopySign => a.copysign(b),
            Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight | Self::Hash => {
                unreachable!("{self:?} takes only integers")
            }
        }
    }

    /// The definition on two numbers of any dtype that it takes.
    #[inline]
    pub fn on(self, a: Scalar, b: Scalar, dtype: DType) -> Scalar {
        if !dtype.is_integer() {
            return self.apply(a.float(), b.float()).into();
        }
        let (a, b) = (a.integer(), b.integer());
        let (left, right) = (dtype.value_of(a), dtype.value_of(b));
        let count = if (0..8 * dtype.bytes() as i128).contains(&right) { right as u32 } else { 64 };
        let result = match self {
            Self::Less => return (left < right).into(),
            Self::Equal => return (a == b).into(),
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => left.checked_div(right).unwrap_or(0) as i64,
            Self::Fmod => left.checked_rem(right).unwrap_or(0) as i64,
            Self::Max => left.max(right) as i64,
            Self::Min => left.min(right) as i64,
            Self::Pow if right < 0 && left.abs() != 1 => 0,
            Self::Pow => power(a, b as u64),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::ShiftLeft => (left << count) as i64,
            Self::ShiftRight => (left >> count) as i64,
            Self::Hash => split_mix(a as u64, b as u64) as i64,
            Self::Atan2 | Self::CopySign => unreachable!("{self:?} takes only floats"),
        };
        dtype.wrap(result).into()
    }

    /// Whether it is defined on this dtype.
    pub fn takes(self, dtype: DType) -> bool {
        match self {
            Self::Atan2 | Self::CopySign => !dtype.is_integer(),
            Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight => dtype.is_integer(),
            Self::Hash => dtype == DType::I64,
            _ => true,
        }
    }

    /// Whether its result is a boolean.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Less | Self::Equal)
    }
}

fn power(mut base: i64, mut exponent: u64) -> i64 {
    let mut product: i64 = 1;
    while exponent > 0 {
        if exponent % 2 == 1 {
            product = product.wrapping_mul(base);
        }
        (base, exponent) = (base.wrapping_mul(base), exponent / 2);
    }
    product
}

/// Any number of the stream follows from its position alone, so a backward pass can draw it again.
#[inline]
fn split_mix(seed: u64, position: u64) -> u64 {
    let x = seed.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

#[cfg(test)]
mod tests {
    use super::Binary::*;
    use crate::DType::*;

    #[test]
    fn integers_are_exact_and_wrap() {
        let cases = [
            (Fmod, I64, 12345 * 20000 + 7, 5003, 1957),
            (Pow, I64, 251, 3, 15_813_251),
            (Pow, I32, -1, -3, -1),
            (Pow, I32, 2, -1, 0),
            (Sub, U8, 0, 10, 246),
            (Div, I64, i64::MIN, -1, i64::MIN),
            (Div, I8, -7, 2, -3),
            (Div, U64, -1, 2, i64::MAX),
            (ShiftLeft, I32, 1, 31, i32::MIN.into()),
            (ShiftLeft, I64, 1, 64, 0),
            (ShiftRight, I16, -5, 99, -1),
            (ShiftRight, U64, -1, 63, 1),
        ];
        for (op, dtype, a, b, wanted) in cases {
            let (a, b): (i64, i64) = (a, b);
            assert_eq!(op.on(a.into(), b.into(), dtype).integer(), wanted, "{op:?} of {dtype} {a} and {b}");
        }
    }

    #[test]
    fn the_hash_is_split_mix_64() {
        let first = Hash.on(0i64.into(), 0i64.into(), I64);
        assert_eq!(first.integer() as u64, 0xe220_a839_7b1d_cdaf);
    }
}
