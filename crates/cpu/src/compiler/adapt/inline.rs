//! Moves a parallel stage into the one nest that reads it, where that computes nothing twice.
//!
//! | Reader | Gains |
//! |---|---|
//! | A recurrence | A block of steps already makes the matmuls tall, and their results need no memory that grows with the length. |
//! | Windows that do not overlap, as a pool's | What they combine never leaves the first cache. |

use std::collections::{BTreeSet, HashMap, HashSet};

use wavefold_ir::nests::{Access, BufferId, Cell, Nest, NestId, Node, NodeId, NodeKind, Source, Write};
use wavefold_ir::schedule::{Member, Schedule, Stage};
use wavefold_ir::{Affine, Arena, Extent};

/// Each place of a window gets a copy of the producer's cell. Together they may have this many values.
const MOST_COPIED: usize = 256;

/// Nests by the one buffer that each writes.
type Producers = HashMap<BufferId, NestId>;

/// The producers stay among the nests, but in no stage.
pub(super) fn inline(schedule: &mut Schedule) {
    let found = Vec::from_iter(schedule.run.iter().filter_map(|stage| producer(schedule, stage)));
    let all = Producers::from_iter(found.iter().copied());
    for &(buffer, _) in found.iter().rev() {
        let Some(reader) = only_reader(schedule, buffer) else { continue };
        let Some(moved) = movable(schedule, &all, reader, buffer) else { continue };
        let (reader, nests) = (reader.nest, &mut schedule.nests.nests);
        nests[reader] = inlined(&nests[reader], buffer, &|buffer| &nests[moved[&buffer]]);
        schedule
            .run
            .retain(|stage| !stage.members().iter().any(|it| moved.values().any(|&id| id == it.nest)));
    }
}

/// The one result of a parallel stage, and its nest.
fn producer(schedule: &Schedule, stage: &Stage) -> Option<(BufferId, NestId)> {
    let Stage::Wavefront(wavefront) = stage else { return None };
    let [member] = &wavefront.members[..] else { return None };
    let nest = &schedule.nests.nests[member.nest];
    let [Write { target, .. }] = &nest.writes[..] else { return None };
    let is_whole =
        schedule.nests.is_temporary(target.buffer) && target.index == Affine::identity(nest.axes.len());
    (member.sweep.is_none() && is_plain(nest) && is_whole).then_some((target.buffer, member.nest))
}

/// What follows a look-up is not computed ahead.
fn is_plain(nest: &Nest) -> bool {
    nest.cell.values().all(|node| matches!(node.kind, NodeKind::Read(_) | NodeKind::Op(..)))
}

fn only_reader(schedule: &Schedule, buffer: BufferId) -> Option<&Member> {
    let members = schedule.run.iter().flat_map(Stage::members);
    let mut readers = members.filter(|it| reads_of(&schedule.nests.nests[it.nest], buffer).next().is_some());
    readers.next().filter(|_| readers.next().is_none())
}

fn reads_of(nest: &Nest, buffer: BufferId) -> impl Iterator<Item = (NodeId, &Node)> {
    let is_read = move |source: &Source| source.accesses().any(|access| access.buffer == buffer);
    nest.cell.iter().filter(move |(_, node)| node.memory().is_some_and(is_read))
}

/// The producers that can take the place of the reads of a buffer. There are several where a recurrence chooses among
/// the results of like cells, as its directions do.
fn movable(schedule: &Schedule, all: &Producers, reader: &Member, buffer: BufferId) -> Option<Producers> {
    let nests = &schedule.nests.nests;
    let (nest, first) = (&nests[reader.nest], &nests[all[&buffer]]);
    let sources: Vec<_> = reads_of(nest, buffer).map(|(_, node)| node.source()).collect::<Option<_>>()?;
    let [source] = sources[..] else {
        let places: Vec<_> = sources.iter().map(|source| source.as_access()).collect::<Option<_>>()?;
        // The windows may leave tensors out, whose checks must still be made.
        let gains = reader.sweep.is_none()
            && is_plain(nest)
            && !first.cell.values().any(Node::can_fail)
            && places.len() * first.cell.len() <= MOST_COPIED
            && are_disjoint(&places)
            && axes_of(places[0])?.len() == nest.axes.len();
        return gains.then(|| [(buffer, all[&buffer])].into());
    };
    let choosing = source.choosing_axes();
    let option = |access: &Access| {
        let (&id, axes) = (all.get(&access.buffer)?, axes_of(access)?);
        let repeats_nothing = axes.is_disjoint(&choosing)
            && axes.len() + choosing.len() == nest.axes.len()
            && sorted(axes.iter().map(|&axis| nest.axes[axis].extent).collect())
                == sorted(nests[id].extents())
            && only_reader(schedule, access.buffer).is_some()
            && reads_of(nest, access.buffer).count() == 1;
        (repeats_nothing && are_alike(first, &nests[id])).then_some((access.buffer, id))
    };
    let moved: Producers = source.accesses().map(option).collect::<Option<_>>()?;
    let has_fixed_choice = choosing.iter().all(|&axis| nest.axes[axis].extent == Extent::Fixed(moved.len()));
    (reader.sweep.is_some_and(|sweep| !choosing.contains(&sweep)) && has_fixed_choice).then_some(moved)
}

/// Those that an access runs along, if each of its levels follows one.
fn axes_of(access: &Access) -> Option<BTreeSet<usize>> {
    let is_plain = access.index.iter().all(|index| index.is_linear() && index.axes().count() == 1);
    is_plain.then(|| access.index.iter().flat_map(Affine::axes).collect())
}

fn sorted(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.sort();
    extents
}

/// Whether their cells differ only in what they read.
fn are_alike(a: &Nest, b: &Nest) -> bool {
    let is_same = |(a, b): (&Node, &Node)| {
        (&a.shape, a.dtype) == (&b.shape, b.dtype)
            && (a.kind == b.kind || a.source().and(b.source()).is_some())
    };
    (a.cell.len(), a.writes[0].value) == (b.cell.len(), b.writes[0].value)
        && a.cell.values().zip(b.cell.values()).all(is_same)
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

/// The reader with the cell of a buffer's producer in place of each read of it.
fn inlined<'a>(reader: &Nest, buffer: BufferId, producer_of: &dyn Fn(BufferId) -> &'a Nest) -> Nest {
    let (mut cell, mut new_ids) = (Cell::default(), reader.cell.map(|_| None));
    for (id, read) in reads_of(reader, buffer) {
        let (choice, mut copies) = (read.source().expect("it is a read"), Arena::<NodeId, NodeId>::default());
        for (original, node) in producer_of(buffer).cell.iter() {
            let mut copy = node.renumbered(|arg| copies[arg]);
            if let NodeKind::Read(source) = &mut copy.kind {
                *source = choice.redirect(&mut |access| {
                    let own =
                        producer_of(access.buffer).cell[original].source().expect("the cells are alike");
                    own.substitute(&|axis| access.index[axis].clone())
                });
            }
            copies.push(cell.push(copy));
        }
        new_ids[id] = Some(copies[producer_of(buffer).writes[0].value]);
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
