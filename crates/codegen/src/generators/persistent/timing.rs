//! Gives each task a *time*, in phases from the start of its step. A new step starts every *period* phases.
//!
//! What crosses from one block to another takes a phase. The period is the least that the states allow, so work that no
//! state waits for overlaps the next step. This is modulo scheduling. A greedy decoder needs two phases, not four:
//!
//! ```text
//! time     1        2               3              4
//! step 0   h @ U    h = cell(..)    h @ head       token = argmax
//! step 1                            h @ U          h = cell(token, ..)
//! ```

use wavefold_ir::Arena;

use super::graph::{Edge, Graph, Job, TaskId};

#[derive(Clone)]
pub(super) struct Timing {
    pub period: i64,
    pub times: Arena<TaskId, i64>,
    /// Whether each phase may have products, and whether it may have loops.
    takes_products: Vec<bool>,
    takes_loops: Vec<bool>,
}

impl Timing {
    /// `crosses` says of each edge whether it leaves its block.
    pub fn new(graph: &Graph, crosses: &[bool]) -> Self {
        let earliest = |period: i64| {
            let all = vec![true; period as usize];
            Self { period, times: Arena::default(), takes_products: all.clone(), takes_loops: all }
                .earliest(graph, crosses)
        };
        let periods = Vec::from_iter(1..=graph.tasks.len() as i64 + 1);
        let least = periods.partition_point(|&period| earliest(period).is_none());
        let mut timing = earliest(periods[least]).expect("a phase for each task is enough");
        timing.keep_apart(graph, crosses);
        timing.delay_inputs(graph, crosses);
        timing
    }

    /// The phase that a time falls into.
    pub fn phase(&self, time: i64) -> usize {
        time.rem_euclid(self.period) as usize
    }

    /// How many steps have started since its own.
    pub fn lag(&self, time: i64) -> i64 {
        time.div_euclid(self.period)
    }

    /// When an edge is read, counted from the start of its writer's step.
    pub fn read_time(&self, edge: &Edge) -> i64 {
        self.times[edge.reader] + edge.distance * self.period
    }

    /// The nearest time that a job may have, in one direction.
    fn open_time(&self, job: Job, mut time: i64, direction: i64) -> i64 {
        let is_open = |time: i64| match job {
            Job::Row => self.takes_loops[self.phase(time)],
            Job::Product(_) => self.takes_products[self.phase(time)],
            Job::Poll => true,
        };
        while !is_open(time) {
            time += direction;
        }
        time
    }

    /// Gathers the products in few phases, and the loops in the others, as far as the period allows.
    fn keep_apart(&mut self, graph: &Graph, crosses: &[bool]) {
        let mut weights = vec![0; self.period as usize];
        for (id, task) in graph.tasks.iter() {
            if let Job::Product(product) = task.job {
                weights[self.phase(self.times[id])] += graph.products[product].weights();
            }
        }
        self.takes_products = weights.iter().map(|&it| it > 0).collect();
        let mut phases = Vec::from_iter((0..weights.len()).filter(|&phase| weights[phase] > 0));
        phases.sort_by_key(|&phase| weights[phase]);
        for closes_to_products in [true, false] {
            for &phase in &phases {
                let mut trial = self.clone();
                let open =
                    if closes_to_products { &mut trial.takes_products } else { &mut trial.takes_loops };
                open[phase] = false;
                if self.takes_products[phase] && open.contains(&true) {
                    *self = trial.earliest(graph, crosses).unwrap_or_else(|| self.clone());
                }
            }
        }
    }

    /// With the earliest times. None if a state would not be ready in time.
    fn earliest(mut self, graph: &Graph, crosses: &[bool]) -> Option<Self> {
        // A product's operand comes from a loop, even in the first step.
        self.times = graph.tasks.map(|task| self.open_time(task.job, (task.job != Job::Row).into(), 1));
        // Each pass follows a path through one more state.
        for _ in 0..graph.step.states.len() + 2 {
            let mut has_changed = false;
            for (edge, &crosses) in graph.edges.iter().zip(crosses) {
                let lack = self.times[edge.writer] + i64::from(crosses) - self.read_time(edge);
                if lack > 0 {
                    let time =
                        self.open_time(graph.tasks[edge.reader].job, self.times[edge.reader] + lack, 1);
                    (self.times[edge.reader], has_changed) = (time, true);
                }
            }
            if !has_changed {
                return Some(self);
            }
        }
        None
    }

    /// Work that needs no state waits until its results are wanted, so that they hold their memory briefly.
    fn delay_inputs(&mut self, graph: &Graph, crosses: &[bool]) {
        let edges = || graph.edges.iter().zip(crosses.iter().map(|&it| i64::from(it)));
        let mut needs_state = graph.tasks.map(|_| false);
        edges().for_each(|(it, _)| needs_state[it.reader] |= it.distance > 0 || needs_state[it.writer]);

        let mut deadlines = graph.tasks.map(|_| None);
        for (edge, latency) in edges().rev().filter(|(edge, _)| !needs_state[edge.writer]) {
            let wanted =
                if needs_state[edge.reader] { Some(self.read_time(edge)) } else { deadlines[edge.reader] };
            let both = deadlines[edge.writer]
                .into_iter()
                .chain(wanted.map(|time| self.open_time(graph.tasks[edge.writer].job, time - latency, -1)));
            deadlines[edge.writer] = both.min();
        }
        // The edges from a state can lie anywhere, so what writes one stays where it is, and all before it too.
        let mut is_pinned = graph.tasks.map(|_| false);
        edges()
            .filter(|(it, _)| it.distance > 0)
            .for_each(|(it, _)| is_pinned[it.writer] = !needs_state[it.writer]);
        edges().rev().for_each(|(it, _)| is_pinned[it.writer] |= it.distance == 0 && is_pinned[it.reader]);
        for (id, deadline) in deadlines.iter().filter(|(id, _)| !is_pinned[*id]) {
            self.times[id] = deadline.unwrap_or(self.times[id]);
        }
        for (edge, latency) in edges().filter(|(edge, _)| !needs_state[edge.reader]) {
            let time = self.times[edge.reader].max(self.times[edge.writer] + latency);
            self.times[edge.reader] = self.open_time(graph.tasks[edge.reader].job, time, 1);
        }
    }
}
