//! Sends the elements of a tensor's gradient back to where a rearrangement or a broadcast took them from.

use std::cmp::Reverse;

use super::writer::Writer;
use crate::program::ValueId;
use crate::{Layout, Op, Reduction, Shape};

impl Writer {
    /// A matrix, or each of its blocks, transposed.
    pub fn transpose(&mut self, matrix: ValueId) -> ValueId {
        let mut layout = Layout::dense(&self.shape(matrix));
        let rank = layout.dimensions.len();
        layout.dimensions.swap(rank - 2, rank - 1);
        self.rearrange(matrix, layout)
    }

    /// A single number in a shape that broadcasts against any other, which `[1, 1]` does not. Other tensors stay.
    pub fn without_unit_rows(&mut self, tensor: ValueId) -> ValueId {
        let shape = self.shape(tensor);
        if shape.elements() == 1 && !shape.leading().is_empty() {
            self.reshape(tensor, &Shape::default())
        } else {
            tensor
        }
    }

    /// One term of a [`Summand::Outer`](crate::program::Summand::Outer) of this shape.
    pub fn outer(&mut self, left: ValueId, right: ValueId, shape: &Shape) -> ValueId {
        let ([blocks, k, n], rows) = (shape.as_matrix().expect("verified"), self.shape(left).rows());
        let laid_out = |dimensions: [(usize, usize); 3]| Layout { start: 0, dimensions: dimensions.into() };
        let left = self.rearrange(left, laid_out([(k, 1), (blocks, k), (rows, blocks * k)]));
        let left = self.reshape(left, &Shape(vec![k, blocks * rows]));
        let right = self.rearrange(right, laid_out([(blocks, n), (rows, blocks * n), (n, 1)]));
        let product = self.apply(Op::MatMul, &[left, right]);
        if shape.0.len() == 2 {
            product
        } else {
            self.rearrange(product, laid_out([(blocks, n), (k, blocks * n), (n, 1)]))
        }
    }

    /// Sums a gradient over the columns and rows along which a tensor of this shape was repeated.
    pub fn unbroadcast(&mut self, mut gradient: ValueId, shape: &Shape) -> ValueId {
        if self.shape(gradient).width() > shape.width() {
            gradient = self.apply(Op::Reduce(Reduction::Sum), &[gradient]);
        }
        let repeats = self.shape(gradient).elements() / shape.elements();
        self.unarrange(
            gradient,
            &Layout { start: 0, dimensions: vec![(repeats, 0), (shape.elements(), 1)] },
            shape,
        )
    }

    /// The gradient of a tensor of this shape, from that of the elements that a layout takes from it.
    ///
    /// Dimensions are merged into one row from the smallest stride up, with zeros in their gaps and sums where they overlap.
    pub fn unarrange(&mut self, mut gradient: ValueId, layout: &Layout, shape: &Shape) -> ValueId {
        let given = Layout::dense(&layout.shape());
        let mut order = Vec::from_iter((0..given.dimensions.len()).filter(|&at| given.dimensions[at].0 > 1));
        order.sort_by_key(|&at| (Reverse(layout.dimensions[at].1), layout.dimensions[at].0));
        if !order.is_sorted() {
            let dimensions = order.iter().map(|&at| given.dimensions[at]).collect();
            gradient = self.rearrange(gradient, Layout { start: 0, dimensions });
        }
        let (mut start, mut width) = (layout.start, 1);
        while let Some((count, stride)) = order.pop().map(|at| layout.dimensions[at]) {
            // Zeros go on both sides of each run if the runs are columns of a table, whose rows then stay apart.
            let is_in_table = |size: usize| size.is_multiple_of(count * stride);
            let outer = order.iter().map(|&at| layout.dimensions[at].1);
            if width < stride
                && start % (count * stride) + width <= stride
                && outer.chain([shape.elements()]).all(is_in_table)
            {
                gradient = self.padded(gradient, start % stride, width, stride - width - start % stride);
                (start, width) = (start - start % stride, count * stride);
                continue;
            }
            let (reach, rows) = ((count - 1) * stride, self.shape(gradient).elements() / (count * width));
            let (before, after) = if stride < width { (reach, reach) } else { (0, stride - width) };
            let pitch = before + width + after;
            gradient = self.padded(gradient, before, width, after);
            width += reach;
            let mut dimensions = vec![(rows, count * pitch), (width, 1)];
            if pitch > stride {
                dimensions.push((count, pitch - stride));
                gradient = self.rearrange(gradient, Layout { start: before, dimensions });
                gradient = self.apply(Op::Reduce(Reduction::Sum), &[gradient]);
            } else if after > 0 {
                gradient = self.rearrange(gradient, Layout { start: 0, dimensions });
            }
        }
        gradient = self.padded(gradient, start, width, shape.elements() - start - width);
        self.reshape(gradient, shape)
    }

    /// Adds zeros around each run of `width` elements.
    fn padded(&mut self, tensor: ValueId, before: usize, width: usize, after: usize) -> ValueId {
        if before + after == 0 {
            return tensor;
        }
        let shape = Shape(vec![self.shape(tensor).elements() / width, width]);
        let [front, back] = [before, after]
            .map(|count| (count > 0).then(|| self.constant_like(tensor, 0.0, shape.with_width(count))));
        let parts = Vec::from_iter([front, Some(self.reshape(tensor, &shape)), back].into_iter().flatten());
        self.apply(Op::Concat, &parts)
    }
}
