//! Moves work that the schedule does for all steps at once back into the one recurrence that reads it. A block of steps
//! already makes its matmuls tall, and its results then need no memory that grows with the length.

use wavefold_ir::nests::{BufferId, Nest, NestId, Node, NodeId, NodeKind, Write};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Arena, Extent};

/// The producers stay among the nests, but in no stage.
pub(super) fn inline(schedule: &mut Schedule) {
    for position in (0..schedule.run.len()).rev() {
        let Some((producer, reader, read)) = only_reader(schedule, position) else { continue };
        let Schedule { nests, run, .. } = schedule;
        nests.nests[reader] = inlined(&nests.nests[reader], read, &nests.nests[producer]);
        run.remove(position);
    }
}

/// The nest of a parallel stage, with the recurrence and the value that alone read its one result, point for point.
fn only_reader(schedule: &Schedule, position: usize) -> Option<(NestId, NestId, NodeId)> {
    let nests = &schedule.nests;
    let Stage::Wavefront(wavefront) = &schedule.run[position] else { return None };
    let [member] = &wavefront.members[..] else { return None };
    let producer = &nests.nests[member.nest];
    let [write] = &producer.writes[..] else { return None };
    // What follows a look-up is not computed ahead.
    let is_plain =
        producer.cell.values().all(|node| matches!(node.kind, NodeKind::Read(_) | NodeKind::Op(..)));
    (member.sweep.is_none() && is_plain && nests.is_temporary(write.target.buffer)).then_some(())?;

    let mut readers = schedule.run.iter().flat_map(Stage::members).flat_map(|member| {
        let cell = nests.nests[member.nest].cell.iter();
        cell.filter(|(_, node)| reads(node, write.target.buffer)).map(move |(id, _)| (member, id))
    });
    let (reader, read) = readers.next().filter(|_| readers.next().is_none())?;
    let nest = &nests.nests[reader.nest];
    let source = nest.cell[read].source()?;
    let repeats_nothing =
        source.as_access()?.index.iter().all(|index| index.is_linear() && index.axes().count() == 1)
            && source.axes().len() == nest.axes.len()
            && sorted_extents(nest) == sorted_extents(producer);
    (reader.sweep.is_some() && repeats_nothing).then_some((member.nest, reader.nest, read))
}

fn reads(node: &Node, buffer: BufferId) -> bool {
    node.memory().is_some_and(|source| source.accesses().any(|access| access.buffer == buffer))
}

fn sorted_extents(nest: &Nest) -> Vec<Extent> {
    let mut extents = nest.extents();
    extents.sort();
    extents
}

/// The reader with the producer's cell in place of `read`.
fn inlined(reader: &Nest, read: NodeId, producer: &Nest) -> Nest {
    let access = reader.cell[read].source().and_then(|source| source.as_access()).expect("the read is plain");
    let mut moved = producer.clone();
    moved.map_sources(|source| source.substitute(&|axis| access.index[axis].clone()));
    let (mut cell, mut new_ids) = (moved.cell, Arena::<NodeId, NodeId>::default());
    for (id, node) in reader.cell.iter() {
        let new_id = if id == read {
            producer.writes[0].value
        } else {
            cell.push(node.renumbered(|arg| new_ids[arg]))
        };
        new_ids.push(new_id);
    }
    let writes = reader.writes.iter().map(|write| Write { value: new_ids[write.value], ..write.clone() });
    Nest::new(reader.axes.clone(), cell, writes.collect())
}
