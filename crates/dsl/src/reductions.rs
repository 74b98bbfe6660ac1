//! Reductions and running reductions along any dimensions.

use wavefold_ir::{DType, Op};

use crate::axes::{Axes, Axis};
use crate::composite::composite;
use crate::constants::{EXACT_IN_F32, fast_columns};
use crate::discrete::{BoolTensor, IntTensor};
use crate::limits::element_count;
use crate::tensor::{Tensor, apply};

impl Tensor {
    /// The sum along some dimensions. Like every reduction it removes them, unless they are given in [`Keep`](crate::Keep).
    #[track_caller]
    pub fn sum(self, axes: impl Axes) -> Self {
        self.reduced("sum", axes, |rows| rows.added_by(Self::row_sum))
    }

    /// The mean along some dimensions.
    #[track_caller]
    pub fn mean(self, axes: impl Axes) -> Self {
        self.reduced("mean", axes, Self::row_mean)
    }

    /// The mean square of the distance from the mean, along some dimensions.
    #[track_caller]
    pub fn variance(self, axes: impl Axes) -> Self {
        self.reduced("variance", axes, |rows| (rows - rows.row_mean()).square().row_mean())
    }

    /// The product along some dimensions.
    #[track_caller]
    pub fn prod(self, axes: impl Axes) -> Self {
        self.reduced("prod", axes, |rows| {
            // By halves, so that the gradient needs no division and is right at zeros.
            let mut rows = rows.widened();
            while let width @ 2.. = rows.width() {
                let pairs = rows.slice(0..width / 2) * rows.slice(width / 2..width / 2 * 2);
                rows =
                    if width % 2 == 0 { pairs } else { Self::concat([pairs, rows.slice(width - 1..width)]) };
            }
            rows
        })
    }

    /// The largest element along some dimensions, or NaN if there is one.
    #[track_caller]
    pub fn amax(self, axes: impl Axes) -> Self {
        self.reduced("amax", axes, Self::row_max)
    }

    /// The least element along some dimensions, or NaN if there is one.
    #[track_caller]
    pub fn amin(self, axes: impl Axes) -> Self {
        self.reduced("amin", axes, |rows| rows.order_reversed().row_max().order_reversed())
    }

    /// Whether any element along some dimensions is not 0.
    #[track_caller]
    pub fn any(self, axes: impl Axes) -> BoolTensor {
        BoolTensor(Self(self.is_nonzero().0).reduced("any", axes, Self::row_max).0)
    }

    /// Whether no element along some dimensions is 0.
    #[track_caller]
    pub fn all(self, axes: impl Axes) -> BoolTensor {
        let none_is_false = |rows: Self| rows.bitwise_not().row_max().bitwise_not();
        BoolTensor(Self(self.is_nonzero().0).reduced("all", axes, none_is_false).0)
    }

    /// The logarithm of the sum of the exponentials along some dimensions, without overflow.
    #[track_caller]
    pub fn logsumexp(self, axes: impl Axes) -> Self {
        self.floating().reduced("logsumexp", axes, |rows| {
            let shift = rows.detach().row_max().finite_or_zero();
            (rows - shift).exp().row_sum().log() + shift
        })
    }

    /// The column of each row's first NaN, or else of its first largest element, as a row of width 1.
    #[track_caller]
    pub fn argmax(self) -> IntTensor {
        self.is_extreme(self.row_max()).first_column()
    }

    /// The same for the least element.
    #[track_caller]
    pub fn argmin(self) -> IntTensor {
        self.order_reversed().argmax()
    }

    /// As [`argmax`](Self::argmax), along some dimensions. Several count as one, in row-major order.
    #[track_caller]
    pub fn argmax_along(self, axes: impl Axes) -> IntTensor {
        IntTensor(self.reduced("argmax_along", axes, |rows| Self(rows.argmax().0)).0)
    }

    /// The same for the least element.
    #[track_caller]
    pub fn argmin_along(self, axes: impl Axes) -> IntTensor {
        IntTensor(self.reduced("argmin_along", axes, |rows| Self(rows.argmin().0)).0)
    }

    /// Each element plus all before it along one dimension.
    #[track_caller]
    pub fn cumsum(self, axis: impl Axis) -> Self {
        let running = |rows| apply(Op::RunningSum { is_reversed: false }, &[rows]);
        composite(|| self.along("cumsum", axis, |rows| Some(rows.added_by(running))))
    }

    /// Each element times all before it along one dimension.
    #[track_caller]
    pub fn cumprod(self, axis: impl Axis) -> Self {
        self.widened().running("cumprod", axis, |before, x| before * x)
    }

    /// The largest of each element and all before it along one dimension.
    #[track_caller]
    pub fn cummax(self, axis: impl Axis) -> Self {
        self.running("cummax", axis, Self::max)
    }

    /// The least of each element and all before it along one dimension.
    #[track_caller]
    pub fn cummin(self, axis: impl Axis) -> Self {
        self.running("cummin", axis, Self::min)
    }

    /// The running [`logsumexp`](Self::logsumexp) along one dimension.
    #[track_caller]
    pub fn logcumsumexp(self, axis: impl Axis) -> Self {
        self.floating().running("logcumsumexp", axis, Self::logaddexp)
    }

    /// Whether each element is NaN or equals `extreme`.
    #[track_caller]
    pub(crate) fn is_extreme(self, extreme: Self) -> BoolTensor {
        if self.dtype().is_float() { self.equals(extreme) | self.is_nan() } else { self.equals(extreme) }
    }

    /// Floats as they are, and all else as 64-bit integers, whose sums and products do not wrap so soon.
    #[track_caller]
    fn widened(self) -> Self {
        if self.dtype().is_float() || self.dtype() == DType::U64 { self } else { self.converted(DType::I64) }
    }

    fn added_by(self, add_up: impl FnOnce(Self) -> Self) -> Self {
        match self.dtype() {
            DType::Bool if self.width() <= EXACT_IN_F32 => add_up(self).converted(DType::I64),
            _ => add_up(self.widened()),
        }
    }

    /// Applies a reduction of rows to the rows that some dimensions make together.
    #[track_caller]
    fn reduced(self, operation: &str, axes: impl Axes, of_rows: impl FnOnce(Self) -> Self) -> Self {
        composite(|| {
            let shape = self.dims()?;
            if shape.is_empty() {
                return self.along(operation, axes.listed(0).pop().unwrap_or(0), |row| Some(of_rows(row)));
            }
            let chosen = self.axes(operation, &axes)?;
            let (gone, staying): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|axis| chosen.contains(axis));
            let lengths = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| shape[axis]));
            let rows = self.permute([&staying[..], &gone].concat());
            let result =
                of_rows(rows.reshape([lengths(&staying), vec![element_count(&lengths(&gone))]].concat()));
            let kept = (0..shape.len()).map(|axis| if gone.contains(&axis) { 1 } else { shape[axis] });
            Some(result.reshape(if axes.are_kept() { kept.collect() } else { lengths(&staying) }))
        })
    }

    /// A running reduction in a logarithmic number of rounds, each of which doubles how far back an element has looked.
    #[track_caller]
    fn running(self, operation: &str, axis: impl Axis, combine: impl Fn(Self, Self) -> Self) -> Self {
        let on_rows = |mut rows: Self| {
            let (width, mut reach) = (rows.width(), 1);
            while reach < width {
                let later = combine(rows.slice(0..width - reach), rows.slice(reach..width));
                (rows, reach) = (Self::concat([rows.slice(0..reach), later]), 2 * reach);
            }
            Some(rows)
        };
        composite(|| self.along(operation, axis, on_rows))
    }
}

impl BoolTensor {
    /// The first column that is true in each row, which must have one.
    #[track_caller]
    pub(crate) fn first_column(self) -> IntTensor {
        let width = Tensor(self.0).width();
        let negated = -fast_columns(width);
        (-self.select(negated, negated.like(-(width as f64))).row_max()).to_int()
    }
}
