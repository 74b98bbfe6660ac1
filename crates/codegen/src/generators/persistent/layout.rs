//! Completes an arrangement: gives each product its blocks and its tiling, and divides a block's shared memory.

use std::rc::Rc;

use wavefold_ir::Arena;

use super::arrangement::Arrangement;
use super::cost::{Rows, Work, barrier_clocks, product_clocks, streaming_bytes_per_clock};
use super::fusion::Loop;
use super::graph::{Graph, Job, TaskId};
use super::shares::{Dealer, Spread};
use super::threads::THREADS;
use crate::context::Context;

/// All that a kernel is written from.
pub(super) struct Layout {
    pub graph: Rc<Graph>,
    pub arrangement: Arrangement,
    /// One for each product.
    pub spreads: Vec<Spread>,
    /// The first so many blocks work in each phase.
    pub workers: Vec<usize>,
    /// Shared memory has the arrays that last, then the weights of each phase, and then what passes within a phase.
    pub weights_offsets: Vec<usize>,
    pub passing_offset: usize,
    pub shared_bytes: usize,
    pub step_clocks: f64,
}

/// The shared memory in which the warps of a loop meet.
pub(super) fn meeting_bytes(graph: &Graph, own: &Loop) -> usize {
    let each = own
        .tasks
        .iter()
        .map(|&task| THREADS * graph.step.cell[graph.tasks[task].node].dtype.held_as().bytes());
    if own.threads.warps() > 1 { each.sum() } else { 0 }
}

impl Layout {
    /// None if it does not fit.
    pub fn new(
        context: &Context,
        graph: &Rc<Graph>,
        work: &Arena<TaskId, Work>,
        arrangement: Arrangement,
    ) -> Option<Self> {
        let (target, timing) = (&context.request.target, &arrangement.timing);
        let [lasting_bytes, brief_bytes] = arrangement.footprint(graph);
        let levels = arrangement.loops.chunk_by(|a, b| (a.time, a.level) == (b.time, b.level));
        let meeting =
            levels.map(|loops| loops.iter().map(|it| meeting_bytes(graph, it)).sum::<usize>()).max();
        let row_bytes = brief_bytes + meeting.unwrap_or(0);
        let free_bytes = target.shared_bytes.checked_sub(lasting_bytes).filter(|&it| it >= row_bytes)?;

        let mut spreads =
            Dealer { context, graph, arrangement: &arrangement, free_bytes, row_bytes }.spreads()?;
        let passing_bytes = spreads.iter().map(|it| it.tiling.passing_bytes()).fold(row_bytes, usize::max);
        hold_weights(&mut spreads, timing.period as usize, free_bytes - passing_bytes);

        let (mut workers, mut weights_offsets, mut passing_offset) = (Vec::new(), Vec::new(), lasting_bytes);
        for phase in 0..timing.period as usize {
            let ends =
                spreads.iter().filter(|it| it.phase == phase).map(|it| it.first_block + it.tiling.blocks());
            let owners = arrangement.loops_in(phase).map(|_| arrangement.choice.owners.blocks());
            workers.push(ends.chain(owners).fold(1, usize::max));
            weights_offsets.push(passing_offset);
            passing_offset += held_bytes(&spreads, phase);
        }
        let blocks = workers.iter().copied().fold(1, usize::max);
        for (id, _) in graph.tasks.iter().filter(|(_, task)| task.job == Job::Poll) {
            workers[timing.phase(timing.times[id])] = blocks;
        }
        let (graph, shared_bytes) = (graph.clone(), passing_offset + passing_bytes);
        let mut layout = Self {
            graph,
            arrangement,
            spreads,
            workers,
            weights_offsets,
            passing_offset,
            shared_bytes,
            step_clocks: 0.0,
        };
        layout.step_clocks = layout.price(work, target.sm_count);
        Some(layout)
    }

    pub fn blocks(&self) -> usize {
        self.workers.iter().copied().fold(1, usize::max)
    }

    /// The task that looks whether all rows have ended, if the loop can end early.
    pub fn poll(&self) -> Option<TaskId> {
        self.graph.tasks.ids().find(|&task| self.graph.tasks[task].job == Job::Poll)
    }

    /// The packed weights, and those of them that each step streams.
    pub fn weight_bytes(&self) -> [usize; 2] {
        let of = |steps: &dyn Fn(&Spread) -> usize| {
            self.spreads
                .iter()
                .map(|it| it.tiling.panels() * it.tiling.panel_bytes() * steps(it) / it.tiling.steps)
                .sum()
        };
        [of(&|it| it.tiling.steps), of(&|it| it.tiling.steps - it.streaming.held_steps)]
    }

    fn price(&self, work: &Arena<TaskId, Work>, sm_count: usize) -> f64 {
        let (graph, arrangement) = (&*self.graph, &self.arrangement);
        let k_slices = &|product: usize| self.spreads[product].tiling.depth.blocks as f64;
        let rows = Rows { graph, work, arrangement, sm_count, k_slices };
        let reach = streaming_bytes_per_clock(self.weight_bytes()[1]);
        let phases = (0..self.workers.len()).map(|phase| {
            let loops = rows.phase_clocks(phase);
            let each = self.spreads.iter().filter(|it| it.phase == phase).map(|it| {
                let has_rows = it.first_block < arrangement.choice.owners.blocks();
                product_clocks(&it.tiling, it.streaming, reach) + if has_rows { loops } else { 0.0 }
            });
            each.fold(loops, f64::max)
        });
        phases.sum::<f64>() + barrier_clocks(graph, arrangement)
    }
}

/// What the blocks of a phase keep of their weights.
fn held_bytes(spreads: &[Spread], phase: usize) -> usize {
    spreads
        .iter()
        .filter(|it| it.phase == phase)
        .map(|it| it.streaming.held_steps * it.tiling.step_bytes())
        .max()
        .unwrap_or(0)
}

/// Gives the room that the tiles have left to further steps of weights.
fn hold_weights(spreads: &mut [Spread], phases: usize, room_bytes: usize) {
    for at in 0..spreads.len() {
        let Spread { phase, tiling, .. } = spreads[at];
        let others = (0..phases)
            .filter(|&other| other != phase)
            .map(|other| held_bytes(spreads, other))
            .sum::<usize>();
        spreads[at].streaming = tiling.streaming((room_bytes - others) / tiling.step_bytes());
    }
}
