//! Stores the constants that are only matrices as the panels that the matmul kernels read.

use wavefold_ir::nests::{BufferId, Nest, NodeId};
use wavefold_ir::schedule::Stage;
use wavefold_ir::{Arena, DType, Op};

use super::adapt::Adapted;
use crate::Result;
use crate::kernels::{Format, Packing, Vectors};
use crate::memory::{Aligned, Spares};
use crate::threads::Copiers;

/// That of each buffer that is packed.
pub(crate) type Formats = Arena<BufferId, Option<Format>>;

/// Packs what it can of the constants. Matrices become bytes if that loses nothing, and it `allows_bytes`.
pub(crate) fn pack(
    schedule: &Adapted,
    constants: &mut Arena<BufferId, Option<Aligned>>,
    vectors: Vectors,
    allows_bytes: bool,
    spares: &mut Spares,
    copiers: Copiers,
) -> Result<Formats> {
    let buffers = &schedule.nests.buffers;
    let dimensions = |id: BufferId| buffers[id].ty.shape.as_matrix();
    let packing = |id| dimensions(id).map(|[_, k, n]| Packing::new(k, n, vectors));
    let is_packed = only_matrices(schedule, constants.map(Option::is_some));
    let mut formats = is_packed.map(|&is_packed| is_packed.then_some(Format::Floats));

    let mut bytes = buffers.map(|_| None);
    if allows_bytes && vectors.matmul_kernel(Format::Integers).is_some() {
        for id in buffers.ids().filter(|&id| is_packed[id] && matches!(dimensions(id), Some([1, ..]))) {
            if let (Some(plain), Some(packing)) = (&constants[id], packing(id)) {
                bytes[id] = packing.pack_bytes(plain.get())?;
            }
        }
    }
    // Matrices that one read chooses among need one format. Integers are also bytes with a scale.
    if bytes.values().any(Option::is_some) {
        let are_scaled =
            buffers.ids().map(|id| bytes[id].is_some() && packing(id).is_some_and(Packing::suits_scaled));
        let are_integers = bytes.map(|it| matches!(it, Some((Format::Integers, _))));
        for (format, candidates) in [(Format::Scaled, are_scaled.collect()), (Format::Integers, are_integers)]
        {
            let chosen = only_matrices(schedule, candidates);
            buffers.ids().filter(|&id| chosen[id]).for_each(|id| formats[id] = Some(format));
        }
    }

    for (id, constant) in buffers.ids().zip(constants.values_mut()) {
        match (formats[id], constant, packing(id), bytes[id].take()) {
            (Some(Format::Floats), Some(plain), Some(packing), _) => {
                let mut packed = spares.take(packing.packed_length(plain.get()))?;
                copiers.run(plain.get().len(), packing.jobs(plain.get(), packed.get_mut()))?;
                spares.give_back(std::mem::replace(plain, packed));
            }
            (Some(_), Some(plain), _, Some((_, packed))) => *plain = packed,
            _ => {}
        }
    }
    Ok(formats)
}

/// Narrows some buffers to those that calls read only as the matrices of matmuls, and only among each other.
fn only_matrices(schedule: &Adapted, mut chosen: Arena<BufferId, bool>) -> Arena<BufferId, bool> {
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
