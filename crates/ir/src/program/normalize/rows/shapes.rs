//! Decides which of a cell's values stay as they are, and which of the others are best computed in parts.

use std::collections::{HashMap, HashSet};

use crate::program::normalize::editor::{Editor, Operation};
use crate::program::normalize::flow::{Flow, Role, reachable};
use crate::program::normalize::selection::Selection;
use crate::program::{Loop, Statement, ValueId};
use crate::{Op, Reduction, Shape, Unary};

/// A reduction along or across so few rows may become an operation for each, as for a norm of each gate.
const MOST_GATES: usize = 8;
/// A part of this many elements is worth its own operations, whatever it was cut from.
pub(super) const WIDE_PART: usize = 16;

#[derive(Default)]
pub(super) struct Shapes {
    /// The carries, and the results of the body's operations on data, unless they stay.
    free: HashSet<ValueId>,
    /// Those of the same that stay.
    staying: HashSet<ValueId>,
    /// The values that must stay if one does.
    ties: HashMap<ValueId, Vec<ValueId>>,
    /// What each free view takes, from a value that is none.
    views: HashMap<ValueId, (ValueId, Selection)>,
    /// The free values that follow elementwise from something that has parts.
    jointed: HashSet<ValueId>,
}

fn operations<'a>(editor: &'a Editor, looped: &'a Loop) -> impl Iterator<Item = &'a Operation> {
    let results = looped.body.iter().flat_map(Statement::results);
    results.filter(|&value| !editor.is_weight(value)).filter_map(|value| editor.operation(value))
}

impl Shapes {
    pub fn new(editor: &Editor, looped: &Loop) -> Self {
        let flow = Flow::new(looped);
        let has_rows = |value: ValueId| editor.shape(value).rows() > 1;
        let is_gated = operations(editor, looped).any(|it| {
            editor.as_linear(it.result).is_some()
                && !has_rows(it.result)
                && flow.role(it.result) == Role::Core
        });
        let carries = looped.carries.iter().map(|carry| carry.current);
        let free = operations(editor, looped).map(|it| it.result).chain(carries).collect();
        let mut shapes = Self { free, ..Self::default() };
        shapes.tie(editor, looped, is_gated.then_some(&flow));

        let mut staying = Vec::new();
        for statement in &looped.body {
            let operation = statement.results().first().and_then(|&result| editor.operation(result));
            match operation {
                Some(it) if it.op == Op::MatMul && !has_rows(it.result) => {
                    staying.extend(Some(it.args[1]).filter(|&matrix| has_rows(matrix)));
                }
                Some(it) if can_be_rows(editor, it, is_gated) => {}
                _ => {
                    staying.extend(statement.results());
                    staying.extend(statement.uses().into_iter().filter(|&value| has_rows(value)));
                }
            }
        }
        shapes.keep(editor, looped, staying);

        // Other cells have generators that mind no shapes, and a row for each head is what a matmul by blocks wants.
        let is_packed = looped.carries.iter().any(|carry| shapes.is_jointed(carry.current));
        let heads = HashSet::<usize>::from_iter(operations(editor, looped).filter_map(|it| {
            Some(editor.shape(editor.as_linear(it.result)?[1]).as_matrix()?[0]).filter(|&blocks| blocks > 1)
        }));
        let has_heads = |value: ValueId| heads.contains(&editor.shape(value).rows()) && !is_packed;
        let staying = match is_gated || is_packed {
            true => looped.carries.iter().map(|carry| carry.current).filter(|&it| has_heads(it)).collect(),
            false => shapes.free.iter().copied().filter(|&value| has_rows(value)).collect(),
        };
        shapes.keep(editor, looped, staying);
        shapes
    }

    /// Tensors with several rows that meet must stay together. Around a gated cell's core, the others do not bind it.
    fn tie(&mut self, editor: &Editor, looped: &Loop, gated: Option<&Flow>) {
        let has_rows = |value: ValueId| editor.shape(value).rows() > 1 && !editor.is_weight(value);
        let results = operations(editor, looped)
            .filter(|it| has_rows(it.result))
            .flat_map(|it| it.args.iter().map(|&arg| [arg, it.result]));
        let carried = looped.carries.iter().map(|carry| [carry.next, carry.current]);
        for [arg, user] in results.chain(carried).filter(|&[arg, _]| has_rows(arg)) {
            for (from, to) in [(arg, user), (user, arg)] {
                if !gated.is_some_and(|flow| flow.role(from) != Role::Core && flow.role(to) == Role::Core) {
                    self.ties.entry(from).or_default().push(to);
                }
            }
        }
        // An input from outside the body has any shape for free, so it ties nothing together.
        let own = HashSet::<ValueId>::from_iter(looped.body.iter().flat_map(Statement::results));
        self.ties.retain(|value, _| own.contains(value) || self.free.contains(value));
    }

    /// Has these values stay, with all that are tied to them.
    pub fn keep(&mut self, editor: &Editor, looped: &Loop, values: Vec<ValueId>) {
        for value in reachable(&self.ties, values) {
            self.staying.extend(self.free.take(&value));
        }
        self.views.clear();
        for operation in operations(editor, looped).filter(|it| self.free.contains(&it.result)) {
            let Some((source, selection)) = editor.as_view(operation.result) else { continue };
            // One that strides cannot follow further is taken whole, for its users to take from.
            let found = self.resolve(source, selection);
            self.views.extend(found.map(|found| (operation.result, found)));
        }
        self.find_joints(editor, looped);
    }

    fn find_joints(&mut self, editor: &Editor, looped: &Loop) {
        let (mut joints, mut followers) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for operation in operations(editor, looped).filter(|it| self.free.contains(&it.result)) {
            if operation.op.is_elementwise() || self.views.contains_key(&operation.result) {
                let wide = operation.args.iter().filter(|&&arg| editor.elements(arg) > 1);
                wide.for_each(|&arg| followers.entry(arg).or_default().push(operation.result));
            }
            joints.extend(self.has_parts(editor, operation).then_some(operation.result));
        }
        // Repeats and heads are parts within one step, but no reason to divide a carry.
        let within_step = reachable(&followers, joints.iter().copied());
        for carry in looped.carries.iter().filter(|carry| self.free.contains(&carry.current)) {
            followers.entry(carry.next).or_default().push(carry.current);
        }
        joints.retain(|&joint| editor.args_of(joint, &Op::Concat).is_some());
        self.jointed = &within_step | &reachable(&followers, joints);
    }

    fn has_parts(&self, editor: &Editor, Operation { result, op, args }: &Operation) -> bool {
        match op {
            // The pieces of a shift are not worth following.
            Op::Concat => {
                let is_piece = |arg: &ValueId| {
                    self.views.get(arg).is_some_and(|(source, selection)| {
                        selection.len() < editor.elements(*source) && editor.args_of(*source, op).is_none()
                    })
                };
                args.iter().all(|&arg| editor.elements(arg) >= WIDE_PART) || !args.iter().any(is_piece)
            }
            Op::MatMul => editor.shape(args[1]).0.len() == 3 && editor.is_weight(args[1]),
            Op::Rearrange(layout) => Selection::of(layout).without_uniform_repeats().has_repeats(),
            Op::Reduce(_) => editor.elements(*result) > 1,
            _ => args.iter().any(|&arg| {
                !editor.is_weight(arg) && (2..editor.elements(*result)).contains(&editor.elements(arg))
            }),
        }
    }

    /// Whether a value is computed in a division of its own. Any other is a view, stays, or comes from outside.
    pub fn is_divided(&self, value: ValueId) -> bool {
        self.free.contains(&value) && !self.is_view(value)
    }

    pub fn is_view(&self, value: ValueId) -> bool {
        self.views.contains_key(&value)
    }

    pub fn stays(&self, value: ValueId) -> bool {
        self.staying.contains(&value)
    }

    pub fn is_jointed(&self, value: ValueId) -> bool {
        self.jointed.contains(&value)
    }

    /// The same elements, of a value that is no free view.
    pub fn resolve(&self, value: ValueId, selection: Selection) -> Option<(ValueId, Selection)> {
        match self.views.get(&value) {
            Some((source, inner)) => Some((*source, selection.after(inner)?)),
            None => Some((value, selection)),
        }
    }
}

/// Whether a reduction combines a few long columns, which elementwise operations can do.
pub(super) fn is_across_gates(editor: &Editor, reduction: &Op, arg: ValueId) -> bool {
    // An elementwise maximum would not share its gradient among equal elements.
    let source = editor.through_views(arg, Selection::whole(editor.shape(arg))).0;
    let has_no_gradient = editor.args_of(source, &Op::Unary(Unary::Detach)).is_some();
    let (shape, is_sum) = (editor.shape(arg), *reduction == Op::Reduce(Reduction::Sum));
    (2..=MOST_GATES).contains(&shape.width()) && shape.rows() >= WIDE_PART && (is_sum || has_no_gradient)
}

/// Whether an operation other than a matmul of one row can work on plain rows.
fn can_be_rows(editor: &Editor, Operation { result, op, args }: &Operation, is_gated: bool) -> bool {
    let shapes = Vec::from_iter(args.iter().map(|&arg| editor.shape(arg)));
    let is_one_row = shapes.iter().all(|shape| shape.rows() == 1);
    let is_few_rows = |shape: &Shape| shape.rows() <= MOST_GATES && shape.width() >= WIDE_PART;
    match op {
        _ if editor.is_weight(*result) => true,
        Op::Rearrange(_) | Op::Slice { .. } => true,
        Op::Concat => is_one_row || shapes.iter().all(|shape| *shape == shapes[0]),
        Op::Reduce(_) => {
            is_one_row || is_gated && (is_few_rows(shapes[0]) || is_across_gates(editor, op, args[0]))
        }
        Op::RunningSum { .. } | Op::ArgSort | Op::Gather | Op::Scatter { .. } => is_one_row,
        _ => op.is_elementwise(),
    }
}
