//! Takes the maximum before a rising activation rather than after it, so that a pool activates one value of its window.

use wavefold_ir::nests::{Cell, Nest, Node, NodeId, NodeKind};
use wavefold_ir::{Binary, DType, Op};

use super::rewrite::rewrite;

#[derive(PartialEq)]
enum Function {
    AtLeast(f64),
    /// Negative numbers are multiplied by this, which is positive.
    Leaky(f64),
}

struct Activation {
    function: Function,
    input: NodeId,
    /// The values that compute it from its input, in order.
    steps: Vec<NodeId>,
}

/// The activations that it replaces are left with no users.
pub(super) fn activate_last(nest: &mut Nest) {
    if !nest.cell.values().any(|node| node.op() == Some(&Op::Binary(Binary::Max))) {
        return;
    }
    let uses = nest.use_counts();
    rewrite(nest, |cell, new_ids, _, node| {
        let is_private = node.args().iter().all(|&arg| uses[arg] == 1);
        is_private.then(|| swapped(cell, &node.renumbered(|arg| new_ids[arg])))?
    });
}

/// Adds `f(max(a, b))` to a cell, if a node is `max(f(a), f(b))`.
fn swapped(cell: &mut Cell, node: &Node) -> Option<NodeId> {
    let (Some(Op::Binary(Binary::Max)), &[a, b]) = (node.op(), node.args()) else { return None };
    let (first, second) = (activation(cell, a)?, activation(cell, b)?);
    let are_alike = first.function == second.function
        && [first.input, second.input].iter().all(|&input| cell[input].shape == node.shape);
    (are_alike && node.dtype == DType::F32).then_some(())?;
    let kind = NodeKind::Op(Op::Binary(Binary::Max), vec![first.input, second.input]);
    let mut copies = vec![(first.input, cell.push(Node { kind, ..node.clone() }))];
    for step in first.steps {
        let copy = cell[step].renumbered(|arg| copies.iter().find(|it| it.0 == arg).map_or(arg, |it| it.1));
        copies.push((step, cell.push(copy)));
    }
    copies.pop().map(|(_, copy)| copy)
}

fn activation(cell: &Cell, value: NodeId) -> Option<Activation> {
    // The other argument of an operation with a constant, and that constant.
    let with_constant = |value: NodeId, wanted: Binary| match (cell[value].op()?, cell[value].args()) {
        (&Op::Binary(op), &[input, constant])
            if op == wanted
                && let Op::Constant(number, _) = cell[constant].op()? =>
        {
            Some((input, number.get()))
        }
        _ => None,
    };
    if let (Op::Select, &[mask, scaled, input]) = (cell[value].op()?, cell[value].args()) {
        let (factor, slope) = with_constant(scaled, Binary::Mul)?;
        let is_leaky = with_constant(mask, Binary::Less)? == (input, 0.0) && factor == input;
        let steps = vec![mask, scaled, value];
        return (is_leaky && (slope as f32).is_normal() && slope > 0.0).then_some(Activation {
            function: Function::Leaky(slope),
            input,
            steps,
        });
    }
    let (input, floor) = with_constant(value, Binary::Max)?;
    Some(Activation { function: Function::AtLeast(floor), input, steps: vec![value] })
}
