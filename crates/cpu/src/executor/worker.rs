//! One thread's part of a stage: for each work item that it takes, it visits blocks, tracks and tiles in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use wavefold_ir::schedule::Stage;

use super::context::Context;
use super::cursor::unravel;
use super::reduction::Reducer;
use super::split_n::MatMulThreads;
use super::tile::Tile;
use super::work_queue::{WorkItem, WorkQueue};
use crate::Result;
use crate::compiler::{CompiledMember, CompiledStage, Guard, StageCode};
use crate::kernels::Vectors;
use crate::threads::HelperThread;

pub(crate) struct Worker {
    /// One for each member.
    tiles: Vec<Tile>,
    /// A stage of reductions has this instead of tiles.
    reducer: Option<Reducer>,
    chunk_axis: Option<usize>,
    guard: Option<Arc<Guard>>,
}

/// A work item, with what it takes to run it.
struct Job<'a> {
    item: WorkItem<'a>,
    matmul_threads: MatMulThreads<'a>,
    context: &'a Context<'a>,
}

impl Worker {
    pub fn new(stage: &CompiledStage, vectors: Vectors) -> Result<Self> {
        let (tiles, reducer) = match &stage.code {
            StageCode::Cells(members) => (members.iter().map(Tile::new).collect::<Result<_>>()?, None),
            StageCode::Reductions(members) => (Vec::new(), Some(Reducer::new(members, vectors)?)),
        };
        Ok(Self { tiles, reducer, chunk_axis: stage.chunk_axis, guard: stage.guard.clone() })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.tiles
            .iter()
            .map(|tile| tile.scratch.bytes())
            .chain(self.reducer.iter().map(Reducer::scratch_bytes))
            .sum()
    }

    /// The time spent in matmuls since this was last asked.
    pub fn take_matmul_time(&mut self) -> Duration {
        let times = self.tiles.iter_mut().map(|tile| &mut tile.matmul_time);
        times.chain(self.reducer.iter_mut().map(|reducer| &mut reducer.matmul_time)).map(std::mem::take).sum()
    }

    pub fn run(
        &mut self,
        queue: &WorkQueue,
        split_threads: &mut [HelperThread],
        context: &Context,
    ) -> Result<()> {
        if let Some(Guard { switch, when }) = self.guard.as_deref() {
            // SAFETY: `follow` has checked the number, which was written before this stage.
            let number = unsafe { *switch.follow(&[], 1, 1, context.memory).data };
            if (number != 0.0) != *when {
                return Ok(());
            }
        }
        if let Some(reducer) = &mut self.reducer {
            return queue.work(1, |item| {
                item.tracks(reducer.pieces()).for_each(|piece| reducer.run(piece, context));
                Ok(())
            });
        }
        self.tiles.iter_mut().for_each(Tile::reset);
        if let Some(axis) = self.chunk_axis {
            self.tiles.iter_mut().for_each(|tile| tile.point[axis] = context.chunk);
        }
        let depth = usize::from(self.chunk_axis.is_some());
        queue.work(hyperplanes(&self.tiles), |item| {
            let matmul_threads = MatMulThreads {
                vectors: &context.vectors,
                split_threads,
                handover_work: context.handover_work,
            };
            self.visit(&queue.stage, depth, 0, &mut Job { item, matmul_threads, context }).map(drop)
        })
    }

    /// Runs a stage that lies within `depth` loops and starts with member `first`. Returns the member after its last.
    fn visit(&mut self, stage: &Stage, depth: usize, first: usize, job: &mut Job) -> Result<usize> {
        let end = first + members_in(stage);
        match stage {
            Stage::Loop { extent, body } => {
                for index in 0..extent.get(job.context.sizes) as i64 {
                    for tile in &mut self.tiles[first..end] {
                        tile.point[tile.compiled.member.bound[depth]] = index;
                    }
                    body.iter().try_fold(first, |first, stage| self.visit(stage, depth + 1, first, job))?;
                }
            }
            Stage::Wavefront(_) => self.sweep(first..end, job)?,
        }
        Ok(end)
    }

    fn sweep(&mut self, members: Range<usize>, job: &mut Job) -> Result<()> {
        let (tiles, steps) = (&mut self.tiles[members], job.item.partition().steps);
        for block in job.item.blocks(hyperplanes(tiles)) {
            for tile in &mut *tiles {
                for track in job.item.tracks(tile.compiled.combinations(&tile.compiled.tracks)) {
                    if !run_track(tile, track, block * steps..(block + 1) * steps, job)? {
                        return Ok(());
                    }
                    job.item.pass_track();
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

fn hyperplanes(tiles: &[Tile]) -> usize {
    tiles.iter().map(|tile| tile.compiled.hyperplanes()).max().unwrap_or(0)
}

/// Runs one track's points on these hyperplanes. False if the stage has failed instead.
fn run_track(tile: &mut Tile, track: usize, hyperplanes: Range<usize>, job: &mut Job) -> Result<bool> {
    let CompiledMember { ref member, ref lengths, ref tracks, along, rows, tile_rows, .. } = *tile.compiled;
    unravel(&mut tile.point, tracks.iter().copied(), lengths, track);
    let skew: i64 = tracks.iter().map(|&axis| member.normal[axis] * tile.point[axis]).sum();
    let step = |hyperplane: usize| hyperplane as i64 - member.offset - skew;
    let length = member.sweep.map_or(1, |axis| lengths[axis] as i64);
    let steps = step(hyperplanes.start).max(0)..step(hyperplanes.end).min(length);
    if !job.item.wait_for_inputs() {
        return Ok(false);
    }
    let (rows, _mode) = (job.item.rows(rows), tile.compiled.code.underflow.set());
    for outer in 0..if steps.is_empty() { 0 } else { tile.compiled.combinations(&tile.compiled.outer) } {
        unravel(&mut tile.point, tile.compiled.outer.iter().copied(), &tile.compiled.lengths, outer);
        for first in rows.clone().step_by(tile_rows) {
            if let Some(axis) = along {
                tile.point[axis] = first as i64;
            }
            tile.extent.lengths[0] = tile_rows.min(rows.end - first);
            tile.look_ahead(steps.clone(), &mut job.matmul_threads, job.context)?;
            if !job.item.wait_for_carry() {
                return Ok(false);
            }
            tile.take(steps.clone(), &mut job.matmul_threads, job.context)?;
        }
    }
    // Even an idle track waits, so that one block's progress vouches for all earlier blocks.
    Ok(job.item.wait_for_carry())
}
