//! Merges a producer into a consumer that reads it point for point, so the value stays inside one cell.

mod sweep;

use super::{Dependence, Graph, Nest, NestId, Nests, Node, NodeId, NodeKind, Write};
use crate::{Affine, Arena};

pub(super) fn fuse(nests: &mut Nests) {
    while let Some((producer, consumer)) = next_pair(nests) {
        merge(nests, producer, consumer);
        sweep::sweep(nests, producer, consumer);
    }
}

fn next_pair(nests: &Nests) -> Option<(NestId, NestId)> {
    let (dependences, sides) = (nests.dependences(), nests.sides());
    let graph = Graph::new(nests.nests.ids(), &dependences);
    let mut cycle_of = nests.nests.map(|_| 0);
    for (index, cycle) in graph.cycles().iter().enumerate() {
        cycle.iter().for_each(|&nest| cycle_of[nest] = index);
    }
    // Two recurrences are better overlapped by a wavefront, and a matmul outside one is better left large.
    let pays = |a: NestId, b: NestId| {
        let joins = |parallel: NestId| {
            let nest = &nests.nests[parallel];
            // Between two directions, it would make one wait for the end of the other.
            let reverses = |d: &Dependence| {
                let touches = |own, other| own == parallel && graph.is_recurrent(other);
                (touches(d.producer, d.consumer) || touches(d.consumer, d.producer)) && !d.is_in_step()
            };
            !graph.is_recurrent(parallel)
                && nest.matmuls().next().is_none()
                && nest.cell.values().all(Node::is_rowwise)
                && !dependences.iter().any(reverses)
        };
        cycle_of[a] == cycle_of[b]
            || !(graph.is_recurrent(a) || graph.is_recurrent(b))
            || joins(a)
            || joins(b)
    };
    let mut pairs: Vec<_> =
        dependences.iter().map(|dependence| (dependence.producer, dependence.consumer)).collect();
    // The latest producer first, so that a residual sum joins the layer that it ends.
    pairs.sort_by_key(|&(producer, consumer)| (consumer, std::cmp::Reverse(producer)));
    pairs.dedup();
    pairs.into_iter().find(|&(a, b)| {
        a != b
            && !sides.separate(a, b)
            && nests.nests[a].extents() == nests.nests[b].extents()
            && !has_position(&nests.nests[a])
            && [a, b].iter().all(|&nest| nests.nests[nest].list_reduction().is_none())
            && [a, b].iter().all(|&nest| nests.nests[nest].matrix_step().is_none())
            && nests.chunks_of(a) == nests.chunks_of(b)
            && pays(a, b)
            && is_legal(nests, &dependences, a, b)
    })
}

/// Within one iteration of the loops that they share, nothing may have to come between the two.
fn is_legal(nests: &Nests, dependences: &[Dependence], producer: NestId, consumer: NestId) -> bool {
    let axes = &nests.nests[producer].axes;
    let shared = axes.iter().zip(&nests.nests[consumer].axes).take_while(|(a, b)| a == b).count();
    let is_carried = |dependence: &Dependence| {
        (0..shared).any(|axis| {
            let inside = |nest: NestId| nests.nests[nest].axes.starts_with(&axes[..=axis]);
            inside(dependence.producer)
                && inside(dependence.consumer)
                && dependence.point[axis] == Affine::axis(axis) - 1
        })
    };
    let within: Vec<_> = dependences.iter().filter(|dependence| !is_carried(dependence)).collect();
    let graph = Graph::new(nests.nests.ids(), within.iter().copied());
    let graph = if nests.chunks_of(producer).is_none() { graph.with_chunks_tied(nests) } else { graph };
    let same_point = Affine::identity(axes.len());
    let direct: Vec<_> = within.iter().filter(|d| (d.producer, d.consumer) == (producer, consumer)).collect();
    !direct.is_empty()
        && direct
            .iter()
            .all(|dependence| dependence.point == same_point && !is_conditional(nests, dependence))
        && !graph.needs(producer, consumer)
        && !graph.needs_indirectly(consumer, &[producer])
}

fn has_position(nest: &Nest) -> bool {
    nest.cell.values().any(|node| node.kind == NodeKind::Position)
}

/// Whether the consumer also makes this read as one of several choices, or in a look-up.
fn is_conditional(nests: &Nests, dependence: &Dependence) -> bool {
    let is_plain = |node: &&Node| node.source().is_some_and(|source| source.as_access().is_some());
    let nodes = nests.nests[dependence.consumer].cell.values();
    nodes
        .filter(|node| !is_plain(node))
        .filter_map(Node::memory)
        .flat_map(|source| source.accesses())
        .any(|access| access.buffer == dependence.buffer && access.index == dependence.point)
}

fn merge(nests: &mut Nests, producer: NestId, consumer: NestId) {
    let Nest { cell, writes, .. } = std::mem::take(&mut nests.nests[consumer]);
    let mut merged = std::mem::take(&mut nests.nests[producer]);
    let mut new_ids: Arena<NodeId, NodeId> = Arena::default();
    for node in cell.values() {
        let access = node.source().and_then(|source| source.as_access());
        // What a long chain reads was written last.
        let written = access
            .filter(|access| nests.is_temporary(access.buffer))
            .and_then(|access| merged.writes.iter().rfind(|write| write.target == *access))
            .map(|write| write.value);
        new_ids.push(written.unwrap_or_else(|| merged.cell.push(node.renumbered(|arg| new_ids[arg]))));
    }
    merged.writes.extend(writes.into_iter().map(|write| Write { value: new_ids[write.value], ..write }));
    nests.nests[producer] = merged;
}
