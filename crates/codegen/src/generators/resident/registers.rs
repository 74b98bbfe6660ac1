//! An estimate of the registers that a compute thread needs beside its weights.

use super::chain::{Cell, Read};
use super::group::Group;
use super::iteration::Iteration;
use super::placement::Weights;
use crate::cell::lanes::Lane;
use crate::cell::matmuls::Packing;
use crate::cuda::{Engine, Format};
use crate::plan::Scope;

const ADDRESSES_AND_COUNTERS: usize = 28;
const PER_CURSOR: usize = 2;
const PER_RESCALING: usize = 3;

pub(super) fn working(cell: &Cell, iteration: &Iteration, weights: &[Weights], group: Group) -> usize {
    let (summed_rows, mut kept, mut passing) = (group.rows.div_ceil(4), 0, polled(iteration, group));
    for (matmul, weights) in iteration.matmuls.iter().zip(weights) {
        let packing = iteration.at_once(matmul, weights.packing);
        let (is_scaled, sums) = (packing.format.is_scaled(), 2 * packing.pairs() * summed_rows);
        // Sums that start from an earlier matmul's take its registers, unless they must be scaled first.
        let is_reused = !is_scaled && (group.k_slices > 1 || group.engine == Engine::Warpgroup);
        let reused =
            matmul.gates.iter().filter(|gate| is_reused && iteration.chained.contains_key(gate)).count();
        kept += sums - reused * summed_rows + if is_scaled { weights.packing.gates } else { 0 };
        passing = passing.max(while_multiplying(packing, sums, group));
    }
    // One cursor is among the addresses.
    let cursors = cell.results.iter().filter(|write| cell.stores_throughout(write)).count().saturating_sub(1);
    let rescalings =
        (0..iteration.exchanges.len()).filter(|&index| iteration.is_rescaled(index, group)).count();
    ADDRESSES_AND_COUNTERS
        + PER_CURSOR * cursors
        + PER_RESCALING * rescalings
        + values(cell, iteration, group)
        + kept
        + passing
}

/// For what the cell reads and stores.
fn values(cell: &Cell, iteration: &Iteration, group: Group) -> usize {
    let (mut per_row, mut per_thread) = (0, 0);
    for lane in &iteration.lanes {
        let is_short = cell.short_length == Some(lane.node);
        let registers = if is_short { 1 } else { cell.view.nest.cell[lane.node].dtype.bytes().div_ceil(4) };
        match cell.reads.get(&lane.node) {
            Some(Read::Position) => per_thread += 1,
            Some(Read::Constant) => per_thread += registers,
            Some(Read::Carry { .. }) => per_row += registers * group.subtiles,
            Some(Read::Stream(_)) => per_row += registers,
            None => {}
        }
    }
    // A result stays in registers until it is stored. The next carries, and one more, are allowed for anyway.
    let is_next =
        |value| cell.reads.values().any(|read| matches!(read, Read::Carry { next, .. } if *next == value));
    let is_stored =
        |lane: &&Lane| !is_next(lane.node) && cell.results.iter().any(|write| write.value == lane.node);
    per_row += iteration.lanes.iter().filter(is_stored).count().saturating_sub(1);
    per_row * group.lanes() + per_thread
}

/// The further sets of a matmul's sums, and the fragments on their way.
fn while_multiplying(packing: Packing, sums: usize, group: Group) -> usize {
    let is_short = sums < 16 && group.engine != Engine::Warpgroup;
    let further_sets = match packing.format {
        _ if packing.alternates(group.rows, group.warps()) => 3,
        Format::SplitF16 => 1,
        format => usize::from(is_short || packing.is_folded && format != Format::Fma),
    };
    let per_pair = match packing.format {
        _ if group.engine == Engine::Warpgroup => 2,
        Format::SplitTf32 => 30,
        Format::SplitF16 => 14,
        _ => 8,
    };
    further_sets * sums + per_pair * packing.pairs()
}

/// A warp polls for up to 2 KiB at once, and the tags double that.
fn polled(iteration: &Iteration, group: Group) -> usize {
    let gathered = iteration.exchanges.iter().filter(|exchange| !exchange.is_scattered);
    let parts = gathered.map(|exchange| exchange.parts).max().unwrap_or(1);
    let words = (group.rows * parts * group.units() / group.warps() / 32).min(32);
    if group.scope == Scope::ThroughL2 { words + words / 2 } else { 0 }
}
