//! The second level: flat loop nests that read and write buffers through affine index maps.
//!
//! Every run-time size is at least 1 here; [`Program::with_empty`] covers the other calls.

mod dependence;
mod distribute;
mod enclose;
mod flatten;
mod fuse;
mod hoist;
mod linear;
mod print;
mod prune;
mod ragged;
mod roll;
mod simplify;
mod source;
mod tabulate;
mod verify;

use std::collections::{BTreeSet, HashMap};

pub use dependence::{Dependence, Graph};
pub use enclose::Enclosure;
pub(crate) use linear::Piece;
pub use linear::{Carry, LinearScan};
pub use ragged::RowLength;
pub use source::{Access, Pin, Source};

use crate::program::{FaultId, InputId, Label, OutputId, Program, Total};
use crate::{Affine, Arena, Extent, Formulas, Op, Shape, SizeId, Type, Verify, id};

id!(
    /// A buffer.
    BufferId, "m"
);
id!(
    /// A loop nest.
    NestId, "nest"
);
id!(
    /// A value of a cell.
    NodeId, "v"
);

/// Turns a verified program into as few nests as its dependences allow.
pub fn lower(program: &Program) -> Nests {
    type Pass = fn(&mut Nests);
    let passes: [(&str, Pass); 6] = [
        ("fuse", fuse::fuse),
        ("tabulate", tabulate::tabulate),
        ("distribute", distribute::distribute),
        ("roll", roll::roll),
        ("simplify", simplify::simplify),
        ("hoist", hoist::hoist),
    ];
    let tidy = |nests, pass| prune::prune(nests).verified_after(pass);
    passes.into_iter().fold(tidy(flatten::flatten(program), "flatten"), |mut nests, (name, pass)| {
        pass(&mut nests);
        tidy(nests, name)
    })
}

/// A graph of nests. Each tensor of a buffer is written once, so only true dependences order them.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Nests {
    /// The names of the run-time sizes.
    pub sizes: Arena<SizeId, String>,
    pub formulas: Formulas,
    /// The message of each fault.
    pub faults: Arena<FaultId, String>,
    pub buffers: Arena<BufferId, Buffer>,
    pub nests: Arena<NestId, Nest>,
    /// The axes of the [checkpointed](crate::program::Loop::is_checkpointed) loops.
    pub chunks: Vec<Axis>,
    /// Whether they have a backward pass.
    pub is_gradient: bool,
}

/// Nested lists of tensors in memory.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Buffer {
    /// Derived from the user's text; not unique.
    pub name: String,
    pub ty: Type,
    pub kind: BufferKind,
    /// Whether it holds one of [`Program::may_round`].
    pub may_round: bool,
}

/// Who fills a buffer and who reads it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BufferKind {
    /// Given with each call.
    Input(InputId),
    /// These weights, one after another.
    Weights(Vec<InputId>),
    /// Returned by each call, and never read.
    Output(OutputId),
    /// Written by one nest, one tensor at each point of its [levels](Nest::levels).
    Temporary,
    /// The part of a temporary that later stages of a schedule read.
    Export,
}

/// One cell, evaluated at every point of a box.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Nest {
    pub axes: Vec<Axis>,
    pub cell: Cell,
    pub writes: Vec<Write>,
}

/// One loop of a nest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Its length.
    pub extent: Extent,
    /// Equal for axes that come from the same loop of the program.
    pub origin: usize,
}

/// Tensor operations, each after its arguments.
pub type Cell = Arena<NodeId, Node>;

/// One value of a cell.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Node {
    pub kind: NodeKind,
    pub shape: Shape,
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
    /// the nest writes. It is summed over the others.
    Total(Total, Vec<NodeId>),
    /// The index along the only axis, as a scalar. Its nest computes nothing else.
    Position,
}

/// A read at an index that the cell computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    /// In terms of the axes and [`Var::LookedUp`](crate::Var::LookedUp).
    pub source: Source,
    /// The value that gives the index.
    pub index: NodeId,
    /// The index must be a whole number below this.
    pub length: Extent,
    /// What to report otherwise. The result is then arbitrary, but nothing is read out of bounds.
    pub fault: FaultId,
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

impl Node {
    /// The values that this one is computed from.
    pub fn args(&self) -> &[NodeId] {
        match &self.kind {
            NodeKind::Op(_, args) | NodeKind::Total(_, args) => args,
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
            NodeKind::Op(op, _) => !matches!(op, Op::Concat | Op::Rearrange(_) | Op::Columns(_)),
            NodeKind::Lookup(_) | NodeKind::Total(..) | NodeKind::Position => false,
        }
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
            NodeKind::Op(_, args) | NodeKind::Total(_, args) => {
                args.iter_mut().for_each(|arg| *arg = new_id(*arg))
            }
            NodeKind::Lookup(lookup) => lookup.index = new_id(lookup.index),
            NodeKind::Read(_) | NodeKind::Position => {}
        }
        node
    }
}

impl Nest {
    /// The extent of each axis.
    pub fn extents(&self) -> Vec<Extent> {
        self.axes.iter().map(|axis| axis.extent).collect()
    }

    /// The total that it computes, if it is such a nest, with its arguments.
    pub fn total(&self) -> Option<(&Total, &[NodeId])> {
        let last = self.cell.values().next_back()?;
        if let NodeKind::Total(total, args) = &last.kind { Some((total, args)) } else { None }
    }

    /// How many of its axes index what it writes: all, unless it sums over some.
    pub fn levels(&self) -> usize {
        self.total().map_or(self.axes.len(), |(total, _)| total.levels())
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

    /// Every product, with its left side and its matrix.
    pub fn products(&self) -> impl Iterator<Item = (NodeId, NodeId, NodeId)> + '_ {
        let products = self.cell.iter().filter(|(_, node)| node.op() == Some(&Op::MatMul));
        products.map(|(id, node)| (id, node.args()[0], node.args()[1]))
    }

    /// Computes a fact about each value from the facts about the values before it.
    pub fn analyse<T>(&self, mut fact: impl FnMut(&Node, &Arena<NodeId, T>) -> T) -> Arena<NodeId, T> {
        let mut facts = Arena::default();
        for node in self.cell.values() {
            facts.push(fact(node, &facts));
        }
        facts
    }

    /// The axes along which each value can differ.
    pub fn varying_axes(&self) -> Arena<NodeId, BTreeSet<usize>> {
        self.analyse(|node, axes: &Arena<NodeId, BTreeSet<usize>>| {
            let mut own = node.memory().map(Source::axes).unwrap_or_default();
            own.extend((node.kind == NodeKind::Position).then_some(0));
            own.extend(node.args().iter().flat_map(|&arg| &axes[arg]));
            own
        })
    }

    /// Whether each value is computed only from buffers that `allowed` accepts.
    pub fn reads_only(&self, allowed: impl Fn(BufferId) -> bool) -> Arena<NodeId, bool> {
        self.built_from(|node| {
            node.memory().is_none_or(|source| source.accesses().all(|access| allowed(access.buffer)))
        })
    }

    /// Whether each value is the same in every call, given the buffers that are.
    pub fn fixed_values(&self, is_constant: impl Fn(BufferId) -> bool) -> Arena<NodeId, bool> {
        self.built_from(|node| match &node.kind {
            NodeKind::Read(source) => {
                source.accesses().all(|access| is_constant(access.buffer)) && !source.needs_sizes()
            }
            // It may fail, which is for a call to report.
            NodeKind::Lookup(_) => false,
            // The number of its terms may differ.
            NodeKind::Total(..) => false,
            NodeKind::Op(..) | NodeKind::Position => true,
        })
    }

    /// Whether each value, and all that it is computed from, passes a test.
    fn built_from(&self, passes: impl Fn(&Node) -> bool) -> Arena<NodeId, bool> {
        self.analyse(|node, facts| node.args().iter().all(|&arg| facts[arg]) && passes(node))
    }

    /// The roots and what they are computed from, looking into only the values that `expands` accepts.
    fn needed(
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
    fn excerpt(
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
    fn keep(&mut self, value: NodeId, buffers: &mut Arena<BufferId, Buffer>) -> Access {
        let node = &self.cell[value];
        let name = node.label.name.clone().unwrap_or_else(|| node.op().map_or("copy".into(), Op::name));
        let ty = Type { lists: self.extents()[..self.levels()].into(), shape: node.shape.clone() };
        let buffer = buffers.push(Buffer { name, ty, kind: BufferKind::Temporary, may_round: false });
        let target = Access { buffer, index: Affine::identity(self.levels()) };
        self.writes.push(Write { value, target: target.clone(), only_at: Vec::new() });
        target
    }
}

impl Nests {
    /// The nest and value that fill each temporary.
    pub fn writers(&self) -> Arena<BufferId, Option<(NestId, NodeId)>> {
        let mut writers = self.buffers.map(|_| None);
        for (id, nest) in self.nests.iter() {
            for write in nest.writes.iter().filter(|write| self.is_temporary(write.target.buffer)) {
                writers[write.target.buffer] = Some((id, write.value));
            }
        }
        writers
    }

    /// The checkpointed loop around a nest, which is then its first axis.
    pub fn chunks_of(&self, nest: NestId) -> Option<Axis> {
        self.nests[nest].axes.first().copied().filter(|axis| self.chunks.contains(axis))
    }

    /// Whether a buffer is a [`BufferKind::Temporary`].
    pub fn is_temporary(&self, buffer: BufferId) -> bool {
        self.buffers[buffer].kind == BufferKind::Temporary
    }

    /// Whether each buffer is the same in every call: a weight, or made from weights by such nests alone.
    pub fn constant_buffers(&self) -> Arena<BufferId, bool> {
        let mut constant = self.buffers.map(|buffer| {
            let fixed = buffer.ty.lists.iter().all(|extent| matches!(extent, Extent::Fixed(_)));
            fixed && !matches!(buffer.kind, BufferKind::Input(_) | BufferKind::Output(_))
        });
        loop {
            let before = constant.clone();
            for nest in self.nests.values() {
                let written = || nest.writes.iter().map(|write| write.target.buffer);
                let is_fixed = written().all(|buffer| constant[buffer])
                    && nest.fixed_values(|buffer| constant[buffer]).values().all(|&fixed| fixed);
                if !is_fixed {
                    written().for_each(|buffer| constant[buffer] = false);
                }
            }
            if constant == before {
                return constant;
            }
        }
    }

    /// Replaces every access that any nest reads.
    fn redirect(&mut self, mut replace: impl FnMut(&Access) -> Source) {
        self.nests.values_mut().for_each(|nest| nest.map_sources(|source| source.redirect(&mut replace)));
    }
}
