//! Some elements of a tensor in some order, whatever shape they are given.

use std::cmp::Reverse;
use std::ops::Range;

use crate::{Layout, Shape};

/// A layout in its shortest form, so that two are equal if they take the same elements in the same order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Selection(Layout);

impl Selection {
    /// Each run is a length and a stride, outermost first.
    pub fn new(start: usize, runs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let layout = Layout { start, dimensions: runs.into_iter().collect() };
        Self(Layout { start, dimensions: layout.runs() })
    }

    pub fn of(layout: &Layout) -> Self {
        Self::new(layout.start, layout.dimensions.iter().copied())
    }

    pub fn range(range: Range<usize>) -> Self {
        Self::new(range.start, [(range.len(), 1)])
    }

    pub fn whole(shape: &Shape) -> Self {
        Self::range(0..shape.elements())
    }

    /// The element of an argument that each element of an elementwise operation's result reads.
    pub fn broadcast(argument: &Shape, result: &Shape) -> Self {
        let along_row = (result.width(), usize::from(argument.width() > 1));
        Self::new(0, [(result.rows() / argument.rows(), 0), (argument.rows(), argument.width()), along_row])
    }

    pub fn layout(&self) -> &Layout {
        &self.0
    }

    pub fn start(&self) -> usize {
        self.0.start
    }

    pub fn runs(&self) -> &[(usize, usize)] {
        &self.0.dimensions
    }

    pub fn len(&self) -> usize {
        self.runs().iter().map(|&(length, _)| length).product()
    }

    /// Its positions, if they are consecutive.
    pub fn as_range(&self) -> Option<Range<usize>> {
        matches!(self.runs(), [] | [(_, 1)]).then(|| self.start()..self.start() + self.len())
    }

    pub fn has_repeats(&self) -> bool {
        self.runs().iter().any(|&(_, stride)| stride == 0)
    }

    /// Just one element if it only repeats that, and otherwise itself.
    pub fn without_uniform_repeats(self) -> Self {
        if self.runs().iter().all(|&(_, stride)| stride == 0) { Self::new(self.start(), []) } else { self }
    }

    /// The distances in its order at which a run begins or ends, from the least.
    pub fn borders(&self) -> impl Iterator<Item = usize> {
        self.runs().iter().rev().scan(1, |covered, &(length, _)| {
            *covered *= length;
            Some(*covered)
        })
    }

    /// How far it moves for a step of this distance in its order, which must not cross a border.
    pub fn stride_at(&self, distance: usize) -> usize {
        self.0.position(distance) - self.start()
    }

    /// The same among the elements of the tensor from which `inner` selects the one that this selects from.
    pub fn after(&self, inner: &Self) -> Option<Self> {
        let mut dimensions = Vec::new();
        for &(mut length, mut stride) in self.runs().iter().rev() {
            for border in inner.borders() {
                let is_crossed = 0 < stride && stride < border && border < stride * length;
                if is_crossed && border.is_multiple_of(stride) && length.is_multiple_of(border / stride) {
                    dimensions.push((border / stride, stride));
                    (length, stride) = (length / (border / stride), border);
                }
            }
            dimensions.push((length, stride));
        }
        dimensions.reverse();
        Some(Self::of(&Layout { start: self.start(), dimensions }.after(&inner.0)?))
    }

    /// The permutation of so many elements in which this one's, or like ones elsewhere, follow each other.
    pub fn completed(&self, elements: usize) -> Option<Self> {
        let mut sorted = self.runs().to_vec();
        sorted.sort_by_key(|&(_, stride)| stride);
        let (mut gaps, mut covered) = (Vec::new(), 1);
        for (length, stride) in sorted.into_iter().chain([(1, elements)]) {
            (stride >= covered && stride.is_multiple_of(covered)).then_some(())?;
            gaps.push((stride / covered, covered));
            covered = stride * length;
        }
        Some(Self::new(0, gaps.into_iter().rev().chain(self.runs().iter().copied())))
    }

    /// What undoes this one, which must be a permutation.
    pub fn inverse(&self) -> Self {
        let places = Layout::dense(&self.0.shape()).dimensions;
        let mut order = Vec::from_iter(0..places.len());
        order.sort_by_key(|&at| Reverse(self.runs()[at].1));
        Self::new(0, order.into_iter().map(|at| places[at]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(selection: &Selection) -> Vec<usize> {
        (0..selection.len()).map(|at| selection.layout().position(at)).collect()
    }

    #[test]
    fn a_range_passes_through_a_transpose_by_splitting_its_run() {
        let transposed = Selection::new(0, [(4, 1), (6, 4)]);
        let middle = Selection::range(6..18).after(&transposed).unwrap();
        assert_eq!(positions(&middle), positions(&transposed)[6..18]);
        assert_eq!(Selection::range(3..9).after(&transposed), None);
    }

    #[test]
    fn completion_makes_interleaved_gates_consecutive() {
        let gate = |at| Selection::new(at, [(6, 4)]);
        let order = gate(2).completed(24).unwrap();
        for at in 0..4 {
            assert_eq!(gate(at).after(&order.inverse()), Some(Selection::range(6 * at..6 * at + 6)));
        }
        assert_eq!(order.after(&order.inverse()), Some(Selection::range(0..24)));
    }

    #[test]
    fn windows_and_repeats_are_part_of_no_permutation() {
        assert_eq!(Selection::new(0, [(4, 1), (3, 1)]).completed(6), None);
        assert_eq!(Selection::new(0, [(4, 0), (3, 1)]).completed(3), None);
    }
}
