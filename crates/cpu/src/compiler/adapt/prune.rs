//! Drops the writes that no stage reads, with the values and stages that only they need. Nests and buffers keep their ids.

use std::collections::HashSet;

use wavefold_ir::Arena;
use wavefold_ir::nests::{BufferId, BufferKind, Cell, Nest, Node, Source};
use wavefold_ir::schedule::Schedule;

use super::views::Views;
use crate::compiler::loops::written;

pub(super) fn prune(schedule: &mut Schedule, views: &mut Views) {
    let Schedule { nests, run, rings, .. } = schedule;
    *rings = nests.buffers.ids().map(|buffer| rings.get(buffer).cloned().flatten()).collect();
    let mut is_read = nests.buffers.map(|buffer| matches!(buffer.kind, BufferKind::Output(_)));
    let note = |is_read: &mut Arena<BufferId, bool>, nest: &Nest| {
        for access in nest.sources().flat_map(Source::accesses) {
            (is_read[access.buffer], is_read[views.viewed(access.buffer)]) = (true, true);
        }
    };
    for position in (0..run.len()).rev() {
        let members = Vec::from_iter(run[position].members().iter().map(|member| member.nest));
        // What a stage reads of its own results counts from the start, and the rest once it is known to be needed.
        let own = HashSet::<_>::from_iter(members.iter().flat_map(|&nest| written(&nests.nests[nest])));
        let accesses =
            members.iter().flat_map(|&nest| nests.nests[nest].sources().flat_map(Source::accesses));
        for access in accesses.filter(|access| own.contains(&views.viewed(access.buffer))) {
            is_read[views.viewed(access.buffer)] = true;
        }
        let is_needed = |nest: &Nest, is_read: &Arena<BufferId, bool>| {
            nest.writes.iter().any(|write| is_read[write.target.buffer])
                || nest.cell.values().any(Node::can_fail)
        };
        if !members.iter().any(|&nest| is_needed(&nests.nests[nest], &is_read)) {
            run.remove(position);
            continue;
        }
        for &id in &members {
            let nest = &mut nests.nests[id];
            if nest.writes.iter().any(|write| is_read[write.target.buffer]) {
                nest.writes.retain(|write| is_read[write.target.buffer]);
            }
            compact(nest);
        }
        members.iter().for_each(|&nest| note(&mut is_read, &nests.nests[nest]));
    }
    views.all.retain(|&view, _| is_read[view]);
}

/// Leaves the values that are stored or can fail, and what they need.
fn compact(nest: &mut Nest) {
    let mut is_live = nest.cell.map(Node::can_fail);
    nest.writes.iter().for_each(|write| is_live[write.value] = true);
    for (id, node) in nest.cell.iter().rev() {
        if is_live[id] {
            node.args().iter().for_each(|&arg| is_live[arg] = true);
        }
    }
    let (mut cell, mut new_ids) = (Cell::default(), nest.cell.map(|_| None));
    for (id, node) in nest.cell.iter().filter(|(id, _)| is_live[*id]) {
        new_ids[id] =
            Some(cell.push(node.renumbered(|arg| new_ids[arg].expect("live values have live arguments"))));
    }
    nest.writes.iter_mut().for_each(|write| write.value = new_ids[write.value].expect("it is live"));
    nest.cell = cell;
    nest.update_carries();
}
