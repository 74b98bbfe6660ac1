//! What the passes know of each value, and how they write a loop's new body.

use std::collections::{HashMap, HashSet};

use super::selection::Selection;
use crate::program::{Label, Loop, Place, Program, Statement, Value, ValueId};
use crate::{Binary, Layout, Number, Op, Shape, Type};

/// The new name of some values. Any other keeps its own.
pub(super) type Names = HashMap<ValueId, ValueId>;

/// A statement on tensors.
#[derive(Clone)]
pub(super) struct Operation {
    pub result: ValueId,
    pub op: Op,
    pub args: Vec<ValueId>,
}

pub(super) struct Editor {
    /// Without its body.
    pub program: Program,
    weights: HashSet<ValueId>,
    operations: HashMap<ValueId, Operation>,
    /// The statements that have been written since the last `finish`.
    written: Vec<Statement>,
    /// Their views and joins. Other work is never merged, since its two uses may have different guards.
    views: HashMap<(Op, Vec<ValueId>), ValueId>,
    /// Where the user made what is being rewritten.
    location: Option<Place>,
}

/// Facts about values.
impl Editor {
    pub fn new(program: Program) -> Self {
        let weights = program.inputs.values().filter(|input| input.is_weight).map(|it| it.value).collect();
        let (operations, views) = Default::default();
        Self { program, weights, operations, written: Vec::new(), views, location: None }
    }

    /// Learns of a statement. Of a loop, that is its elements and results, but not its body.
    pub fn note(&mut self, statement: &Statement) {
        let can_fail =
            matches!(statement, Statement::Lookup { .. } | Statement::Tensor { op: Op::Check(_), .. });
        if !can_fail && statement.uses().iter().all(|&value| self.is_weight(value)) {
            self.weights.extend(statement.results());
        }
        match statement {
            Statement::Tensor { result, op, args } => {
                self.operations
                    .insert(*result, Operation { result: *result, op: op.clone(), args: args.clone() });
            }
            Statement::Loop(looped) => self.note_elements(looped),
            _ => {}
        }
    }

    pub fn note_elements(&mut self, looped: &Loop) {
        for read in &looped.reads {
            self.weights.extend(self.is_weight(read.list).then_some(read.element));
        }
    }

    pub fn is_weight(&self, value: ValueId) -> bool {
        self.weights.contains(&value)
    }

    pub fn ty(&self, value: ValueId) -> &Type {
        self.program.ty(value)
    }

    pub fn shape(&self, value: ValueId) -> &Shape {
        &self.ty(value).shape
    }

    pub fn elements(&self, value: ValueId) -> usize {
        self.shape(value).elements()
    }

    pub fn operation(&self, value: ValueId) -> Option<&Operation> {
        self.operations.get(&value)
    }

    /// The arguments of a value, if this operation makes it.
    pub fn args_of(&self, value: ValueId, op: &Op) -> Option<&[ValueId]> {
        self.operation(value).filter(|it| it.op == *op).map(|it| &it.args[..])
    }

    pub fn constant(&self, value: ValueId) -> Option<Number> {
        if let Op::Constant(number, _) = self.operation(value)?.op { Some(number) } else { None }
    }

    /// The operand and the matrix, if a value is data times a matrix of weights, with or without blocks.
    pub fn as_linear(&self, value: ValueId) -> Option<[ValueId; 2]> {
        let &[operand, matrix] = self.args_of(value, &Op::MatMul)? else { return None };
        (!self.is_weight(operand) && self.is_weight(matrix)).then_some([operand, matrix])
    }

    /// The tensor that a value is a view of, and which of its elements.
    pub fn as_view(&self, value: ValueId) -> Option<(ValueId, Selection)> {
        let Operation { op, args, .. } = self.operation(value)?;
        let selection = match *op {
            Op::Rearrange(ref layout) => Selection::of(layout),
            Op::Slice { start, width } => {
                let source = self.shape(args[0]);
                Selection::new(start, [(source.rows(), source.width()), (width, 1)])
            }
            _ => return None,
        };
        Some((args[0], selection))
    }

    /// The earliest tensor that has just the same elements in the same order.
    pub fn without_reshapes(&self, mut value: ValueId) -> ValueId {
        while let Some((source, selection)) = self.as_view(value)
            && selection == Selection::whole(self.shape(source))
        {
            value = source;
        }
        value
    }

    /// The same elements, in the earliest tensor that strides can find them in.
    pub fn through_views(&self, mut value: ValueId, mut selection: Selection) -> (ValueId, Selection) {
        while let Some((source, inner)) = self.as_view(value)
            && let Some(both) = selection.after(&inner)
        {
            (value, selection) = (source, both);
        }
        (value, selection)
    }
}

/// Writing statements.
impl Editor {
    /// Attributes what is written from now on to the place of this value.
    pub fn work_on(&mut self, value: ValueId) {
        self.location = self.program.values[value].label.location.clone();
    }

    pub fn push(&mut self, statement: Statement) {
        self.note(&statement);
        self.written.push(statement);
    }

    /// The statements that have been written, which leave the editor.
    pub fn finish(&mut self) -> Vec<Statement> {
        self.views.clear();
        std::mem::take(&mut self.written)
    }

    pub fn define(&mut self, ty: Type) -> ValueId {
        self.program.values.push(Value { ty, label: Label { name: None, location: self.location.clone() } })
    }

    /// A new value with the type and the label of an old one.
    pub fn define_like(&mut self, old: ValueId) -> ValueId {
        self.program.values.push(self.program.values[old].clone())
    }

    /// Gives a value the user's name of the one that it stands for, unless it has its own.
    pub fn inherit_name(&mut self, new: ValueId, old: ValueId) {
        let values = &mut self.program.values;
        if values[new].label.name.is_none() {
            values[new].label.name = values[old].label.name.clone();
        }
    }

    pub fn apply(&mut self, op: Op, args: &[ValueId]) -> ValueId {
        let is_view = matches!(op, Op::Rearrange(_) | Op::Slice { .. } | Op::Concat);
        let key = (op.clone(), args.to_vec());
        if let Some(&known) = self.views.get(&key) {
            return known;
        }
        let shape = op.result_shape(&Vec::from_iter(args.iter().map(|&arg| self.shape(arg))));
        let dtype = op.result_dtype(&Vec::from_iter(args.iter().map(|&arg| self.ty(arg).dtype)));
        let result =
            self.define(Type::tensor(shape.expect("passes keep shapes"), dtype.expect("passes keep dtypes")));
        self.views.extend(is_view.then_some((key, result)));
        self.push(Statement::Tensor { result, op, args: args.to_vec() });
        result
    }

    pub fn binary(&mut self, op: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.apply(Op::Binary(op), &[a, b])
    }

    /// A tensor with one number throughout, which is computed as another's are.
    pub fn filled(&mut self, number: f64, shape: Shape, like: ValueId) -> ValueId {
        self.apply(Op::Constant(Number::of(number, self.ty(like).dtype.computed_as()), shape), &[])
    }

    /// Some elements of a tensor in a shape, straight from what it is itself a view of.
    pub fn take(&mut self, value: ValueId, selection: Selection, shape: &Shape) -> ValueId {
        if self.shape(value) == shape && selection == Selection::whole(shape) {
            return value;
        }
        let (source, selection) = self.through_views(value, selection);
        let dense = Layout::dense(shape);
        if let Some(number) = self.constant(source) {
            self.apply(Op::Constant(number, shape.clone()), &[])
        } else if let Some(layout) = dense.after(selection.layout()) {
            self.laid_out(source, layout)
        } else {
            let taken = self.laid_out(source, selection.layout().clone());
            self.laid_out(taken, dense)
        }
    }

    pub fn reshape(&mut self, value: ValueId, shape: &Shape) -> ValueId {
        self.take(value, Selection::whole(shape), shape)
    }

    /// Defines an old value anew, for the sake of its users outside the loop.
    pub fn define_by_reshape(&mut self, old: ValueId, elements: ValueId) {
        let op = Op::Rearrange(Layout::dense(self.shape(old)));
        self.push(Statement::Tensor { result: old, op, args: vec![elements] });
    }

    /// By the cheapest operation.
    fn laid_out(&mut self, value: ValueId, layout: Layout) -> ValueId {
        let (source, shape) = (self.shape(value), layout.shape());
        let columns = Selection::new(layout.start, [(source.rows(), source.width()), (shape.width(), 1)]);
        let keeps_rows = source.0.len() == shape.0.len() && source.leading() == shape.leading();
        if keeps_rows && layout.start + shape.width() <= source.width() && columns == Selection::of(&layout) {
            self.slice(value, layout.start, shape.width())
        } else if Selection::of(&layout) == Selection::whole(source) {
            self.apply(Op::Rearrange(Layout::dense(&shape)), &[value])
        } else {
            self.apply(Op::Rearrange(layout), &[value])
        }
    }

    /// Some columns of a tensor, which is not looked through.
    pub fn slice(&mut self, value: ValueId, start: usize, width: usize) -> ValueId {
        match self.constant(value) {
            _ if width == self.shape(value).width() => value,
            Some(number) => self.apply(Op::Constant(number, self.shape(value).with_width(width)), &[]),
            None => self.apply(Op::Slice { start, width }, &[value]),
        }
    }

    /// Rows joined end to end. Scalars count as rows.
    pub fn concat(&mut self, parts: &[ValueId]) -> ValueId {
        if let [only] = parts {
            return *only;
        }
        let as_row =
            |&part: &ValueId| self.reshape(part, &self.shape(part).with_width(self.shape(part).width()));
        let rows = Vec::from_iter(parts.iter().map(as_row));
        self.apply(Op::Concat, &rows)
    }

    /// Applies a rule to each operation on data in a loop's own body, in order.
    /// It gives another value for the result, if it knows a more normal one.
    pub fn rewrite(
        &mut self,
        looped: &mut Loop,
        mut rule: impl FnMut(&mut Self, &Operation) -> Option<ValueId>,
    ) {
        let mut names = Names::new();
        for mut statement in std::mem::take(&mut looped.body) {
            if !names.is_empty() {
                statement.rename_uses(&|value| renamed(&names, value));
                self.note(&statement);
            }
            if let Statement::Tensor { result, op, args } = &statement
                && !self.is_weight(*result)
            {
                self.work_on(*result);
                if let Some(new) =
                    rule(self, &Operation { result: *result, op: op.clone(), args: args.clone() })
                {
                    self.inherit_name(new, *result);
                    names.insert(*result, new);
                    continue;
                }
            }
            self.written.push(statement);
        }
        looped.rename_uses(&|value| renamed(&names, value));
        self.finish_loop(looped);
    }

    /// Makes what has been written a loop's body, without the operations that nothing needs.
    pub fn finish_loop(&mut self, looped: &mut Loop) {
        let (mut needed, mut body) = (HashSet::<ValueId>::from_iter(looped.leaving()), Vec::new());
        for statement in self.finish().into_iter().rev() {
            let is_idle = matches!(&statement, Statement::Tensor { result, op, .. }
                if !needed.contains(result) && !matches!(op, Op::Check(_)));
            if !is_idle {
                needed.extend(statement.uses());
                body.push(statement);
            }
        }
        body.reverse();
        looped.body = body;
    }
}

pub(super) fn renamed(names: &Names, value: ValueId) -> ValueId {
    names.get(&value).copied().unwrap_or(value)
}
