//! Copies a tensor with a stride for each dimension on both sides, which is all that a `Rearrange` needs.

use wavefold_ir::{DType, Layout};

use super::element::{Element, Held};
use crate::memory::View;

/// A loop shorter than this costs more to start than to run, so a longer one goes inside it.
const SHORT: usize = 8;

/// One loop of a copy. Its strides are in words.
#[derive(Clone, Copy)]
struct Run {
    length: usize,
    from: usize,
    to: usize,
}

/// The loops that copy one tensor.
pub(crate) struct StridedCopy {
    start: usize,
    outer: Vec<Run>,
    inner: Run,
    is_wide: bool,
}

impl StridedCopy {
    /// From the numbers that `layout` names to rows that lie `pitch` words apart.
    pub fn new(layout: &Layout, dtype: DType, pitch: usize) -> Self {
        let (words, mut runs) = (dtype.words(), Vec::<Run>::new());
        let mut to = words;
        for (depth, &(length, stride)) in layout.dimensions.iter().rev().enumerate() {
            let from = stride * words;
            match runs.last_mut() {
                _ if length == 1 => {}
                Some(inner) if (from, to) == (inner.length * inner.from, inner.length * inner.to) => {
                    inner.length *= length
                }
                _ => runs.push(Run { length, from, to }),
            }
            to = if depth == 0 { pitch } else { to * length };
        }
        let longest = (0..runs.len()).rev().max_by_key(|&at| runs[at].length.min(SHORT));
        let inner = longest.map_or(Run { length: 1, from: 0, to: 0 }, |at| runs.remove(at));
        runs.reverse();
        Self { start: layout.start * words, outer: runs, inner, is_wide: words > 1 }
    }

    /// # Safety
    /// The views must be valid for `count` points, be those that it was made for, and not overlap.
    #[inline(never)]
    pub unsafe fn run(&self, from: View, to: View, count: usize) {
        for point in 0..count {
            let (from, to) = (from.at(point, 0).wrapping_add(self.start), to.at(point, 0));
            // SAFETY: the caller's promise.
            unsafe {
                match self.is_wide {
                    true => nested::<i64>(&self.outer, self.inner, from, to),
                    false => nested::<f32>(&self.outer, self.inner, from, to),
                }
            }
        }
    }
}

unsafe fn nested<T: Element>(outer: &[Run], inner: Run, from: *const f32, to: *mut f32) {
    // SAFETY: each loop keeps to the caller's tensors.
    unsafe {
        match outer {
            [] => innermost::<T>(inner, from, to),
            [run] => (0..run.length)
                .for_each(|at| innermost::<T>(inner, from.add(at * run.from), to.add(at * run.to))),
            [run, rest @ ..] => (0..run.length)
                .for_each(|at| nested::<T>(rest, inner, from.add(at * run.from), to.add(at * run.to))),
        }
    }
}

#[inline(always)]
unsafe fn innermost<T: Element>(run: Run, from: *const f32, to: *mut f32) {
    let (source, target) = (from.cast::<Held<T>>(), to.cast::<Held<T>>());
    // SAFETY: the caller's promise.
    unsafe {
        if run.to == T::WORDS && run.from == T::WORDS && run.length >= SHORT {
            std::ptr::copy_nonoverlapping(source, target, run.length);
        } else if run.to == T::WORDS && run.from == 0 {
            std::slice::from_raw_parts_mut(target, run.length).fill(*source);
        } else {
            for at in 0..run.length {
                *to.add(at * run.to).cast::<Held<T>>() = *from.add(at * run.from).cast();
            }
        }
    }
}
