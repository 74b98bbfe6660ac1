//! The planner's rankings as tuners, tests and the fitting of costs see them.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use wavefold_ir::Sizes;
use wavefold_ir::schedule::{Schedule, Stage};

use super::alternatives::favourite;
use super::ranking::Entry;
use super::rewrite::{self, Decisions};
use super::select::{is_tuned, rank_stages};
use crate::context::{Context, Ranges};
use crate::hardware::ResidentCosts;
use crate::plan::Layout;
use crate::request::Request;

/// One way to run a recurrence. It displays as its shape, in one line.
pub struct Ranked {
    context: Rc<Context>,
    entry: Entry,
}

/// For each stage that is more than plain parallel work, the ways that [`Request::rank`] chooses among, in order.
pub fn rankings(
    schedule: &Arc<Schedule>,
    ranges: &Ranges,
    request: &Request,
    sizes: &Sizes,
) -> Vec<Vec<Ranked>> {
    let context = Rc::new(favourite(schedule, ranges, request, sizes).context);
    let schedule = &context.schedule;
    let stages = schedule.run.iter().zip(rank_stages(&context, &schedule.run, &Decisions::default()));
    let each = stages.enumerate().filter_map(|(position, stage)| {
        let (Stage::Wavefront(wavefront), Some(mut ranking)) = stage else { return None };
        is_tuned(wavefront, &ranking).then_some(())?;
        rewrite::enter(&context, wavefront, rewrite::offers(&context, wavefront, position), &mut ranking);
        Some(ranking.entries.into_iter().map(|entry| Ranked { context: context.clone(), entry }).collect())
    });
    each.collect()
}

impl Ranked {
    /// The facts that a plan of this rank would have.
    pub fn layout(&self) -> Layout {
        Layout { is_rewritten: self.entry.rewritten.is_some(), ..self.entry.candidate.layout() }
    }

    /// What it is ranked by: the time that the cost model expects at the plan's typical sizes, and the charge for any
    /// memory that it adds. A scan parallel over time is scaled to how it would compare at a longer length.
    pub fn estimate_us(&self) -> f64 {
        self.entry.us
    }

    /// What it would expect of the very same layout at another length, with other constants. None for a way that
    /// rewrites its stage.
    pub fn estimate_us_with(&self, costs: &ResidentCosts, length: usize) -> Option<f64> {
        self.entry.rewritten.is_none().then_some(())?;
        let mut context = self.context.at_length(length);
        context.request.target.resident_costs = *costs;
        self.entry.candidate.estimate_us(&context)
    }
}

impl fmt::Display for Ranked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Entry { generator, candidate, rewritten, .. } = &self.entry;
        rewritten.iter().try_for_each(|it| write!(f, "{}, ", it.rewrite.name))?;
        write!(f, "{}: {candidate}", generator.name())
    }
}
