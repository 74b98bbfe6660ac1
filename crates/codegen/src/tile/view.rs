//! Strided views of a flat value, whose dimensions need not be those of any shape.

use wavefold_ir::Layout;

/// One dimension of a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub length: usize,
    pub stride: usize,
}

/// Some elements of a value in row-major order. It has as few runs as it can.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct View {
    pub value: usize,
    pub start: usize,
    pub runs: Vec<Run>,
}

impl View {
    pub fn new(value: usize, start: usize, given: impl IntoIterator<Item = Run>) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for run in given.into_iter().filter(|run| run.length > 1) {
            match runs.last_mut() {
                Some(outer) if outer.stride == run.length * run.stride => {
                    *outer = Run { length: outer.length * run.length, ..run };
                }
                _ => runs.push(run),
            }
        }
        Self { value, start, runs }
    }

    pub fn dense(value: usize, length: usize) -> Self {
        Self::new(value, 0, [Run { length, stride: 1 }])
    }

    pub fn elements(&self) -> usize {
        self.runs.iter().map(|run| run.length).product()
    }

    /// How many elements one step along each run passes over, and last how many there are in all.
    pub fn cuts(&self) -> impl Iterator<Item = usize> + '_ {
        let outer = self.runs.iter().rev().scan(1, |unit, run| {
            *unit *= run.length;
            Some(*unit)
        });
        [1].into_iter().chain(outer)
    }

    /// The distance in the value between elements that lie `unit` apart here, within one run.
    pub fn stride_at(&self, unit: usize) -> usize {
        let below = self.runs.iter().rev().zip(self.cuts()).filter(|&(_, cut)| cut <= unit).last();
        below.map_or(0, |(run, cut)| run.stride * (unit / cut))
    }

    /// The elements that a layout takes from these. None if strides cannot say that.
    pub fn take(&self, layout: &Layout) -> Option<Self> {
        // Each run is a digit of a position. A dimension may move within digits, so long as none overflows.
        let inner = Vec::from_iter(self.runs.iter().rev().zip(self.cuts()));
        let mut digits = Vec::from_iter(inner.iter().map(|&(run, unit)| layout.start / unit % run.length));
        let start = inner.iter().zip(&digits).map(|((run, _), digit)| run.stride * digit).sum::<usize>();
        let mut runs = Vec::new();
        for &(mut length, mut stride) in layout.dimensions.iter().rev() {
            if stride == 0 {
                runs.push(Run { length, stride });
                continue;
            }
            while length > 1 {
                let at = inner.iter().rposition(|&(_, unit)| stride.is_multiple_of(unit))?;
                let (run, step) = (inner[at].0, stride / inner[at].1);
                let own = if (length - 1) * step < run.length { length } else { run.length / step };
                (own > 1 && length.is_multiple_of(own)).then_some(())?;
                digits[at] += (own - 1) * step;
                (digits[at] < run.length).then_some(())?;
                runs.push(Run { length: own, stride: step * run.stride });
                (length, stride) = (length / own, stride * own);
            }
        }
        Some(Self::new(self.value, self.start + start, runs.into_iter().rev()))
    }
}

/// Sorts some cuts, and says whether each then divides the next.
pub(super) fn form_chain(cuts: &mut Vec<usize>) -> bool {
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).all(|pair| pair[1].is_multiple_of(pair[0]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(view: &View, mut index: usize) -> usize {
        view.runs.iter().rfold(view.start, |position, run| {
            let along = index % run.length;
            index /= run.length;
            position + along * run.stride
        })
    }

    #[test]
    fn a_view_of_a_view_takes_what_the_two_took() {
        let view = |start, runs: &[[usize; 2]]| {
            View::new(0, start, runs.iter().map(|&[length, stride]| Run { length, stride }))
        };
        let mut composed = 0;
        for inner in [view(0, &[[4, 1], [6, 4]]), view(3, &[[2, 40], [3, 0], [4, 2]]), view(5, &[[24, 1]])] {
            for code in 0..4 * 4 * 13 * 12 * 5 {
                let [start, rows, row, columns, column] =
                    [(1, 4), (4, 4), (16, 13), (208, 12), (2496, 5)].map(|(unit, count)| code / unit % count);
                let layout = Layout { start, dimensions: vec![(rows + 1, row), (columns + 1, column)] };
                let fits = start + rows * row + columns * column < 24;
                let Some(both) = inner.take(&layout).filter(|_| fits) else { continue };
                composed += 1;
                for index in 0..layout.shape().elements() {
                    assert_eq!(position(&both, index), position(&inner, layout.position(index)));
                }
            }
        }
        assert!(composed > 5000);
        let transposed = view(0, &[[4, 1], [6, 4]]);
        assert_eq!(transposed.take(&Layout { start: 0, dimensions: vec![(24, 1)] }), Some(transposed));
    }
}
