//! Finds the constants that can be stored as the panels that the matmul kernel reads.

use wavefold_ir::nests::{BufferId, Nest, NodeId};
use wavefold_ir::schedule::Stage;
use wavefold_ir::{Arena, DType, Op};

use super::adapt::Adapted;

/// Narrows some buffers to those that calls read only as the matrices of matmuls, and only among each other.
pub(crate) fn only_matrices(schedule: &Adapted, mut chosen: Arena<BufferId, bool>) -> Arena<BufferId, bool> {
    let nests = schedule.run.iter().flat_map(Stage::members).map(|member| &schedule.nests.nests[member.nest]);
    let nests = Vec::from_iter(nests.map(|nest| (nest, matrices(nest))));
    schedule.views.hosts().for_each(|host| chosen[host] = false);
    loop {
        let before = chosen.clone();
        for (nest, is_matrix) in &nests {
            for (id, source) in nest.cell.iter().filter_map(|(id, node)| Some((id, node.memory()?))) {
                if !(source.accesses().all(|access| chosen[access.buffer]) && is_matrix[id]) {
                    source.accesses().for_each(|access| chosen[access.buffer] = false);
                }
            }
        }
        if chosen == before {
            return chosen;
        }
    }
}

/// Whether each value is a read of f32 that is used only as the matrix of matmuls.
fn matrices(nest: &Nest) -> Arena<NodeId, bool> {
    let mut is_matrix = nest
        .cell
        .map(|node| node.source().is_some() && node.dtype == DType::F32 && node.shape.elements() > 0);
    for node in nest.cell.values() {
        let others = if node.op() == Some(&Op::MatMul) { &node.args()[..1] } else { node.args() };
        others.iter().for_each(|&arg| is_matrix[arg] = false);
    }
    nest.writes.iter().for_each(|write| is_matrix[write.value] = false);
    is_matrix
}
