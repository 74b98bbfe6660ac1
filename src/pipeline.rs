//! The compiler from end to end: Program, Nests, Schedule, Plan. Each pass verifies what it makes.

use std::sync::Arc;

use wavefold_codegen::{Plan, Ranges, Request, Target};
use wavefold_ir::program::Program;
use wavefold_ir::schedule::{self, Schedule};
use wavefold_ir::{Sizes, nests};

use crate::{Error, Model, Options, Result};

/// The half that knows no device. [`Model::schedule`] keeps its result.
pub(crate) fn schedule(program: &Program) -> Arc<Schedule> {
    let nests = nests::lower(program);
    Arc::new(schedule::schedule(nests))
}

/// The half for one GPU. A runner's executor takes the same steps whenever its sizes call for another plan.
pub(crate) fn plan(model: &Model, request: &Request, sizes: &Sizes) -> Result<Plan> {
    let schedule = model.schedule_for(request);
    let ranges = Ranges::new(&schedule.nests, &|input| model.weight_data(input));
    wavefold_codegen::plan(schedule, &ranges, request, sizes).map_err(Error::argument)
}

/// What the planner is asked for.
pub(crate) fn request(model: &Model, options: &Options, mut target: Target) -> Request {
    if !options.clusters {
        target.resident_clusters.clear();
    }
    Request {
        name: model.name().into(),
        target,
        precision: options.precision.to_ir(),
        strategy: options.strategy.to_codegen(),
        rank: options.layout_rank,
        is_step_by_step: options.step_by_step,
        narrow_arrays: Default::default(),
    }
}
