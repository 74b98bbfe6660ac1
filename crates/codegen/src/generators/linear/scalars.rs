//! Unrolls a step into the single numbers that one thread computes.
//!
//! The axes along which no state mixes give each thread its *element*. The thread has all indices of the others.
//!
//! ```text
//! next z[c, i] = sum over j of a[c, i, j] * z[c, j]      =>      next z0 = a[4c] * z0 + a[4c + 1] * z1
//!                                                                next z1 = a[4c + 2] * z0 + a[4c + 3] * z1
//! ```

use std::collections::{BTreeMap, BTreeSet, HashMap};

use wavefold_ir::nests::Source;
use wavefold_ir::{Arena, Binary, DType, Number, Op, Reduction, id};

use super::places::{Indices, Ownership, Place};
use crate::tile::{Operation, Origin, Tile, Value, ValueId};

/// Bounds the time to plan and to compile.
const MOST_SCALARS: usize = 1 << 13;

id!(
    /// A number that a thread computes in each step.
    ScalarId, "s"
);

#[derive(Clone)]
pub(super) enum Kind {
    Constant(Number),
    Index(Place),
    Load(Source, Place),
    /// This one of the thread's states.
    State(usize),
    Map(Op, Vec<ScalarId>),
}

pub(super) struct Scalar {
    pub kind: Kind,
    pub dtype: DType,
    /// What it is an element of.
    pub value: ValueId,
}

pub(super) struct State {
    pub read: ScalarId,
    pub initial: ScalarId,
    pub next: ScalarId,
}

pub(super) struct Store {
    /// Which of the step's stores it is a part of.
    pub store: usize,
    pub place: Place,
    pub value: ScalarId,
}

#[derive(Default)]
pub(super) struct Unrolled {
    /// Each after its arguments.
    pub scalars: Arena<ScalarId, Scalar>,
    pub states: Vec<State>,
    pub stores: Vec<Store>,
    /// The threads of one row.
    pub elements: usize,
}

/// An element of a value.
type Wanted = (ValueId, Indices);

impl Scalar {
    pub fn args(&self) -> &[ScalarId] {
        if let Kind::Map(_, args) = &self.kind { args } else { &[] }
    }
}

impl Unrolled {
    /// None if a thread would have too much to do, or would need the states of another.
    pub fn new(tile: &Tile) -> Option<Self> {
        let (values, ownership) = (&tile.body.values, Ownership::new(tile)?);
        let mut wanted = values.map(|_| BTreeSet::new());
        let mut count = 0;
        for (id, value) in values.iter().rev() {
            if value.has_effect() {
                wanted[id].extend(ownership.own(&value.axes, MOST_SCALARS)?);
            }
            for indices in wanted[id].clone() {
                let args = arguments(value, &indices, MOST_SCALARS - count)?;
                count += args.len();
                args.into_iter().for_each(|(arg, indices)| _ = wanted[arg].insert(indices));
                (count <= MOST_SCALARS).then_some(())?;
            }
        }
        let (mut unrolled, mut made) =
            (Self { elements: ownership.elements, ..Self::default() }, HashMap::new());
        for (id, value) in values.iter() {
            if let Operation::State(_) = value.op {
                wanted[id].iter().eq(&ownership.own(&value.axes, MOST_SCALARS)?).then_some(())?;
            }
            for indices in &wanted[id] {
                let args =
                    Vec::from_iter(arguments(value, indices, MOST_SCALARS)?.iter().map(|arg| made[arg]));
                made.insert((id, indices.clone()), unrolled.add(id, value, indices, args)?);
            }
        }
        Some(unrolled)
    }

    fn add(
        &mut self,
        id: ValueId,
        value: &Value,
        indices: &Indices,
        args: Vec<ScalarId>,
    ) -> Option<ScalarId> {
        let mut push = |kind| self.scalars.push(Scalar { kind, dtype: value.dtype, value: id });
        Some(match &value.op {
            Operation::Constant(number) => push(Kind::Constant(*number)),
            Operation::Index(position) => push(match Place::of(position, indices) {
                Place::Fixed(index) => Kind::Constant(Number::integer(index as i64, DType::I64)),
                place => Kind::Index(place),
            }),
            Operation::Load(Origin::Source(source), position) => {
                push(Kind::Load(source.clone(), Place::of(position, indices)))
            }
            Operation::State(_) => {
                let read = push(Kind::State(self.states.len()));
                self.states.push(State { read, initial: args[0], next: read });
                read
            }
            Operation::Next(_) => {
                self.states.iter_mut().find(|state| state.read == args[0])?.next = args[1];
                args[1]
            }
            Operation::Store(store, position) => {
                self.stores.push(Store {
                    store: *store,
                    place: Place::of(position, indices),
                    value: args[0],
                });
                args[0]
            }
            Operation::Move { .. } => args[0],
            Operation::Reduce(how) => {
                let mut joined = |op, a, b| push(Kind::Map(Op::Binary(op), vec![a, b]));
                let terms = args.chunks(value.args.len()).map(|factors| match *factors {
                    [a, b] => joined(Binary::Mul, a, b),
                    _ => factors[0],
                });
                let (terms, op) =
                    (Vec::from_iter(terms), if *how == Reduction::Sum { Binary::Add } else { Binary::Max });
                terms.into_iter().reduce(|total, term| joined(op, total, term))?
            }
            Operation::Map(op) => {
                self.folded(Scalar { kind: Kind::Map(op.clone(), args), dtype: value.dtype, value: id })
            }
            Operation::Load(..) | Operation::Lookup(..) | Operation::MatMul(_) => return None,
        })
    }

    /// A join chooses by its index, which is now known. Its other parts must not seem to affect it.
    fn folded(&mut self, mut scalar: Scalar) -> ScalarId {
        let constant = |at: usize| match self.scalars[*scalar.args().get(at)?].kind {
            Kind::Constant(number) => Some(number.get()),
            _ => None,
        };
        match (&scalar.kind, constant(0), constant(1)) {
            (Kind::Map(Op::Select, args), Some(mask), _) => return args[if mask == 0.0 { 2 } else { 1 }],
            (Kind::Map(Op::Binary(Binary::Less), _), Some(a), Some(b)) if a.abs() < f64::from(u32::MAX) => {
                scalar.kind = Kind::Constant(Number::of(f64::from(a < b), scalar.dtype));
            }
            _ => {}
        }
        self.scalars.push(scalar)
    }

    /// Some scalars and all that they are computed from, in order.
    pub fn needed(&self, roots: impl IntoIterator<Item = ScalarId>) -> BTreeSet<ScalarId> {
        let (mut needed, mut waiting) = (BTreeSet::new(), Vec::from_iter(roots));
        while let Some(id) = waiting.pop() {
            if needed.insert(id) {
                waiting.extend(self.scalars[id].args());
            }
        }
        needed
    }
}

/// What one element of a value is computed from. For a reduction that is each term's factors, of at `most` so many terms.
fn arguments(value: &Value, indices: &Indices, most: usize) -> Option<Vec<Wanted>> {
    let own = BTreeMap::from_iter(value.axes.iter().copied().zip(indices.iter().cloned()));
    if let Operation::Move { position, units } = &value.op {
        let ([arg], position) = (&value.args[..], Place::of(position, indices)) else { return None };
        let taken = arg.axes.iter().zip(units).map(|(axis, unit)| match unit {
            Some(unit) => position.digit(*unit, axis.length),
            None => own[axis].clone(),
        });
        return Some(vec![(arg.value, taken.collect())]);
    }
    let mixed = value.mixed_axes();
    let terms = Ownership::default().own(&mixed, most.max(1))?.into_iter().flat_map(|term| {
        let mut all = own.clone();
        all.extend(mixed.iter().copied().zip(term));
        value.args.iter().map(move |arg| (arg.value, arg.axes.iter().map(|axis| all[axis].clone()).collect()))
    });
    Some(terms.collect())
}
