//! The body of a scan, with one of its carries taken for a matrix state.

use std::collections::{BTreeSet, HashMap};

use wavefold_ir::program::{Carry, Label, Loop, Program, Statement, Value, ValueId};
use wavefold_ir::{Binary, DType, Layout, Number, Op, Shape, Type, Unary};

/// Statements are added in no order. Those that the new loops turn out to need are copied into them.
pub(super) struct Editor<'a> {
    pub program: &'a mut Program,
    pub looped: &'a Loop,
    pub state: Carry,
    definitions: HashMap<ValueId, Statement>,
    /// For the values that are copies of earlier ones, or are computed alike.
    originals: HashMap<ValueId, ValueId>,
    known: HashMap<(Op, Vec<ValueId>), ValueId>,
}

impl<'a> Editor<'a> {
    pub fn new(program: &'a mut Program, looped: &'a Loop, carry: usize) -> Self {
        let (definitions, originals, known) = Default::default();
        let mut editor =
            Self { program, looped, state: looped.carries[carry], definitions, originals, known };
        for statement in &looped.body {
            let result = statement.results()[0];
            editor.definitions.insert(result, statement.clone());
            let Statement::Tensor { op, args, .. } = statement else { continue };
            let args = Vec::from_iter(args.iter().map(|&arg| editor.original(arg)));
            let original = match *op {
                Op::Cast(DType::F32) if editor.is_f32(args[0]) => args[0],
                _ => *editor.known.entry((op.clone(), args)).or_insert(result),
            };
            editor.originals.insert(result, original);
        }
        editor
    }

    pub fn original(&self, value: ValueId) -> ValueId {
        self.originals.get(&value).copied().unwrap_or(value)
    }

    pub fn shape(&self, value: ValueId) -> &Shape {
        &self.program.ty(value).shape
    }

    pub fn is_f32(&self, value: ValueId) -> bool {
        self.program.ty(value).dtype.computed_as() == DType::F32
    }

    /// None for a value from outside, an element or a carry.
    pub fn definition(&self, value: ValueId) -> Option<&Statement> {
        self.definitions.get(&value)
    }

    /// The operation that gives a value, with the originals of its arguments.
    pub fn operation(&self, value: ValueId) -> Option<(Op, Vec<ValueId>)> {
        let Statement::Tensor { op, args, .. } = self.definition(self.original(value))? else { return None };
        Some((op.clone(), args.iter().map(|&arg| self.original(arg)).collect()))
    }

    /// The values of the user's body that are computed from some carries within one step, and those carries.
    pub fn followers(&self, carries: &[Carry]) -> BTreeSet<ValueId> {
        let mut found = BTreeSet::from_iter(carries.iter().map(|carry| carry.current));
        for statement in &self.looped.body {
            if statement.uses().iter().any(|value| found.contains(value)) {
                found.extend(statement.results());
            }
        }
        found
    }

    /// The state, and the carries that it affects in any number of steps.
    pub fn affected_carries(&self) -> Vec<Carry> {
        let mut affected = vec![self.state];
        loop {
            let followers = self.followers(&affected);
            let is_new = |it: &&Carry| followers.contains(&it.next) && !followers.contains(&it.current);
            let Some(&carry) = self.looped.carries.iter().find(is_new) else { return affected };
            affected.push(carry);
        }
    }

    /// What a step leaves behind besides its state, or may fail by.
    pub fn effects(&self) -> Vec<ValueId> {
        let carries = self.looped.carries.iter().filter(|it| it.current != self.state.current);
        let results = self.looped.results.iter().map(|result| result.element);
        let checks = self.looped.body.iter().filter(|statement| {
            matches!(statement, Statement::Lookup { .. } | Statement::Tensor { op: Op::Check(_), .. })
        });
        carries.map(|carry| carry.next).chain(results).chain(checks.flat_map(Statement::results)).collect()
    }

    /// The roots and what they are computed from, as far as that matters where a scalar `guard` does not hold.
    pub fn needed(&self, roots: &[ValueId], guard: Option<ValueId>) -> BTreeSet<ValueId> {
        let (mut found, mut waiting) = (BTreeSet::new(), roots.to_vec());
        while let Some(value) = waiting.pop() {
            if !found.insert(value) {
                continue;
            }
            waiting.push(self.original(value));
            match self.definition(value) {
                Some(Statement::Tensor { op: Op::Select, args, .. })
                    if guard.is_some() && self.single_number(args[0]) == guard =>
                {
                    waiting.extend([args[0], args[2]]);
                }
                definition => waiting.extend(definition.into_iter().flat_map(Statement::uses)),
            }
        }
        found
    }

    /// The one number that a value repeats, if it does.
    pub fn single_number(&self, value: ValueId) -> Option<ValueId> {
        let earlier = match self.operation(value) {
            Some((Op::Rearrange(_), args)) => self.single_number(args[0]),
            _ => None,
        };
        earlier.or((self.shape(value).elements() == 1).then(|| self.original(value)))
    }
}

/// New statements.
impl Editor<'_> {
    /// A mask that repeats one number, as that number. Only such a mask keeps NaN out of the gradients that it clears.
    pub fn as_guard(&mut self, mask: ValueId) -> ValueId {
        match self.single_number(mask) {
            Some(number) if self.shape(number).leading().is_empty() => number,
            Some(number) => self.apply(Op::Rearrange(Layout::dense(&Shape::default())), &[number]),
            None => mask,
        }
    }

    pub fn define(&mut self, ty: Type) -> ValueId {
        let location = self.program.values[self.state.next].label.location.clone();
        self.program.values.push(Value { ty, label: Label { name: None, location } })
    }

    pub fn define_result(&mut self, op: &Op, args: &[ValueId]) -> ValueId {
        let shapes = Vec::from_iter(args.iter().map(|&arg| self.shape(arg)));
        let dtypes = Vec::from_iter(args.iter().map(|&arg| self.program.ty(arg).dtype));
        let shape = op.result_shape(&shapes).expect("the rewrite keeps shapes");
        self.define(Type::tensor(shape, op.result_dtype(&dtypes).expect("the rewrite keeps dtypes")))
    }

    pub fn apply(&mut self, op: Op, args: &[ValueId]) -> ValueId {
        let key = (op.clone(), args.to_vec());
        if let Some(&known) = self.known.get(&key) {
            return known;
        }
        let result = self.define_result(&op, args);
        self.known.insert(key, result);
        self.definitions.insert(result, Statement::Tensor { result, op, args: args.into() });
        result
    }

    pub fn binary(&mut self, op: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.apply(Op::Binary(op), &[a, b])
    }

    pub fn constant(&mut self, number: f64, shape: &[usize]) -> ValueId {
        self.apply(Op::Constant(Number::of(number, DType::F32), Shape(shape.into())), &[])
    }

    /// What a layout takes of a value, in a shape with as many elements.
    pub fn arranged(&mut self, value: ValueId, layout: Layout, shape: &Shape) -> ValueId {
        let dense = Layout::dense(shape);
        if self.shape(value) == shape && layout.takes_same(&dense) {
            return value;
        }
        let (value, layout) = match dense.after(&layout) {
            Some(both) => (value, both),
            None => (self.apply(Op::Rearrange(layout), &[value]), dense),
        };
        self.apply(Op::Rearrange(layout), &[value])
    }

    /// The earliest value of which this one only changes the shape.
    pub fn unshaped(&self, value: ValueId) -> ValueId {
        match self.operation(value) {
            Some((Op::Rearrange(layout), args)) if layout.takes_same(&Layout::dense(self.shape(args[0]))) => {
                self.unshaped(args[0])
            }
            _ => value,
        }
    }

    /// Of a value that is made of exponentials and constants, without taking one in any step.
    pub fn logarithm(&mut self, value: ValueId) -> Option<ValueId> {
        let (op, mut args) = self.operation(value)?;
        let (op, first) = match op {
            Op::Unary(Unary::Exp) => return Some(args[0]),
            Op::Constant(number, shape) if number.get() >= 0.0 => {
                return Some(self.constant(number.get().ln(), &shape.0));
            }
            Op::Binary(Binary::Mul) => (Op::Binary(Binary::Add), 0),
            Op::Rearrange(_) | Op::Slice { .. } | Op::Concat => (op, 0),
            Op::Select => (op, 1),
            _ => return None,
        };
        for arg in &mut args[first..] {
            *arg = self.logarithm(*arg)?;
        }
        Some(self.apply(op, &args))
    }
}
