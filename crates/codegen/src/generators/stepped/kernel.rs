//! Writes the kernel for some tasks, which share its blocks.

use wavefold_ir::{Op, join};

use super::cuts::Cuts;
use super::grid::{self, Block, Share, Start};
use super::operands::Operands;
use super::tasks::{Target, Task, Threads};
use super::variant::THREADS;
use super::writer::Writer;
use crate::cell::lanes;
use crate::context::Context;
use crate::cuda::{Blocks, Expr, KernelId, Role};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::storage::ScratchId;

/// The bytes per row of the longest span that the prelude stages.
const SPAN_BYTES: usize = 256;

pub(super) fn write(
    plan: &mut PlanBuilder,
    members: &[Cuts],
    operands: &Operands,
    tasks: &[Task],
    clock: Option<ScratchId>,
) -> (KernelId, Vec<Share>) {
    let cuts_of = |task: &Task| task.cuts_among(members);
    let (role, about) = describe(plan.context, tasks, &cuts_of);
    let shared_bytes = tasks.iter().map(|task| match task.threads {
        Threads::Tiles(rows) => rows * SPAN_BYTES,
        Threads::Warpgroups(tiling) => {
            tiling.shared_bytes(&plan.context.request.target, &task.matmuls(plan.context, cuts_of(task)))
        }
        _ => 0,
    });
    let blocks = Blocks {
        shared_bytes: shared_bytes.max().unwrap_or(0),
        overlaps: plan.context.request.target.overlaps_launches(),
        ..Blocks::of(if let Threads::Warpgroups(tiling) = tasks[0].threads {
            tiling.threads()
        } else {
            THREADS
        })
    };

    let (shares, mut code) = (
        Vec::from_iter(tasks.iter().map(|task| task.share(&plan.context.schedule.nests))),
        KernelBuilder::new(plan),
    );
    code.describe_ownership(&grid::ownership(
        &shares,
        tasks.iter().map(|task| task.threads.ownership()).collect(),
    ));
    grid::divide(&mut code, &shares, clock, Start::Alone, |code, index, Block { mut point, part, parts }| {
        let (task, cuts) = (&tasks[index], cuts_of(&tasks[index]));
        split_index(code, cuts.nest, &cuts.rows, Expr::row() / task.tensor_rows, &mut point);
        let count = code.points(cuts.nest, &cuts.rows) * task.tensor_rows;
        Writer { cuts, operands, task, point, count }.write(code, part, parts);
    });
    (code.finish("step", about, role, blocks), shares)
}

fn describe<'c>(
    context: &Context,
    tasks: &[Task],
    cuts_of: &dyn Fn(&Task) -> &'c Cuts<'c>,
) -> (Role, String) {
    let (mut multiplies, mut computes, mut names) = (false, false, Vec::new());
    for (task, cuts) in tasks.iter().filter(|task| task.ahead == 0).map(|task| (task, cuts_of(task))) {
        for lane in task.lanes(cuts).into_iter().filter(|lane| !task.finds_stored(cuts, lane.node)) {
            multiplies |= cuts.nest.cell[lane.node].op() == Some(&Op::MatMul);
            computes |= cuts.nest.cell[lane.node].op().is_some_and(Op::is_elementwise);
        }
        for output in &task.outputs {
            let node = if let Target::Cut(node) = output.target { node } else { output.lane.node };
            names.extend(Some(lanes::name(context, cuts.nest, node)).filter(|name| !names.contains(name)));
        }
    }
    let gathers = tasks
        .iter()
        .flat_map(|task| &task.outputs)
        .all(|output| matches!(output.target, Target::Operand(_) | Target::PreTiled));
    let (role, how) = match (multiplies, computes) {
        (true, true) => (Role::Fused, "Multiplies, and from the matmuls computes"),
        (true, false) => (Role::Product, "Multiplies to get"),
        (false, false) if gathers => (Role::Gather, "Gathers"),
        (false, _) => (Role::Elementwise, "Computes"),
    };
    (role, format!("{how} {}.", join(names, ", ")))
}
