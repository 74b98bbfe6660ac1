//! Cuts a cell into tasks. A value gets an array if it mixes elements, or if computing it again would cost more.
//!
//! It goes from the results backwards, and hands on to each argument which tasks *demand* which of its elements.
//!
//! ```text
//! e = exp(x - max)                     e: a map, since two tasks need it
//! s = row_sum(e)                =>     s: a reduction
//! y = log(e / s)                       y: a map, which also divides
//! ```

use std::collections::BTreeSet;

use wavefold_ir::nests::{Cell, NodeId, NodeKind};
use wavefold_ir::{Arena, Op};

use super::graph::{Array, ArrayId, Content, Graph, Job, Sink, Target, Task, TaskId, Value};
use super::index::{Index, Variable};
use super::operations::{Element, Inset, Space, arguments, is_reshape, is_view};
use super::points::{self, Points};
use super::products::Product;
use super::threads::THREADS;
use crate::cell::scalars::instructions;
use crate::hardware::costs::persistent as costs;
use crate::tile::Step;

/// An array with more numbers is expected to lie in global memory.
const LARGEST_NEAR: usize = 1 << 14;
/// Shared arguments are counted once for each use, so the count must be bounded.
const MOST_INSTRUCTIONS: f64 = 200.0;

/// What computing one element of a value from arrays takes.
#[derive(Clone, Copy, Default)]
struct Effort {
    instructions: f64,
    reads_global_memory: bool,
}

struct Cutter<'a> {
    step: &'a Step,
    products: &'a [Product],
    points: Arena<NodeId, Points>,
    efforts: Arena<NodeId, Effort>,
    demands: Arena<NodeId, BTreeSet<(TaskId, Index)>>,
    targets: Arena<NodeId, Vec<Target>>,
    is_cut: Arena<NodeId, bool>,
    /// These and their values are in reverse order.
    tasks: Arena<TaskId, Task>,
    arrays: Arena<ArrayId, Array>,
}

/// `liveness` is a scalar that is 0 once its row has ended.
pub(super) fn cut(step: Step, products: Vec<Product>, liveness: Option<NodeId>) -> Graph {
    // A value looks dear while its arguments may be computed again too. The second pass knows which are not.
    let first = Cutter::run(&step, &products, liveness, &step.cell.map(|_| false));
    let Cutter { mut tasks, arrays, .. } = Cutter::run(&step, &products, liveness, &first.is_cut);
    let in_order = tasks.values_mut().rev().map(|task| {
        task.values.reverse();
        task.clone()
    });
    let tasks = in_order.collect();
    Graph::new(step, products, tasks, arrays)
}

/// The instructions of one element's own operation.
pub(super) fn own_instructions(cell: &Cell, id: NodeId) -> f64 {
    match &cell[id].kind {
        NodeKind::Op(Op::Constant(..) | Op::Rearrange(_) | Op::Slice { .. }, _) => 0.0,
        NodeKind::Op(Op::ArgSort, _) => costs::COMPARISON_INSTRUCTIONS,
        NodeKind::Op(op, _) => instructions(op, cell[id].dtype).0,
        _ => costs::GLOBAL_ACCESS_INSTRUCTIONS,
    }
}

fn reading(elements: usize) -> Effort {
    let is_far = elements > LARGEST_NEAR;
    let instructions =
        if is_far { costs::GLOBAL_ACCESS_INSTRUCTIONS } else { costs::SHARED_ACCESS_INSTRUCTIONS };
    Effort { instructions, reads_global_memory: is_far }
}

impl<'a> Cutter<'a> {
    fn run(
        step: &'a Step,
        products: &'a [Product],
        liveness: Option<NodeId>,
        is_read: &Arena<NodeId, bool>,
    ) -> Self {
        let mut cutter = Self {
            step,
            products,
            points: points::of_each_value(&step.cell, products),
            efforts: Arena::default(),
            demands: step.cell.map(|_| BTreeSet::new()),
            targets: step.cell.map(|_| Vec::new()),
            is_cut: step.cell.map(|_| false),
            tasks: Arena::default(),
            arrays: Arena::default(),
        };
        for id in step.cell.ids() {
            cutter.efforts.push(cutter.effort(id, is_read));
        }
        for (index, state) in step.states.iter().enumerate() {
            cutter.add_array(Content::State(index), state.next);
        }
        for (index, store) in step.stores.iter().enumerate() {
            let state = step.states.iter().find(|state| store.is_final && state.read == store.value);
            cutter.targets[state.map_or(store.value, |it| it.next)].push(Target::whole(Sink::Store(index)));
        }
        if let Some(node) = liveness {
            let array = cutter.add_array(Content::Liveness, node);
            cutter.add_reader(Job::Poll, node, array, Vec::new());
        }
        step.cell.ids().rev().for_each(|id| cutter.visit(id));
        cutter
    }

    fn product(&self, id: NodeId) -> Option<usize> {
        self.products.iter().position(|product| product.node == id)
    }

    fn needs_array(&self, id: NodeId) -> bool {
        !self.points[id].is_pointwise() || self.step.cell[id].op() == Some(&Op::Concat)
    }

    fn effort(&self, id: NodeId, is_read: &Arena<NodeId, bool>) -> Effort {
        let cell = &self.step.cell;
        if self.product(id).is_some() {
            let instructions = costs::TYPICAL_K_SLICES * costs::GLOBAL_ACCESS_INSTRUCTIONS;
            return Effort { instructions, reads_global_memory: true };
        }
        if cell[id].source().is_some() || self.needs_array(id) {
            return reading(cell[id].shape.elements());
        }
        let reads_global_memory = matches!(cell[id].kind, NodeKind::Lookup(_));
        let own = Effort { instructions: own_instructions(cell, id), reads_global_memory };
        cell[id].args().iter().fold(own, |sum, &arg| {
            let more = if is_read[arg] { reading(cell[arg].shape.elements()) } else { self.efforts[arg] };
            Effort {
                instructions: MOST_INSTRUCTIONS.min(sum.instructions + more.instructions),
                reads_global_memory: sum.reads_global_memory || more.reads_global_memory,
            }
        })
    }

    /// An array that a value is written to.
    fn add_array(&mut self, content: Content, node: NodeId) -> ArrayId {
        let array = self.array(content, node);
        self.targets[node].push(Target::whole(Sink::Array(array)));
        array
    }

    fn array(&mut self, content: Content, id: NodeId) -> ArrayId {
        let node = &self.step.cell[id];
        self.arrays.push(Array { content, node: id, elements: node.shape.elements(), dtype: node.dtype })
    }

    /// A task that is no loop.
    fn add_reader(&mut self, job: Job, node: NodeId, array: ArrayId, targets: Vec<Target>) {
        let values = vec![Value { element: Element { node, index: Index::default() }, array: Some(array) }];
        self.tasks.push(Task {
            job,
            node,
            points: Points::of(Space::map(1), Variable::Output),
            values,
            targets,
        });
    }

    fn visit(&mut self, id: NodeId) {
        let (cell, node) = (&self.step.cell, &self.step.cell[id]);
        if let Some(&Op::Check(fault)) = node.op() {
            self.targets[id].push(Target::whole(Sink::Fault(fault)));
        }
        if is_reshape(cell, id) {
            let targets = std::mem::take(&mut self.targets[id]);
            self.targets[node.args()[0]].extend(targets);
        } else if !self.demands[id].is_empty() && (self.needs_array(id) || self.gains_by_array(id)) {
            let array = Some(self.add_array(Content::Value, id));
            for (task, index) in std::mem::take(&mut self.demands[id]) {
                self.tasks[task].values.push(Value { element: Element { node: id, index }, array });
            }
            self.is_cut[id] = true;
        }
        let (mut demands, targets) =
            (std::mem::take(&mut self.demands[id]), std::mem::take(&mut self.targets[id]));
        if node.op() == Some(&Op::Concat) {
            return self.hand_to_parts(id, &targets);
        }
        if !targets.is_empty() || demands.is_empty() && node.can_fail() {
            let task = Task {
                job: Job::Row,
                node: id,
                points: self.points[id].clone(),
                values: Vec::new(),
                targets,
            };
            demands.insert((self.tasks.push(task), self.points[id].element.clone()));
        }
        let array = if demands.is_empty() { None } else { self.source(id) };
        for (task, index) in demands {
            let element = Element { node: id, index };
            for argument in if array.is_none() { arguments(cell, &element) } else { Vec::new() } {
                self.demands[argument.node].insert((task, argument.index));
            }
            self.tasks[task].values.push(Value { element, array });
        }
    }

    fn hand_to_parts(&mut self, join: NodeId, targets: &[Target]) {
        let (cell, mut start) = (&self.step.cell, 0);
        for &part in cell[join].args() {
            let inset = Inset { width: cell[part].shape.width(), pitch: cell[join].shape.width(), start };
            let within = |it: &Target| Target { sink: it.sink, insets: [&[inset], &it.insets[..]].concat() };
            self.targets[part].extend(targets.iter().map(within));
            start += inset.width;
        }
    }

    /// The array that a value is read from, if no loop computes it.
    fn source(&mut self, id: NodeId) -> Option<ArrayId> {
        if let Some(state) = self.step.states.iter().position(|state| state.read == id) {
            return self.arrays.ids().find(|&array| self.arrays[array].content == Content::State(state));
        }
        let Some(at) = self.product(id) else {
            return self.step.cell[id].source().map(|_| self.array(Content::Input, id));
        };
        let product = &self.products[at];
        let operand = self.array(Content::Operand(at), product.factors[0].operand);
        self.arrays[operand].elements = product.rows * product.heads * product.depth();
        for (node, inset) in product.operands() {
            self.targets[node].push(Target { sink: Sink::Array(operand), insets: vec![inset] });
        }
        let result = self.array(Content::Result(at), id);
        self.add_reader(Job::Product(at), id, operand, vec![Target::whole(Sink::Array(result))]);
        Some(result)
    }

    /// Whether its users would rather read a value than compute it.
    fn gains_by_array(&self, id: NodeId) -> bool {
        let (cell, elements) = (&self.step.cell, self.step.cell[id].shape.elements());
        if is_view(cell, id) && elements >= cell[cell[id].args()[0]].shape.elements() {
            return false;
        }
        let clocks = |evaluations: usize, instructions: f64| {
            instructions * costs::LONE_ISSUE_CLOCKS.max(evaluations as f64 / costs::LANES_PER_CLOCK)
        };
        let (effort, access) = (self.efforts[id], reading(elements));
        let (mut computing, mut reading, mut evaluations) = (0.0, 0.0, 0);
        for (task, index) in &self.demands[id] {
            let Points { space, fastest, .. } = &self.tasks[*task].points;
            let points = space.outputs * space.terms;
            let own = match [Variable::Term, Variable::Output].map(|it| index.depends_on(&it)) {
                [true, _] => points,
                [false, true] => points.min(THREADS).max(space.outputs),
                [false, false] => points.min(THREADS),
            };
            let is_scattered = index.stride_along(fastest) > 1;
            let price = |it: Effort| {
                let factor =
                    if is_scattered && it.reads_global_memory { costs::SCATTERED_FACTOR } else { 1.0 };
                clocks(own, factor * it.instructions)
            };
            (computing, reading) = (computing + price(effort), reading + price(access));
            evaluations += own.min(elements);
        }
        // Each task that goes back to global memory waits for it again.
        if effort.reads_global_memory && !access.reads_global_memory {
            computing += costs::L2_CLOCKS * (evaluations as f64 / elements as f64 - 1.0).max(0.0);
        }
        let own_loop = match self.targets[id][..] {
            [] => costs::LEVEL_CLOCKS + clocks(elements, effort.instructions),
            _ => costs::SYNC_CLOCKS,
        };
        computing > reading + own_loop + clocks(elements, access.instructions)
    }
}
