//! Tensors that are known while tracing, and conversions between dtypes.

use wavefold_ir::{DType, Number, Op, Shape};

use crate::discrete::{BoolTensor, IntTensor};
use crate::recorder::complain;
use crate::tensor::{Tensor, apply, constant};

/// Up to here an `F32` holds every whole number.
pub(crate) const EXACT_IN_F32: usize = 1 << f32::MANTISSA_DIGITS;

/// A row that counts from 0, in `I64`.
#[track_caller]
pub(crate) fn columns(width: usize) -> Tensor {
    apply(Op::Columns(width), &[])
}

/// The same in `F32` where that is exact, since arithmetic on floats is faster on every device.
#[track_caller]
pub(crate) fn fast_columns(width: usize) -> Tensor {
    if width <= EXACT_IN_F32 { columns(width).floating() } else { columns(width) }
}

#[track_caller]
pub(crate) fn require_float(dtype: DType) {
    if !dtype.is_float() {
        complain(
            format!("a `Tensor` holds floats, not {dtype}"),
            "use `to_int` for integers, or compare for booleans",
        );
    }
}

#[track_caller]
fn require_integer(dtype: DType) {
    if !dtype.is_integer() {
        complain(format!("an `IntTensor` holds integers, not {dtype}"), "use `to_float_as` for floats");
    }
}

impl Tensor {
    /// A scalar that takes the dtype of what it meets. Unlike an `f32`, it loses no digits beside an `F64`.
    #[track_caller]
    pub fn number(value: f64) -> Self {
        constant(Vec::new(), value)
    }

    /// A tensor of any float dtype, filled with one number.
    #[track_caller]
    pub fn full_as(shape: impl Into<Vec<usize>>, value: f64, dtype: DType) -> Self {
        require_float(dtype);
        apply(Op::Constant(Number::of(dtype.round(value), dtype), Shape(shape.into())), &[])
    }

    /// Zeros of the same shape and dtype.
    #[track_caller]
    pub fn zeros_like(self) -> Self {
        apply(Op::Constant(Number::of(0.0, self.dtype()), Shape(self.shape())), &[])
    }

    /// The row 0, 1, 2 and so on.
    #[track_caller]
    pub fn arange(width: usize) -> Self {
        columns(width).floating()
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(size: usize) -> Self {
        columns(size).unsqueeze(-1).equals(columns(size)).to_float()
    }

    /// Each element rounded to a float dtype.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        require_float(dtype);
        self.converted(dtype)
    }

    /// Each element rounded towards zero, as an `I64`. NaN becomes 0, and what is too large the nearest `I64`.
    #[track_caller]
    pub fn to_int(self) -> IntTensor {
        IntTensor(self.converted(DType::I64).0)
    }
}

impl IntTensor {
    /// A constant, such as a decoder's first symbol.
    #[track_caller]
    pub fn full(shape: impl Into<Vec<usize>>, value: i32) -> Self {
        Self::full_as(shape, value.into(), DType::I64)
    }

    /// A constant of any integer dtype, to which the number wraps.
    #[track_caller]
    pub fn full_as(shape: impl Into<Vec<usize>>, value: i64, dtype: DType) -> Self {
        require_integer(dtype);
        Self(apply(Op::Constant(Number::integer(value, dtype), Shape(shape.into())), &[]).0)
    }

    /// The row 0, 1, 2 and so on.
    #[track_caller]
    pub fn arange(width: usize) -> Self {
        Self(columns(width).0)
    }

    /// Each element wrapped to an integer dtype.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        require_integer(dtype);
        Self(Tensor(self.0).converted(dtype).0)
    }

    /// The nearest `F32`s.
    #[track_caller]
    pub fn to_float(self) -> Tensor {
        self.to_float_as(DType::F32)
    }

    /// The nearest floats of this dtype.
    #[track_caller]
    pub fn to_float_as(self, dtype: DType) -> Tensor {
        Tensor(self.0).cast(dtype)
    }
}

impl BoolTensor {
    /// A constant.
    #[track_caller]
    pub fn full(shape: impl Into<Vec<usize>>, value: bool) -> Self {
        Self(apply(Op::Constant(Number::of(value.into(), DType::Bool), Shape(shape.into())), &[]).0)
    }

    /// 1 for true and 0 for false.
    #[track_caller]
    pub fn to_float(self) -> Tensor {
        Tensor(self.0).converted(DType::F32)
    }

    /// 1 for true and 0 for false.
    #[track_caller]
    pub fn to_int(self) -> IntTensor {
        Tensor(self.0).to_int()
    }
}

/// A scalar constant, which takes the dtype of the integers that it meets if it fits that.
impl From<i32> for IntTensor {
    #[track_caller]
    fn from(value: i32) -> Self {
        Self::full([], value)
    }
}

/// The same for larger numbers.
impl From<i64> for IntTensor {
    #[track_caller]
    fn from(value: i64) -> Self {
        Self::full_as([], value, DType::I64)
    }
}

/// A scalar constant.
impl From<bool> for BoolTensor {
    #[track_caller]
    fn from(value: bool) -> Self {
        Self::full([], value)
    }
}
