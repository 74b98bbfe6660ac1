//! Prices the memory between stages: what stays on chip within one stage is stored between several.
//!
//! That takes time, and it takes room, which is charged as time too so that one ranking can weigh both.

use std::collections::BTreeSet;

use wavefold_ir::nests::{BufferId, Source};
use wavefold_ir::schedule::{Schedule, Stage, Wavefront};

use super::assign_buffers::{Restrictions, assign_buffers};
use crate::context::Context;
use crate::hardware::costs::{
    LAUNCH_US, MEMORY_BYTES_PER_US_AND_SM, MEMORY_PRICE_US_PER_MB, SCARCE_MEMORY_PRICE_US_PER_MB,
};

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
    let on_chip = matrix_states(after);
    let grown = after
        .nests
        .buffers
        .iter()
        .filter(|&(id, _)| stored(after, id) > stored(before, id) && !on_chip.contains(&id));
    let words = grown.map(|(id, buffer)| (stored(after, id) <= limit).then(|| buffer.ty.words(sizes) as f64));
    let bytes = words.sum::<Option<f64>>()? * (2 * size_of::<f32>()) as f64;
    Some(bytes / MEMORY_BYTES_PER_US_AND_SM / context.request.target.sm_count as f64)
}

/// The charge for the room that a call takes beyond what it took before a wavefront was rewritten.
pub(super) fn room_us(before: &Context, after: &Context, wavefront: &Wavefront) -> f64 {
    let is_scarce = saves_for_backward_pass(before, wavefront);
    let price = if is_scarce { SCARCE_MEMORY_PRICE_US_PER_MB } else { MEMORY_PRICE_US_PER_MB };
    price * (call_bytes(after) - call_bytes(before)).max(0.0) / 1e6
}

/// What it costs to run a stage on its own, beyond its work: a wait between kernels, and its results' traffic and room.
pub(super) fn apart_us(context: &Context, wavefront: &Wavefront) -> f64 {
    let schedule = &context.schedule;
    let writes = wavefront.members.iter().flat_map(|member| &schedule.nests.nests[member.nest].writes);
    let words: f64 = writes.map(|write| schedule.words(write.target.buffer, &context.sizes) as f64).sum();
    let bytes = words * size_of::<f32>() as f64;
    let traffic_us = 2.0 * bytes / MEMORY_BYTES_PER_US_AND_SM / context.request.target.sm_count as f64;
    LAUNCH_US + traffic_us + MEMORY_PRICE_US_PER_MB * bytes / 1e6
}

/// The buffers that only hand a matrix from step to step. Whichever generator rewrites their stage keeps it on chip.
fn matrix_states(schedule: &Schedule) -> BTreeSet<BufferId> {
    let (nests, readers) = (&schedule.nests, schedule.nests.readers());
    let members = schedule.run.iter().flat_map(Stage::members);
    let carries = members
        .flat_map(|it| nests.nests[it.nest].carries.iter().filter(|carry| Some(carry.axis) == it.sweep));
    let buffers = carries.map(|carry| carry.buffer);
    buffers.filter(|&it| nests.buffers[it].ty.shape.rows() > 1 && readers[it].len() == 1).collect()
}

/// Of the buffers that each call fills, if they are assigned at their smallest.
fn call_bytes(context: &Context) -> f64 {
    let buffers = assign_buffers(context, &Restrictions::default());
    let on_chip = matrix_states(&context.schedule);
    let own = context
        .constant
        .iter()
        .filter(|&(id, is_constant)| !is_constant && buffers.host(id) == id && !on_chip.contains(&id));
    own.map(|(id, _)| {
        context.schedule.elements(id, &context.sizes) as f64
            * buffers.element_bytes(&context.schedule.nests, id) as f64
    })
    .sum()
}

/// Whether it writes something that a backward pass recalls, or that a list reduction sums into a gradient.
fn saves_for_backward_pass(context: &Context, wavefront: &Wavefront) -> bool {
    let nests = &context.schedule.nests;
    let reductions = nests.nests.values().filter(|nest| nest.list_reduction().is_some());
    let summed = Vec::from_iter(
        reductions.flat_map(|nest| nest.sources()).flat_map(Source::accesses).map(|it| it.buffer),
    );
    let mut writes = wavefront.members.iter().flat_map(|member| &nests.nests[member.nest].writes);
    writes.any(|write| nests.buffers[write.target.buffer].may_round || summed.contains(&write.target.buffer))
}
