//! How early each value of a cell can be computed.

use wavefold_ir::nests::{NodeId, NodeKind};
use wavefold_ir::{Arena, Op};

use crate::compiler::loops::Loops;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Phase {
    /// Once for a block, since it is the same at all its steps and rows.
    Once,
    /// For all the steps of a block together, since it needs no carry.
    Ahead,
    Step,
}

pub(crate) fn phases(loops: &Loops) -> Arena<NodeId, Phase> {
    let (nest, varying) = (loops.nest, &loops.varying);
    let mut phases: Arena<NodeId, Phase> = Arena::default();
    let mut is_matrix = nest.cell.map(|_| false);
    nest.matmuls().for_each(|(.., matrix)| is_matrix[matrix] = true);
    for (id, node) in nest.cell.iter() {
        let varies = |axis: Option<usize>| axis.is_some_and(|axis| varying[id].contains(&axis));
        let own = match &node.kind {
            NodeKind::Lookup(_) | NodeKind::ListReduction(..) | NodeKind::Position => Phase::Step,
            NodeKind::Read(source) if source.accesses().any(|access| loops.is_own_track(access)) => {
                Phase::Step
            }
            NodeKind::Op(Op::MatMul, args) if phases[args[1]] != Phase::Once => Phase::Step,
            _ if !loops.varies_in_tile(id) && !varies(loops.member.sweep) => Phase::Once,
            _ if !loops.is_shared(id) && !is_matrix[id] => Phase::Ahead,
            _ => Phase::Step,
        };
        phases.push(node.args().iter().map(|&arg| phases[arg]).fold(own, Phase::max));
    }
    phases
}
