//! Says what is computed before the loop, in each step and after it, and in which order.
//!
//! Within a step, what a state affects comes as early as it can, so that exchanges which need not wait for each other
//! are neighbours. All else comes just before its first use, and so holds its registers briefly.

use std::collections::BTreeSet;

use wavefold_ir::Arena;

use super::body::{Body, Operation, Value, ValueId};
use super::step::{Origin, Step};

pub(crate) struct Order {
    /// Whether each value can differ from step to step.
    pub varies: Arena<ValueId, bool>,
    /// Whether a state affects it, other than a replayed one.
    pub is_recurrent: Arena<ValueId, bool>,
    /// What does not vary, and the states' first values.
    pub before: Vec<ValueId>,
    /// One step of the states that are replayed.
    pub replay: Vec<ValueId>,
    /// The reductions among those that `step` takes from there.
    pub remembered: Vec<ValueId>,
    pub step: Vec<ValueId>,
    /// The stores of the states' last values.
    pub after: Vec<ValueId>,
}

impl Order {
    pub fn new(step: &Step, body: &Body) -> Self {
        let is_replayed = |value: &Value| match value.op {
            Operation::State(state) | Operation::Next(state) => step.states[state].is_replayed(),
            _ => false,
        };
        let is_state = |value: &Value| matches!(value.op, Operation::State(_));
        let is_final =
            |value: &Value| matches!(value.op, Operation::Store(at, _) if step.stores[at].is_final);
        let varies = body.downstream_of(|value| match &value.op {
            Operation::Load(Origin::Source(source), _) => step.varies_in_time(source),
            Operation::Lookup(lookup, _) => step.varies_in_time(&lookup.source),
            Operation::Load(Origin::Checkpoint(_), _) | Operation::State(_) => true,
            Operation::Store(..) => step.member.sweep.is_some(),
            _ => false,
        });
        let is_recurrent = body.downstream_of(|value| is_state(value) && !is_replayed(value));
        let those = |passes: &dyn Fn(ValueId, &Value) -> bool| {
            Vec::from_iter(body.values.iter().filter(|(id, value)| passes(*id, value)).map(|(id, _)| id))
        };
        let sorted = |roots: Vec<ValueId>, given: &[ValueId]| {
            let mut is_given = body.values.map(|_| false);
            given.iter().for_each(|&id| is_given[id] = true);
            Sorter { body, is_done: is_given, sorted: Vec::new() }.sort(&roots, &is_recurrent)
        };

        let before = sorted(those(&|id, value| !varies[id] || is_state(value) && !is_replayed(value)), &[]);
        let mut given = those(&|id, value| !varies[id] || is_state(value));
        let nexts = those(&|_, value| is_replayed(value) && !is_state(value));
        let replay = sorted(nexts.clone(), &given);
        given.extend(nexts.iter().filter_map(|&next| replayed_value(body, &replay, next)));
        let sums = replay.iter().filter(|&id| body.values[*id].reduces());
        let sums = Vec::from_iter(sums.copied().filter(|id| !given.contains(id)));
        given.extend(&sums);
        let roots = those(&|_, value| value.has_effect() && !is_replayed(value) && !is_final(value));
        let step = sorted(roots, &given);
        let used = BTreeSet::from_iter(step.iter().flat_map(|&id| body.values[id].arguments()));
        let remembered = sums.into_iter().filter(|id| used.contains(id)).collect();
        let after = sorted(those(&|_, value| is_final(value)), &those(&|id, it| !varies[id] || is_state(it)));
        Self { varies, is_recurrent, before, replay, remembered, step, after }
    }

    /// The value that a replayed state becomes, if later steps can read it from that state's history.
    pub fn replayed_value(&self, body: &Body, next: ValueId) -> Option<ValueId> {
        replayed_value(body, &self.replay, next)
    }
}

fn replayed_value(body: &Body, replay: &[ValueId], next: ValueId) -> Option<ValueId> {
    let (next, id) = (&body.values[next], body.values[next].args[1].value);
    let value = &body.values[id];
    let is_computed = (matches!(value.op, Operation::Map(_)) || value.reduces()) && replay.contains(&id);
    (is_computed && value.axes.len() == next.axes.len()).then_some(id)
}

struct Sorter<'a> {
    body: &'a Body,
    is_done: Arena<ValueId, bool>,
    sorted: Vec<ValueId>,
}

impl Sorter<'_> {
    fn sort(mut self, roots: &[ValueId], is_recurrent: &Arena<ValueId, bool>) -> Vec<ValueId> {
        let values = &self.body.values;
        let mut is_needed = values.map(|_| false);
        roots.iter().for_each(|&id| is_needed[id] = true);
        for (id, value) in values.iter().rev() {
            is_needed[id] &= !self.is_done[id];
            if is_needed[id] {
                value.arguments().for_each(|arg| is_needed[arg] = true);
            }
        }
        let mixes = |id: ValueId| values[id].reduces() || matches!(values[id].op, Operation::Move { .. });
        // How many exchanges lie before each value.
        let mut levels = Arena::<ValueId, usize>::default();
        for value in values.values() {
            let earlier = value.arguments().filter(|&arg| is_needed[arg]);
            levels.push(earlier.map(|arg| levels[arg] + usize::from(mixes(arg))).max().unwrap_or(0));
        }
        let mut early =
            Vec::from_iter(values.ids().filter(|&id| is_needed[id] && (is_recurrent[id] || mixes(id))));
        // What stores a state as it is comes first, where its condition does not divide the step.
        let is_plain =
            |id: ValueId| values[id].has_effect() && values[id].arguments().all(|arg| !is_needed[arg]);
        early.sort_by_key(|&id| (levels[id], !is_plain(id)));
        early.iter().chain(roots).for_each(|&id| self.visit(id));
        self.sorted
    }

    fn visit(&mut self, root: ValueId) {
        let mut path = vec![root];
        while let Some(&id) = path.last() {
            match self.body.values[id].arguments().find(|&arg| !self.is_done[arg] && !self.is_done[id]) {
                Some(arg) => path.push(arg),
                None => {
                    path.pop();
                    if !std::mem::replace(&mut self.is_done[id], true) {
                        self.sorted.push(id);
                    }
                }
            }
        }
    }
}
