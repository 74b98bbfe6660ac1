//! Scatters by indices that are weights, such as the edges of a graph. Those are sorted ahead, so that each column of the
//! result gathers its own terms, in their order.

use wavefold_ir::nests::{Nest, NodeId, Source};
use wavefold_ir::{Layout, Op};

use crate::context::Context;
use crate::cuda::{Blocks, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::Scratch;
use crate::storage::ScratchId;

/// With up to this many terms, each column rather looks at all.
pub(super) const FEW_TERMS: usize = 32;

/// Sorting takes time for each pair of a term and a column.
const MOST_PAIRS: usize = 1 << 34;

/// A row of weights that every row of a scatter has as its indices.
struct Indices<'n> {
    source: &'n Source,
    start: usize,
    count: usize,
}

fn indices(nest: &Nest, scatter: NodeId) -> Option<Indices<'_>> {
    let (Some(Op::Scatter { .. }), &[_, indices]) = (nest.cell[scatter].op(), nest.cell[scatter].args())
    else {
        return None;
    };
    let node = &nest.cell[indices];
    let (read, layout) = match (node.op(), node.args()) {
        (Some(Op::Rearrange(layout)), &[arg]) => (&nest.cell[arg], layout.clone()),
        _ => (node, Layout::dense(&node.shape)),
    };
    let (&(count, 1), rows) = layout.dimensions.split_last()? else { return None };
    let is_one_row = rows.iter().all(|&(length, stride)| length == 1 || stride == 0);
    Some(Indices { source: read.source()?, start: layout.start, count }).filter(|_| is_one_row)
}

/// Whether a value is a scatter whose indices can be sorted ahead.
pub(super) fn is_sorted(context: &Context, nest: &Nest, id: NodeId) -> bool {
    let Some(Indices { source, count, .. }) = indices(nest, id) else { return false };
    if count.saturating_mul(nest.cell[id].shape.width()) > MOST_PAIRS {
        return false;
    }
    let is_fixed = source.axes().is_empty() && !source.needs_sizes();
    context.weights_are_ready
        && count > FEW_TERMS
        && is_fixed
        && source.accesses().all(|it| context.constant[it.buffer])
}

/// Adds the kernel that sorts them. Its table has where the terms of each column begin and end, and then those terms.
pub(super) fn sort(plan: &mut PlanBuilder, nest: &Nest, scatter: NodeId) -> ScratchId {
    let Indices { source, start, count: terms } = indices(nest, scatter).expect("it is sorted");
    let columns = nest.cell[scatter].shape.width();
    // Each warp reads all the indices, so there are no more than fill the GPU.
    let each = columns.div_ceil(16 * plan.context.request.target.sm_count).min(32);
    let table = plan.scratch(Scratch::weights(
        "terms by column".into(),
        "int*",
        (columns + 1 + terms) * size_of::<i32>(),
    ));
    let mut code = KernelBuilder::new(plan);
    code.describe_ownership("A thread collects the terms of one column.");
    let args = exprs![code.storage(table), code.source(source, &[]) + start];
    code.run(wf("sort_by_column").of(exprs![columns, terms, each]).call(args));
    let kernel = code.finish(
        "sort",
        "Sorts the terms of a scatter by their columns.".into(),
        Role::Gather,
        Blocks::of(32),
    );
    plan.launch_for_weights(kernel, (columns + 1).div_ceil(each));
    table
}
