//! Numbers of any dtype: one at a time, and in dense arrays.

use std::fmt;

use crate::DType;

/// One number, whose dtype is kept elsewhere: an `f64` for floats and booleans, and an `i64` for integers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Scalar(u64);

impl Scalar {
    /// Its value, if it is a float or a boolean.
    #[inline]
    pub fn float(self) -> f64 {
        f64::from_bits(self.0)
    }

    /// Its value as it is [held](DType::held_as), if it is an integer.
    #[inline]
    pub fn integer(self) -> i64 {
        self.0 as i64
    }

    /// The definition of a cast. A float is rounded to the nearest float, or towards zero to a 64-bit integer, which then
    /// wraps. NaN becomes the integer 0, and true.
    #[inline]
    pub fn cast(self, from: DType, to: DType) -> Self {
        match (from.is_integer(), to) {
            (true, DType::Bool) => (self.integer() != 0).into(),
            (true, DType::F64) => (from.value_of(self.integer()) as f64).into(),
            (true, _) if to.is_float() => to.round((from.value_of(self.integer()) as f32).into()).into(),
            (true, _) => to.wrap(self.integer()).into(),
            (false, DType::Bool) => (self.float() != 0.0).into(),
            (false, _) if to.is_float() => to.round(self.float()).into(),
            (false, DType::U64) if self.float() > 0.0 => Self(self.float() as u64),
            (false, _) => to.wrap(self.float() as i64).into(),
        }
    }
}

impl From<f64> for Scalar {
    #[inline]
    fn from(float: f64) -> Self {
        Self(float.to_bits())
    }
}

impl From<i64> for Scalar {
    #[inline]
    fn from(integer: i64) -> Self {
        Self(integer as u64)
    }
}

impl From<bool> for Scalar {
    #[inline]
    fn from(truth: bool) -> Self {
        f64::from(truth).into()
    }
}

/// A constant, compared by its bits so that operations can be hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Number {
    pub scalar: Scalar,
    pub dtype: DType,
}

impl Number {
    /// An `F32`. Like any float it may be more exact than its dtype.
    pub fn new(value: f64) -> Self {
        Self::of(value, DType::F32)
    }

    /// The value in this dtype. Only an integer or a boolean is rounded.
    pub fn of(value: f64, dtype: DType) -> Self {
        let scalar = Scalar::from(value);
        Self { scalar: if dtype.is_float() { scalar } else { scalar.cast(DType::F64, dtype) }, dtype }
    }

    /// An integer, wrapped to this dtype.
    pub fn integer(value: i64, dtype: DType) -> Self {
        Self { scalar: Scalar::from(value).cast(DType::I64, dtype), dtype }
    }

    /// The nearest `f64`.
    pub fn get(self) -> f64 {
        self.scalar.cast(self.dtype, DType::F64).float()
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype.is_integer() {
            true => self.dtype.value_of(self.scalar.integer()).fmt(f),
            false => write!(f, "{:?}", self.scalar.float()),
        }
    }
}

/// The numbers of a dense array, as a running model [holds](DType::held_as) them.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Data {
    F32(Vec<f32>),
    F64(Vec<f64>),
    I64(Vec<i64>),
}

impl Data {
    /// Numbers of one dtype. Floats are rounded to it.
    pub fn from_scalars(dtype: DType, scalars: impl IntoIterator<Item = Scalar>) -> Self {
        let scalars = scalars.into_iter();
        match dtype.held_as() {
            DType::I64 => Self::I64(scalars.map(Scalar::integer).collect()),
            DType::F64 => Self::F64(scalars.map(Scalar::float).collect()),
            _ => Self::F32(scalars.map(|scalar| dtype.round(scalar.float()) as f32).collect()),
        }
    }

    /// How many numbers it has.
    pub fn len(&self) -> usize {
        match self {
            Self::F32(numbers) => numbers.len(),
            Self::F64(numbers) => numbers.len(),
            Self::I64(numbers) => numbers.len(),
        }
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each number, in order.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.len()).map(move |index| match self {
            Self::F32(numbers) => f64::from(numbers[index]).into(),
            Self::F64(numbers) => numbers[index].into(),
            Self::I64(numbers) => numbers[index].into(),
        })
    }

    /// Its memory, as the executors take it: one or two 32-bit words for each number.
    pub fn words(&self) -> &[f32] {
        match self {
            Self::F32(numbers) => numbers,
            Self::F64(numbers) => bytemuck::cast_slice(numbers),
            Self::I64(numbers) => bytemuck::cast_slice(numbers),
        }
    }

    /// Undoes [`words`](Self::words), for numbers of this dtype.
    pub fn from_words(dtype: DType, words: Vec<f32>) -> Self {
        match dtype.held_as() {
            DType::I64 => Self::I64(bytemuck::pod_collect_to_vec(&words)),
            DType::F64 => Self::F64(bytemuck::pod_collect_to_vec(&words)),
            _ => Self::F32(words),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use DType::*;

    #[test]
    fn casts_round_floats_and_wrap_integers() {
        let float = |value: f64, to| Scalar::from(value).cast(F64, to);
        assert_eq!(float(1.0 + 1.0 / 4096.0, F16).float(), 1.0);
        assert_eq!(float(1e5, F16).float(), f64::INFINITY);
        assert_eq!([-2.9, 2.9, f64::NAN].map(|value| float(value, I32).integer()), [-2, 2, 0]);
        assert_eq!(float(-1.5, U8).integer(), 255);
        assert_eq!(Scalar::from((1i64 << 24) + 1).cast(I64, F32).float(), 16_777_216.0);
        assert_eq!(Scalar::from(-1i64).cast(U64, F64).float(), 2f64.powi(64));
        assert_eq!(Scalar::from(256i64).cast(I64, Bool).float(), 1.0);
    }

    #[test]
    fn words_keep_every_bit() {
        let data = Data::I64(vec![i64::MIN, -1, 0x7fa0_0001_7fa0_0001]);
        assert_eq!(Data::from_words(I64, data.words().to_vec()), data);
    }
}
