//! Loop, as a scan whose length follows from constants and shapes.
//!
//! If the loop's condition depends on data, the scan runs to that length, and the iterations after the end keep the states.
//! What it collects then has a length that is [measured](crate::measure).

mod body;
mod induction;
mod trips;
mod uses;

use std::collections::HashSet;
use std::rc::Rc;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::DType;

use self::body::{Body, Role, State};
use self::induction::Progression;
use self::trips::{Trips, scanned};
use super::constants::{measured, scalar};
use super::scan::{Ending, Parts};
use super::scatter::scatter_nd_where;
use crate::call::Call;
use crate::item::{Earlier, Item, Sequence};
use crate::term::Term;
use crate::value::Value;

const UNKNOWN_LENGTH: &str = "it uses what a Loop has collected, whose length depends on the values of the inputs; \
    inside another loop, have it write into a tensor that it carries";

pub(super) fn run(call: &Call) -> Outcome<Vec<Item>> {
    let body = || Body::of(call, call.graph("body")?);
    let given = |index| call.item(index).ok().map(|it| call.reshaped(it.tensor()?, &[], None)).transpose();
    let (mut limit, begins) = (given(0)?, given(1)?.unwrap_or(Value::scalar(DType::Bool, 1.0)));
    let first = body()?;
    let can_measure = call.measuring.is_possible();
    if let Some(data @ Value::Data(_)) =
        limit.as_ref().filter(|_| can_measure && first.condition.ends.is_empty())
    {
        limit = Some(scalar(measured(call, data)?));
    }
    let trips = Trips::of(call, &first, limit.as_ref())?;
    let is_collected =
        |at: usize| first.states.get(at).is_none_or(|it| matches!(it.role, Role::Collector { .. }));
    let mut outputs = call.node.output.iter().enumerate();
    let needs_length =
        outputs.any(|(at, name)| is_collected(at) && !name.is_empty() && call.used.contains(&**name));
    if !(trips.ending == Ending::Early && needs_length && can_measure) {
        return Ok(iterate(call, first, trips, limit, &begins)?.outputs);
    }
    // One run finds how many iterations there are, and a second collects their results.
    let taken = iterate(call, first, trips, limit, &begins)?.taken;
    let trips = Trips { count: measured(call, &taken)?, ending: Ending::Counted };
    Ok(iterate(call, body()?, trips, None, &begins)?.outputs)
}

struct Iterated {
    /// Those of the node.
    outputs: Vec<Item>,
    /// How many iterations ran.
    taken: Value,
}

fn iterate(
    call: &Call,
    mut body: Body,
    trips: Trips,
    limit: Option<Value>,
    begins: &Value,
) -> Outcome<Iterated> {
    let Trips { count, ending } = trips;
    if count.is(0) {
        let empty = Item::Unsupported("it uses a scan output of a Loop that never runs".into());
        let results = body.results.iter().map(|_| empty.clone());
        let outputs = body.states.iter().map(|state| state.initial.clone()).chain(results).collect();
        return Ok(Iterated { outputs, taken: scalar(count) });
    }

    let mut lists = vec![call.positions(&count, 0, 1)?];
    let mut elements = vec![body.iteration];
    if ending == Ending::Counted {
        for read in &body.reads {
            if let Some(list) = scanned(call, read, &count)? {
                lists.push(list);
                elements.push(read.output);
            }
        }
        let replaced: HashSet<_> = elements.iter().copied().collect();
        body.nodes.retain(|node| !node.output.iter().any(|name| replaced.contains(&**name)));
    } else {
        for state in body.states.iter_mut().filter(|state| matches!(state.role, Role::Counter(_))) {
            state.role = Role::Carry;
        }
    }
    // A trip count that is data is one more condition.
    let limit = limit.filter(|limit| limit.size_at(0).is_none());
    let is_within = |proceeds: &Value, done: &Value| match &limit {
        Some(limit) => {
            call.elementwise(&[proceeds, done, limit], DType::Bool, |x| x[0].select(x[1].less(x[2]), 0.0))
        }
        None => Ok(proceeds.clone()),
    };
    // A loop that may end early first carries whether it goes on, and how many iterations it has had.
    let mut carries = match ending {
        Ending::Early => vec![is_within(begins, &scalar(0.into()))?, scalar(0.into())],
        Ending::Counted => Vec::new(),
    };
    let own_carries = carries.len();
    for state in &body.states {
        carries.extend(state.carried(call, &state.initial)?);
    }

    // Whether an iteration appends to each collector.
    let mut appends = Vec::new();
    let (last, collected) = call.looped((carries, lists), ending, |carries, items| {
        let iteration = items[0].clone();
        let carries = carries.into_iter().skip(own_carries);
        let get = body.evaluate(call, &iteration, carries, elements.into_iter().zip(items))?;
        let tensor = |name: &str| get(name)?.tensor().cloned();
        let (mut next, mut results): Parts = Default::default();
        if ending == Ending::Early {
            let proceeds = if call.item(1).is_ok() {
                call.reshaped(&tensor(body.proceeds)?, &[], None)?
            } else {
                begins.clone()
            };
            let taken = call.mapped(&iteration, |at| at + 1.0)?;
            next.extend([is_within(&proceeds, &taken)?, taken]);
        }
        for state in &body.states {
            next.extend(state.carried(call, &get(state.output)?)?);
            match state.role {
                Role::Written(node) => {
                    // After an early end, the last of these is collected as 0.
                    results.extend([tensor(&node.input[1])?, tensor(&node.input[2])?]);
                    results.extend((ending == Ending::Early).then(|| Value::scalar(DType::F32, 1.0)));
                }
                Role::Collector { .. } if ending == Ending::Counted => {
                    let appended = appended(call, state, &get(state.output)?)?;
                    appends.push(appended.is_some());
                    results.extend(appended);
                }
                _ => {}
            }
        }
        if ending == Ending::Counted {
            for name in &body.results {
                results.push(tensor(name)?);
            }
        }
        Ok((next, results))
    })?;

    let taken = if ending == Ending::Early { last[1].clone() } else { scalar(count.clone()) };
    let mut last = last.into_iter().skip(own_carries);
    let (mut collected, mut appends) = (collected.into_iter(), appends.into_iter());
    let unknown = || Item::Unsupported(UNKNOWN_LENGTH.into());
    let mut outputs = Vec::new();
    for State { initial, role, .. } in &body.states {
        let mut carried = Vec::from_iter(last.by_ref().take(role.carries()));
        outputs.push(match *role {
            Role::Invariant => initial.clone(),
            Role::Counter(ref counter) => {
                call.cast(&scalar(counter.at(&count)), initial.tensor()?.dtype())?.into()
            }
            Role::Carry => carried.remove(0).into(),
            Role::Written(node) => {
                let inputs = vec![Some(initial.tensor()?.clone()), collected.next(), collected.next()];
                let has_run = (ending == Ending::Early).then(|| collected.next()).flatten();
                scatter_nd_where(&Call { node, ..call.with_inputs(inputs) }, has_run.as_ref())?.into()
            }
            Role::Collector { .. } if ending == Ending::Early => unknown(),
            Role::Collector { .. } => {
                let mut sequence = initial.sequence()?.clone();
                if appends.next() == Some(true) {
                    let run = collected.next().expect("what is appended is collected");
                    sequence.runs.push(Rc::new(call.flattened(&run, 0..2)?));
                }
                Item::Sequence(sequence)
            }
        });
    }
    outputs.extend(body.results.iter().map(|_| collected.next().map_or_else(unknown, Item::from)));
    Ok(Iterated { outputs, taken })
}

impl Role<'_> {
    /// How many tensors the scan carries for it.
    fn carries(&self) -> usize {
        match *self {
            Self::Carry => 1,
            Self::Collector { tail } => tail,
            Self::Invariant | Self::Counter(_) | Self::Written(_) => 0,
        }
    }
}

impl State<'_> {
    /// Those tensors of one of its values.
    fn carried(&self, call: &Call, item: &Item) -> Outcome<Vec<Value>> {
        let each = (1..=self.role.carries()).rev().map(|distance| match self.role {
            Role::Carry => item.tensor().cloned(),
            _ => call.before_end(item.sequence()?, distance),
        });
        each.collect()
    }
}

impl<'a> Body<'a> {
    /// Traces an iteration, given its carries and elements, and returns a way to find its values.
    fn evaluate(
        &self,
        call: &'a Call,
        iteration: &Value,
        mut carries: impl Iterator<Item = Value>,
        elements: impl Iterator<Item = (&'a str, Value)>,
    ) -> Outcome<impl Fn(&str) -> Outcome<Item>> {
        let mut names = self.invariants.clone();
        names.extend(elements.map(|(name, value)| (name, value.into())));
        for State { input, initial, role, .. } in &self.states {
            let mut carried = Vec::from_iter(carries.by_ref().take(role.carries()));
            let item = match role {
                Role::Invariant | Role::Written(_) => continue,
                Role::Carry => carried.remove(0).into(),
                Role::Counter(Progression { stride, .. }) => {
                    let initial = initial.tensor()?;
                    let counted =
                        |start: Term, at: Term| at.computed_as(initial.dtype()) * *stride as f64 + start;
                    call.zipped(initial, iteration, counted)?.into()
                }
                Role::Collector { .. } => {
                    let last = carried.into_iter().map(|tensor| Rc::new(tensor.unsqueezed(0))).collect();
                    Item::Sequence(Sequence {
                        earlier: Some(Earlier { name: (*input).into(), last }),
                        runs: Vec::new(),
                    })
                }
            };
            names.insert(input, item);
        }
        let names = call.scope.extended(names, &self.nodes)?;
        Ok(move |name: &str| names.get(name).cloned().map_or_else(|| call.scope.get(name), Ok))
    }
}

/// What an iteration has appended to a collector, along a first axis.
fn appended(call: &Call, state: &State, returned: &Item) -> Outcome<Option<Value>> {
    let Sequence { earlier, runs } = returned.sequence()?;
    if earlier.as_ref().is_none_or(|earlier| &*earlier.name != state.input) {
        return Err(format!("its body can only append to the sequence `{}`", state.input));
    }
    (!runs.is_empty()).then(|| call.stacked(runs)).transpose()
}
