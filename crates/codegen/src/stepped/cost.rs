//! Roughly how long a wavefront takes with a launch per hyperplane, at the draft's sizes.

use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Op, Precision};

use super::operands::Operands;
use super::tasks::Threads;
use super::tiling::Tiling;
use super::{Variant, divide};
use crate::images::conversion_us;
use crate::plan::Draft;
use crate::products::{Format, packable};
use crate::warpgroups::CLOCKS_PER_US;

const LAUNCH_US: f64 = 2.0;
/// Below this many weights in a cell, the launches for its images cost more than warpgroups could save.
const FEWEST_WEIGHTS: usize = 1 << 16;

/// The generated variants that can run it, each with its time in µs.
pub(crate) fn variants(draft: &Draft, wavefront: &Wavefront) -> Vec<(Variant, f64)> {
    let is_large = wavefront.members.iter().any(|member| weights(draft, member) >= FEWEST_WEIGHTS);
    let tilings = Tiling::all().filter(|_| is_large && draft.request.target.has_warpgroups());
    let tilings =
        tilings.filter_map(|it| Some((Variant::Warpgroups(it), by_warpgroups(draft, wavefront, it)?)));
    [(Variant::Warps, by_warps(draft, wavefront))].into_iter().chain(tilings).collect()
}

/// The packed weights of one of a member's cells.
pub(crate) fn weights(draft: &Draft, member: &Member) -> usize {
    let nest = &draft.schedule.nests.nests[member.nest];
    let packed = nest.products().filter(|&(product, ..)| packable(draft, nest, product).is_some());
    packed.map(|(product, left, _)| nest.cell[left].shape.width() * nest.cell[product].shape.width()).sum()
}

fn points(draft: &Draft, member: &Member, axes: &[usize]) -> f64 {
    let nest = &draft.schedule.nests.nests[member.nest];
    axes.iter().map(|&axis| nest.axes[axis].extent.get(&draft.sizes) as f64).product()
}

fn by_warps(draft: &Draft, wavefront: &Wavefront) -> f64 {
    const SPAN_US: f64 = 0.9;
    const L2_BYTES_PER_US_AND_SM: f64 = 60e3;
    let (nests, precision) = (&draft.schedule.nests, draft.request.precision);
    let format = Format::new(precision, false);
    let products_per_us_and_sm =
        2.4e6 / format.parts() as f64 / if precision == Precision::F32 { 3.0 } else { 1.0 };
    let (mut latency, mut busy) = (0f64, 0.0);
    for member in &wavefront.members {
        let (nest, (rows, cells)) = (&nests.nests[member.nest], member.rows_and_cells(nests));
        let reductions = nest.cell.values().filter(|node| matches!(node.op(), Some(Op::Reduce(_))));
        let mut own = LAUNCH_US * (1 + reductions.count()) as f64;
        for (product, left, _) in nest.products() {
            let shape = &nest.cell[left].shape;
            let rows = points(draft, member, &rows) * shape.rows() as f64;
            let weights =
                points(draft, member, &cells) * (shape.width() * nest.cell[product].shape.width()) as f64;
            let bytes = weights * 2.0 * format.parts() as f64 * (rows / 32.0).ceil();
            own += SPAN_US * format.steps(shape.width()).div_ceil(4) as f64;
            busy += weights * rows / products_per_us_and_sm + bytes / L2_BYTES_PER_US_AND_SM;
        }
        latency = latency.max(own);
    }
    wavefront.steps(nests, &draft.sizes) as f64 * (latency + busy / draft.request.target.sm_count as f64)
}

/// None if the tiles do not fit.
fn by_warpgroups(draft: &Draft, wavefront: &Wavefront, tiling: Tiling) -> Option<f64> {
    /// From the start of a block to its first product.
    const FILL_US: f64 = 1.2;
    const L2_BYTES: f64 = 30e6;
    const MEMORY_BYTES_PER_US_AND_SM: f64 = 22e3;
    let (draft, nests) = (&mut draft.of(draft.schedule), &draft.schedule.nests);
    let operands = Operands::new(draft, wavefront, tiling);
    let (cuts, tasks) = divide(draft, wavefront, Variant::Warpgroups(tiling), &operands);
    let (steps, sms) = (wavefront.steps(nests, &draft.sizes) as f64, draft.request.target.sm_count as f64);
    let active = |member: &Member| {
        let (_, cells) = member.rows_and_cells(nests);
        points(draft, member, &cells) * points(draft, member, member.sweep.as_slice()) / steps
    };

    let mut step_us = 0.0;
    for level in 0..=tasks.iter().map(|task| task.level).max()? {
        let (mut blocks, mut longest, mut gates, mut numbers) = (0.0, 0f64, 0f64, 0.0);
        for task in tasks.iter().filter(|task| task.level == level) {
            let own = active(&task.member) * task.blocks_per_cell(nests, &draft.sizes) as f64;
            let cuts = cuts.iter().find(|cuts| cuts.member.nest == task.member.nest)?;
            if let Threads::Warpgroups(_) = task.threads {
                tiling.fits(draft, cuts, task).then_some(())?;
                let clocks = tiling.clocks(draft, cuts, task, own > sms);
                (blocks, longest, gates) = (blocks + own, longest.max(clocks.0), gates.max(clocks.1));
            } else {
                numbers += active(&task.member) * points(draft, &task.member, &cuts.rows) * task.width as f64;
            }
        }
        if blocks > 0.0 {
            let (turns, idle_us) = ((blocks / sms).ceil(), FILL_US + gates / CLOCKS_PER_US);
            let idle_turns = if tiling.groups == 1 { 1.0 + 0.3 * (turns - 1.0) } else { turns };
            step_us += LAUNCH_US + turns * longest / CLOCKS_PER_US + idle_turns * idle_us;
        }
        step_us += if numbers > 0.0 { conversion_us(draft, numbers) } else { 0.0 };
    }
    let bytes =
        wavefront.members.iter().map(|member| active(member) * weights(draft, member) as f64).sum::<f64>()
            * (2 * Tiling::format(draft).parts()) as f64;
    let streaming_us =
        if bytes > L2_BYTES { LAUNCH_US + bytes / MEMORY_BYTES_PER_US_AND_SM / sms } else { 0.0 };
    let converted =
        operands.conversions.iter().map(|it| it.numbers(nests, &draft.sizes)).reduce(|a, b| a + b);
    Some(
        steps * f64::max(step_us, streaming_us)
            + converted.map_or(0.0, |numbers| conversion_us(draft, numbers)),
    )
}
