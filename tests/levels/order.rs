//! Replays a schedule point by point, noting which tensor each place in memory holds and since when.
//! It shares no reasoning with the scheduler's verifier, which argues about all sizes at once.

use std::collections::{BTreeMap, HashMap};

use wavefold_ir::nests::{Access, BufferId, BufferKind, Nest, NestId, Node, NodeKind};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Sizes, ensure};

/// Stage, loop index, stage within the loop, and so on down to a hyperplane. Points of one time run in any order.
type Time = Vec<i64>;
type Point = Vec<i64>;

/// Fails unless every read finds its tensor, written earlier and not overwritten, and each output is written once.
pub fn check(schedule: &Schedule, sizes: &Sizes) -> Result<(), String> {
    let mut timeline = BTreeMap::<Time, Vec<(NestId, Point)>>::new();
    for (position, stage) in (0..).zip(schedule.prepare.iter().chain(&schedule.run)) {
        for member in stage.members() {
            for point in points(&schedule.nests.nests[member.nest], sizes) {
                let time = [vec![position], time_in(stage, member.nest, &point, 0)].concat();
                timeline.entry(time).or_default().push((member.nest, point));
            }
        }
    }
    let mut held = HashMap::<(BufferId, i64), (Point, &Time)>::new();
    for (now, points) in &timeline {
        // Writes first, which is the worst order for a read of the same time.
        for (nest, point) in points {
            let own = &schedule.nests.nests[*nest];
            // A total is written once for all its terms.
            for write in own.writes.iter().filter(|_| point[own.levels()..].iter().all(|&at| at == 0)) {
                if write.only_at.iter().all(|(axis, at)| point[*axis] == at.at(point, sizes)) {
                    let buffer = write.target.buffer;
                    let (offset, index) = locate(schedule, &write.target, point, sizes)?;
                    let replaced = held.insert((buffer, offset), (index, now));
                    let may_reuse = |(_, then)| schedule.rings[buffer].is_some() && then < now;
                    ensure!(replaced.is_none_or(may_reuse), "{nest} at {point:?} writes {buffer} again");
                }
            }
        }
        for (nest, point) in points {
            for (access, point) in &reads(&schedule.nests.nests[*nest], point, sizes) {
                let buffer = access.buffer;
                let (offset, index) = locate(schedule, access, point, sizes)?;
                let kind = &schedule.nests.buffers[buffer].kind;
                let found = held.get(&(buffer, offset));
                ensure!(
                    matches!(kind, BufferKind::Input(_) | BufferKind::Weights(_))
                        || found.is_some_and(|(stored, then)| *stored == index && *then < now),
                    "{nest} at {point:?} needs {buffer}{index:?} at time {now:?}, but finds {found:?}"
                );
            }
        }
    }
    for (id, buffer) in schedule.nests.buffers.iter() {
        let written = held.keys().filter(|(other, _)| *other == id).count() * buffer.ty.shape.elements();
        let is_output = matches!(buffer.kind, BufferKind::Output(_));
        ensure!(!is_output || written == buffer.ty.elements(sizes), "part of {id} is never written");
    }
    Ok(())
}

/// What a point may read, each with the point to evaluate it at: a look-up may be at any index.
fn reads<'a>(nest: &'a Nest, point: &[i64], sizes: &Sizes) -> Vec<(&'a Access, Point)> {
    let of_node = |node: &'a Node| {
        let indices = if let NodeKind::Lookup(lookup) = &node.kind { lookup.length.get(sizes) } else { 1 };
        let points = (0..indices as i64).map(|index| [point, &[index]].concat());
        points.filter_map(|point| Some((node.memory()?.at(&point, sizes), point)))
    };
    nest.cell.values().flat_map(of_node).collect()
}

fn points(nest: &Nest, sizes: &Sizes) -> Vec<Point> {
    nest.axes.iter().fold(vec![Vec::new()], |points, axis| {
        let indices = 0..axis.extent.get(sizes) as i64;
        points.iter().flat_map(|point| indices.clone().map(|at| [&point[..], &[at]].concat())).collect()
    })
}

fn time_in(stage: &Stage, nest: NestId, point: &[i64], depth: usize) -> Time {
    let member_of = |stage: &Stage| stage.members().into_iter().find(|member| member.nest == nest).cloned();
    let member = member_of(stage).unwrap();
    match stage {
        Stage::Wavefront(_) => {
            vec![member.offset + member.normal.iter().zip(point).map(|(slope, at)| slope * at).sum::<i64>()]
        }
        Stage::Loop { body, .. } => {
            let position = body.iter().position(|stage| member_of(stage).is_some()).unwrap();
            let inner = time_in(&body[position], nest, point, depth + 1);
            [vec![point[member.bound[depth]], position as i64], inner].concat()
        }
    }
}

/// Where a tensor is stored, and its index in the whole buffer.
fn locate(
    schedule: &Schedule,
    access: &Access,
    point: &[i64],
    sizes: &Sizes,
) -> Result<(i64, Point), String> {
    let (buffer, offset) = (access.buffer, schedule.offset(access, point, sizes));
    let ty = &schedule.nests.buffers[buffer].ty;
    let index: Point = access.index.iter().map(|index| index.at(point, sizes)).collect();
    let exists = index.iter().zip(&ty.lists).all(|(at, extent)| (0..extent.get(sizes) as i64).contains(at));
    let stored = (schedule.elements(buffer, sizes) / ty.shape.elements()) as i64;
    ensure!(exists && (0..stored).contains(&offset), "{buffer}{index:?} at {point:?} is out of bounds");
    Ok((offset, index))
}
