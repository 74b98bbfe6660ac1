//! A copy of a nest in the form that is best evaluated element by element.

use wavefold_ir::nests::{Cell, Nest, Nests, Node, NodeId, NodeKind, Source};
use wavefold_ir::{Arena, DType, Layout, Number, Op, Shape};

use super::terms::LONGEST_REDUCTION;

/// A block takes too long over a reduction of more terms than this.
const LONGEST_FOR_ONE_BLOCK: usize = 8192;

/// Views of a constant become that constant, even if another nest has stored them, so that margins need no loads.
/// Indices that were stored as a broadcast show that again, so that the rows of a scatter can share them.
/// A very long reduction becomes two, of which the second is short enough for its users to spell out.
pub(crate) fn prepared(nests: &Nests, nest: &Nest) -> Nest {
    let writers = nests.writers();
    let stored = |node: &Node| {
        let (writer, value) = writers[node.source()?.as_access()?.buffer]?;
        Some((&nests.nests[writer].cell, value))
    };
    let (mut cell, mut new_ids) = (Cell::default(), Arena::<NodeId, NodeId>::default());
    for node in nest.cell.values() {
        let node = node.renumbered(|arg| new_ids[arg]);
        let origin = stored(&node);
        let repeated = origin.and_then(|origin| as_broadcast(nests, &mut cell, &node, origin));
        let node = repeated.or_else(|| in_two_stages(&mut cell, &node)).unwrap_or(node);
        let id = cell.push(node);
        if let Some(number) =
            origin.and_then(|(theirs, value)| number(theirs, value)).or_else(|| number(&cell, id))
        {
            cell[id].kind = NodeKind::Op(Op::Constant(number, cell[id].shape.clone()), Vec::new());
        }
        new_ids.push(id);
    }
    let mut writes = nest.writes.clone();
    writes.iter_mut().for_each(|write| write.value = new_ids[write.value]);
    Nest::new(nest.axes.clone(), cell, writes)
}

/// The number that a value is filled with.
fn number(cell: &Cell, id: NodeId) -> Option<Number> {
    match cell[id].op()? {
        Op::Constant(number, _) => Some(*number),
        Op::Rearrange(_) | Op::Slice { .. } => number(cell, cell[id].args()[0]),
        _ => None,
    }
}

/// Adds a read to the cell and returns a view of it, if some indices were stored as a broadcast of weights.
fn as_broadcast(
    nests: &Nests,
    cell: &mut Cell,
    read: &Node,
    (theirs, value): (&Cell, NodeId),
) -> Option<Node> {
    let (Some(Op::Rearrange(given)), DType::I64) = (theirs[value].op(), read.dtype) else { return None };
    given.dimensions.iter().any(|&(length, stride)| length > 1 && stride == 0).then_some(())?;
    let (original, constant) = (&theirs[theirs[value].args()[0]], nests.constant_buffers());
    let is_fixed =
        |source: &Source| source.axes().is_empty() && source.accesses().all(|it| constant[it.buffer]);
    let (layout, read_instead) = if original.source().is_some_and(is_fixed) {
        (given.clone(), original)
    } else {
        // The first copy serves as well.
        let dense = Layout::dense(&read.shape).dimensions.into_iter().zip(&given.dimensions);
        let dimensions = dense.map(|((length, stride), &(_, given))| (length, stride * given.min(1)));
        (Layout { start: 0, dimensions: dimensions.collect() }, read)
    };
    Some(Node {
        kind: NodeKind::Op(Op::Rearrange(layout), vec![cell.push(read_instead.clone())]),
        ..read.clone()
    })
}

/// Adds the first stage of a long reduction to the cell, and returns the second.
fn in_two_stages(cell: &mut Cell, node: &Node) -> Option<Node> {
    let (reduce @ Op::Reduce(_), &[arg]) = (node.op()?, node.args()) else { return None };
    let width = Some(cell[arg].shape.width()).filter(|&width| width > LONGEST_FOR_ONE_BLOCK)?;
    let parts = (2..=LONGEST_REDUCTION).rev().find(|&parts| width.is_multiple_of(parts))?;
    let mut apply = |op: Op, arg: NodeId, shape: Shape| {
        cell.push(Node { kind: NodeKind::Op(op, vec![arg]), shape, ..node.clone() })
    };
    let (cut, totals) = (Shape(vec![node.shape.rows() * parts, width / parts]), node.shape.with_width(parts));
    let rows = apply(Op::Rearrange(Layout::dense(&cut)), arg, cut.clone());
    let first = apply(reduce.clone(), rows, cut.with_width(1));
    let joined = apply(Op::Rearrange(Layout::dense(&totals)), first, totals);
    Some(node.renumbered(|_| joined))
}
