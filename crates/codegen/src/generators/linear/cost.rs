//! Roughly how long a linear scan takes.

use wavefold_ir::nests::{Access, BufferKind, Node};

use super::scalars::Kind;
use super::scan::Scan;
use crate::context::{Context, points};
use crate::hardware::costs::linear as costs;
use crate::hardware::costs::{CLOCKS_PER_US, LAUNCH_US, MEMORY_BYTES_PER_US_AND_SM};

/// Longer than plans are tuned for: chunks lose a few launches on a short scan, but win without bound on a long one.
const JUDGED_LENGTH: usize = 4096;
/// With more coupled states, linking loses much more on a short scan, so it must win sooner.
const FEW_COUPLED: usize = 8;
/// The threads that a multiprocessor issues an instruction for in one clock.
const LANES_PER_SM: f64 = 128.0;

/// What one thread does in a turn of one of the kernels.
#[derive(Clone, Copy)]
struct Turn {
    instructions: f64,
    /// The turns whose loads are in flight together.
    ahead: usize,
}

impl Turn {
    fn alone_us(self) -> f64 {
        costs::ROUND_TRIP_US / self.ahead as f64 + costs::LONE_CLOCKS * self.instructions / CLOCKS_PER_US
    }

    fn us(self, threads_per_sm: f64) -> f64 {
        self.alone_us()
            .max(costs::ISSUE_CLOCKS * self.instructions * threads_per_sm / LANES_PER_SM / CLOCKS_PER_US)
    }
}

/// Of the kernels that summarise, link and scan.
fn turns(scan: &Scan) -> [Turn; 3] {
    let (unrolled, nexts) = (&scan.unrolled, || scan.unrolled.states.iter().map(|state| state.next));
    let step = |roots: Vec<_>, has_stores: bool| {
        let recurrent_instructions = if has_stores { 1.0 } else { costs::SUMMARY_INSTRUCTIONS };
        let each = unrolled.needed(roots.clone()).into_iter().map(|id| {
            let (scalar, order) = (&unrolled.scalars[id], &scan.tile.order);
            match scalar.kind {
                Kind::Map(..) if order.is_recurrent[scalar.value] => recurrent_instructions,
                Kind::Map(..) | Kind::Load(..) if order.varies[scalar.value] => costs::INPUT_INSTRUCTIONS,
                _ => 0.0,
            }
        });
        let stores = unrolled.stores.iter().filter(|it| !scan.tile.step.stores[it.store].is_final);
        let storing = if has_stores { costs::STORE_INSTRUCTIONS * stores.count() as f64 } else { 0.0 };
        Turn { instructions: each.sum::<f64>() + storing, ahead: scan.steps_ahead(roots) }
    };
    let results = nexts().chain(unrolled.stores.iter().map(|store| store.value));
    [
        step(scan.coupled_nexts(), false),
        Turn {
            instructions: costs::LINK_INSTRUCTIONS + costs::SLOPE_INSTRUCTIONS * scan.slopes() as f64,
            ahead: scan.links_ahead(),
        },
        step(results.collect(), true),
    ]
}

pub(super) fn judged_length(most_coupled: usize) -> usize {
    JUDGED_LENGTH * FEW_COUPLED / most_coupled.max(FEW_COUPLED)
}

/// Each chunk is walked twice and the chunks once. That is shortest if their number is the root of this times the length.
pub(super) fn balance(scan: &Scan) -> f64 {
    let [summarise, link, walk] = turns(scan).map(Turn::alone_us);
    (summarise + walk) / link
}

pub(super) fn estimate_us(context: &Context, scan: &Scan) -> f64 {
    let (step, sm_count) = (&scan.tile.step, context.request.target.sm_count as f64);
    let nest = &context.schedule.nests.nests[step.member.nest];
    let length = nest.axes[scan.time()].extent.get(&context.sizes) as f64;
    let rows = points(step.member.free_axes().map(|axis| &nest.axes[axis].extent), &context.sizes) as f64;
    let inputs = nest.cell.iter().filter(|&(id, node)| {
        node.source().is_some_and(|source| step.varies_in_time(source)) && nest.carry(id).is_none()
    });
    let inputs = Vec::from_iter(inputs.map(|(_, node)| node));
    let moving_us = |node: &&Node| {
        (node.shape.elements() * size_of::<f32>()) as f64 * rows * length
            / MEMORY_BYTES_PER_US_AND_SM
            / sm_count
    };
    let rereading_us: f64 = inputs.iter().map(moving_us).sum();
    // As in its rivals' estimates, what a forward pass has saved is written and read for its sake.
    let is_export =
        |access: &Access| context.schedule.nests.buffers[access.buffer].kind == BufferKind::Export;
    let saved =
        inputs.iter().filter(|node| node.source().is_some_and(|source| source.accesses().any(is_export)));
    let saved_us = 2.0 * saved.map(moving_us).sum::<f64>();

    let ([summarise, link, walk], elements) = (turns(scan), rows * scan.unrolled.elements as f64);
    let chunks = (scan.slots(context) as f64 / elements).min((balance(scan) * length).sqrt()).max(1.0);
    let threads = elements * chunks / sm_count;
    let steps_us = length / chunks * (summarise.us(threads * scan.columns() as f64) + walk.us(threads));
    let launches = if scan.totals.is_empty() { 3.0 } else { 4.0 };
    let chunked_us = launches * LAUNCH_US + steps_us + chunks * link.alone_us() + rereading_us;
    saved_us + if chunks < 3.0 { LAUNCH_US + length * walk.us(elements / sm_count) } else { chunked_us }
}
