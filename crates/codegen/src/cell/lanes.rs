//! Which thread holds which column of each value.
//!
//! Every thread has a unit. Asking for a value at "my unit" asks, through slices and elementwise operations,
//! for matmuls at a few fixed offsets from it. Packing the weights to match gives one thread every gate of a
//! unit, so the rest of the cell needs no communication.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::{Binary, DType, Op, Precision, Reduction, Unary};

use crate::context::Context;
use crate::cuda::{Expr, exprs, function, identifier, literal, number_type, wf};
use crate::emit::KernelBuilder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Column {
    /// The thread's unit plus this offset.
    Unit(usize),
    /// The same column in every thread.
    Fixed(usize),
}

impl Column {
    pub fn index(self, unit: &Expr) -> Expr {
        match self {
            Self::Unit(offset) => unit + offset,
            Self::Fixed(column) => column.into(),
        }
    }
}

/// One column per thread of a value. Lanes sort after those that they are computed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Lane {
    pub node: NodeId,
    pub column: Column,
}

impl Lane {
    pub fn new(nest: &Nest, node: NodeId, column: Column) -> Self {
        Self { node, column: if nest.cell[node].shape.width() == 1 { Column::Fixed(0) } else { column } }
    }

    /// The index of a look-up.
    pub fn index(self, nest: &Nest) -> Self {
        Self::new(nest, nest.cell[self.node].args()[0], Column::Fixed(0))
    }

    /// The lane of the part of a join that this one starts in.
    fn part(self, nest: &Nest) -> Self {
        let (Column::Unit(mut first) | Column::Fixed(mut first)) = self.column;
        let (&last, others) = nest.cell[self.node].args().split_last().expect("a join has parts");
        let holds = |part: &&NodeId| {
            first.checked_sub(nest.cell[**part].shape.width()).map(|rest| first = rest).is_none()
        };
        let part = others.iter().find(holds).copied().unwrap_or(last);
        Self::new(
            nest,
            part,
            if let Column::Unit(_) = self.column { Column::Unit(first) } else { Column::Fixed(first) },
        )
    }

    /// What the same thread computes this lane from. Nothing, for values that need whole rows or memory.
    pub fn arguments(self, nest: &Nest) -> Vec<Self> {
        let node = &nest.cell[self.node];
        let column = match (node.op(), self.column) {
            (Some(op), column) if op.is_elementwise() => column,
            (Some(Op::Slice { start, .. }), Column::Unit(offset)) => Column::Unit(start + offset),
            (Some(Op::Slice { start, .. }), Column::Fixed(column)) => Column::Fixed(start + column),
            (Some(Op::Concat), _) => return vec![self.part(nest)],
            _ => return Vec::new(),
        };
        node.args().iter().map(|&arg| Self::new(nest, arg, column)).collect()
    }
}

/// The roots and everything that they need.
pub(crate) fn closure(
    roots: impl IntoIterator<Item = Lane>,
    needs: impl Fn(Lane) -> Vec<Lane>,
) -> BTreeSet<Lane> {
    let (mut found, mut waiting) = (BTreeSet::new(), Vec::from_iter(roots));
    while let Some(lane) = waiting.pop() {
        if found.insert(lane) {
            waiting.extend(needs(lane));
        }
    }
    found
}

/// Some roots, and all that they need, with what uses each lane. A root counts as a use of its own.
pub(crate) struct Uses(BTreeMap<Lane, Vec<Option<Lane>>>);

impl Uses {
    pub fn new(roots: impl IntoIterator<Item = Lane>, needs: impl Fn(Lane) -> Vec<Lane>) -> Self {
        let mut users: BTreeMap<_, _> = roots.into_iter().map(|root| (root, vec![None])).collect();
        for lane in closure(users.keys().copied(), &needs) {
            needs(lane).into_iter().for_each(|needed| users.entry(needed).or_default().push(Some(lane)));
        }
        Self(users)
    }

    pub fn lanes(&self) -> BTreeSet<Lane> {
        self.0.keys().copied().collect()
    }

    /// The user of a lane that is used just once.
    pub fn only(&self, lane: Lane) -> Option<Lane> {
        if let [user] = self.0[&lane][..] { user } else { None }
    }
}

/// What to call a value in code and in plans.
pub(crate) fn name(context: &Context, nest: &Nest, node: NodeId) -> String {
    let node = &nest.cell[node];
    let buffer = node.memory().and_then(|source| source.accesses().last());
    let fallback = || match (buffer, node.op()) {
        (Some(access), _) => context.schedule.nests.buffers[access.buffer].name.clone(),
        (None, op) => op.map(Op::name).unwrap_or_default(),
    };
    identifier(&node.label.name.clone().unwrap_or_else(fallback))
}

pub(crate) fn reduction(how: Reduction) -> Expr {
    wf(&format!("{how:?}"))
}

/// The same number in all of a thread's rows. `Value` must name the type of lanes of f32.
pub(crate) fn filled(dtype: DType, number: Expr) -> Expr {
    let value = Expr::from("Value");
    let ty = if dtype == DType::F32 { value } else { value.scoped("Of").of(exprs![number_type(dtype)]) };
    ty.call(exprs![number])
}

/// Converts lanes, unless they have the dtype already.
pub(crate) fn converted(lanes: Expr, from: DType, to: DType) -> Expr {
    if from == to { lanes } else { function(&Op::Cast(to)).call(exprs![lanes]) }
}

/// An elementwise operation on values of the prelude's `Lanes`, with a result of this dtype.
///
/// A check only passes its argument on. Its generator must test every column, whichever the cell goes on to use.
pub(crate) fn elementwise(context: &Context, op: &Op, dtype: DType, args: Vec<Expr>) -> Expr {
    let is_rough =
        dtype == DType::F32 && matches!(context.request.precision, Precision::F16 | Precision::Bf16);
    match op {
        Op::Binary(Binary::Add) => &args[0] + &args[1],
        Op::Binary(Binary::Sub) => &args[0] - &args[1],
        Op::Binary(Binary::Mul) => &args[0] * &args[1],
        Op::Binary(Binary::Div) if !context.divides_exactly => &args[0] / &args[1],
        Op::Unary(Unary::Tanh | Unary::Sigmoid) if is_rough => wf(&format!("fast_{op}")).call(args),
        Op::Check(_) => args[0].clone(),
        _ => function(op).call(args),
    }
}

/// The arguments by which the prelude's `Rows` finds its rows, from the address of [`Expr::row`].
pub(crate) fn rows_at(address: Expr) -> Vec<Expr> {
    match address.pitched() {
        Some(it) => vec![it.row_0, it.pitch],
        None => vec![address.of_row()],
    }
}

/// A store of one lane by the prelude's `Rows`. Its address and condition may depend on [`Expr::row`].
pub(crate) struct Store {
    pub address: Expr,
    pub condition: Expr,
    pub column: Expr,
    /// Whether the thread's column exists.
    pub in_row: Expr,
    pub value: Expr,
}

impl Store {
    pub fn write(self, code: &mut KernelBuilder, rows: &Expr) {
        let (store, what) = (rows.dot("store"), vec![self.column, self.in_row, self.value]);
        if self.condition.mentions_row() {
            code.run(store.call([vec![self.address.of_row()], what, vec![self.condition.of_row()]].concat()));
        } else {
            code.when(self.condition, |code| code.run(store.call([rows_at(self.address), what].concat())));
        }
    }
}

/// The expression that holds each lane computed so far. `Value` must name the type of lanes.
#[derive(Clone)]
pub(crate) struct Values<'a> {
    nest: &'a Nest,
    known: HashMap<Lane, Expr>,
    /// For look-ups that a thread does itself, the function of their index.
    tables: HashMap<Lane, Expr>,
}

impl<'a> Values<'a> {
    pub fn new(nest: &'a Nest) -> Self {
        Self { nest, known: HashMap::new(), tables: HashMap::new() }
    }

    pub fn get(&self, lane: Lane) -> Expr {
        self.known[&lane].clone()
    }

    /// Records a lane that is cheap enough to repeat wherever it is used.
    pub fn set(&mut self, lane: Lane, value: Expr) {
        self.known.insert(lane, value);
    }

    pub fn set_table(&mut self, lane: Lane, table: Expr) {
        self.tables.insert(lane, table);
    }

    pub fn define(&mut self, code: &mut KernelBuilder, lane: Lane, value: Expr) {
        let variable = code.constant(&name(code.context, self.nest, lane.node), value);
        self.set(lane, variable);
    }

    /// Computes a lane and those before it, back to the ones that are known.
    pub fn compute(&mut self, code: &mut KernelBuilder, root: Lane) -> Expr {
        self.missing(root).into_iter().for_each(|lane| self.apply(code, lane));
        self.get(root)
    }

    /// The value of a term of one sum, if it can be computed yet. That sum then goes without it.
    pub fn take_term(&mut self, code: &mut KernelBuilder, term: Lane) -> Option<Expr> {
        self.missing(term).into_iter().all(|lane| !self.needs(lane).is_empty()).then(|| {
            self.compute(code, term);
            self.take(term)
        })
    }

    /// The value of a term of one sum, which then goes without it.
    pub fn take(&mut self, term: Lane) -> Expr {
        self.known.insert(term, Expr::Int(0)).expect("the term is known")
    }

    fn needs(&self, lane: Lane) -> Vec<Lane> {
        if self.tables.contains_key(&lane) { vec![lane.index(self.nest)] } else { lane.arguments(self.nest) }
    }

    fn missing(&self, root: Lane) -> Vec<Lane> {
        let is_missing = |lane: &Lane| !self.known.contains_key(lane);
        let needs = |lane: Lane| if is_missing(&lane) { self.needs(lane) } else { Vec::new() };
        closure([root], needs).into_iter().filter(is_missing).collect()
    }

    fn apply(&mut self, code: &mut KernelBuilder, lane: Lane) {
        let node = &self.nest.cell[lane.node];
        let args: Vec<_> = self.needs(lane).into_iter().map(|arg| self.get(arg)).collect();
        let value = match node.op() {
            Some(Op::Constant(value, _)) => filled(node.dtype, literal(value.scalar, node.dtype)),
            Some(Op::Slice { .. } | Op::Concat) => args[0].clone(),
            Some(op) if op.is_elementwise() => elementwise(code.context, op, node.dtype, args.clone()),
            None if self.tables.contains_key(&lane) => self.tables[&lane].call(args.clone()),
            other => unreachable!("{other:?} is not elementwise, so its generator defines it"),
        };
        let is_free = matches!(node.op(), Some(Op::Constant(..))) || args.contains(&value);
        if is_free && node.label.name.is_none() || value == Expr::Int(0) {
            self.set(lane, value)
        } else {
            self.define(code, lane, value)
        }
    }
}
