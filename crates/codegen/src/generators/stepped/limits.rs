//! Keeps the kernels of a very large cell small: within the limit on parameters, and in all no longer than the cell.

use std::collections::BTreeSet;

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::{Arena, Op};

use super::slices::sliced;
use crate::emit::MOST_PARAMETERS;

/// What one value may be computed from, counted in kernel parameters.
const MOST_ADDRESSES: usize = MOST_PARAMETERS / 4;
/// A value that takes more operations than this is loaded by later launches, rather than computed again.
const MOST_REDONE: usize = 128;

/// The most parameters that a value takes itself: to be loaded, or to be computed from whole rows.
pub(super) fn addresses(nest: &Nest, node: NodeId) -> usize {
    if is_local(nest, node) {
        return 0;
    }
    let own = |node: NodeId| nest.cell[node].memory().map_or(1, |source| source.accesses().count());
    own(node) + nest.cell[node].args().iter().map(|&arg| own(arg)).sum::<usize>()
}

/// Whether a thread computes it from the same column of its arguments.
fn is_local(nest: &Nest, node: NodeId) -> bool {
    nest.cell[node]
        .op()
        .is_some_and(|op| op.is_elementwise() || matches!(op, Op::Slice { .. } | Op::Constant(..)))
}

/// Stores the values that are computed from too many others in memory, such as the parts of a very long sum.
pub(super) fn cut_wide_values(nest: &Nest, stored: &mut BTreeSet<NodeId>) {
    let mut leaves: Arena<NodeId, BTreeSet<NodeId>> = Arena::default();
    for (id, node) in nest.cell.iter() {
        let inherited = node.args().iter().flat_map(|&arg| &leaves[arg]).copied();
        let own: BTreeSet<_> = if is_local(nest, id) { inherited.collect() } else { [id].into() };
        if is_local(nest, id)
            && own
                .iter()
                .map(|&leaf| if stored.contains(&leaf) { 1 } else { addresses(nest, leaf) })
                .sum::<usize>()
                > MOST_ADDRESSES
        {
            stored.insert(id);
        }
        leaves.push(if stored.contains(&id) { [id].into() } else { own });
    }
}

/// The further values to store, so that each step of an unrolled loop does not redo all steps before it.
pub(super) fn too_long_to_redo(
    nest: &Nest,
    level: &Arena<NodeId, usize>,
    is_stored: impl Fn(NodeId) -> bool,
) -> BTreeSet<NodeId> {
    let (mut kept, mut operations) = (BTreeSet::new(), nest.cell.map(|_| 0usize));
    for (id, node) in nest.cell.iter() {
        for &arg in node.args().iter().filter(|&&arg| !is_stored(arg)) {
            if level[arg] < level[id] && operations[arg] > MOST_REDONE {
                kept.insert(sliced(nest, arg).0);
            } else if is_local(nest, id) {
                operations[id] = operations[id].saturating_add(operations[arg]).saturating_add(1);
            }
        }
    }
    kept
}
