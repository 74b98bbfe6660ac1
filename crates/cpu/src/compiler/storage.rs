//! How one call lays its buffers out.

use wavefold_ir::nests::{Access, BufferId, BufferKind, Node};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Affine, Arena, Op, Sizes};

use crate::kernels::{Packing, Vectors};
use crate::memory::LINE;

pub(crate) struct Storage<'a> {
    pub schedule: &'a Schedule,
    pub sizes: &'a Sizes,
    pub vectors: Vectors,
    pub is_packed: &'a Arena<BufferId, bool>,
    /// The hyperplanes that each ring keeps, which may be more than the schedule needs.
    pub windows: Arena<BufferId, usize>,
    pub concat_parts: Arena<BufferId, Option<ConcatPart>>,
}

/// The place of a temporary among the columns of an output.
pub(crate) struct ConcatPart {
    /// In terms of the temporary's own index.
    host: Access,
    column: usize,
}

/// Where a tensor starts, in numbers.
pub(crate) struct Address {
    pub buffer: BufferId,
    pub offset: Affine,
    /// For a ring, its hyperplane, its window, and the distance between its slots.
    pub ring: Option<(Affine, i64, i64)>,
}

impl<'a> Storage<'a> {
    pub fn new(
        schedule: &'a Schedule,
        sizes: &'a Sizes,
        vectors: Vectors,
        is_packed: &'a Arena<BufferId, bool>,
    ) -> Self {
        let windows = schedule.rings.map(|ring| ring.as_ref().map_or(1, |ring| ring.window));
        Self { schedule, sizes, vectors, is_packed, windows, concat_parts: schedule.rings.map(|_| None) }
    }

    /// If all that a stage does is to join whole temporaries into an output, puts them there instead, and says so.
    pub fn elide_concat(&mut self, stage: &Stage, is_written: impl Fn(BufferId) -> bool) -> bool {
        let Some(concat_parts) = self.concat_parts_of(stage, is_written) else { return false };
        concat_parts
            .into_iter()
            .for_each(|(buffer, concat_part)| self.concat_parts[buffer] = Some(concat_part));
        true
    }

    fn concat_parts_of(
        &self,
        stage: &Stage,
        is_written: impl Fn(BufferId) -> bool,
    ) -> Option<Vec<(BufferId, ConcatPart)>> {
        let nests = &self.schedule.nests;
        let [member] = stage.members()[..] else { return None };
        let nest = &nests.nests[member.nest];
        let [write] = &nest.writes[..] else { return None };
        let joined = &nest.cell[write.value];
        let parts =
            if joined.op() == Some(&Op::Concat) { joined.args() } else { std::slice::from_ref(&write.value) };
        let is_output = matches!(nests.buffers[write.target.buffer].kind, BufferKind::Output(_));
        let only_joins = nest.cell.ids().all(|id| id == write.value || parts.contains(&id));
        (is_output && only_joins && write.only_at.is_empty() && joined.shape.rows() == 1).then_some(())?;

        let (mut concat_parts, mut column) = (Vec::<(BufferId, ConcatPart)>::new(), 0);
        for part in parts.iter().map(|&part| &nest.cell[part]) {
            let &Access { buffer, ref index } = part.source()?.as_access()?;
            let is_free = is_written(buffer)
                && self.schedule.rings[buffer].is_none()
                && self.concat_parts[buffer].is_none()
                && concat_parts.iter().all(|(other, _)| *other != buffer);
            (is_free && index.len() == nest.axes.len()).then_some(())?;
            // Each axis must run through one list of the temporary, forwards or backwards.
            let inverse = nest.axes.iter().enumerate().map(|(axis, along)| {
                let backwards = |axis| Affine::from(along.extent) - 1 - Affine::axis(axis);
                let lists = nests.buffers[buffer].ty.lists.iter().zip(index).enumerate();
                lists.filter(|(_, (extent, _))| **extent == along.extent).find_map(|(list, (_, index))| {
                    (index.as_axis() == Some(axis))
                        .then(|| Affine::axis(list))
                        .or_else(|| (*index == backwards(axis)).then(|| backwards(list)))
                })
            });
            let inverse: Vec<_> = inverse.collect::<Option<_>>()?;
            concat_parts.push((
                buffer,
                ConcatPart { host: write.target.substitute(&|axis| inverse[axis].clone()), column },
            ));
            column += part.shape.width();
        }
        Some(concat_parts)
    }

    /// The buffer whose memory holds this one.
    pub fn host(&self, buffer: BufferId) -> BufferId {
        self.concat_parts[buffer].as_ref().map_or(buffer, |concat_part| concat_part.host.buffer)
    }

    pub fn holds_packed(&self, node: &Node) -> bool {
        node.source().is_some_and(|source| source.accesses().any(|access| self.is_packed[access.buffer]))
    }

    /// The numbers in a buffer that is not packed; saturates instead of overflowing.
    pub fn elements(&self, buffer: BufferId) -> usize {
        let least = self.schedule.elements(buffer, self.sizes);
        let Some(ring) = &self.schedule.rings[buffer] else { return least };
        let tensors = least / ring.window / self.schedule.nests.buffers[buffer].ty.shape.elements().max(1);
        tensors.saturating_mul(self.windows[buffer]).saturating_mul(self.tensor_length(buffer))
    }

    /// The numbers that a tensor takes up. In a ring that is whole cache lines, so that threads share none.
    pub fn tensor_length(&self, buffer: BufferId) -> usize {
        let shape = &self.schedule.nests.buffers[buffer].ty.shape;
        match shape.as_matrix().filter(|_| self.is_packed[buffer]) {
            Some([blocks, k, n]) => blocks * Packing::new(k, n, self.vectors).length(),
            None if self.schedule.rings[buffer].is_some() => shape.elements().next_multiple_of(LINE),
            None => shape.elements(),
        }
    }

    /// The columns of each row that may be touched.
    pub fn room(&self, buffer: BufferId) -> usize {
        let shape = &self.schedule.nests.buffers[buffer].ty.shape;
        if shape.rows() == 1 { self.tensor_length(buffer) } else { shape.width() }
    }

    pub fn address(&self, access: &Access) -> Address {
        if let Some(ConcatPart { host, column }) = &self.concat_parts[access.buffer] {
            let address = self.address(&host.substitute(&|list| access.index[list].clone()));
            return Address { offset: address.offset + *column as i64, ..address };
        }
        let (buffer, mut coordinates) = (access.buffer, self.schedule.coordinates(access));
        // Each track's slots lie together, since a thread takes several steps of one track.
        if let Some(ring) = &self.schedule.rings[buffer] {
            coordinates[..ring.normal.iter().filter(|&&slope| slope != 0).count()].rotate_left(1);
        }
        let (mut offset, mut ring, mut distance) =
            (Affine::default(), None, self.tensor_length(buffer) as i64);
        for coordinate in coordinates.into_iter().rev() {
            if coordinate.wraps {
                let window = self.windows[buffer] as i64;
                ring = Some((coordinate.index, window, distance));
                distance = distance.wrapping_mul(window);
            } else {
                offset = offset + coordinate.index * distance;
                distance = distance.wrapping_mul(coordinate.extent.get(self.sizes) as i64);
            }
        }
        Address { buffer, offset, ring }
    }
}
