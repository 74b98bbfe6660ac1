//! Roughly how long a tile takes in one layout, and the choices that follow from the same counts.
//!
//! A step takes as long as its chain of dependent instructions, or as the busiest unit of a multiprocessor needs for all
//! its warps, or as memory needs.

use std::collections::HashSet;

use wavefold_ir::nests::{BufferKind, Source};

use super::layout::{Layout, WARP};
use super::placement::Placement;
use super::work::{Counter, Facts, Work};
use crate::cell::scalars::instructions;
use crate::context::{Context, points};
use crate::hardware::costs::{CLOCKS_PER_US, LAUNCH_US, MEMORY_BYTES_PER_US_AND_SM, tile as costs};
use crate::tile::{Operation, Origin, Target, Tile, ValueId, elements};

const REGISTERS_PER_SM: usize = 65536;
const MOST_REGISTERS: usize = 255;
/// Of every GPU that is supported.
const THREADS_PER_SM: usize = 1536;
const BLOCKS_PER_SM: usize = 16;
/// Beyond these, compiling takes too long.
const MOST_SPILLS: usize = 512;
const MOST_INSTRUCTIONS: f64 = 12e3;
const LONGEST_CHUNK: usize = 64;
/// What a multiprocessor has in flight need not be more, and the first chunk has nothing to hide behind.
const ENOUGH_FETCHED_BYTES: f64 = 40e3;
/// Steps are unrolled up to this size.
const GROUP_INSTRUCTIONS: f64 = 900.0;
/// A step loads the next one's inputs if they take no more.
const MOST_EARLY_REGISTERS: usize = 48;

/// How a layout runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    /// The steps of a chunk, and how many of them are unrolled together.
    pub chunk: usize,
    pub group: usize,
    /// Whether a step ends by loading the next one's inputs into registers.
    pub loads_early: bool,
    /// The blocks on one multiprocessor.
    pub together: usize,
    /// What a block can have without lowering that.
    pub shared_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub pace: Pace,
    pub us: f64,
    /// The same if the inputs and outputs that any kernel must move took no time, as other generators have it.
    pub own_us: f64,
    /// How many times too large it is for the GPU. It fits if this is at most 1.
    pub excess: f64,
}

/// The bytes that one row moves in a step.
#[derive(Default)]
struct Traffic {
    unavoidable: f64,
    /// What a forward pass saves, counted again for its being written.
    saved: f64,
    /// The parts of sums that several blocks hold.
    parts: f64,
}

/// The longest of some times that overlap, and a little of the others.
fn overlapped(times: &[f64]) -> f64 {
    times.iter().map(|time| time.powf(costs::OVERLAP_NORM)).sum::<f64>().powf(1.0 / costs::OVERLAP_NORM)
}

pub(super) fn estimate(
    context: &Context,
    tile: &Tile,
    facts: &Facts,
    layout: &Layout,
    steps: usize,
) -> Estimate {
    let (target, member) = (&context.request.target, &tile.step.member);
    let axes = &context.schedule.nests.nests[member.nest].axes;
    let rows = points(member.free_axes().map(|axis| &axes[axis].extent), &context.sizes);
    let placement = Placement::new(tile, layout);
    let counter = Counter { tile, facts, layout, placement: &placement };
    let [before, replay, step] =
        [&tile.order.before, &placement.replay, &placement.step].map(|it| counter.count(it));
    let (threads, interval) = (layout.threads(), layout.choice.interval);

    let tiled = placement.step.iter().filter(|&&id| placement.is_tiled[id]);
    let inputs: usize = tiled.map(|&id| counter.registers(id)).sum();
    let loads_early = inputs <= MOST_EARLY_REGISTERS;
    let passing = step.registers.max(replay.registers).max(if loads_early { inputs } else { 0 });
    let others = costs::OTHER_REGISTERS + if tile.matmuls.is_empty() { 0 } else { costs::FRAGMENT_REGISTERS };
    let registers = others + (lasting_registers(&counter) + passing).max(before.registers);
    let spills = registers.saturating_sub(MOST_REGISTERS.min(REGISTERS_PER_SM / threads));

    let blocks = rows.div_ceil(layout.choice.rows).saturating_mul(layout.owner_blocks());
    let (per_sm, footprint) = (blocks.div_ceil(target.sm_count), placement.footprint(tile, layout));
    let shortest = if tile.order.replay.is_empty() { 4 } else { interval };
    let limits = [
        THREADS_PER_SM / threads,
        REGISTERS_PER_SM / (threads * (registers + registers / 4).min(MOST_REGISTERS)),
        target.blocks_sharing(footprint.bytes(shortest).min(target.shared_bytes)),
    ];
    let together = limits.into_iter().fold(per_sm.min(BLOCKS_PER_SM), usize::min).max(1);
    let shared_bytes = target.shared_bytes_among(together);
    let fetching = fetching(&counter);
    let suits = |&chunk: &usize| {
        let in_flight = (chunk / 2 * together) as f64 * fetching.bytes;
        footprint.bytes(chunk) <= shared_bytes - shared_bytes / 16 && in_flight < ENOUGH_FETCHED_BYTES
    };
    let mut chunks = (0..=LONGEST_CHUNK.ilog2()).rev().map(|bits| 1 << bits);
    let chunk = if tile.order.replay.is_empty() { chunks.find(suits).unwrap_or(1) } else { interval };
    let group = if tile.order.replay.is_empty() {
        chunk.min(1 << ((GROUP_INSTRUCTIONS / step.instructions.max(1.0)) as usize).clamp(1, 8).ilog2())
    } else {
        1
    };

    let spilling = costs::SPILL_INSTRUCTIONS * spills as f64;
    let mut all = Work {
        instructions: step.instructions + replay.instructions + fetching.instructions + spilling,
        special_functions: step.special_functions + replay.special_functions,
        matrix_instructions: step.matrix_instructions + replay.matrix_instructions,
        path_clocks: step.path_clocks + replay.path_clocks + fetching.path_clocks + spilling,
        ..step
    };
    let chain = step.recurrent_clocks.max(step.longest_clocks / group as f64) + replay.longest_clocks;
    let tiles = placement.fetched.len()
        + placement.prepared.len()
        + placement.step.iter().filter(|&&id| is_store(tile, id) && layout.has_parts(tile, id)).count();
    let chunk_clocks = costs::CHUNK_CLOCKS + costs::TILE_CLOCKS * tiles as f64;
    all.instructions += chunk_clocks / costs::ARITHMETIC_CLOCKS / chunk as f64;
    let warps = (together * threads / WARP) as f64;
    let clocks = |work: &Work, chain: f64| {
        // The warps of a step multiply at the same time, so little else runs meanwhile.
        let multiplying = costs::MATRIX_CLOCKS * work.matrix_instructions;
        overlapped(&[
            chain + costs::LONE_ISSUE_CLOCKS * work.instructions + multiplying,
            (costs::ISSUE_CLOCKS * work.instructions + multiplying) * (warps / 4.0).ceil(),
            costs::SPECIAL_UNIT_CLOCKS * work.special_functions * warps.max(4.0),
            work.path_clocks * warps,
        ])
    };
    let step_clocks =
        clocks(&all, chain + chunk_clocks / chunk as f64).max(costs::LATENCY_CLOCKS / chunk as f64);
    let repeats = if member.sweep.is_some() { steps as f64 } else { 0.0 };
    let start = Work {
        instructions: before.instructions + spilling,
        path_clocks: before.path_clocks + spilling,
        ..before
    };
    let start_clocks = costs::LATENCY_CLOCKS + clocks(&start, start.longest_clocks);
    let busy_us = per_sm.div_ceil(together) as f64 * (start_clocks + repeats * step_clocks) / CLOCKS_PER_US;

    let traffic = traffic(context, tile, layout);
    let moving_us =
        |bytes: f64| bytes * rows as f64 * steps as f64 / MEMORY_BYTES_PER_US_AND_SM / target.sm_count as f64;
    let adding_us = if traffic.parts > 0.0 { LAUNCH_US + moving_us(traffic.parts) } else { 0.0 };
    let memory_us = moving_us(traffic.unavoidable + traffic.saved / 2.0 + traffic.parts);
    let total_us = |memory_us| {
        LAUNCH_US + overlapped(&[busy_us, memory_us]) + moving_us(traffic.saved / 2.0) + adding_us
    };
    let code_size =
        before.instructions + (step.instructions + replay.instructions) * shortest.min(interval) as f64;
    let excesses = [
        spills as f64 / MOST_SPILLS as f64,
        footprint.bytes(chunk) as f64 / shared_bytes as f64,
        code_size / MOST_INSTRUCTIONS,
        blocks as f64 / f64::from(i32::MAX),
    ];
    Estimate {
        pace: Pace { chunk, group, loads_early, together, shared_bytes },
        us: total_us(memory_us),
        own_us: total_us(moving_us(traffic.saved / 2.0 + traffic.parts)),
        excess: excesses.into_iter().fold(0.0, f64::max),
    }
}

fn is_store(tile: &Tile, id: ValueId) -> bool {
    matches!(tile.body.values[id].op, Operation::Store(..))
}

/// Those of the states, of their histories, and of what the steps use of the work before them.
fn lasting_registers(counter: &Counter) -> usize {
    let Counter { tile, layout, placement, .. } = counter;
    let (values, interval) = (&tile.body.values, layout.choice.interval);
    let mut is_used = values.map(|_| false);
    let computed = placement.replay.iter().chain(&placement.step).filter(|&&id| !placement.is_tiled[id]);
    for &id in computed {
        let staged = placement.staged(tile, layout, &[id]);
        values[id].arguments().filter(|arg| !staged.contains(arg)).for_each(|arg| is_used[arg] = true);
    }
    let copies = |id: ValueId| match values[id].op {
        Operation::State(state) if tile.step.states[state].is_replayed() => interval + 1,
        Operation::State(_) => 1,
        _ if tile.order.remembered.contains(&id) => interval,
        _ => usize::from(is_used[id] && !tile.order.varies[id]),
    };
    values
        .ids()
        .map(|id| (id, copies(id)))
        .filter(|it| it.1 > 0)
        .map(|(id, copies)| copies * counter.registers(id))
        .sum()
}

/// A thread's share of filling the tiles for one step, and the bytes of the whole block.
#[derive(Default)]
struct Fetching {
    instructions: f64,
    path_clocks: f64,
    bytes: f64,
}

fn fetching(Counter { tile, layout, placement, .. }: &Counter) -> Fetching {
    let mut total = Fetching::default();
    for &id in placement.fetched.iter().chain(&placement.streamed).chain(&placement.preparing) {
        let value = &tile.body.values[id];
        let spans = value.axes.iter().map(|&axis| layout.of(axis).span().min(axis.length) as f64);
        let (numbers, threads) = (spans.product::<f64>(), layout.owner_threads() as f64);
        match &value.op {
            Operation::Load(origin, _) => {
                let numbers = match origin {
                    Origin::Checkpoint(_) => numbers / layout.choice.interval as f64,
                    _ if tile.step.varies_by_row(origin) => numbers,
                    _ => numbers / layout.choice.rows as f64,
                };
                let copies = numbers / layout.block_run(value, elements(&value.axes)) as f64;
                total.instructions += costs::FETCH_INSTRUCTIONS * copies / threads;
                total.path_clocks += costs::SHARED_WORD_CLOCKS * numbers / threads;
                total.bytes += numbers * (layout.choice.rows * value.dtype.held_as().bytes()) as f64;
            }
            Operation::Map(op) => {
                total.instructions += (4.0 + instructions(op, value.dtype).0) * numbers / threads
            }
            _ => {}
        }
    }
    total
}

fn traffic(context: &Context, tile: &Tile, layout: &Layout) -> Traffic {
    let (buffers, interval) = (&context.schedule.nests.buffers, layout.choice.interval as f64);
    let (member, axes) = (&tile.step.member, &context.schedule.nests.nests[tile.step.member.nest].axes);
    let (mut traffic, mut counted) = (Traffic::default(), HashSet::<&Source>::new());
    let is_repeated = |id: ValueId| tile.order.varies[id] || tile.step.member.sweep.is_none();
    for (id, value) in tile.body.values.iter().filter(|&(id, _)| is_repeated(id)) {
        let bytes = || elements(&value.axes) as f64 * value.dtype.held_as().bytes() as f64;
        match &value.op {
            Operation::Load(Origin::Checkpoint(_), _) => traffic.saved += 2.0 * bytes() / interval,
            Operation::Load(origin @ Origin::Source(source), _)
                if tile.step.varies_by_row(origin) && counted.insert(source) =>
            {
                let others = member.free_axes().filter(|axis| !source.axes().contains(axis));
                let bytes = bytes() / points(others.map(|axis| &axes[axis].extent), &context.sizes) as f64;
                if source.accesses().any(|access| buffers[access.buffer].kind == BufferKind::Export) {
                    traffic.saved += 2.0 * bytes;
                } else {
                    traffic.unavoidable += bytes;
                }
            }
            Operation::Store(store, _) if !tile.step.stores[*store].is_final => {
                let parts = layout.product(&tile.partials.over[id], |split| split.blocks);
                traffic.parts += if parts > 1 { parts as f64 * bytes() } else { 0.0 };
                match &tile.step.stores[*store].target {
                    Target::Checkpoint(_) => traffic.unavoidable += bytes() / interval,
                    Target::Buffer { only_at, .. } if only_at.is_empty() => traffic.unavoidable += bytes(),
                    Target::Buffer { .. } => {}
                }
            }
            _ => {}
        }
    }
    traffic
}
