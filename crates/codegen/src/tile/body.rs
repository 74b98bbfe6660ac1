//! Values over named axes, and the builder that merges equal ones.

use std::collections::HashMap;
use std::fmt;

use wavefold_ir::nests::Lookup;
use wavefold_ir::{Arena, Binary, DType, Number, Op, Precision, Reduction, id, join};

use super::step::Origin;

id!(
    /// A value of a body.
    ValueId, "t"
);

/// One index of a value. Its name means something only within that value, until the body has been unified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Axis {
    pub name: usize,
    pub length: usize,
}

/// A value as an argument.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Use {
    pub value: ValueId,
    /// What its user calls each of its axes. It repeats along the user's others.
    pub axes: Vec<Axis>,
}

/// Where each element of a value lies in a row-major tensor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Position {
    pub start: usize,
    /// One for each axis of the value.
    pub strides: Vec<usize>,
    /// The size of the tensor, if positions pass its end and start again. Nothing uses those elements.
    pub wrap: Option<usize>,
}

/// A product of two matrices on the tensor cores. Any other axes of its arguments are its own too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatMul {
    /// One for each argument.
    pub sides: [Side; 2],
    pub precision: Precision,
}

/// Positions among the axes of an argument of a matmul, and among those of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Side {
    /// The argument's axis that becomes the one at `result`.
    pub outer: usize,
    pub result: usize,
    /// The one that is summed over.
    pub depth: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Constant(Number),
    /// Each element's position, in `I64`.
    Index(Position),
    Load(Origin, Position),
    /// A load from the tensor that its argument names.
    Lookup(Lookup, Position),
    /// This one of the step's states. Its argument is what it starts from.
    State(usize),
    /// Makes the second argument the next value of the first, which is that state.
    Next(usize),
    /// An elementwise operation.
    Map(Op),
    /// Of the product of its arguments, over their axes that it lacks.
    Reduce(Reduction),
    MatMul(MatMul),
    /// Elements of its argument, in other places. Along each axis there that has a unit, the index is that digit of the
    /// position. The other axes are its own too. A gather has a second argument, which is added to the position.
    Move {
        position: Position,
        units: Vec<Option<usize>>,
    },
    /// This one of the step's stores.
    Store(usize, Position),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value {
    pub op: Operation,
    pub args: Vec<Use>,
    pub axes: Vec<Axis>,
    pub dtype: DType,
}

/// Values, each after its arguments.
#[derive(Clone, Default)]
pub(crate) struct Body {
    pub values: Arena<ValueId, Value>,
    /// What the user calls some of them.
    pub names: HashMap<ValueId, String>,
    known: HashMap<Value, ValueId>,
}

pub(crate) fn elements(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.length).fold(1, usize::saturating_mul)
}

/// The axes of some arguments, in the order in which they appear.
pub(super) fn axes_of<'u>(args: impl IntoIterator<Item = &'u Use>) -> Vec<Axis> {
    let mut axes = Vec::new();
    for axis in args.into_iter().flat_map(|arg| &arg.axes) {
        if !axes.contains(axis) {
            axes.push(*axis);
        }
    }
    axes
}

impl Value {
    pub fn arguments(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.args.iter().map(|arg| arg.value)
    }

    /// The axes that a reduction is over, or along which a move or a matmul takes elements from elsewhere.
    pub fn mixed_axes(&self) -> Vec<Axis> {
        match &self.op {
            Operation::Reduce(_) => {
                axes_of(&self.args).into_iter().filter(|axis| !self.axes.contains(axis)).collect()
            }
            Operation::Move { units, .. } => {
                self.args[0].axes.iter().zip(units).filter_map(|(&axis, unit)| unit.and(Some(axis))).collect()
            }
            Operation::MatMul(matmul) => {
                let each = self.args.iter().zip(&matmul.sides).flat_map(|(arg, side)| {
                    let outer = Some(arg.axes[side.outer]).filter(|&it| it != self.axes[side.result]);
                    outer.into_iter().chain([arg.axes[side.depth]])
                });
                each.collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether it is a reduction or a matmul.
    pub fn reduces(&self) -> bool {
        matches!(self.op, Operation::Reduce(_) | Operation::MatMul(_))
    }

    /// Those of a matmul's result that the tensor cores lay out.
    pub fn fragment_axes(&self) -> Vec<Axis> {
        let Operation::MatMul(matmul) = &self.op else { return Vec::new() };
        matmul.sides.iter().map(|side| self.axes[side.result]).collect()
    }

    /// The axes of the loops that compute it.
    pub fn loop_axes(&self) -> Vec<Axis> {
        if let Operation::Reduce(_) = self.op { axes_of(&self.args) } else { self.axes.clone() }
    }

    /// Whether it must be computed even if nothing uses it.
    pub fn has_effect(&self) -> bool {
        matches!(
            self.op,
            Operation::Next(_) | Operation::Store(..) | Operation::Lookup(..) | Operation::Map(Op::Check(_))
        )
    }

    /// Whether it is as cheap to make again with other axes as to move.
    pub fn is_free_to_repeat(&self) -> bool {
        matches!(self.op, Operation::Index(_) | Operation::Load(..))
    }

    pub(super) fn renamed(&self, mut rename: impl FnMut(Axis) -> Axis) -> Self {
        let mut value = self.clone();
        let args = value.args.iter_mut().flat_map(|arg| &mut arg.axes);
        value.axes.iter_mut().chain(args).for_each(|axis| *axis = rename(*axis));
        value
    }
}

impl Body {
    /// Adds a value as it is, unless there is an equal one.
    pub(super) fn insert(&mut self, value: Value) -> ValueId {
        *self.known.entry(value).or_insert_with_key(|value| self.values.push(value.clone()))
    }

    /// Adds a value, unless there is one that differs only in the names of its axes.
    pub(super) fn add(&mut self, value: Value) -> Use {
        let mut seen = Vec::new();
        let numbered = value.renamed(|axis| {
            let name = seen.iter().position(|&other| other == axis).unwrap_or_else(|| {
                seen.push(axis);
                seen.len() - 1
            });
            Axis { name, ..axis }
        });
        Use { value: self.insert(numbered), axes: value.axes }
    }

    pub(super) fn constant(&mut self, number: Number) -> Use {
        let dtype = number.dtype.computed_as();
        self.add(Value { op: Operation::Constant(number), args: Vec::new(), axes: Vec::new(), dtype })
    }

    pub(super) fn map(&mut self, op: Op, mut args: Vec<Use>, dtype: DType) -> Use {
        if op == Op::Binary(Binary::Mul) {
            let is_one = |arg: &Use| match self.values[arg.value].op {
                Operation::Constant(number) => number.get() == 1.0,
                _ => false,
            };
            if let Some(at) = args.iter().position(is_one) {
                return args.swap_remove(1 - at);
            }
            args.sort();
        }
        self.add(Value { op: Operation::Map(op), axes: axes_of(&args), args, dtype })
    }

    /// Reduces one value, or the product of two, over the axes that are not `kept`.
    pub(super) fn reduce(&mut self, how: Reduction, mut args: Vec<Use>, kept: &[Axis]) -> Use {
        args.sort();
        let (all, dtype) = (axes_of(&args), self.values[args[0].value].dtype);
        let axes = Vec::from_iter(all.iter().copied().filter(|axis| kept.contains(axis)));
        match args.len() {
            _ if axes != all => self.add(Value { op: Operation::Reduce(how), args, axes, dtype }),
            1 => args.swap_remove(0),
            _ => self.map(Op::Binary(Binary::Mul), args, dtype),
        }
    }

    pub(super) fn name(&mut self, value: ValueId, name: Option<&String>) {
        if let Some(name) = name {
            self.names.entry(value).or_insert_with(|| name.clone());
        }
    }

    /// Without the values that no effect needs.
    pub(super) fn pruned(&self) -> Self {
        let mut is_live = self.values.map(Value::has_effect);
        for (id, value) in self.values.iter().rev() {
            if is_live[id] {
                value.arguments().for_each(|arg| is_live[arg] = true);
            }
        }
        let (mut body, mut new_ids) = (Self::default(), HashMap::new());
        for (id, value) in self.values.iter().filter(|(id, _)| is_live[*id]) {
            let mut value = value.clone();
            value.args.iter_mut().for_each(|arg| arg.value = new_ids[&arg.value]);
            let new_id = body.insert(value);
            body.name(new_id, self.names.get(&id));
            new_ids.insert(id, new_id);
        }
        body
    }

    /// The values that take each as an argument, once for each time that they do.
    pub fn users(&self) -> Arena<ValueId, Vec<ValueId>> {
        let mut users = self.values.map(|_| Vec::new());
        for (id, value) in self.values.iter() {
            value.arguments().for_each(|arg| users[arg].push(id));
        }
        users
    }

    /// Whether each value, or any that it is computed from, passes a test.
    pub fn downstream_of(&self, passes: impl Fn(&Value) -> bool) -> Arena<ValueId, bool> {
        let mut facts = Arena::default();
        for value in self.values.values() {
            facts.push(passes(value) || value.arguments().any(|arg| facts[arg]));
        }
        facts
    }
}

impl fmt::Display for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = |axes: &[Axis]| join(axes.iter().map(|it| format!("a{}:{}", it.name, it.length)), ", ");
        self.values.iter().try_for_each(|(id, value)| {
            let op = match &value.op {
                Operation::Constant(number) => number.to_string(),
                Operation::Index(_) => "index".into(),
                Operation::Load(..) => "load".into(),
                Operation::Lookup(..) => "lookup".into(),
                Operation::State(_) => "state from".into(),
                Operation::Next(_) => "next".into(),
                Operation::Map(op) => op.to_string(),
                Operation::Reduce(how) => format!("{how:?} of").to_lowercase(),
                Operation::MatMul(_) => "matmul".into(),
                Operation::Move { .. } => "move".into(),
                Operation::Store(..) => "store".into(),
            };
            writeln!(f, "{id}[{}] = {op} {}", axes(&value.axes), join(value.arguments(), ", "))
        })
    }
}
