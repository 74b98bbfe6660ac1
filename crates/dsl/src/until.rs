//! Loops that end early. They run to their bound, with the steps after the end guarded as padding is.

use crate::discrete::{BoolTensor, IntTensor};
use crate::list::List;
use crate::ragged::{Ragged, one_mark, step_if};
use crate::tensor::Tensor;
use crate::value::Value;

impl List<IntTensor> {
    /// The scalars from 0 to below `count`, for a loop that reads no data.
    #[track_caller]
    pub fn range(count: usize) -> Self {
        List::repeat(Tensor::from(0.0), count).enumerate().unzip().0
    }
}

impl<T: Value> List<T> {
    /// A [`scan`](Self::scan) that ends after the first step whose third result is true. That step's carry is the last,
    /// and its result counts. What later steps would compute has no effect, and cannot fail the call.
    #[track_caller]
    pub fn scan_until<C: Value, Y: Value>(
        self,
        initial: C,
        step: impl FnOnce(C, T) -> (C, Y, BoolTensor),
    ) -> (C, Ragged<Y>) {
        until(self, None, initial, step)
    }
}

impl<T: Value> Ragged<T> {
    /// As [`List::scan_until`], which also ends where this sequence does.
    #[track_caller]
    pub fn scan_until<C: Value, Y: Value>(
        self,
        initial: C,
        step: impl FnOnce(C, T) -> (C, Y, BoolTensor),
    ) -> (C, Ragged<Y>) {
        let length = self.length();
        until(self.items, Some(length), initial, step)
    }
}

#[track_caller]
fn until<T: Value, C: Value, Y: Value>(
    items: List<T>,
    bound: Option<IntTensor>,
    initial: C,
    step: impl FnOnce(C, T) -> (C, Y, BoolTensor),
) -> (C, Ragged<Y>) {
    let start = (initial, BoolTensor::from(false), IntTensor::from(0));
    let ((last, _, length), results) = items.scan(start, |state, item| {
        let (_, is_done, count) = state;
        let is_live = bound.map_or(!is_done, |bound| !is_done & count.less(bound));
        step_if(is_live, state, |(carry, ..)| {
            let (next, result, is_done) = step(carry, item);
            ((next, one_mark("scan_until", is_done), count + 1), result)
        })
    });
    (last, Ragged::padded_with_zeros(results, length))
}
