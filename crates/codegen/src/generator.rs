//! The interface between the generators and the planner.
//!
//! A generator looks at one wavefront of a read-only [`Context`], and offers [`Candidate`]s for running it. The
//! planner ranks those of all generators by their estimates, and has the winner emit its kernels and launches through
//! a [`PlanBuilder`]. A generator whose algorithm needs the work in another order offers a [`Rewrite`] instead.
//!
//! A new generator is a folder in `generators`, and a line in the planner's `GENERATORS`.

use std::fmt::Display;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use wavefold_ir::nests::NestId;
use wavefold_ir::schedule::{Member, Schedule, Wavefront};

use crate::context::Context;
use crate::emit::PlanBuilder;
use crate::plan::Layout;

/// The ways in which a generator can run a wavefront, or why it cannot, in words that follow "because".
///
/// There are no ways and no reason if the strategy asks for another generator, or if no user would expect this one.
pub(crate) type Offer = Result<Vec<Rc<dyn Candidate>>, String>;

/// One kind of kernel.
pub(crate) trait Generator {
    /// What users call a stage that it runs.
    fn name(&self) -> &'static str;

    /// How it runs a loop, in plain words that follow "it runs".
    fn manner(&self) -> &'static str;

    /// The CUDA that only its kernels call.
    fn prelude(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether it runs the nests that have a [matrix step](wavefold_ir::MatrixStep). It is then asked about no others.
    fn takes_matrix_steps(&self) -> bool {
        false
    }

    /// What it can do with a wavefront as that stands.
    fn candidates(&self, _context: &Context, _wavefront: &Wavefront) -> Offer {
        Ok(Vec::new())
    }

    /// What it would rather have in place of this wavefront, which is at `position` in the schedule's `run`.
    fn rewrite(&self, _context: &Context, _wavefront: &Wavefront, _position: usize) -> Option<Rewrite> {
        None
    }

    /// Whether that is worth having even if other generators then run some of its recurrences.
    fn shares_its_rewrite(&self) -> bool {
        false
    }

    /// How it would run a recurrence that lies in a loop or that a rewrite has made, together with earlier ones.
    fn claims(&self, _context: &Context, _member: &Member) -> Option<Claims> {
        None
    }
}

/// One way to run one wavefront. It displays as its shape, in one line. Making one should be cheap.
pub(crate) trait Candidate: Display {
    /// The time of a call, leaving out the inputs and outputs that every candidate must move. None if it does not fit.
    ///
    /// The context may have other lengths or fitted constants than the one that it was made in.
    fn estimate_us(&self, context: &Context) -> Option<f64>;

    fn layout(&self) -> Layout;

    fn emit(&self, plan: &mut PlanBuilder);

    /// The nests of other stages whose work it does too.
    fn encloses(&self) -> &[NestId] {
        &[]
    }

    /// Whether every buffer that its nests address must hold its dtype in full, in memory of its own.
    fn needs_plain_buffers(&self) -> bool {
        false
    }

    /// Whether a nest reads each number that it overwrites in place only once, and before it does so.
    fn is_safe_in_place(&self, _context: &Context, _nest: NestId) -> bool {
        false
    }
}

/// A schedule in which one stage has been replaced by several, for the sake of one generator.
///
/// The planner prices the new stages and the memory between them. It counts only the ways in which that generator
/// runs all their recurrences or, if it shares its rewrite, any.
pub(crate) struct Rewrite {
    /// What users call it.
    pub name: &'static str,
    /// Nests and buffers keep their ids, and new ones follow them.
    pub schedule: Arc<Schedule>,
    /// The stages of its `run` that are new.
    pub stages: Range<usize>,
    /// New stages, or earlier ones, that only the generator knows how to run, by their first nests.
    pub claims: Vec<(NestId, Rc<dyn Candidate>)>,
    /// The part of the trip through memory between the new stages that their work does not hide.
    pub exposed_traffic: f64,
    /// If its gain grows with the length: the length at which it is compared with the others, for use at all lengths.
    pub judged_length: Option<usize>,
}

/// Recurrences that one generator runs together, in a schedule with the same stages as before.
pub(crate) struct Claims {
    pub schedule: Arc<Schedule>,
    /// The first is the one that was asked about.
    pub claims: Vec<(NestId, Rc<dyn Candidate>)>,
}

/// Whether a generator is to be asked about a wavefront.
pub(crate) fn is_meant_for(generator: &dyn Generator, context: &Context, wavefront: &Wavefront) -> bool {
    let mut nests = wavefront.members.iter().map(|member| &context.schedule.nests.nests[member.nest]);
    generator.takes_matrix_steps() == nests.any(|nest| nest.matrix_step().is_some())
}

/// Whether a wavefront takes steps, rather than being parallel work.
pub(crate) fn is_recurrent(wavefront: &Wavefront) -> bool {
    wavefront.members.iter().any(|member| member.sweep.is_some())
}
