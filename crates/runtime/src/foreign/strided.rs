//! Where the numbers of a view lie.

/// Kernels find their way through a view that is not dense in 32 bits.
const LARGEST_VIEW: usize = 1 << 30;

/// Three dimensions, outermost first, with the distance between neighbours along each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Strided {
    pub shape: [usize; 3],
    pub strides: [usize; 3],
}

impl Strided {
    /// Numbers that follow each other.
    pub fn dense(elements: usize) -> Self {
        Self { shape: [1, 1, elements], strides: [0, 0, 1] }
    }

    /// From the length and stride of each dimension. None if it is too large or has too many that cannot be merged.
    pub fn new(dimensions: impl DoubleEndedIterator<Item = (usize, usize)>) -> Option<Self> {
        let (mut view, mut taken) = (Self::dense(1), 0);
        for (length, stride) in dimensions.rev().filter(|&(length, _)| length != 1) {
            if taken > 0 && stride == view.shape[3 - taken] * view.strides[3 - taken] {
                view.shape[3 - taken] *= length;
            } else {
                taken += 1;
                let at = 3usize.checked_sub(taken)?;
                (view.shape[at], view.strides[at]) = (length, stride);
            }
        }
        (view.is_dense() || view.is_transposed() || view.elements() <= LARGEST_VIEW).then_some(view)
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn is_dense(&self) -> bool {
        *self == Self::dense(self.elements())
    }

    /// Whether it is a matrix whose columns are dense.
    pub(crate) fn is_transposed(&self) -> bool {
        self.shape[0] == 1 && self.shape[1] > 1 && self.strides[1] == 1
    }

    /// Where the number at this position lies.
    pub(crate) fn offset(&self, position: usize) -> usize {
        let (row, column) = (position / self.shape[2], position % self.shape[2]);
        row / self.shape[1] * self.strides[0]
            + row % self.shape[1] * self.strides[1]
            + column * self.strides[2]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view<const N: usize>(shape: [usize; N], strides: [usize; N]) -> Option<Strided> {
        Strided::new(shape.into_iter().zip(strides))
    }

    #[test]
    fn dimensions_merge_wherever_they_can() {
        assert_eq!(view([2, 1, 3, 4], [12, 7, 4, 1]), Some(Strided::dense(24)));
        assert_eq!(view([], []), Some(Strided::dense(1)));
        assert_eq!(view([2, 3, 4], [0, 0, 0]), Some(Strided { shape: [1, 1, 24], strides: [0; 3] }));
        let batch_first = view([5, 3, 2, 4], [8, 40, 4, 1]).unwrap();
        assert_eq!(batch_first, Strided { shape: [5, 3, 8], strides: [8, 40, 1] });
        assert_eq!(batch_first.offset(24 + 2 * 8 + 5), 8 + 2 * 40 + 5);
        assert_eq!(view([2, 2, 2, 2], [1, 2, 4, 8]), None);
    }
}
