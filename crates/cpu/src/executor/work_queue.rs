//! Deals the work of a stage out to whichever worker is free, so that a slow or absent core holds little up.
//!
//! Tickets are drawn in order, and one waits only for earlier ones, whose workers are already running.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use wavefold_ir::schedule::Stage;

use crate::Result;
use crate::cut::Cut;
use crate::order::Freedom;
use crate::pool::wait_until;

/// A count that has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// What the workers of one stage share.
pub(crate) struct Team {
    pub stage: Stage,
    pub cut: Cut,
    tracks: usize,
    drawn: Counter,
    /// For each turn of each lane, how many tracks of all blocks, counted from the first, lie before its current one.
    progress: Vec<Counter>,
    /// Set when a worker fails, so that none waits for it.
    has_failed: AtomicBool,
}

/// One lane, or one block of it.
pub(crate) struct Ticket<'a> {
    team: &'a Team,
    lane: usize,
    /// 0 for a whole lane.
    block: usize,
    passed_tracks: usize,
}

impl Team {
    pub fn new(stage: &Freedom, cut: Cut) -> Self {
        let counters = if cut.deals_blocks { cut.lanes() * cut.turns } else { 0 };
        let progress = (0..counters).map(|_| Counter::default()).collect();
        let (drawn, has_failed) = Default::default();
        Self { stage: stage.stage.clone(), cut, tracks: stage.tracks, drawn, progress, has_failed }
    }

    pub fn reset(&mut self) {
        self.progress.iter_mut().chain([&mut self.drawn]).for_each(|counter| *counter.0.get_mut() = 0);
        *self.has_failed.get_mut() = false;
    }

    /// Draws tickets and runs them until none is left.
    pub fn work(&self, hyperplanes: usize, mut run: impl FnMut(Ticket) -> Result<()>) -> Result<()> {
        /// Tells the others of an error or a panic.
        struct Alarm<'a>(&'a AtomicBool);
        impl Drop for Alarm<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let (alarm, Cut { deals_blocks, turns, steps, .. }) = (Alarm(&self.has_failed), self.cut);
        let (lanes, blocks) = (self.cut.lanes(), if deals_blocks { hyperplanes.div_ceil(steps) } else { 1 });
        loop {
            let number = self.drawn.0.fetch_add(1, Ordering::Relaxed);
            let (block, lane) = (number / lanes, number % lanes);
            // The rings hold only so many blocks.
            if block >= blocks || !self.wait(lane, block.checked_sub(turns), self.tracks) {
                std::mem::forget(alarm);
                return Ok(());
            }
            run(Ticket { team: self, lane, block, passed_tracks: 0 })?;
            self.report(lane, block, self.tracks);
        }
    }

    fn counter(&self, lane: usize, block: usize) -> &AtomicUsize {
        &self.progress[lane * self.cut.turns + block % self.cut.turns].0
    }

    fn report(&self, lane: usize, block: usize, tracks: usize) {
        if self.cut.deals_blocks {
            self.counter(lane, block).fetch_max(block * self.tracks + tracks, Ordering::Release);
        }
    }

    /// Waits until a block, if there is one, has passed this many tracks. False if the stage has failed instead.
    fn wait(&self, lane: usize, block: Option<usize>, tracks: usize) -> bool {
        let has_failed = || self.has_failed.load(Ordering::Relaxed);
        if let Some(block) = block.filter(|_| tracks > 0) {
            let counter = self.counter(lane, block);
            wait_until(|| counter.load(Ordering::Acquire) >= block * self.tracks + tracks || has_failed());
        }
        !has_failed()
    }
}

impl Ticket<'_> {
    pub fn cut(&self) -> Cut {
        self.team.cut
    }

    /// Its share of this many rows.
    pub fn rows(&self, rows: usize) -> Range<usize> {
        share(rows, self.team.cut.slices, self.lane / self.team.cut.bundles)
    }

    /// Its share of this many tracks.
    pub fn tracks(&self, tracks: usize) -> Range<usize> {
        share(tracks, self.team.cut.bundles, self.lane % self.team.cut.bundles)
    }

    /// Its share of the blocks of this many hyperplanes.
    pub fn blocks(&self, hyperplanes: usize) -> Range<usize> {
        let Cut { deals_blocks, steps, .. } = self.team.cut;
        if deals_blocks { self.block..self.block + 1 } else { 0..hyperplanes.div_ceil(steps) }
    }

    /// Waits until the block before has passed the earlier tracks. False if the stage has failed instead.
    pub fn wait_for_inputs(&self) -> bool {
        self.team.wait(self.lane, self.block.checked_sub(1), self.passed_tracks)
    }

    /// The same for the current track as well.
    pub fn wait_for_carry(&self) -> bool {
        self.team.wait(self.lane, self.block.checked_sub(1), self.passed_tracks + 1)
    }

    pub fn pass_track(&mut self) {
        self.passed_tracks += 1;
        self.team.report(self.lane, self.block, self.passed_tracks);
    }
}

/// The `index`th of nearly equal parts.
fn share(length: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| length / parts * index + index.min(length % parts);
    start(index)..start(index + 1)
}
