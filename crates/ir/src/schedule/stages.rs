//! Groups nests into stages: as many as possible share a wavefront, and a cycle that has none gets a loop.

use super::hyperplane::{self, Bound, Classes};
use super::{Member, Order, Stage, Wavefront};
use crate::nests::{Dependence, Graph, NestId, Nests};
use crate::{Affine, Extent};

/// A wavefront is one launch per hyperplane with code for each member, so its members are limited.
const MOST_MEMBERS: usize = 16;

pub(super) fn arrange(order: Order, nests: &Nests, group: &[NestId]) -> Vec<Stage> {
    stages(order, nests, group, &nests.dependences().iter().collect::<Vec<_>>(), &Bound::new())
}

fn within<'a>(group: &[NestId], dependences: &[&'a Dependence]) -> Vec<&'a Dependence> {
    dependences
        .iter()
        .copied()
        .filter(|d| group.contains(&d.producer) && group.contains(&d.consumer))
        .collect()
}

fn stages(
    order: Order,
    nests: &Nests,
    group: &[NestId],
    dependences: &[&Dependence],
    bound: &Bound,
) -> Vec<Stage> {
    let graph = Graph::new(group.iter().copied(), dependences.iter().copied());
    let graph = if bound.is_empty() { graph.with_chunks_tied(nests) } else { graph };
    let is_chunked = |cycle: &[NestId]| bound.is_empty() && nests.chunks_of(cycle[0]).is_some();
    let is_recurrent = |cycle: &[NestId]| cycle.len() > 1 || graph.is_recurrent(cycle[0]);
    let is_reduction =
        |cycle: &[NestId]| nests.nests[cycle[0]].list_reduction().is_some() && !is_chunked(cycle);
    let is_straight = |member: &Member| member.normal.iter().sum::<i64>() <= 1;
    let has_matrix_step = |group: &[NestId]| group.iter().any(|&it| nests.nests[it].matrix_step().is_some());
    let find = |group: &[NestId]| {
        hyperplane::find(nests, group, &within(group, dependences), bound)
            .filter(|found| order == Order::Wavefront || found.members.iter().all(is_straight))
            .filter(|found| !has_matrix_step(group) || matches!(&found.members[..], [it] if is_straight(it)))
    };
    let (mut waiting, mut done, mut stages) = (graph.cycles(), nests.nests.map(|_| false), Vec::new());
    while !waiting.is_empty() {
        let is_ready = |cycle: &[NestId], beside: &[NestId]| {
            let mut producers = cycle.iter().flat_map(|&nest| graph.producers(nest));
            producers.all(|nest| done[nest] || cycle.contains(&nest) || beside.contains(&nest))
        };
        // Parallel work first, so that it does not come between layers that could overlap.
        let next = waiting
            .iter()
            .position(|cycle| !is_recurrent(cycle) && !is_reduction(cycle) && is_ready(cycle, &[]));
        let reductions =
            waiting.iter().filter(|cycle| next.is_none() && is_reduction(cycle) && is_ready(cycle, &[]));
        let members =
            reductions.take(MOST_MEMBERS).filter_map(|cycle| find(cycle)).flat_map(|alone| alone.members);
        let reductions = Wavefront { members: members.collect() };
        if !reductions.members.is_empty() {
            waiting.retain(|cycle| reductions.member(cycle[0]).is_none());
            reductions.members.iter().for_each(|member| done[member.nest] = true);
            stages.push(Stage::Wavefront(reductions));
            continue;
        }
        let next = next.unwrap_or(0);
        let mut chosen = waiting[next].clone();
        let mut wavefront = if is_chunked(&chosen) { None } else { find(&chosen) };
        if order == Order::Wavefront && wavefront.is_some() && is_recurrent(&chosen) {
            // A parallel nest stays only if a later recurrence joins: on its own it is one large product.
            let mut grown = chosen.clone();
            for cycle in &waiting[1..] {
                let trial = [&grown[..], cycle].concat();
                if trial.len() > MOST_MEMBERS
                    || is_reduction(cycle)
                    || is_chunked(cycle)
                    || !is_ready(cycle, &grown)
                    || is_ready(cycle, &[])
                    || has_dominant_readout(nests, &graph, &trial)
                    || parts_unlike_cells(nests, &graph, &trial)
                {
                    continue;
                }
                if let Some(larger) = find(&trial).filter(|larger| overlaps(larger, cycle, dependences)) {
                    grown = trial;
                    if is_recurrent(cycle) {
                        (chosen, wavefront) = (grown.clone(), Some(larger));
                    }
                }
            }
        }
        waiting.retain(|cycle| !chosen.contains(&cycle[0]));
        chosen.iter().for_each(|&nest| done[nest] = true);
        stages.push(wavefront.map_or_else(
            || sequential(order, nests, &chosen, &within(&chosen, dependences), bound),
            Stage::Wavefront,
        ));
    }
    stages
}

/// Whether some recurrence never multiplies its state, as with a running loss, yet outweighs one that does. On its own,
/// its products can be done for all steps at once.
fn has_dominant_readout(nests: &Nests, graph: &Graph, group: &[NestId]) -> bool {
    let weigh = |&id: &NestId| {
        let nest = &nests.nests[id];
        let is_given =
            nest.reads_only(|buffer| nest.writes.iter().all(|write| write.target.buffer != buffer));
        let weights: usize = nest.matmuls().map(|(_, _, matrix)| nest.cell[matrix].shape.elements()).sum();
        (weights, nest.matmuls().all(|(product, ..)| is_given[product]))
    };
    let (readouts, cells): (Vec<_>, Vec<_>) =
        group.iter().filter(|&&id| graph.is_recurrent(id)).map(weigh).partition(|it| it.1);
    readouts.iter().max().zip(cells.iter().max()).is_some_and(|(readout, cell)| readout.0 > cell.0)
}

/// Whether a parallel matmul leads to or from a recurrence that multiplies nothing, or has a matrix for each row, such as
/// a state or a memory. That runs best in a kernel of its own, and the matmul for all steps at once.
fn parts_unlike_cells(nests: &Nests, graph: &Graph, group: &[NestId]) -> bool {
    let (recurrences, parallel): (Vec<NestId>, Vec<_>) =
        group.iter().partition(|&&id| graph.is_recurrent(id));
    let has_own_matrix = |&id: &NestId| {
        let (nest, varying) = (&nests.nests[id], nests.nests[id].varying_axes());
        let is_per_row = |&axis: &usize| matches!(nest.axes[axis].extent, Extent::Named(_));
        nest.cell.iter().any(|(value, node)| node.shape.rows() > 1 && varying[value].iter().any(is_per_row))
    };
    let multiplies = |&id: &NestId| nests.nests[id].matmuls().next().is_some();
    parallel.iter().any(multiplies) && recurrences.iter().any(|id| !multiplies(id) || has_own_matrix(id))
}

/// Whether the newcomers follow their producers step by step, rather than wait for their end.
fn overlaps(wavefront: &Wavefront, newcomers: &[NestId], dependences: &[&Dependence]) -> bool {
    let incoming =
        dependences.iter().filter(|d| newcomers.contains(&d.consumer) && !newcomers.contains(&d.producer));
    incoming
        .filter_map(|dependence| Some((wavefront.member(dependence.producer)?.sweep?, dependence)))
        .all(|(sweep, dependence)| dependence.point[sweep].as_shifted_axis().is_some())
}

/// Runs a cycle's outermost carrying axis as a plain loop, and schedules what remains inside it.
fn sequential(
    order: Order,
    nests: &Nests,
    cycle: &[NestId],
    dependences: &[&Dependence],
    bound: &Bound,
) -> Stage {
    if let Some(chunks) = nests.chunks_of(cycle[0]).filter(|_| bound.is_empty()) {
        let inner = cycle.iter().map(|&nest| (nest, vec![0])).collect();
        let remaining = Vec::from_iter(dependences.iter().copied().filter(|d| d.point[0] == Affine::axis(0)));
        return Stage::Loop { extent: chunks.extent, body: stages(order, nests, cycle, &remaining, &inner) };
    }
    let classes = Classes::new(nests, cycle, dependences);
    let loop_along = |&class: &usize| {
        let mut inner = bound.clone();
        for &nest in cycle {
            let mut axes = (0..nests.nests[nest].axes.len()).filter(|&axis| classes.of(nest, axis) == class);
            inner.entry(nest).or_default().push(axes.next().filter(|_| axes.next().is_none())?);
        }
        let axis = |nest: NestId| inner[&nest][inner[&nest].len() - 1];
        let mut remaining = Vec::new();
        for &dependence in dependences {
            let distance =
                Affine::axis(axis(dependence.consumer)) - dependence.point[axis(dependence.producer)].clone();
            let distance = dependence.pinned(&distance).as_constant().filter(|&distance| distance >= 0)?;
            remaining.extend((distance == 0).then_some(dependence));
        }
        let extent = nests.nests[cycle[0]].axes[axis(cycle[0])].extent;
        let is_shared = cycle.iter().all(|&nest| nests.nests[nest].axes[axis(nest)].extent == extent);
        (is_shared && remaining.len() < dependences.len())
            .then(|| Stage::Loop { extent, body: stages(order, nests, cycle, &remaining, &inner) })
    };
    // A matrix step wants all its steps at once.
    let is_matrix_time = |&class: &usize| {
        let mut steps = cycle.iter().filter(|&&nest| nests.nests[nest].matrix_step().is_some());
        steps.any(|&nest| classes.of(nest, nests.nests[nest].axes.len() - 1) == class)
    };
    let mut carrying = Vec::from_iter(classes.carrying.iter().copied());
    carrying.sort_by_key(is_matrix_time);
    carrying
        .iter()
        .find_map(loop_along)
        .unwrap_or_else(|| panic!("bug in wavefold: no loop orders {cycle:?}\n{nests}"))
}
