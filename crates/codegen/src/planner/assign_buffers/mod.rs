//! Buffer assignment, which shrinks the buffers that one stage fills for later ones. They are most of a gradient's memory.
//!
//! What a buffer is used for decides. One that repeats an output lies in that output. One that only feeds matmuls,
//! or that a backward pass uses smoothly, holds 16-bit numbers. One that a recurrence reads once at each point lies
//! where that recurrence stores its results.
//!
//! State stays f32, as does anything that a backward pass compares, divides by or exponentiates. An LSTM in f16 then
//! saves 14 bytes for each unit and step.

mod rounding;

use std::collections::BTreeSet;

use wavefold_ir::nests::{Buffer, BufferId, BufferKind, NestId, Reader};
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
    let mut aliases = Aliases::default();
    aliases.share_outputs(nests, &candidates);
    candidates.retain(|&buffer| aliases.get(buffer).is_none());

    let is_half = matches!(context.request.precision, Precision::F16 | Precision::Bf16);
    let may_be_narrow =
        |&buffer: &BufferId| is_half && rounding::may_be_narrow(nests, buffer, &readers[buffer]);
    let narrow = BTreeSet::from_iter(candidates.iter().copied().filter(may_be_narrow));
    let are_alike = |buffer, host| narrow.contains(&buffer) == narrow.contains(&host);
    for member in schedule.run.iter().flat_map(|stage| stage.members()) {
        if member.sweep.is_some() && !restrictions.unsafe_in_place.contains(&member.nest) {
            aliases.overwrite_in_place(nests, member.nest, &candidates, are_alike);
        }
    }
    BufferAssignment { narrow, aliases }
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
        let Buffer { kind, ty, .. } = &nests.buffers[buffer];
        matches!(kind, BufferKind::Temporary | BufferKind::Export)
            && schedule.rings[buffer].is_none()
            && !constant[buffer]
            && readers[buffer].iter().all(|reader| !plain.contains(&reader.nest))
            && ty.shape.rows() == 1
            // Eight 16-bit numbers are what one copy moves.
            && ty.shape.width().is_multiple_of(8)
    };
    written.filter(suits).collect()
}
