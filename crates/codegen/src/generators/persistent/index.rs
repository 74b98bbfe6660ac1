//! Positions in a row-major tensor, as sums of digits of a loop's variables.
//!
//! Reshapes, transposes and broadcasts divide a position and put it together again. Here that cancels, so that equal
//! positions compare equal and a kernel divides only where it must.
//!
//! ```text
//! (output * 512 + term) % 512              =>   term
//! output / 10 * 10 + output % 10           =>   output
//! ```

use std::ops::{Add, Mul};
use std::rc::Rc;

use wavefold_ir::nests::NodeId;

/// A number that is known only in the kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Variable {
    /// Which of a loop's results is computed, and which of that result's terms.
    Output,
    Term,
    /// The place that a sort has found for its output.
    Rank,
    /// The column that an element of this value names, or 0 if there is none.
    Column(NodeId, Rc<Index>),
    /// A position whose digits do not follow from those of its own variables.
    Whole(Rc<Index>),
}

/// `variable / unit % length * stride`, of a variable below `range`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Digit {
    pub variable: Variable,
    pub range: usize,
    pub unit: usize,
    pub length: usize,
    pub stride: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Index {
    pub start: usize,
    /// In order, and as few as can be.
    pub digits: Vec<Digit>,
}

impl Digit {
    /// Whether it needs no remainder.
    pub fn is_highest(&self) -> bool {
        self.unit * self.length >= self.range
    }
}

impl Index {
    pub fn of(variable: Variable, range: usize) -> Self {
        Self::new(0, vec![Digit { variable, range, unit: 1, length: range, stride: 1 }])
    }

    fn new(start: usize, mut given: Vec<Digit>) -> Self {
        given.sort();
        let mut digits: Vec<Digit> = Vec::new();
        for digit in given {
            let continues = |lower: &&mut Digit| {
                (&lower.variable, lower.range) == (&digit.variable, digit.range)
                    && (lower.unit * lower.length, lower.stride * lower.length) == (digit.unit, digit.stride)
            };
            match digits.last_mut().filter(continues) {
                Some(lower) => lower.length *= digit.length,
                None => digits.push(digit),
            }
        }
        digits.iter_mut().for_each(|it| it.length = it.length.min(it.range.div_ceil(it.unit)));
        digits.retain(|digit| digit.length > 1 && digit.stride > 0);
        Self { start, digits }
    }

    /// No position is larger.
    fn largest(&self) -> usize {
        self.start + self.digits.iter().map(|digit| (digit.length - 1) * digit.stride).sum::<usize>()
    }

    /// The quotient and the remainder.
    pub fn divided(&self, by: usize) -> (Self, Self) {
        let (mut high, mut low) = (Vec::new(), Vec::new());
        for digit in self.digits.iter().cloned() {
            let below = by / digit.stride;
            if digit.stride.is_multiple_of(by) {
                high.push(Digit { stride: digit.stride / by, ..digit });
            } else if by.is_multiple_of(digit.stride)
                && digit.length > below
                && (digit.length.is_multiple_of(below) || digit.is_highest())
            {
                let (unit, length) = (digit.unit * below, digit.length.div_ceil(below));
                high.push(Digit { unit, length, stride: 1, ..digit.clone() });
                low.push(Digit { length: below, ..digit });
            } else {
                low.push(digit);
            }
        }
        let (high, low) = (Self::new(self.start / by, high), Self::new(self.start % by, low));
        let range = low.largest() + 1;
        if range <= by {
            return (high, low);
        }
        let (overflow, remainder) = Self::of(Variable::Whole(low.into()), range).divided(by);
        (high + overflow, remainder)
    }

    /// How far it moves when a variable counts on by one, at most places.
    pub fn stride_along(&self, variable: &Variable) -> usize {
        let lowest = self.digits.iter().filter(|digit| digit.unit == 1);
        let each = lowest.map(|digit| match &digit.variable {
            Variable::Whole(inner) => digit.stride * inner.stride_along(variable),
            Variable::Column(_, at) if at.depends_on(variable) => digit.stride * digit.length,
            own => digit.stride * usize::from(own == variable),
        });
        each.sum()
    }

    /// Whether the points of a loop reach each of so many positions once.
    pub fn is_permutation(&self, count: usize) -> bool {
        let mut digits = Vec::from_iter(&self.digits);
        digits.sort_by_key(|digit| digit.stride);
        let covered = digits.iter().try_fold(1, |below, digit| {
            let is_plain = matches!(digit.variable, Variable::Output | Variable::Term);
            let is_apart = |other: &&Digit| {
                other.variable != digit.variable
                    || other.stride == digit.stride
                    || other.unit.is_multiple_of(digit.unit * digit.length)
                    || digit.unit.is_multiple_of(other.unit * other.length)
            };
            let is_whole = digit.range.is_multiple_of(digit.unit * digit.length);
            (is_plain && is_whole && digit.stride == below && digits.iter().all(is_apart))
                .then_some(below * digit.length)
        });
        self.start == 0 && covered == Some(count)
    }

    /// The elements that name its columns.
    pub fn columns(&self) -> Vec<(NodeId, &Self)> {
        let each = self.digits.iter().flat_map(|digit| match &digit.variable {
            Variable::Whole(inner) => inner.columns(),
            Variable::Column(node, at) => vec![(*node, &**at)],
            _ => Vec::new(),
        });
        each.collect()
    }

    pub fn depends_on(&self, variable: &Variable) -> bool {
        self.digits.iter().any(|digit| match &digit.variable {
            Variable::Whole(inner) | Variable::Column(_, inner) => inner.depends_on(variable),
            own => own == variable,
        })
    }
}

impl Add for Index {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self::new(self.start + other.start, [self.digits, other.digits].concat())
    }
}

impl Add<usize> for Index {
    type Output = Self;
    fn add(self, distance: usize) -> Self {
        Self { start: self.start + distance, ..self }
    }
}

impl Mul<usize> for Index {
    type Output = Self;
    fn mul(mut self, factor: usize) -> Self {
        self.digits.iter_mut().for_each(|digit| digit.stride *= factor);
        Self::new(self.start * factor, self.digits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluated(index: &Index, [output, term]: [usize; 2]) -> usize {
        let digits = index.digits.iter().map(|digit| {
            let whole = match &digit.variable {
                Variable::Output => output,
                Variable::Whole(inner) => evaluated(inner, [output, term]),
                _ => term,
            };
            let quotient = whole / digit.unit;
            digit.stride * if digit.is_highest() { quotient } else { quotient % digit.length }
        });
        index.start + digits.sum::<usize>()
    }

    #[test]
    fn a_position_divides_as_its_numbers_do() {
        let (output, term) = (Index::of(Variable::Output, 14), Index::of(Variable::Term, 4));
        for code in 0..7 * 5 * 3 * 8 * 5 {
            let [outer, inner, start, first, second] =
                [(1, 7), (7, 5), (35, 3), (105, 8), (840, 5)].map(|(unit, count)| code / unit % count);
            let (first, second) = (first + 1, second + 2);
            let (high, low) = (output.clone() * outer + term.clone() * inner + start).divided(first);
            let (quotient, remainder) = (low * 3 + high).divided(second);
            for at in (0..14 * 4).map(|point| [point / 4, point % 4]) {
                let position = at[0] * outer + at[1] * inner + start;
                let swapped = position % first * 3 + position / first;
                let got = [&quotient, &remainder].map(|index| evaluated(index, at));
                assert_eq!(got, [swapped / second, swapped % second], "{quotient:?} {remainder:?}");
            }
        }
    }

    #[test]
    fn what_is_taken_apart_and_put_together_is_unchanged() {
        let output = Index::of(Variable::Output, 1150);
        for width in [1, 8, 10, 115, 1150, 2000] {
            let (row, column) = output.divided(width);
            assert_eq!(row * width + column, output);
        }
    }
}
