//! Shrinks each temporary of a recurrence to its live window. What later stages read is written a second
//! time, to an export that holds only that part.

use std::collections::HashMap;

use super::{Member, Ring, Stage, Wavefront};
use crate::nests::{Access, Buffer, BufferId, BufferKind, NestId, Nests, Pin, Source, Write};
use crate::{Affine, Arena, Type};

pub(super) fn assign<'a>(
    nests: &mut Nests,
    stages: impl Iterator<Item = &'a Stage>,
) -> Arena<BufferId, Option<Ring>> {
    let dependences = nests.dependences();
    let mut rings = HashMap::new();
    for wavefront in stages.map(outermost) {
        for member in &wavefront.members {
            let Some(axis) = member.sweep else { continue };
            for write in nests.nests[member.nest].writes.clone() {
                let buffer = write.target.buffer;
                let lags = dependences.iter().filter(|d| d.buffer == buffer).filter_map(|d| wavefront.lag(d));
                if nests.is_temporary(buffer) {
                    let window = lags.max().unwrap_or(0) as usize + 1;
                    rings.insert(buffer, Ring { axis, normal: member.normal.clone(), window });
                    export(nests, member.nest, &write, &wavefront);
                }
            }
        }
    }
    nests.buffers.ids().map(|buffer| rings.remove(&buffer)).collect()
}

/// A stage's outermost order in time. A loop is a wavefront along one axis whose lags may be zero.
pub(super) fn outermost(stage: &Stage) -> Wavefront {
    let along_loop = |member: &Member| {
        let normal = (0..member.normal.len()).map(|axis| i64::from(axis == member.bound[0])).collect();
        Member { nest: member.nest, bound: Vec::new(), normal, offset: 0, sweep: Some(member.bound[0]) }
    };
    match stage {
        Stage::Wavefront(wavefront) => wavefront.clone(),
        Stage::Loop { .. } => Wavefront { members: stage.members().into_iter().map(along_loop).collect() },
    }
}

fn export(nests: &mut Nests, producer: NestId, write: &Write, stage: &Wavefront) {
    let whole = nests.buffers[write.target.buffer].clone();
    let mut exports: Vec<Write> = Vec::new();
    let mut redirect = |access: &Access| {
        if access.buffer != write.target.buffer {
            return Source::At(access.clone());
        }
        let (pinned, open): (Vec<_>, Vec<_>) =
            (0..access.index.len()).partition(|&axis| access.index[axis].is_uniform());
        let only_at: Vec<Pin> = pinned.iter().map(|&axis| (axis, access.index[axis].clone())).collect();
        let known =
            exports.iter().find(|export| export.only_at == only_at).map(|export| export.target.buffer);
        let buffer = known.unwrap_or_else(|| {
            let ty = Type {
                lists: open.iter().map(|&axis| whole.ty.lists[axis]).collect(),
                shape: whole.ty.shape.clone(),
            };
            let buffer = nests.buffers.push(Buffer {
                name: format!("{} kept", whole.name),
                ty,
                kind: BufferKind::Export,
                may_round: whole.may_round,
            });
            let target = Access { buffer, index: open.iter().copied().map(Affine::axis).collect() };
            exports.push(Write { value: write.value, target, only_at });
            buffer
        });
        Source::At(Access { buffer, index: open.iter().map(|&axis| access.index[axis].clone()).collect() })
    };
    for reader in nests.nests.ids().filter(|&nest| stage.member(nest).is_none()) {
        nests.nests[reader].map_sources(|source| source.redirect(&mut redirect));
    }
    nests.nests[producer].writes.extend(exports);
}
