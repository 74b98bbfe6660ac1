//! Which block owns which rows, and which of its threads takes which points of a loop.

use super::index::{Index, Variable};
use super::operations::{Form, Space};
use super::points::Points;

/// Of a block, as `BLOCK_THREADS` in `phases.cuh`.
pub(super) const THREADS: usize = 512;
pub(super) const WARP: usize = 32;
pub(super) const WARPS: usize = THREADS / WARP;
/// Up to this many values for each lane, one warp is faster than several that must meet.
const FEW_VALUES: usize = 64;

/// How the rows of one launch are dealt out. A block has several rows, or a row has several blocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owners {
    pub rows: usize,
    pub block_rows: usize,
    /// The blocks of a row. Each takes a *part* of the outputs of a loop that is *split*, and repeats the other loops.
    pub parts: usize,
}

/// The threads of a loop. A thread takes one output in each *round*, and one of its terms in each *turn*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Threads {
    /// The outputs of a block.
    pub count: usize,
    /// The threads that share an output, and the distance between them.
    pub sharing: usize,
    pub apart: usize,
    pub rounds: usize,
    pub turns: usize,
}

impl Owners {
    pub fn blocks(self) -> usize {
        self.rows.div_ceil(self.block_rows) * self.parts
    }

    /// How many of some outputs or elements a part has.
    pub fn span(self, count: usize) -> usize {
        count.div_ceil(self.parts)
    }

    /// Whether a split loop addresses only its own part of an array with so many elements.
    pub fn stays_in_part(self, space: Space, index: &Index, elements: usize) -> bool {
        index.divided(self.span(elements)).0 == space.output().divided(self.span(space.outputs)).0
    }
}

impl Threads {
    /// For a loop that computes so many values at each point.
    pub fn new(points: &Points, values: usize, owners: Owners, is_split: bool) -> Self {
        let Space { form, outputs, terms } = points.space;
        let count = if is_split { owners.span(outputs) } else { outputs * owners.block_rows };
        let (spare, all) = ((THREADS / count.next_power_of_two()).max(1), terms.next_power_of_two());
        let (sharing, apart) = match (form, &points.fastest) {
            (Form::Map, _) => (1, 1),
            (Form::RunningSum { .. }, _) => (all.min(WARP), 1),
            (_, Variable::Term) if terms >= WARP => {
                (if terms * values <= FEW_VALUES * WARP { WARP } else { spare.min(all).max(WARP) }, 1)
            }
            // Rows whose length has a factor of two would meet in the same banks.
            (_, Variable::Term) => (spare.min(all).max(1 << terms.trailing_zeros()), 1),
            _ if spare.min(all) == 1 => (1, 1),
            // Without gaps between the terms, a warp reads whole cache lines of a matrix with short rows.
            _ if count >= WARP => ((THREADS / count).min(terms), count),
            _ => (spare.min(all), THREADS / spare.min(all)),
        };
        let one_round = Self { count, sharing, apart, rounds: 1, turns: terms.div_ceil(sharing) };
        Self { rounds: count.div_ceil(one_round.at_once()), ..one_round }
    }

    /// The outputs of one round.
    pub fn at_once(self) -> usize {
        if self.apart > 1 { self.apart } else { THREADS / self.sharing }
    }

    /// How many of the threads that share an output lie in one warp.
    pub fn lanes(self) -> usize {
        self.sharing.min((WARP / self.apart).max(1))
    }

    /// The warps that share an output. If there are several, there is one round.
    pub fn warps(self) -> usize {
        self.sharing / self.lanes()
    }

    /// The warps that have work.
    pub fn busy_warps(self) -> usize {
        if self.apart > 1 { WARPS } else { (self.count * self.sharing).div_ceil(WARP).min(WARPS) }
    }
}
