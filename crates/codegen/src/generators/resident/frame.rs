//! What all warps of a resident kernel know: their block's layer and tile, and the memory that blocks share.

use std::collections::BTreeMap;
use std::ops::Range;

use wavefold_ir::nests::NodeId;

use super::chain::Cell;
use super::group::Group;
use super::layout::{Layout, RING};
use super::recurrence::Recurrence;
use crate::cell::pre_tiled::Conversion;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::{Scope, Scratch};
use crate::storage::ScratchId;

/// The bytes that keep each block's counters in a cache line of their own.
const COUNTER_BYTES: usize = 128;

/// What all roles know.
#[derive(Clone)]
pub(super) struct Frame<'c> {
    pub resident: &'c Recurrence,
    pub layout: &'c Layout,
    /// By cell and stream.
    pub conversions: &'c BTreeMap<(usize, NodeId), Conversion>,
    pub block: Expr,
    pub layer: Expr,
    pub first_step: Expr,
    pub steps: Expr,
    /// The rows of the whole batch.
    pub rows: Expr,
    /// The indices of the loops around the launch.
    pub loops: Vec<Expr>,
    pub memory: Memory,
}

/// Every `stride`th iteration from `first` on, and how many of those are unrolled together.
pub(super) struct Turns {
    pub first: Expr,
    pub stride: usize,
    pub unrolled: usize,
}

/// What blocks share in global memory.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    pub counters: ScratchId,
    pub gave_up: ScratchId,
    rings: ScratchId,
    between_passes: ScratchId,
    /// The slot of one iteration in a link.
    pub link_bytes: usize,
    /// If exchanges go through L2: their memory, and each group's bytes of flags and in all.
    pub exchanged: Option<(ScratchId, usize, usize)>,
}

impl Memory {
    pub fn new(plan: &mut PlanBuilder, resident: &Recurrence, layout: &Layout) -> Self {
        let (group, fed) = (layout.group, resident.chain.runs.iter().filter(|run| !run.feeds.is_empty()));
        let link_bytes = 2 * fed.map(|run| layout.placements[run.cell].link_bytes).max().unwrap_or(0);
        let buffers = if resident.passes(layout) > 1 { 2 * layout.tiles } else { 0 };
        let flag_bytes = group.all_slots(&resident.iterations) * group.blocks * COUNTER_BYTES;
        let sum_bytes =
            layout.placements.iter().map(|placement| placement.polled_sum_bytes).max().unwrap_or(0);
        let group_bytes = flag_bytes + 2 * (layout.tiles_end() + group.blocks * sum_bytes);
        let mut workspace =
            |name: &str, pointer, bytes: usize| plan.scratch(Scratch::workspace(name, pointer, bytes));
        Self {
            counters: workspace("counters", "wf::u32*", layout.blocks() * COUNTER_BYTES),
            gave_up: workspace("gave up", "wf::u32*", size_of::<u32>()),
            rings: workspace("rings", "char*", (layout.layers - 1) * layout.tiles * RING * link_bytes),
            between_passes: workspace(
                "between passes",
                "char*",
                buffers * layout.chunk * group.subtiles * link_bytes,
            ),
            link_bytes,
            exchanged: matches!(group.scope, Scope::ThroughL2 | Scope::Copied).then(|| {
                let bytes = resident.chain.layers() * layout.tiles * group_bytes;
                (workspace("exchanged", "char*", bytes), flag_bytes, group_bytes)
            }),
        }
    }
}

impl Frame<'_> {
    pub fn group(&self) -> Group {
        self.layout.group
    }

    /// Whether a launch runs only a chunk of the steps.
    pub fn is_chunked(&self) -> bool {
        self.resident.passes(self.layout) > 1
    }

    /// The group's slots in L2.
    pub fn exchanged(&self, code: &mut KernelBuilder) -> Expr {
        let Some((all, flag_bytes, group_bytes)) = self.memory.exchanged else { return "nullptr".into() };
        let group = wf("Index").call(exprs![&self.layer * self.layout.tiles + self.block.dot("tile")]);
        code.storage(all) + group * group_bytes + flag_bytes
    }

    /// Where the partial sums that go through L2 follow those.
    pub fn polled_sums(&self, code: &mut KernelBuilder) -> Expr {
        self.exchanged(code) + if self.memory.exchanged.is_some() { 2 * self.layout.tiles_end() } else { 0 }
    }

    /// The columns of a value that come before those of the block's head.
    pub fn head_start(&self, cell: &Cell, value: NodeId) -> Expr {
        self.block.dot("head") * cell.view.strides[value]
    }

    /// A cell's point at step 0, with its row axes in terms of [`Expr::row`], and its layer.
    /// The block's iterations are then those that have work.
    pub fn locate(&self, code: &mut KernelBuilder, index: usize) -> (Vec<Expr>, Expr) {
        let cell = &self.resident.chain.cells[index];
        let nest = &code.context.schedule.nests.nests[cell.nest];
        let own_layer = if cell.layer_axis.is_some() {
            code.index("own layer", &self.layer - cell.layers.start)
        } else {
            Expr::Int(0)
        };
        let mut point = vec![own_layer.clone(); nest.axes.len()];
        point[cell.time] = Expr::Int(0);
        cell.member.bound.iter().zip(&self.loops).for_each(|(&axis, index)| point[axis] = index.clone());
        split_index(code, nest, &cell.rows, Expr::row(), &mut point);
        if let Some(ends) = &self.resident.ends {
            let mut first = point.clone();
            first[cell.time] = self.first_step.clone();
            ends[index].skip(code, cell, &self.block, &first);
        }
        (point, own_layer)
    }

    /// Writes a loop over a warp's turns among the iterations with work. The body gets the iteration and the point.
    pub fn each_iteration(
        &self,
        code: &mut KernelBuilder,
        cell: &Cell,
        point: &[Expr],
        Turns { first, stride, unrolled }: Turns,
        body: impl FnOnce(&mut KernelBuilder, &Expr, &[Expr]),
    ) {
        let idle =
            if self.resident.ends.is_some() { self.block.dot("idle_iterations") } else { Expr::Int(0) };
        code.repeat_unrolled(
            unrolled,
            wf("u32"),
            "iteration",
            [first, self.block.dot("iterations"), stride.into()],
            |code, iteration| {
                let point = self.point_at(code, cell, point, idle + &iteration);
                body(code, &iteration, &point);
            },
        );
    }

    /// A cell's point at one of all the iterations of a pass.
    pub fn point_at(
        &self,
        code: &mut KernelBuilder,
        cell: &Cell,
        point: &[Expr],
        iteration: Expr,
    ) -> Vec<Expr> {
        let (mut point, first) = (point.to_vec(), wf("u32").call(exprs![&self.first_step]));
        point[cell.time] = code.index("t", first + iteration / self.group().subtiles);
        point
    }

    pub fn inbox(&self, code: &mut KernelBuilder, cell: usize) -> Expr {
        let region = self.layout.placements[cell].inbox;
        code.variable(
            "inbox",
            wf("Inbox").of(exprs!["Block", region.at, region.bytes]).call(exprs![&self.block]),
        )
    }

    /// The link into this layer, or into the one above.
    pub fn link(&self, code: &mut KernelBuilder, is_above: bool) -> Expr {
        let (rings, between) = (code.storage(self.memory.rings), code.storage(self.memory.between_passes));
        let layout = self.layout;
        let iterations = if self.is_chunked() { layout.chunk * layout.group.subtiles } else { 0 };
        Expr::from("Link").call(exprs![
            &self.block,
            &self.layer,
            usize::from(is_above),
            rings,
            between,
            iterations
        ])
    }

    /// Whether `layer + shift`, with the layer known to lie `among` some, is one of `wanted`.
    pub fn is_in(&self, among: &Range<usize>, shift: usize, wanted: &Range<usize>) -> Expr {
        let (first, end) = (wanted.start.saturating_sub(shift), wanted.end - shift);
        if first >= among.end || end <= among.start {
            return false.into();
        }
        let from = (first > among.start).then(|| self.layer.at_least(first));
        Expr::all(from.into_iter().chain((end < among.end).then(|| self.layer.less(end))))
    }
}
