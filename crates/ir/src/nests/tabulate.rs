//! Multiplies a small table of weights by a matrix once, rather than each row that is looked up in it.

use super::{Axis, Lookup, Nest, Nests, Node, NodeId, NodeKind, Source};
use crate::{Affine, Extent, Op, Var};

/// The most numbers in a multiplied table.
const LARGEST_TABLE: usize = 1 << 22;

pub(super) fn tabulate(nests: &mut Nests) {
    let constant = nests.constant_buffers();
    for id in Vec::from_iter(nests.nests.ids()) {
        for (matmul, left, matrix) in Vec::from_iter(nests.nests[id].matmuls()) {
            let cell = &nests.nests[id].cell;
            let NodeKind::Lookup(lookup @ Lookup { length: Extent::Fixed(length), .. }) = &cell[left].kind
            else {
                continue;
            };
            let is_weight = |source: &Source| {
                source.axes().is_empty()
                    && !source.needs_sizes()
                    && source.accesses().all(|access| constant.get(access.buffer) == Some(&true))
            };
            let is_small = length.saturating_mul(cell[matmul].shape.elements()) <= LARGEST_TABLE;
            let is_fixed = is_weight(&lookup.source) && cell[matrix].source().is_some_and(is_weight);
            let Some(row) = every_row(lookup).filter(|_| is_small && is_fixed) else { continue };

            let mut table = Nest { axes: vec![Axis { extent: lookup.length, origin: 0 }], ..Nest::default() };
            let args: Vec<NodeId> =
                [Node { kind: NodeKind::Read(row), ..cell[left].clone() }, cell[matrix].clone()]
                    .map(|node| table.cell.push(node))
                    .into();
            let value =
                table.cell.push(Node { kind: NodeKind::Op(Op::MatMul, args), ..cell[matmul].clone() });
            let access = table.store(value, &mut nests.buffers).substitute(&|_| Var::LookedUp.into());
            let lookup = Lookup { source: Source::At(access), ..lookup.clone() };
            nests.nests[id].cell[matmul].kind = NodeKind::Lookup(lookup);
            nests.nests.push(table);
        }
    }
}

/// A look-up's source with a nest's only axis in place of the index, if it uses that index as it is.
fn every_row(lookup: &Lookup) -> Option<Source> {
    let mut access = lookup.source.as_access()?.clone();
    for index in access.index.iter_mut().filter(|index| index.as_constant().is_none()) {
        (*index == Var::LookedUp.into()).then_some(())?;
        *index = Affine::axis(0);
    }
    Some(Source::At(access))
}
