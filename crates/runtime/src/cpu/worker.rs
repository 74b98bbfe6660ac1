//! One thread's share of a stage: it visits blocks of hyperplanes, tracks and tiles in order.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use wavefold_ir::schedule::{Member, Stage};

use super::code;
use super::denormals::Flush;
use super::order::Loops;
use super::route::Storage;
use super::tile::{Context, Tile};
use crate::Result;

/// A thread that waits spins this often, about as long as a block takes, before it lets others have its core.
const SPINS: usize = 1 << 13;

/// How a stage is cut up.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// Threads that each take some of the rows.
    pub slices: usize,
    /// Threads that take the blocks in turn, each following the one before it from track to track.
    pub turns: usize,
    /// The hyperplanes in a block.
    pub steps: usize,
    /// The most rows in a tile.
    pub points: usize,
}

/// How many tracks of all blocks, counted from the first, lie before a thread's current one.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Progress(pub AtomicUsize);

/// The threads of one stage.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    pub progress: &'a [Progress],
    /// Set when a thread fails, so that none waits for it.
    pub has_failed: &'a AtomicBool,
}

pub(super) struct Worker {
    /// Its place in the list of stages.
    pub stage: usize,
    cut: Cut,
    turn: usize,
    parts: Vec<Part>,
}

/// Its share of one member.
struct Part {
    member: Member,
    tile: Tile,
    lengths: Vec<usize>,
    tracks: Vec<usize>,
    outer: Vec<usize>,
    rows: Range<usize>,
    points: usize,
}

impl Worker {
    /// The `index`th of the stage's threads.
    pub fn new(stage: usize, members: &[Loops], cut: Cut, index: usize, storage: &Storage) -> Result<Self> {
        let (slice, turn) = (index / cut.turns, index % cut.turns);
        let part = |loops: &Loops| {
            let rows = loops.rows * slice / cut.slices..loops.rows * (slice + 1) / cut.slices;
            let points = rows.len().div_ceil(rows.len().div_ceil(cut.points).max(1)).max(1);
            let lengths: Vec<_> = loops.nest.axes.iter().map(|axis| axis.extent.get(storage.sizes)).collect();
            let tile = Tile {
                code: code::compile(loops, storage, points, cut.steps)?,
                point: vec![0; lengths.len() + 1],
                along: loops.along,
                sweep: loops.member.sweep,
                count: 0,
                products: Duration::ZERO,
            };
            let (member, tracks, outer) = (loops.member.clone(), loops.tracks.clone(), loops.outer.clone());
            Ok(Part { member, tile, lengths, tracks, outer, rows, points })
        };
        Ok(Self { stage, cut, turn, parts: members.iter().map(part).collect::<Result<_>>()? })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.tile.code.scratch.bytes()).sum()
    }

    /// The time spent in products since this was last asked.
    pub fn take_products(&mut self) -> Duration {
        self.parts.iter_mut().map(|part| std::mem::take(&mut part.tile.products)).sum()
    }

    pub fn run(&mut self, stage: &Stage, team: Team, context: &Context) -> Result<()> {
        /// Tells the others of an error or a panic.
        struct Alarm<'a>(&'a AtomicBool);
        impl Drop for Alarm<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let (_flush, alarm) = (Flush::begin(), Alarm(team.has_failed));
        self.visit(stage, 0, 0, team, context)?;
        std::mem::forget(alarm);
        Ok(())
    }

    /// Runs a stage that lies within `depth` loops and starts with part `first`. Returns the part after its last.
    fn visit(
        &mut self,
        stage: &Stage,
        depth: usize,
        first: usize,
        team: Team,
        context: &Context,
    ) -> Result<usize> {
        let mut end = first;
        match stage {
            Stage::Loop { extent, body } => {
                end += members_in(stage);
                for index in 0..extent.get(context.sizes) as i64 {
                    for part in &mut self.parts[first..end] {
                        part.tile.point[part.member.bound[depth]] = index;
                    }
                    body.iter()
                        .try_fold(first, |first, stage| self.visit(stage, depth + 1, first, team, context))?;
                }
            }
            Stage::Wavefront(wavefront) => {
                end += wavefront.members.len();
                self.sweep(first..end, team, context)?;
            }
        }
        Ok(end)
    }

    fn sweep(&mut self, parts: Range<usize>, team: Team, context: &Context) -> Result<()> {
        let (parts, Cut { turns, steps, .. }) = (&mut self.parts[parts], self.cut);
        let hyperplanes = parts.iter().map(Part::hyperplanes).max().unwrap_or(0);
        let tracks: usize = parts.iter().map(|part| part.combinations(&part.tracks)).sum();
        let leader = (self.turn + turns - 1) % turns;
        for block in (self.turn..hyperplanes.div_ceil(steps)).step_by(turns) {
            let mut position = block * tracks;
            for part in &mut *parts {
                for track in 0..part.combinations(&part.tracks) {
                    // The block before must have passed the earlier tracks, and for a carry this one as well.
                    let wait = |this_one: bool| {
                        turns == 1
                            || block == 0
                            || team.wait(leader, position - tracks + usize::from(this_one))
                    };
                    if !part.run(track, block * steps..(block + 1) * steps, wait, context)? {
                        return Ok(());
                    }
                    position += 1;
                    if turns > 1 {
                        team.progress[self.turn].0.store(position, Ordering::Release);
                    }
                }
            }
        }
        Ok(())
    }
}

fn members_in(stage: &Stage) -> usize {
    match stage {
        Stage::Wavefront(wavefront) => wavefront.members.len(),
        Stage::Loop { body, .. } => body.iter().map(members_in).sum(),
    }
}

impl Team<'_> {
    /// False if the call has failed instead.
    fn wait(self, thread: usize, position: usize) -> bool {
        let mut tries = 0_usize;
        while self.progress[thread].0.load(Ordering::Acquire) < position {
            if self.has_failed.load(Ordering::Relaxed) {
                return false;
            }
            tries += 1;
            if tries < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
        true
    }
}

impl Part {
    fn hyperplanes(&self) -> usize {
        let reach =
            self.member.normal.iter().zip(&self.lengths).map(|(slope, &length)| slope * (length as i64 - 1));
        (reach.sum::<i64>() + self.member.offset + 1).max(0) as usize
    }

    fn combinations(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.lengths[axis]).product()
    }

    /// Runs one track's points on these hyperplanes. False if `wait` is.
    fn run(
        &mut self,
        track: usize,
        hyperplanes: Range<usize>,
        wait: impl Fn(bool) -> bool,
        context: &Context,
    ) -> Result<bool> {
        set(&mut self.tile.point, &self.tracks, &self.lengths, track);
        let skew: i64 =
            self.tracks.iter().map(|&axis| self.member.normal[axis] * self.tile.point[axis]).sum();
        let step = |hyperplane: usize| hyperplane as i64 - self.member.offset - skew;
        let length = self.member.sweep.map_or(1, |axis| self.lengths[axis] as i64);
        let steps = step(hyperplanes.start).max(0)..step(hyperplanes.end).min(length);
        if !wait(false) {
            return Ok(false);
        }
        for outer in 0..if steps.is_empty() { 0 } else { self.combinations(&self.outer) } {
            set(&mut self.tile.point, &self.outer, &self.lengths, outer);
            for first in self.rows.clone().step_by(self.points) {
                if let Some(axis) = self.tile.along {
                    self.tile.point[axis] = first as i64;
                }
                self.tile.count = self.points.min(self.rows.end - first);
                self.tile.look_ahead(steps.clone(), context)?;
                if !wait(true) {
                    return Ok(false);
                }
                self.tile.take(steps.clone(), context)?;
            }
        }
        // Even an idle track waits, so that one thread's progress vouches for all earlier blocks.
        Ok(wait(true))
    }
}

/// Moves `point` to the `index`th combination of some axes.
fn set(point: &mut [i64], axes: &[usize], lengths: &[usize], mut index: usize) {
    for &axis in axes {
        point[axis] = (index % lengths[axis]) as i64;
        index /= lengths[axis];
    }
}
