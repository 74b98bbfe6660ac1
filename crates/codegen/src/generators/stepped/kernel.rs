//! Writes the kernel for some tasks, which share its blocks, and the launches of it.

use wavefold_ir::{Op, join};

use super::cuts::Cuts;
use super::hyperplane::active_cells;
use super::operands::Operands;
use super::tasks::{Target, Task, Threads};
use super::variant::THREADS;
use super::writer::Writer;
use crate::cell::lanes;
use crate::context::Context;
use crate::cuda::{Blocks, Expr, KernelId, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::Formula;
use crate::storage::ScratchId;

/// The bytes per row of the longest span that the prelude stages.
const SPAN_BYTES: usize = 256;

pub(super) fn write(
    plan: &mut PlanBuilder,
    members: &[Cuts],
    operands: &Operands,
    tasks: &[Task],
    clock: Option<ScratchId>,
) -> KernelId {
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

    // `launch` passes the integers in this order.
    let mut code = KernelBuilder::new(plan);
    code.describe_ownership(&ownership(tasks));
    code.run(wf("follow_previous_launch").call(Vec::new()));
    let step = clock.map(|clock| {
        let (given, is_repeated) = (code.integer("given step"), code.integer("is repeated"));
        let done = code.storage(clock).at(0);
        code.index("step", given + is_repeated.select(done, Expr::Int(0)))
    });
    let loops: Vec<_> = tasks[0].member.bound.iter().map(|_| code.integer("loop index")).collect();
    let task_blocks: Vec<_> = tasks
        .iter()
        .map(|_| ["first cell", "blocks per cell", "end block"].map(|hint| code.integer(hint)))
        .collect();

    code.divide_blocks(task_blocks.iter().map(|[.., end]| end), |code, index, block| {
        let (task, [first_cell, per_cell, _]) = (&tasks[index], &task_blocks[index]);

        let (own, per_cell) = (code.typed("wf::u32", "own block", block), wf("u32").call(exprs![per_cell]));
        let (cell, part) =
            (code.index("cell", first_cell + &own / &per_cell), code.index("part", own % &per_cell));
        let point = locate(code, cuts_of(task), task, step.as_ref(), &loops, &cell);
        let count = code.points(cuts_of(task).nest, &cuts_of(task).rows) * task.tensor_rows;
        Writer { cuts: cuts_of(task), operands, task, point, count }.write(code, part, per_cell);
    });
    code.finish("step", about, role, blocks)
}

fn ownership(tasks: &[Task]) -> String {
    let mut sentences = Vec::from_iter(tasks.iter().map(|task| task.threads.ownership()));
    sentences.sort();
    sentences.dedup();
    let launch =
        if tasks[0].member.sweep.is_some() { "all cells of one hyperplane" } else { "all cells of a stage" };
    format!("A launch covers {launch}, and each cell has blocks of its own. {}", sentences.join(" "))
}

/// The launch for one hyperplane. If it is repeated, the device adds its own count to `step`.
pub(super) fn launch(
    plan: &mut PlanBuilder,
    kernel: KernelId,
    tasks: &[Task],
    step: &Formula,
    is_repeated: bool,
) {
    let nests = &plan.context.schedule.nests;
    let mut integers =
        if tasks[0].member.sweep.is_some() { vec![step.clone(), is_repeated.into()] } else { Vec::new() };
    integers.extend(plan.loop_indices());
    let mut blocks = Formula::from(0);
    for task in tasks {
        let [first, end] = active_cells(nests, &task.member, (!is_repeated).then(|| step + task.ahead));
        let [first, per_cell] = [first, task.blocks_per_cell(nests)].map(|value| plan.define(value));
        blocks = plan.define(blocks + (end - &first).max(0) * &per_cell);
        integers.extend([first, per_cell, blocks.clone()]);
    }
    plan.launch(kernel, blocks, integers);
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

/// The block's point, with its row axes in terms of [`Expr::row`]. Blocks outside the domain return.
fn locate(
    code: &mut KernelBuilder,
    cuts: &Cuts,
    task: &Task,
    step: Option<&Expr>,
    loops: &[Expr],
    cell: &Expr,
) -> Vec<Expr> {
    let (nest, member) = (cuts.nest, &cuts.member);
    let mut point = vec![Expr::Int(0); nest.axes.len()];
    member.bound.iter().zip(loops).for_each(|(&axis, index)| point[axis] = index.clone());
    split_index(code, nest, &cuts.cells, cell.clone(), &mut point);
    split_index(code, nest, &cuts.rows, Expr::row() / task.tensor_rows, &mut point);
    if let Some((sweep, step)) = member.sweep.zip(step) {
        let along = cuts.cells.iter().fold(step + (task.ahead - member.offset), |rest, &axis| {
            rest - &point[axis] * member.normal[axis]
        });
        let (t, length) = (code.index("t", along), code.extent(nest.axes[sweep].extent));
        code.return_if(t.less(0).or(t.at_least(length)));
        point[sweep] = t;
    }
    point
}
