//! The frame of a resident kernel: finds the block's stage and tile, then splits its warps by role.

use std::collections::BTreeMap;
use std::ops::Range;

use wavefold_ir::nests::NodeId;

use super::chain::Cell;
use super::group::{Group, MOVED_REGISTERS, Span};
use super::{Layout, RING, Recurrence, compute, exchanges, loader};
use crate::images::Conversion;
use crate::kernel::{Blocks, Builder, Expr, Role, exprs, split_index, wf};
use crate::plan::{Draft, KernelId, Scratch, ScratchId};
use crate::products::Engine;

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
    pub stage: Expr,
    pub first_step: Expr,
    pub steps: Expr,
    /// The rows of the whole batch.
    pub rows: Expr,
    /// The indices of the loops around the launch.
    loops: Vec<Expr>,
    memory: Memory,
}

/// What blocks share in global memory.
#[derive(Clone, Copy)]
struct Memory {
    counters: ScratchId,
    gave_up: ScratchId,
    rings: ScratchId,
    between_passes: ScratchId,
    /// The slot of one tick in a link.
    link_bytes: usize,
    /// If exchanges go through L2: their memory, and each group's bytes of flags and in all.
    exchanged: Option<(ScratchId, usize, usize)>,
}

impl Memory {
    fn new(draft: &mut Draft, resident: &Recurrence, layout: &Layout) -> Self {
        let (group, fed) = (layout.group, resident.chain.runs.iter().filter(|run| !run.feeds.is_empty()));
        let link_bytes = 2 * fed.map(|run| layout.placements[run.cell].link_bytes).max().unwrap_or(0);
        let buffers = if resident.passes(layout) > 1 { 2 * layout.tiles } else { 0 };
        let flag_bytes = group.all_slots(&resident.ticks) * group.blocks * COUNTER_BYTES;
        let group_bytes = flag_bytes + 2 * layout.tiles_end();
        let mut workspace = |name: &str, pointer, bytes| {
            draft.scratch.push(Scratch::workspace(name, pointer, bytes, Vec::new()))
        };
        Self {
            counters: workspace("counters", "wf::u32*", layout.blocks() * COUNTER_BYTES),
            gave_up: workspace("gave up", "wf::u32*", size_of::<u32>()),
            rings: workspace("rings", "char*", (layout.stages - 1) * layout.tiles * RING * link_bytes),
            between_passes: workspace(
                "between passes",
                "char*",
                buffers * layout.chunk * group.subtiles * link_bytes,
            ),
            link_bytes,
            exchanged: matches!(group.span, Span::ThroughL2 | Span::Copied).then(|| {
                let bytes = resident.chain.stages() * layout.tiles * group_bytes;
                (workspace("exchanged", "char*", bytes), flag_bytes, group_bytes)
            }),
        }
    }
}

impl Layout {
    fn tiles_end(&self) -> usize {
        self.placements.iter().map(|placement| placement.tiles_end).max().unwrap_or(0)
    }
}

pub(super) fn write(
    draft: &mut Draft,
    resident: &Recurrence,
    layout: &Layout,
    conversions: &BTreeMap<(usize, NodeId), Conversion>,
) -> KernelId {
    let (group, target, memory) = (layout.group, &draft.request.target, Memory::new(draft, resident, layout));
    let mut code = Builder::new(draft);
    // `Resident::launches` passes the integers in this order.
    let [tiles, first_tile, first_step, steps] =
        ["tiles", "first tile", "first step", "steps"].map(|hint| code.integer(hint));
    let loops = resident.chain.cells[0].member.bound.iter().map(|_| code.integer("iteration")).collect();
    let span = wf(match group.span {
        Span::OneBlock => "ONE_BLOCK",
        Span::Cluster => "CLUSTER",
        Span::ThroughL2 => "THROUGH_L2",
        Span::Copied => "COPIED",
    });
    let Group { blocks, chunks, shares, rows, subtiles, inbox, engine, .. } = group;
    let shape =
        exprs![blocks, chunks, shares, rows, subtiles, inbox, layout.team, span, engine != Engine::Fma];
    let ty = code.alias("Block", wf("Block").of(shape));
    code.alias("Value", wf("Lanes").of(exprs![group.lanes()]));
    code.alias("Link", wf("Link").of(exprs![&ty, layout.stages, RING, memory.link_bytes]));
    let rows = resident.chain.batch.iter().fold(Expr::Int(1), |rows, &extent| rows * code.extent(extent));
    let (counters, patience) =
        (code.storage(memory.counters), Expr::List(exprs![code.storage(memory.gave_up), code.alarm()]));
    let block = code.variable("block", ty.call(exprs![tiles, first_tile, &rows, &steps, counters, patience]));
    let stage = block.dot("position");
    let frame = Frame { resident, layout, conversions, block, stage, first_step, steps, rows, loops, memory };
    code.cases(exprs![frame.block.dot("loads").call(Vec::new()), true], |code, role| {
        if group.moves_registers(target) {
            let function = wf(["give_registers", "take_registers"][role]);
            code.run(function.of(exprs![MOVED_REGISTERS[role]]).call(Vec::new()));
        }
        if role == 0 { frame.write_loaders(code) } else { frame.write_compute_warps(code) }
    });
    // Blocks that hold whole heads exchange nothing within a pass, but the next pass reads what all of them wrote.
    let heads_hand_over = frame.is_chunked() && group.blocks > 1 && group.span == Span::OneBlock;
    let blocks = Blocks {
        threads: group.threads(target),
        shared_bytes: layout.placements.iter().map(|placement| placement.end).max().unwrap_or(0),
        together: 1,
        cluster: if group.span == Span::Cluster { group.blocks } else { 1 },
        cooperative: layout.stages > 1 || memory.exchanged.is_some() || heads_hand_over,
        overlaps: false,
    };
    code.finish(
        "resident",
        "Runs every step of its layers, with their weights on chip.".into(),
        Role::Fused,
        blocks,
    )
}

/// The roles.
impl Frame<'_> {
    fn write_loaders(&self, code: &mut Builder) {
        let (chain, block) = (&self.resident.chain, &self.block);
        self.each_pass(code, |code, frame| {
            let is_courier = block.dot("courier").call(Vec::new()).at_least(0);
            let roles =
                [true.into()].into_iter().chain((self.group().span == Span::Copied).then_some(is_courier));
            let roles: Vec<_> = roles.rev().collect();
            let filler = roles.len() - 1;
            code.cases(roles, |code, role| {
                if role == filler {
                    let runs = chain.runs.iter().map(|run| frame.stage.less(run.stages.end));
                    code.cases(runs.collect(), |code, run| loader::write(code, frame, &chain.runs[run]));
                } else {
                    frame.each_cell(code, exchanges::write_couriers);
                }
            });
        });
        code.run(block.dot("end_launch").call(exprs![self.resident.passes(self.layout)]));
    }

    fn write_compute_warps(&self, code: &mut Builder) {
        code.return_if(self.block.dot("warp").at_least(self.group().warps()));
        self.each_pass(code, |code, frame| frame.each_cell(code, compute::write));
    }

    fn each_cell(&self, code: &mut Builder, write: fn(&mut Builder, &Frame, usize)) {
        let cells = self.resident.chain.cells.iter().map(|cell| self.stage.less(cell.stages.end));
        code.cases(cells.collect(), |code, cell| write(code, self, cell));
    }

    fn each_pass(&self, code: &mut Builder, body: impl Fn(&mut Builder, &Frame)) {
        let Self { resident, layout, block, .. } = self;
        let pass = |code: &mut Builder, stage| {
            let memory = exprs![
                self.group().barriers(&resident.ticks),
                layout.placements[0].inbox.at,
                layout.tiles_end()
            ];
            code.run(block.dot("begin_pass").of(memory).call(Vec::new()));
            body(code, &Frame { stage, ..self.clone() });
            code.run(block.dot("end_pass").call(Vec::new()));
        };
        code.when(block.dot("first_row").less(&self.rows), |code| {
            if self.is_chunked() {
                let stages = [self.stage.clone(), resident.chain.stages().into(), layout.stages.into()];
                code.repeat("int".into(), "stage", stages, pass);
            } else {
                let stage = code.typed("int", "stage", self.stage.clone());
                pass(code, stage);
            }
        });
    }
}

/// Where things are.
impl Frame<'_> {
    pub fn group(&self) -> Group {
        self.layout.group
    }

    /// Whether a launch runs only a chunk of the steps.
    pub fn is_chunked(&self) -> bool {
        self.resident.passes(self.layout) > 1
    }

    /// The group's slots in L2.
    pub fn exchanged(&self, code: &mut Builder) -> Expr {
        let Some((all, flag_bytes, group_bytes)) = self.memory.exchanged else { return "nullptr".into() };
        let group = wf("Index").call(exprs![&self.stage * self.layout.tiles + self.block.dot("tile")]);
        code.storage(all) + group * group_bytes + flag_bytes
    }

    /// A cell's point at step 0, with its row axes in terms of [`Expr::row`], and its layer.
    /// The block's ticks are then those that have work.
    pub fn locate(&self, code: &mut Builder, index: usize) -> (Vec<Expr>, Expr) {
        let cell = &self.resident.chain.cells[index];
        let nest = &code.draft.schedule.nests.nests[cell.nest];
        let layer = if cell.layer.is_some() {
            code.index("layer", &self.stage - cell.stages.start)
        } else {
            Expr::Int(0)
        };
        let mut point = vec![layer.clone(); nest.axes.len()];
        point[cell.time] = Expr::Int(0);
        cell.member.bound.iter().zip(&self.loops).for_each(|(&axis, index)| point[axis] = index.clone());
        split_index(code, nest, &cell.rows, Expr::row(), &mut point);
        if let Some(ends) = &self.resident.ends {
            let mut first = point.clone();
            first[cell.time] = self.first_step.clone();
            ends[index].skip(code, cell, &self.block, &first);
        }
        (point, layer)
    }

    /// Writes a loop over every `stride`th tick with work, from `first` on. The body gets the tick and the point.
    pub fn each_tick(
        &self,
        code: &mut Builder,
        cell: &Cell,
        point: &[Expr],
        (first, stride): (Expr, usize),
        body: impl FnOnce(&mut Builder, &Expr, &[Expr]),
    ) {
        let idle = if self.resident.ends.is_some() { self.block.dot("idle_ticks") } else { Expr::Int(0) };
        code.repeat(wf("u32"), "tick", [first, self.block.dot("ticks"), stride.into()], |code, tick| {
            let point = self.point_at(code, cell, point, idle + &tick);
            body(code, &tick, &point);
        });
    }

    /// A cell's point at one of all the ticks of a pass.
    pub fn point_at(&self, code: &mut Builder, cell: &Cell, point: &[Expr], tick: Expr) -> Vec<Expr> {
        let (mut point, first) = (point.to_vec(), wf("u32").call(exprs![&self.first_step]));
        point[cell.time] = code.index("t", first + tick / self.group().subtiles);
        point
    }

    pub fn inbox(&self, code: &mut Builder, cell: usize) -> Expr {
        let region = self.layout.placements[cell].inbox;
        code.variable(
            "inbox",
            wf("Inbox").of(exprs!["Block", region.at, region.bytes]).call(exprs![&self.block]),
        )
    }

    /// The link into this stage, or into the one above.
    pub fn link(&self, code: &mut Builder, is_above: bool) -> Expr {
        let (rings, between) = (code.storage(self.memory.rings), code.storage(self.memory.between_passes));
        let layout = self.layout;
        let ticks = if self.is_chunked() { layout.chunk * layout.group.subtiles } else { 0 };
        Expr::from("Link").call(exprs![
            &self.block,
            &self.stage,
            usize::from(is_above),
            rings,
            between,
            ticks
        ])
    }

    /// Whether `stage + shift`, with the stage known to lie `among` some, is one of `wanted`.
    pub fn is_in(&self, among: &Range<usize>, shift: usize, wanted: &Range<usize>) -> Expr {
        let (first, end) = (wanted.start.saturating_sub(shift), wanted.end - shift);
        if first >= among.end || end <= among.start {
            return false.into();
        }
        let from = (first > among.start).then(|| self.stage.at_least(first));
        Expr::all(from.into_iter().chain((end < among.end).then(|| self.stage.less(end))))
    }
}
