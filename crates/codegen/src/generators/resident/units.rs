//! How many threads, each with a unit, share a row.

use std::collections::BTreeSet;

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::{Op, ensure};

use super::chain::{Chain, Read};
use crate::cell::lanes::{self, Column, Lane};
use crate::context::Context;

/// More columns of one join than this would not fit a thread's registers.
const MOST_PARTS: usize = 8;

/// Enough for every value that is passed on to fit once. If the cells join values, as the gradient of a `split` does,
/// a thread instead has the same unit of each part, and only what crosses steps or layers whole must fit once.
pub(super) fn count(context: &Context, chain: &Chain) -> Result<usize, String> {
    let (mut whole, mut passed, mut written, mut joins) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (index, cell) in chain.cells.iter().enumerate() {
        let nest = &context.schedule.nests.nests[cell.nest];
        let width = |node: NodeId| nest.cell[node].shape.width();
        let is_carry = |node: &NodeId| matches!(cell.reads.get(node), Some(Read::Carry { .. }));
        let operands = nest
            .matmuls()
            .map(|(_, left, _)| left)
            .filter(|left| !matches!(cell.reads.get(left), Some(Read::Stream(_))));
        let operands = Vec::from_iter(operands);
        whole.extend(operands.iter().copied().filter(is_carry).chain(chain.handed_over(index)).map(width));
        passed.extend(operands.into_iter().chain(cell.reads.keys().copied().filter(is_carry)).map(width));
        written.extend(nest.writes.iter().map(|write| width(write.value)));
        joins.extend(
            nest.cell.iter().filter(|(_, node)| node.op() == Some(&Op::Concat)).map(|(id, _)| (nest, id)),
        );
    }
    let parts = joins
        .iter()
        .flat_map(|&(nest, join)| nest.cell[join].args().iter().map(|&part| nest.cell[part].shape.width()));
    let Some(units) = parts.clone().min() else {
        return Ok(whole.into_iter().chain(passed).max().or(written.into_iter().max()).unwrap_or(1));
    };
    let is_even = parts.clone().all(|width| width.is_multiple_of(units));
    let fits = whole.iter().all(|&width| width <= units)
        && passed.iter().chain(&written).all(|&width| width <= MOST_PARTS * units);
    ensure!(is_even && fits && units > 1, "{}", uneven(context, joins[0].0, joins[0].1));
    Ok(units)
}

/// Fails if neighbouring threads would hold different parts of a join.
pub(super) fn check_joins(
    context: &Context,
    nest: &Nest,
    lanes: &BTreeSet<Lane>,
    units: usize,
) -> Result<(), String> {
    let straddles = |lane: &&Lane| {
        nest.cell[lane.node].op() == Some(&Op::Concat)
            && matches!(lane.column, Column::Unit(first) if !first.is_multiple_of(units))
    };
    lanes.iter().find(straddles).map_or(Ok(()), |lane| Err(uneven(context, nest, lane.node)))
}

fn uneven(context: &Context, nest: &Nest, join: NodeId) -> String {
    format!("`{}` joins or rearranges columns", lanes::name(context, nest, join))
}
