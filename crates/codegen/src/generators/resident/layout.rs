//! The ways to spread a chain over a GPU.

use std::fmt;

use wavefold_ir::nests::NodeKind;

use super::group::Group;
use super::pipeline::{Pipeline, Spread};
use super::placement::Placement;
use super::recurrence::Recurrence;
use crate::context::Context;
use crate::cuda::{Engine, Format};

/// The iterations that a ring between two layers holds: enough to cover the delay of its readers' reports.
pub(super) const RING: usize = 16;
/// When layers take several passes, each hands all steps of its launch to the next. These bound that memory.
const LONGEST_CHUNK: usize = 128;
const MOST_CHUNK_BYTES: usize = 16 << 20;
/// Iterations up to this long are unrolled once round the inbox, which makes their slots constants and spares them
/// jumps. Longer ones, and those of training with their many stores, gain too little for the time to compile them.
const MOST_UNROLLED_CLOCKS: f64 = 2600.0;
const MOST_UNROLLED_STORES: usize = 2;
/// In f32, sums that are longer than this always repay the rescaling of their operands.
const LONGEST_UNSCALED_SUM: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub group: Group,
    pub placements: Vec<Placement>,
    /// The producers that share an iteration.
    pub producer_set: usize,
    /// One pass has a group for each of these layers and each of these tiles of the batch.
    pub layers: usize,
    pub tiles: usize,
    /// The steps of a launch that has several passes.
    pub chunk: usize,
    /// The iterations that a compute warp's loop takes at once.
    pub unrolled: usize,
}

impl Recurrence {
    /// Every layout that fits.
    pub fn layouts(&self, context: &Context) -> Vec<Layout> {
        let cells = || self.chain.cells.iter().map(|cell| &cell.view.nest);
        let heads = cells().zip(&self.iterations).map(|(nest, iteration)| iteration.head(nest, self.units));
        let head = heads.reduce(|a, b| a.filter(|_| a == b)).flatten().filter(|_| self.chain.heads == 1);
        // K slices that own no rows compute on with partial sums, which a look-up would report as a bad index.
        let mut nodes = cells().flat_map(|nest| nest.cell.values());
        let looks_up = nodes.any(|node| matches!(node.kind, NodeKind::Lookup(_)));
        let converts = self.converted_width() > 0 && self.chain.heads == 1;
        let groups = Group::all(&context.request.target, self.units, head, self.typical_rows).into_iter();
        let groups =
            groups.filter(|group| (group.k_slices == 1 || !looks_up) && (converts || !group.copies_inputs));
        let scatters = self.scatters();
        let groups =
            groups.filter(|group| !scatters || group.can_scatter()).map(|group| Group { scatters, ..group });
        let groups = groups.flat_map(|group| {
            self.rescalings(group).iter().map(move |&rescales| Group { rescales, ..group })
        });
        let with_deepest_inbox = |group: Group| {
            (2..=group.inbox).rev().find_map(|inbox| self.lay_out(context, Group { inbox, ..group }))
        };
        groups.filter_map(with_deepest_inbox).collect()
    }

    /// Whether a group is tried with scales for its unbounded operands, and without.
    fn rescalings(&self, group: Group) -> &'static [bool] {
        let rescaled = self.iterations.iter().flat_map(|iteration| {
            let is_rescaled =
                move |&index: &usize| iteration.is_rescaled(index, Group { rescales: true, ..group });
            (0..iteration.exchanges.len()).filter(is_rescaled).map(|index| iteration.exchanges[index])
        });
        let splits = rescaled.clone().any(|exchange| exchange.if_scaled == Some(Format::SplitF16));
        match rescaled
            .map(|exchange| exchange.parts * self.units)
            .max()
            .filter(|_| group.engine != Engine::Fma)
        {
            None => &[false],
            Some(longest)
                if group.engine == Engine::Warpgroup || splits && longest > LONGEST_UNSCALED_SUM =>
            {
                &[true]
            }
            Some(_) => &[false, true],
        }
    }

    /// With the fastest split of the GPU between layers and tiles. None if a cell does not fit.
    fn lay_out(&self, context: &Context, group: Group) -> Option<Layout> {
        let (chain, cells) = (&self.chain, 0..self.chain.cells.len());
        let placements: Vec<_> =
            cells.map(|cell| Placement::new(context, self, cell, group)).collect::<Option<_>>()?;
        let loads =
            chain.runs.iter().map(|run| placements[run.cell].loaded_bytes(&self.iterations[run.cell], run));
        let producer_set = group.producer_set(loads.max()?);
        let pipeline = Pipeline::new(context, self, group, &placements, producer_set);
        let room = group.resident(&context.request.target);
        let all_tiles = self.tiles(group.rows * group.subtiles);
        let iteration_bytes = placements.iter().map(|placement| placement.link_bytes).max()?;
        let spreads = (1..=chain.layers().min(room)).map(|layers| {
            let tiles = all_tiles.div_ceil(all_tiles.div_ceil(room / layers));
            let fitting = MOST_CHUNK_BYTES / (tiles * group.subtiles * iteration_bytes).max(1);
            let spread = Spread { layers, tiles, chunk: 1 << fitting.clamp(1, LONGEST_CHUNK).ilog2() };
            (spread, pipeline.estimate_us(spread, self.typical_steps))
        });
        let (Spread { layers, tiles, chunk }, _) = spreads.min_by(|(_, a), (_, b)| a.total_cmp(b))?;
        let unrolled = if self.unrolls(group, &placements, &pipeline) { group.inbox } else { 1 };
        Some(Layout { group, placements, producer_set, layers, tiles, chunk, unrolled })
    }

    fn unrolls(&self, group: Group, placements: &[Placement], pipeline: &Pipeline) -> bool {
        let mut cells = self.chain.cells.iter().zip(&self.iterations);
        let mut weights = placements.iter().flat_map(|placement| &placement.weights);
        pipeline.iteration_clocks() <= MOST_UNROLLED_CLOCKS
            && cells.all(|(cell, iteration)| iteration.stores(cell) <= MOST_UNROLLED_STORES)
            // Warpgroups that lack registers for their weights would spill.
            && (group.engine != Engine::Warpgroup || weights.all(|it| it.held == it.fragments()))
    }

    pub fn passes(&self, layout: &Layout) -> usize {
        self.chain.layers().div_ceil(layout.layers)
    }

    /// The time of a call in a layout, at the context's length.
    pub fn estimate_us(&self, context: &Context, layout: &Layout) -> f64 {
        let &Layout { group, ref placements, producer_set, layers, tiles, chunk, .. } = layout;
        let steps = self.chain.length.get(&context.sizes);
        Pipeline::new(context, self, group, placements, producer_set)
            .estimate_us(Spread { layers, tiles, chunk }, steps)
    }
}

impl Layout {
    pub fn tiles_end(&self) -> usize {
        self.placements.iter().map(|placement| placement.tiles_end).max().unwrap_or(0)
    }

    pub fn blocks(&self) -> usize {
        self.layers * self.tiles * self.group.blocks
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layers, tiles, group, .. } = self;
        write!(
            f,
            "{layers} layers at once, {tiles} batch tiles per launch, on {} blocks\n{group}",
            self.blocks()
        )
    }
}
