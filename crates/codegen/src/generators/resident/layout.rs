//! The ways to spread a chain over a GPU.

use std::fmt;

use wavefold_ir::nests::NodeKind;

use super::cost::{Pipeline, Spread};
use super::group::Group;
use super::placement::Placement;
use super::recurrence::Recurrence;
use crate::context::Context;

/// The ticks that a ring between two stages holds: enough to cover the delay of its readers' reports.
pub(super) const RING: usize = 16;
/// When stages take several passes, each hands all steps of its launch to the next. These bound that memory.
const LONGEST_CHUNK: usize = 128;
const MOST_CHUNK_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub group: Group,
    pub placements: Vec<Placement>,
    /// The loaders that share a tick.
    pub team: usize,
    /// One pass has a group for each of these stages and each of these tiles of the batch.
    pub stages: usize,
    pub tiles: usize,
    /// The steps of a launch that has several passes.
    pub chunk: usize,
}

impl Recurrence {
    /// Every layout that fits.
    pub fn layouts(&self, context: &Context) -> Vec<Layout> {
        let (nests, batch) = (&context.schedule.nests.nests, self.typical_rows);
        let heads = self
            .chain
            .cells
            .iter()
            .zip(&self.ticks)
            .map(|(cell, tick)| tick.head(&nests[cell.nest], self.units));
        let head = heads.reduce(|a, b| a.filter(|_| a == b)).flatten();
        // Shares that own no rows compute on with partial sums, which a look-up would report as a bad index.
        let mut nodes = self.chain.cells.iter().flat_map(|cell| nests[cell.nest].cell.values());
        let looks_up = nodes.any(|node| matches!(node.kind, NodeKind::Lookup(_)));
        let converted = self.converted_width(context);
        let groups = Group::all(&context.request.target, self.units, head, batch).into_iter();
        let groups = groups
            .filter(|group| (group.shares == 1 || !looks_up) && (converted > 0 || !group.copies_inputs));
        let with_deepest_inbox = |group: Group| {
            (2..=group.inbox).rev().find_map(|inbox| self.lay_out(context, Group { inbox, ..group }))
        };
        groups.filter_map(with_deepest_inbox).collect()
    }

    /// With the fastest split of the GPU between stages and tiles. None if a cell does not fit.
    fn lay_out(&self, context: &Context, group: Group) -> Option<Layout> {
        let (chain, cells) = (&self.chain, 0..self.chain.cells.len());
        let placements: Vec<_> =
            cells.map(|cell| Placement::new(context, self, cell, group)).collect::<Option<_>>()?;
        let loads =
            chain.runs.iter().map(|run| placements[run.cell].loaded_bytes(&self.ticks[run.cell], run, group));
        let team = group.team(loads.max()?);
        let pipeline = Pipeline::new(context, self, group, &placements, team);
        let room = group.resident(&context.request.target);
        let all_tiles = self.typical_rows.div_ceil(group.rows * group.subtiles);
        let tick_bytes = placements.iter().map(|placement| placement.link_bytes).max()?;
        let spreads = (1..=chain.stages().min(room)).map(|stages| {
            let tiles = all_tiles.div_ceil(all_tiles.div_ceil(room / stages));
            let fitting = MOST_CHUNK_BYTES / (tiles * group.subtiles * tick_bytes).max(1);
            let spread = Spread { stages, tiles, chunk: 1 << fitting.clamp(1, LONGEST_CHUNK).ilog2() };
            (spread, pipeline.estimate_us(spread, self.typical_steps))
        });
        let (Spread { stages, tiles, chunk }, _) = spreads.min_by(|(_, a), (_, b)| a.total_cmp(b))?;
        Some(Layout { group, placements, team, stages, tiles, chunk })
    }

    pub fn passes(&self, layout: &Layout) -> usize {
        self.chain.stages().div_ceil(layout.stages)
    }

    /// The time of a call in a layout, at the context's length.
    pub fn estimate_us(&self, context: &Context, layout: &Layout) -> f64 {
        let &Layout { group, ref placements, team, stages, tiles, chunk } = layout;
        let steps = self.chain.length.get(&context.sizes);
        Pipeline::new(context, self, group, placements, team)
            .estimate_us(Spread { stages, tiles, chunk }, steps)
    }
}

impl Layout {
    pub fn tiles_end(&self) -> usize {
        self.placements.iter().map(|placement| placement.tiles_end).max().unwrap_or(0)
    }

    pub fn blocks(&self) -> usize {
        self.stages * self.tiles * self.group.blocks
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stages, tiles, group, .. } = self;
        write!(
            f,
            "{stages} layers at once, {tiles} batch tiles per launch, on {} blocks\n{group}",
            self.blocks()
        )
    }
}
