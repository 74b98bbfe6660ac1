//! A cell: the tensor operations that a nest evaluates at each of its points.

use super::Source;
use crate::program::{FaultId, Label, ListReduction};
use crate::{Arena, DType, Extent, Op, Shape, id};

id!(
    /// A value of a cell.
    NodeId, "v"
);

/// Tensor operations, each after its arguments.
pub type Cell = Arena<NodeId, Node>;

/// One value of a cell.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Node {
    pub kind: NodeKind,
    pub shape: Shape,
    /// As it is [computed](DType::computed_as), so never a boolean or a half. So too in a buffer's type.
    pub dtype: DType,
    pub label: Label,
}

/// How a value of a cell comes about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum NodeKind {
    Read(Source),
    Op(Op, Vec<NodeId>),
    Lookup(Lookup),
    /// A sum of reads, which are all else that its nest holds. The result's levels are the first axes, and index what
    /// the nest writes. It is summed over the others. A back end may have it
    /// [take views](crate::schedule::Schedule::with_views_in_sums) of its reads.
    ListReduction(ListReduction, Vec<NodeId>),
    /// The index along the only axis, as a scalar in `I64`. Its nest computes nothing else.
    Position,
}

/// A read at an index that the cell computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    /// In terms of the axes and [`Var::LookedUp`](crate::Var::LookedUp).
    pub source: Source,
    /// The value that gives the index, in `I64`.
    pub index: NodeId,
    /// The index must be at least 0, and below this.
    pub length: Extent,
    /// What to report otherwise. The result is then arbitrary, but nothing is read out of bounds.
    pub fault: FaultId,
}

impl Node {
    /// The values that this one is computed from.
    pub fn args(&self) -> &[NodeId] {
        match &self.kind {
            NodeKind::Op(_, args) | NodeKind::ListReduction(_, args) => args,
            NodeKind::Lookup(lookup) => std::slice::from_ref(&lookup.index),
            NodeKind::Read(_) | NodeKind::Position => &[],
        }
    }

    /// The memory that a read or a look-up addresses.
    pub fn memory(&self) -> Option<&Source> {
        if let NodeKind::Lookup(lookup) = &self.kind { Some(&lookup.source) } else { self.source() }
    }

    /// Whether it is a plain read, or an operation that a row's threads can do without going through memory.
    pub fn is_rowwise(&self) -> bool {
        match &self.kind {
            NodeKind::Read(_) => true,
            NodeKind::Op(op, _) => {
                op.is_elementwise()
                    || matches!(op, Op::Constant(..) | Op::MatMul | Op::Slice { .. } | Op::Reduce(_))
            }
            NodeKind::Lookup(_) | NodeKind::ListReduction(..) | NodeKind::Position => false,
        }
    }

    /// Whether it can make a call fail, and so must run even if nothing uses it.
    pub fn can_fail(&self) -> bool {
        matches!(self.kind, NodeKind::Lookup(_) | NodeKind::Op(Op::Check(_), _))
    }

    /// The source, if this is a read.
    pub fn source(&self) -> Option<&Source> {
        if let NodeKind::Read(source) = &self.kind { Some(source) } else { None }
    }

    /// The operation, if this is one.
    pub fn op(&self) -> Option<&Op> {
        if let NodeKind::Op(op, _) = &self.kind { Some(op) } else { None }
    }

    /// The same node in a cell whose values have other ids.
    pub fn renumbered(&self, new_id: impl Fn(NodeId) -> NodeId) -> Self {
        let mut node = self.clone();
        match &mut node.kind {
            NodeKind::Op(_, args) | NodeKind::ListReduction(_, args) => {
                args.iter_mut().for_each(|arg| *arg = new_id(*arg))
            }
            NodeKind::Lookup(lookup) => lookup.index = new_id(lookup.index),
            NodeKind::Read(_) | NodeKind::Position => {}
        }
        node
    }
}
