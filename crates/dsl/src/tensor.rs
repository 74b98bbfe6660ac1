//! Tensors and their operations.

use std::ops::{Add, Div, Mul, Neg, Range, Sub};

use wavefold_ir::{Binary, DType, Number, Op, Reduction, Shape, Unary};

use crate::operations::{broadcast_leading, operate};
use crate::recorder::{Handle, record, refuse};
use crate::value::tensor_value;

/// A small tensor of floats, of static shape, in the model being traced. It holds no numbers, only its place in the trace.
///
/// Operations see a tensor as rows along its last dimension, the *width*. `+ - * /` work elementwise, with a
/// tensor or an `f32` on either side. Shapes broadcast as in NumPy: they are aligned at their ends, and a
/// dimension that is 1 or missing repeats.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Tensor(pub(crate) Handle);

tensor_value!(Tensor, F32);

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $method:ident => $op:expr;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self) -> Self {
            apply($op, &[self])
        }
    )+};
}

impl Tensor {
    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl Into<Vec<usize>>) -> Self {
        Self::full(shape, 0.0)
    }

    /// A tensor filled with one number.
    #[track_caller]
    pub fn full(shape: impl Into<Vec<usize>>, value: f32) -> Self {
        constant(shape.into(), value.into())
    }

    /// Gives the tensor a name, which generated code uses. Any text will do.
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        record(|recorder| {
            let value = recorder.resolve(self.0)?;
            recorder.program.values[value].label.name = Some(name.into());
            Ok(())
        });
        self
    }

    /// The kind of its numbers. It is `F32` for any tensor once the trace has failed.
    #[track_caller]
    pub fn dtype(self) -> DType {
        record(|recorder| Ok(recorder.ty(self.0)?.dtype)).unwrap_or_default()
    }

    /// Each element rounded to a dtype of any kind.
    #[track_caller]
    pub(crate) fn converted(self, dtype: DType) -> Self {
        // A half may be more exact than its dtype until it is cast.
        let rounds = matches!(dtype, DType::F16 | DType::Bf16);
        if self.dtype() == dtype && !rounds { self } else { apply(Op::Cast(dtype), &[self]) }
    }

    /// The last dimension. It is 1 for a scalar, and for any tensor once the trace has failed.
    #[track_caller]
    pub fn width(self) -> usize {
        record(|recorder| Ok(recorder.program.ty(recorder.resolve(self.0)?).shape.width())).unwrap_or(1)
    }

    unary_methods! {
        /// The absolute value of each element.
        abs => Op::Unary(Unary::Abs);
        /// The same numbers, through which no gradient passes.
        detach => Op::Unary(Unary::Detach);
        /// The sum of each row, as a row of width 1.
        row_sum => Op::Reduce(Reduction::Sum);
        /// The largest element of each row, as a row of width 1.
        row_max => Op::Reduce(Reduction::Max);
    }

    /// The mean of each row, as a row of width 1.
    #[track_caller]
    pub fn row_mean(self) -> Self {
        self.floating().row_sum() * constant(Vec::new(), 1.0 / self.width() as f64)
    }

    /// `max(x, 0)` of each element.
    #[track_caller]
    pub fn relu(self) -> Self {
        self.max(self.like(0.0))
    }

    /// The larger of each element and its partner in a tensor or `f32`; NaN if either is.
    #[track_caller]
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.extreme(Binary::Max, other.into())
    }

    /// The smaller of each element and its partner in a tensor or `f32`; NaN if either is.
    #[track_caller]
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.extreme(Binary::Min, other.into())
    }

    #[track_caller]
    fn extreme(self, which: Binary, other: Self) -> Self {
        let result = apply(Op::Binary(which), &[self, other]);
        if self.dtype().promoted(other.dtype()) == DType::Bool {
            result.converted(DType::Bool)
        } else {
            result
        }
    }

    /// Each element to the power of its partner in a tensor or `f32`.
    #[track_caller]
    pub fn pow(self, exponent: impl Into<Self>) -> Self {
        apply(Op::Binary(Binary::Pow), &[self, exponent.into()])
    }

    /// Each row of width `k` times a `[k, n]` matrix. A `[heads, k, n]` matrix is block-diagonal: it takes rows
    /// of width `heads * k` to rows of width `heads * n`.
    #[track_caller]
    pub fn matmul(self, matrix: Self) -> Self {
        apply(Op::MatMul, &[self, matrix])
    }

    /// Some consecutive columns of each row.
    #[track_caller]
    pub fn slice(self, columns: Range<usize>) -> Self {
        apply(Op::Slice { start: columns.start, width: columns.len() }, &[self])
    }

    /// Cuts each row into `N` consecutive parts of equal width.
    #[track_caller]
    pub fn split<const N: usize>(self) -> [Self; N] {
        let width = record(|recorder| {
            let value = recorder.resolve(self.0)?;
            let width = recorder.program.ty(value).shape.width();
            if !width.is_multiple_of(N) {
                let problem = format!(
                    "`split` needs a width that is a multiple of {N}, but got {}",
                    recorder.show(&[value])
                );
                return refuse(problem, "use `slice` for parts of unequal width");
            }
            Ok(width / N)
        });
        let (width, mut parts) = (width.unwrap_or(1), [self; N]);
        // A closure would lose the caller's line.
        for (index, part) in parts.iter_mut().enumerate() {
            *part = self.slice(index * width..(index + 1) * width);
        }
        parts
    }
}

/// A scalar constant.
impl From<f32> for Tensor {
    #[track_caller]
    fn from(value: f32) -> Self {
        Self::full([], value)
    }
}

impl Neg for Tensor {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        apply(Op::Unary(Unary::Neg), &[self])
    }
}

macro_rules! arithmetic {
    ($($op:ident $method:ident),+) => {$(
        arithmetic!($op $method: Tensor, Tensor);
        arithmetic!($op $method: Tensor, f32);
        arithmetic!($op $method: f32, Tensor);
    )+};
    ($op:ident $method:ident: $left:ty, $right:ty) => {
        impl $op<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $right) -> Tensor {
                apply(Op::Binary(Binary::$op), &[Tensor::from(self), Tensor::from(other)])
            }
        }
    };
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

#[track_caller]
pub(crate) fn constant(shape: Vec<usize>, value: f64) -> Tensor {
    apply(Op::Constant(Number::new(value), Shape(shape)), &[])
}

#[track_caller]
pub(crate) fn apply(op: Op, args: &[Tensor]) -> Tensor {
    let handles: Vec<_> = args.iter().map(|tensor| tensor.0).collect();
    let result = record(|recorder| {
        let mut args = recorder.resolve_all(&handles)?;
        if op.is_elementwise() {
            broadcast_leading(recorder, &mut args)?;
        }
        let result = operate(recorder, op, args)?;
        Ok(recorder.handle(result))
    });
    Tensor(result.unwrap_or_default())
}
