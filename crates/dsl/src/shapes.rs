//! Tensors with the same elements, or some of them, in another arrangement. Each is one index map.

use std::ops::Range;

use wavefold_ir::{Layout, Shape};

use crate::axes::{AXIS_REMEDY, Axes, Axis, position};
use crate::composite::{composite, demand};
use crate::limits::element_count;
use crate::operations::repeating;
use crate::recorder::record;
use crate::tensor::Tensor;

impl Tensor {
    /// The dimensions, outermost first. There are none for a scalar, and for any tensor once the trace has failed.
    #[track_caller]
    pub fn shape(self) -> Vec<usize> {
        record(|recorder| Ok(recorder.ty(self.0)?.shape.0.clone())).unwrap_or_default()
    }

    /// The same elements, in row-major order, in another shape.
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Vec<usize>>) -> Self {
        let shape = Shape(shape.into());
        self.rearranged(&format!("`reshape` to {shape} needs as many elements"), |old| {
            (element_count(&shape.0) == old.elements()).then(|| Layout::dense(&shape))
        })
    }

    /// All elements as one row.
    #[track_caller]
    pub fn flatten(self) -> Self {
        self.reshape([element_count(&self.shape())])
    }

    /// Swaps two dimensions.
    #[track_caller]
    pub fn transpose(self, a: impl Axis, b: impl Axis) -> Self {
        let (a, b) = (a.signed(), b.signed());
        self.rearranged(&format!("`transpose` needs dimensions {a} and {b}"), |old| {
            let mut layout = Layout::dense(old);
            layout.dimensions.swap(position(a, old.0.len())?, position(b, old.0.len())?);
            Some(layout)
        })
    }

    /// The matrix, or each of a batch, transposed.
    #[track_caller]
    pub fn t(self) -> Self {
        self.transpose(-2, -1)
    }

    /// The dimensions in this order.
    #[track_caller]
    pub fn permute(self, order: impl Axes) -> Self {
        composite(|| {
            let (order, old) = (self.axes("permute", &order)?, self.layout()?.dimensions);
            demand(order.len() == old.len(), "`permute` needs every dimension", &[self], AXIS_REMEDY)?;
            Some(
                self.laid_out(Layout { start: 0, dimensions: order.iter().map(|&axis| old[axis]).collect() }),
            )
        })
    }

    /// Moves one dimension to another position. The others keep their order.
    #[track_caller]
    pub fn move_axis(self, from: impl Axis, to: impl Axis) -> Self {
        composite(|| {
            let mut layout = self.layout()?;
            let moved = layout.dimensions.remove(self.axis("move_axis", from)?);
            layout.dimensions.insert(self.axis("move_axis", to)?, moved);
            Some(self.laid_out(layout))
        })
    }

    /// Adds a dimension of length 1, which has this position in the result.
    #[track_caller]
    pub fn unsqueeze(self, axis: impl Axis) -> Self {
        composite(|| {
            let mut shape = self.dims()?;
            shape.insert(self.axis_among("unsqueeze", axis, shape.len() + 1)?, 1);
            Some(self.reshape(shape))
        })
    }

    /// Removes a dimension, which must have length 1.
    #[track_caller]
    pub fn squeeze(self, axis: impl Axis) -> Self {
        composite(|| {
            let (mut shape, axis) = (self.dims()?, self.axis("squeeze", axis)?);
            let rule = format!("`squeeze` needs a length of 1 in dimension {axis}");
            demand(shape.remove(axis) == 1, &rule, &[self], "use `at` to pick one index")?;
            Some(self.reshape(shape))
        })
    }

    /// One index along a dimension, which the result lacks. A negative index counts from the end.
    #[track_caller]
    pub fn at(self, axis: impl Axis, index: impl Axis) -> Self {
        let (axis, index) = (axis.signed(), index.signed());
        self.rearranged(&format!("`at` needs the index {index} in dimension {axis}"), |old| {
            let mut layout = Layout::dense(old);
            let (length, stride) = layout.dimensions.remove(position(axis, old.0.len())?);
            layout.start = position(index, length)? * stride;
            Some(layout)
        })
    }

    /// Some consecutive indices along one dimension.
    #[track_caller]
    pub fn narrow(self, axis: impl Axis, kept: Range<usize>) -> Self {
        let axis = axis.signed();
        self.rearranged(&format!("`narrow` needs the indices {kept:?} in dimension {axis}"), |old| {
            let axis = position(axis, old.0.len())?;
            (!kept.is_empty() && kept.end <= old.0[axis]).then(|| Layout::dense(old).narrowed(axis, kept))
        })
    }

    /// The indices 0, `step`, `2 * step` and so on along one dimension. After [`narrow`](Self::narrow), it gives any
    /// strided slice.
    #[track_caller]
    pub fn step_by(self, axis: impl Axis, step: usize) -> Self {
        let axis = axis.signed();
        self.rearranged(&format!("`step_by` needs dimension {axis} and a step above 0"), |old| {
            let mut layout = Layout::dense(old);
            let (length, stride) =
                &mut layout.dimensions[position(axis, old.0.len()).filter(|_| step > 0)?];
            (*length, *stride) = (length.div_ceil(step), *stride * step.min(*length));
            Some(layout)
        })
    }

    /// Windows of `size` indices along one dimension, `step` apart. That dimension counts them, and a new last one runs
    /// within each.
    #[track_caller]
    pub fn unfold(self, axis: impl Axis, size: usize, step: usize) -> Self {
        let axis = axis.signed();
        let rule =
            format!("`unfold` needs a window of {size} to fit in dimension {axis}, and a step above 0");
        self.rearranged(&rule, |old| {
            let (mut layout, axis) = (Layout::dense(old), position(axis, old.0.len())?);
            let (length, stride) = layout.dimensions[axis];
            let count = length.checked_sub(size).filter(|_| size > 0)?.checked_div(step)? + 1;
            layout.dimensions[axis] = (count, stride * step.min(length));
            layout.dimensions.push((size, stride));
            Some(layout)
        })
    }

    /// A diagonal of the last two dimensions, as a row: 0 is the main one, and 1 the one above it.
    #[track_caller]
    pub fn diagonal(self, offset: isize) -> Self {
        self.rearranged(&format!("`diagonal` needs a matrix with diagonal {offset}"), |old| {
            let mut layout = Layout::dense(old);
            let ((columns, _), (rows, _)) = (layout.dimensions.pop()?, layout.dimensions.pop()?);
            let (row, column) = (offset.min(0).unsigned_abs(), offset.max(0).unsigned_abs());
            let length = rows.saturating_sub(row).min(columns.saturating_sub(column));
            layout.dimensions.push((length, columns + 1));
            (length > 0).then(|| Layout { start: row * columns + column, ..layout })
        })
    }

    /// Repeats the tensor along each dimension of `shape` that it lacks or has as 1.
    #[track_caller]
    pub fn broadcast_to(self, shape: impl Into<Vec<usize>>) -> Self {
        let shape = Shape(shape.into());
        self.rearranged(&format!("`broadcast_to` {shape} needs dimensions that are 1 or end alike"), |old| {
            repeating(old, &shape)
        })
    }

    #[track_caller]
    fn rearranged(self, rule: &str, layout: impl FnOnce(&Shape) -> Option<Layout>) -> Self {
        composite(|| {
            let layout = layout(&Shape(self.dims()?));
            demand(layout.is_some(), rule, &[self], AXIS_REMEDY)?;
            Some(self.laid_out(layout?))
        })
    }
}
