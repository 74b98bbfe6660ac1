//! What the command line, the Python package, the benchmarks and the tests of the compiler's levels need. It has no stable interface.

use std::path::Path;

use wavefold_codegen::{Plan, Ranges, Ranked, Target};
pub use wavefold_cpu::{OpenMp, Parallel, ThreadPool};
pub use wavefold_dsl::raw;
use wavefold_ir::Sizes;
use wavefold_ir::program::{InputId, Program};
pub use wavefold_runtime::cuda::prefer_packages;
pub use wavefold_runtime::foreign::{Lent, Pass, Strided};
pub use wavefold_runtime::gpu::FOREIGN_ALIGNMENT;

pub use crate::files::{
    Pending, array_from_bytes, for_numpy, numpy_dtype, read_one, stage_arrays, write_numbers,
};
pub use crate::foreign::{Described, Hosted, Interface, Part, Prepared, SavedArray};
pub use crate::import::Imported;
pub use crate::peer::{Candidate, Job, Peer, Rules, Turn};
pub use crate::report::Subject;
use crate::run::carries::{carry, input_named};
pub use crate::run::{DeviceChoice, ModelFile, Opened, Opening};
use crate::{Array, Arrays, Device, Error, Import, Model, Options, Result, Runner, pipeline};

/// An [`Error::Argument`].
pub fn bad_argument(problem: String) -> Error {
    Error::argument(problem)
}

/// The model's verified program.
pub fn program(model: &Model) -> &Program {
    model.program()
}

/// The model with another program, which has the same inputs.
pub fn with_program(model: &Model, program: Program) -> Model {
    model.with_program(program)
}

/// The numbers of an input, if it is a weight.
pub fn weight(model: &Model, input: InputId) -> Option<&Array> {
    model.weight(input)
}

/// [`Import::open`], with what else the file showed.
pub fn import(import: &Import, path: &Path) -> Result<Imported> {
    import.read(path)
}

/// What the model's file left open, and a call would be refused for.
pub fn doubts(model: &Model) -> impl Iterator<Item = &'static str> {
    model.doubts().reasons()
}

/// The run-time sizes of a call with these inputs.
pub fn bind(model: &Model, inputs: &Arrays) -> Result<Sizes> {
    model.bind(inputs.iter().map(|(name, array)| (name, array.shape())))
}

/// Refuses inputs whose names or shapes the model does not take.
pub fn check_shapes(model: &Model, inputs: &Arrays) -> Result<()> {
    bind(model.probes().first().map_or(model, |probe| &probe.model), inputs).map(drop)
}

/// Refuses a stream that names an unknown input, or whose carries could not fit at any sizes.
pub fn check_stream(model: &Model, inputs: &[String], carries: &[(String, String)]) -> Result<()> {
    inputs.iter().try_for_each(|name| input_named(model, name).map(drop))?;
    carries.iter().try_for_each(|(input, output)| carry(model, None, input, output).map(drop))
}

/// The same model, scheduled in plain loops, to measure what its wavefronts gain.
pub fn in_loop_order(model: Model) -> Model {
    model.in_loop_order()
}

/// The model as it is rewritten to run in chunks, for the interpreter. None if it has no linear matrix state.
pub fn with_matrix_steps(model: &Model) -> Option<Model> {
    Some(model.with_program(model.separated_program()?))
}

/// Runs each recurrence in the way that the cost model ranks here, to test and calibrate that model.
pub fn with_rank(options: Options, layout_rank: usize) -> Options {
    Options { layout_rank, ..options }
}

/// For each recurrence, the ways that [`with_rank`] chooses among.
pub fn rankings(
    model: &Model,
    options: &Options,
    target: &Target,
    inputs: &Arrays,
) -> Result<Vec<Vec<Ranked>>> {
    let request = pipeline::request(model, options, target.clone());
    let schedule = model.schedule_for(&request);
    let ranges = Ranges::new(&schedule.nests, &|input| model.weight_data(input));
    Ok(wavefold_codegen::rankings(schedule, &ranges, &request, &bind(model, inputs)?))
}

/// Compiles what [`Runner::tune`] will time, which unlike the timing can be done beside other work.
pub fn compile_candidates(runner: &mut Runner, inputs: &Arrays) -> Result<()> {
    runner.compile_candidates(inputs)
}

/// The same GPU, with plans made for another. That must be no newer, and have no more shared memory.
pub fn planning_for(device: &Device, target: Target) -> Device {
    device.planning_for(target)
}

/// The generators that run the recurrences of a runner's latest plan.
pub fn generators(runner: &Runner) -> Result<Vec<&'static str>> {
    runner.with_plan(|plan| {
        plan.work().iter().filter(|work| work.is_recurrent).map(|work| work.layout.generator).collect()
    })
}

/// The plan for a call with these inputs, whose sizes are all at least 1.
pub fn plan(model: &Model, options: &Options, target: &Target, inputs: &Arrays) -> Result<Plan> {
    pipeline::plan(model, &pipeline::request(model, options, target.clone()), &bind(model, inputs)?)
}

/// The memory of an array, which is copied only if it is shared.
pub fn into_numbers(array: Array) -> Vec<f32> {
    array.into_words()
}
