//! A loop's body, taken apart into what is computed once, what is counted and what is carried.

use std::collections::{HashMap, HashSet};

use wavefold_dsl::raw::Outcome;
use wavefold_ir::DType;

use super::induction::{Condition, Fact, Induction, Progression};
use super::uses::{only_writer, read_tail};
use crate::call::{self, Call};
use crate::item::{Item, Names};
use crate::proto::{self, Graph, Node};
use crate::value::Value;

/// A value that each iteration hands to the next.
pub(super) struct State<'a> {
    pub input: &'a str,
    pub output: &'a str,
    pub initial: Item,
    pub role: Role<'a>,
}

pub(super) enum Role<'a> {
    /// It is handed on as it came, as TensorFlow does with weights.
    Invariant,
    Counter(Progression),
    Carry,
    /// A sequence that is appended to. So many of its last tensors are read, and so are carried.
    Collector {
        tail: usize,
    },
    /// A tensor that this ScatterND writes into, and whose numbers are never read. All its writes follow the loop.
    Written(&'a Node),
}

/// A node that reads an invariant tensor at a position that moves evenly.
pub(super) struct Read<'a> {
    pub output: &'a str,
    pub table: Value,
    pub axis: usize,
    pub position: Progression,
    /// How many elements a Slice takes from there. None for a read that drops the axis.
    pub window: Option<usize>,
}

pub(super) struct Body<'a> {
    /// The name of the iteration number.
    pub iteration: &'a str,
    pub states: Vec<State<'a>>,
    /// The name of the condition for another iteration, and what is known of it.
    pub proceeds: &'a str,
    pub condition: Condition,
    /// The names of the scan outputs.
    pub results: Vec<&'a str>,
    /// What is the same in every iteration, computed before the first.
    pub invariants: Names<'a>,
    /// The other nodes.
    pub nodes: Vec<&'a Node>,
    pub reads: Vec<Read<'a>>,
}

impl<'a> Body<'a> {
    pub fn of(call: &Call, graph: &'a Graph) -> Outcome<Self> {
        let count = call.items.len().saturating_sub(2);
        let mut invariants = call.scope.constants(graph, count + 2)?;
        if graph.output.len() <= count {
            return Err("its body must return a condition, and then each state".into());
        }
        let makers = Makers::of(graph);
        let mut states = Vec::new();
        for at in 0..count {
            let (input, output) = (&*graph.input[at + 2].name, &*graph.output[at + 1].name);
            let initial = call.item(at + 2)?.clone();
            let role = match initial {
                _ if makers.origin(output) == input => Role::Invariant,
                Item::Sequence(_) => Role::Collector { tail: 0 },
                _ => only_writer(graph, at).map_or(Role::Carry, Role::Written),
            };
            match role {
                Role::Invariant => drop(invariants.insert(input, initial.clone())),
                // Only their shapes are used.
                Role::Written(node) => {
                    invariants.extend([input, &node.output[0]].map(|name| (name, initial.clone())))
                }
                _ => {}
            }
            states.push(State { input, output, initial, role });
        }
        let (iteration, proceeds) = (&*graph.input[0].name, &*graph.output[0].name);
        // No iteration begins unless its condition holds.
        invariants.insert(&graph.input[1].name, Value::scalar(DType::Bool, 1.0).into());

        let mut varying = HashSet::from([iteration]);
        varying.extend(
            states
                .iter()
                .filter(|it| !matches!(it.role, Role::Invariant | Role::Written(_)))
                .map(|it| it.input),
        );
        let is_deferred = |node: &Node| {
            states.iter().any(|it| matches!(it.role, Role::Written(own) if std::ptr::eq(own, node)))
        };
        let (nodes, hoisted): (Vec<_>, Vec<_>) =
            graph.node.iter().filter(|node| !is_deferred(node)).partition(|&node| {
                let varies = proto::uses(node).any(|name| varying.contains(name));
                varying
                    .extend(node.output.iter().filter(|name| varies && !name.is_empty()).map(String::as_str));
                varies
            });
        let invariants = call.scope.extended(invariants, &hoisted)?;
        let item = |name: &str| match varying.contains(name) {
            true => None,
            false => invariants.get(name).cloned().or_else(|| call.scope.get(name).ok()),
        };
        let invariant = |name: &str| item(name)?.tensor().ok().cloned();

        let mut facts =
            HashMap::from([(iteration, Fact::Scalar(Progression { start: 0.into(), stride: 1 }))]);
        for state in &mut states {
            if let Role::Collector { tail } = &mut state.role {
                *tail = read_tail(graph, state.input, &invariant);
            } else if let Some(counter) = counter(state, &makers, &invariant) {
                facts.insert(state.input, Fact::Scalar(counter.clone()));
                state.role = Role::Counter(counter);
            }
        }
        let mut induction = Induction { context: call.context, facts, invariant: &invariant };
        let mut reads = Vec::new();
        for &node in &nodes {
            induction.learn(node)?;
            reads.extend(read(call, node, &item, &induction));
        }
        // A loop that is given no condition ignores its body's.
        let condition = if call.item(1).is_ok() { induction.condition(proceeds) } else { Condition::TRUE };
        let results = graph.output[count + 1..].iter().map(|info| &*info.name).collect();
        Ok(Self { iteration, states, proceeds, condition, results, invariants, nodes, reads })
    }
}

/// Where the values of a graph come from.
struct Makers<'a> {
    nodes: HashMap<&'a str, &'a Node>,
    /// What each result of an Identity is a copy of.
    origins: HashMap<&'a str, &'a str>,
}

impl<'a> Makers<'a> {
    fn of(graph: &'a Graph) -> Self {
        let mut makers = Self { nodes: HashMap::new(), origins: HashMap::new() };
        for node in graph.node.iter().filter(|node| proto::is_standard(&node.domain)) {
            match (&*node.op_type, &node.input[..], &node.output[..]) {
                ("Identity", [input], [output]) => drop(makers.origins.insert(output, makers.origin(input))),
                (_, _, [output]) => drop(makers.nodes.insert(output, node)),
                _ => {}
            }
        }
        makers
    }

    fn origin(&self, name: &'a str) -> &'a str {
        self.origins.get(name).copied().unwrap_or(name)
    }
}

/// The values of a state that is an integer to which each iteration adds a constant.
fn counter<'a>(
    state: &State<'a>,
    makers: &Makers<'a>,
    invariant: &dyn Fn(&str) -> Option<Value>,
) -> Option<Progression> {
    let initial = state.initial.tensor().ok().filter(|it| matches!(it.dtype(), DType::I32 | DType::I64))?;
    let node = makers.nodes.get(makers.origin(state.output))?;
    let (step, sign) = match (&*node.op_type, &node.input[..]) {
        ("Add", [own, step] | [step, own]) if makers.origin(own) == state.input => (step, 1),
        ("Sub", [own, step]) if makers.origin(own) == state.input => (step, -1),
        _ => return None,
    };
    let step = i16::try_from(Progression::fixed(&invariant(step)?)?.start.fixed()?).ok()?;
    Some(Progression { stride: i64::from(step) * sign, ..Progression::fixed(initial)? })
}

fn read<'a>(
    call: &Call,
    node: &'a Node,
    invariant: &dyn Fn(&str) -> Option<Item>,
    induction: &Induction,
) -> Option<Read<'a>> {
    let ([table, arguments @ ..], [output]) = (&node.input[..], &node.output[..]) else { return None };
    let (table, axis, position, window) = match (&*node.op_type, invariant(table)?, arguments) {
        _ if !proto::is_standard(&node.domain) => return None,
        ("Gather", Item::Tensor(table), [index]) => {
            let axis = Call { node, ..call.with_inputs(Vec::new()) }.axis_or(0, table.rank()).ok()?;
            (table, axis, induction.scalar(index)?, None)
        }
        ("SequenceAt", Item::Sequence(sequence), [index]) => {
            let position = induction.scalar(index)?;
            (call.stacked(sequence.whole().ok()?).ok()?, 0, position, None)
        }
        ("Slice", Item::Tensor(table), [start, end, axis, steps @ ..]) => {
            let constant = |name: &str| induction.vector(name).filter(|it| it.stride == 0)?.start.fixed();
            let (start, end) = (induction.vector(start)?, induction.vector(end)?);
            let is_plain = start.stride == end.stride && steps.iter().all(|step| constant(step) == Some(1));
            let window = (&end.start - &start.start).length().filter(|&window| is_plain && window > 0)?;
            let axis = call::axis(constant(axis)?, table.rank()).ok()?;
            (table, axis, start, Some(window))
        }
        _ => return None,
    };
    (position.stride != 0).then_some(Read { output, table, axis, position, window })
}
