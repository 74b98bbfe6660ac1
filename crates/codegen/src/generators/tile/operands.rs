//! How the operands of a matmul reach the tensor cores.
//!
//! The *left* one has the result's axis that lies across quads. If its sum's axis lies within a quad, then its registers
//! are a fragment as they are, since the order of a sum is free. Any other operand is read from shared memory.

use wavefold_ir::Precision;

use super::layout::{Layout, QUAD, QUAD_DIGIT, QUADS_DIGIT};
use super::shared::{Dimension, Shape};
use crate::cuda::Format;
use crate::tile::{Axis, Operation, Tile, ValueId};

/// So many instructions hide the latency of a turn of a loop.
const FEWEST_ROLLED: usize = 12;
/// Of the matmuls in a step.
const MOST_DOUBLE_BUFFERED: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub value: ValueId,
    /// Its axis that the result has too, under the name `result`.
    pub outer: Axis,
    pub result: Axis,
    /// Its axis that is summed over.
    pub depth: Axis,
    /// How many indices of `outer` one thread gives.
    pub count: usize,
    pub is_left: bool,
    pub is_fragment: bool,
}

/// A matmul in one layout.
pub(super) struct Product {
    /// The left one first.
    pub operands: [Operand; 2],
    /// The result's other axes.
    pub batch: Vec<Axis>,
    pub format: Format,
    /// The steps along the sum, and how many of each one's terms a thread gives.
    pub steps: usize,
    pub terms: usize,
}

impl Product {
    /// None for any other value.
    pub fn new(tile: &Tile, layout: &Layout, id: ValueId) -> Option<Self> {
        let value = &tile.body.values[id];
        let Operation::MatMul(matmul) = &value.op else { return None };
        let mut operands = [0, 1].map(|at| {
            let (arg, side) = (&value.args[at], matmul.sides[at]);
            let (outer, depth, result) =
                (arg.axes[side.outer], arg.axes[side.depth], value.axes[side.result]);
            let (is_left, sum) = (layout.of(result).digit == Some(QUADS_DIGIT), layout.of(depth));
            let is_in_quad = sum.digit == Some(QUAD_DIGIT) && sum.threads == QUAD && sum.run == 2;
            let count = layout.of(result).registers / if is_left { 1 } else { 2 };
            let is_fragment = is_left && outer == result && is_in_quad;
            Operand { value: arg.value, outer, result, depth, count, is_left, is_fragment }
        });
        operands.sort_by_key(|operand| !operand.is_left);
        let batch = value.axes.iter().copied().filter(|&axis| operands.iter().all(|it| it.result != axis));
        // An instruction takes four halves or two tf32s of each thread.
        let is_half = matches!(matmul.precision, Precision::F16 | Precision::Bf16);
        let terms = if is_half || operands[0].depth.length.is_multiple_of(4 * QUAD) { 4 } else { 2 };
        Some(Self {
            batch: batch.collect(),
            format: Format::new(matmul.precision, false),
            steps: operands[0].depth.length.div_ceil(terms * QUAD),
            terms,
            operands,
        })
    }

    /// The instructions of one step.
    pub fn instructions(&self) -> usize {
        let per_fragment = match self.format {
            Format::SplitTf32 => 3 * self.terms / 2,
            Format::PlainTf32 => self.terms / 2,
            _ => 1,
        };
        self.operands[0].count / 2 * self.operands[1].count * per_fragment
    }

    /// Whether its steps are a loop, which keeps the code within the cache. Registers cannot be indexed by one.
    pub fn is_rolled(&self) -> bool {
        !self.operands[0].is_fragment && self.instructions() >= FEWEST_ROLLED
    }
}

/// The tile of a value, after some `outer` dimensions. If matmuls read it, its rows are padded to suit them.
pub(super) fn tile_shape(tile: &Tile, layout: &Layout, id: ValueId, mut outer: Vec<Dimension>) -> Shape {
    let value = &tile.body.values[id];
    let products = tile.matmuls.iter().filter(|&&it| tile.body.values[it].arguments().any(|arg| arg == id));
    let operands = products.filter_map(|&it| Product::new(tile, layout, it)).flat_map(|it| it.operands);
    let uses = Vec::from_iter(operands.filter(|operand| operand.value == id));
    let is_multiplied = |axis: Axis| uses.iter().any(|it| it.outer == axis || it.depth == axis);
    // What is fetched keeps its last axis, along which runs are copied.
    let is_fetched = |axis: Axis| matches!(value.op, Operation::Load(..)) && value.axes.last() == Some(&axis);
    let mut axes = value.axes.clone();
    axes.sort_by_key(|&axis| (is_fetched(axis), is_multiplied(axis)));
    // Half a warp reads pairs from four rows. A right operand's are neighbours, and any other's lie two apart.
    let pitch = axes.last().filter(|&&last| is_multiplied(last)).map(|&last| {
        let shift = if uses.iter().any(|it| !it.is_left && it.depth == last) { 8 } else { 4 };
        (layout.of(last).span() + shift).next_multiple_of(2 * shift) - shift
    });
    outer.extend(axes.into_iter().map(Dimension::Element));
    Shape { dimensions: outer, dtype: value.dtype, pitch }
}

/// Whether a step ends in a barrier, so that its operands need no second side. That is little beside many matmuls.
pub(super) fn has_last_barrier(tile: &Tile) -> bool {
    tile.matmuls.iter().filter(|&&id| tile.order.varies[id]).count() > MOST_DOUBLE_BUFFERED
}

/// The tile through which a value in registers goes to the matmuls that need it elsewhere.
pub(super) fn staged_shape(tile: &Tile, layout: &Layout, id: ValueId) -> Shape {
    let is_shared =
        matches!(&tile.body.values[id].op, Operation::Load(origin, _) if !tile.step.varies_by_row(origin));
    let has_sides = tile.order.varies[id] && !has_last_barrier(tile);
    let outer = [has_sides.then_some(Dimension::Side), (!is_shared).then_some(Dimension::Row)];
    tile_shape(tile, layout, id, outer.into_iter().flatten().collect())
}
