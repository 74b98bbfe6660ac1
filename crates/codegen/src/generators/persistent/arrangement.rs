//! All that follows from which loops are split: what crosses between blocks, when each task runs, which tasks share a
//! loop, and where each array lies.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use wavefold_ir::Arena;

use super::fusion::{Loop, loops};
use super::graph::{ArrayId, Content, Edge, Graph, Job, Task, TaskId};
use super::operations::Form;
use super::threads::Owners;
use super::timing::Timing;

/// A larger input that each step replaces gains too little from a copy in shared memory.
const LARGEST_FETCH_BYTES: usize = 24 << 10;
const ALIGNMENT: usize = 16;

/// What is chosen.
#[derive(Clone)]
pub(super) struct Choice {
    pub owners: Owners,
    pub is_split: Arena<TaskId, bool>,
    /// The shared memory that arrays may take.
    pub room_bytes: usize,
}

pub(super) struct Arrangement {
    pub choice: Choice,
    /// Whether each edge leaves its block.
    pub crosses: Vec<bool>,
    pub timing: Timing,
    pub loops: Vec<Loop>,
    /// None for what stays in registers, and for an input that is read where it lies.
    pub rings: Arena<ArrayId, Option<Ring>>,
}

/// The memory of an array. Steps take turns with its slots.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ring {
    pub is_global: bool,
    pub slots: usize,
    /// Whether the last bit of each number says which turn of the ring wrote it. Its barriers then need no fences.
    pub is_marked: bool,
    /// Whether a block's shared memory has only its own part.
    pub is_sliced: bool,
    /// The only time at which it is used, if there is one.
    pub only_time: Option<i64>,
    /// When an input that varies is fetched.
    pub fetch_time: Option<i64>,
}

/// Whether both ends of each edge would keep to the same part of its array, if both were split.
pub(super) fn edges_within_parts(graph: &Graph, owners: Owners) -> Vec<bool> {
    let each = graph.edges.iter().map(|edge| {
        let (writer, reader) = (&graph.tasks[edge.writer], &graph.tasks[edge.reader]);
        let elements = graph.arrays[edge.array].elements;
        let mut reads = reader.reads().filter(|(array, _)| *array == edge.array);
        let mut writes = writer.writes().filter(|(array, _)| *array == edge.array);
        owners.parts > 1
            && [writer.job, reader.job] == [Job::Row; 2]
            && reads.all(|(_, index)| owners.stays_in_part(reader.points.space, index, elements))
            && writes.all(|(_, it)| {
                owners.stays_in_part(writer.points.space, &it.place(writer.points.written()), elements)
            })
    });
    each.collect()
}

impl Arrangement {
    /// The largest arrays go to global memory until the rest fit.
    pub fn new(graph: &Graph, within_parts: &[bool], choice: Choice) -> Self {
        let mut is_too_large = graph.arrays.map(|_| false);
        loop {
            let mut arrangement = Self::with(graph, within_parts, choice.clone(), &is_too_large);
            let sizes: Arena<ArrayId, _> =
                graph.arrays.ids().map(|it| arrangement.shared_bytes(graph, it)).collect();
            let Some(spare_bytes) = choice.room_bytes.checked_sub(arrangement.footprint(graph).iter().sum())
            else {
                let largest = sizes.values().max();
                sizes.iter().for_each(|(array, size)| is_too_large[array] |= Some(size) == largest);
                continue;
            };
            arrangement.fetch_inputs(graph, spare_bytes);
            return arrangement;
        }
    }

    fn with(
        graph: &Graph,
        within_parts: &[bool],
        choice: Choice,
        is_too_large: &Arena<ArrayId, bool>,
    ) -> Self {
        let Choice { owners, is_split, .. } = &choice;
        let is_of_rows =
            |edge: &Edge| [edge.writer, edge.reader].iter().all(|&it| graph.tasks[it].job == Job::Row);
        let edges = || graph.edges.iter().zip(within_parts);
        let stays = |edge: &Edge, &within: &bool| {
            is_of_rows(edge)
                && (owners.parts == 1 || within && is_split[edge.writer] && is_split[edge.reader])
        };
        // What is not split is repeated by each block, but only the first writes it to global memory.
        let mut is_global = is_too_large.clone();
        for (edge, within) in edges() {
            is_global[edge.array] |= !stays(edge, within) && (!is_of_rows(edge) || is_split[edge.writer]);
        }
        let crosses =
            Vec::from_iter(edges().map(|(edge, within)| is_global[edge.array] && !stays(edge, within)));
        let timing = Timing::new(graph, &crosses);
        let loops = loops(graph, *owners, is_split, &timing);
        let mut arrangement = Self { choice, crosses, timing, loops, rings: graph.arrays.map(|_| None) };
        arrangement.add_rings(graph, &is_global);
        arrangement
    }

    /// The position of each task's loop.
    pub fn loop_of(&self, graph: &Graph) -> Arena<TaskId, Option<usize>> {
        let mut positions = graph.tasks.map(|_| None);
        for (at, own) in self.loops.iter().enumerate() {
            own.tasks.iter().for_each(|&task| positions[task] = Some(at));
        }
        positions
    }

    /// Gives each array enough slots that none is written again before its last read.
    fn add_rings(&mut self, graph: &Graph, is_global: &Arena<ArrayId, bool>) {
        let (loop_of, timing) = (self.loop_of(graph), &self.timing);
        for (edge, &crosses) in graph.edges.iter().zip(&self.crosses) {
            let ends = loop_of[edge.writer].zip(loop_of[edge.reader]).filter(|_| !crosses);
            let is_one_loop = edge.is_aligned && ends.is_some_and(|(writing, reading)| writing == reading);
            if is_one_loop && edge.distance == 0 {
                continue;
            }
            let order = |at: usize| (Reverse(self.loops[at].time), self.loops[at].level);
            let writes_later =
                is_one_loop || ends.is_some_and(|(writing, reading)| order(writing) > order(reading));
            let (written, read) = (timing.times[edge.writer], timing.read_time(edge));
            let slots = (((read - written - i64::from(writes_later)) / timing.period) as usize + 1).max(1);
            let only_time = (written == read && edge.distance == 0).then_some(read);
            let is_global = is_global[edge.array];
            let ring = self.rings[edge.array].get_or_insert(Ring {
                is_global,
                slots,
                is_marked: can_be_marked(graph, edge.array),
                is_sliced: !is_global,
                only_time,
                fetch_time: None,
            });
            ring.slots = ring.slots.max(slots);
            ring.only_time = ring.only_time.filter(|_| ring.only_time == only_time);
            ring.is_sliced &= self.choice.is_split[edge.writer];
        }
    }

    /// Copies the smallest inputs to shared memory: once, or a phase ahead of each step's first use.
    fn fetch_inputs(&mut self, graph: &Graph, mut spare_bytes: usize) {
        let mut uses = BTreeMap::new();
        for (id, task) in graph.tasks.iter() {
            let time = self.timing.times[id];
            for (array, _) in task.reads().filter(|(it, _)| graph.arrays[*it].content == Content::Input) {
                let [first, last] = uses.entry((graph.arrays[array].bytes(), array)).or_insert([time; 2]);
                (*first, *last) = (time.min(*first), time.max(*last));
            }
        }
        for ((_, array), [first, last]) in uses {
            let fetch_time = graph.varies_in_time(array).then_some(first - 1);
            let slots = fetch_time.map_or(1, |time| ((last - time) / self.timing.period) as usize + 1);
            self.rings[array] = Some(Ring {
                is_global: false,
                slots,
                is_marked: false,
                is_sliced: false,
                only_time: None,
                fetch_time,
            });
            let bytes = self.shared_bytes(graph, array);
            if bytes <= spare_bytes && (fetch_time.is_none() || bytes / slots <= LARGEST_FETCH_BYTES) {
                spare_bytes -= bytes;
            } else {
                self.rings[array] = None;
            }
        }
    }

    /// The rows of one slot in a block's shared memory, and the numbers of each.
    pub fn shared_slot(&self, graph: &Graph, array: ArrayId) -> [usize; 2] {
        let (owners, elements) = (self.choice.owners, graph.arrays[array].elements);
        let is_sliced = self.rings[array].is_some_and(|ring| ring.is_sliced);
        let rows = if graph.varies_by_row(array) { owners.block_rows } else { 1 };
        [rows, if is_sliced { owners.span(elements) } else { elements }]
    }

    pub fn shared_bytes(&self, graph: &Graph, array: ArrayId) -> usize {
        let Some(ring) = self.rings[array].filter(|ring| !ring.is_global) else { return 0 };
        let [rows, numbers] = self.shared_slot(graph, array);
        (ring.slots * rows * numbers * graph.arrays[array].dtype.held_as().bytes())
            .next_multiple_of(ALIGNMENT)
    }

    /// The shared memory of the arrays that last, and the most that those of any one time take.
    pub fn footprint(&self, graph: &Graph) -> [usize; 2] {
        let mut by_time = BTreeMap::<_, usize>::new();
        for (array, ring) in self.rings.iter() {
            *by_time.entry(ring.and_then(|it| it.only_time)).or_default() += self.shared_bytes(graph, array);
        }
        [by_time.remove(&None).unwrap_or(0), by_time.into_values().max().unwrap_or(0)]
    }

    /// Whether a task finds an array only in global memory.
    pub fn is_far(&self, graph: &Graph, array: ArrayId) -> bool {
        self.rings[array].map_or(graph.arrays[array].content == Content::Input, |ring| ring.is_global)
    }

    pub fn has_barriers(&self) -> bool {
        self.crosses.contains(&true)
    }

    pub fn is_marked(&self, array: ArrayId) -> bool {
        self.rings[array].is_some_and(|ring| ring.is_marked)
    }

    /// Whether the barrier after each phase must make stores visible, since some that cross it have no marks.
    pub fn fences(&self, graph: &Graph) -> Vec<bool> {
        let mut fences = vec![false; self.timing.period as usize];
        for (edge, _) in graph
            .edges
            .iter()
            .zip(&self.crosses)
            .filter(|(it, crosses)| **crosses && !self.is_marked(it.array))
        {
            let times = self.timing.times[edge.writer]..self.timing.read_time(edge);
            times.for_each(|time| fences[self.timing.phase(time)] = true);
        }
        fences
    }

    /// The loops of one phase.
    pub fn loops_in(&self, phase: usize) -> impl Iterator<Item = &Loop> {
        self.loops.iter().filter(move |it| self.timing.phase(it.time) == phase)
    }
}

/// A mark changes a number by one ulp at most, which is less than a product on the tensor cores does, even in f32.
/// A loop that finds an old number starts again, so it must have done nothing yet.
fn can_be_marked(graph: &Graph, array: ArrayId) -> bool {
    let can_start_again = |task: &Task| {
        // One bit tells two turns apart only for a thread that reads the same numbers in each.
        let gathers = task.reads().any(|(own, index)| own == array && !index.columns().is_empty());
        !matches!(task.points.space.form, Form::RunningSum { .. })
            && !task.looks_up(&graph.step.cell)
            && !gathers
    };
    match graph.arrays[array].content {
        Content::Operand(_) | Content::Liveness => true,
        Content::Result(_) => {
            graph.edges.iter().all(|it| it.array != array || can_start_again(&graph.tasks[it.reader]))
        }
        Content::Input | Content::State(_) | Content::Value => false,
    }
}
