//! Writes the kernel for some tasks, which share its blocks, and the launches of it.

use wavefold_ir::nests::Nests;
use wavefold_ir::{Op, Sizes, join};

use super::cuts::Cuts;
use super::operands::Operands;
use super::tasks::{Target, Task, Threads};
use super::writer::Writer;
use super::{THREADS, active_cells};
use crate::kernel::{Blocks, Builder, Expr, Role, exprs, split_index, wf};
use crate::lanes;
use crate::plan::{Draft, KernelId, Launch, ScratchId};

/// The bytes per row of the longest span that the prelude stages.
const SPAN_BYTES: usize = 256;

pub(super) fn write(
    draft: &mut Draft,
    members: &[Cuts],
    operands: &Operands,
    tasks: &[Task],
    clock: Option<ScratchId>,
) -> KernelId {
    let cuts_of = |task: &Task| {
        members.iter().find(|cuts| cuts.member.nest == task.member.nest).expect("tasks come from members")
    };
    let (role, about) = describe(draft, tasks, &cuts_of);
    let shared_bytes = tasks.iter().map(|task| match task.threads {
        Threads::Tiles(rows) => rows * SPAN_BYTES,
        Threads::Warpgroups(tiling) => {
            tiling.shared_bytes(&draft.request.target, &task.products(draft, cuts_of(task)))
        }
        _ => 0,
    });
    let blocks = Blocks {
        shared_bytes: shared_bytes.max().unwrap_or(0),
        overlaps: draft.request.target.overlaps_launches(),
        ..Blocks::of(if let Threads::Warpgroups(tiling) = tasks[0].threads {
            tiling.threads()
        } else {
            THREADS
        })
    };

    // `launch` passes the integers in this order.
    let mut code = Builder::new(draft);
    code.run(wf("follow_previous_launch").call(Vec::new()));
    let step = clock.map(|clock| {
        let (given, is_repeated) = (code.integer("given step"), code.integer("is repeated"));
        let done = code.storage(clock).at(0);
        code.index("step", given + is_repeated.select(done, Expr::Int(0)))
    });
    let loops: Vec<_> = tasks[0].member.bound.iter().map(|_| code.integer("iteration")).collect();
    let shares: Vec<_> = tasks
        .iter()
        .map(|_| ["first cell", "blocks per cell", "end block"].map(|hint| code.integer(hint)))
        .collect();

    code.divide_blocks(shares.iter().map(|[.., end]| end), |code, index, block| {
        let (task, [first_cell, per_cell, _]) = (&tasks[index], &shares[index]);

        let (own, per_cell) = (code.typed("wf::u32", "own block", block), wf("u32").call(exprs![per_cell]));
        let (cell, part) =
            (code.index("cell", first_cell + &own / &per_cell), code.index("part", own % &per_cell));
        let point = locate(code, cuts_of(task), task, step.as_ref(), &loops, &cell);
        let count = code.points(cuts_of(task).nest, &cuts_of(task).rows) * task.tensor_rows;
        Writer { cuts: cuts_of(task), operands, task, point, count }.write(code, part, per_cell);
    });
    code.finish("step", about, role, blocks)
}

/// None if no task has work on this hyperplane.
pub(super) fn launch(
    kernel: KernelId,
    tasks: &[Task],
    nests: &Nests,
    sizes: &Sizes,
    loops: &[i64],
    step: i64,
    is_repeated: bool,
) -> Option<Launch> {
    let mut integers =
        if tasks[0].member.sweep.is_some() { vec![step, is_repeated.into()] } else { Vec::new() };
    integers.extend(loops);
    let mut blocks = 0usize;
    for task in tasks {
        let cells = active_cells(nests, &task.member, (!is_repeated).then_some(step + task.ahead), sizes);
        let per_cell = task.blocks_per_cell(nests, sizes);
        blocks = blocks.saturating_add(cells.len().saturating_mul(per_cell));
        integers.extend([cells.start, per_cell, blocks].map(|number| number as i64));
    }
    (blocks > 0).then_some(Launch { kernel, blocks, integers })
}

fn describe<'c>(draft: &Draft, tasks: &[Task], cuts_of: &dyn Fn(&Task) -> &'c Cuts<'c>) -> (Role, String) {
    let (mut multiplies, mut computes, mut names) = (false, false, Vec::new());
    for (task, cuts) in tasks.iter().filter(|task| task.ahead == 0).map(|task| (task, cuts_of(task))) {
        for lane in task.lanes(cuts).into_iter().filter(|lane| !task.finds_kept(cuts, lane.node)) {
            multiplies |= cuts.nest.cell[lane.node].op() == Some(&Op::MatMul);
            computes |= cuts.nest.cell[lane.node].op().is_some_and(Op::is_elementwise);
        }
        for output in &task.outputs {
            let node = if let Target::Cut(node) = output.target { node } else { output.lane.node };
            names.extend(Some(lanes::name(draft, cuts.nest, node)).filter(|name| !names.contains(name)));
        }
    }
    let gathers = tasks
        .iter()
        .flat_map(|task| &task.outputs)
        .all(|output| matches!(output.target, Target::Operand(_) | Target::Image));
    let (role, how) = match (multiplies, computes) {
        (true, true) => (Role::Fused, "Multiplies, and from the products computes"),
        (true, false) => (Role::Product, "Multiplies to get"),
        (false, false) if gathers => (Role::Gather, "Gathers"),
        (false, _) => (Role::Elementwise, "Computes"),
    };
    (role, format!("{how} {}.", join(names, ", ")))
}

/// The block's point, with its row axes in terms of [`Expr::row`]. Blocks outside the domain return.
fn locate(
    code: &mut Builder,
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
