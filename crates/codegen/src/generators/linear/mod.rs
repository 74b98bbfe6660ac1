//! The linear generator, which runs a scan parallel over time if its carries are updated linearly.
//!
//! It rewrites such a recurrence into the scans themselves, and parallel work before and after them.
//!
//! Carries in f32 are *linear* if they become `A·h + b`: between their reads and their next values lie only sums, moves,
//! and products, quotients and selects by values that no carry affects. A carry that others feed without being fed back
//! gets a later scan of its own. Up to 32 numbers of the state may affect each other, as those of a filter do. A thread
//! owns such a set for one chunk of time, and loads up to eight steps ahead. The number of chunks is chosen at launch to
//! fill the GPU, so their workspace has a fixed size.
//!
//! | Kernel | Does |
//! |---|---|
//! | summarise | runs the cell on `slope·h + offset` for an unknown `h`, with a thread for each column of `A` and the slope in f64 |
//! | link | goes from chunk to chunk, one thread for each set, to find where each starts |
//! | scan | runs the cell as written from there, and stores the results; a single chunk needs only this |
//! | add_totals | finishes the carries that only add something up, as the gradient of a weight does |
//!
//! `link` trusts a summary only if the result is finite and is not what remains of two huge terms. Otherwise it takes
//! that chunk's steps one by one, so overflow, infinities and NaN cost time but behave as in the plain loop.
//!
//! Only `Strategy::Auto` takes this way, when it is estimated to be the fastest for 4,096 steps, or for fewer if more than
//! 8 numbers are coupled. What passes between the stages is stored for every step, so it is declined if that would be
//! over 32 times the call's largest array.

mod cost;
mod kernels;
mod places;
mod scalars;
mod scan;
mod steps;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::schedule::{Separated, Stage, Wavefront};

use self::kernels::{WARP, Writer};
use self::scan::{MOST_AHEAD, MOST_COUPLED, Scan};
use crate::context::{Context, points};
use crate::emit::PlanBuilder;
use crate::generator::{Candidate, Generator, Rewrite};
use crate::plan::{Formula, Layout};
use crate::request::Strategy;

/// With fewer, a block is one warp, so that the chunks spread over more multiprocessors.
const MANY_ELEMENTS: usize = 1024;
/// Formulas have only whole numbers, so a fraction is given in these parts.
const PARTS: usize = 64;
/// A scan of no more steps is done before two further launches would be.
const LONGEST_WHOLE: usize = 64;

pub(crate) struct Linear;

impl Generator for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn manner(&self) -> &'static str {
        "parallel over time, since it is linear in its state"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[include_str!("linear.cuh")]
    }

    fn rewrite(&self, context: &Context, _: &Wavefront, position: usize) -> Option<Rewrite> {
        (context.request.strategy == Strategy::Auto).then_some(())?;
        let Separated { schedule, stages, scans } = context.schedule.separate(position, MOST_COUPLED)?;
        let members = schedule.run[stages.clone()].iter().flat_map(Stage::members);
        let members = members.filter(|member| scans.contains(&member.nest));
        let scans = members.map(|member| Scan::new(&schedule.nests, member)).collect::<Option<Vec<_>>>()?;
        let judged_length = scans.iter().map(Scan::columns).max().map(cost::judged_length);
        Some(Rewrite {
            name: "parallel over time",
            claims: scans.into_iter().map(|scan| (scan.tile.step.member.nest, Rc::new(scan) as _)).collect(),
            schedule: schedule.into(),
            stages,
            exposed_traffic: 1.0,
            judged_length,
        })
    }
}

impl Candidate for Scan {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        Some(cost::estimate_us(context, self))
    }

    fn layout(&self) -> Layout {
        Layout { generator: Linear.name(), ..Layout::default() }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        let (member, slots) = (&self.tile.step.member, self.slots(plan.context));
        let nest = &plan.context.schedule.nests.nests[member.nest];
        let rows = points(member.free_axes().map(|axis| &nest.axes[axis].extent), &plan.context.sizes);
        let threads =
            if rows.saturating_mul(self.unrolled.elements) < MANY_ELEMENTS { WARP } else { 4 * WARP };
        let writer = Writer::new(plan, self, slots, threads);

        let length = Formula::from(nest.axes[self.time()].extent);
        let elements =
            Formula::product(member.free_axes().map(|axis| nest.axes[axis].extent)) * self.unrolled.elements;
        let balance = (cost::balance(self) * PARTS as f64).ceil() as usize;
        let wanted = (Formula::from(slots) / &elements).min((&length * balance / PARTS).root());
        // Two chunks would only run one after the other.
        let wanted = length.greater(LONGEST_WHOLE).select(wanted.greater(2).select(&wanted, 1), 1);
        let steps = plan.define(length.div_ceil(wanted).div_ceil(MOST_AHEAD) * MOST_AHEAD);
        let chunks = plan.define(length.div_ceil(&steps));
        let integers = [vec![steps, chunks.clone()], plan.loop_indices()].concat();

        let mut launches = Vec::new();
        if !self.coupled.is_empty() {
            // Nothing follows the last chunk, so it needs no summary.
            launches.push((writer.summarise(plan), (&chunks - 1) * self.columns()));
            launches.push((writer.link(plan), chunks.greater(1)));
        }
        launches.push((writer.scan(plan), chunks.clone()));
        if !self.totals.is_empty() {
            launches.push((writer.add_totals(plan), chunks.greater(1) * WARP));
        }
        plan.note("linear, so parallel over chunks of time; one chunk needs only the scan:");
        for (kernel, copies) in launches {
            plan.launch(kernel, (&elements * copies).div_ceil(threads), integers.clone());
            plan.list_kernel(kernel);
        }
    }
}

impl fmt::Display for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.columns() {
            1 => write!(f, "a thread for each element and chunk of steps"),
            count => write!(f, "a thread for each {count} coupled elements and chunk of steps"),
        }
    }
}
