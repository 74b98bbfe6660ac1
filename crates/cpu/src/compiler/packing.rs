//! Finds the constants that can be stored as the panels that the matmul kernel reads.

use wavefold_ir::nests::{BufferId, Nest, NodeId};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Arena, Op};

/// Narrows some buffers to those that calls read only as the matrices of matmuls, and only among each other.
pub(crate) fn only_matrices(schedule: &Schedule, mut chosen: Arena<BufferId, bool>) -> Arena<BufferId, bool> {
    let is_matrix = |nest: &Nest, id: NodeId| {
        let mut users = nest.cell.values().filter(|node| node.args().contains(&id));
        nest.cell[id].source().is_some()
            && nest.cell[id].shape.elements() > 0
            && nest.writes.iter().all(|write| write.value != id)
            && users.all(|user| user.op() == Some(&Op::MatMul) && user.args()[0] != id)
    };
    loop {
        let before = chosen.clone();
        for member in schedule.run.iter().flat_map(Stage::members) {
            let nest = &schedule.nests.nests[member.nest];
            for (id, source) in nest.cell.iter().filter_map(|(id, node)| Some((id, node.memory()?))) {
                if !(source.accesses().all(|access| chosen[access.buffer]) && is_matrix(nest, id)) {
                    source.accesses().for_each(|access| chosen[access.buffer] = false);
                }
            }
        }
        if chosen == before {
            return chosen;
        }
    }
}
