//! Recognises a loop that ends early, as `scan_until` does.

use wavefold_ir::nests::{Cell, NodeId, NodeKind};
use wavefold_ir::{Arena, Op};

use super::operations::{is_reshape, is_view};
use crate::tile::Step;

/// A scalar such that, once it is 0, the step keeps its states, stores zeros and cannot fail. It follows from the states
/// alone, so it then stays 0.
pub(super) fn liveness(step: &Step) -> Option<NodeId> {
    let cell = &step.cell;
    let [mask, ..] = choice(cell, step.states.first()?.next)?;
    let otherwise = |value: NodeId| choice(cell, value).filter(|it| it[0] == mask).map(|it| it[2]);
    let number = |value: NodeId| match cell[unviewed(cell, otherwise(value)?)].op()? {
        Op::Constant(number, _) => Some(number.get()),
        _ => None,
    };

    let mut is_settled = Arena::default();
    for (id, node) in cell.iter() {
        let is_state = step.states.iter().any(|state| state.read == id);
        let is_fixed = is_state || node.memory().is_none_or(|source| !step.varies_in_time(source));
        is_settled.push(is_fixed && node.args().iter().all(|&arg| is_settled[arg]));
    }
    let cannot_fail = cell.values().all(|node| match &node.kind {
        NodeKind::Op(Op::Check(_), args) => number(unviewed(cell, args[0])).is_some_and(|it| it != 0.0),
        NodeKind::Lookup(lookup) => number(unviewed(cell, lookup.index)) == Some(0.0),
        _ => true,
    });
    let is_idle = step.states.iter().all(|it| it.next == it.read || otherwise(it.next) == Some(it.read))
        && step.stores.iter().all(|it| it.is_final || number(unviewed(cell, it.value)) == Some(0.0));
    (cell[mask].shape.elements() == 1 && is_settled[mask] && cannot_fail && is_idle).then_some(mask)
}

/// The arguments of a `select`, whatever shapes it and they have been given.
fn choice(cell: &Cell, id: NodeId) -> Option<[NodeId; 3]> {
    let unshaped = |mut id: NodeId| {
        while is_reshape(cell, id) {
            id = cell[id].args()[0];
        }
        id
    };
    let node = &cell[unshaped(id)];
    (node.op() == Some(&Op::Select)).then(|| [0, 1, 2].map(|arg| unshaped(node.args()[arg])))
}

fn unviewed(cell: &Cell, mut id: NodeId) -> NodeId {
    while is_view(cell, id) {
        id = cell[id].args()[0];
    }
    id
}
