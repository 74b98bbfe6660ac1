//! Divides the blocks of a launch among some tasks, and those of each task among the cells of a hyperplane.

use wavefold_ir::schedule::Member;

use super::hyperplane::active_cells;
use crate::cuda::{Expr, KernelId, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::Formula;
use crate::storage::ScratchId;

/// The blocks of one task.
#[derive(Clone)]
pub(super) struct Share {
    pub member: Member,
    /// 1 for a task that prepares the next hyperplane.
    pub ahead: i64,
    pub blocks_per_cell: Formula,
}

/// Where a block works.
pub(super) struct Block {
    /// Its cell's point, with 0 along the axes of the rows.
    pub point: Vec<Expr>,
    /// It is this part of those that share its cell.
    pub part: Expr,
    pub parts: Expr,
}

/// How a launch overlaps its neighbours.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    /// It waits for the previous one, and the next gets ready only when it ends.
    Alone,
    /// It waits for the previous one, and lets the next get ready.
    Following,
    /// The tasks wait for the previous one themselves, and may read weights until then.
    Early,
}

/// Begins a kernel, and has `write` fill in each task's blocks. Those outside the domain return.
pub(super) fn divide(
    code: &mut KernelBuilder,
    shares: &[Share],
    clock: Option<ScratchId>,
    start: Start,
    mut write: impl FnMut(&mut KernelBuilder, usize, Block),
) {
    let wait = wf(if start == Start::Alone { "await_previous_launch" } else { "follow_previous_launch" });
    let follow = |code: &mut KernelBuilder| code.run(wait.call(Vec::new()));
    if start != Start::Early || clock.is_none() {
        follow(code);
    }
    // `launch` passes the integers in this order.
    let step = clock.map(|clock| {
        let (given, is_repeated) = (code.integer("given step"), code.integer("is repeated"));
        if start == Start::Early {
            // The first step may follow the launch that packs the weights, and a repeated one reads the count.
            code.when(given.less(1).or(is_repeated.clone()), follow);
        }
        let done = code.storage(clock).at(0);
        code.index("step", given + is_repeated.select(done, Expr::Int(0)))
    });
    let loops: Vec<_> = shares[0].member.bound.iter().map(|_| code.integer("loop index")).collect();
    let integers: Vec<_> = shares
        .iter()
        .map(|_| ["first cell", "blocks per cell", "end block"].map(|hint| code.integer(hint)))
        .collect();
    code.divide_blocks(integers.iter().map(|[.., end]| end), |code, index, block| {
        let [first_cell, per_cell, _] = &integers[index];
        let (own, parts) = (code.typed("wf::u32", "own block", block), wf("u32").call(exprs![per_cell]));
        let (cell, part) = (code.index("cell", first_cell + &own / &parts), code.index("part", own % &parts));
        let point = locate(code, &shares[index], step.as_ref(), &loops, &cell);
        write(code, index, Block { point, part, parts });
    });
}

/// The launch for one hyperplane. If it is repeated, the device adds its own count to `step`.
pub(super) fn launch(
    plan: &mut PlanBuilder,
    kernel: KernelId,
    shares: &[Share],
    step: &Formula,
    is_repeated: bool,
) {
    let nests = &plan.context.schedule.nests;
    let mut integers =
        if shares[0].member.sweep.is_some() { vec![step.clone(), is_repeated.into()] } else { Vec::new() };
    integers.extend(plan.loop_indices());
    let mut blocks = Formula::from(0);
    for share in shares {
        let [first, end] = active_cells(nests, &share.member, (!is_repeated).then(|| step + share.ahead));
        let [first, per_cell] = [first, share.blocks_per_cell.clone()].map(|value| plan.define(value));
        blocks = plan.define(blocks + (end - &first).max(0) * &per_cell);
        integers.extend([first, per_cell, blocks.clone()]);
    }
    plan.launch(kernel, blocks, integers);
}

/// For a kernel's heading, with what its tasks say of their blocks.
pub(super) fn ownership(shares: &[Share], mut sentences: Vec<String>) -> String {
    sentences.sort();
    sentences.dedup();
    let launch =
        if shares[0].member.sweep.is_some() { "all cells of one hyperplane" } else { "all cells of a stage" };
    format!("A launch covers {launch}, and each cell has blocks of its own. {}", sentences.join(" "))
}

fn locate(
    code: &mut KernelBuilder,
    share: &Share,
    step: Option<&Expr>,
    loops: &[Expr],
    cell: &Expr,
) -> Vec<Expr> {
    let (nests, member) = (&code.context.schedule.nests, &share.member);
    let (nest, (_, cells)) = (&nests.nests[member.nest], member.rows_and_cells(nests));
    let mut point = vec![Expr::Int(0); nest.axes.len()];
    member.bound.iter().zip(loops).for_each(|(&axis, index)| point[axis] = index.clone());
    split_index(code, nest, &cells, cell.clone(), &mut point);
    if let Some((sweep, step)) = member.sweep.zip(step) {
        let along = cells.iter().fold(step + (share.ahead - member.offset), |rest, &axis| {
            rest - &point[axis] * member.normal[axis]
        });
        let (t, length) = (code.index("t", along), code.extent(nest.axes[sweep].extent));
        code.return_if(t.less(0).or(t.at_least(length)));
        point[sweep] = t;
    }
    point
}
