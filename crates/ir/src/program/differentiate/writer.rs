//! Appends statements to a program, within loops that it opens and closes.

use std::collections::HashMap;

use crate::program::{Carry, Elements, Label, Loop, Place, Program, Statement, Value, ValueId, View};
use crate::{Affine, Binary, DType, Extent, Layout, Number, Op, Shape, Type};

pub(super) struct Writer {
    pub program: Program,
    /// The user's line that new values are attributed to.
    pub location: Option<Place>,
    /// The top level, and then each open loop.
    scopes: Vec<Scope>,
    /// How many loops were open around each value that was defined here.
    depths: HashMap<ValueId, usize>,
    made_by: HashMap<ValueId, (Op, Vec<ValueId>)>,
}

#[derive(Default)]
struct Scope {
    body: Vec<Statement>,
    known: HashMap<(Op, Vec<ValueId>), ValueId>,
    is_scan: bool,
}

impl Writer {
    pub fn new(program: Program) -> Self {
        let scopes = vec![Scope::default()];
        Self { program, location: None, scopes, depths: HashMap::new(), made_by: HashMap::new() }
    }

    /// The program whose body is `first`, and then what was written.
    pub fn finish(mut self, mut first: Vec<Statement>) -> Program {
        first.extend(self.close());
        Program { body: first, ..self.program }
    }

    pub fn ty(&self, value: ValueId) -> &Type {
        self.program.ty(value)
    }

    pub fn shape(&self, value: ValueId) -> Shape {
        self.ty(value).shape.clone()
    }

    pub fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    /// Whether a value that is in scope belongs to the innermost loop.
    pub fn is_local(&self, value: ValueId) -> bool {
        self.depth_of(value) == self.depth()
    }

    /// How many loops lie around a value's definition.
    pub fn depth_of(&self, value: ValueId) -> usize {
        self.depths.get(&value).copied().unwrap_or(0)
    }

    pub fn is_in_scan(&self) -> bool {
        self.scopes.iter().any(|scope| scope.is_scan)
    }

    pub fn open(&mut self, is_scan: bool) {
        self.scopes.push(Scope { is_scan, ..Scope::default() });
    }

    pub fn close(&mut self) -> Vec<Statement> {
        self.scopes.pop().expect("scopes are opened before they are closed").body
    }

    pub fn define(&mut self, ty: Type) -> ValueId {
        self.define_at(self.depth(), ty)
    }

    pub fn define_at(&mut self, depth: usize, ty: Type) -> ValueId {
        let value = self
            .program
            .values
            .push(Value { ty, label: Label { name: None, location: self.location.clone() } });
        self.depths.insert(value, depth);
        value
    }

    pub fn push(&mut self, statement: Statement) {
        let depth = self.depth();
        self.scopes[depth].body.push(statement);
    }

    /// An operation, unless this loop has just that already.
    pub fn apply(&mut self, op: Op, args: &[ValueId]) -> ValueId {
        let args = &self.unified(&op, args);
        let (depth, key) = (self.depth(), (op.clone(), args.to_vec()));
        if let Some(&known) = self.scopes[depth].known.get(&key) {
            return known;
        }
        let shapes: Vec<_> = args.iter().map(|&arg| &self.ty(arg).shape).collect();
        let shape = op.result_shape(&shapes).expect("the rules keep shapes");
        let dtypes: Vec<_> = args.iter().map(|&arg| self.ty(arg).dtype).collect();
        let result =
            self.define(Type::tensor(shape, op.result_dtype(&dtypes).expect("the rules keep dtypes")));
        self.push(Statement::Tensor { result, op, args: args.to_vec() });
        self.made_by.insert(result, key.clone());
        self.scopes[depth].known.insert(key, result);
        result
    }

    /// The arguments, with masks and plain numbers widened wherever they meet an `F64`. The rules of derivatives then
    /// need not mind dtypes.
    fn unified(&mut self, op: &Op, args: &[ValueId]) -> Vec<ValueId> {
        let mut args = args.to_vec();
        let meeting = match op {
            Op::Binary(_) => &mut args[..],
            Op::Select => {
                if self.ty(args[0]).dtype == DType::F64 {
                    args[0] = self.apply(Op::Cast(DType::Bool), &args[..1]);
                }
                &mut args[1..]
            }
            _ => &mut [],
        };
        if meeting.iter().any(|&arg| self.ty(arg).dtype == DType::F64) {
            meeting.iter_mut().for_each(|arg| *arg = self.converted(*arg, DType::F64));
        }
        args
    }

    /// A float as this dtype is computed. A constant loses no digits.
    pub fn converted(&mut self, tensor: ValueId, dtype: DType) -> ValueId {
        let dtype = dtype.computed_as();
        match self.made_by.get(&tensor) {
            _ if self.ty(tensor).dtype == dtype => tensor,
            Some((Op::Constant(number, shape), _)) => {
                self.apply(Op::Constant(Number::of(number.get(), dtype), shape.clone()), &[])
            }
            _ => self.apply(Op::Cast(dtype), &[tensor]),
        }
    }

    pub fn binary(&mut self, op: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.apply(Op::Binary(op), &[a, b])
    }

    /// A tensor whose numbers are computed like another's.
    pub fn constant_like(&mut self, other: ValueId, value: f64, shape: Shape) -> ValueId {
        self.filled(value, &Type::tensor(shape, self.ty(other).dtype))
    }

    pub fn number(&mut self, value: f64) -> ValueId {
        self.filled(value, &Type::tensor(Shape::default(), DType::F32))
    }

    /// A tensor or list with one number throughout.
    pub fn filled(&mut self, value: f64, ty: &Type) -> ValueId {
        let tensor =
            self.apply(Op::Constant(Number::of(value, ty.dtype.computed_as()), ty.shape.clone()), &[]);
        self.reindex(tensor, ty.lists.clone(), Vec::new())
    }

    pub fn reshape(&mut self, tensor: ValueId, shape: &Shape) -> ValueId {
        self.rearrange(tensor, Layout::dense(shape))
    }

    pub fn rearrange(&mut self, tensor: ValueId, layout: Layout) -> ValueId {
        let is_same = layout == Layout::dense(&self.ty(tensor).shape);
        if is_same { tensor } else { self.apply(Op::Rearrange(layout), &[tensor]) }
    }

    /// Some columns of a tensor. If they were joined as one part, that part itself.
    pub fn slice(&mut self, tensor: ValueId, start: usize, width: usize) -> ValueId {
        let parts = match self.made_by.get(&tensor) {
            Some((Op::Concat, parts)) => parts.clone(),
            _ => vec![tensor],
        };
        let mut end = 0;
        let is_wanted = |&part: &ValueId| {
            let own = self.ty(part).shape.width();
            end += own;
            (end, own) == (start + width, width)
        };
        parts.into_iter().find(is_wanted).unwrap_or_else(|| self.apply(Op::Slice { start, width }, &[tensor]))
    }

    pub fn view(&mut self, view: View, args: &[ValueId]) -> ValueId {
        let types: Vec<_> = args.iter().map(|&arg| self.ty(arg)).collect();
        let result = self.define(view.result_type(&types).expect("the rules keep types"));
        self.push(Statement::View { result, view, args: args.to_vec() });
        result
    }

    pub fn reindex(&mut self, list: ValueId, extents: Vec<Extent>, index: Vec<Affine>) -> ValueId {
        let is_same = index == Affine::identity(extents.len()) && self.ty(list).lists.starts_with(&extents);
        if is_same { list } else { self.view(View::Reindex { extents, index }, &[list]) }
    }

    pub fn reverse(&mut self, list: ValueId) -> ValueId {
        let extent = self.ty(list).lists[0];
        self.reindex(list, vec![extent], vec![Affine::from(extent) - 1 - Affine::axis(0)])
    }

    /// The list whose outer levels are those at these positions.
    pub fn permute(&mut self, list: ValueId, order: &[usize]) -> ValueId {
        let mut index = Affine::identity(order.len());
        order.iter().enumerate().for_each(|(new, &old)| index[old] = Affine::axis(new));
        self.reindex(list, order.iter().map(|&old| self.ty(list).lists[old]).collect(), index)
    }

    /// The same lists with one level moved in or out.
    pub fn move_level(&mut self, list: ValueId, from: usize, to: usize) -> ValueId {
        let mut order = Vec::from_iter((0..=from.max(to)).filter(|&level| level != from));
        order.insert(to, from);
        self.permute(list, &order)
    }

    /// A list as so many consecutive lists of this length.
    pub fn split(&mut self, list: ValueId, count: Extent, length: Extent) -> ValueId {
        self.reindex(list, vec![count, length], vec![Affine::axis(0).times(length) + Affine::axis(1)])
    }

    /// The two outer levels of a list as one.
    pub fn flatten(&mut self, lists: ValueId) -> ValueId {
        let [count, length] = [0, 1].map(|level| self.ty(lists).lists[level]);
        let all = self.product(count, length);
        self.reindex(lists, vec![all], <[_; 2]>::from(Affine::axis(0).divided(length)).into())
    }

    pub fn product(&mut self, a: Extent, b: Extent) -> Extent {
        self.program.formulas.product(&mut self.program.sizes, a, b)
    }

    /// The length that is this sum of sizes, or 0 if that is negative.
    pub fn extent(&mut self, sum: Affine) -> Extent {
        self.program.formulas.quotient(&mut self.program.sizes, sum, 1)
    }

    /// The scalars from 0 up to a length, which may be 0.
    pub fn positions(&mut self, extent: Extent) -> ValueId {
        let longer = self.extent(Affine::from(extent) + 1);
        let counts = self.view(View::Positions(longer), &[]);
        self.reindex(counts, vec![extent], Affine::identity(1))
    }

    /// A map over `depth` levels of some lists.
    pub fn map(
        &mut self,
        depth: usize,
        lists: &[ValueId],
        body: &mut dyn FnMut(&mut Self, &[ValueId]) -> ValueId,
    ) -> ValueId {
        if depth == 0 {
            return body(self, lists);
        }
        let (mut looped, elements) = self.open_over(lists, false);
        let element = self.map(depth - 1, &elements, body);
        looped.body = self.close();
        let list = self.define(self.ty(element).list(looped.extent));
        looped.results.push(Elements { list, element });
        self.push(Statement::Loop(looped));
        list
    }

    /// A fold over `depth` levels of some lists. The step takes the carry and the elements.
    pub fn fold(
        &mut self,
        depth: usize,
        lists: &[ValueId],
        initial: ValueId,
        step: &mut dyn FnMut(&mut Self, ValueId, &[ValueId]) -> ValueId,
    ) -> ValueId {
        if depth == 0 {
            return step(self, initial, lists);
        }
        let (mut looped, elements) = self.open_over(lists, true);
        let current = self.define(self.ty(initial).clone());
        let next = self.fold(depth - 1, &elements, current, step);
        looped.body = self.close();
        let last = self.define(self.ty(initial).clone());
        looped.carries.push(Carry { initial, current, next, last });
        self.push(Statement::Loop(looped));
        last
    }

    fn open_over(&mut self, lists: &[ValueId], is_scan: bool) -> (Loop, Vec<ValueId>) {
        let mut looped = Loop::over(self.ty(lists[0]).lists[0]);
        self.open(is_scan);
        let elements = lists.iter().map(|&list| self.read(&mut looped, list)).collect();
        (looped, elements)
    }

    /// Has the open loop go through one more list, and returns the element.
    pub fn read(&mut self, looped: &mut Loop, list: ValueId) -> ValueId {
        let element = self.define(self.ty(list).element().expect("loops read lists").1);
        looped.reads.push(Elements { list, element });
        element
    }
}
