//! The ways to spread a chain over a GPU, each with its cost.

use std::fmt;

use wavefold_ir::nests::NodeKind;

use super::Recurrence;
use super::chain::Read;
use super::cost::{CLOCKS_PER_US, StageCost};
use super::group::Group;
use super::placement::Placement;
use crate::images::conversion_us;
use crate::plan::Draft;

/// When stages take several passes, each hands all steps of its launch to the next. These bound that memory.
const LONGEST_CHUNK: usize = 128;
const MOST_CHUNK_BYTES: usize = 16 << 20;
/// A resident launch cannot begin while the one before it runs.
const GAP_US: f64 = 1.5;
const LARGE_TILE_BYTES: usize = 4608;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(super) group: Group,
    pub(super) placements: Vec<Placement>,
    /// The loaders that share a tick.
    pub(super) team: usize,
    /// One pass has a group for each of these stages and each of these tiles of the batch.
    pub(super) stages: usize,
    pub(super) tiles: usize,
    /// The steps of a launch that has several passes.
    pub(super) chunk: usize,
    /// A call takes the first, and the second for each step.
    us: [f64; 2],
}

impl Recurrence {
    /// Every layout that fits.
    pub fn layouts(&self, draft: &Draft) -> Vec<Layout> {
        let (nests, batch) = (&draft.schedule.nests.nests, self.chain.rows(&draft.sizes));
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
        let converted = self.converted_width(draft);
        let groups = Group::all(&draft.request.target, self.units, head, batch).into_iter();
        let groups = groups
            .filter(|group| (group.shares == 1 || !looks_up) && (converted > 0 || !group.copies_inputs));
        let with_deepest_inbox = |group: Group| {
            (2..=group.inbox).rev().find_map(|inbox| self.lay_out(draft, Group { inbox, ..group }, converted))
        };
        groups.filter_map(with_deepest_inbox).collect()
    }

    /// The numbers in each row and step of the operands that come from memory.
    fn converted_width(&self, draft: &Draft) -> usize {
        let widths = self.chain.runs.iter().flat_map(|run| {
            let cell = &self.chain.cells[run.cell];
            let operands = self.ticks[run.cell].operands().filter(|stream| !run.feeds.contains_key(stream));
            let operands = operands.filter(|stream| matches!(cell.reads[stream], Read::Stream(Some(_))));
            operands.map(|stream| {
                run.stages.len() * draft.schedule.nests.nests[cell.nest].cell[stream].shape.width()
            })
        });
        widths.sum()
    }

    fn lay_out(&self, draft: &Draft, group: Group, converted: usize) -> Option<Layout> {
        let (chain, cells) = (&self.chain, 0..self.chain.cells.len());
        let placements: Vec<_> =
            cells.map(|cell| Placement::new(draft, self, cell, group)).collect::<Option<_>>()?;
        let loads: Vec<_> = chain
            .runs
            .iter()
            .map(|run| placements[run.cell].loaded_bytes(&self.ticks[run.cell], run, group))
            .collect();
        let team = group.team(loads.iter().copied().max()?);
        let costs = chain.runs.iter().zip(loads).map(|(run, loaded)| {
            let nest = &draft.schedule.nests.nests[chain.cells[run.cell].nest];
            // Large tiles of f32 from memory take loaders longer than those of the layer below.
            let loaded =
                if run.feeds.is_empty() && loaded > LARGE_TILE_BYTES { loaded * 3 / 2 } else { loaded };
            StageCost::new(
                nest,
                &self.ticks[run.cell],
                &placements[run.cell],
                group,
                (loaded, team),
                draft.request.precision,
            )
        });
        let cost = costs.reduce(StageCost::slower)?;
        let (batch, steps) = (chain.rows(&draft.sizes), chain.length.get(&draft.sizes));
        let (room, all_tiles) =
            (group.resident(&draft.request.target), batch.div_ceil(group.rows * group.subtiles));
        let tick_bytes = placements.iter().map(|placement| placement.link_bytes).max()?;
        let splits = (1..=chain.stages().min(room)).map(|stages| {
            let waves = all_tiles.div_ceil(room / stages);
            let tiles = all_tiles.div_ceil(waves);
            let fitting = MOST_CHUNK_BYTES / (tiles * group.subtiles * tick_bytes).max(1);
            let chunk = 1 << fitting.clamp(1, LONGEST_CHUNK).ilog2();
            let us = |steps: usize| {
                let each = if stages < chain.stages() { steps.min(chunk) } else { steps };
                let launches = waves as f64 * steps as f64 / each as f64;
                let converting = if group.copies_inputs {
                    GAP_US + conversion_us(draft, batch as f64 * (steps * converted) as f64)
                } else {
                    0.0
                };
                converting + launches * cost.launch(chain.stages(), stages, each) / CLOCKS_PER_US
            };
            let per_step = (us(steps) - us(1)) / (steps - 1).max(1) as f64;
            (stages, tiles, chunk, [us(1) - per_step, per_step])
        });
        let total = |[fixed, per_step]: [f64; 2]| fixed + steps as f64 * per_step;
        let (stages, tiles, chunk, us) = splits.min_by(|a, b| total(a.3).total_cmp(&total(b.3)))?;
        Some(Layout { group, placements, team, stages, tiles, chunk, us })
    }
}

impl Layout {
    pub fn estimate_us(&self, steps: usize) -> f64 {
        self.us[0] + steps as f64 * self.us[1]
    }

    pub(super) fn blocks(&self) -> usize {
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
