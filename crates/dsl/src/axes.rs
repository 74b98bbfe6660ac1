//! How operations are told which dimensions to work along.

use std::ops::{Range, RangeFull};

use crate::composite::demand;
use crate::tensor::Tensor;

/// A dimension of a tensor, as any integer: from 0 for the outermost, or from -1 for the last.
pub trait Axis: Copy {
    #[doc(hidden)]
    fn signed(self) -> i64;
}

macro_rules! integer_axes {
    ($($integer:ty),+) => {$(
        impl Axis for $integer {
            fn signed(self) -> i64 {
                self.try_into().unwrap_or(i64::MAX)
            }
        }
    )+};
}

integer_axes!(i32, i64, isize, usize);

/// Some dimensions: one [`Axis`], an array, slice, `Vec` or range of them, `..` for all, or any of those in [`Keep`].
pub trait Axes {
    #[doc(hidden)]
    fn listed(&self, rank: usize) -> Vec<i64>;

    #[doc(hidden)]
    fn are_kept(&self) -> bool {
        false
    }
}

/// Dimensions that a reduction leaves with length 1, as PyTorch's `keepdim` does: `x - x.mean(Keep(0))`.
#[derive(Clone, Copy, Debug)]
pub struct Keep<A>(pub A);

impl<A: Axes> Axes for Keep<A> {
    fn listed(&self, rank: usize) -> Vec<i64> {
        self.0.listed(rank)
    }

    fn are_kept(&self) -> bool {
        true
    }
}

impl<A: Axis> Axes for A {
    fn listed(&self, _: usize) -> Vec<i64> {
        vec![self.signed()]
    }
}

impl<A: Axis> Axes for &[A] {
    fn listed(&self, _: usize) -> Vec<i64> {
        self.iter().map(|axis| axis.signed()).collect()
    }
}

impl<A: Axis, const N: usize> Axes for [A; N] {
    fn listed(&self, rank: usize) -> Vec<i64> {
        self.as_slice().listed(rank)
    }
}

impl<A: Axis> Axes for Vec<A> {
    fn listed(&self, rank: usize) -> Vec<i64> {
        self.as_slice().listed(rank)
    }
}

impl<A: Axis> Axes for Range<A> {
    fn listed(&self, rank: usize) -> Vec<i64> {
        // One too many is enough for the mistake to be found.
        (self.start.signed()..self.end.signed()).take(rank + 2).collect()
    }
}

impl Axes for RangeFull {
    fn listed(&self, rank: usize) -> Vec<i64> {
        (0..rank as i64).collect()
    }
}

pub(crate) const AXIS_REMEDY: &str = "`shape` gives a tensor's dimensions; its lists do not count";

/// The position among `count` that an index names, which counts from the end if it is negative.
pub(crate) fn position(index: i64, count: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + count as i64 } else { index }).ok().filter(|&at| at < count)
}

impl Tensor {
    /// The position of a dimension, which `operation` needs the tensor to have.
    pub(crate) fn axis(self, operation: &str, axis: impl Axis) -> Option<usize> {
        self.axis_among(operation, axis, self.dims()?.len())
    }

    pub(crate) fn axis_among(self, operation: &str, axis: impl Axis, rank: usize) -> Option<usize> {
        let found = position(axis.signed(), rank);
        demand(
            found.is_some(),
            &format!("`{operation}` needs dimension {}", axis.signed()),
            &[self],
            AXIS_REMEDY,
        )?;
        found
    }

    /// The same for several, which must differ.
    pub(crate) fn axes(self, operation: &str, axes: &impl Axes) -> Option<Vec<usize>> {
        let mut found = Vec::new();
        for axis in axes.listed(self.dims()?.len()) {
            let axis = self.axis(operation, axis)?;
            let rule = format!("`{operation}` needs dimension {axis} only once");
            demand(!found.contains(&axis), &rule, &[self], "name each dimension once")?;
            found.push(axis);
        }
        Some(found)
    }

    /// Does some work on rows along any dimension. As in PyTorch, a scalar counts as a row of one.
    pub(crate) fn along(
        self,
        operation: &str,
        axis: impl Axis,
        on_rows: impl FnOnce(Self) -> Option<Self>,
    ) -> Option<Self> {
        if self.dims()?.is_empty() {
            self.axis_among(operation, axis, 1)?;
            return Some(on_rows(self.reshape([1]))?.reshape([]));
        }
        let axis = self.axis(operation, axis)?;
        Some(on_rows(self.move_axis(axis, -1))?.move_axis(-1, axis))
    }
}
