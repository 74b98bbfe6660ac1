//! Moves a value out of the loops that it does not depend on, and work on weights out of the call altogether.
//! Needs producers before consumers. Leaves the matrix of a matmul a plain read wherever it can.

use std::collections::{BTreeSet, HashMap};

use super::{Access, BufferId, Graph, Nest, NestId, Nests, NodeId, NodeKind, Source};
use crate::scale::{LARGE_TENSOR, MOST_GROWTH};
use crate::{Affine, Arena, Binary, Extent, Op, join};

pub(super) fn hoist(nests: &mut Nests) {
    let writers = nests.writers();
    let mut constant: BTreeSet<_> =
        nests.constant_buffers().iter().filter(|(_, is)| **is).map(|(id, _)| id).collect();
    let mut copies: HashMap<BufferId, Access> = HashMap::new();
    let graph = Graph::new(nests.nests.ids(), &nests.dependences());
    for cycle in graph.cycles() {
        let is_ready = |buffer: BufferId| {
            writers.get(buffer).copied().flatten().is_none_or(|(nest, _)| !cycle.contains(&nest))
        };
        for &id in &cycle {
            nests.nests[id].map_sources(|source| {
                source.redirect(&mut |access| {
                    let original = copies
                        .get(&access.buffer)
                        .map(|copy| copy.substitute(&|axis| access.index[axis].clone()));
                    Source::At(original.unwrap_or_else(|| access.clone()))
                })
            });
            if nests.nests[id].list_reduction().is_some() {
                continue;
            }
            let mut hoisted = HashMap::new();
            for (value, axes, is_constant) in invariants(nests, id, &is_ready, &constant) {
                let access = move_out(nests, id, value, &axes);
                if is_constant && nests.nests[id].cell[value].label.name.is_none() {
                    name_after_weights(nests, access.buffer);
                }
                constant.extend(is_constant.then_some(access.buffer));
                hoisted.insert(value, access);
            }
            for write in nests.nests[id].writes.iter().filter(|write| nests.is_temporary(write.target.buffer))
            {
                copies.extend(hoisted.get(&write.value).map(|access| (write.target.buffer, access.clone())));
            }
        }
    }
}

/// The largest values worth moving, each with its axes and whether it is the same in every call.
fn invariants(
    nests: &Nests,
    id: NestId,
    is_ready: &impl Fn(BufferId) -> bool,
    constant: &BTreeSet<BufferId>,
) -> Vec<(NodeId, Vec<usize>, bool)> {
    let nest = &nests.nests[id];
    let (axes, ready) = (nest.varying_axes(), nest.reads_only(is_ready));
    let from_weights = nest.fixed_values(|buffer| constant.contains(&buffer));
    let has_fixed_axes =
        |value: NodeId| axes[value].iter().all(|&axis| matches!(nest.axes[axis].extent, Extent::Fixed(_)));
    let is_constant = |value: NodeId| from_weights[value] && has_fixed_axes(value);
    let runs_once = nest.writes.iter().all(|write| constant.contains(&write.target.buffer));
    // Values with equal keys are evaluated equally often.
    let key = |value: NodeId| (axes[value].len(), is_constant(value));
    let stays = too_large_to_store(nest);
    let moves = |value: NodeId| {
        ready[value]
            && !stays[value]
            && (axes[value].len() < nest.axes.len() || is_constant(value) && !runs_once)
    };
    let is_free = nest.analyse(|node, free| match &node.kind {
        NodeKind::Read(source) => source.cases().len() <= 2,
        NodeKind::Lookup(_) | NodeKind::ListReduction(..) | NodeKind::Position => false,
        NodeKind::Op(op, args) => {
            // A comparison of scalars stays, so that a ragged nest still shows its rows' length.
            let is_trivial = matches!(op, Op::Constant(..) | Op::Slice { .. })
                || *op == Op::Binary(Binary::Less) && node.shape.elements() == 1;
            is_trivial && args.iter().all(|&arg| free[arg])
        }
    });

    let mut chosen: BTreeSet<_> =
        nest.writes.iter().map(|write| write.value).filter(|&value| !is_free[value]).collect();
    for (user, node) in nest.cell.iter() {
        for (position, &arg) in node.args().iter().enumerate() {
            let is_plain = nest.cell[arg].source().is_some_and(|source| source.as_access().is_some());
            let is_matrix = node.op() == Some(&Op::MatMul) && position == 1;
            if (!moves(user) || key(user) != key(arg)) && (!is_free[arg] || is_matrix && !is_plain) {
                chosen.insert(arg);
            }
        }
    }
    chosen.retain(|&value| moves(value));
    // Which weight this is differs from call to call, so it must not pass for one that can be packed ahead.
    chosen.extend(nest.matmuls().map(|(_, _, matrix)| matrix).filter(|&matrix| {
        nest.cell[matrix].source().is_some_and(|source| {
            source.needs_sizes() && source.accesses().all(|access| constant.contains(&access.buffer))
        }) && has_fixed_axes(matrix)
    }));
    chosen
        .into_iter()
        .map(|value| (value, axes[value].iter().copied().collect(), is_constant(value)))
        .collect()
}

/// Whether each value is a large tensor that follows from far fewer numbers, as a broadcast or an outer product does.
/// Reading it would cost more than making it. A matrix must lie in memory all the same.
fn too_large_to_store(nest: &Nest) -> Arena<NodeId, bool> {
    let largest_input = nest.analyse(|node, largest: &Arena<NodeId, usize>| match node.op() {
        Some(Op::Constant(..)) => 1,
        Some(Op::MatMul | Op::Columns(_)) | None => node.shape.elements(),
        Some(_) => node.args().iter().map(|&arg| largest[arg]).max().unwrap_or(1),
    });
    let in_matrices = nest.needed(nest.matmuls().map(|(_, _, matrix)| matrix), |_| true);
    let each = nest.cell.iter().map(|(id, node)| {
        let is_large = node.shape.rows() > 1 && node.shape.elements() >= LARGE_TENSOR;
        is_large && node.shape.elements() >= MOST_GROWTH * largest_input[id] && !in_matrices.contains(&id)
    });
    each.collect()
}

/// Adds the weights that the latest nest reads to the name of its buffer, so that two joins of matrices differ.
fn name_after_weights(nests: &mut Nests, buffer: BufferId) {
    const MOST_NAMES: usize = 3;
    let nest = nests.nests.values().next_back().expect("one has just been added");
    let reads = nest.cell.values().filter_map(|node| node.source()?.accesses().last());
    let names = reads.take(MOST_NAMES).map(|access| &nests.buffers[access.buffer].name);
    nests.buffers[buffer].name = join([&nests.buffers[buffer].name].into_iter().chain(names), " ");
}

/// Computes `value` in a new nest over `axes`, and reads it from there.
pub(super) fn move_out(nests: &mut Nests, id: NestId, value: NodeId, axes: &[usize]) -> Access {
    let nest = &nests.nests[id];
    let (cell, new_ids) = nest.excerpt([value], &HashMap::new());
    let mut outer =
        Nest { axes: axes.iter().map(|&axis| nest.axes[axis]).collect(), cell, ..Nest::default() };
    outer.map_sources(|source| {
        source.substitute(&|axis| Affine::axis(axes.partition_point(|&other| other < axis)))
    });
    let access =
        outer.store(new_ids[&value], &mut nests.buffers).substitute(&|axis| Affine::axis(axes[axis]));
    nests.nests.push(outer);
    nests.nests[id].cell[value].kind = NodeKind::Read(Source::At(access.clone()));
    access
}
