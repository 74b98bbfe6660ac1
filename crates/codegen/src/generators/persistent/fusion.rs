//! Orders the tasks of each time in levels, and fuses those of a level that have the same points.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use wavefold_ir::Arena;

use super::graph::{Edge, Graph, Job, TaskId};
use super::points::Points;
use super::threads::{Owners, Threads, WARPS};
use super::timing::Timing;

/// Tasks that take the same points together.
pub(super) struct Loop {
    pub tasks: Vec<TaskId>,
    pub time: i64,
    /// The block's threads meet between the levels of a time.
    pub level: usize,
    pub is_split: bool,
    pub threads: Threads,
    /// The loops of a level start in different warps, so that small ones run side by side.
    pub first_warp: usize,
}

/// In the order in which they run within a phase: the oldest step first.
pub(super) fn loops(
    graph: &Graph,
    owners: Owners,
    is_split: &Arena<TaskId, bool>,
    timing: &Timing,
) -> Vec<Loop> {
    let is_within_time = |it: &&Edge| it.distance == 0 && timing.times[it.writer] == timing.times[it.reader];
    let gap = |edge: &Edge| usize::from(!edge.is_aligned || is_split[edge.writer] != is_split[edge.reader]);
    let mut levels = graph.tasks.map(|_| 0);
    for edge in graph.edges.iter().filter(is_within_time) {
        levels[edge.reader] = levels[edge.reader].max(levels[edge.writer] + gap(edge));
    }
    // A large value waits for the loop that can take it from registers.
    for (id, _) in
        graph.tasks.iter().rev().filter(|(_, task)| task.points.is_pointwise() && task.points.space.terms > 1)
    {
        let uses = graph.edges.iter().filter(is_within_time).filter(|edge| edge.writer == id);
        levels[id] = uses.map(|edge| levels[edge.reader] - gap(edge)).min().unwrap_or(levels[id]);
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (id, task) in graph.tasks.iter().filter(|(_, task)| task.job == Job::Row) {
        let Points { space, fastest, .. } = &task.points;
        groups
            .entry((Reverse(timing.times[id]), levels[id], space, fastest, is_split[id]))
            .or_default()
            .push(id);
    }
    let mut loops = Vec::from_iter(groups.into_values().map(|tasks| {
        let (first, values) = (tasks[0], tasks.iter().map(|&task| graph.tasks[task].values.len()).sum());
        let threads = Threads::new(&graph.tasks[first].points, values, owners, is_split[first]);
        Loop {
            tasks,
            time: timing.times[first],
            level: levels[first],
            is_split: is_split[first],
            threads,
            first_warp: 0,
        }
    }));
    for level in loops.chunk_by_mut(|a, b| (a.time, a.level) == (b.time, b.level)) {
        let mut next_warp = 0;
        for own in level {
            own.first_warp = if own.threads.busy_warps() < WARPS { next_warp % WARPS } else { 0 };
            next_warp += own.threads.busy_warps();
        }
    }
    loops
}
