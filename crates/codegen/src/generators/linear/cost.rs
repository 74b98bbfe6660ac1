//! Roughly how long a linear scan takes.

use wavefold_ir::nests::LinearScan;
use wavefold_ir::schedule::Member;

use crate::context::{Context, points};
use crate::hardware::costs::linear::STEP_US;
use crate::hardware::costs::{LAUNCH_US, MEMORY_BYTES_PER_US_AND_SM};

/// Longer than plans are tuned for: chunks lose a few launches on a short scan, but win without bound on a long one.
pub(super) const JUDGED_LENGTH: usize = 2048;

pub(super) fn estimate_us(context: &Context, member: &Member, scan: &LinearScan) -> f64 {
    let nest = &context.schedule.nests.nests[scan.nest];
    let length = nest.axes[scan.time].extent.get(&context.sizes) as f64;
    let rows = points(member.free_axes().map(|axis| &nest.axes[axis].extent), &context.sizes) as f64;
    let inputs = nest.cell.iter().filter(|&(id, node)| {
        node.source().is_some_and(|source| source.axes().contains(&scan.time)) && nest.carry(id).is_none()
    });
    let bytes: f64 = inputs.map(|(_, node)| node.shape.elements() as f64 * size_of::<f32>() as f64).sum();
    let rereading_us =
        bytes * rows * length / MEMORY_BYTES_PER_US_AND_SM / context.request.target.sm_count as f64;
    // The three kernels each walk about the root of the length, and two of them read the inputs.
    (LAUNCH_US + STEP_US * length).min(3.0 * (LAUNCH_US + STEP_US * length.sqrt()) + rereading_us)
}
