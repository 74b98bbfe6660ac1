//! Groups the tasks of a wavefront into kernels, and launches those for one hyperplane after another.

use wavefold_ir::schedule::Wavefront;

use super::grid::{self, Share};
use super::hyperplane::last_step;
use super::kernel;
use super::library::Call;
use super::mapped::Division;
use super::operands::Operands;
use super::tasks::{Task, Threads, divide};
use super::variant::Variant;
use crate::cell::pre_tiled;
use crate::cuda::{Blocks, Expr, KernelId, Role};
use crate::emit::{KernelBuilder, PlanBuilder, within_limit};
use crate::generator::is_recurrent;
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

/// Longer wavefronts repeat one set of launches, so that they are no harder to record as a graph.
const MOST_UNROLLED_STEPS: usize = 256;

/// One launch of each hyperplane.
enum Part {
    Kernel(KernelId, Vec<Share>),
    Library(Call),
}

pub(super) fn emit(plan: &mut PlanBuilder, wavefront: &Wavefront, variant: Variant) {
    let clock = clock(plan, wavefront);
    let operands = match variant {
        Variant::Warpgroups(tiling) => Operands::new(plan, wavefront, tiling),
        _ => Operands::default(),
    };
    pre_tiled::convert_ahead(plan, &operands.conversions);
    let parts = parts(plan, wavefront, variant, &operands, clock);
    launch_and_list(plan, wavefront, &parts, clock);
    if let Variant::Warpgroups(_) = variant {
        plan.note(format!("  in {variant}"));
    }
}

pub(super) fn emit_mapped(plan: &mut PlanBuilder, wavefront: &Wavefront, division: &Division) {
    let clock = clock(plan, wavefront);
    let parts = division.write(plan, clock).into_iter().map(|(kernel, shares)| Part::Kernel(kernel, shares));
    launch_and_list(plan, wavefront, &Vec::from_iter(parts), clock);
    plan.note(format!("  {division}"));
}

/// Where the device counts the steps of a recurrence.
fn clock(plan: &mut PlanBuilder, wavefront: &Wavefront) -> Option<ScratchId> {
    is_recurrent(wavefront).then(|| plan.scratch(Scratch::workspace("steps done", "wf::Index*", 8)))
}

fn launch_and_list(plan: &mut PlanBuilder, wavefront: &Wavefront, parts: &[Part], clock: Option<ScratchId>) {
    let advance = clock.map(|clock| advance(plan, clock));
    launch(plan, wavefront, parts, advance);

    plan.note(if clock.is_some() { "stepped; on each hyperplane:" } else { "in parallel:" });
    for part in parts {
        match part {
            Part::Kernel(kernel, _) => plan.list_kernel(*kernel),
            Part::Library(call) => plan.note(format!("  cuBLAS: {call}")),
        }
    }
}

fn parts(
    plan: &mut PlanBuilder,
    wavefront: &Wavefront,
    variant: Variant,
    operands: &Operands,
    clock: Option<ScratchId>,
) -> Vec<Part> {
    let (cuts, tasks) = divide(plan, wavefront, variant, operands);
    let (halos, tasks): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| task.ahead > 0);

    let last_level = tasks.iter().map(|task| task.level).max().unwrap_or(0);
    let mut parts = Vec::new();
    for level in 0..=last_level {
        let calls = cuts
            .iter()
            .flat_map(|cuts| cuts.calls.iter().filter(move |call| cuts.level[call.matmul] == level));
        parts.extend(calls.cloned().map(Part::Library));
        // Warpgroups need blocks of another shape.
        let (large, tasks): (Vec<_>, Vec<_>) = (tasks.iter().filter(|task| task.level == level).cloned())
            .partition(|task| matches!(task.threads, Threads::Warpgroups(_)));
        let together = if variant == Variant::LibraryUnfused { 1 } else { tasks.len().max(1) };
        let mut launches: Vec<_> = tasks.chunks(together).map(<[_]>::to_vec).collect();
        if let Some(last) = launches.last_mut().filter(|_| level == last_level) {
            last.extend(halos.iter().cloned());
        }
        launches.extend(Some(large).filter(|tasks| !tasks.is_empty()));
        let parameters = |task: &Task| task.parameters(task.cuts_among(&cuts));
        for tasks in launches.into_iter().flat_map(|tasks| within_limit(tasks, parameters)) {
            let (kernel, shares) = kernel::write(plan, &cuts, operands, &tasks, clock);
            parts.push(Part::Kernel(kernel, shares));
        }
    }
    parts
}

/// The kernel that moves the device's count of steps on.
fn advance(plan: &mut PlanBuilder, clock: ScratchId) -> KernelId {
    let mut code = KernelBuilder::new(plan);
    let (steps, done) = (code.integer("steps"), code.storage(clock).at(0));
    code.assign(&done, steps.equals(0).select(Expr::Int(0), &done + &steps));
    code.finish(
        "advance",
        "Counts the steps of a long wavefront, or resets the count.".into(),
        Role::Elementwise,
        Blocks::of(1),
    )
}

fn launch(plan: &mut PlanBuilder, wavefront: &Wavefront, parts: &[Part], advance: Option<KernelId>) {
    let looks_ahead =
        |part: &Part| matches!(part, Part::Kernel(_, shares) if shares.iter().any(|share| share.ahead > 0));
    let first = -i64::from(parts.iter().any(looks_ahead));
    let ends = wavefront.members.iter().map(|member| last_step(&plan.context.schedule.nests, member) + 1);
    let end = ends.reduce(|a, b| a.max(b)).expect("a wavefront has members");
    let count = plan.define(end - first);
    let hyperplanes = |plan: &mut PlanBuilder, count: &Formula, is_repeated: bool| {
        plan.for_each([first.into(), count + first, 1.into()], |plan, step| {
            for part in parts {
                match part {
                    Part::Library(call) => call.launch(plan, (!is_repeated).then(|| step.clone())),
                    Part::Kernel(kernel, shares) => grid::launch(plan, *kernel, shares, &step, is_repeated),
                }
            }
        })
    };
    let Some(advance) = advance else { return hyperplanes(plan, &count, false) };
    let repeated = |plan: &mut PlanBuilder| {
        let times = count.div_ceil(MOST_UNROLLED_STEPS);
        let each = count.div_ceil(&times);
        plan.launch(advance, 1, vec![0.into()]);
        plan.repeat(times, |plan| {
            hyperplanes(plan, &each, true);
            plan.launch(advance, 1, vec![each]);
        });
    };
    plan.either(count.greater(MOST_UNROLLED_STEPS), repeated, |plan| hyperplanes(plan, &count, false));
}
