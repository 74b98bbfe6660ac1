//! Removes what no output or check needs, merges equal values within a cell, and puts producers before consumers.
//! It follows every pass, and so also brings each nest's carries up to date.

use std::collections::HashMap;

use super::{Access, BufferId, BufferKind, Cell, Graph, Nest, NestId, Nests, NodeId, Source};
use crate::Arena;

pub(super) fn prune(mut nests: Nests) -> Nests {
    let (live_nodes, live_buffers) = liveness(&nests);
    let mut buffers = Arena::default();
    let renamed: HashMap<_, BufferId> = (nests.buffers.iter())
        .filter(|(id, _)| live_buffers[*id])
        .map(|(id, buffer)| (id, buffers.push(buffer.clone())))
        .collect();
    let rename = |access: &Access| Access { buffer: renamed[&access.buffer], index: access.index.clone() };
    for id in nests.nests.ids() {
        let nest = &mut nests.nests[id];
        nest.writes.retain(|write| live_buffers[write.target.buffer]);
        compact(nest, &live_nodes[id]);
        nest.writes.iter_mut().for_each(|write| write.target = rename(&write.target));
    }
    nests.redirect(|access| Source::At(rename(access)));
    nests.buffers = buffers;
    let order = Graph::new(nests.nests.ids(), &nests.dependences()).cycles().concat();
    let ordered = order.into_iter().map(|id| std::mem::take(&mut nests.nests[id]));
    nests.nests = ordered.filter(|nest| !nest.writes.is_empty()).collect();
    nests.nests.values_mut().for_each(Nest::update_carries);
    nests
}

fn liveness(nests: &Nests) -> (Arena<NestId, Arena<NodeId, bool>>, Arena<BufferId, bool>) {
    let writers = nests.writers();
    let mut buffers = nests.buffers.map(|buffer| matches!(buffer.kind, BufferKind::Output(_)));
    let mut pending = Vec::new();
    for (id, nest) in nests.nests.iter() {
        pending.extend(
            nest.writes.iter().filter(|write| buffers[write.target.buffer]).map(|write| (id, write.value)),
        );
    }
    let mut nodes = nests.nests.map(|nest| nest.cell.map(|_| false));
    // A look-up or a check that nothing else needs must still run, since it can fail.
    let mut checks = writers.iter().rev().filter_map(|(buffer, writer)| {
        writer.filter(|&(nest, value)| nests.nests[nest].cell[value].can_fail()).zip(Some(buffer))
    });
    while let Some((nest, value)) = pending.pop().or_else(|| {
        let (unused, buffer) = checks.find(|&((nest, value), _)| !nodes[nest][value])?;
        buffers[buffer] = true;
        Some(unused)
    }) {
        if !std::mem::replace(&mut nodes[nest][value], true) {
            let node = &nests.nests[nest].cell[value];
            pending.extend(node.args().iter().map(|&arg| (nest, arg)));
            for access in node.memory().into_iter().flat_map(Source::accesses) {
                buffers[access.buffer] = true;
                pending.extend(writers[access.buffer]);
            }
        }
    }
    (nodes, buffers)
}

fn compact(nest: &mut Nest, is_live: &Arena<NodeId, bool>) {
    let mut cell = Cell::default();
    let mut known = HashMap::with_capacity(nest.cell.len());
    let mut new_ids = nest.cell.map(|_| None);
    for (id, node) in nest.cell.iter().filter(|(id, _)| is_live[*id]) {
        let node = node.renumbered(|arg| new_ids[arg].expect("live values have live arguments"));
        new_ids[id] =
            Some(*known.entry((node.kind.clone(), node.shape.clone())).or_insert_with(|| cell.push(node)));
    }
    for write in &mut nest.writes {
        write.value = new_ids[write.value].expect("live buffers hold live values");
    }
    nest.cell = cell;
}
