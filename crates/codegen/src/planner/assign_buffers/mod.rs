//! Buffer assignment. What a gradient keeps between its passes is most of its memory, so some of those buffers hold
//! 16-bit numbers, and some lie inside others.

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
    let mut kept = if nests.is_gradient { kept_buffers(schedule) } else { Vec::new() };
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
