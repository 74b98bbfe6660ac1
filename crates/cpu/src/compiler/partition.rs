//! Chooses how each stage is cut into tiles and blocks, and how threads divide it.

use super::cell::{Phase, phases};
use super::dependences::Dependences;
use crate::kernels::LEAST_ROWS;

/// Wide cells take fewer points at once, so that no value in scratch has more numbers than this.
const MOST_ELEMENTS: usize = 1 << 20;
/// With this many shards each, workers finish together without dividing any.
const SHARDS_PER_WORKER: usize = 16;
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
    /// The rows of a tile that repay fetching its matrices.
    pub tile_rows: usize,
    /// The numbers that its largest value should have, for all its rows. So a narrow cell takes more rows than that.
    pub tile_elements: usize,
    /// A tile with fewer rows waits for its matrices. It computes ahead what it can, and threads slice the rows so
    /// thinly only as a last resort.
    pub thin_rows: usize,
    /// The rows times steps of a block that computes ahead.
    pub block_points: usize,
}

/// How a stage is divided.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partition {
    /// The threads that run tiles.
    pub workers: usize,
    /// The further threads that split each worker's matmuls.
    pub split_threads: usize,
    /// The parts of the rows, and of the tracks, that need nothing of each other. A *shard* is one of each.
    pub slices: usize,
    pub track_groups: usize,
    /// Whether workers take one block of a shard at a time, rather than all of it.
    pub queues_blocks: bool,
    /// The blocks of a shard that may run at once, each following the one before it from track to track.
    pub blocks_in_flight: usize,
    /// The hyperplanes in a block.
    pub steps: usize,
    /// Whether what needs no carry is computed for a whole block at once.
    pub looks_ahead: bool,
    /// The most rows in a tile.
    pub tile_rows: usize,
}

impl Partition {
    /// For a stage of reductions, whose pieces are queued like tracks.
    fn of_reductions(workers: usize) -> Self {
        Self {
            workers,
            split_threads: 0,
            slices: 1,
            track_groups: SHARDS_PER_WORKER * workers,
            queues_blocks: false,
            blocks_in_flight: 1,
            steps: 1,
            looks_ahead: false,
            tile_rows: 1,
        }
    }

    pub fn shards(self) -> usize {
        self.slices * self.track_groups
    }

    pub fn threads(self) -> usize {
        self.workers * (1 + self.split_threads)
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
            tile_elements: 8 << 10,
            thin_rows: 12,
            block_points: 48,
        }
    }

    /// Partitions a stage for at most this many threads. They take, by preference, thick slices and independent tracks,
    /// then several blocks in flight, then parts of each matmul, and then thin slices.
    fn partition(&self, stage: &Dependences, threads: usize) -> Partition {
        let threads = threads.min(stage.work / self.thread_work).max(1);
        if stage.is_reduction() {
            return Partition::of_reductions(threads);
        }
        let (rows, largest, matrix) = (stage.rows(), largest_value(stage), largest_matrix(stage));
        let (room, inner) = ((MOST_ELEMENTS / largest).max(1), stage.members[0].inner_length);
        // Where the values outweigh the matrices, it is they that must stay in the cache from step to step.
        let fewest = if shared_matrices(stage) >= largest { self.tile_rows } else { 1 };
        let tallest = ((self.tile_elements / largest).max(fewest).min(room) / inner).max(1);
        let farness = if matrix > 2 * CACHED_MATRIX { FAR_ROWS } else { 1 };
        let thin = (self.thin_rows * farness).div_ceil(inner);
        let block_points = (self.block_points * farness).min(room);

        let matmul_work = matrix.saturating_mul((rows.min(tallest) * inner).max(LEAST_ROWS));
        let splits = (matmul_work / (2 * self.handover_work)).clamp(1, threads);
        // Only when it is split does such a matrix stay in the caches.
        let must_split = matrix >= CACHED_MATRIX && rows * inner < LEAST_ROWS && splits == threads;
        let tracks = if must_split { 1 } else { stage.tracks.max(1) };
        let independent = if stage.has_independent_tracks() { tracks } else { 1 };
        let is_long = stage.has_blocks && stage.longest_track().saturating_mul(rows) >= 2 * block_points;
        let following = if is_long { tracks / independent } else { 1 };

        // A spare shard lets a faster core take more of the work. Blocks in flight do that too, with fewer
        // passes over the matrices.
        let has_spare = threads > 1 && (following == 1 || matrix < CACHED_MATRIX);
        let thick = (threads + usize::from(has_spare)).div_ceil(independent).min(stage.slices / thin);
        let needed = threads.div_ceil((independent * following).saturating_mul(splits));
        let most_shards = SHARDS_PER_WORKER * threads;
        let slices = rows.div_ceil(tallest).min(most_shards).max(thick).max(needed).min(stage.slices).max(1);
        let track_groups = independent.min(most_shards.div_ceil(slices));

        let shards = slices * track_groups;
        let workers = threads.min(shards.saturating_mul(following));
        let queues_blocks = stage.has_blocks && workers > 1 && shards < most_shards;
        let blocks_in_flight = if queues_blocks && shards <= workers { following.min(workers) } else { 1 };
        let points = rows.div_ceil(slices).min(tallest);
        let looks_ahead = points < thin;
        let steps = match (stage.has_blocks, looks_ahead) {
            (false, _) => 1,
            // Shorter blocks let the second block in flight start sooner, unless steps take next to no time.
            (true, true) if blocks_in_flight > 1 && splits > 1 => block_points / points / 2,
            (true, true) => block_points / points,
            // Each track brings its own matrices into the cache, which longer blocks repay.
            (true, false) => PLAIN_STEPS * stage.tracks.min(2),
        };
        let (steps, split_threads) =
            (steps.min(stage.longest_track()).max(1), (threads / workers).min(splits) - 1);
        Partition {
            workers,
            split_threads,
            slices,
            track_groups,
            queues_blocks,
            blocks_in_flight,
            steps,
            looks_ahead,
            tile_rows: points,
        }
    }

    /// Divides the stages into groups, in each of which all run at once, and partitions each stage.
    pub(crate) fn concurrent_groups(&self, stages: &[Dependences]) -> Vec<Vec<Partition>> {
        let can_overlap = |stage: &Dependences| {
            stage.work >= self.thread_work && self.partition(stage, self.threads).shards() == 1
        };
        let (mut groups, mut rest) = (Vec::new(), stages);
        while let [first, ..] = rest {
            let joins = |&next: &usize| {
                can_overlap(first)
                    && can_overlap(&rest[next])
                    && !rest[..next].iter().any(|other| rest[next].needs(other))
            };
            let (group, later) =
                rest.split_at(1 + (1..rest.len().min(self.threads)).take_while(joins).count());
            groups
                .push(group.iter().map(|stage| self.partition(stage, self.threads / group.len())).collect());
            rest = later;
        }
        groups
    }
}

/// The numbers in the largest value that differs between the points of a tile or a block.
fn largest_value(stage: &Dependences) -> usize {
    let sizes = stage.members.iter().map(|loops| {
        loops.largest_value(&Vec::from_iter(
            [loops.along, loops.inner, loops.member.sweep].into_iter().flatten(),
        ))
    });
    sizes.fold(1, usize::max)
}

/// The numbers in the matrices that the points of a tile share, for the member that has most.
fn shared_matrices(stage: &Dependences) -> usize {
    let sizes = stage.members.iter().map(|loops| {
        let shared = loops.nest.matmuls().filter(|&(.., matrix)| !loops.varies_in_tile(matrix));
        shared.map(|(.., matrix)| loops.nest.cell[matrix].shape.elements()).fold(0, usize::saturating_add)
    });
    sizes.fold(0, usize::max)
}

/// The multiplications for one point in the largest matmul that must wait for its step, or else in the largest.
fn largest_matrix(stage: &Dependences) -> usize {
    let matmuls = stage.members.iter().flat_map(|loops| {
        let (cell, phases) = (&loops.nest.cell, phases(loops));
        loops.nest.matmuls().map(move |(matmul, left, matrix)| {
            (
                phases[matmul] == Phase::Step,
                cell[matrix].shape.elements().saturating_mul(cell[left].shape.rows()),
            )
        })
    });
    matmuls.max().map_or(0, |(_, work)| work)
}
