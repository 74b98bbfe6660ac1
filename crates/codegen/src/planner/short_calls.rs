//! The third pass: gives a resident recurrence a second way to run, for calls too short to repay loading its weights.
//!
//! A plan is made for a typical length, and a new length never compiles. So both ways are in the plan, and each call
//! takes one of them by its length.

use wavefold_ir::Extent;

use super::ranking::{GENERATORS, Ranking};
use super::select::{Choice, Selected, ShortWay, choices};
use crate::context::Context;
use crate::hardware::costs::SECOND_WAY_US;
use crate::request::Strategy;

/// The lengths beyond 1 at which the two ways are compared.
const LENGTHS: [usize; 9] = [2, 3, 4, 6, 8, 12, 16, 24, 32];

pub(super) fn add_ways_for_short_calls(context: &Context, stages: &mut [Selected]) {
    if context.request.strategy == Strategy::Auto && !context.request.is_step_by_step {
        choices(stages).into_iter().for_each(|choice| choice.for_short_calls = short_way(context, choice));
    }
}

fn short_way(context: &Context, Choice { wavefront, entry: usual, .. }: &Choice) -> Option<ShortWay> {
    let first = &wavefront.members[0];
    let length = context.schedule.nests.nests[first.nest].axes[first.sweep?].extent;
    let is_in_place = context.buffers.overwriters().any(|nest| wavefront.member(nest).is_some());
    (usual.candidate.layout().is_resident && matches!(length, Extent::Named(_)) && !is_in_place)
        .then_some(())?;

    let one_step = context.at_length(1);
    let others = GENERATORS.iter().copied().filter(|other| other.name() != usual.generator.name());
    // The neighbours and the buffers are settled, for both ways alike.
    let ranking = Ranking::among(others, &one_step, wavefront, |it| {
        it.encloses().is_empty() && !it.needs_plain_buffers()
    });
    let entry = ranking.entries.into_iter().next()?;
    (entry.us + SECOND_WAY_US < usual.candidate.estimate_us(&one_step)?).then_some(())?;
    let wins = |&length: &usize| {
        let context = context.at_length(length);
        let both = entry.candidate.estimate_us(&context).zip(usual.candidate.estimate_us(&context));
        both.is_some_and(|(short_us, usual_us)| short_us < usual_us)
    };
    let longest = LENGTHS.into_iter().take_while(wins).last().unwrap_or(1);
    Some(ShortWay { entry, length, longest })
}
