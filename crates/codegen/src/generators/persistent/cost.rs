//! The clocks of loops, products and phases.

use wavefold_ir::Arena;

use super::arrangement::Arrangement;
use super::cut::own_instructions;
use super::fusion::Loop;
use super::graph::{ArrayId, Content, Graph, Job, Sink, Target, Task, TaskId};
use super::index::Variable;
use super::operations::Form;
use super::threads::WARPS;
use super::tiling::{Streaming, Tiling};
use crate::hardware::costs::persistent as costs;

/// What one point of a loop takes, wherever its arrays lie.
pub(super) struct Work {
    /// For each term, and once for each output.
    pub term_instructions: f64,
    output_instructions: f64,
    reads: Vec<Traffic>,
}

/// What a task reads of an array for one row.
struct Traffic {
    array: ArrayId,
    bytes: f64,
    /// Whether each part of a split loop reads only its share, and whether each term reads another number.
    follows_output: bool,
    follows_term: bool,
}

impl Work {
    pub fn of_each(graph: &Graph) -> Arena<TaskId, Self> {
        graph.tasks.map(|task| Self::new(graph, task))
    }

    pub fn new(graph: &Graph, task: &Task) -> Self {
        let storing = costs::STORE_INSTRUCTIONS * task.targets.len() as f64;
        let (term_instructions, output_instructions) =
            if task.points.is_pointwise() { (storing, 0.0) } else { (1.0, storing) };
        let mut work = Self { term_instructions, output_instructions, reads: Vec::new() };
        for (at, value) in task.values.iter().enumerate().filter(|_| task.job == Job::Row) {
            let index = &value.element.index;
            let follows_term = index.depends_on(&Variable::Term)
                || task.points.space.terms == 1
                || at + 1 == task.values.len();
            let own = match value.array {
                Some(_) => costs::SHARED_ACCESS_INSTRUCTIONS,
                None => own_instructions(&graph.step.cell, value.element.node),
            };
            *if follows_term { &mut work.term_instructions } else { &mut work.output_instructions } += own;
            work.reads.extend(value.array.map(|array| {
                let distinct = index.digits.iter().map(|digit| digit.length as f64).product::<f64>();
                let factor =
                    if index.stride_along(&task.points.fastest) > 1 { costs::SCATTERED_FACTOR } else { 1.0 };
                let numbers = factor * distinct.min(graph.arrays[array].elements as f64);
                let bytes = numbers * graph.arrays[array].dtype.held_as().bytes() as f64;
                Traffic { array, bytes, follows_output: index.depends_on(&Variable::Output), follows_term }
            }));
        }
        work
    }
}

/// What one of so many blocks gets of the L2 cache's bandwidth.
fn l2_bytes_per_clock(blocks: usize, sm_count: usize) -> f64 {
    costs::LONE_L2_BYTES_PER_CLOCK.min(costs::L2_BYTES_PER_CLOCK_AND_SM * sm_count as f64 / blocks as f64)
}

/// Of all of a step's barriers.
pub(super) fn barrier_clocks(graph: &Graph, arrangement: &Arrangement) -> f64 {
    let fences = arrangement.fences(graph).into_iter().filter(|_| arrangement.has_barriers());
    fences.map(|is_fenced| costs::BARRIER_CLOCKS + if is_fenced { costs::FENCE_CLOCKS } else { 0.0 }).sum()
}

/// Prices the loops of an arrangement.
pub(super) struct Rows<'a> {
    pub graph: &'a Graph,
    pub work: &'a Arena<TaskId, Work>,
    pub arrangement: &'a Arrangement,
    pub sm_count: usize,
    /// The K slices in which a product's result arrives.
    pub k_slices: &'a dyn Fn(usize) -> f64,
}

impl Rows<'_> {
    pub fn phase_clocks(&self, phase: usize) -> f64 {
        let loops = Vec::from_iter(self.arrangement.loops_in(phase));
        let levels = loops.chunk_by(|a, b| (a.time, a.level) == (b.time, b.level)).map(|level| {
            let mut warps = [0.0; WARPS];
            for own in level {
                let clocks = self.loop_clocks(own);
                (0..own.threads.busy_warps())
                    .for_each(|warp| warps[(own.first_warp + warp) % WARPS] += clocks);
            }
            warps.into_iter().fold(0.0, f64::max) + costs::LEVEL_CLOCKS
        });
        levels.sum()
    }

    pub fn loop_clocks(&self, own: &Loop) -> f64 {
        let (owners, threads) = (self.arrangement.choice.owners, own.threads);
        let (rounds, turns) = (threads.rounds as f64, threads.turns as f64);
        let (mut instructions, mut bytes, mut loads) = (0.0, 0.0, 0.0);
        for work in own.tasks.iter().map(|&task| &self.work[task]) {
            instructions += rounds * (work.output_instructions + turns * work.term_instructions);
            for read in work.reads.iter().filter(|read| self.arrangement.is_far(self.graph, read.array)) {
                let content = self.graph.arrays[read.array].content;
                let copies =
                    if let Content::Result(product) = content { (self.k_slices)(product) } else { 1.0 };
                let share = if own.is_split && read.follows_output { owners.parts as f64 } else { 1.0 };
                bytes += copies * read.bytes * owners.block_rows as f64 / share;
                loads += copies * rounds * if read.follows_term { turns } else { 1.0 };
            }
        }
        for task in own.tasks.iter().map(|&task| &self.graph.tasks[task]) {
            let is_far = |target: &&Target| match target.sink {
                Sink::Array(array) => self.arrangement.is_far(self.graph, array),
                Sink::Store(store) => !self.graph.step.stores[store].is_final,
                Sink::Fault(_) => false,
            };
            let numbers =
                threads.count * if task.points.is_pointwise() { task.points.space.terms } else { 1 };
            bytes += (4 * numbers * task.targets.iter().filter(is_far).count()) as f64;
        }
        let shuffles = f64::from(threads.lanes().ilog2());
        let is_scan = matches!(self.graph.tasks[own.tasks[0]].points.space.form, Form::RunningSum { .. });
        instructions +=
            loads + 2.0 * shuffles * rounds * if is_scan { turns } else { own.tasks.len() as f64 };
        let issuing = instructions * costs::LONE_ISSUE_CLOCKS.max(threads.busy_warps() as f64 / 4.0);
        let waiting = (loads / costs::LOADS_IN_FLIGHT).ceil() * costs::L2_CLOCKS;
        let meeting = if threads.warps() > 1 { costs::LEVEL_CLOCKS } else { 0.0 };
        let moving = bytes / l2_bytes_per_clock(owners.blocks(), self.sm_count);
        costs::LOOP_CLOCKS + shuffles * costs::SHUFFLE_CLOCKS + meeting + moving.max(issuing + waiting)
    }
}

/// For each block, if a step streams so many bytes in all.
pub(super) fn streaming_bytes_per_clock(bytes: usize) -> f64 {
    if bytes as f64 > costs::L2_BYTES {
        costs::MEMORY_BYTES_PER_CLOCK_AND_SM
    } else {
        costs::L2_BYTES_PER_CLOCK_AND_SM
    }
}

/// Of a product. `reach` is the bandwidth of the weights that stream.
pub(super) fn product_clocks(tiling: &Tiling, Streaming { held_steps, span }: Streaming, reach: f64) -> f64 {
    let &Tiling { format, rows, columns, depth, groups, pairs, steps, .. } = tiling;
    let (warps, sums) = (tiling.warps() as f64, (groups * pairs) as f64);
    let tile_rows = rows.warps * depth.warps * tiling.tile_rows();
    let operand_bytes = (4 * tile_rows * tiling.tile_depth()) as f64;
    let round_trips = tile_rows.div_ceil(tiling.filled_rows() * WARPS) as f64;
    let filling = round_trips * costs::FILL_CLOCKS
        + operand_bytes * (1.0 / costs::OPERAND_BYTES_PER_CLOCK + 1.0 / costs::CONVERTED_BYTES_PER_CLOCK);

    let each = costs::LONE_MATRIX_CLOCKS.max((warps / 4.0).ceil() * costs::MATRIX_CLOCKS);
    let tensor_cores = sums * (1 + format.parts()) as f64 * each;
    let shared_memory = warps * (8 * pairs + 4 * groups) as f64;
    let multiplying = steps as f64 * tensor_cores.max(shared_memory).max(costs::STEP_CLOCKS);
    let step_bytes = (tiling.step_bytes() / columns.passes * rows.warps) as f64;
    let (streamed_bytes, in_flight_bytes) =
        ((steps - held_steps) as f64 * step_bytes, 2.0 * span as f64 * step_bytes);
    // The first spans arrive while the block waits at the barrier.
    let early_bytes = in_flight_bytes.min(reach * costs::BARRIER_CLOCKS).min(streamed_bytes);
    let late_bytes =
        streamed_bytes - costs::HIDDEN_STREAMING_PART * early_bytes / (rows.passes * columns.passes) as f64;
    let streaming = late_bytes / reach.min(in_flight_bytes / (2.0 * costs::L2_CLOCKS));

    let adding = if depth.warps > 1 { costs::LEVEL_CLOCKS + 8.0 * warps * sums } else { 0.0 };
    let storing = (rows.warps * columns.warps) as f64 * sums * 512.0 / costs::L2_BYTES_PER_CLOCK_AND_SM;
    rows.passes as f64 * (filling + columns.passes as f64 * (multiplying.hypot(streaming) + adding + storing))
}

/// What the readers of a product's result pay for its K slices, if each reads so many of its numbers.
pub(super) fn k_slices_clocks(tiling: &Tiling, numbers: usize, readers: usize, sm_count: usize) -> f64 {
    let each = (4 * numbers) as f64 / l2_bytes_per_clock(readers, sm_count);
    tiling.depth.blocks as f64 * each.max(costs::K_SLICE_CLOCKS)
}
