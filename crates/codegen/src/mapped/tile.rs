//! The shapes that a block's part of a matmul can take, and what each costs.

use std::fmt;

use wavefold_ir::Precision;

use super::index::Index;
use super::terms::Place;
use crate::context::Context;
use crate::cuda::{Blocks, Engine, Format};
use crate::hardware::costs::{CLOCKS_PER_US, mapped};

/// Those of a multiprocessor.
const REGISTERS: usize = 1 << 16;
const MOST_REGISTERS: usize = 255;
/// With fewer, the addresses of some index maps do not fit.
const FEWEST_REGISTERS: usize = 128;
/// For indices, addresses and the fragments of the left operand.
const OTHER_REGISTERS: usize = 36;
/// As in the prelude.
const BARRIER_BYTES: usize = 128;
/// The numbers that a thread loads in one round.
pub(crate) const RUN: usize = 8;

/// Along which side of a matrix neighbouring threads lie, so that they address neighbours in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// The rows of the left operand or of the result, or the columns of the right operand.
    Positions,
    /// What is summed over, or the columns of the result.
    Channels,
}

impl Direction {
    /// That which most of these indices into memory have the shorter stride along.
    pub fn of<'i>(indices: impl IntoIterator<Item = &'i Index>, positions: &Index, channels: &Index) -> Self {
        let votes =
            indices.into_iter().map(|index| match [positions, channels].map(|it| index.slope(it).abs()) {
                [0, _] | [_, 0] => 0,
                [position, channel] => (channel - position).signum(),
            });
        if votes.sum::<i64>() > 0 || channels.largest() < 2 { Self::Positions } else { Self::Channels }
    }

    pub fn of_place(place: &Place, positions: &Index, channels: &Index) -> Self {
        Self::of(place.memories().into_iter().map(|(_, index)| index), positions, channels)
    }
}

/// The elements of a window that share what a block has loaded: the count and the stride of an outer and an inner digit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Taps(pub [(usize, usize); 2]);

impl Taps {
    pub const ONE: Self = Self([(1, 0); 2]);

    pub fn count(self) -> usize {
        self.0.iter().map(|(count, _)| count).product()
    }

    /// How far the last lies from the first.
    pub fn reach(self) -> usize {
        self.0.iter().map(|(count, stride)| (count - 1) * stride).sum()
    }
}

/// How the right operand reaches shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Matrix {
    /// Weights, of which this many spans are in shared memory.
    Packed {
        slots: usize,
    },
    Gathered(Direction),
}

/// One block's part of a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile {
    pub format: Format,
    pub engine: Engine,
    /// Of four warps and 64 rows each.
    pub groups: usize,
    pub columns: usize,
    /// Those of a span. Each is a term of the sum for every tap.
    pub channels: usize,
    pub taps: Taps,
    /// Those of the left operand that the rows need.
    pub positions: usize,
    pub left: Direction,
    pub right: Matrix,
}

/// What each block of a launch does.
#[derive(Clone)]
pub(crate) struct Workload {
    /// Each matmul, with the spans of its sum.
    pub tiles: Vec<(Tile, usize)>,
    /// Those of all its sums.
    pub columns: usize,
    pub blocks: usize,
}

impl Tile {
    /// The plainest, without windows.
    pub fn new(context: &Context, groups: usize, columns: usize, left: Direction, right: Matrix) -> Self {
        let engine = if context.request.target.has_warpgroups() { Engine::Warpgroup } else { Engine::Warp };
        let (format, columns) =
            (Format::new(context.request.precision, false), Self::padded_columns(context, columns));
        Self {
            format,
            engine,
            groups,
            columns,
            channels: 32,
            taps: Taps::ONE,
            positions: 64 * groups,
            left,
            right,
        }
    }

    /// As many as the tensor cores can take.
    pub fn padded_columns(context: &Context, columns: usize) -> usize {
        columns.next_multiple_of(if context.request.target.has_warpgroups() { 8 } else { 16 })
    }

    /// The channels that a span can have.
    pub fn spans(context: &Context) -> &'static [usize] {
        match context.request.precision {
            Precision::F32 | Precision::Tf32 => &[32, 16, 8, 24, 48, 64],
            Precision::F16 | Precision::Bf16 => &[32, 64, 16],
        }
    }

    pub fn rows(self) -> usize {
        64 * self.groups
    }

    pub fn threads(self) -> usize {
        128 * self.groups
    }

    pub(super) fn is_split(self) -> bool {
        self.format == Format::SplitTf32
    }

    /// Of the right operand, and the instructions of each step: for the leading bits, and in f32 for the remainders.
    pub(super) fn copies(self) -> usize {
        1 + usize::from(self.is_split())
    }

    /// The terms of a span.
    pub fn depth(self) -> usize {
        self.channels * self.taps.count()
    }

    /// Those of the tensor cores, in a span.
    pub fn steps(self) -> usize {
        self.depth() * self.format.parts() / 16
    }

    fn operand_bytes(self, positions: usize, channels: usize, direction: Direction) -> usize {
        (positions + usize::from(direction == Direction::Channels)) * channels * 2 * self.format.parts()
    }

    /// Those of one span.
    pub fn matrix_bytes(self) -> usize {
        let direction =
            if let Matrix::Gathered(direction) = self.right { direction } else { Direction::Positions };
        self.copies() * self.operand_bytes(self.columns, self.depth(), direction)
    }

    fn shared_bytes(self) -> usize {
        let slots = if let Matrix::Packed { slots } = self.right { slots } else { 2 };
        slots * self.matrix_bytes() + 2 * self.operand_bytes(self.positions, self.channels, self.left)
    }

    /// How often each thread loads, for one span of the left operand and of the right one.
    pub(super) fn rounds(self) -> [usize; 2] {
        let right = if let Matrix::Gathered(_) = self.right { self.columns * self.depth() } else { 0 };
        [self.positions * self.channels, right].map(|numbers| numbers.div_ceil(RUN * self.threads()))
    }

    fn registers(self) -> usize {
        let splitting = if self.is_split() { self.columns / 2 + 24 } else { 0 };
        splitting + (RUN + 1) * self.rounds().iter().sum::<usize>() + OTHER_REGISTERS
    }

    /// What a span takes of its multiprocessor.
    fn busy_clocks(self) -> f64 {
        let steps = (self.groups * self.steps()) as f64;
        let (products, columns) = (self.copies() as f64, self.columns as f64);
        let slowness = if self.engine == Engine::Warp { mapped::WARP_FACTOR } else { 1.0 };
        let multiplying = steps * (products * columns / 2.0).max(mapped::LEAST_STEP_CLOCKS) * slowness;
        let gathered = (self.rounds().iter().sum::<usize>() * RUN * self.threads()) as f64;
        let packed = if let Matrix::Packed { .. } = self.right { self.matrix_bytes() as f64 } else { 0.0 };
        let shared =
            steps * (16.0 + products * columns / 4.0) + gathered * mapped::GATHER_CLOCKS + packed / 128.0;
        let fetching = (packed + 4.0 * gathered) / mapped::L2_BYTES_PER_CLOCK;
        // A thread that stays with one position, or with one channel, finds its addresses once for all its rounds.
        let along = if self.left == Direction::Channels { self.channels } else { self.positions };
        let shared = shared
            + if self.threads().is_multiple_of(along) { 0.0 } else { gathered * mapped::ADDRESS_CLOCKS };
        let limits = [multiplying, shared, fetching].map(|clocks| clocks.powf(mapped::OVERLAP_NORM));
        limits.iter().sum::<f64>().powf(mapped::OVERLAP_NORM.recip())
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {}, summing {} channels", self.rows(), self.columns, self.channels)?;
        if self.taps.count() > 1 {
            write!(f, " of {} taps", self.taps.count())?;
        }
        write!(f, " at a time")
    }
}

impl Workload {
    fn first(&self) -> Tile {
        self.tiles[0].0
    }

    pub fn blocks(&self, context: &Context) -> Blocks {
        // A launch that starts early goes wherever there is room, and so could crowd some multiprocessors and leave others idle.
        let together = self.together(context);
        let crowding = context.request.target.shared_bytes_among(together + 1);
        Blocks {
            shared_bytes: self.shared_bytes().max(if together == self.turns(context) {
                crowding + 1
            } else {
                0
            }),
            together,
            overlaps: context.request.target.overlaps_launches(),
            ..Blocks::of(self.first().threads())
        }
    }

    /// For the operands, and afterwards for the sums.
    fn shared_bytes(&self) -> usize {
        let sums = (self.first().rows() + 4) * (self.columns + 16) * size_of::<f32>();
        BARRIER_BYTES + self.tiles.iter().map(|(tile, _)| tile.shared_bytes()).fold(sums, usize::max)
    }

    /// How many blocks fit on a multiprocessor.
    fn together(&self, context: &Context) -> usize {
        let registers =
            self.columns / 2 + self.tiles.iter().map(|(tile, _)| tile.registers()).max().unwrap_or(0);
        let by_registers =
            REGISTERS / self.first().threads() / registers.max(FEWEST_REGISTERS).next_multiple_of(8);
        let by_memory = context.request.target.blocks_sharing(self.shared_bytes());
        if registers > MOST_REGISTERS { 0 } else { by_registers.min(by_memory).min(self.turns(context)) }
    }

    /// Those that a thread has for the values of its epilogue.
    pub fn spare_registers(&self, context: &Context) -> usize {
        (REGISTERS / self.first().threads() / self.together(context)).min(MOST_REGISTERS) - OTHER_REGISTERS
    }

    /// The blocks of the busiest multiprocessor.
    fn turns(&self, context: &Context) -> usize {
        self.blocks.div_ceil(context.request.target.sm_count).max(1)
    }

    /// None if it does not fit.
    pub fn estimate_us(&self, context: &Context) -> Option<f64> {
        let (together, turns) = (Some(self.together(context)).filter(|&it| it > 0)?, self.turns(context));
        let sums = (self.first().rows() * self.columns) as f64;
        let wave = |blocks: usize| {
            let spans = self.tiles.iter().map(|&(tile, spans)| {
                // Other blocks use the time in which one loads and meets.
                let own =
                    tile.rounds().iter().sum::<usize>() as f64 * mapped::ROUND_CLOCKS + mapped::SPAN_CLOCKS;
                let span = blocks as f64 * tile.busy_clocks() + own / (blocks as f64).sqrt();
                spans as f64 * span.max(mapped::LATENCY_CLOCKS) + mapped::LATENCY_CLOCKS
            });
            let results = sums
                * (blocks as f64 * mapped::RESULT_CLOCKS
                    + mapped::THREAD_RESULT_CLOCKS / self.first().threads() as f64);
            if blocks == 0 { 0.0 } else { spans.sum::<f64>() + results }
        };
        Some(((turns / together) as f64 * wave(together) + wave(turns % together)) / CLOCKS_PER_US)
    }
}
