//! A wavefront as a resident kernel sees it, whatever the layout.

use std::collections::BTreeMap;

use wavefold_ir::nests::{NodeId, Source};
use wavefold_ir::schedule::Wavefront;

use super::chain::{Cell, Chain, Read};
use super::iteration::{Division, Iteration, Part};
use super::ragged::Ends;
use super::units::{self, Seams};
use super::{heads, mention};
use crate::context::{Context, points};
use crate::cuda::Format;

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
    /// For each cell.
    seams: Vec<Seams>,
    /// The rows of the batch and the steps that its layouts are chosen for.
    pub typical_rows: usize,
    pub typical_steps: usize,
}

impl Recurrence {
    /// Every way to see a wavefront: whole or head by head, and with each number of units. Fails with the reason why it
    /// cannot be resident.
    pub fn all(context: &Context, wavefront: &Wavefront) -> Result<Vec<Self>, String> {
        let whole = Self::with_heads(context, wavefront, 1);
        let Some(heads) = heads::count(&context.schedule.nests.nests[wavefront.members[0].nest]) else {
            return whole;
        };
        match (whole, Self::with_heads(context, wavefront, heads)) {
            (Ok(whole), apart) => Ok([whole, apart.unwrap_or_default()].concat()),
            (Err(_), apart) => apart,
        }
    }

    fn with_heads(context: &Context, wavefront: &Wavefront, heads: usize) -> Result<Vec<Self>, String> {
        let mut chain = Chain::new(context, wavefront, heads)?;
        let ends = Ends::take_from(&context.schedule.nests, &mut chain);
        let seams: Vec<_> =
            chain.cells.iter().map(|cell| Seams::new(context, cell)).collect::<Result<_, _>>()?;
        let mut all = Vec::new();
        for units in units::choices(context, &chain, &seams)? {
            for scatters in [false, true] {
                let recurrence = Self::new(
                    context,
                    chain.clone(),
                    ends.clone(),
                    seams.clone(),
                    Division { units, scatters },
                )?;
                all.extend((recurrence.scatters() == scatters).then_some(recurrence));
            }
        }
        Ok(all)
    }

    fn new(
        context: &Context,
        chain: Chain,
        ends: Option<Vec<Ends>>,
        seams: Vec<Seams>,
        division: Division,
    ) -> Result<Self, String> {
        let (mut iterations, mut fit) = (Vec::new(), Vec::new());
        for (index, Cell { view, .. }) in chain.cells.iter().enumerate() {
            let mut iteration = Iteration::new(context, &chain, index, &seams[index], division);
            if let Some(wide) = iteration.operands().find(|&stream| view.span(stream) > WIDEST_STREAM) {
                return Err(format!(
                    "the input {} is wider than {WIDEST_STREAM}",
                    mention(context, &view.nest, wide)
                ));
            }
            let fits = fit_f16(context, &chain, index, &iteration);
            for exchange in iteration.exchanges.iter_mut().filter(|exchange| !exchange.is_reduction) {
                let scaled = Format::new(context.request.precision, true);
                exchange.if_scaled = (scaled.is_scaled() && !fits[&exchange.node]).then_some(scaled);
            }
            iterations.push(iteration);
            fit.push(fits);
        }
        let (typical_rows, typical_steps) =
            (points(&chain.batch, &context.sizes), chain.length.get(&context.sizes));
        Ok(Self {
            chain,
            iterations,
            ends,
            fit_f16: fit,
            units: division.units,
            seams,
            typical_rows,
            typical_steps,
        })
    }

    pub fn scatters(&self) -> bool {
        self.iterations
            .iter()
            .flat_map(|iteration| &iteration.exchanges)
            .any(|exchange| exchange.is_scattered)
    }

    /// The groups that a layer needs, each for this many rows of one head.
    pub fn tiles(&self, rows: usize) -> usize {
        self.typical_rows.div_ceil(rows).saturating_mul(self.chain.heads)
    }

    /// Why it has no layout.
    pub fn too_large(&self) -> String {
        format!(
            "a layer of {} units does not fit in the registers and shared memory of one group of blocks",
            self.units
        )
    }

    /// The numbers in each row and step of the operands that come from memory.
    pub fn converted_width(&self) -> usize {
        let widths = self.chain.runs.iter().flat_map(|run| {
            let cell = &self.chain.cells[run.cell];
            let operands =
                self.iterations[run.cell].operands().filter(|stream| !run.feeds.contains_key(stream));
            let operands = operands.filter(|stream| matches!(cell.reads[stream], Read::Stream(Some(_))));
            operands.map(|stream| run.layers.len() * cell.view.span(stream))
        });
        widths.sum()
    }

    /// Whether whatever a cell overwrites is read once, by the block that then overwrites it.
    pub fn reads_before_overwriting(&self, context: &Context, cell: usize) -> bool {
        let nest = &self.chain.cells[cell].view.nest;
        let is_even = self.chain.heads == 1 && self.seams[cell].are_even(self.units);
        self.iterations[cell].inbox.iter().all(|delivery| {
            let read = nest.cell[delivery.stream].source().and_then(Source::as_access);
            read.filter(|access| context.buffers.is_overwritten(access.buffer)).is_none_or(|access| {
                let (_, column) = context.buffers.locate(access);
                is_even && matches!(delivery.part, Part::Own(first) if (column + first).is_multiple_of(self.units))
            })
        })
    }
}

/// Whether each operand of a cell may be held in f16 with a scale, in precisions that promise more range.
fn fit_f16(context: &Context, chain: &Chain, index: usize, iteration: &Iteration) -> BTreeMap<NodeId, bool> {
    let cell = &chain.cells[index];
    let nest = &cell.view.nest;
    let fits = |operand: NodeId| {
        // What comes from memory gets a scale per row; what a cell computes must make do with the fixed one.
        let computed: Vec<_> = match cell.reads.get(&operand) {
            Some(Read::Stream(_)) => chain
                .runs
                .iter()
                .filter(|run| run.cell == index)
                .filter_map(|run| run.feeds.get(&operand).copied())
                .collect(),
            _ => vec![(index, sent(context, cell, iteration, operand))],
        };
        let mut matmuls = nest.matmuls().filter(|&(_, left, _)| left == operand);
        computed.is_empty()
            || computed.iter().all(|&(cell, value)| context.ranges.is_bounded(chain.cells[cell].nest, value))
                && matmuls.all(|(matmul, ..)| context.ranges.meets_bias(nest, matmul))
    };
    iteration.matmuls.iter().map(|matmul| (matmul.operand, fits(matmul.operand))).collect()
}

/// The value that a cell computes for one of its own operands.
pub(super) fn sent(context: &Context, cell: &Cell, iteration: &Iteration, operand: NodeId) -> NodeId {
    let nests = &context.schedule.nests;
    let is_sent_ahead = iteration.in_phase(0).any(|index| iteration.exchanges[index].node == operand);
    match cell.reads.get(&operand).filter(|_| is_sent_ahead) {
        // What a row carries beyond its end may be its initial state, but this cell's matmuls of that go unused.
        Some(Read::Carry { next, .. }) if nests.row_length(cell.nest).is_some_and(|row| row.is_forward) => {
            nests.nests[cell.nest].cell[*next].args()[1]
        }
        Some(Read::Carry { next, .. }) => *next,
        _ => operand,
    }
}
