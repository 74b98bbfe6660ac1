//! The shapes of the kernels' blocks, and the shared memory that they take. The prelude asserts the same sizes.

use wavefold_ir::{Decay, Feedback};

use super::cost;
use super::scan::{SPAN, SQUARE, Scan};
use crate::context::Context;
use crate::matrix::rows::Side;

pub(super) const WARP: usize = 32;
const MOST_CONSUMERS: usize = 8;
const SLOTS: [usize; 6] = [8, 7, 6, 4, 3, 2];
const MOST_TOGETHER: usize = 4;
/// Of one of a multiprocessor's four schedulers.
const REGISTERS_PER_LANE: usize = 512;
/// What a warp of the columns kernel needs beside its state.
const WORKING_REGISTERS: usize = 64;
/// The warps of the keys kernel take all the registers that a thread can have.
const MOST_KEY_WARPS: usize = 8;

/// Of the columns kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Columns {
    /// Those of one block.
    pub columns: usize,
    /// Each has a producer warp.
    pub slots: usize,
    /// The blocks on one multiprocessor.
    pub together: usize,
}

/// How the columns kernel runs long calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pieces {
    pub layout: Columns,
    pub count: usize,
    pub from_steps: usize,
}

/// Of the keys kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct KeyRows {
    /// Those that a block has at a time.
    pub keys: usize,
    /// With two, a span arrives while the one after it is worked on.
    pub sides: usize,
    pub together: usize,
    pub segments: usize,
}

/// Of a `StepTile`.
const fn tile_bytes(number_bytes: usize, steps: usize, width: usize) -> usize {
    number_bytes * steps * (width + 8)
}

/// Of a `DecayTable`.
const TABLE_BYTES: usize = tile_bytes(4, SQUARE + 1, SQUARE);

fn decay_tile_bytes(scan: &Scan, steps: usize, keys: usize) -> usize {
    tile_bytes(if scan.has_narrow_decays { 2 } else { 4 }, steps, keys)
}

impl Columns {
    /// For each number of columns, the fastest that fits.
    pub fn all(context: &Context, scan: &Scan) -> Vec<Self> {
        let squares = scan.padded_values() / SQUARE;
        let divides = |&consumers: &usize| {
            squares.is_multiple_of(consumers)
                && (consumers == squares || !scan.reduced.contains(&Side::Values))
        };
        let each = (1..=MOST_CONSUMERS).rev().filter(divides).filter_map(|consumers| {
            let shapes = (1..=MOST_TOGETHER).flat_map(|together| {
                SLOTS.map(|slots| Self { columns: consumers * SQUARE, slots, together })
            });
            let us = |layout: &Self| cost::columns_us(context, scan, layout);
            shapes.filter(|layout| layout.fits(context, scan)).min_by(|a, b| us(a).total_cmp(&us(b)))
        });
        each.collect()
    }

    fn fits(&self, context: &Context, scan: &Scan) -> bool {
        let registers = WORKING_REGISTERS + scan.padded_keys().max(128) / 2;
        (self.together * self.warps()).div_ceil(4) * registers <= REGISTERS_PER_LANE
            && self.shared_bytes(scan) <= context.request.target.shared_bytes_among(self.together)
    }

    pub fn consumers(&self) -> usize {
        self.columns / SQUARE
    }

    pub fn warps(&self) -> usize {
        self.consumers() + self.slots
    }

    /// The blocks that divide a head's columns. A summary also has a column for each key.
    pub fn slices(&self, scan: &Scan, summarises: bool) -> usize {
        (scan.padded_values() + if summarises { scan.padded_keys() } else { 0 }).div_ceil(self.columns)
    }

    pub fn value_tiles(scan: &Scan) -> usize {
        if scan.is_adjoint() { scan.writers() } else { 1 + usize::from(scan.has_second_result()) }
    }

    pub fn shared_bytes(&self, scan: &Scan) -> usize {
        const BARRIERS: usize = 16;
        let (keys, per_key) = (scan.padded_keys(), scan.step.decay == Decay::PerKey);
        let readers = if scan.step.feedback == Feedback::Delta && !per_key { 1 } else { scan.readers() };
        let chunk = (readers + scan.writers()) * tile_bytes(2, SQUARE, keys)
            + Self::value_tiles(scan) * tile_bytes(2, SQUARE, self.columns)
            + scan.readers() * scan.writers() * tile_bytes(2, SQUARE, SQUARE)
            + (scan.readers() - 1) * TABLE_BYTES
            + if per_key { decay_tile_bytes(scan, SQUARE, keys) + 4 * keys } else { TABLE_BYTES };
        self.slots * (chunk + BARRIERS)
    }
}

impl KeyRows {
    /// None if none fits.
    pub fn fastest(context: &Context, scan: &Scan) -> Option<Self> {
        let (squares, target) = (scan.padded_keys() / SQUARE, &context.request.target);
        let divides = |&warps: &usize| {
            squares.is_multiple_of(warps) && (warps == squares || !scan.reduced.contains(&Side::Keys))
        };
        let shapes = (2..=MOST_KEY_WARPS).rev().filter(divides).flat_map(|warps| {
            [2, 1].map(|sides| {
                let mut layout = Self { keys: warps * SQUARE, sides, together: 1, segments: 1 };
                layout.together =
                    target.blocks_sharing(layout.shared_bytes(scan)).min(MOST_KEY_WARPS / warps);
                layout.segments =
                    cost::best_segments(scan.all_heads(context), target.sm_count * layout.together);
                layout
            })
        });
        let us = |layout: &Self| cost::key_rows_us(context, scan, layout);
        shapes.filter(|layout| layout.together > 0).min_by(|a, b| us(a).total_cmp(&us(b)))
    }

    pub fn warps(&self) -> usize {
        self.keys / SQUARE
    }

    /// How many times a block goes through its steps.
    pub fn slices(&self, scan: &Scan) -> usize {
        scan.padded_keys() / self.keys
    }

    pub fn shared_bytes(&self, scan: &Scan) -> usize {
        const SCALARS: usize = 2 * SPAN * 4;
        let (readers, writers, values) = (scan.readers(), scan.writers(), scan.padded_values());
        let span = 2 * writers * tile_bytes(2, SPAN, self.keys)
            + (readers + writers) * tile_bytes(2, SPAN, values)
            + SCALARS
            + if scan.step.decay == Decay::PerKey { decay_tile_bytes(scan, SPAN, self.keys) } else { 0 }
            + if scan.sums_decay_gradients() { SPAN / SQUARE * TABLE_BYTES } else { 0 };
        let checkpoint = 2 * self.keys * values;
        self.sides * span
            + checkpoint
            + readers * writers * tile_bytes(2, SPAN, SQUARE)
            + self.warps() * SCALARS
    }
}
