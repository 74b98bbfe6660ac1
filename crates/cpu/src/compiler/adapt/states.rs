//! Keeps a large state only in the buffer that saves it for later stages. The next step finds it there, still in the
//! cache, and a ring beside that would double what each step writes.

use std::collections::HashMap;

use wavefold_ir::nests::{Access, BufferKind, Source, Write};
use wavefold_ir::schedule::{Schedule, Stage};

/// Smaller tensors gain more from a ring, whose rows are aligned and close together.
const LARGE_STATE: usize = 4096;

/// The ring becomes a whole buffer, and the export has no readers left.
pub(super) fn keep_once(schedule: &mut Schedule) {
    let Schedule { nests, run, rings, .. } = schedule;
    let mut replaced = HashMap::new();
    for member in run.iter().filter(|stage| matches!(stage, Stage::Wavefront(_))).flat_map(Stage::members) {
        let nest = &nests.nests[member.nest];
        for carry in nest.carries.iter().filter(|carry| nest.cell[carry.next].shape.elements() >= LARGE_STATE)
        {
            let saves = |write: &&Write| {
                let export = &nests.buffers[write.target.buffer];
                write.value == carry.next
                    && export.kind == BufferKind::Export
                    && export.ty == nests.buffers[carry.buffer].ty
                    && write.only_at.is_empty()
            };
            replaced.extend(nest.writes.iter().find(saves).map(|write| (write.target.buffer, carry.buffer)));
        }
    }
    if replaced.is_empty() {
        return;
    }
    replaced.values().for_each(|&state| rings[state] = None);
    let mut redirect = |access: &Access| {
        Source::At(Access {
            buffer: *replaced.get(&access.buffer).unwrap_or(&access.buffer),
            ..access.clone()
        })
    };
    for nest in nests.nests.values_mut() {
        nest.map_sources(|source| source.redirect(&mut redirect));
        nest.update_carries();
    }
}
