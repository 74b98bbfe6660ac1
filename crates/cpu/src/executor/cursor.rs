//! Evaluates address maps in the memory of a call.

use std::ptr::null_mut;

use super::context::Context;
use crate::compiler::address::{AddressMap, STEPS};
use crate::kernels::Run;
use crate::memory::{Memory, View};

/// The tensors of a tile at one step, and how they move.
pub(crate) struct Cursor {
    pub data: *mut f32,
    /// What the next row adds.
    pub point: isize,
    pub increment: Increment,
    /// For how many steps that holds.
    pub steps: i64,
}

// SAFETY: it holds only addresses in buffers of the current call.
unsafe impl Send for Cursor {}

impl Cursor {
    /// Copies the tensors of `count` points at all its steps, one step after another. Returns how many steps those are.
    ///
    /// # Safety
    /// It must have been found for so many points, and `to` must have room for all of them as single rows.
    pub unsafe fn copy_steps(mut self, to: View, count: usize, context: &Context) -> usize {
        let (points, words) = (Run { length: count, from: self.point, to: to.point }, Run::dense(to.width));
        let together = if self.increment.wrap[0].is_null() { self.steps as usize } else { 1 };
        let steps = Run { length: together, from: self.increment.step, to: count as isize * to.point };
        for step in (0..self.steps as usize).step_by(together) {
            // SAFETY: the caller's promise.
            unsafe { context.vectors.copy(&mut [steps, points, words], self.data, to.at(step * count, 0)) };
            self.increment.advance(&mut self.data);
        }
        self.steps as usize
    }
}

/// How an address changes from one step to the next.
#[derive(Clone, Copy)]
pub(crate) struct Increment {
    step: isize,
    /// The address past the end of a ring, and the one that follows instead.
    wrap: [*mut f32; 2],
}

impl Increment {
    pub fn by(step: isize) -> Self {
        Self { step, wrap: [null_mut(); 2] }
    }

    #[inline(always)]
    pub fn advance(&self, data: &mut *mut f32) {
        let next = data.wrapping_offset(self.step);
        *data = if next == self.wrap[0] { self.wrap[1] } else { next };
    }
}

impl AddressMap {
    /// Finds the tensors of `count` points for at most `steps` steps. They must be dense, and several need a strided map.
    pub fn follow(&self, point: &[i64], count: usize, steps: i64, memory: &Memory) -> Cursor {
        let counts = &mut [1, 1, steps];
        let place = self.place(point, counts);
        assert!(place.pieces.is_none(), "bug in wavefold: a tensor in pieces is read as a whole");
        let stride = place.offset.by_point.filter(|_| count > 1).unwrap_or(0);
        let tensors = |start| memory[place.buffer].tensors(start, stride, count, place.length);
        let offset = place.offset.near(point, counts);
        let (mut start, mut step, mut wrap) = (offset.value, offset.slopes[STEPS], [null_mut(); 2]);
        if let Some((hyperplane, window, distance)) = &place.ring {
            let hyperplane = hyperplane.near(point, counts);
            match (hyperplane.slopes[STEPS], step) {
                (0, _) => {}
                (1, 0) => {
                    wrap = [
                        tensors(start + (window - 1) * distance).wrapping_add(*distance as usize),
                        tensors(start),
                    ];
                    step = *distance;
                }
                _ => counts[STEPS] = 1,
            }
            start += distance * hyperplane.value.rem_euclid(*window);
        }
        let steps = counts[STEPS];
        if wrap[0].is_null() {
            // With the first step, this vouches for all between.
            tensors(start + (steps - 1) * step);
        }
        Cursor {
            data: tensors(start),
            point: stride as isize,
            increment: Increment { step: step as isize, wrap },
            steps,
        }
    }
}

/// Moves `point` to the `index`th combination of some axes.
pub(super) fn unravel(
    point: &mut [i64],
    axes: impl Iterator<Item = usize>,
    lengths: &[usize],
    mut index: usize,
) {
    for axis in axes {
        point[axis] = (index % lengths[axis]) as i64;
        index /= lengths[axis];
    }
}
