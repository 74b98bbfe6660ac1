//! Facts about each value of a cell, such as what it varies with and how often it is used.

use std::collections::BTreeSet;

use super::{BufferId, BufferKind, Nest, Nests, Node, NodeId, NodeKind, Source};
use crate::{Arena, Extent, Op};

impl Nest {
    /// Computes a fact about each value from the facts about the values before it.
    pub fn analyse<T>(&self, mut fact: impl FnMut(&Node, &Arena<NodeId, T>) -> T) -> Arena<NodeId, T> {
        let mut facts = Arena::default();
        for node in self.cell.values() {
            facts.push(fact(node, &facts));
        }
        facts
    }

    /// How often each value is an argument, is stored or is carried on.
    pub fn use_counts(&self) -> Arena<NodeId, usize> {
        let mut counts = self.cell.map(|_| 0);
        let (stored, carried) =
            (self.writes.iter().map(|it| it.value), self.carries.iter().map(|it| it.next));
        let args = self.cell.values().flat_map(Node::args).copied();
        args.chain(stored).chain(carried).for_each(|value| counts[value] += 1);
        counts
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
            NodeKind::Lookup(_) | NodeKind::Op(Op::Check(_), _) => false,
            // The number of its terms may differ.
            NodeKind::ListReduction(..) => false,
            NodeKind::Op(..) | NodeKind::Position => true,
        })
    }

    /// Whether each value, and all that it is computed from, passes a test.
    fn built_from(&self, passes: impl Fn(&Node) -> bool) -> Arena<NodeId, bool> {
        self.analyse(|node, facts| node.args().iter().all(|&arg| facts[arg]) && passes(node))
    }
}

impl Nests {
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
}
