//! Index maps within one tensor: reshapes, transposes, slices, broadcasts and windows.

use std::ops::Range;

use crate::Shape;

/// Where each element of a tensor lies among the row-major elements of another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Layout {
    /// The position of the first element.
    pub start: usize,
    /// The length of each dimension, and the distance between neighbours along it.
    pub dimensions: Vec<(usize, usize)>,
}

impl Layout {
    /// The row-major layout of a shape.
    pub fn dense(shape: &Shape) -> Self {
        let stride = |at: usize| shape.0[at + 1..].iter().copied().fold(1, usize::saturating_mul);
        Self { start: 0, dimensions: (0..shape.0.len()).map(|at| (shape.0[at], stride(at))).collect() }
    }

    /// Only some consecutive indices along one dimension.
    pub fn narrowed(mut self, dimension: usize, kept: Range<usize>) -> Self {
        let (length, stride) = &mut self.dimensions[dimension];
        self.start += kept.start * *stride;
        *length = kept.len();
        self
    }

    /// The shape of the tensor that it lays out.
    pub fn shape(&self) -> Shape {
        Shape(self.dimensions.iter().map(|&(length, _)| length).collect())
    }

    /// The position of the element that comes `index`th in row-major order.
    pub fn position(&self, mut index: usize) -> usize {
        self.dimensions.iter().rfold(self.start, |position, &(length, stride)| {
            let along = index % length;
            index /= length;
            position + along * stride
        })
    }

    /// The layout among the elements of a third tensor, of which `inner` lays out those that this one takes. None if
    /// that needs more than a stride for each dimension.
    pub fn after(&self, inner: &Self) -> Option<Self> {
        // Each run of `inner` is a digit of a position. A dimension may move within one digit, so long as none overflows.
        let runs = inner.runs();
        let (mut digits, mut units, mut rest) = (vec![0; runs.len()], vec![0; runs.len()], self.start);
        let mut unit = 1;
        for (at, &(length, _)) in runs.iter().enumerate().rev() {
            (digits[at], units[at]) = (rest % length, unit);
            (rest, unit) = (rest / length, unit * length);
        }
        let mut dimensions = Vec::new();
        for &(length, stride) in &self.dimensions {
            if length == 1 || stride == 0 {
                dimensions.push((length, 0));
                continue;
            }
            let at = units.iter().position(|&unit| stride.is_multiple_of(unit))?;
            let step = stride / units[at];
            digits[at] += (length - 1) * step;
            (digits[at] < runs[at].0).then_some(())?;
            dimensions.push((length, step * runs[at].1));
        }
        Some(Self { start: inner.position(self.start), dimensions })
    }

    /// Whether both take the same elements in the same order, whatever their shapes.
    pub fn takes_same(&self, other: &Self) -> bool {
        self.start == other.start && self.runs() == other.runs()
    }

    /// Whether it takes consecutive elements of a row of this shape, and not all.
    pub(crate) fn is_part_of_row(&self, row: &Shape) -> bool {
        matches!(self.runs()[..], [] | [(_, 1)]) && self.shape().elements() < row.width()
    }

    /// The dimensions without those of length 1, and with neighbours merged wherever one continues the other.
    pub fn runs(&self) -> Vec<(usize, usize)> {
        let mut runs: Vec<(usize, usize)> = Vec::new();
        for &(length, stride) in self.dimensions.iter().filter(|&&(length, _)| length != 1) {
            match runs.last_mut() {
                Some(outer) if outer.1 == length.saturating_mul(stride) => {
                    *outer = (outer.0.saturating_mul(length), stride)
                }
                _ => runs.push((length, stride)),
            }
        }
        runs
    }

    pub(super) fn lies_within(&self, shape: &Shape) -> bool {
        let reach =
            self.dimensions.iter().map(|&(length, stride)| length.saturating_sub(1).saturating_mul(stride));
        reach.fold(self.start, usize::saturating_add) < shape.elements()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(start: usize, dimensions: &[(usize, usize)]) -> Layout {
        Layout { start, dimensions: dimensions.into() }
    }

    #[test]
    fn a_composed_layout_takes_what_the_two_took() {
        let inners =
            [layout(0, &[(4, 1), (6, 4)]), layout(3, &[(2, 40), (3, 0), (4, 2)]), layout(5, &[(24, 1)])];
        let mut composed = 0;
        for inner in &inners {
            for code in 0..6 * 4 * 8 * 4 * 8 {
                let [start, rows, row, columns, column] =
                    [(1, 6), (6, 4), (24, 8), (192, 4), (768, 8)].map(|(unit, count)| code / unit % count);
                let outer = layout(start, &[(rows + 1, row), (columns + 1, column)]);
                let Some(both) = outer.after(inner).filter(|_| outer.lies_within(&inner.shape())) else {
                    continue;
                };
                composed += 1;
                for index in 0..outer.shape().elements() {
                    assert_eq!(
                        both.position(index),
                        inner.position(outer.position(index)),
                        "{outer:?} {inner:?}"
                    );
                }
            }
        }
        assert!(composed > 5000);
        assert_eq!(Layout::dense(&Shape(vec![24])).after(&inners[0]), None);
    }
}
