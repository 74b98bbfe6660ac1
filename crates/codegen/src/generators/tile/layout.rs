//! Which block, thread and register holds each index of each axis.
//!
//! A thread's number has a few *digits*, and then the row that it works on. An axis is spread over at most one digit,
//! and the axes of one value over different ones. A value is repeated along the digits that none of its axes has.
//!
//! The lowest digits take a warp's lanes. With matmuls the first gets the four lanes of a quad and the second the eight
//! quads, as the tensor cores have them, and what is left of each numbers the warps.

use crate::tile::{Axis, Operation, Tile, Value, ValueId};

pub(super) const DIGITS: usize = 3;
pub(super) const WARP: usize = 32;
pub(super) const QUAD: usize = 4;
/// The digits of fragment axes: within a quad, and across quads.
pub(super) const QUAD_DIGIT: usize = 0;
pub(super) const QUADS_DIGIT: usize = 1;
/// The lanes of each digit, if there are matmuls.
pub(super) const FRAGMENT_LANES: [usize; DIGITS] = [QUAD, WARP / QUAD, 1];
/// The floats that one instruction moves.
const LONGEST_RUN: usize = 4;

/// All that is chosen. The rest of a layout follows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Choice {
    /// The size of each digit, from the lowest. They are powers of two, as are the rows of a block.
    pub digits: [usize; DIGITS],
    pub rows: usize,
    /// The digit of each axis.
    pub digit_of: Vec<Option<usize>>,
    /// The most that a thread holds of each axis. Further blocks take the rest, so only an independent one has a limit.
    pub most_registers: Vec<usize>,
    /// The steps from one checkpoint to the next, or 1 if there are none.
    pub interval: usize,
    /// Whether large inputs go from L2 straight into registers, for lack of shared memory.
    pub streams: bool,
}

/// How one axis is divided. A thread's registers hold runs of neighbours, which take turns with the other threads'.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    pub digit: Option<usize>,
    pub threads: usize,
    /// How many of those lie in one warp, and the distance between them.
    lanes: usize,
    pub apart: usize,
    pub registers: usize,
    pub run: usize,
    pub blocks: usize,
    /// Whether some registers lie beyond its end.
    pub is_padded: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub choice: Choice,
    /// How many of each digit's threads lie in one warp.
    pub lanes: [usize; DIGITS],
    splits: Vec<Split>,
}

/// How a reduction or a move gets the numbers of other threads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exchange {
    None,
    Shuffles,
    SharedMemory,
}

impl Split {
    /// The indices that one block holds.
    pub fn span(&self) -> usize {
        self.threads * self.registers
    }

    /// How many of its threads lie in one warp.
    pub fn lanes(&self) -> usize {
        self.lanes
    }
}

impl Layout {
    pub fn new(tile: &Tile, choice: Choice) -> Self {
        let fragments = tile.fragment_axes();
        let lowest = std::array::from_fn(|digit| {
            choice.digits[digit].min((WARP / choice.digits[..digit].iter().product::<usize>()).max(1))
        });
        let lanes = if fragments.is_empty() { lowest } else { FRAGMENT_LANES };
        // A fragment has pairs of registers.
        let longest_run = if fragments.is_empty() { LONGEST_RUN } else { 2 };
        let splits = tile.axes.iter().map(|axis @ &Axis { name, length }| {
            let digit = choice.digit_of[name].filter(|&digit| choice.digits[digit] > 1);
            let threads = digit.map_or(1, |digit| choice.digits[digit]);
            let registers = length.div_ceil(threads).min(choice.most_registers[name]);
            let registers = if fragments.contains(axis) { registers.next_multiple_of(2) } else { registers };
            Split {
                digit,
                threads,
                lanes: digit.map_or(1, |digit| lanes[digit]),
                apart: lanes[..digit.unwrap_or(0)].iter().product(),
                registers,
                run: 1 << (registers | length | longest_run).trailing_zeros(),
                blocks: length.div_ceil(threads * registers),
                is_padded: !length.is_multiple_of(threads * registers),
            }
        });
        Self { splits: splits.collect(), lanes, choice }
    }

    pub fn of(&self, axis: Axis) -> &Split {
        &self.splits[axis.name]
    }

    /// The threads that share a row.
    pub fn owner_threads(&self) -> usize {
        self.choice.digits.iter().product()
    }

    pub fn threads(&self) -> usize {
        self.owner_threads() * self.choice.rows
    }

    /// The blocks that share a row.
    pub fn owner_blocks(&self) -> usize {
        self.splits.iter().map(|split| split.blocks).fold(1, usize::saturating_mul)
    }

    /// The product of one fact of some axes.
    pub fn product(&self, axes: &[Axis], fact: impl Fn(&Split) -> usize) -> usize {
        axes.iter().map(|&axis| fact(self.of(axis))).fold(1, usize::saturating_mul)
    }

    pub fn registers(&self, axes: &[Axis]) -> usize {
        self.product(axes, |split| split.registers)
    }

    /// Whether a partial sum's holders are several threads, so that it is stored by way of shared memory.
    pub fn has_parts(&self, tile: &Tile, id: ValueId) -> bool {
        tile.partials.over[id].iter().any(|&axis| self.of(axis).threads > 1)
    }

    /// One axis for each digit whose threads hold parts of a value.
    pub fn holders(&self, tile: &Tile, id: ValueId) -> Vec<Axis> {
        let mut axes = Vec::<Axis>::new();
        for &axis in tile.partials.over[id].iter().filter(|&&axis| self.of(axis).threads > 1) {
            if axes.iter().all(|&other| self.of(other).digit != self.of(axis).digit) {
                axes.push(axis);
            }
        }
        axes
    }

    /// Whether every thread has the same indices of an axis.
    pub fn is_uniform(&self, axis: Axis) -> bool {
        self.of(axis).threads == 1 && self.of(axis).blocks == 1
    }

    /// The axes along which a value needs the numbers of other threads.
    pub fn exchanged_axes(&self, tile: &Tile, id: ValueId) -> Vec<Axis> {
        let mut axes = tile.body.values[id].mixed_axes();
        axes.retain(|&axis| self.of(axis).threads > 1 && !tile.partials.over[id].contains(&axis));
        axes
    }

    pub fn exchange(&self, tile: &Tile, id: ValueId) -> Exchange {
        let value = &tile.body.values[id];
        if !matches!(value.op, Operation::Reduce(_) | Operation::Move { .. }) {
            return Exchange::None;
        }
        let axes = self.exchanged_axes(tile, id);
        let crosses_warps = axes.iter().any(|&axis| self.of(axis).lanes() < self.of(axis).threads);
        if crosses_warps || self.picks_registers(value) {
            Exchange::SharedMemory
        } else if axes.is_empty() {
            Exchange::None
        } else {
            Exchange::Shuffles
        }
    }

    /// Whether it is a move whose threads want different registers, which no instruction can name.
    fn picks_registers(&self, value: &Value) -> bool {
        let Operation::Move { position, .. } = &value.op else { return false };
        let mut moving = value.axes.iter().zip(&position.strides).filter(|&(_, &stride)| stride > 0);
        let differs = value.args.len() > 1 || moving.any(|(&axis, _)| !self.is_uniform(axis));
        differs && self.registers(&value.mixed_axes()) > 1
    }

    /// How many neighbours along its last axis a load or a store can move between a thread and memory at once.
    pub fn run(&self, value: &Value, tensor_elements: usize) -> usize {
        value.axes.last().map_or(1, |&axis| self.of(axis).run.min(self.block_run(value, tensor_elements)))
    }

    /// The same between a block's tile and memory.
    pub fn block_run(&self, value: &Value, tensor_elements: usize) -> usize {
        let (Operation::Load(_, position) | Operation::Store(_, position)) = &value.op else { return 1 };
        let (Some(&last), Some((1, outer))) = (value.axes.last(), position.strides.split_last()) else {
            return 1;
        };
        let counts = [position.start, tensor_elements, last.length, self.of(last).span(), LONGEST_RUN];
        let bits = counts.iter().chain(outer).fold(0, |bits, count| bits | count);
        if value.dtype == wavefold_ir::DType::F32 { 1 << bits.trailing_zeros() } else { 1 }
    }
}
