//! One thread's share of a stage: for each ticket that it draws, it visits blocks, tracks and tiles in order.

use std::ops::Range;
use std::time::Duration;

use wavefold_ir::schedule::{Member, Stage};

use crate::Result;
use crate::code;
use crate::cut::Cut;
use crate::order::{Freedom, Loops};
use crate::pool::Helper;
use crate::share::Multiplier;
use crate::storage::Storage;
use crate::team::{Team, Ticket};
use crate::tile::{Context, Tile};
use crate::total::Adder;

pub(crate) struct Worker {
    parts: Vec<Part>,
    /// A stage of totals has this instead of parts.
    adder: Option<Adder>,
    /// As in [`Loops`].
    chunks: Option<usize>,
}

/// Its share of one member.
struct Part {
    member: Member,
    tile: Tile,
    lengths: Vec<usize>,
    tracks: Vec<usize>,
    outer: Vec<usize>,
    rows: usize,
    points: usize,
}

/// A ticket, with what it takes to run it.
struct Job<'a> {
    ticket: Ticket<'a>,
    multiplier: Multiplier<'a>,
    context: &'a Context<'a>,
}

impl Worker {
    pub fn new(stage: &Freedom, cut: Cut, storage: &Storage) -> Result<Self> {
        let chunks = stage.members[0].chunks;
        if stage.sums() {
            return Ok(Self {
                parts: Vec::new(),
                adder: Some(Adder::new(stage, cut.workers, storage)?),
                chunks,
            });
        }
        let part = |loops: &Loops| {
            let rows = loops.rows.div_ceil(cut.slices);
            let points = rows.div_ceil(rows.div_ceil(cut.points).max(1)).max(1);
            let lengths: Vec<_> = loops.nest.axes.iter().map(|axis| axis.extent.get(storage.sizes)).collect();
            let tile = Tile {
                code: code::compile(loops, storage, points, if cut.looks_ahead { cut.steps } else { 1 })?,
                point: vec![0; lengths.len() + 1],
                along: loops.along,
                sweep: loops.member.sweep,
                count: 0,
                products: Duration::ZERO,
            };
            let (member, tracks, outer) = (loops.member.clone(), loops.tracks.clone(), loops.outer.clone());
            Ok(Part { member, tile, lengths, tracks, outer, rows: loops.rows, points })
        };
        Ok(Self { parts: stage.members.iter().map(part).collect::<Result<_>>()?, adder: None, chunks })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.parts
            .iter()
            .map(|part| part.tile.code.scratch.bytes())
            .chain(self.adder.iter().map(Adder::scratch_bytes))
            .sum()
    }

    /// The time spent in products since this was last asked.
    pub fn take_products(&mut self) -> Duration {
        let times = self.parts.iter_mut().map(|part| &mut part.tile.products);
        times.chain(self.adder.iter_mut().map(|adder| &mut adder.products)).map(std::mem::take).sum()
    }

    pub fn run(&mut self, team: &Team, assistants: &mut [Helper], context: &Context) -> Result<()> {
        if let Some(adder) = &mut self.adder {
            return team.work(1, |ticket| {
                ticket.tracks(adder.pieces()).for_each(|piece| adder.run(piece, context));
                Ok(())
            });
        }
        if let Some(axis) = self.chunks {
            self.parts.iter_mut().for_each(|part| part.tile.point[axis] = context.chunk);
        }
        let depth = usize::from(self.chunks.is_some());
        let hyperplanes = self.parts.iter().map(Part::hyperplanes).max().unwrap_or(0);
        team.work(hyperplanes, |ticket| {
            let multiplier =
                Multiplier { vectors: &context.vectors, assistants, handover_work: context.handover_work };
            self.visit(&team.stage, depth, 0, &mut Job { ticket, multiplier, context }).map(drop)
        })
    }

    /// Runs a stage that lies within `depth` loops and starts with part `first`. Returns the part after its last.
    fn visit(&mut self, stage: &Stage, depth: usize, first: usize, job: &mut Job) -> Result<usize> {
        let end = first + members_in(stage);
        match stage {
            Stage::Loop { extent, body } => {
                for index in 0..extent.get(job.context.sizes) as i64 {
                    for part in &mut self.parts[first..end] {
                        part.tile.point[part.member.bound[depth]] = index;
                    }
                    body.iter().try_fold(first, |first, stage| self.visit(stage, depth + 1, first, job))?;
                }
            }
            Stage::Wavefront(_) => self.sweep(first..end, job)?,
        }
        Ok(end)
    }

    fn sweep(&mut self, parts: Range<usize>, job: &mut Job) -> Result<()> {
        let (parts, steps) = (&mut self.parts[parts], job.ticket.cut().steps);
        for block in job.ticket.blocks(parts.iter().map(Part::hyperplanes).max().unwrap_or(0)) {
            for part in &mut *parts {
                for track in job.ticket.tracks(part.combinations(&part.tracks)) {
                    if !part.run(track, block * steps..(block + 1) * steps, job)? {
                        return Ok(());
                    }
                    job.ticket.pass_track();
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

impl Part {
    fn hyperplanes(&self) -> usize {
        let reach =
            self.member.normal.iter().zip(&self.lengths).map(|(slope, &length)| slope * (length as i64 - 1));
        (reach.sum::<i64>() + self.member.offset + 1).max(0) as usize
    }

    fn combinations(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.lengths[axis]).product()
    }

    /// Runs one track's points on these hyperplanes. False if the stage has failed instead.
    fn run(&mut self, track: usize, hyperplanes: Range<usize>, job: &mut Job) -> Result<bool> {
        set(&mut self.tile.point, self.tracks.iter().copied(), &self.lengths, track);
        let skew: i64 =
            self.tracks.iter().map(|&axis| self.member.normal[axis] * self.tile.point[axis]).sum();
        let step = |hyperplane: usize| hyperplane as i64 - self.member.offset - skew;
        let length = self.member.sweep.map_or(1, |axis| self.lengths[axis] as i64);
        let steps = step(hyperplanes.start).max(0)..step(hyperplanes.end).min(length);
        if !job.ticket.wait_for_inputs() {
            return Ok(false);
        }
        let (rows, _mode) = (job.ticket.rows(self.rows), self.tile.code.underflow.set());
        for outer in 0..if steps.is_empty() { 0 } else { self.combinations(&self.outer) } {
            set(&mut self.tile.point, self.outer.iter().copied(), &self.lengths, outer);
            for first in rows.clone().step_by(self.points) {
                if let Some(axis) = self.tile.along {
                    self.tile.point[axis] = first as i64;
                }
                self.tile.count = self.points.min(rows.end - first);
                self.tile.look_ahead(steps.clone(), &mut job.multiplier, job.context)?;
                if !job.ticket.wait_for_carry() {
                    return Ok(false);
                }
                self.tile.take(steps.clone(), &mut job.multiplier, job.context)?;
            }
        }
        // Even an idle track waits, so that one block's progress vouches for all earlier blocks.
        Ok(job.ticket.wait_for_carry())
    }
}

/// Moves `point` to the `index`th combination of some axes.
pub(crate) fn set(point: &mut [i64], axes: impl Iterator<Item = usize>, lengths: &[usize], mut index: usize) {
    for axis in axes {
        point[axis] = (index % lengths[axis]) as i64;
        index /= lengths[axis];
    }
}
