//! Where each buffer lives. What a gradient keeps between its passes is most of its memory, so some of those buffers
//! hold 16-bit numbers, and some lie inside others.

mod rounding;
mod sharing;

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Access, Buffer, BufferId, BufferKind, NestId, NodeId};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, Precision};

#[derive(Clone, Debug, Default)]
pub(crate) struct Homes {
    /// The buffers that hold numbers in the precision of operands.
    narrow: BTreeSet<BufferId>,
    guests: BTreeMap<BufferId, Guest>,
}

/// A buffer that has no memory of its own.
#[derive(Clone, Debug)]
struct Guest {
    /// The tensor that holds each of its own, whose indices are the axes.
    host: Access,
    column: usize,
    /// The nest that replaces each of its numbers with the host's, if there is one.
    overwriter: Option<NestId>,
}

/// A buffer that one stage fills for later ones.
struct Kept {
    buffer: BufferId,
    writer: (NestId, NodeId),
    readers: Vec<(NestId, NodeId)>,
}

impl Homes {
    /// `plain` are the nests that can only address f32. `careless` are those that must not overwrite what they read,
    /// because they may read it again.
    pub fn new(schedule: &Schedule, precision: Precision, plain: &[NestId], careless: &[NestId]) -> Self {
        let mut kept = if schedule.nests.is_gradient { kept_buffers(schedule) } else { Vec::new() };
        kept.retain(|it| it.readers.iter().chain([&it.writer]).all(|(nest, _)| !plain.contains(nest)));
        let mut homes = Self::default();
        homes
            .guests
            .extend(kept.iter().filter_map(|it| Some((it.buffer, sharing::in_output(&schedule.nests, it)?))));
        kept.retain(|it| !homes.guests.contains_key(&it.buffer));
        if matches!(precision, Precision::F16 | Precision::Bf16) {
            homes.narrow.extend(
                kept.iter().filter(|it| rounding::may_be_narrow(&schedule.nests, it)).map(|it| it.buffer),
            );
        }
        for member in schedule.run.iter().flat_map(|stage| stage.members()) {
            if member.sweep.is_some() && !careless.contains(&member.nest) {
                let guests = sharing::in_place(&schedule.nests, member.nest, &kept, &homes);
                homes.guests.extend(guests);
            }
        }
        homes
    }

    pub fn is_narrow(&self, buffer: BufferId) -> bool {
        self.narrow.contains(&buffer)
    }

    pub fn element_bytes(&self, buffer: BufferId) -> usize {
        if self.is_narrow(buffer) { 2 } else { size_of::<f32>() }
    }

    /// The buffer whose memory holds this one.
    pub fn host(&self, buffer: BufferId) -> BufferId {
        self.guests.get(&buffer).map_or(buffer, |guest| guest.host.buffer)
    }

    /// The tensor whose memory holds the one that an access names, and the column at which it starts there.
    pub fn locate(&self, access: &Access) -> (Access, usize) {
        match self.guests.get(&access.buffer) {
            Some(guest) => (guest.host.substitute(&|axis| access.index[axis].clone()), guest.column),
            None => (access.clone(), 0),
        }
    }

    /// Whether an output holds all that would be stored in a buffer.
    pub fn repeats_output(&self, buffer: BufferId) -> bool {
        self.guests.get(&buffer).is_some_and(|guest| guest.overwriter.is_none())
    }

    /// Whether the nest that reads a buffer stores its results there.
    pub fn is_overwritten(&self, buffer: BufferId) -> bool {
        self.guests.get(&buffer).is_some_and(|guest| guest.overwriter.is_some())
    }

    /// The nests that do so.
    pub fn overwriters(&self) -> impl Iterator<Item = NestId> {
        self.guests.values().filter_map(|guest| guest.overwriter)
    }
}

fn kept_buffers(schedule: &Schedule) -> Vec<Kept> {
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
