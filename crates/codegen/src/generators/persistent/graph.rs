//! One step as *tasks* that hand *arrays* to each other.
//!
//! A task is a product, or a loop over the elements of one value in one row of the batch. A loop computes what it needs
//! from arrays, and writes only its own value.

use std::collections::BTreeMap;

use wavefold_ir::nests::{Cell, NodeId, NodeKind};
use wavefold_ir::program::FaultId;
use wavefold_ir::{Arena, DType, id};

use super::index::Index;
use super::operations::{Element, Inset};
use super::points::Points;
use super::products::Product;
use crate::tile::Step;

id!(
    /// A task of a step.
    TaskId, "task"
);
id!(
    /// An array of a step.
    ArrayId, "array"
);

pub(super) struct Graph {
    pub step: Step,
    pub products: Vec<Product>,
    /// Each after those that it needs within a step.
    pub tasks: Arena<TaskId, Task>,
    pub arrays: Arena<ArrayId, Array>,
    /// In the order of their readers.
    pub edges: Vec<Edge>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Job {
    /// A loop of the blocks that own a row.
    Row,
    /// This one of the products.
    Product(usize),
    /// Every block looks whether all rows have ended.
    Poll,
}

#[derive(Clone)]
pub(super) struct Task {
    pub job: Job,
    pub node: NodeId,
    pub points: Points,
    /// Each after its arguments. The last of a loop's is its term.
    pub values: Vec<Value>,
    pub targets: Vec<Target>,
}

/// An element that a task computes, or else reads from an array.
#[derive(Clone)]
pub(super) struct Value {
    pub element: Element,
    pub array: Option<ArrayId>,
}

/// Where the elements of a value go.
#[derive(Clone)]
pub(super) struct Target {
    pub sink: Sink,
    /// One for each join that it is a part of there, the innermost first.
    pub insets: Vec<Inset>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Sink {
    Array(ArrayId),
    /// This one of the step's stores.
    Store(usize),
    /// What is reported if an element is 0.
    Fault(FaultId),
}

#[derive(Clone, Copy)]
pub(super) struct Array {
    pub content: Content,
    pub node: NodeId,
    /// In each row of the batch.
    pub elements: usize,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    /// What a read of the cell yields. No task writes it.
    Input,
    /// This one of the step's states, which is read a step after it is written.
    State(usize),
    Value,
    /// Of this one of the products.
    Operand(usize),
    Result(usize),
    /// Whether the row has not yet ended.
    Liveness,
}

/// One task reads what another has written.
pub(super) struct Edge {
    pub writer: TaskId,
    pub reader: TaskId,
    pub array: ArrayId,
    /// The steps from the one to the other.
    pub distance: i64,
    /// Whether both have the same points, and each needs only what the writer's same point gives.
    pub is_aligned: bool,
}

impl Target {
    pub fn whole(sink: Sink) -> Self {
        Self { sink, insets: Vec::new() }
    }

    pub fn place(&self, index: Index) -> Index {
        self.insets.iter().fold(index, |index, inset| inset.place(&index))
    }
}

impl Task {
    /// Each array that it reads, with where.
    pub fn reads(&self) -> impl Iterator<Item = (ArrayId, &Index)> {
        self.values.iter().filter_map(|value| Some((value.array?, &value.element.index)))
    }

    pub fn looks_up(&self, cell: &Cell) -> bool {
        self.values
            .iter()
            .any(|it| it.array.is_none() && matches!(cell[it.element.node].kind, NodeKind::Lookup(_)))
    }

    /// Each array that it writes, with how.
    pub fn writes(&self) -> impl Iterator<Item = (ArrayId, &Target)> {
        self.targets
            .iter()
            .filter_map(|it| if let Sink::Array(array) = it.sink { Some((array, it)) } else { None })
    }
}

impl Array {
    pub fn bytes(&self) -> usize {
        self.elements * self.dtype.held_as().bytes()
    }
}

impl Graph {
    pub fn new(
        step: Step,
        products: Vec<Product>,
        tasks: Arena<TaskId, Task>,
        arrays: Arena<ArrayId, Array>,
    ) -> Self {
        let mut writers = arrays.map(|_| Vec::new());
        for (id, task) in tasks.iter() {
            task.writes().for_each(|(array, target)| writers[array].push((id, target)));
        }
        let mut found = BTreeMap::new();
        for (reader, task) in tasks.iter() {
            for (array, index) in task.reads() {
                for &(writer, target) in &writers[array] {
                    let source = &tasks[writer].points;
                    let are_alike = [task.job, tasks[writer].job] == [Job::Row; 2]
                        && source.is_pointwise()
                        && source.are_like(&task.points);
                    // A look-up must not see what its loop may have to compute again.
                    let is_safe =
                        !task.looks_up(&step.cell) || matches!(arrays[array].content, Content::State(_));
                    *found.entry((reader, writer, array)).or_insert(true) &=
                        is_safe && are_alike && target.insets.is_empty() && *index == source.element;
                }
            }
        }
        let edges = found.into_iter().map(|((reader, writer, array), is_aligned)| {
            let distance = matches!(arrays[array].content, Content::State(_)).into();
            Edge { writer, reader, array, distance, is_aligned }
        });
        Self { edges: edges.collect(), step, products, tasks, arrays }
    }

    /// Whether an input is another in each step.
    pub fn varies_in_time(&self, array: ArrayId) -> bool {
        self.step.cell[self.arrays[array].node].source().is_some_and(|it| self.step.varies_in_time(it))
    }

    /// Whether each row of the batch has an array of its own.
    pub fn varies_by_row(&self, array: ArrayId) -> bool {
        let Array { content, node, .. } = self.arrays[array];
        let axes = self.step.cell[node].source().map(|source| source.axes()).unwrap_or_default();
        content != Content::Input || self.step.member.free_axes().any(|axis| axes.contains(&axis))
    }
}
