//! Moves a parallel stage into the one nest that reads it, where that computes nothing twice.
//!
//! | Reader | Gains |
//! |---|---|
//! | A recurrence | A block of steps already makes the matmuls tall, and their results need no memory that grows with the length. |
//! | Windows that do not overlap, as a pool's | What they combine never leaves the first cache. |

use std::collections::HashSet;

use wavefold_ir::nests::{Access, BufferId, Cell, Nest, NestId, Node, NodeId, NodeKind, Write};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Affine, Arena, Extent};

/// Each place of a window gets a copy of the producer's cell. Together they may have this many values.
const MOST_COPIED: usize = 256;

struct Move {
    producer: NestId,
    reader: NestId,
}

/// The producers stay among the nests, but in no stage.
pub(super) fn inline(schedule: &mut Schedule) {
    for position in (0..schedule.run.len()).rev() {
        let Some(Move { producer, reader }) = only_reader(schedule, position) else { continue };
        let Schedule { nests, run, .. } = schedule;
        nests.nests[reader] = inlined(&nests.nests[reader], &nests.nests[producer]);
        run.remove(position);
    }
}

/// The nest of a parallel stage, if one other alone reads its one result, and no tensor of that twice.
fn only_reader(schedule: &Schedule, position: usize) -> Option<Move> {
    let nests = &schedule.nests;
    let Stage::Wavefront(wavefront) = &schedule.run[position] else { return None };
    let [member] = &wavefront.members[..] else { return None };
    let producer = &nests.nests[member.nest];
    let [write] = &producer.writes[..] else { return None };
    // What follows a look-up is not computed ahead.
    (member.sweep.is_none() && is_plain(producer) && nests.is_temporary(write.target.buffer)).then_some(())?;

    let is_read = |node: &&Node| reads(node, write.target.buffer);
    let members = schedule.run.iter().flat_map(Stage::members);
    let mut readers = members.filter(|it| nests.nests[it.nest].cell.values().any(|node| is_read(&node)));
    let reader = readers.next().filter(|_| readers.next().is_none())?;
    let nest = &nests.nests[reader.nest];
    let accesses: Vec<_> =
        nest.cell.values().filter(is_read).map(|node| node.source()?.as_access()).collect::<Option<_>>()?;
    let takes_each_axis = |access: &&Access| {
        let axes = HashSet::<_>::from_iter(access.index.iter().flat_map(Affine::axes));
        access.index.iter().all(|index| index.is_linear() && index.axes().count() == 1)
            && axes.len() == nest.axes.len()
    };
    let gains = match accesses.len() {
        1 => reader.sweep.is_some() && sorted_extents(nest) == sorted_extents(producer),
        count => {
            reader.sweep.is_none()
                && is_plain(nest)
                && count * producer.cell.len() <= MOST_COPIED
                && write.target.index == Affine::identity(producer.axes.len())
                && are_disjoint(&accesses)
        }
    };
    (gains && accesses.iter().all(takes_each_axis))
        .then_some(Move { producer: member.nest, reader: reader.nest })
}

fn is_plain(nest: &Nest) -> bool {
    nest.cell.values().all(|node| matches!(node.kind, NodeKind::Read(_) | NodeKind::Op(..)))
}

/// Whether they have the same strides, and each its own offsets below those.
fn are_disjoint(accesses: &[&Access]) -> bool {
    let is_place = |(index, first): (&Affine, &Affine)| {
        index.terms().eq(first.terms())
            && index.terms().all(|(_, stride)| (0..stride).contains(&index.offset()))
    };
    HashSet::<_>::from_iter(accesses).len() == accesses.len()
        && accesses.iter().all(|access| access.index.iter().zip(&accesses[0].index).all(is_place))
}

fn reads(node: &Node, buffer: BufferId) -> bool {
    node.memory().is_some_and(|source| source.accesses().any(|access| access.buffer == buffer))
}

fn sorted_extents(nest: &Nest) -> Vec<Extent> {
    let mut extents = nest.extents();
    extents.sort();
    extents
}

/// The reader with the producer's cell in place of each read of its result.
fn inlined(reader: &Nest, producer: &Nest) -> Nest {
    let Write { value: result, target, .. } = &producer.writes[0];
    let (mut cell, mut new_ids) = (Cell::default(), reader.cell.map(|_| None));
    for (id, read) in reader.cell.iter().filter(|(_, node)| reads(node, target.buffer)) {
        let access = read.source().and_then(|source| source.as_access()).expect("the read is plain");
        let mut moved = producer.clone();
        moved.map_sources(|source| source.substitute(&|axis| access.index[axis].clone()));
        let mut copies = Arena::<NodeId, NodeId>::default();
        for node in moved.cell.values() {
            copies.push(cell.push(node.renumbered(|arg| copies[arg])));
        }
        new_ids[id] = Some(copies[*result]);
    }
    for (id, node) in reader.cell.iter() {
        if new_ids[id].is_none() {
            new_ids[id] = Some(cell.push(node.renumbered(|arg| new_ids[arg].expect("arguments come first"))));
        }
    }
    let renumbered =
        |write: &Write| Write { value: new_ids[write.value].expect("it is kept"), ..write.clone() };
    Nest::new(reader.axes.clone(), cell, reader.writes.iter().map(renumbered).collect())
}
