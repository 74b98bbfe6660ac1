//! A slice is never stored: it lies within the value that it was cut from.

use wavefold_ir::Op;
use wavefold_ir::nests::{Nest, NodeId};

/// The value that `node` is a slice of, or itself, and the column at which it starts there.
pub(super) fn sliced(nest: &Nest, node: NodeId) -> (NodeId, usize) {
    let Some(Op::Slice { start, .. }) = nest.cell[node].op() else { return (node, 0) };
    let (whole, offset) = sliced(nest, nest.cell[node].args()[0]);
    (whole, offset + start)
}
