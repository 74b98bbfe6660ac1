//! Gives the work of a stage to whichever worker is free, so that a slow or absent core holds little up.
//!
//! Work items are taken in order, and one waits only for earlier ones, whose workers are already running.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use wavefold_ir::schedule::Stage;

use crate::Result;
use crate::compiler::{CompiledStage, Partition};
use crate::threads::wait_until;

/// A count that has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// What the workers of one stage share.
pub(crate) struct WorkQueue {
    pub stage: Stage,
    pub partition: Partition,
    tracks: usize,
    taken: Counter,
    /// For each block in flight of each shard, how many tracks of all blocks, counted from the first,
    /// lie before its current one.
    progress: Vec<Counter>,
    /// Set when a worker fails, so that none waits for it.
    has_failed: AtomicBool,
}

/// One shard, or one block of it.
pub(crate) struct WorkItem<'a> {
    queue: &'a WorkQueue,
    shard: usize,
    /// 0 for a whole shard.
    block: usize,
    passed_tracks: usize,
}

impl WorkQueue {
    pub fn new(stage: &CompiledStage) -> Self {
        let partition = stage.partition;
        let counters =
            if partition.queues_blocks { partition.shards() * partition.blocks_in_flight } else { 0 };
        let progress = (0..counters).map(|_| Counter::default()).collect();
        let (taken, has_failed) = Default::default();
        Self { stage: stage.stage.clone(), partition, tracks: stage.tracks, taken, progress, has_failed }
    }

    pub fn reset(&mut self) {
        self.progress.iter_mut().chain([&mut self.taken]).for_each(|counter| *counter.0.get_mut() = 0);
        *self.has_failed.get_mut() = false;
    }

    /// Takes work items and runs them until none is left.
    pub fn work(&self, hyperplanes: usize, mut run: impl FnMut(WorkItem) -> Result<()>) -> Result<()> {
        /// Tells the others of an error or a panic.
        struct ErrorFlagGuard<'a>(&'a AtomicBool);
        impl Drop for ErrorFlagGuard<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let (guard, Partition { queues_blocks, blocks_in_flight, steps, .. }) =
            (ErrorFlagGuard(&self.has_failed), self.partition);
        let (shards, blocks) =
            (self.partition.shards(), if queues_blocks { hyperplanes.div_ceil(steps) } else { 1 });
        loop {
            let number = self.taken.0.fetch_add(1, Ordering::Relaxed);
            let (block, shard) = (number / shards, number % shards);
            // The rings hold only so many blocks.
            if block >= blocks || !self.wait(shard, block.checked_sub(blocks_in_flight), self.tracks) {
                std::mem::forget(guard);
                return Ok(());
            }
            run(WorkItem { queue: self, shard, block, passed_tracks: 0 })?;
            self.report(shard, block, self.tracks);
        }
    }

    fn counter(&self, shard: usize, block: usize) -> &AtomicUsize {
        &self.progress[shard * self.partition.blocks_in_flight + block % self.partition.blocks_in_flight].0
    }

    fn report(&self, shard: usize, block: usize, tracks: usize) {
        if self.partition.queues_blocks {
            self.counter(shard, block).fetch_max(block * self.tracks + tracks, Ordering::Release);
        }
    }

    /// Waits until a block, if there is one, has passed this many tracks. False if the stage has failed instead.
    fn wait(&self, shard: usize, block: Option<usize>, tracks: usize) -> bool {
        let has_failed = || self.has_failed.load(Ordering::Relaxed);
        if let Some(block) = block.filter(|_| tracks > 0) {
            let counter = self.counter(shard, block);
            wait_until(|| counter.load(Ordering::Acquire) >= block * self.tracks + tracks || has_failed());
        }
        !has_failed()
    }
}

impl WorkItem<'_> {
    pub fn partition(&self) -> Partition {
        self.queue.partition
    }

    /// Its part of this many rows.
    pub fn rows(&self, rows: usize) -> Range<usize> {
        even_part(rows, self.queue.partition.slices, self.shard / self.queue.partition.track_groups)
    }

    /// Its part of this many tracks.
    pub fn tracks(&self, tracks: usize) -> Range<usize> {
        even_part(tracks, self.queue.partition.track_groups, self.shard % self.queue.partition.track_groups)
    }

    /// Its part of the blocks of this many hyperplanes.
    pub fn blocks(&self, hyperplanes: usize) -> Range<usize> {
        let Partition { queues_blocks, steps, .. } = self.queue.partition;
        if queues_blocks { self.block..self.block + 1 } else { 0..hyperplanes.div_ceil(steps) }
    }

    /// Waits until the block before has passed the earlier tracks. False if the stage has failed instead.
    pub fn wait_for_inputs(&self) -> bool {
        self.queue.wait(self.shard, self.block.checked_sub(1), self.passed_tracks)
    }

    /// The same for the current track as well.
    pub fn wait_for_carry(&self) -> bool {
        self.queue.wait(self.shard, self.block.checked_sub(1), self.passed_tracks + 1)
    }

    pub fn pass_track(&mut self) {
        self.passed_tracks += 1;
        self.queue.report(self.shard, self.block, self.passed_tracks);
    }
}

/// The `index`th of nearly equal parts.
fn even_part(length: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| length / parts * index + index.min(length % parts);
    start(index)..start(index + 1)
}
