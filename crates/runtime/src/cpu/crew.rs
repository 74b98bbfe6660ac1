//! Shares the stages of a call among threads, and runs them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use wavefold_ir::schedule::Stage;

use super::order::Freedom;
use super::route::Storage;
use super::tile::Context;
use super::worker::{Cut, Progress, Team, Worker};
use crate::{Error, Result};

/// Wide cells take fewer points at once, so that no value in scratch has more numbers than this.
const MOST_ELEMENTS: usize = 1 << 20;
/// Thinner slices leave a product waiting for its matrix, so threads take blocks in turn instead where they can.
const THINNEST_SLICE: usize = 4;

/// How finely work is cut. The results have the same bits whatever these are.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most threads at once, the caller's included.
    pub threads: usize,
    /// The multiplications that repay starting a thread.
    pub thread_work: usize,
    /// The most rows in a tile.
    pub tile_rows: usize,
    /// The most steps in a block.
    pub block_steps: usize,
    /// The rows times steps of a tile that still fit the cache.
    pub block_points: usize,
}

impl Tuning {
    /// The best settings for this many threads.
    pub fn new(threads: usize) -> Self {
        Self { threads, thread_work: 1 << 22, tile_rows: 48, block_steps: 48, block_points: 96 }
    }

    /// Cuts a stage for at most this many threads.
    fn cut(&self, stage: &Freedom, threads: usize) -> Cut {
        let threads = threads.min(stage.work / self.thread_work).max(1);
        // Two threads on one track would only pass its matrices back and forth.
        let turns = threads.min(stage.tracks).max(1);
        let (slices, turns) = match threads.min(stage.slices / THINNEST_SLICE).max(1) {
            _ if !stage.has_blocks => (threads.min(stage.slices).max(1), 1),
            slices if slices >= turns => (slices, 1),
            _ => (1, turns),
        };
        let sizes = stage.members.iter().flat_map(|loops| {
            let varying = loops.nest.varying_axes();
            let axes = [loops.along, loops.member.sweep];
            let is_own = move |id| axes.iter().flatten().any(|axis| varying[id].contains(axis));
            loops.nest.cell.iter().filter(move |(id, _)| is_own(*id)).map(|(_, node)| node.shape.elements())
        });
        let room = (MOST_ELEMENTS / sizes.fold(1, usize::max)).max(1);
        let rows = stage.members.iter().map(|loops| loops.rows.div_ceil(slices)).fold(1, usize::max);
        // Shorter blocks let the second thread start sooner.
        let longest = self.block_steps.div_ceil(turns.min(2));
        let points = rows.min(self.tile_rows).min(room);
        let steps = (self.block_points.min(room) / points).clamp(1, longest).min(stage.longest_track());
        Cut { slices, turns, points, steps: if stage.has_blocks { steps } else { 1 } }
    }

    /// Groups the stages into shifts, in each of which all run at once, and cuts each stage.
    pub(super) fn shifts(&self, stages: &[Freedom]) -> Vec<Vec<Cut>> {
        let can_share =
            |stage: &Freedom| stage.work >= self.thread_work && self.cut(stage, self.threads).slices == 1;
        let (mut shifts, mut rest) = (Vec::new(), stages);
        while let [first, ..] = rest {
            let joins = |&next: &usize| {
                can_share(first)
                    && can_share(&rest[next])
                    && !rest[..next].iter().any(|other| rest[next].needs(other))
            };
            let (shift, later) =
                rest.split_at(1 + (1..rest.len().min(self.threads)).take_while(joins).count());
            shifts.push(shift.iter().map(|stage| self.cut(stage, self.threads / shift.len())).collect());
            rest = later;
        }
        shifts
    }
}

/// The threads of stages that run at the same time.
pub(super) struct Crew {
    workers: Vec<Worker>,
    /// For each stage from `first` on, that of its threads.
    progress: Vec<Vec<Progress>>,
    first: usize,
}

impl Crew {
    /// The crew of the stages from `first` on, one for each cut.
    pub fn new(stages: &[Freedom], first: usize, cuts: &[Cut], storage: &Storage) -> Result<Self> {
        let workers = cuts.iter().zip(first..).flat_map(|(&cut, stage)| {
            (0..cut.slices * cut.turns)
                .map(move |index| Worker::new(stage, &stages[stage].members, cut, index, storage))
        });
        let progress = cuts.iter().map(|cut| (0..cut.turns).map(|_| Progress::default()).collect()).collect();
        Ok(Self { workers: workers.collect::<Result<_>>()?, progress, first })
    }

    pub fn threads(&self) -> usize {
        self.workers.len()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.workers.iter().map(Worker::scratch_bytes).sum()
    }

    /// The mean time that its threads have spent in products since this was last asked.
    pub fn take_products(&mut self) -> Duration {
        self.workers.iter_mut().map(Worker::take_products).sum::<Duration>() / self.workers.len() as u32
    }

    /// With one worker, this neither allocates nor waits.
    pub fn run(&mut self, stages: &[Stage], context: &Context) -> Result<()> {
        let has_failed = &AtomicBool::new(false);
        self.progress.iter_mut().flatten().for_each(|progress| *progress.0.get_mut() = 0);
        let run = |worker: &mut Worker| {
            let team = Team { progress: &self.progress[worker.stage - self.first], has_failed };
            worker.run(&stages[worker.stage], team, context)
        };
        let (own, others) = self.workers.split_first_mut().expect("every stage has a thread");
        if others.is_empty() {
            return run(own);
        }
        thread::scope(|scope| {
            let spawn = |worker| thread::Builder::new().spawn_scoped(scope, move || run(worker));
            let threads =
                others.iter_mut().map(spawn).collect::<std::io::Result<Vec<_>>>().map_err(|error| {
                    has_failed.store(true, Ordering::Relaxed);
                    Error::InvalidArgument(format!("cannot start a thread ({error}); ask for fewer"))
                })?;
            let result = run(own);
            let join = |thread: thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(join).fold(result, Result::and)
        })
    }
}
