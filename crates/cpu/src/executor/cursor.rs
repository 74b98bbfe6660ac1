//! Evaluates address maps in the memory of a call.

use std::ptr::null_mut;

use wavefold_ir::Sizes;

use crate::compiler::address::{AddressMap, Place};
use crate::memory::Memory;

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
    /// Finds the tensors of `count` points for at most `steps` steps. Several points need a strided map.
    pub fn follow(&self, point: &[i64], count: usize, steps: i64, sizes: &Sizes, memory: &Memory) -> Cursor {
        let (index, options, otherwise) = match self {
            Self::At(place) => return place.follow(point, count, steps, sizes, memory),
            Self::Pick { index, options, otherwise } => (index, options, otherwise),
        };
        let (at, length) = (index.at(point, sizes), options.len() as i64);
        let unchanged = match index.by_step {
            Some(0) => steps,
            Some(slope) if at < 0 => {
                if slope < 0 {
                    steps
                } else {
                    (-1 - at) / slope + 1
                }
            }
            Some(slope) if at >= length => {
                if slope > 0 {
                    steps
                } else {
                    (length - at) / slope + 1
                }
            }
            _ => 1,
        };
        let chosen = usize::try_from(at).ok().and_then(|at| options.get(at)).unwrap_or(otherwise);
        chosen.follow(point, count, steps.min(unchanged), sizes, memory)
    }
}

impl Place {
    fn follow(&self, point: &[i64], count: usize, steps: i64, sizes: &Sizes, memory: &Memory) -> Cursor {
        let stride = self.offset.by_row.filter(|_| count > 1).unwrap_or(0);
        let tensors = |start| memory[self.buffer].tensors(start, stride, count, self.length);
        let (mut start, mut by_step, mut wrap) =
            (self.offset.at(point, sizes), self.offset.by_step, [null_mut(); 2]);
        if let Some((hyperplane, window, distance)) = &self.ring {
            match (hyperplane.by_step, by_step) {
                (Some(0), _) => {}
                (Some(1), Some(0)) => {
                    wrap = [
                        tensors(start + (window - 1) * distance).wrapping_add(*distance as usize),
                        tensors(start),
                    ];
                    by_step = Some(*distance);
                }
                _ => by_step = None,
            }
            start += distance * hyperplane.at(point, sizes).rem_euclid(*window);
        }
        let (step, steps) = by_step.map_or((0, 1), |step| (step, steps));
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
