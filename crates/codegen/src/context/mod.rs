//! All that a generator may read.

mod buffers;
mod division;
mod integers;
mod intervals;
mod ranges;
mod sizes;

use std::rc::Rc;
use std::sync::Arc;

pub(crate) use buffers::BufferAssignment;
pub(crate) use integers::reduction_beyond_f32;
pub use ranges::Ranges;
pub use sizes::typical_sizes;
pub(crate) use sizes::{FEWEST_STEPS, is_long_call, points};
use wavefold_ir::nests::BufferId;
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, Precision, Sizes};

use crate::request::{Request, Strategy};

/// A schedule, with what is asked of it and what is known about it.
#[derive(Clone)]
pub(crate) struct Context {
    pub schedule: Arc<Schedule>,
    pub ranges: Rc<Ranges>,
    pub request: Request,
    /// The sizes to tune for. What is emitted must run at any.
    pub sizes: Sizes,
    /// Whether each buffer follows from the weights alone.
    pub constant: Arena<BufferId, bool>,
    pub buffers: BufferAssignment,
    /// False for the work that computes weights, which comes before they are packed.
    pub weights_are_ready: bool,
    /// Whether quotients in f32 must be rounded correctly.
    pub divides_exactly: bool,
}

impl Context {
    /// For calls like one with these sizes. Its sums take their own views, which only a GPU can load through.
    pub fn new(schedule: &Arc<Schedule>, ranges: &Ranges, request: &Request, sizes: &Sizes) -> Self {
        let given = Self::as_given(schedule, ranges, request, sizes);
        schedule.with_views_in_sums().map(|it| given.rewritten(&it.into())).unwrap_or(given)
    }

    fn as_given(schedule: &Arc<Schedule>, ranges: &Ranges, request: &Request, sizes: &Sizes) -> Self {
        Self {
            schedule: schedule.clone(),
            ranges: ranges.clone().into(),
            request: request.clone(),
            sizes: if request.is_step_by_step {
                sizes::for_any_call(schedule)
            } else {
                typical_sizes(schedule, sizes)
            },
            constant: schedule.nests.constant_buffers(),
            buffers: BufferAssignment::default(),
            weights_are_ready: true,
            divides_exactly: division::must_be_exact(&schedule.nests),
        }
    }

    /// For a schedule that was derived from this one's. Its new buffers are filled by each call.
    pub fn rewritten(&self, schedule: &Arc<Schedule>) -> Self {
        Self {
            schedule: schedule.clone(),
            ranges: self.ranges.of(&schedule.nests).into(),
            constant: schedule.nests.buffers.ids().map(|id| self.constant.get(id) == Some(&true)).collect(),
            ..self.clone()
        }
    }

    /// With this length for every recurrence.
    pub fn at_length(&self, length: usize) -> Self {
        Self { sizes: sizes::with_lengths(&self.schedule, &self.sizes, length), ..self.clone() }
    }

    /// For the work that computes weights. That is done once, so it may as well be exact.
    pub fn for_weights(&self) -> Self {
        let request = Request {
            precision: Precision::F32,
            strategy: Strategy::Stepped,
            rank: 0,
            ..self.request.clone()
        };
        Self { request, weights_are_ready: false, ..self.clone() }
    }
}
