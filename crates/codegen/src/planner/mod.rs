//! The planner: a short list of passes that choose among what the generators offer.

mod alternatives;
mod assign_buffers;
mod emit;
mod memory;
mod ranking;
mod report;
mod rewrite;
mod select;
mod settle;
mod short_calls;

use std::sync::Arc;

pub use assign_buffers::least_saved;
pub use report::{Ranked, rankings};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Sizes, Verify};

use self::alternatives::Selection;
use crate::context::Ranges;
use crate::plan::Plan;
use crate::request::Request;

/// Plans a schedule for calls like one with these sizes, or says why the strategy asked for is impossible.
pub fn plan(
    schedule: &Arc<Schedule>,
    ranges: &Ranges,
    request: &Request,
    sizes: &Sizes,
) -> Result<Plan, String> {
    let Selection { context, decisions, mut run } =
        alternatives::favourite(schedule, ranges, request, sizes).selection()?;
    short_calls::add_ways_for_short_calls(&context, &mut run);
    let prepare = select::select(&context.for_weights(), &context.schedule.prepare, &decisions)?;
    Ok(emit::emit(&context, &prepare, &run).verified_after("plan"))
}
