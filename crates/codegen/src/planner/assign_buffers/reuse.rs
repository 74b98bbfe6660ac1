//! Finds the kept buffers that can lie inside another.

use wavefold_ir::nests::{Access, BufferId, BufferKind, Nest, NestId, Nests, Write};
use wavefold_ir::{Affine, Extent, Op};

use super::kept::Kept;
use crate::context::{Alias, BufferAssignment};

/// The output that the same value goes to at every point.
pub(super) fn in_output(nests: &Nests, kept: &Kept) -> Option<Alias> {
    let nest = &nests.nests[kept.writer.0];
    let always = |write: &&Write| write.value == kept.writer.1 && write.only_at.is_empty();
    nest.writes.iter().filter(always).find(|write| write.target.buffer == kept.buffer)?;
    let is_output = |write: &&Write| matches!(nests.buffers[write.target.buffer].kind, BufferKind::Output(_));
    let host = nest.writes.iter().filter(always).find(is_output)?.target.clone();
    Some(Alias { host, column: 0, overwriter: None })
}

/// Puts what only this nest reads, once at each point, where it stores its results at that point.
///
/// In a join, guests start where a part does, so that a column stays with one unit.
pub(super) fn in_place(
    nests: &Nests,
    id: NestId,
    kept: &[Kept],
    buffers: &BufferAssignment,
) -> Vec<(BufferId, Alias)> {
    let (nest, width) = (&nests.nests[id], |buffer: BufferId| nests.buffers[buffer].ty.shape.width());
    let is_kept =
        |write: &&Write| write.only_at.is_empty() && kept.iter().any(|it| it.buffer == write.target.buffer);
    let mut hosts = Vec::from_iter(nest.writes.iter().filter(is_kept).map(|write| (write, 0)));
    let guests = kept.iter().filter_map(|guest| {
        let [(_, read)] = guest.readers[..].try_into().ok().filter(|&[(reader, _)]: &[_; 1]| reader == id)?;
        let access = nest.cell[read].source()?.as_access().filter(|it| is_each_point(nests, nest, it))?;
        // A host's guests would otherwise have guests of their own.
        buffers.aliases.values().all(|other| other.host.buffer != guest.buffer).then_some(())?;
        let (host, used) = hosts.iter_mut().find(|(host, used)| {
            let (buffer, cell) = (host.target.buffer, &nest.cell);
            let part = if cell[host.value].op() == Some(&Op::Concat) {
                cell[host.value].args()[0]
            } else {
                host.value
            };
            buffers.is_narrow(buffer) == buffers.is_narrow(guest.buffer)
                && width(guest.buffer).is_multiple_of(cell[part].shape.width())
                && used + width(guest.buffer) <= width(buffer)
        })?;
        let column = std::mem::replace(used, *used + width(guest.buffer));
        // The access is its own inverse, so it also gives the point that reads each tensor.
        let host = host.target.substitute(&|axis| access.index[axis].clone());
        Some((guest.buffer, Alias { host, column, overwriter: Some(id) }))
    });
    guests.collect()
}

/// Whether an access goes through a whole buffer, each level along the axis of the same position, in either direction.
fn is_each_point(nests: &Nests, nest: &Nest, access: &Access) -> bool {
    let follows = |(axis, (index, &extent)): (usize, (&Affine, &Extent))| {
        [Affine::axis(axis), Affine::from(extent) - 1 - Affine::axis(axis)].contains(index)
    };
    let extents = nest.extents();
    nests.buffers[access.buffer].ty.lists == extents
        && access.index.iter().zip(&extents).enumerate().all(follows)
}
