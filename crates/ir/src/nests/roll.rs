//! Rolls a chain of like recurrences, such as layers written as a host loop, into one nest with a layer axis.
//! The chain then has the fixed strides of a `fold`, and its code does not grow with its length.
//! Like recurrences that do not need each other, such as two directions, roll in the same way and so run side by side.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    Access, Axis, Buffer, BufferId, BufferKind, Dependence, Graph, Nest, NestId, Nests, NodeKind, Source,
    Write,
};
use crate::{Affine, Arena, Extent};

pub(super) fn roll(nests: &mut Nests) {
    for next in [next_siblings, next_chain] {
        while let Some(chain) = next(nests) {
            roll_chain(nests, &chain);
        }
    }
}

/// The recurrences that are in no cycle with another nest, producers first.
fn layers(graph: &Graph) -> Vec<NestId> {
    let alone = graph.cycles().into_iter().filter_map(|cycle| (cycle.len() == 1).then(|| cycle[0]));
    alone.filter(|&nest| graph.is_recurrent(nest)).collect()
}

/// Single layers between the same recurrences. Those in different stacks do better in their stack's wavefront.
fn next_siblings(nests: &Nests) -> Option<Vec<NestId>> {
    let dependences = nests.dependences();
    let graph = Graph::new(nests.nests.ids(), &dependences);
    let layers = layers(&graph);
    let tied = graph.clone().with_chunks_tied(nests);
    // A neighbour that runs the other way, as a layer's own gradient does, could not share its wavefront anyway.
    let (mut neighbours, mut in_step) =
        (nests.nests.map(|_| BTreeSet::new()), nests.nests.map(|_| BTreeSet::new()));
    for dependence @ &Dependence { producer, consumer, .. } in &dependences {
        if producer != consumer && layers.contains(&consumer) && graph.is_recurrent(producer) {
            for (nest, other) in [(consumer, producer), (producer, consumer)] {
                neighbours[nest].insert(other);
                in_step[nest].extend(dependence.is_in_step().then_some(other));
            }
        }
    }
    let share_neighbours =
        |a: NestId, b: NestId| in_step[a].is_subset(&neighbours[b]) && in_step[b].is_subset(&neighbours[a]);
    let is_single = |nest: &Nest| {
        let varying = nest.varying_axes();
        nest.matmuls().all(|(_, _, matrix)| varying[matrix].is_empty())
    };
    (0..layers.len()).find_map(|start| {
        let (first, mut siblings) = (layers[start], vec![layers[start]]);
        for &next in &layers[start + 1..] {
            if share_neighbours(first, next)
                && are_alike(nests, first, next)
                && [first, next].iter().all(|&nest| is_single(&nests.nests[nest]))
                && !siblings.iter().any(|&sibling| seen_by(nests, next, [&graph, &tied]).needs(next, sibling))
            {
                siblings.push(next);
            }
        }
        (siblings.len() > 1).then_some(siblings)
    })
}

fn next_chain(nests: &Nests) -> Option<Vec<NestId>> {
    let dependences = nests.dependences();
    let graph = Graph::new(nests.nests.ids(), &dependences);
    // A nest that needs another's last state cannot overlap with it, so one wavefront cannot hold both.
    let waits: HashSet<_> = (dependences.iter())
        .filter(|dependence| dependence.point != Affine::identity(dependence.point.len()))
        .map(|dependence| (dependence.consumer, dependence.producer))
        .collect();
    let (layers, tied) = (layers(&graph), graph.clone().with_chunks_tied(nests));
    (0..layers.len()).find_map(|start| {
        let mut chain = vec![layers[start]];
        for &next in &layers[start + 1..] {
            let follows = graph.producers(next).any(|producer| Some(&producer) == chain.last());
            if follows
                && are_alike(nests, chain[0], next)
                && !chain.iter().any(|&layer| waits.contains(&(next, layer)))
                && !seen_by(nests, next, [&graph, &tied]).needs_indirectly(next, &chain)
            {
                chain.push(next);
            }
        }
        (chain.len() > 1).then_some(chain)
    })
}

/// To a nest outside them, checkpointed loops run as a whole.
fn seen_by<'a>(nests: &Nests, nest: NestId, [plain, tied]: [&'a Graph; 2]) -> &'a Graph {
    if nests.chunks_of(nest).is_some() { plain } else { tied }
}

/// Whether two nests differ only in what they read and write.
fn are_alike(nests: &Nests, first: NestId, second: NestId) -> bool {
    let (a, b) = (&nests.nests[first], &nests.nests[second]);
    nests.chunks_of(first) == nests.chunks_of(second)
        && a.extents() == b.extents()
        && a.cell.len() == b.cell.len()
        && a.cell.values().zip(b.cell.values()).all(|(a, b)| {
            (&a.shape, a.dtype) == (&b.shape, b.dtype) && a.op() == b.op() && a.args() == b.args()
        })
        && !a.cell.values().any(|node| matches!(node.kind, NodeKind::Lookup(_)))
}

fn roll_chain(nests: &mut Nests, chain: &[NestId]) {
    let layers: Vec<_> = chain.iter().map(|&id| std::mem::take(&mut nests.nests[id])).collect();
    let axis = layers[0].axes.len();
    let origin = layers
        .iter()
        .chain(nests.nests.values())
        .flat_map(|nest| &nest.axes)
        .map(|axis| axis.origin + 1)
        .max();
    let mut rolled = Nest { writes: Vec::new(), ..layers[0].clone() };
    rolled.axes.push(Axis { extent: Extent::Fixed(layers.len()), origin: origin.unwrap_or(0) });

    let (mut stored, mut moved, mut results) = (HashMap::new(), HashMap::new(), Vec::new());
    for (layer, nest) in (0..).zip(&layers) {
        for write in &nest.writes {
            if nests.is_temporary(write.target.buffer) {
                let all = *stored
                    .entry(write.value)
                    .or_insert_with(|| rolled.store(write.value, &mut nests.buffers).buffer);
                nests.buffers[all].may_round |= nests.buffers[write.target.buffer].may_round;
                moved.insert(write.target.buffer, (all, layer));
            } else {
                results.push((layer, write.clone()));
            }
        }
    }
    let relocate = |access: &Access, position: &dyn Fn(i64) -> Affine| match moved.get(&access.buffer) {
        Some(&(buffer, layer)) => {
            Source::At(Access { buffer, index: [access.index.clone(), vec![position(layer)]].concat() })
        }
        None => Source::At(access.clone()),
    };
    nests.redirect(|access| relocate(access, &Affine::from));
    for id in rolled.cell.ids() {
        if let NodeKind::Read(source) = &mut rolled.cell[id].kind {
            let sources = (0..).zip(&layers).filter_map(|(reader, nest): (i64, _)| {
                let relative = |layer: i64| Affine::axis(axis) + (layer - reader);
                Some(nest.cell[id].source()?.redirect(&mut |access| relocate(access, &relative)))
            });
            *source = by_layer(&sources.collect::<Vec<_>>(), axis, &mut nests.buffers);
        }
    }
    rolled.writes.extend(roll_results(results, axis, layers.len()));
    nests.nests[chain[0]] = rolled;
}

/// One source that is `sources[layer]` along `axis`.
fn by_layer(sources: &[Source], axis: usize, buffers: &mut Arena<BufferId, Buffer>) -> Source {
    let layer = Affine::axis(axis);
    if let Some(source) = uniform(sources, &layer, buffers) {
        return source;
    }
    match uniform(&sources[1..], &(layer.clone() - 1), buffers) {
        Some(rest) => Source::pick(layer, vec![sources[0].clone()], rest),
        None => {
            Source::pick(layer, sources[..sources.len() - 1].to_vec(), sources[sources.len() - 1].clone())
        }
    }
}

/// The same without a case per layer, if the sources are regular enough.
fn uniform(sources: &[Source], layer: &Affine, buffers: &mut Arena<BufferId, Buffer>) -> Option<Source> {
    let Source::Pick { index, options, .. } = &sources[0] else {
        let accesses: Vec<_> = sources.iter().map(Source::as_access).collect::<Option<_>>()?;
        return progression(&accesses, layer)
            .or_else(|| stacked_weights(&accesses, layer, buffers))
            .map(Source::At);
    };
    let mut branches = vec![Vec::new(); options.len() + 1];
    for source in sources {
        let Source::Pick { index: other, options, otherwise } = source else { return None };
        (other == index && options.len() + 1 == branches.len()).then_some(())?;
        branches
            .iter_mut()
            .zip(options.iter().chain([&**otherwise]))
            .for_each(|(branch, case)| branch.push(case.clone()));
    }
    let merge = |cases: &Vec<Source>| {
        uniform(cases, layer, buffers).unwrap_or_else(|| {
            Source::pick(layer.clone(), cases[..cases.len() - 1].to_vec(), cases[cases.len() - 1].clone())
        })
    };
    let mut options: Vec<_> = branches.iter().map(merge).collect();
    let otherwise = options.pop()?;
    Some(Source::pick(index.clone(), options, otherwise))
}

/// Accesses to one buffer that move by a constant from each layer to the next.
fn progression(accesses: &[&Access], layer: &Affine) -> Option<Access> {
    let (first, second) = (accesses[0], accesses[accesses.len().min(2) - 1]);
    let steps = first.index.iter().zip(&second.index).map(|(a, b)| (b.clone() - a.clone()).as_constant());
    let steps: Vec<_> = steps.collect::<Option<_>>()?;
    // A step on top of an axis would make the distance of a dependence vary from layer to layer.
    let mut moving = first.index.iter().zip(&steps).filter(|(_, step)| **step != 0);
    moving.all(|(index, _)| index.axes().next().is_none()).then_some(())?;
    let at = |layer: &Affine| Access {
        buffer: first.buffer,
        index: first
            .index
            .iter()
            .zip(&steps)
            .map(|(index, &step)| index.clone() + layer.clone() * step)
            .collect(),
    };
    accesses.iter().zip(0..).all(|(access, layer): (_, i64)| **access == at(&layer.into())).then(|| at(layer))
}

fn stacked_weights(
    accesses: &[&Access],
    layer: &Affine,
    buffers: &mut Arena<BufferId, Buffer>,
) -> Option<Access> {
    let first = &buffers[accesses[0].buffer];
    let mut parts = Vec::new();
    for access in accesses {
        let Buffer { ty, kind: BufferKind::Weights(inputs), .. } = &buffers[access.buffer] else {
            return None;
        };
        (*ty == first.ty && access.index == accesses[0].index).then(|| parts.extend(inputs))?;
    }
    let ty = first.ty.list(Extent::Fixed(accesses.len()));
    let buffer = buffers.push(Buffer {
        name: format!("{} stack", first.name),
        ty,
        kind: BufferKind::Weights(parts),
        may_round: false,
    });
    Some(Access { buffer, index: [vec![layer.clone()], accesses[0].index.clone()].concat() })
}

/// One write where every layer makes it, and otherwise one that only its layer makes.
fn roll_results(mut results: Vec<(i64, Write)>, axis: usize, layers: usize) -> Vec<Write> {
    let mut writes = Vec::new();
    while let Some((_, first)) = results.first().cloned() {
        let like: Vec<_>;
        (like, results) = results.into_iter().partition(|(_, write)| {
            (write.value, write.target.buffer, &write.only_at)
                == (first.value, first.target.buffer, &first.only_at)
        });
        let targets: Vec<_> = like.iter().map(|(_, write)| &write.target).collect();
        let once_each = like.iter().map(|(layer, _)| *layer).eq(0..layers as i64);
        match progression(&targets, &Affine::axis(axis)).filter(|_| once_each) {
            Some(target) => writes.push(Write { target, ..first }),
            None => writes.extend(like.into_iter().map(|(layer, mut write)| {
                write.only_at.push((axis, layer.into()));
                write
            })),
        }
    }
    writes
}
