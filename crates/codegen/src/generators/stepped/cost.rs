//! Roughly how long a wavefront takes with a launch per hyperplane.

use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Op, Precision};

use super::cuts::Cuts;
use super::operands::Operands;
use super::tasks::{Task, Threads, divide};
use super::tiling::Tiling;
use super::variant::Variant;
use crate::cell::matmuls::{packable, packed_weights};
use crate::context::Context;
use crate::cuda::Format;
use crate::emit::{Emitted, PlanBuilder};
use crate::hardware::costs::{
    CLOCKS_PER_US, LAUNCH_US, MEMORY_BYTES_PER_US_AND_SM, MULTIPLY_ADDS_PER_US_AND_SM, conversion_us,
    instruction_clocks, threads, warpgroups, warps,
};

/// Whether warpgroups are worth pricing.
pub(super) fn is_large(context: &Context, wavefront: &Wavefront) -> bool {
    wavefront.members.iter().any(|member| packed_weights(context, member) >= warpgroups::FEWEST_WEIGHTS)
}

/// None if the tiles do not fit.
pub(super) fn estimate_us(context: &Context, wavefront: &Wavefront, variant: Variant) -> Option<f64> {
    let us = match variant {
        Variant::Warps => by_warps(context, wavefront),
        Variant::Warpgroups(tiling) => by_warpgroups(context, wavefront, tiling)?,
        // These run only when they are asked for, and then have no rival.
        Variant::LibraryFused | Variant::LibraryUnfused => return Some(0.0),
    };
    Some(us + of_data_us(context, wavefront) + passing_us(context, wavefront))
}

/// Matrices that are not weights cannot be packed, so each thread sums its own terms, without tensor cores.
fn of_data_us(context: &Context, wavefront: &Wavefront) -> f64 {
    let (nests, mut us) = (&context.schedule.nests, 0.0);
    let steps = wavefront.steps(nests, &context.sizes) as f64;
    for member in &wavefront.members {
        let nest = &nests.nests[member.nest];
        let all = points(context, member, &Vec::from_iter(member.free_axes().chain(member.sweep)));
        for (matmul, left, _) in
            nest.matmuls().filter(|&(matmul, ..)| packable(context, nest, matmul).is_none())
        {
            let terms = nest.cell[left].shape.width() as f64;
            let multiply_adds = all * terms * nest.cell[matmul].shape.elements() as f64;
            us += steps * (LAUNCH_US + terms * threads::TERM_US)
                + multiply_adds
                    / threads::MULTIPLY_ADDS_PER_US_AND_SM
                    / context.request.target.sm_count as f64;
        }
    }
    us
}

/// In a cell without weights to multiply by, nothing hides the trip of its states and its cut values through memory.
fn passing_us(context: &Context, wavefront: &Wavefront) -> f64 {
    let members = wavefront.members.iter().filter(|member| packed_weights(context, member) == 0);
    let bytes = members.map(|member| {
        let nest = &context.schedule.nests.nests[member.nest];
        let cuts =
            nest.cell.values().filter(|node| !node.is_rowwise()).flat_map(|node| node.args().iter().copied());
        let computed = cuts.filter(|&value| nest.cell[value].source().is_none());
        let stored =
            computed.chain(nest.carries.iter().map(|carry| carry.next)).map(|value| &nest.cell[value]);
        let bytes: f64 =
            stored.map(|node| node.shape.elements() as f64 * node.dtype.held_as().bytes() as f64).sum();
        2.0 * bytes * points(context, member, &Vec::from_iter(member.free_axes().chain(member.sweep)))
    });
    bytes.sum::<f64>() / MEMORY_BYTES_PER_US_AND_SM / context.request.target.sm_count as f64
}

/// What storing views costs beyond that: their trips through memory, and the launches between which they are made.
pub(super) fn views_us(context: &Context, wavefront: &Wavefront) -> f64 {
    let nests = &context.schedule.nests;
    let (mut launches, mut bytes) = (0, 0.0);
    for member in &wavefront.members {
        let nest = &nests.nests[member.nest];
        let levels =
            nest.phases(|it| usize::from(it.cut.is_some() && nest.cell[it.value].source().is_none()));
        let numbers: usize =
            nest.cell.values().filter(|node| !node.is_rowwise()).map(|node| node.shape.elements()).sum();
        launches = levels.values().copied().fold(launches, usize::max);
        bytes += (2 * numbers * size_of::<f32>()) as f64
            * points(context, member, &Vec::from_iter(member.free_axes().chain(member.sweep)));
    }
    (wavefront.steps(nests, &context.sizes) as usize * launches) as f64 * LAUNCH_US
        + bytes / MEMORY_BYTES_PER_US_AND_SM / context.request.target.sm_count as f64
}

fn points(context: &Context, member: &Member, axes: &[usize]) -> f64 {
    let nest = &context.schedule.nests.nests[member.nest];
    axes.iter().map(|&axis| nest.axes[axis].extent.get(&context.sizes) as f64).product()
}

fn by_warps(context: &Context, wavefront: &Wavefront) -> f64 {
    let (nests, precision) = (&context.schedule.nests, context.request.precision);
    let format = Format::new(precision, false);
    let multiply_adds_per_us_and_sm = MULTIPLY_ADDS_PER_US_AND_SM
        / format.parts() as f64
        / if precision == Precision::F32 { 3.0 } else { 1.0 };
    let (mut latency, mut busy) = (0f64, 0.0);
    for member in &wavefront.members {
        let (nest, (rows, cells)) = (&nests.nests[member.nest], member.rows_and_cells(nests));
        let needs_row =
            |op: &Op| matches!(op, Op::Reduce(_) | Op::RunningSum { .. } | Op::Scatter { .. } | Op::ArgSort);
        let cuts = nest.cell.values().filter(|node| node.op().is_some_and(needs_row));
        let mut own = LAUNCH_US * (1 + cuts.count()) as f64;
        for (matmul, left, _) in nest.matmuls() {
            let shape = &nest.cell[left].shape;
            let rows = points(context, member, &rows) * shape.rows() as f64;
            let weights =
                points(context, member, &cells) * (shape.width() * nest.cell[matmul].shape.width()) as f64;
            let bytes = weights * 2.0 * format.parts() as f64 * (rows / 32.0).ceil();
            own += warps::SPAN_US * format.steps(shape.width()).div_ceil(4) as f64;
            busy += weights * rows / multiply_adds_per_us_and_sm + bytes / warps::L2_BYTES_PER_US_AND_SM;
        }
        latency = latency.max(own);
    }
    wavefront.steps(nests, &context.sizes) as f64 * (latency + busy / context.request.target.sm_count as f64)
}

fn by_warpgroups(context: &Context, wavefront: &Wavefront, tiling: Tiling) -> Option<f64> {
    // The tasks follow from the memory that they use, so that is added to a plan which is then dropped.
    let (nests, mut dropped) = (&context.schedule.nests, Emitted::default());
    let plan = &mut PlanBuilder::new(context, &mut dropped, &[]);
    let operands = Operands::new(plan, wavefront, tiling);
    let (cuts, tasks) = divide(plan, wavefront, Variant::Warpgroups(tiling), &operands);
    let (steps, sms) =
        (wavefront.steps(nests, &context.sizes) as f64, context.request.target.sm_count as f64);
    let active = |Cuts { member, cells, .. }: &Cuts| {
        points(context, member, cells) * points(context, member, member.sweep.as_slice()) / steps
    };

    let mut step_us = 0.0;
    for level in 0..=tasks.iter().map(|task| task.level).max()? {
        let (mut blocks, mut longest, mut gates, mut numbers) = (0.0, 0f64, 0f64, 0.0);
        for task in tasks.iter().filter(|task| task.level == level) {
            let cuts = task.cuts_among(&cuts);
            let own = active(cuts) * task.blocks_per_cell(nests).at(&context.sizes) as f64;
            if let Threads::Warpgroups(_) = task.threads {
                task.fits(context, cuts, tiling).then_some(())?;
                let clocks = tile_clocks(context, cuts, task, tiling, own > sms);
                (blocks, longest, gates) =
                    (blocks + own, longest.max(clocks.matmuls), gates.max(clocks.gates));
            } else {
                numbers += active(cuts) * points(context, &task.member, &cuts.rows) * task.width as f64;
            }
        }
        if blocks > 0.0 {
            let (turns, idle_us) = ((blocks / sms).ceil(), warpgroups::FILL_US + gates / CLOCKS_PER_US);
            let idle_turns =
                if tiling.groups == 1 { 1.0 + warpgroups::EXPOSED_IDLE_PART * (turns - 1.0) } else { turns };
            step_us += LAUNCH_US + turns * longest / CLOCKS_PER_US + idle_turns * idle_us;
        }
        step_us += if numbers > 0.0 { conversion_us(numbers, context.request.target.sm_count) } else { 0.0 };
    }
    let bytes =
        cuts.iter().map(|cuts| active(cuts) * packed_weights(context, &cuts.member) as f64).sum::<f64>()
            * (2 * Tiling::format(context).parts()) as f64;
    let streaming_us = if bytes > warpgroups::L2_BYTES {
        LAUNCH_US + bytes / warpgroups::STREAMED_BYTES_PER_US_AND_SM / sms
    } else {
        0.0
    };
    let converted =
        operands.conversions.iter().map(|it| it.numbers(nests, &context.sizes)).reduce(|a, b| a + b);
    Some(
        steps * f64::max(step_us, streaming_us)
            + converted.map_or(0.0, |numbers| conversion_us(numbers, context.request.target.sm_count)),
    )
}

/// What one tile of a task takes.
struct TileClocks {
    /// These occupy its multiprocessor.
    matmuls: f64,
    /// Only another block can hide these.
    gates: f64,
}

fn tile_clocks(context: &Context, cuts: &Cuts, task: &Task, tiling: Tiling, has_company: bool) -> TileClocks {
    let (span, exposed) = match (tiling.groups, has_company) {
        (1, true) => (warpgroups::SHARED_SPAN_CLOCKS, 0.0),
        (1, false) => (warpgroups::SPAN_CLOCKS, warpgroups::EXPOSED_SPAN_CLOCKS),
        _ => (warpgroups::SPAN_CLOCKS, 0.0),
    };
    let matmuls = task.matmuls(context, cuts);
    let each = matmuls.iter().map(|matmul| {
        let packing = tiling.packing(context, matmul);
        let instructions = tiling.groups * tiling.steps * packing.pairs() * (1 + packing.format.parts());
        let multiplying =
            warpgroups::MATMUL_FACTOR * instructions as f64 * instruction_clocks(tiling.rows, false);
        // As in the prelude's main loop, such sums are waited for after each span.
        let is_crowded = packing.format.parts() == 2 && packing.pairs() * tiling.rows >= 128;
        let exposed = if is_crowded { 2.0 * exposed } else { exposed };
        let fetching =
            tiling.slot_bytes(std::slice::from_ref(matmul)) as f64 / warpgroups::L2_BYTES_PER_CLOCK;
        (packing.steps() / tiling.steps) as f64 * (multiplying + exposed).max(fetching).max(span)
    });
    let operations = task.lanes(cuts).len() + warpgroups::OPERATIONS_PER_STORE * task.outputs.len();
    let operation = match context.request.precision {
        Precision::F32 | Precision::Tf32 => warpgroups::EXACT_OPERATION_CLOCKS,
        Precision::F16 | Precision::Bf16 => warpgroups::FAST_OPERATION_CLOCKS,
    };
    TileClocks {
        matmuls: each.sum(),
        gates: operation * (operations * tiling.groups * tiling.rows / 4) as f64,
    }
}
