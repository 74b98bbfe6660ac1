//! Prices the memory that a rewrite adds: what stayed on chip within one stage is stored between several.

use wavefold_ir::nests::BufferId;
use wavefold_ir::schedule::Schedule;

use crate::context::Context;
use crate::hardware::costs::MEMORY_BYTES_PER_US_AND_SM;

/// No buffer that a rewrite adds may dwarf what the call stores whole.
const MOST_GROWTH: usize = 32;

/// The time to write and read what `after` stores beyond the context's schedule, or None if that is too much memory.
pub(super) fn traffic_us(context: &Context, after: &Schedule) -> Option<f64> {
    let (before, sizes) = (&*context.schedule, &context.sizes);
    let stored = |schedule: &Schedule, buffer: BufferId| {
        schedule.nests.buffers.get(buffer).map_or(0, |_| schedule.elements(buffer, sizes))
    };
    let of_the_call =
        context.constant.iter().filter(|&(id, is_constant)| !is_constant && before.rings[id].is_none());
    let limit = of_the_call.map(|(buffer, _)| stored(before, buffer)).max()?.saturating_mul(MOST_GROWTH);
    let grown = after.nests.buffers.iter().filter(|&(id, _)| stored(after, id) > stored(before, id));
    let elements =
        grown.map(|(id, buffer)| (stored(after, id) <= limit).then(|| buffer.ty.elements(sizes) as f64));
    let bytes = elements.sum::<Option<f64>>()? * (2 * size_of::<f32>()) as f64;
    Some(bytes / MEMORY_BYTES_PER_US_AND_SM / context.request.target.sm_count as f64)
}
