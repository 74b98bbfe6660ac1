//! Lists whose length differs from row to row. They are dense lists whose loops select around the padding.

use crate::discrete::{BoolTensor, IntTensor};
use crate::list::List;
use crate::loops::at_leaves;
use crate::recorder::{Handle, record, refuse};
use crate::tensor::Tensor;
use crate::value::{Value, arranged_like, copy, handles};

/// The first few elements of a list, where the model computes how many. [`List::take`] makes one.
///
/// A `List<Ragged<T>>` is a batch of sequences of different lengths. Whatever lies beyond a sequence's end has no
/// effect on any result, even if it is NaN.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Ragged<T> {
    pub(crate) items: List<T>,
    length: IntTensor,
    /// Saves `padded` a pass over the items.
    is_padded_with_zeros: bool,
}

impl<T: Value> Value for Ragged<T> {
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
        Self::new(self.items.map_handles(replace), self.length.map_handles(replace))
    }
}

impl<T: Value> List<T> {
    /// The first `length` elements. A call fails unless `length` is from 0 to the length of the list.
    #[track_caller]
    pub fn take(self, length: IntTensor) -> Ragged<T> {
        let complaint =
            format!("a length is out of range: it must be a whole number from 0 to {}", self.show_length());
        let length = self.counts().look_up(length, &complaint);
        Ragged::new(self, IntTensor(Tensor(length.0).named("length").0))
    }

    /// The elements for which `keep` is true, in order. It must give one boolean.
    #[track_caller]
    pub fn filter(self, keep: impl FnOnce(T) -> BoolTensor) -> Ragged<T> {
        let marks = copy(&self).map(|item| one_mark("filter", keep(item)));
        let (zero, end) = (IntTensor::from(0), self.length());
        // For each position, the first kept one that is not before it.
        let ((_, count), ahead) =
            marks.enumerate().scan_right((end, zero), |(next, count), (position, is_kept)| {
                let next = is_kept.select(position, next);
                ((next, count + is_kept.to_int()), next)
            });
        let ahead = ahead.pad(0, 2, end);
        let (_, positions) = marks.scan(zero, |from, _| {
            let position = ahead.get(from);
            (position + 1, position)
        });
        Ragged::new(positions, count).map(|position| self.get(position))
    }
}

impl<T: Value> Ragged<T> {
    pub(crate) fn new(items: List<T>, length: IntTensor) -> Self {
        Self { items, length, is_padded_with_zeros: false }
    }

    pub(crate) fn padded_with_zeros(items: List<T>, length: IntTensor) -> Self {
        Self { items, length, is_padded_with_zeros: true }
    }

    /// The number of elements, as a scalar.
    pub fn length(&self) -> IntTensor {
        self.length
    }

    /// The elements, followed by zeros up to the length of the list that they were taken from.
    #[track_caller]
    pub fn padded(self) -> List<T> {
        if self.is_padded_with_zeros { self.items } else { self.map(|item| item).items }
    }

    /// Each element with its partner in a list that is as long as the one they were taken from.
    #[track_caller]
    pub fn zip<U: Value>(self, other: List<U>) -> Ragged<(T, U)> {
        Ragged::new(self.items.zip(other), self.length)
    }

    /// The elements from last to first. [`scan_right`](Self::scan_right) does without the copy that this makes.
    #[track_caller]
    pub fn reverse(self) -> Self {
        let (items, last) = (copy(&self.items), self.length - 1);
        Ragged::new(self.items.enumerate(), self.length).map(|(position, _)| items.get(last - position))
    }

    /// As [`List::map`].
    #[track_caller]
    pub fn map<Y: Value>(self, body: impl FnOnce(T) -> Y) -> Ragged<Y> {
        self.scan((), |(), item| ((), body(item))).1
    }

    /// As [`List::scan`]: the last carry is that of this sequence's own last element.
    #[track_caller]
    pub fn scan<C: Value, Y: Value>(self, initial: C, step: impl FnOnce(C, T) -> (C, Y)) -> (C, Ragged<Y>) {
        let (last, items) = self.items.enumerate().scan(initial, within(self.length, step));
        (last, Ragged::padded_with_zeros(items, self.length))
    }

    /// As [`List::scan_right`], starting at this sequence's own end.
    #[track_caller]
    pub fn scan_right<C: Value, Y: Value>(
        self,
        initial: C,
        step: impl FnOnce(C, T) -> (C, Y),
    ) -> (C, Ragged<Y>) {
        let (last, items) = self.items.enumerate().scan_right(initial, within(self.length, step));
        (last, Ragged::padded_with_zeros(items, self.length))
    }

    /// As [`List::fold`].
    #[track_caller]
    pub fn fold<C: Value>(self, initial: C, step: impl FnOnce(C, T) -> C) -> C {
        self.scan(initial, |carry, item| (step(carry, item), ())).0
    }

    /// As [`List::fold_right`].
    #[track_caller]
    pub fn fold_right<C: Value>(self, initial: C, step: impl FnOnce(C, T) -> C) -> C {
        self.scan_right(initial, |carry, item| (step(carry, item), ())).0
    }
}

/// What an operation's closure said of an element, as a scalar.
pub(crate) fn one_mark(operation: &str, mark: BoolTensor) -> BoolTensor {
    record(|recorder| {
        let value = recorder.resolve(mark.0)?;
        if recorder.program.ty(value).shape.elements() == 1 {
            return Ok(());
        }
        let problem =
            format!("`{operation}` needs one boolean for each element, but got {}", recorder.show(&[value]));
        refuse(problem, "compare one number, such as `x.row_max()`")
    });
    BoolTensor(Tensor(mark.0).reshape([]).0)
}

/// A step that keeps the carry and gives zeros from position `length` on.
fn within<C: Value, T, Y: Value>(
    length: IntTensor,
    step: impl FnOnce(C, T) -> (C, Y),
) -> impl FnOnce(C, (IntTensor, T)) -> (C, Y) {
    move |carry, (position, item)| step_if(position.less(length), carry, |carry| step(carry, item))
}

/// One step of a loop. Unless the scalar `is_live` holds, it keeps the carry and gives zeros, and nothing that it computes
/// reaches a gradient or fails the call.
pub fn step_if<C: Value, Y: Value>(is_live: BoolTensor, carry: C, step: impl FnOnce(C) -> (C, Y)) -> (C, Y) {
    let before = handles(&carry);
    record(|recorder| {
        recorder.guards.push(is_live.0);
        Ok(())
    });
    let (next, result) = step(carry);
    record(|recorder| Ok(recorder.guards.pop()));

    let mut before = before.into_iter();
    let next = next.map_handles(&mut |next| {
        // A carry that changes its type is left for the loop to report.
        let is_alike = |old: &Handle| {
            record(|recorder| Ok(recorder.ty(*old)?.computed_as() == recorder.ty(next)?.computed_as()))
                == Some(true)
        };
        before
            .next()
            .filter(|old| *old != next && is_alike(old))
            .map_or(next, |old| is_live.choose(next, old))
    });
    let zeroed = |part| at_leaves(vec![part], Box::new(|leaf| is_live.select(leaf[0], leaf[0].like(0.0))));
    (next, arranged_like(&result, handles(&result).into_iter().map(zeroed).collect()))
}
