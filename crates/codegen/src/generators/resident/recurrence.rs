//! A wavefront as a resident kernel sees it, whatever the layout.

use std::collections::BTreeMap;

use wavefold_ir::ensure;
use wavefold_ir::nests::{NodeId, Source};
use wavefold_ir::schedule::Wavefront;

use super::chain::{Cell, Chain, Read};
use super::iteration::{Iteration, Part};
use super::ragged::Ends;
use super::units;
use crate::cell::lanes;
use crate::context::{Context, points};

/// A producer warp holds a whole row of an operand in registers to find its scale.
const WIDEST_STREAM: usize = 1024;

/// A chain, with what its cells do whatever the layout.
#[derive(Clone, Debug)]
pub(super) struct Recurrence {
    pub chain: Chain,
    pub iterations: Vec<Iteration>,
    /// For each cell, if idle steps can be skipped.
    pub ends: Option<Vec<Ends>>,
    /// For each cell, whether each operand may be held in f16 with a scale.
    pub fit_f16: Vec<BTreeMap<NodeId, bool>>,
    pub units: usize,
    /// The rows of the batch and the steps that its layouts are chosen for.
    pub typical_rows: usize,
    pub typical_steps: usize,
}

impl Recurrence {
    /// Fails with the reason why the wavefront cannot be resident.
    pub fn new(context: &Context, wavefront: &Wavefront) -> Result<Self, String> {
        let (mut chain, nests) = (Chain::new(context, wavefront)?, &context.schedule.nests.nests);
        let ends = Ends::take_from(&context.schedule.nests, &mut chain);
        let (units, cells) = (units::count(context, &chain)?, 0..chain.cells.len());
        let iterations: Vec<_> =
            cells.clone().map(|cell| Iteration::new(context, &chain, cell, units)).collect();
        for (nest, iteration) in chain.cells.iter().map(|cell| &nests[cell.nest]).zip(&iterations) {
            units::check_joins(context, nest, &iteration.lanes, units)?;
            let carried = iteration
                .exchanges
                .iter()
                .filter(|exchange| exchange.phase == 0)
                .map(|exchange| exchange.node);
            for node in iteration.operands().chain(carried) {
                ensure!(
                    nest.cell[node].shape.width() <= WIDEST_STREAM,
                    "`{}` is wider than {WIDEST_STREAM}",
                    lanes::name(context, nest, node)
                );
            }
        }
        let fit_f16 = cells.map(|cell| fit_f16(context, &chain, cell, &iterations[cell])).collect();
        let (typical_rows, typical_steps) =
            (points(&chain.batch, &context.sizes), chain.length.get(&context.sizes));
        Ok(Self { chain, iterations, ends, fit_f16, units, typical_rows, typical_steps })
    }

    /// Why it has no layout.
    pub fn too_large(&self) -> String {
        format!(
            "a layer of {} units does not fit in the registers and shared memory of one group of blocks",
            self.units
        )
    }

    /// The numbers in each row and step of the operands that come from memory.
    pub fn converted_width(&self, context: &Context) -> usize {
        let widths = self.chain.runs.iter().flat_map(|run| {
            let cell = &self.chain.cells[run.cell];
            let operands =
                self.iterations[run.cell].operands().filter(|stream| !run.feeds.contains_key(stream));
            let operands = operands.filter(|stream| matches!(cell.reads[stream], Read::Stream(Some(_))));
            operands.map(|stream| {
                run.layers.len() * context.schedule.nests.nests[cell.nest].cell[stream].shape.width()
            })
        });
        widths.sum()
    }

    /// Whether whatever a cell overwrites is read once, by the block that then overwrites it.
    pub fn reads_before_overwriting(&self, context: &Context, cell: usize) -> bool {
        let nest = &context.schedule.nests.nests[self.chain.cells[cell].nest];
        self.iterations[cell].inbox.iter().all(|delivery| {
            let read = nest.cell[delivery.stream].source().and_then(Source::as_access);
            read.is_none_or(|access| !context.buffers.is_overwritten(access.buffer))
                || matches!(delivery.part, Part::Own(first) if first.is_multiple_of(self.units))
        })
    }
}

/// Whether each operand of a cell may be held in f16 with a scale, in precisions that promise more range.
fn fit_f16(context: &Context, chain: &Chain, index: usize, iteration: &Iteration) -> BTreeMap<NodeId, bool> {
    let cell = &chain.cells[index];
    let nest = &context.schedule.nests.nests[cell.nest];
    let fits = |operand: NodeId| {
        // What comes from memory gets a scale per row; what a cell computes must make do with the fixed one.
        let computed: Vec<_> = match cell.reads.get(&operand) {
            Some(Read::Stream(_)) => chain
                .runs
                .iter()
                .filter(|run| run.cell == index)
                .filter_map(|run| run.feeds.get(&operand).copied())
                .collect(),
            _ => vec![(index, sent(context, cell, operand))],
        };
        let mut matmuls = nest.matmuls().filter(|&(_, left, _)| left == operand);
        computed.is_empty()
            || computed.iter().all(|&(cell, value)| context.ranges.is_bounded(chain.cells[cell].nest, value))
                && matmuls.all(|(matmul, ..)| context.ranges.meets_bias(nest, matmul))
    };
    iteration.matmuls.iter().map(|matmul| (matmul.operand, fits(matmul.operand))).collect()
}

/// The value that a cell computes for one of its own operands.
pub(super) fn sent(context: &Context, cell: &Cell, operand: NodeId) -> NodeId {
    let nests = &context.schedule.nests;
    match cell.reads.get(&operand) {
        // What a row carries beyond its end may be its initial state, but this cell's matmuls of that go unused.
        Some(Read::Carry { next, .. }) if nests.row_length(cell.nest).is_some_and(|row| row.is_forward) => {
            nests.nests[cell.nest].cell[*next].args()[1]
        }
        Some(Read::Carry { next, .. }) => *next,
        _ => operand,
    }
}
