//! Why a loop that carries a matrix was not even tried in chunks.

use wavefold_ir::schedule::Wavefront;

use super::update::SIDES;
use crate::context::Context;

/// In words that follow "because". None if it carries no matrix that anyone would expect in chunks.
pub(crate) fn reason_against_chunks(context: &Context, wavefront: &Wavefront) -> Option<String> {
    let nests = wavefront.members.iter().map(|member| &context.schedule.nests.nests[member.nest]);
    let carried = nests.flat_map(|nest| nest.carries.iter().map(|carry| &nest.cell[carry.next].shape));
    let matrices = carried.filter_map(|shape| shape.0.last_chunk::<2>());
    let longest_side =
        matrices.filter(|sides| sides.iter().all(|side| side >= SIDES.start())).flatten().max()?;
    // A step is looked at only where chunks are allowed, so the last reason may hold too.
    Some(if longest_side > SIDES.end() {
        format!("its state has a side of {longest_side}, and chunks take up to {}", SIDES.end())
    } else if context.request.is_step_by_step {
        "`step_by_step` rules that out, whatever the step is".into()
    } else if !context.request.allows_chunks() {
        "that needs f16 or bf16, and a step that scales rows and adds outer products".into()
    } else {
        "its step was not recognised as scaling its rows, adding outer products and reading it".into()
    })
}
