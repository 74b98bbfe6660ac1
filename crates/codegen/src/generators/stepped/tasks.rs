//! Groups a cell's stores into tasks: sets that the same threads compute together.

use std::collections::BTreeSet;

use wavefold_ir::nests::{Nest, Nests, NodeId};
use wavefold_ir::program::FaultId;
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Op, Reduction};

use super::cuts::Cuts;
use super::grid::Share;
use super::hyperplane::spanned;
use super::library::Forward;
use super::limits;
use super::operands::Operands;
use super::tiling::Tiling;
use super::variant::{THREADS, Variant};
use crate::cell::lanes::{Column, Lane, Uses};
use crate::cell::matmuls::{self, Matmul, packable};
use crate::cell::pre_tiled::ROWS_PER_BLOCK;
use crate::context::Context;
use crate::emit::{MOST_PARAMETERS, PlanBuilder, within_limit};
use crate::plan::Formula;

/// The units of a block whose warps each own 8.
pub(super) const TILE_UNITS: usize = THREADS / 4;
/// Registers per thread for the results of matmuls.
const MOST_SUMS: usize = 96;
/// Longer rows are sorted by a block, and shorter ones by a warp.
const WIDEST_SORT_BY_WARP: usize = 128;

#[derive(Clone, Debug)]
pub(super) struct Task {
    pub member: Member,
    /// The axes whose points share a matmul.
    pub rows: Vec<usize>,
    pub level: usize,
    /// 1 for a task that prepares the next hyperplane.
    pub ahead: i64,
    pub threads: Threads,
    pub width: usize,
    /// The rows of the stored tensors, which each point has.
    pub tensor_rows: usize,
    pub outputs: Vec<Output>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Threads {
    PerElement,
    WarpPerRow(Reduction),
    /// This many threads take one row from memory, and sum along it, scatter it or sort it.
    TeamPerRow(usize),
    /// Tensor-core tiles of this many rows.
    Tiles(usize),
    Warpgroups(Tiling),
    /// Each block pre-tiles a few rows of an operand.
    BlockPerRows,
}

impl Threads {
    /// Who computes what, for the kernel's heading.
    pub fn ownership(self) -> String {
        let tile = |rows, units| {
            format!(
                "A block owns {rows} rows and {units} units, and a thread all the gates of one unit in {} rows.",
                rows / 4
            )
        };
        match self {
            Self::PerElement => "A thread computes one element.".into(),
            Self::WarpPerRow(_) => "A warp reduces one row.".into(),
            Self::TeamPerRow(team) => format!("{team} threads work on one row."),
            Self::Tiles(rows) => tile(rows, TILE_UNITS),
            Self::Warpgroups(tiling) => tile(tiling.rows, tiling.units()),
            Self::BlockPerRows => format!("A block pre-tiles {ROWS_PER_BLOCK} rows of an operand."),
        }
    }
}

/// As many columns of a value as the task is wide.
#[derive(Clone, Debug)]
pub(super) struct Output {
    pub lane: Lane,
    pub target: Target,
    /// The first column of the target that they fill.
    pub start: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Target {
    /// This one of the nest's writes.
    Write(usize),
    Cut(NodeId),
    /// The staging of this operand, wherever it is not forwarded.
    Operand(NodeId),
    Forwarded(NodeId, Forward),
    /// The pre-tiled form of a gathered operand.
    PreTiled,
    /// Nowhere, but a 0 raises this fault.
    Check(FaultId),
}

fn of(context: &Context, cuts: &Cuts) -> Vec<Task> {
    let (nest, mut tasks) = (cuts.nest, Vec::<Task>::new());
    let mut add = |level, ahead, threads, value: NodeId, pieces: usize, target: Target, start: usize| {
        let (width, tensor_rows) = (nest.cell[value].shape.width() / pieces, nest.cell[value].shape.rows());
        let output = |piece| Output {
            lane: Lane::new(nest, value, Column::Unit(piece * width)),
            target: target.clone(),
            start: start + piece * width,
        };
        let outputs = (0..pieces).map(output).collect();
        let can_join = |task: &&mut Task| {
            let may_fuse = cuts.variant != Variant::LibraryUnfused || task.outputs[0].lane.node == value;
            let is_alike =
                (task.level, task.ahead, task.width, task.tensor_rows) == (level, ahead, width, tensor_rows);
            is_alike
                && may_fuse
                && ahead == 0
                && (task.threads, threads) == (Threads::PerElement, Threads::PerElement)
        };
        match tasks.iter_mut().find(can_join) {
            Some(task) => task.outputs.extend::<Vec<_>>(outputs),
            None => tasks.push(Task {
                member: cuts.member.clone(),
                rows: cuts.rows.clone(),
                level,
                ahead,
                threads,
                width,
                tensor_rows,
                outputs,
            }),
        }
    };
    for &id in cuts.stored.keys() {
        let (node, level) = (&nest.cell[id], cuts.level[id]);
        match node.op() {
            Some(&Op::Reduce(how)) => {
                add(level, 0, Threads::WarpPerRow(how), node.args()[0], 1, Target::Cut(id), 0)
            }
            Some(Op::Concat) => {
                for (piece, start) in parts(nest, id) {
                    add(level, 0, Threads::PerElement, piece, 1, Target::Cut(id), start);
                }
            }
            Some(Op::ArgSort) if node.shape.width() > WIDEST_SORT_BY_WARP => {
                add(level, 0, Threads::TeamPerRow(THREADS), id, 1, Target::Cut(id), 0)
            }
            Some(Op::RunningSum { .. } | Op::Scatter { .. } | Op::ArgSort) => {
                add(level, 0, Threads::TeamPerRow(32), id, 1, Target::Cut(id), 0)
            }
            _ if cuts.is_collective(id) => {}
            // As two gates, a matmul fills both halves of the matrix instruction.
            _ if packable(context, nest, id).is_some() => {
                add(level, 0, Threads::PerElement, id, 2 - node.shape.width() % 2, Target::Cut(id), 0)
            }
            _ => add(level, 0, Threads::PerElement, id, 1, Target::Cut(id), 0),
        }
    }
    for (id, node) in nest.cell.iter() {
        if let Some(&Op::Check(fault)) = node.op() {
            add(cuts.level[id], 0, Threads::PerElement, id, 1, Target::Check(fault), 0);
        }
    }
    for &operand in cuts.gathered.keys() {
        add(cuts.loaded_at(operand), 0, Threads::BlockPerRows, operand, 1, Target::PreTiled, 0);
    }
    let mut store = |level, ahead, value, target: Target| {
        let pieces = if cuts.stored.contains_key(&value) { vec![(value, 0)] } else { parts(nest, value) };
        for (piece, start) in pieces {
            add(level, ahead, Threads::PerElement, piece, 1, target.clone(), start);
        }
    };
    for (index, write) in nest.writes.iter().enumerate() {
        store(cuts.stored_at(write.value), 0, write.value, Target::Write(index));
    }
    for (&operand, staging) in &cuts.staged {
        store(
            cuts.stored_at(operand),
            i64::from(staging.forwarded.is_some()),
            operand,
            Target::Operand(operand),
        );
        for forward in staging.forwarded.iter().flatten() {
            // At level 0, cuBLAS is still reading this hyperplane's operand.
            store(
                cuts.stored_at(forward.value).max(1),
                0,
                forward.value,
                Target::Forwarded(operand, forward.clone()),
            );
        }
    }
    let mut tasks = Vec::from_iter(tasks.into_iter().flat_map(|task| task.split(cuts)));
    tasks.iter_mut().for_each(|task| task.choose_tiles(context, cuts));
    tasks
}

/// The rows that a value joins, or else itself, each with the column at which it starts.
fn parts(nest: &Nest, value: NodeId) -> Vec<(NodeId, usize)> {
    let node = &nest.cell[value];
    let parts = if node.op() == Some(&Op::Concat) { node.args() } else { &[value] };
    let mut end = 0;
    let placed = parts.iter().map(|&part| {
        let start = end;
        end += nest.cell[part].shape.width();
        (part, start)
    });
    placed.collect()
}

impl Task {
    /// Those of its own member.
    pub fn cuts_among<'c, 'a>(&self, members: &'c [Cuts<'a>]) -> &'c Cuts<'a> {
        members.iter().find(|cuts| cuts.member.nest == self.member.nest).expect("tasks come from members")
    }

    /// Whether the task loads a value that an earlier launch left in memory.
    pub fn finds_stored(&self, cuts: &Cuts, node: NodeId) -> bool {
        cuts.stored.contains_key(&node) && cuts.level[node] < self.level
    }

    /// Every lane that the task computes or loads.
    pub fn lanes(&self, cuts: &Cuts) -> BTreeSet<Lane> {
        self.uses(cuts).lanes()
    }

    pub fn uses(&self, cuts: &Cuts) -> Uses {
        let needs = |lane: Lane| {
            if self.finds_stored(cuts, lane.node) { Vec::new() } else { lane.arguments(cuts.nest) }
        };
        Uses::new(self.outputs.iter().map(|output| output.lane), needs)
    }

    /// At least as many as the parameters that it adds to a kernel.
    pub fn parameters(&self, cuts: &Cuts) -> usize {
        const INTEGERS: usize = 3;
        let nodes = BTreeSet::from_iter(self.lanes(cuts).into_iter().map(|lane| lane.node));
        let loaded = nodes.into_iter().map(|node| match self.finds_stored(cuts, node) {
            true => 1,
            false => limits::addresses(cuts.nest, node),
        });
        // A write may have a pre-tiled copy.
        INTEGERS + loaded.sum::<usize>() + 2 * self.outputs.len()
    }

    /// Itself, or several with some of its outputs each if one kernel has no room for its parameters.
    fn split(self, cuts: &Cuts) -> Vec<Self> {
        if self.parameters(cuts) <= MOST_PARAMETERS {
            return vec![self];
        }
        let empty = Self { outputs: Vec::new(), ..self.clone() };
        let with = |outputs: Vec<Output>| Self { outputs, ..empty.clone() };
        let parts = within_limit(self.outputs, |output| with(vec![output.clone()]).parameters(cuts));
        parts.into_iter().map(with).collect()
    }

    pub fn matmuls(&self, context: &Context, cuts: &Cuts) -> Vec<Matmul> {
        Matmul::among(
            context,
            cuts.nest,
            self.lanes(cuts).into_iter().filter(|lane| !self.finds_stored(cuts, lane.node)),
        )
    }

    /// Taller tiles read the weights less often, so takes the tallest that still fills the GPU.
    fn choose_tiles(&mut self, context: &Context, cuts: &Cuts) {
        let gates: usize = self.matmuls(context, cuts).iter().map(|matmul| matmul.gates.len()).sum();
        if let (Variant::Warpgroups(tiling), 1..) = (cuts.variant, gates) {
            self.threads = Threads::Warpgroups(tiling);
            return self.deepen(context, cuts, tiling);
        }
        let cells: usize =
            cuts.cells.iter().map(|&axis| cuts.nest.axes[axis].extent.get(&context.sizes)).product();
        for rows in [32, 16, 8].into_iter().filter(|_| gates > 0) {
            self.threads = Threads::Tiles(rows);
            let blocks =
                cells.saturating_mul(self.blocks_per_cell(&context.schedule.nests).at(&context.sizes));
            if gates * rows / 4 <= MOST_SUMS && blocks > context.request.target.sm_count / 2 {
                return;
            }
        }
    }

    /// Gives each thread several columns, as further gates, so that a tile is fetched for more weights.
    fn deepen(&mut self, context: &Context, cuts: &Cuts, tiling: Tiling) {
        const ENOUGH_GATES: usize = 4;
        while self.width.is_multiple_of(2) && self.width > tiling.units() {
            let width = self.width / 2;
            let upper = self.outputs.iter().map(|output| {
                let column = match output.lane.column {
                    Column::Unit(offset) => Column::Unit(offset + width),
                    fixed => fixed,
                };
                Output { lane: Lane { column, ..output.lane }, start: output.start + width, ..output.clone() }
            });
            let halved =
                Self { width, outputs: self.outputs.iter().cloned().chain(upper).collect(), ..self.clone() };
            let gates =
                |task: &Self| task.matmuls(context, cuts).iter().map(|it| it.gates.len()).max().unwrap_or(0);
            if !(gates(self) + 1..=ENOUGH_GATES).contains(&gates(&halved))
                || !halved.fits(context, cuts, tiling)
            {
                return;
            }
            *self = halved;
        }
    }

    pub fn share(&self, nests: &Nests) -> Share {
        Share { member: self.member.clone(), ahead: self.ahead, blocks_per_cell: self.blocks_per_cell(nests) }
    }

    pub fn blocks_per_cell(&self, nests: &Nests) -> Formula {
        let rows = spanned(nests, &self.member, &self.rows) * self.tensor_rows;
        match self.threads {
            Threads::PerElement => (rows * self.width).div_ceil(THREADS),
            Threads::WarpPerRow(_) => rows.div_ceil(THREADS / 32),
            Threads::TeamPerRow(team) => rows.div_ceil(THREADS / team),
            Threads::Tiles(height) => rows.div_ceil(height) * self.width.div_ceil(TILE_UNITS),
            Threads::Warpgroups(tiling) => rows.div_ceil(tiling.rows) * self.width.div_ceil(tiling.units()),
            Threads::BlockPerRows => rows.div_ceil(ROWS_PER_BLOCK),
        }
    }

    /// Whether its sums and its rows' scales fit the registers, and enough of its spans the shared memory.
    pub fn fits(&self, context: &Context, cuts: &Cuts, tiling: Tiling) -> bool {
        const SPARE_REGISTERS: usize = 208;
        let (matmuls, format) = (self.matmuls(context, cuts), Tiling::format(context));
        let chained = matmuls::chained(cuts.nest, &matmuls, &self.uses(cuts));
        let (mut held, mut most) = (0, 0);
        for matmul in &matmuls {
            let taken = matmul.gates.iter().filter(|gate| chained.contains_key(gate)).count();
            let sums = matmul.gates.len().next_multiple_of(2) * format.parts();
            most = most.max(held + sums - if format.is_scaled() { 0 } else { taken });
            held += matmul.gates.len() - taken;
        }
        // A pre-tiled operand has each of its rows once, so a matmul cannot be repeated along the task's rows.
        matmuls.iter().all(|matmul| cuts.nest.cell[matmul.operand].shape.rows() == self.tensor_rows)
            && (most + usize::from(format.is_scaled())) * tiling.rows / 4 <= SPARE_REGISTERS
            && tiling.slots(&context.request.target, &matmuls) >= 3
    }
}

/// Cuts each member's cell, and groups the pieces into tasks.
pub(super) fn divide<'a>(
    plan: &mut PlanBuilder<'a>,
    wavefront: &Wavefront,
    variant: Variant,
    operands: &Operands,
) -> (Vec<Cuts<'a>>, Vec<Task>) {
    let members = wavefront.members.iter();
    let cuts: Vec<_> = members.map(|member| Cuts::new(plan, wavefront, member, variant, operands)).collect();
    let tasks = cuts.iter().flat_map(|cuts| of(plan.context, cuts)).collect();
    (cuts, tasks)
}
