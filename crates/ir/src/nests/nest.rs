//! One loop nest: its axes, its cell, its writes and its carries.

use std::collections::{BTreeSet, HashMap};

use super::{Access, Buffer, BufferId, BufferKind, Cell, Lookup, Node, NodeId, NodeKind, Pin, Source};
use crate::program::ListReduction;
use crate::{Affine, Arena, Extent, MatrixStep, Op, Type, id};

id!(
    /// A loop nest.
    NestId, "nest"
);

/// One cell, evaluated at every point of a box.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Nest {
    pub axes: Vec<Axis>,
    pub cell: Cell,
    pub writes: Vec<Write>,
    /// In the order of their reads. Whatever changes the cell or the writes calls [`Nest::update_carries`].
    pub carries: Vec<Carry>,
}

/// One loop of a nest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Its length.
    pub extent: Extent,
    /// Equal for axes that come from the same loop of the program.
    pub origin: usize,
}

/// A store of one of the cell's values.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Write {
    pub value: NodeId,
    pub target: Access,
    /// It happens only where all of these hold, such as at the last step.
    pub only_at: Vec<Pin>,
}

/// A value that each point of a nest hands to a later point along one axis.
///
/// A scan's state is a carry along time. The list that a fold over layers passes on is one along the layers.
#[derive(Clone, Debug, PartialEq)]
pub struct Carry {
    /// The read that yields it.
    pub read: NodeId,
    /// The value that this point hands on.
    pub next: NodeId,
    /// The temporary that holds `next` of every point, for a back end that does not keep it on chip.
    pub buffer: BufferId,
    /// The axis along which it is handed on. The indices along all others stay the same.
    pub axis: usize,
    /// How many points further it is read: 1, or a scan's dilation.
    pub distance: usize,
    /// What `read` yields at the first `distance` indices along `axis`.
    pub initial: Source,
}

impl Nest {
    /// The extent of each axis.
    pub fn extents(&self) -> Vec<Extent> {
        self.axes.iter().map(|axis| axis.extent).collect()
    }

    /// The list reduction that it computes, if it is such a nest, with its arguments.
    pub fn list_reduction(&self) -> Option<(&ListReduction, &[NodeId])> {
        let last = self.cell.values().next_back()?;
        if let NodeKind::ListReduction(reduction, args) = &last.kind { Some((reduction, args)) } else { None }
    }

    /// The matrix step that it takes along its last axis, forwards or backwards. It then shares no stage with others.
    pub fn matrix_step(&self) -> Option<&MatrixStep> {
        self.cell
            .values()
            .find_map(|node| if let Op::Matrix(step, _) = node.op()? { Some(step) } else { None })
    }

    /// How many of its axes index what it writes: all, unless it sums over some.
    pub fn levels(&self) -> usize {
        self.list_reduction().map_or(self.axes.len(), |(reduction, _)| reduction.levels())
    }

    /// The source of every read and look-up.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.cell.values().filter_map(Node::memory)
    }

    /// Replaces the source of every read and look-up.
    pub fn map_sources(&mut self, mut replace: impl FnMut(&Source) -> Source) {
        for node in self.cell.values_mut() {
            if let NodeKind::Read(source) | NodeKind::Lookup(Lookup { source, .. }) = &mut node.kind {
                *source = replace(source);
            }
        }
    }

    /// Every matmul, with its left side and its matrix.
    pub fn matmuls(&self) -> impl Iterator<Item = (NodeId, NodeId, NodeId)> + '_ {
        let matmuls = self.cell.iter().filter(|(_, node)| node.op() == Some(&Op::MatMul));
        matmuls.map(|(id, node)| (id, node.args()[0], node.args()[1]))
    }

    /// The roots and what they are computed from, looking into only the values that `expands` accepts.
    pub fn needed(
        &self,
        roots: impl IntoIterator<Item = NodeId>,
        expands: impl Fn(NodeId) -> bool,
    ) -> BTreeSet<NodeId> {
        let mut needed = BTreeSet::from_iter(roots);
        for (value, node) in self.cell.iter().rev() {
            if needed.contains(&value) && expands(value) {
                needed.extend(node.args());
            }
        }
        needed
    }

    /// A cell that computes only the roots and loads what is `stored`, with the new id of each value in it.
    pub(crate) fn excerpt(
        &self,
        roots: impl IntoIterator<Item = NodeId>,
        stored: &HashMap<NodeId, Access>,
    ) -> (Cell, HashMap<NodeId, NodeId>) {
        let (mut cell, mut new_ids) = (Cell::default(), HashMap::new());
        for value in self.needed(roots, |value| !stored.contains_key(&value)) {
            let node = match stored.get(&value) {
                Some(access) => {
                    Node { kind: NodeKind::Read(Source::At(access.clone())), ..self.cell[value].clone() }
                }
                None => self.cell[value].renumbered(|arg| new_ids[&arg]),
            };
            new_ids.insert(value, cell.push(node));
        }
        (cell, new_ids)
    }

    /// Stores a value at every point, in a new temporary.
    pub fn store(&mut self, value: NodeId, buffers: &mut Arena<BufferId, Buffer>) -> Access {
        let node = &self.cell[value];
        let name = node.label.name.clone().unwrap_or_else(|| node.op().map_or("copy".into(), Op::name));
        let ty = Type {
            lists: self.extents()[..self.levels()].into(),
            shape: node.shape.clone(),
            dtype: node.dtype,
        };
        let buffer = buffers.push(Buffer { name, ty, kind: BufferKind::Temporary, may_round: false });
        let target = Access { buffer, index: Affine::identity(self.levels()) };
        self.writes.push(Write { value, target: target.clone(), only_at: Vec::new() });
        target
    }
}
