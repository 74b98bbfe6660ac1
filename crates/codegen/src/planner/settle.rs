//! The second pass: selects candidates and assigns buffers, each of which depends on the other, until they agree.
//!
//! Layouts depend on which buffers hold 16-bit numbers. Whether a nest can address those, or may overwrite what it
//! reads, shows only once its candidate is chosen. So this starts from the smallest assignment, and takes back whatever
//! the chosen candidates cannot work with. The restrictions only grow, so it ends.

use wavefold_ir::nests::NestId;

use super::assign_buffers::{Restrictions, assign_buffers};
use super::rewrite::Decisions;
use super::select::{Choice, Selected, choices, select};
use crate::context::Context;

/// The context with its buffers assigned, and what runs each stage of a call in it.
pub(super) fn select_and_assign_buffers(
    mut context: Context,
    decisions: &Decisions,
) -> Result<(Context, Vec<Selected>), String> {
    let mut restrictions = Restrictions::default();
    context.buffers = assign_buffers(&context, &restrictions);
    loop {
        let mut selected = select(&context, &context.schedule.run, decisions)?;
        let choices = choices(&mut selected);
        restrictions.plain.extend(choices.iter().flat_map(|choice| plain_nests(choice)));
        let mut buffers = assign_buffers(&context, &restrictions);
        // Layouts for buffers that are about to change say nothing of what is safe.
        if buffers == context.buffers {
            let is_safe = |nest| choices.iter().any(|it| it.entry.candidate.is_safe_in_place(&context, nest));
            restrictions.unsafe_in_place.extend(buffers.overwriters().filter(|&nest| !is_safe(nest)));
            buffers = assign_buffers(&context, &restrictions);
        }
        if buffers == context.buffers {
            return Ok((context, selected));
        }
        context.buffers = buffers;
    }
}

fn plain_nests(choice: &Choice) -> impl Iterator<Item = NestId> {
    let (own, candidate) =
        (choice.wavefront.members.iter().map(|member| member.nest), &choice.entry.candidate);
    own.chain(candidate.encloses().iter().copied()).filter(|_| candidate.needs_plain_buffers())
}
