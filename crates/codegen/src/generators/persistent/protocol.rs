//! States a layout's synchronisation as data.

use wavefold_ir::Id;

use super::graph::Job;
use super::layout::Layout;
use crate::plan::phases::{self, Phases, Read};

pub(super) fn phases(layout: &Layout) -> Phases {
    let Layout { graph, arrangement, spreads, workers, .. } = layout;
    let (timing, owners) = (&arrangement.timing, 0..arrangement.choice.owners.blocks());
    let job = |blocks, time: i64, level: usize| phases::Job {
        blocks,
        phase: timing.phase(time),
        lag: timing.lag(time),
        level,
        reads: Vec::new(),
        writes: Vec::new(),
    };
    // Inputs are fetched first in a phase, beside its first loops, and its products come last.
    let levels = arrangement.loops.chunk_by(|a, b| (a.time, a.level) == (b.time, b.level));
    let mut counts = vec![0; workers.len()];
    let mut jobs = Vec::new();
    for level in levels {
        let count = &mut counts[timing.phase(level[0].time)];
        jobs.extend(level.iter().map(|own| job(owners.clone(), own.time, *count)));
        *count += 1;
    }
    let mut positions = arrangement.loop_of(graph);
    for (id, task) in graph.tasks.iter() {
        let time = timing.times[id];
        let blocks = match task.job {
            Job::Row => continue,
            Job::Product(at) => {
                spreads[at].first_block..spreads[at].first_block + spreads[at].tiling.blocks()
            }
            Job::Poll => 0..layout.blocks(),
        };
        positions[id] = Some(jobs.len());
        jobs.push(job(blocks, time, counts[timing.phase(time)]));
    }
    let position = |task| positions[task].expect("each task has a job");

    for (edge, &crosses) in graph.edges.iter().zip(&arrangement.crosses) {
        let (writer, reader, ring) = (position(edge.writer), position(edge.reader), edge.array.index());
        if writer != reader || edge.distance > 0 {
            let is_of_own_thread = writer == reader && edge.is_aligned;
            jobs[writer].writes.push(ring);
            jobs[reader].reads.push(Read {
                ring,
                writer,
                distance: edge.distance,
                is_of_all_blocks: crosses,
                is_marked: arrangement.is_marked(edge.array),
                is_of_own_thread,
            });
        }
    }
    for (array, ring) in arrangement.rings.iter() {
        let (Some(time), writer) = (ring.and_then(|it| it.fetch_time), jobs.len()) else { continue };
        jobs.push(phases::Job { writes: vec![array.index()], ..job(owners.clone(), time, 0) });
        let read = Read {
            ring: array.index(),
            writer,
            distance: 0,
            is_of_all_blocks: false,
            is_marked: false,
            is_of_own_thread: false,
        };
        for (id, _) in graph.tasks.iter().filter(|(_, task)| task.reads().any(|(own, _)| own == array)) {
            jobs[position(id)].reads.push(read);
        }
    }
    let slots = arrangement.rings.values().map(|ring| ring.map_or(0, |it| it.slots)).collect();
    Phases {
        workers: workers.clone(),
        has_barriers: arrangement.has_barriers(),
        fences: arrangement.fences(graph),
        slots,
        jobs,
    }
}
