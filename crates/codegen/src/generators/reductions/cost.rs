//! Roughly how long a stage of list reductions takes: the longer of reading its terms and multiplying them.

use wavefold_ir::program::Summand;
use wavefold_ir::schedule::Wavefront;

use super::sum::summand;
use crate::context::{Context, points};
use crate::hardware::costs::{LAUNCH_US, MEMORY_BYTES_PER_US_AND_SM, MULTIPLY_ADDS_PER_US_AND_SM};

pub(super) fn estimate_us(context: &Context, wavefront: &Wavefront) -> f64 {
    let each = wavefront.members.iter().map(|member| {
        let nest = &context.schedule.nests.nests[member.nest];
        let terms = points(member.free_axes().map(|axis| &nest.axes[axis].extent), &context.sizes) as f64;
        let mut factors = nest.cell.values().filter(|node| node.source().is_some());
        let bytes =
            factors.clone().map(|node| node.shape.elements() * node.dtype.held_as().bytes()).sum::<usize>();
        let multiply_adds = match (summand(nest), factors.next()) {
            (Summand::Outer(result), Some(factor)) => result.elements() * factor.shape.rows(),
            _ => 0,
        };
        terms
            * (bytes as f64 / MEMORY_BYTES_PER_US_AND_SM)
                .max(multiply_adds as f64 / MULTIPLY_ADDS_PER_US_AND_SM)
    });
    LAUNCH_US + each.sum::<f64>() / context.request.target.sm_count as f64
}
