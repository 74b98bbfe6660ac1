//! Finds good layouts: which products to spread, how many blocks a row gets, and which of its loops those split.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;

use wavefold_ir::Arena;

use super::arrangement::{Arrangement, Choice, edges_within_parts};
use super::cost::{Rows, Work, barrier_clocks};
use super::cut::cut;
use super::ending::liveness;
use super::graph::{Graph, Job, TaskId};
use super::layout::Layout;
use super::products::{Product, spread};
use super::shares::LEAST_TILE_BYTES;
use super::threads::Owners;
use crate::context::{Context, points};
use crate::cuda::Format;
use crate::hardware::costs::persistent as costs;
use crate::tile::Step;

/// A block's multiply-adds from which a product is spread: if it can share a phase with another, and if it needs its own.
const LEAST_SPREAD: [usize; 2] = [1 << 12, 1 << 16];
/// With shorter sums, the result would cost more to fetch than to compute.
const FEWEST_TERMS: usize = 8;
/// More rows take several launches.
const MOST_BLOCK_ROWS: usize = 16;
const MOST_PARTS: usize = 32;
/// The loops with the most work, which are tried split.
const MOST_TRIALS: usize = 12;
/// The shared memory that is left for the warps of reductions to meet in.
const MEETING_BYTES: usize = 16 << 10;

struct Search<'a> {
    context: &'a Context,
    graph: &'a Graph,
    work: &'a Arena<TaskId, Work>,
    within_parts: Vec<bool>,
}

pub(super) fn layouts(context: &Context, step: &Step) -> Vec<Layout> {
    let (nest, sm_count) = (&context.schedule.nests.nests[step.member.nest], context.request.target.sm_count);
    let all_rows = points(step.member.free_axes().map(|axis| &nest.axes[axis].extent), &context.sizes);
    let rows = all_rows.div_ceil(all_rows.div_ceil(MOST_BLOCK_ROWS * sm_count));
    let block_rows = rows.div_ceil(sm_count);

    let (mut layouts, mut tried) = (Vec::new(), None);
    for least in LEAST_SPREAD {
        let is_worth = |it: &Product| {
            it.weights() * it.rows * block_rows >= least
                && it.terms() >= FEWEST_TERMS
                && 2 * it.heads <= sm_count
        };
        let mut own = step.clone();
        let products = spread(&mut own, is_worth);
        if tried.replace(products.len()) == Some(products.len()) {
            continue;
        }
        let liveness = liveness(&own);
        let graph = Rc::new(cut(own, products, liveness));
        let work = Work::of_each(&graph);
        for parts in part_counts(&graph, (sm_count / rows).clamp(1, MOST_PARTS)) {
            let owners = Owners { rows, block_rows, parts };
            let search = Search {
                context,
                graph: &graph,
                work: &work,
                within_parts: edges_within_parts(&graph, owners),
            };
            layouts.extend(search.best(owners).and_then(|it| Layout::new(context, &graph, &work, it)));
        }
    }
    layouts
}

/// One, a power of two, and what divides the outermost dimension of the largest loop, such as its heads.
fn part_counts(graph: &Graph, most: usize) -> BTreeSet<usize> {
    let largest = graph.tasks.values().max_by_key(|task| task.points.space.outputs * task.points.space.terms);
    let outermost =
        largest.and_then(|task| graph.step.cell[task.node].shape.leading().iter().find(|&&it| it > 1));
    let divisor = outermost.and_then(|length| (1..=most).rfind(|&count| length.is_multiple_of(count)));
    [1, 1 << most.ilog2()].into_iter().chain(divisor).collect()
}

impl Search<'_> {
    /// None if a row has several blocks, and no loop gains by that.
    fn best(&self, owners: Owners) -> Option<Arrangement> {
        let choice =
            Choice { owners, is_split: self.graph.tasks.map(|_| false), room_bytes: self.room_bytes() };
        let mut best = self.arranged(choice);
        if owners.parts == 1 {
            return Some(best.0);
        }
        let mut loops = Vec::from_iter(
            best.0.loops.iter().map(|it| (it.tasks.clone(), self.rows(&best.0).loop_clocks(it))),
        );
        loops.sort_by_key(|(_, clocks)| Reverse(*clocks as u64));
        // Loops that only gain together are found by splitting the dearest few at once.
        let mut dearest = Vec::new();
        for (tasks, _) in loops.into_iter().take(MOST_TRIALS) {
            dearest.extend(tasks.iter().copied());
            let mut tried = Vec::new();
            for (seeds, reaches_far) in [(&tasks, false), (&tasks, true), (&dearest, false)] {
                let is_split = self.also_split(&best.0.choice.is_split, seeds, reaches_far);
                if is_split != best.0.choice.is_split && !tried.contains(&is_split) {
                    tried.push(is_split.clone());
                    let trial = self.arranged(Choice { is_split, ..best.0.choice.clone() });
                    best = if trial.1 < best.1 { trial } else { best };
                }
            }
        }
        best.0.choice.is_split.values().any(|&it| it).then_some(best.0)
    }

    /// Also some loops, and those that they are aligned with or, if it `reaches_far`, could share their parts with.
    fn also_split(
        &self,
        given: &Arena<TaskId, bool>,
        seeds: &[TaskId],
        reaches_far: bool,
    ) -> Arena<TaskId, bool> {
        let (mut found, mut waiting) = (BTreeSet::new(), seeds.to_vec());
        while let Some(task) = waiting.pop() {
            if self.graph.tasks[task].points.space.outputs > 1 && found.insert(task) {
                let edges = self.graph.edges.iter().zip(&self.within_parts);
                let joined = edges.filter(|(edge, within)| edge.is_aligned || reaches_far && **within);
                let ends = joined.map(|(edge, _)| [edge.writer, edge.reader]);
                waiting.extend(ends.filter(|ends| ends.contains(&task)).flatten());
            }
        }
        given.iter().map(|(task, &is_split)| is_split || found.contains(&task)).collect()
    }

    /// What arrays may take: what the weights leave, but at least a third.
    fn room_bytes(&self) -> usize {
        let target = &self.context.request.target;
        let weights = self.graph.products.iter().map(Product::weights).sum::<usize>();
        let format = Format::new(self.context.request.precision, true);
        let others =
            if weights == 0 { 0 } else { LEAST_TILE_BYTES + weights * 3 * format.parts() / target.sm_count };
        target.shared_bytes.saturating_sub(MEETING_BYTES + others).max(target.shared_bytes / 3)
    }

    /// With its clocks.
    fn arranged(&self, choice: Choice) -> (Arrangement, f64) {
        let arrangement = Arrangement::new(self.graph, &self.within_parts, choice);
        let clocks = self.clocks(&arrangement);
        (arrangement, clocks)
    }

    fn rows<'r>(&'r self, arrangement: &'r Arrangement) -> Rows<'r> {
        let (graph, work, sm_count) = (self.graph, self.work, self.context.request.target.sm_count);
        Rows { graph, work, arrangement, sm_count, k_slices: &|_| costs::TYPICAL_K_SLICES }
    }

    /// Of a step, but for what the products take wherever they run.
    fn clocks(&self, arrangement: &Arrangement) -> f64 {
        let (timing, rows) = (&arrangement.timing, self.rows(arrangement));
        let products = self.graph.tasks.iter().filter(|(_, task)| matches!(task.job, Job::Product(_)));
        let multiplying = BTreeSet::from_iter(products.map(|(id, _)| timing.phase(timing.times[id]))).len();
        (0..timing.period as usize).map(|phase| rows.phase_clocks(phase)).sum::<f64>()
            + multiplying as f64 * costs::LEAST_PRODUCT_CLOCKS
            + barrier_clocks(self.graph, arrangement)
    }
}
