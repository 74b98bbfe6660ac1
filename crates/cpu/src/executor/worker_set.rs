//! The threads of stages that run at the same time.

use std::time::{Duration, Instant};

use super::context::Context;
use super::work_queue::WorkQueue;
use super::worker::Worker;
use crate::Result;
use crate::compiler::{CompiledStage, Origins};
use crate::kernels::Vectors;
use crate::threads::HelperThread;

pub(crate) struct WorkerSet {
    /// Each with the index of its queue.
    workers: Vec<(usize, Worker)>,
    /// One for each stage.
    queues: Vec<WorkQueue>,
    pub origins: Origins,
    /// The time that it has run for, in calls that are timed.
    pub time: Duration,
}

impl WorkerSet {
    pub fn new(stages: &[CompiledStage], vectors: Vectors) -> Result<Self> {
        let workers = stages.iter().enumerate().flat_map(|(queue, stage)| {
            (0..stage.partition.workers).map(move |_| Ok((queue, Worker::new(stage, vectors)?)))
        });
        let queues = stages.iter().map(WorkQueue::new).collect();
        let places = |of: fn(&Origins) -> &Vec<_>| {
            stages.iter().flat_map(|stage| of(&stage.origins)).cloned().collect()
        };
        let origins = Origins { products: places(|it| &it.products), others: places(|it| &it.others) };
        Ok(Self { workers: workers.collect::<Result<_>>()?, queues, origins, time: Duration::ZERO })
    }

    pub fn threads(&self) -> usize {
        self.queues.iter().map(|queue| queue.partition.threads()).sum()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.workers.iter().map(|(_, worker)| worker.scratch_bytes()).sum()
    }

    /// The mean time that its workers have spent in matmuls since this was last asked.
    pub fn take_matmul_time(&mut self) -> Duration {
        let sum: Duration = self.workers.iter_mut().map(|(_, worker)| worker.take_matmul_time()).sum();
        sum / self.workers.len() as u32
    }

    /// Needs a helper for each of its threads but this one. With none, it neither allocates nor waits.
    pub fn run(&mut self, helpers: &mut [HelperThread], context: &Context) -> Result<()> {
        self.queues.iter_mut().for_each(WorkQueue::reset);
        let start = context.is_timed.then(Instant::now);
        let outcome = run_all(&mut self.workers, &self.queues, helpers, context);
        self.time += start.map_or(Duration::ZERO, |start| start.elapsed());
        outcome
    }
}

fn run_all(
    workers: &mut [(usize, Worker)],
    queues: &[WorkQueue],
    helpers: &mut [HelperThread],
    context: &Context,
) -> Result<()> {
    let ((queue, last), others) = workers.split_last_mut().expect("every stage has a worker");
    let (split_threads, helpers) = helpers.split_at_mut(queues[*queue].partition.split_threads);
    let mut run_last = || last.run(&queues[*queue], split_threads, context);
    if others.is_empty() {
        return run_last();
    }
    let (helper, helpers) = helpers.split_first_mut().expect("there is a helper for each thread");
    let (theirs, ours) = helper.join(run_last, || run_all(others, queues, helpers, context));
    ours.and(theirs)
}
