//! Buffer assignment, which shrinks the buffers that one stage fills for later ones. They are most of a gradient's memory.
//!
//! What a buffer is used for decides. One that repeats an output lies in that output. One that only feeds products,
//! or that a backward pass uses smoothly, holds 16-bit numbers. One that a recurrence reads once at each point lies
//! where that recurrence stores its results.

mod kept;
mod reuse;
mod rounding;

use std::collections::BTreeSet;

use wavefold_ir::Precision;
use wavefold_ir::nests::NestId;

use self::kept::kept_buffers;
use crate::context::{BufferAssignment, Context};

/// What the candidates that run some nests cannot do.
#[derive(Default)]
pub(super) struct Restrictions {
    /// These can address only f32, in buffers that have memory of their own.
    pub plain: BTreeSet<NestId>,
    /// These may read a number again after they have stored a result, so they must not overwrite what they read.
    pub unsafe_in_place: BTreeSet<NestId>,
}

/// The assignment that takes the least memory.
pub(super) fn assign_buffers(context: &Context, restrictions: &Restrictions) -> BufferAssignment {
    let (schedule, nests) = (&*context.schedule, &context.schedule.nests);
    let mut kept = kept_buffers(schedule);
    kept.retain(|it| {
        it.readers.iter().chain([&it.writer]).all(|(nest, _)| !restrictions.plain.contains(nest))
    });
    let mut buffers = BufferAssignment::default();
    buffers.aliases.extend(kept.iter().filter_map(|it| Some((it.buffer, reuse::in_output(nests, it)?))));
    kept.retain(|it| !buffers.aliases.contains_key(&it.buffer));
    if matches!(context.request.precision, Precision::F16 | Precision::Bf16) {
        buffers
            .narrow
            .extend(kept.iter().filter(|it| rounding::may_be_narrow(nests, it)).map(|it| it.buffer));
    }
    for member in schedule.run.iter().flat_map(|stage| stage.members()) {
        if member.sweep.is_some() && !restrictions.unsafe_in_place.contains(&member.nest) {
            let aliases = reuse::in_place(nests, member.nest, &kept, &buffers);
            buffers.aliases.extend(aliases);
        }
    }
    buffers
}
