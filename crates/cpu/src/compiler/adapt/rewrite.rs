//! Rebuilds a cell in which some values are computed in another way.

use wavefold_ir::Arena;
use wavefold_ir::nests::{Cell, Nest, Node, NodeId};

/// The id in the new cell of each value so far.
pub(super) type NewIds = Arena<NodeId, NodeId>;

/// `replacement` gets each value with its old id and arguments. It may add what stands for that value to the new cell.
pub(super) fn rewrite(
    nest: &mut Nest,
    mut replacement: impl FnMut(&mut Cell, &NewIds, NodeId, &Node) -> Option<NodeId>,
) {
    let (mut cell, mut new_ids) = (Cell::default(), NewIds::default());
    for (id, node) in nest.cell.iter() {
        let replaced = replacement(&mut cell, &new_ids, id, node);
        new_ids.push(replaced.unwrap_or_else(|| cell.push(node.renumbered(|arg| new_ids[arg]))));
    }
    nest.writes.iter_mut().for_each(|write| write.value = new_ids[write.value]);
    nest.cell = cell;
    nest.update_carries();
}
