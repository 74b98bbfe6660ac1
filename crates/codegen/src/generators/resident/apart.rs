//! When to offer the rewrite that runs a layer at a time, with only what its carries need inside the recurrence.

use wavefold_ir::schedule::Wavefront;

use super::chain::Cell;
use super::iteration::Iteration;
use super::recurrence::Recurrence;
use crate::cell::matmuls::packed_weights;
use crate::context::Context;
use crate::hardware::costs::resident::FEWEST_WEIGHTS_APART;

/// Whether it is worth pricing. Small layers that feed each other gain more from their wavefront.
pub(super) fn may_gain(context: &Context, wavefront: &Wavefront) -> bool {
    let most_weights =
        wavefront.members.iter().map(|member| packed_weights(context, member)).max().unwrap_or(0);
    let Ok(recurrences) = Recurrence::all(context, wavefront) else { return most_weights > 0 };
    let Recurrence { chain, iterations, .. } = &recurrences[0];
    let is_stack = chain.runs.iter().any(|run| !run.feeds.is_empty());
    most_weights >= FEWEST_WEIGHTS_APART
        || !is_stack
            && chain.cells.iter().zip(iterations).any(|(cell, iteration)| is_burdened(cell, iteration))
}

/// Whether most of a cell's weights, or one of its exchanges, could leave the recurrence.
fn is_burdened(cell: &Cell, iteration: &Iteration) -> bool {
    let nest = &cell.view.nest;
    let is_recurrent = nest.recurrent_values(cell.time);
    let weights = |wanted: bool| -> usize {
        let matmuls = nest.matmuls().filter(|&(matmul, ..)| is_recurrent[matmul] == wanted);
        matmuls.map(|(_, _, matrix)| nest.cell[matrix].shape.elements()).sum()
    };
    weights(false) > weights(true) || iteration.exchanges.iter().any(|exchange| !is_recurrent[exchange.node])
}
