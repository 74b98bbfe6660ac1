//! Joins the parts of a tensor in place of adding them up, each padded with zeros. That sum is the gradient of a split.
//!
//! ```text
//! concat(a, 0, 0) + concat(0, 0, b)    =>    concat(a, 0, b)
//! ```
//!
//! As in the simplifier, `x + 0` counts as `x`, though that keeps the sign of a negative zero.

use std::collections::BTreeMap;

use wavefold_ir::nests::{Cell, Nest, Node, NodeId, NodeKind};
use wavefold_ir::{Arena, Binary, Layout, Number, Op, Shape};

use super::rewrite::rewrite;

/// The values that a tensor holds between zeros, by where each starts among its elements.
type Parts = BTreeMap<usize, NodeId>;

/// The sums that it replaces are left with no users.
pub(super) fn join_padded(nest: &mut Nest) {
    let (uses, mut found) = (nest.use_counts(), Arena::<NodeId, Option<Parts>>::default());
    for node in nest.cell.values() {
        let is_private = node.args().iter().all(|&arg| uses[arg] == 1);
        let parts = match node.op() {
            Some(Op::Concat) if node.shape.rows() == 1 => Some(joined(&nest.cell, node)),
            Some(Op::Rearrange(layout))
                if is_private && is_reshape(layout, &nest.cell[node.args()[0]].shape) =>
            {
                found[node.args()[0]].take()
            }
            Some(Op::Binary(Binary::Add)) if is_private => added(&nest.cell, node, &mut found),
            _ => None,
        };
        found.push(parts);
    }

    for id in found.ids() {
        found[id].take_if(|_| !is_sum(&nest.cell, id));
    }
    if found.values().any(Option::is_some) {
        rewrite(nest, |cell, new_ids, id, node| {
            let parts = found[id].take()?.into_iter();
            Some(join(cell, node, parts.map(|(start, part)| (start, new_ids[part]))))
        });
    }
}

fn is_reshape(layout: &Layout, of: &Shape) -> bool {
    layout.takes_same(&Layout::dense(of))
}

/// Whether a value that has parts is a sum, or a reshape of one.
fn is_sum(cell: &Cell, mut value: NodeId) -> bool {
    while let Some(Op::Rearrange(_)) = cell[value].op() {
        value = cell[value].args()[0];
    }
    cell[value].op() != Some(&Op::Concat)
}

fn joined(cell: &Cell, concat: &Node) -> Parts {
    let (mut parts, mut start) = (Parts::new(), 0);
    for &arg in concat.args().iter().filter(|&&arg| cell[arg].shape.elements() > 0) {
        if !matches!(cell[arg].op(), Some(Op::Constant(number, _)) if number.get() == 0.0) {
            parts.insert(start, arg);
        }
        start += cell[arg].shape.elements();
    }
    parts
}

/// Takes the parts of both terms, if none overlap.
fn added(cell: &Cell, sum: &Node, found: &mut Arena<NodeId, Option<Parts>>) -> Option<Parts> {
    let &[a, b] = sum.args() else { return None };
    (cell[a].shape == sum.shape && cell[b].shape == sum.shape && sum.shape.elements() > 0).then_some(())?;
    let (first, second) = (found[a].as_ref()?, found[b].as_ref()?);
    let end = |(&start, &part): (&usize, &NodeId)| start + cell[part].shape.elements();
    let is_clear =
        |part: (&usize, &NodeId)| first.range(..end(part)).next_back().is_none_or(|it| end(it) <= *part.0);
    second.iter().all(is_clear).then_some(())?;
    let mut parts = found[a].take()?;
    parts.extend(found[b].take()?);
    Some(parts)
}

/// Adds a value like `whole` to a cell, made of these parts and of zeros.
fn join(cell: &mut Cell, whole: &Node, parts: impl Iterator<Item = (usize, NodeId)>) -> NodeId {
    let push = |cell: &mut Cell, op, args, shape| {
        cell.push(Node { kind: NodeKind::Op(op, args), shape, ..whole.clone() })
    };
    let reshape = |cell: &mut Cell, value, shape: Shape| {
        push(cell, Op::Rearrange(Layout::dense(&shape)), vec![value], shape)
    };
    let (total, mut args, mut filled) = (whole.shape.elements(), Vec::new(), 0);
    for (start, part) in parts.map(|(start, part)| (start, Some(part))).chain([(total, None)]) {
        if start > filled {
            let gap = Shape(vec![start - filled]);
            args.push(push(cell, Op::Constant(Number::of(0.0, whole.dtype), gap.clone()), Vec::new(), gap));
        }
        if let Some(part) = part {
            let elements = cell[part].shape.elements();
            args.push(reshape(cell, part, Shape(vec![elements])));
            filled = start + elements;
        }
    }
    let row = push(cell, Op::Concat, args, Shape(vec![total]));
    reshape(cell, row, whole.shape.clone())
}
