//! The linear generator, which runs a scan parallel over time if its carries are updated elementwise and linearly.
//!
//! It rewrites such a recurrence into the scans themselves, and parallel work before and after them.
//!
//! A carry in f32 is *linear* if each element becomes `a·h + b`: between its read and its next value lie only sums,
//! differences, and products, quotients and selects by values that no carry affects. A carry that another feeds gets a
//! later scan of its own. A thread owns one element for one chunk of time, and loads up to eight steps ahead. The number
//! of chunks is chosen at launch to fill the GPU, so their workspace has a fixed size.
//!
//! | Kernel | Does |
//! |---|---|
//! | summarise | runs the cell on `slope·h + offset` for an unknown `h`, with the slope in f64 |
//! | link | goes from chunk to chunk, one thread for each element, to find where each starts |
//! | scan | runs the cell as written from there, and stores the results; a single chunk needs only this |
//!
//! `link` trusts a summary only if the result is finite and is not what remains of two huge terms. Otherwise it takes
//! that chunk's steps one by one, so overflow, infinities and NaN cost time but behave as in the plain loop.
//!
//! Only `Strategy::Auto` takes this way, when it is estimated to be the fastest for 2,048 steps. What passes between the
//! stages is stored for every step, so it is declined if that would be over 32 times the call's largest array.

mod cost;
mod kernels;
mod steps;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::DType;
use wavefold_ir::nests::{LinearScan, Nest, Node};
use wavefold_ir::schedule::{Member, Separated, Stage, Wavefront};

use self::kernels::{THREADS, Writer};
use self::steps::MOST_AHEAD;
use crate::context::Context;
use crate::emit::PlanBuilder;
use crate::generator::{Candidate, Generator, Rewrite};
use crate::plan::{Formula, Layout};
use crate::request::Strategy;

/// Chunks are added until there are this many threads.
const THREADS_PER_SM: usize = 2048;
/// A scan of no more steps is done before two further launches would be.
const LONGEST_WHOLE: usize = 64;

pub(crate) struct Linear;

struct Scan {
    member: Member,
    scan: LinearScan,
}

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
        let Separated { schedule, stages, scans } = context.schedule.separate(position)?;
        scans.iter().all(|scan| suits(&schedule.nests.nests[scan.nest], scan)).then_some(())?;
        let members = schedule.run[stages.clone()].iter().flat_map(Stage::members);
        let claims = members.filter_map(|member| {
            let scan = scans.iter().find(|scan| scan.nest == member.nest)?.clone();
            Some((member.nest, Rc::new(Scan { member: member.clone(), scan }) as _))
        });
        Some(Rewrite {
            name: "parallel over time",
            claims: claims.collect(),
            schedule: schedule.into(),
            stages,
            exposed_traffic: 1.0,
            judged_length: Some(cost::JUDGED_LENGTH),
        })
    }
}

/// Summaries are of f32, and a state that is not yet known cannot be checked.
fn suits(nest: &Nest, scan: &LinearScan) -> bool {
    scan.carries.iter().all(|carry| nest.cell[carry.read].dtype == DType::F32)
        && !nest.cell.values().any(Node::can_fail)
}

impl Candidate for Scan {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        Some(cost::estimate_us(context, &self.member, &self.scan))
    }

    fn layout(&self) -> Layout {
        Layout { generator: Linear.name(), ..Layout::default() }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        let (Self { member, scan }, context) = (self, plan.context);
        let nest = &context.schedule.nests.nests[scan.nest];
        // The workspace has room for this many elements times chunks.
        let most_threads = context.request.target.sm_count * THREADS_PER_SM;
        let writer = Writer::new(plan, member, scan, most_threads);
        let kernels = [writer.summarise(plan), writer.link(plan), writer.replay(plan)];

        let length = Formula::from(nest.axes[scan.time].extent);
        let points = Formula::product(member.free_axes().map(|axis| nest.axes[axis].extent));
        let elements = points * nest.cell[scan.carries[0].read].shape.elements();
        // Each chunk is walked twice and the chunks once, which is shortest at this root.
        let wanted = (Formula::from(most_threads) / &elements).min((&length * 2).root());
        // Two chunks would only run one after the other.
        let wanted = length.greater(LONGEST_WHOLE).select(wanted.greater(2).select(&wanted, 1), 1);
        let steps = plan.define(length.div_ceil(wanted).div_ceil(MOST_AHEAD) * MOST_AHEAD);
        let chunks = plan.define(length.div_ceil(&steps));
        let integers = [vec![steps, chunks.clone()], plan.loop_indices()].concat();

        plan.note("linear, so parallel over chunks of time; one chunk needs only the last of:");
        // Nothing follows the last chunk, so it needs no summary.
        for (kernel, copies) in kernels.into_iter().zip([&chunks - 1, chunks.greater(1), chunks]) {
            plan.launch(kernel, (&elements * copies).div_ceil(THREADS), integers.clone());
            plan.list_kernel(kernel);
        }
    }
}

impl fmt::Display for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a thread for each element and chunk of steps")
    }
}
