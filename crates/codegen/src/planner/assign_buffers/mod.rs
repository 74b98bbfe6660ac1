//! Buffer assignment, which shrinks the buffers that one stage fills for later ones. They are most of a gradient's memory.
//!
//! What a buffer is used for decides. One that repeats an output lies in that output. One that only feeds matmuls,
//! or that a backward pass uses smoothly, holds 16-bit numbers. One that a recurrence reads once at each point lies
//! where that recurrence stores its results.
//!
//! What a forward pass saves for a separate call has memory of its own, which that call only reads.
//!
//! State stays f32, as does anything that a backward pass compares, divides by or exponentiates. An LSTM in f16 then
//! saves 14 bytes for each unit and step.

mod rounding;

use std::collections::BTreeSet;

use wavefold_ir::nests::{BufferId, BufferKind, NestId, Nests, Reader};
use wavefold_ir::schedule::{Aliases, Schedule};
use wavefold_ir::{Arena, Precision};

use crate::context::{BufferAssignment, Context};

/// What the candidates that run some nests cannot do.
#[derive(Default)]
pub(super) struct Restrictions {
    /// These can address no narrowed numbers, and only buffers that have memory of their own.
    pub plain: BTreeSet<NestId>,
    /// These may read a number again after they have stored a result, so they must not overwrite what they read.
    pub unsafe_in_place: BTreeSet<NestId>,
}

/// The assignment that takes the least memory.
pub(super) fn assign_buffers(context: &Context, restrictions: &Restrictions) -> BufferAssignment {
    let (schedule, nests) = (&*context.schedule, &context.schedule.nests);
    let readers = nests.readers();
    let mut candidates = candidates(schedule, &readers, &restrictions.plain);
    let arrays = narrow_arrays(context, &readers, &restrictions.plain);
    let saved = schedule.saved_buffers();
    let unsaved =
        |buffers: &[BufferId]| Vec::from_iter(buffers.iter().copied().filter(|it| !saved.contains(it)));
    let mut aliases = Aliases::default();
    aliases.share_outputs(nests, &unsaved(&candidates), |output| !arrays.contains(&output));
    candidates.retain(|&buffer| aliases.get(buffer).is_none());

    let narrow = &narrowed(schedule, context.request.precision, &readers, &candidates) | &arrays;
    let candidates = unsaved(&candidates);
    let are_alike = |buffer, host| narrow.contains(&buffer) == narrow.contains(&host);
    for member in schedule.run.iter().flat_map(|stage| stage.members()) {
        if member.sweep.is_some() && !restrictions.unsafe_in_place.contains(&member.nest) {
            aliases.overwrite_in_place(nests, member.nest, &candidates, are_alike);
        }
    }
    BufferAssignment { narrow, aliases }
}

/// What a forward pass saves, if nothing restricts its plan: each buffer, and whether it holds 16-bit numbers.
pub fn least_saved(schedule: &Schedule, precision: Precision) -> Vec<(BufferId, bool)> {
    let readers = schedule.nests.readers();
    let narrow = narrowed(schedule, precision, &readers, &candidates(schedule, &readers, &BTreeSet::new()));
    schedule.saved_buffers().into_iter().map(|buffer| (buffer, narrow.contains(&buffer))).collect()
}

fn narrowed(
    schedule: &Schedule,
    precision: Precision,
    readers: &Arena<BufferId, Vec<Reader>>,
    candidates: &[BufferId],
) -> BTreeSet<BufferId> {
    let is_half = matches!(precision, Precision::F16 | Precision::Bf16);
    let may_be_narrow = |&it: &BufferId| is_half && rounding::may_be_narrow(schedule, it, &readers[it]);
    candidates.iter().copied().filter(may_be_narrow).collect()
}

/// Those of the caller's 16-bit inputs and outputs that kernels can address as they are.
fn narrow_arrays(
    context: &Context,
    readers: &Arena<BufferId, Vec<Reader>>,
    plain: &BTreeSet<NestId>,
) -> BTreeSet<BufferId> {
    let nests = &context.schedule.nests;
    let wide = nests.nests.iter().filter(|(id, nest)| nest.list_reduction().is_some() || plain.contains(id));
    let wide = BTreeSet::from_iter(wide.flat_map(|(_, nest)| &nest.writes).map(|write| write.target.buffer));
    let suits = |&buffer: &BufferId| {
        let can_read = |it: &Reader| !plain.contains(&it.nest) && rounding::can_read_narrow(nests, it);
        is_addressable(nests, buffer, &readers[buffer])
            && !wide.contains(&buffer)
            && readers[buffer].iter().all(can_read)
    };
    context.request.narrow_arrays.iter().copied().filter(suits).collect()
}

/// Eight 16-bit numbers are what one copy moves. The kernels of matrix steps take tensors of any shape.
fn is_addressable(nests: &Nests, buffer: BufferId, readers: &[Reader]) -> bool {
    let shape = &nests.buffers[buffer].ty.shape;
    let writers = nests.nests.values().filter(|nest| nest.writes.iter().any(|it| it.target.buffer == buffer));
    let mut users = writers.chain(readers.iter().map(|reader| &nests.nests[reader.nest]));
    shape.rows() == 1 && shape.width().is_multiple_of(8) || users.all(|nest| nest.matrix_step().is_some())
}

/// The buffers of rows that one stage fills for later ones, and that no `plain` nest touches.
fn candidates(
    schedule: &Schedule,
    readers: &Arena<BufferId, Vec<Reader>>,
    plain: &BTreeSet<NestId>,
) -> Vec<BufferId> {
    let (nests, constant) = (&schedule.nests, schedule.nests.constant_buffers());
    let writers =
        nests.nests.iter().filter(|(id, nest)| nest.list_reduction().is_none() && !plain.contains(id));
    let written = writers.flat_map(|(_, nest)| &nest.writes).map(|write| write.target.buffer);
    let suits = |&buffer: &BufferId| {
        matches!(nests.buffers[buffer].kind, BufferKind::Temporary | BufferKind::Export)
            && schedule.rings[buffer].is_none()
            && !constant[buffer]
            && readers[buffer].iter().all(|reader| !plain.contains(&reader.nest))
            && is_addressable(nests, buffer, &readers[buffer])
    };
    written.filter(suits).collect()
}
