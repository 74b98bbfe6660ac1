//! Finds the buffers that one stage fills for later ones, with who writes and who reads them.

use std::collections::BTreeSet;

use wavefold_ir::Arena;
use wavefold_ir::nests::{Buffer, BufferId, BufferKind, NestId, NodeId};
use wavefold_ir::schedule::Schedule;

/// A buffer that one stage fills for later ones.
pub(super) struct Kept {
    pub buffer: BufferId,
    pub writer: (NestId, NodeId),
    pub readers: Vec<(NestId, NodeId)>,
}

pub(super) fn kept_buffers(schedule: &Schedule) -> Vec<Kept> {
    let (nests, constant) = (&schedule.nests, schedule.nests.constant_buffers());
    let mut readers: Arena<BufferId, Vec<_>> = nests.buffers.map(|_| Vec::new());
    for (id, nest) in nests.nests.iter() {
        for (read, source) in nest.cell.iter().filter_map(|(read, node)| Some((read, node.memory()?))) {
            BTreeSet::from_iter(source.accesses().map(|it| it.buffer))
                .into_iter()
                .for_each(|it| readers[it].push((id, read)));
        }
    }
    let writes = nests.nests.iter().filter(|(_, nest)| nest.total().is_none());
    let writes = writes
        .flat_map(|(id, nest)| nest.writes.iter().map(move |write| (write.target.buffer, (id, write.value))));
    let is_kept = |buffer: BufferId| {
        let Buffer { kind, ty, .. } = &nests.buffers[buffer];
        // Eight 16-bit numbers are what one copy moves.
        matches!(kind, BufferKind::Temporary | BufferKind::Export)
            && schedule.rings[buffer].is_none()
            && !constant[buffer]
            && ty.shape.rows() == 1
            && ty.shape.width().is_multiple_of(8)
    };
    writes
        .filter(|&(buffer, _)| is_kept(buffer))
        .map(|(buffer, writer)| Kept { buffer, writer, readers: readers[buffer].clone() })
        .collect()
}
