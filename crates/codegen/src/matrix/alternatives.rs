//! Attaches the schedules with matrix steps to that of the program as it was written.
//!
//! All get the same numbers for the buffers that a caller fills or takes, so an executor need not know which one a plan
//! was made of.

use std::sync::Arc;

use wavefold_ir::nests::{Access, Buffer, BufferId, BufferKind, Nests, Source, lower};
use wavefold_ir::program::Program;
use wavefold_ir::schedule::{Schedule, schedule};
use wavefold_ir::{Arena, Extent};

use super::absorb::absorb;

/// `separated` computes what `plain` does, with [matrix steps](super::separate_matrix_states).
pub fn with_alternatives(plain: &Schedule, separated: &Program) -> Schedule {
    let (mut plain, nests) = (plain.clone(), lower(separated));
    let mut all = vec![absorb(nests.clone(), true), absorb(nests, false)];
    all.dedup_by_key(|nests| nests.to_string());
    // Layers may have been rolled in one and not in the other, so that their weights are stacked differently.
    for buffer in all[0].buffers.values().filter(|buffer| is_given(buffer)) {
        if find(&plain.nests, buffer).is_none() {
            plain.nests.buffers.push(buffer.clone());
            plain.rings.push(None);
        }
    }
    let schedules = all.into_iter().map(|nests| schedule(numbered_like(nests, &plain.nests)));
    let is_split_alike = |it: &Schedule| it.forward_stages().is_some() == plain.forward_stages().is_some();
    Schedule { alternatives: schedules.filter(is_split_alike).map(Arc::new).collect(), ..plain }
}

fn is_given(buffer: &Buffer) -> bool {
    !matches!(buffer.kind, BufferKind::Temporary | BufferKind::Export)
}

fn find(nests: &Nests, buffer: &Buffer) -> Option<BufferId> {
    let is_same = |it: &Buffer| is_given(buffer) && it.kind == buffer.kind;
    nests.buffers.iter().find(|(_, it)| is_same(it)).map(|(id, _)| id)
}

/// The other's own buffers keep their numbers too, as empty ones.
fn numbered_like(mut nests: Nests, other: &Nests) -> Nests {
    let mut buffers = other.buffers.map(|buffer| {
        let empty = Buffer { ty: buffer.ty.with_lists(vec![Extent::Fixed(0)]), ..buffer.clone() };
        if is_given(buffer) { buffer.clone() } else { empty }
    });
    let new_ids: Arena<BufferId, BufferId> = nests.buffers.map(|buffer| {
        let id = find(other, buffer).unwrap_or_else(|| buffers.push(buffer.clone()));
        // The same numbers may have another shape here.
        buffers[id] = buffer.clone();
        id
    });
    let renamed = |access: &Access| Access { buffer: new_ids[access.buffer], ..access.clone() };
    for nest in nests.nests.values_mut() {
        nest.map_sources(|source| source.redirect(&mut |access| Source::At(renamed(access))));
        nest.writes.iter_mut().for_each(|write| write.target = renamed(&write.target));
        nest.update_carries();
    }
    Nests { buffers, ..nests }
}
