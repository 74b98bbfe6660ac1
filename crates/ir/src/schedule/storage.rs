//! Shrinks each temporary of a recurrence to its live window. What later stages read is written a second
//! time, to an export that holds only that part.

use std::collections::{HashMap, HashSet};

use super::{Member, Ring, Stage, Wavefront};
use crate::nests::{Access, Buffer, BufferId, BufferKind, Nest, NestId, Nests, Pin, Source, Write};
use crate::{Affine, Arena, Extent, Type};

pub(super) fn assign<'a>(
    nests: &mut Nests,
    stages: impl Iterator<Item = &'a Stage>,
) -> Arena<BufferId, Option<Ring>> {
    let dependences = nests.dependences();
    let mut rings = HashMap::new();
    for stage in stages {
        let chunk = stage.chunk(nests);
        let is_per_chunk = chunk.is_some();
        for inner in chunk.unwrap_or(std::slice::from_ref(stage)) {
            let wavefront = outermost(inner, is_per_chunk.into());
            for member in &wavefront.members {
                for write in nests.nests[member.nest].writes.clone() {
                    let buffer = write.target.buffer;
                    match member.sweep {
                        _ if !nests.is_temporary(buffer) => {}
                        Some(axis) => {
                            let stays = |index: &[Affine]| !is_per_chunk || index[0] == Affine::axis(0);
                            let own = dependences.iter().filter(|d| d.buffer == buffer && stays(&d.point));
                            let window = own.filter_map(|d| wavefront.lag(d)).max().unwrap_or(0) as usize + 1;
                            rings.insert(
                                buffer,
                                Ring { axis, normal: member.normal.clone(), window, is_per_chunk },
                            );
                            export(nests, member.nest, &write, |reader, access| {
                                wavefront.member(reader).is_some() && stays(&access.index)
                            });
                        }
                        None if is_per_chunk => {
                            let inside = outermost(stage, 0);
                            export(nests, member.nest, &write, |reader, _| inside.member(reader).is_some());
                        }
                        None => {}
                    }
                }
            }
        }
    }
    // An initial value may now come from an export.
    nests.nests.values_mut().for_each(Nest::update_carries);
    nests.buffers.ids().map(|buffer| rings.remove(&buffer).or_else(|| of_chunks(nests, buffer))).collect()
}

/// Keeps only the last few chunks of what a checkpointed loop writes and nothing else reads.
fn of_chunks(nests: &Nests, buffer: BufferId) -> Option<Ring> {
    let Buffer { ty: Type { lists: levels, .. }, kind, .. } = &nests.buffers[buffer];
    matches!(kind, BufferKind::Temporary | BufferKind::Export).then_some(())?;
    nests.chunks.iter().find(|chunks| levels.first() == Some(&chunks.extent))?;
    let writes = |nest: &NestId| nests.nests[*nest].writes.iter().any(|write| write.target.buffer == buffer);
    let (chunks, mut window) = (nests.chunks_of(nests.nests.ids().find(writes)?)?, None);
    for (reader, nest) in nests.nests.iter() {
        for access in nest.sources().flat_map(Source::accesses).filter(|access| access.buffer == buffer) {
            let (_, shift) =
                access.index[0].as_shifted_axis().filter(|_| nests.chunks_of(reader) == Some(chunks))?;
            window = window.max(Some(shift.unsigned_abs() as usize + 1));
        }
    }
    let normal = (0..levels.len()).map(|axis| i64::from(axis == 0)).collect();
    Some(Ring { axis: 0, normal, window: window.unwrap_or(1), is_per_chunk: false })
}

/// The outermost order in time of a stage within `depth` loops. A loop is a wavefront along one axis whose lags may be zero.
pub(super) fn outermost(stage: &Stage, depth: usize) -> Wavefront {
    let along_loop = |member: &Member| {
        let normal = (0..member.normal.len()).map(|axis| i64::from(axis == member.bound[depth])).collect();
        Member { nest: member.nest, bound: Vec::new(), normal, offset: 0, sweep: Some(member.bound[depth]) }
    };
    match stage {
        Stage::Wavefront(wavefront) => wavefront.clone(),
        Stage::Loop { .. } => Wavefront { members: stage.members().into_iter().map(along_loop).collect() },
    }
}

/// Sends all reads of a temporary to exports, but for those that `stay`.
fn export(nests: &mut Nests, producer: NestId, write: &Write, stay: impl Fn(NestId, &Access) -> bool) {
    let whole = nests.buffers[write.target.buffer].clone();
    // Readers in the same checkpointed loop need only a few chunks, and so get exports of their own.
    let mut exports: Vec<(bool, Write)> = Vec::new();
    let are_inside = nests.nests.ids().map(|reader| {
        nests.chunks_of(reader) == nests.chunks_of(producer) && nests.chunks_of(reader).is_some()
    });
    let are_inside: Arena<NestId, bool> = are_inside.collect();
    let is_stored_whole = axes_stored_whole(nests, write.target.buffer, &stay);
    let mut redirect = |reader: NestId, access: &Access| {
        if access.buffer != write.target.buffer || stay(reader, access) {
            return Source::At(access.clone());
        }
        let (pinned, open): (Vec<_>, Vec<_>) = (0..access.index.len())
            .partition(|&axis| access.index[axis].is_uniform() && !is_stored_whole[axis]);
        let only_at: Vec<Pin> = pinned.iter().map(|&axis| (axis, access.index[axis].clone())).collect();
        let known = exports
            .iter()
            .find(|(is_inside, export)| *is_inside == are_inside[reader] && export.only_at == only_at);
        let known = known.map(|(_, export)| export.target.buffer);
        let buffer = known.unwrap_or_else(|| {
            let ty = whole.ty.with_lists(open.iter().map(|&axis| whole.ty.lists[axis]).collect());
            let buffer = nests.buffers.push(Buffer {
                name: format!("{} kept", whole.name),
                ty,
                kind: BufferKind::Export,
                may_round: whole.may_round,
            });
            let target = Access { buffer, index: open.iter().copied().map(Affine::axis).collect() };
            exports.push((are_inside[reader], Write { value: write.value, target, only_at }));
            buffer
        });
        Source::At(Access { buffer, index: open.iter().map(|&axis| access.index[axis].clone()).collect() })
    };
    for reader in nests.nests.ids() {
        nests.nests[reader].map_sources(|source| source.redirect(&mut |access| redirect(reader, access)));
    }
    nests.nests[producer].writes.extend(exports.into_iter().map(|(_, export)| export));
}

/// Whether an export keeps each axis of a temporary even for reads that fix it, as when they take one layer of a stack.
///
/// If every layer is read, one export takes no more memory than one for each. It is written at every point, so it can
/// [overwrite](super::Aliases::overwrite_in_place) what its nest reads. Layers that each reader takes side by side, such
/// as two directions, are better apart: each can then [lie in an output](super::Aliases::elide_copy).
fn axes_stored_whole(nests: &Nests, buffer: BufferId, stay: &impl Fn(NestId, &Access) -> bool) -> Vec<bool> {
    let readers = nests.nests.iter().map(|(reader, nest)| {
        let accesses = nest.sources().flat_map(Source::accesses);
        Vec::from_iter(accesses.filter(|access| access.buffer == buffer && !stay(reader, access)))
    });
    let readers = Vec::from_iter(readers.filter(|accesses| !accesses.is_empty()));
    let is_whole = |(axis, &extent): (usize, &Extent)| {
        let covers = |accesses: &[&Access]| {
            let fixed = accesses.iter().filter_map(|access| access.index[axis].as_constant());
            extent == Extent::Fixed(HashSet::<_>::from_iter(fixed).len())
        };
        covers(&readers.concat()) && !readers.iter().all(|accesses| covers(accesses))
    };
    nests.buffers[buffer].ty.lists.iter().enumerate().map(is_whole).collect()
}
