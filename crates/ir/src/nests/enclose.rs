//! One cell for a nest and the parallel work that only feeds it or only finishes it, for back ends that can then keep
//! everything between them on chip.

use super::{Access, BufferId, BufferKind, Nest, NestId, Nests, NodeId, NodeKind, Reader, Source, Write};
use crate::{Affine, Arena};

/// A nest with its neighbours inside it. It is no part of the graph: it stands for all of them.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Enclosure {
    /// Its writes leave out the buffers of its carries, unless some other nest reads them.
    pub nest: Nest,
    pub neighbours: Vec<NestId>,
}

impl Nests {
    /// Encloses a nest whose only dependences are carries along `time`, taking neighbours from `parallel`.
    pub fn enclose(&self, id: NestId, time: Option<usize>, parallel: &[NestId]) -> Option<Enclosure> {
        let (mut nest, mut neighbours) = (self.nests[id].clone(), Vec::new());
        let (readers, sides) = (self.readers(), self.sides());
        let others = |taken: &[NestId]| {
            Vec::from_iter(
                parallel
                    .iter()
                    .copied()
                    .filter(|it| *it != id && !taken.contains(it) && !sides.separate(id, *it)),
            )
        };
        while let Some(producer) = others(&neighbours).into_iter().find(|&it| {
            let is_inside = |reader: &Reader| reader.nest == id || neighbours.contains(&reader.nest);
            self.only_feeds(it, &nest, |buffer| readers[buffer].iter().all(is_inside))
        }) {
            nest = with_producer(&nest, &self.nests[producer]);
            neighbours.push(producer);
        }
        let Some(time) = time else { return Some(Enclosure { nest, neighbours }) };
        for consumer in others(&neighbours) {
            if let Some(larger) = self.with_epilogue(&nest, time, &self.nests[consumer]) {
                nest = larger;
                neighbours.push(consumer);
            }
        }
        nest.only_carries_along(time, None)?;
        let is_outside = |reader: &Reader| reader.nest != id && !neighbours.contains(&reader.nest);
        nest.writes.retain(|write| {
            let buffer = write.target.buffer;
            matches!(self.buffers[buffer].kind, BufferKind::Output(_))
                || readers[buffer].iter().any(is_outside)
        });
        Some(Enclosure { nest, neighbours })
    }

    /// Whether the host could compute a nest's values where it reads them, without repeating a matmul.
    fn only_feeds(&self, producer: NestId, host: &Nest, is_private: impl Fn(BufferId) -> bool) -> bool {
        let nest = &self.nests[producer];
        let is_plain_use = |source: &Source, buffer| match source.as_access() {
            Some(access) if access.buffer == buffer => {
                nest.matmuls().next().is_none() || access.index == Affine::identity(host.axes.len())
            }
            _ => source.accesses().all(|access| access.buffer != buffer),
        };
        nest.cell.values().all(|node| matches!(node.kind, NodeKind::Read(_) | NodeKind::Op(..)))
            && host.cell.values().all(|node| !matches!(node.kind, NodeKind::Lookup(_)))
            && nest.writes.iter().map(|write| write.target.buffer).all(|buffer| {
                self.is_temporary(buffer)
                    && is_private(buffer)
                    && host.sources().all(|source| is_plain_use(source, buffer))
            })
    }

    /// The host with a nest that has its axes but time, and reads only its last step and what no nest writes.
    fn with_epilogue(&self, host: &Nest, time: usize, epilogue: &Nest) -> Option<Nest> {
        let shared: Vec<_> = (0..host.axes.len()).filter(|&axis| axis != time).collect();
        shared.iter().map(|&axis| host.axes[axis].extent).eq(epilogue.extents()).then_some(())?;
        let last = vec![(time, Affine::from(host.axes[time].extent) - 1)];
        let (widened, constant) = (|axis: usize| Affine::axis(shared[axis]), self.constant_buffers());
        let is_ready = |access: &Access| {
            matches!(self.buffers[access.buffer].kind, BufferKind::Input(_)) || constant[access.buffer]
        };
        let (mut nest, mut new_ids, mut is_fed) = (host.clone(), Arena::<NodeId, NodeId>::default(), false);
        for node in epilogue.cell.values() {
            let mut node = node.renumbered(|arg| new_ids[arg]);
            match &mut node.kind {
                NodeKind::Read(source) => *source = source.substitute(&widened),
                NodeKind::Op(..) => {}
                NodeKind::Lookup(_) | NodeKind::ListReduction(..) | NodeKind::Position => return None,
            }
            if node.source().is_none_or(|source| source.accesses().all(is_ready)) {
                new_ids.push(nest.cell.push(node));
                continue;
            }
            let access = node.source()?.as_access()?;
            new_ids.push(
                host.writes.iter().find(|write| write.target == *access && write.only_at == last)?.value,
            );
            is_fed = true;
        }
        for write in &epilogue.writes {
            write.only_at.is_empty().then_some(())?;
            let target = write.target.substitute(&widened);
            nest.writes.push(Write { value: new_ids[write.value], target, only_at: last.clone() });
        }
        nest.update_carries();
        is_fed.then_some(nest)
    }
}

/// The host, computing what it used to read from the producer.
fn with_producer(host: &Nest, producer: &Nest) -> Nest {
    let (mut nest, mut new_ids) =
        (Nest { axes: host.axes.clone(), ..Nest::default() }, Arena::<NodeId, NodeId>::default());
    for node in host.cell.values() {
        let access = node.source().and_then(Source::as_access);
        let write = access
            .and_then(|access| producer.writes.iter().find(|write| write.target.buffer == access.buffer));
        let Some((access, write)) = access.zip(write) else {
            new_ids.push(nest.cell.push(node.renumbered(|arg| new_ids[arg])));
            continue;
        };
        let (cell, ids) = producer.excerpt([write.value], &Default::default());
        let mut copies = Arena::<NodeId, NodeId>::default();
        for node in cell.values() {
            let mut node = node.renumbered(|arg| copies[arg]);
            if let NodeKind::Read(source) = &mut node.kind {
                *source = source.substitute(&|axis| access.index[axis].clone());
            }
            copies.push(nest.cell.push(node));
        }
        new_ids.push(copies[ids[&write.value]]);
    }
    nest.writes =
        host.writes.iter().map(|write| Write { value: new_ids[write.value], ..write.clone() }).collect();
    nest.update_carries();
    nest
}
