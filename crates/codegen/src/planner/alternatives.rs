//! Chooses between a schedule and its alternatives, by the estimates of all their stages.

use std::sync::Arc;

use wavefold_ir::Sizes;
use wavefold_ir::schedule::Schedule;

use super::memory::apart_us;
use super::ranking::slower;
use super::rewrite::{Decisions, rewrite_stages};
use super::select::{Selected, choices};
use super::settle::select_and_assign_buffers;
use crate::context::{Context, Ranges, is_long_call};
use crate::generator::is_recurrent;
use crate::matrix::reason_against_chunks;
use crate::plan::{Layout, Rejection};
use crate::request::Request;

/// A schedule with what is to run each stage of a call.
pub(super) struct Selection {
    pub context: Context,
    pub decisions: Decisions,
    pub run: Vec<Selected>,
}

impl Selection {
    fn new(context: Context) -> Result<Self, String> {
        let (context, decisions) = rewrite_stages(context);
        let (context, run) = select_and_assign_buffers(context, &decisions)?;
        Ok(Self { context, decisions, run })
    }

    /// With the memory between its stages, which is not the same in another schedule.
    fn us(&self, stages: &[Selected]) -> f64 {
        let each = stages.iter().map(|stage| match stage {
            Selected::Chosen(choice) if is_recurrent(&choice.wavefront) => choice.entry.us,
            Selected::Chosen(choice) => choice.entry.us + apart_us(&self.context, &choice.wavefront),
            Selected::Enclosed => 0.0,
            Selected::Loop { extent, body } => extent.get(&self.context.sizes) as f64 * self.us(body),
        });
        each.sum()
    }
}

/// The context of the schedule that the favourite plan is made of. The ranks of a request are among its ways.
pub(super) fn favourite(
    schedule: &Arc<Schedule>,
    ranges: &Ranges,
    request: &Request,
    sizes: &Sizes,
) -> Favourite {
    let plain = Context::new(schedule, ranges, request, sizes);
    if !is_long_call(schedule, &plain.sizes) {
        return Favourite { context: plain, selection: None, reason: None };
    }
    let selected = |context: Context| {
        let best = Context { request: Request { rank: 0, ..request.clone() }, ..context.clone() };
        Selection::new(best).map(|selection| (selection.us(&selection.run), context, selection))
    };
    let alternatives = schedule.alternatives.iter().map(|alternative| {
        let context = Context::new(alternative, &ranges.of(&alternative.nests), request, sizes);
        selected(Context { sizes: plain.sizes.clone(), ..context })
    });
    let fastest = alternatives.reduce(|a, b| match (&a, &b) {
        (Ok((a_us, ..)), Ok((b_us, ..))) if b_us < a_us => b,
        (Err(_), _) => b,
        _ => a,
    });
    let (winner, reason) = match (fastest.expect("a long call has some"), selected(plain.clone())) {
        (Ok(other), Ok(own)) if own.0 <= other.0 => {
            let reason = slower(other.0, own.0);
            (Some(own), Some(reason))
        }
        (Ok(other), _) => (Some(other), None),
        (Err(reason), own) => (own.ok(), Some(reason)),
    };
    match winner {
        Some((_, context, selection)) => Favourite { context, selection: Some(selection), reason },
        None => Favourite { context: plain, selection: None, reason },
    }
}

pub(super) struct Favourite {
    pub context: Context,
    /// At rank 0, if it had to be made to compare.
    selection: Option<Selection>,
    /// Why it is no alternative.
    reason: Option<String>,
}

impl Favourite {
    /// At the rank that is asked for.
    pub fn selection(self) -> Result<Selection, String> {
        let Self { context, selection, reason } = self;
        let lacks_alternatives = selection.is_none() && context.schedule.alternatives.is_empty();
        let mut selection =
            selection.filter(|_| context.request.rank == 0).map_or_else(|| Selection::new(context), Ok)?;
        for choice in choices(&mut selection.run).into_iter().filter(|choice| is_recurrent(&choice.wavefront))
        {
            // Other generators run the matrices that are images or memories.
            let is_tile_kernel = choice.entry.candidate.layout().generator == Layout::TILE;
            let untried = || reason_against_chunks(&selection.context, &choice.wavefront);
            let reason = if lacks_alternatives && is_tile_kernel { untried() } else { reason.clone() };
            choice.rejections.extend(reason.map(|reason| Rejection {
                way: Rejection::IN_CHUNKS,
                reason,
                is_refusal: false,
            }));
        }
        Ok(selection)
    }
}
