//! Chooses how each stage is cut into tiles and blocks, and how threads share it.

use crate::code::{Phase, phases};
use crate::order::Freedom;
use crate::share::LEAST_ROWS;

/// Wide cells take fewer points at once, so that no value in scratch has more numbers than this.
const MOST_ELEMENTS: usize = 1 << 20;
/// With this many lanes each, workers finish together without dividing any.
const LANES_PER_WORKER: usize = 16;
/// A matrix of this many numbers fills a core's own caches.
const CACHED_MATRIX: usize = 1 << 18;
/// One that overflows them twice takes this many times the rows to hide its fetching.
const FAR_ROWS: usize = 3;
/// The steps in a block that computes nothing ahead. More only leave a longer wait for the last block.
const PLAIN_STEPS: usize = 4;

/// How finely work is cut. The results have the same bits whatever these are.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most threads at once, the caller's included.
    pub threads: usize,
    /// The multiplications that repay waking a thread.
    pub thread_work: usize,
    /// The multiplications that take as long as giving work to a thread that is awake, and getting its results.
    pub handover_work: usize,
    /// The most rows in a tile.
    pub tile_rows: usize,
    /// A tile with fewer rows waits for its matrices. It computes ahead what it can, and threads slice the rows so
    /// thinly only as a last resort.
    pub thin_rows: usize,
    /// The rows times steps of a block that computes ahead.
    pub block_points: usize,
}

/// How a stage is cut up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    /// The threads that run tiles.
    pub workers: usize,
    /// The further threads that share each worker's products.
    pub assistants: usize,
    /// The parts of the rows, and of the tracks, that need nothing of each other. A *lane* is one of each.
    pub slices: usize,
    pub bundles: usize,
    /// Whether workers take one block of a lane at a time, rather than all of it.
    pub deals_blocks: bool,
    /// The blocks of a lane that may run at once, each following the one before it from track to track.
    pub turns: usize,
    /// The hyperplanes in a block.
    pub steps: usize,
    /// Whether what needs no carry is computed for a whole block at once.
    pub looks_ahead: bool,
    /// The most rows in a tile.
    pub points: usize,
}

impl Cut {
    /// For a stage of totals, whose pieces are dealt out like tracks.
    fn of_totals(workers: usize) -> Self {
        Self {
            workers,
            assistants: 0,
            slices: 1,
            bundles: LANES_PER_WORKER * workers,
            deals_blocks: false,
            turns: 1,
            steps: 1,
            looks_ahead: false,
            points: 1,
        }
    }

    pub fn lanes(self) -> usize {
        self.slices * self.bundles
    }

    pub fn threads(self) -> usize {
        self.workers * (1 + self.assistants)
    }
}

impl Tuning {
    /// The best settings for this many threads.
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            thread_work: 1 << 20,
            handover_work: 48 << 10,
            tile_rows: 48,
            thin_rows: 12,
            block_points: 48,
        }
    }

    /// Cuts a stage for at most this many threads. They take, by preference, thick slices and independent tracks,
    /// then turns, then shares of each product, and then thin slices.
    fn cut(&self, stage: &Freedom, threads: usize) -> Cut {
        let threads = threads.min(stage.work / self.thread_work).max(1);
        if stage.sums() {
            return Cut::of_totals(threads);
        }
        let (rows, room) = (stage.rows(), (MOST_ELEMENTS / largest_value(stage)).max(1));
        let (tallest, matrix) = (self.tile_rows.min(room), largest_matrix(stage));
        let farness = if matrix > 2 * CACHED_MATRIX { FAR_ROWS } else { 1 };
        let (thin, block_points) = (self.thin_rows * farness, (self.block_points * farness).min(room));

        let product_work = matrix.saturating_mul(rows.min(tallest).max(LEAST_ROWS));
        let sharers = (product_work / (2 * self.handover_work)).clamp(1, threads);
        // Only in shares does such a matrix stay in the caches.
        let must_share = matrix >= CACHED_MATRIX && rows < LEAST_ROWS && sharers == threads;
        let tracks = if must_share { 1 } else { stage.tracks.max(1) };
        let independent = if stage.has_independent_tracks() { tracks } else { 1 };
        let is_long = stage.has_blocks && stage.longest_track().saturating_mul(rows) >= 2 * block_points;
        let following = if is_long { tracks / independent } else { 1 };

        // A spare lane lets a faster core take more of the work. Turns do that too, with fewer passes over the matrices.
        let has_spare = threads > 1 && (following == 1 || matrix < CACHED_MATRIX);
        let thick = (threads + usize::from(has_spare)).div_ceil(independent).min(stage.slices / thin);
        let needed = threads.div_ceil((independent * following).saturating_mul(sharers));
        let most_lanes = LANES_PER_WORKER * threads;
        let slices = rows.div_ceil(tallest).min(most_lanes).max(thick).max(needed).min(stage.slices).max(1);
        let bundles = independent.min(most_lanes.div_ceil(slices));

        let lanes = slices * bundles;
        let workers = threads.min(lanes.saturating_mul(following));
        let deals_blocks = stage.has_blocks && workers > 1 && lanes < most_lanes;
        let turns = if deals_blocks && lanes <= workers { following.min(workers) } else { 1 };
        let points = rows.div_ceil(slices).min(tallest);
        let looks_ahead = points < thin;
        let steps = match (stage.has_blocks, looks_ahead) {
            (false, _) => 1,
            // Shorter blocks let the second turn start sooner, unless steps take next to no time.
            (true, true) if turns > 1 && sharers > 1 => block_points / points / 2,
            (true, true) => block_points / points,
            // Each track brings its own matrices into the cache, which longer blocks repay.
            (true, false) => PLAIN_STEPS * stage.tracks.min(2),
        };
        let (steps, assistants) =
            (steps.min(stage.longest_track()).max(1), (threads / workers).min(sharers) - 1);
        Cut { workers, assistants, slices, bundles, deals_blocks, turns, steps, looks_ahead, points }
    }

    /// Groups the stages into shifts, in each of which all run at once, and cuts each stage.
    pub(crate) fn shifts(&self, stages: &[Freedom]) -> Vec<Vec<Cut>> {
        let can_share =
            |stage: &Freedom| stage.work >= self.thread_work && self.cut(stage, self.threads).lanes() == 1;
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

/// The numbers in the largest value that differs between the points of a tile or a block.
fn largest_value(stage: &Freedom) -> usize {
    let sizes = stage.members.iter().flat_map(|loops| {
        let axes = [loops.along, loops.member.sweep];
        let is_own = move |id| axes.iter().flatten().any(|axis| loops.varying[id].contains(axis));
        loops.nest.cell.iter().filter(move |(id, _)| is_own(*id)).map(|(_, node)| node.shape.elements())
    });
    sizes.fold(1, usize::max)
}

/// The multiplications for one point in the largest product that must wait for its step, or else in the largest.
fn largest_matrix(stage: &Freedom) -> usize {
    let products = stage.members.iter().flat_map(|loops| {
        let (cell, phases) = (&loops.nest.cell, phases(loops));
        loops.nest.products().map(move |(product, left, matrix)| {
            (
                phases[product] == Phase::Step,
                cell[matrix].shape.elements().saturating_mul(cell[left].shape.rows()),
            )
        })
    });
    products.max().map_or(0, |(_, work)| work)
}
