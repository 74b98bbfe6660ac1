//! Follows a step symbolically. A matrix is the state with a list of what has been done to it, and any other value is a
//! sum of terms.
//!
//! ```text
//! S1 = S * a                         [scale a]
//! e  = v - sum(k * S1)               v - reading 0,  where reading 0 sums the rows of [scale a, scale k]
//! S2 = S1 + k * (b * e)        =>    [scale a, write b k v, write -b k (reading 0)]
//! ```

use std::collections::HashMap;

use wavefold_ir::{Binary, Layout, Op, Reduction, Unary};

use super::editor::Editor;
use super::products::{Along, Condition, Product, Sides};
use super::update::{Roles, Update, loaded_value};
use crate::tile::{Axis, Operation, Position, Value, ValueId, elements};

/// Of the terms in a sum, and of the events in a version.
const LONGEST: usize = 64;

/// A product, times one of the readings if it has a number.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Term {
    pub product: Product,
    pub reading: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Change {
    /// Of the rows.
    Scale(Product),
    Write(Term),
    /// To 16 bits, as every operand is anyway. Only a state that stays rounded would be another recurrence.
    Round,
}

/// A change that happens where its conditions are met.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Event {
    pub change: Change,
    pub conditions: Vec<Condition>,
}

/// The state at some time within the step, by what has happened to it since the start.
pub(super) type Version = Vec<Event>;

/// All that a step does with its state.
pub(super) struct History {
    pub sides: Sides,
    /// Each is the sum of a version's rows.
    pub readings: Vec<Version>,
    pub next: Version,
    /// One sum for each of the update's wanted values.
    pub wanted: Vec<Vec<Term>>,
}

/// What some events come to: one scaling, and then writes.
pub(super) struct Outcome {
    pub scale: Product,
    pub writes: Vec<Term>,
}

#[derive(Clone)]
enum Symbol {
    Sum(Vec<Term>),
    State(Version),
    /// A matrix that is a sum of terms where their conditions are met, and otherwise zeros.
    Writes(Vec<Event>),
}

impl Change {
    /// Zeros are the state with nothing left of it.
    fn reset() -> Self {
        Self::Scale(Product::number(0.0))
    }
}

impl Event {
    fn always(change: Change) -> Self {
        Self { change, conditions: Vec::new() }
    }

    /// Whether it is a choice of zeros, rather than a product with zero.
    pub fn is_reset(&self) -> bool {
        self.change == Change::reset() && !self.conditions.is_empty()
    }
}

impl Term {
    fn times(&self, product: &Product) -> Self {
        Self { product: self.product.times(product), ..*self }
    }
}

impl Outcome {
    /// Where the conditions that are `given` are met. None if a write has any other.
    pub fn of(editor: &mut Editor, sides: Sides, events: &[Event], given: &[Condition]) -> Option<Self> {
        let mut outcome = Self { scale: Product::number(1.0), writes: Vec::new() };
        for Event { change, conditions } in events {
            let open = Vec::from_iter(conditions.iter().copied().filter(|it| !given.contains(it)));
            match change {
                Change::Scale(scale) => {
                    let scale = sides.where_met(editor, &open, scale, 1.0);
                    outcome.writes.iter_mut().for_each(|write| *write = write.times(&scale));
                    outcome.scale = outcome.scale.times(&scale);
                }
                Change::Write(term) => outcome.writes.push(open.is_empty().then(|| term.clone())?),
                Change::Round => {}
            }
        }
        Some(outcome)
    }
}

impl History {
    /// None unless the step is linear in the state if its axes have these roles.
    pub fn of(editor: &mut Editor, update: &Update, roles: &Roles) -> Option<Self> {
        let [heads, keys, values] = [&roles.heads, &roles.keys, &roles.values].map(|axes| elements(axes));
        let (sides, readings, symbols) = (Sides { heads, keys, values }, Vec::new(), HashMap::new());
        let mut follower = Follower { editor, update, roles, sides, readings, symbols };
        let (mut next, mut wanted) = (None, vec![Vec::new(); update.wanted.len()]);
        for value in update.body.values.values().filter(|value| value.has_effect()) {
            match (&value.op, follower.symbol(value.args.last()?.value)?) {
                (Operation::Next(_), Symbol::State(version)) => next = Some(version),
                (&Operation::Store(at, _), Symbol::Sum(terms)) => wanted[at] = terms,
                _ => return None,
            }
            // A reading is a row of values for each head, and must be wanted as one.
            let is_row = |axis: &Axis| roles.heads.contains(axis) || roles.values.contains(axis);
            (matches!(value.op, Operation::Next(_)) || value.axes.iter().all(is_row)).then_some(())?;
        }
        let next = next.filter(|next| next.iter().all(|event| event.change != Change::Round))?;
        Some(Self { sides, readings: follower.readings, next, wanted })
    }
}

struct Follower<'a, 'e> {
    editor: &'a mut Editor<'e>,
    update: &'a Update,
    roles: &'a Roles,
    sides: Sides,
    readings: Vec<Version>,
    symbols: HashMap<ValueId, Symbol>,
}

impl Symbol {
    fn free(product: Product) -> Self {
        Self::Sum(Vec::from_iter((product.coefficient != 0.0).then_some(Term { product, reading: None })))
    }

    /// The product that it is, if the state does not affect it.
    fn as_free(&self) -> Option<Product> {
        let Self::Sum(terms) = self else { return None };
        match &terms[..] {
            [] => Some(Product::number(0.0)),
            [Term { product, reading: None }] => Some(product.clone()),
            _ => None,
        }
    }

    fn then(mut version: Version, changes: impl IntoIterator<Item = Change>) -> Self {
        version.extend(changes.into_iter().map(Event::always));
        Self::State(version)
    }

    fn times(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::State(version), other) | (other, Self::State(version)) => {
                let scale = other.as_free().filter(|scale| !scale.has(Along::Values))?;
                Some(Self::then(version, [Change::Scale(scale)]))
            }
            (Self::Sum(left), Self::Sum(right)) => {
                let terms = left.iter().flat_map(|a| right.iter().map(move |b| (a, b))).map(|(a, b)| {
                    let is_linear = a.reading.and(b.reading).is_none();
                    is_linear.then(|| Term { reading: a.reading.or(b.reading), ..a.times(&b.product) })
                });
                terms.collect::<Option<_>>().map(Self::Sum)
            }
            (Self::Writes(mut events), other) | (other, Self::Writes(mut events)) => {
                let factor = other.as_free()?;
                for event in &mut events {
                    if let Change::Write(term) = &mut event.change {
                        *term = term.times(&factor);
                    }
                }
                Some(Self::Writes(events))
            }
        }
    }

    fn negated(self) -> Option<Self> {
        self.times(Self::free(Product::number(-1.0)))
    }
}

/// What two versions share, and the rest of each.
fn parted(mut a: Version, mut b: Version) -> [Version; 3] {
    let shared = a.iter().zip(&b).take_while(|(a, b)| a == b).count();
    let rests = [a.split_off(shared), b.split_off(shared)];
    let [of_a, of_b] = rests;
    [a, of_a, of_b]
}

impl Follower<'_, '_> {
    fn symbol(&mut self, id: ValueId) -> Option<Symbol> {
        if let Some(known) = self.symbols.get(&id) {
            return Some(known.clone());
        }
        let value = &self.update.body.values[id];
        value.axes.iter().all(|axis| self.update.axes.contains(axis)).then_some(())?;
        let symbol = match &value.op {
            Operation::State(_) => Symbol::State(Version::new()),
            Operation::Constant(number) => Symbol::free(Product::number(number.get())),
            Operation::Load(origin, position) => {
                Symbol::free(self.load(loaded_value(origin)?, value, position)?)
            }
            Operation::Map(op) => {
                let args = value.arguments().map(|arg| self.symbol(arg)).collect::<Option<_>>()?;
                self.map(op, args)?
            }
            Operation::Reduce(Reduction::Sum) => self.sum_over_keys(value)?,
            _ => return None,
        };
        let length = match &symbol {
            Symbol::Sum(terms) => terms.len(),
            Symbol::State(events) | Symbol::Writes(events) => events.len(),
        };
        self.symbols.insert(id, symbol.clone());
        (length <= LONGEST).then_some(symbol)
    }

    fn load(
        &mut self,
        loaded: wavefold_ir::program::ValueId,
        value: &Value,
        position: &Position,
    ) -> Option<Product> {
        let Roles { heads, keys, values } = self.roles;
        let (along, own) = match [keys, values].map(|side| side.iter().any(|axis| value.axes.contains(axis)))
        {
            [false, false] => (Along::Nothing, &[][..]),
            [true, false] => (Along::Keys, &keys[..]),
            [false, true] => (Along::Values, &values[..]),
            [true, true] => return None,
        };
        let stride =
            |axis: &Axis| value.axes.iter().position(|it| it == axis).map_or(0, |at| position.strides[at]);
        let dimensions = heads.iter().chain(own).map(|axis| (axis.length, stride(axis))).collect();
        let layout = position.wrap.is_none().then_some(Layout { start: position.start, dimensions })?;
        Some(Product::of(along, self.editor.arranged(loaded, layout, &self.sides.shape(along))))
    }

    fn map(&mut self, op: &Op, args: Vec<Symbol>) -> Option<Symbol> {
        let mut args = args.into_iter();
        let first = args.next()?;
        match op {
            Op::Unary(Unary::Neg) => first.negated(),
            Op::Binary(Binary::Mul) => first.times(args.next()?),
            Op::Binary(Binary::Add) => self.add(first, args.next()?),
            Op::Binary(Binary::Sub) => self.add(first, args.next()?.negated()?),
            Op::Binary(Binary::Div) => {
                let sides = [&Product::number(1.0), &args.next()?.as_free()?];
                first.times(Symbol::free(self.sides.apply(self.editor, op.clone(), &sides)?))
            }
            Op::Select => self.select(&first.as_free()?, args.next()?, args.next()?),
            Op::Cast(_) => match first {
                Symbol::State(version) => Some(Symbol::then(version, [Change::Round])),
                sum => Some(sum),
            },
            _ => None,
        }
    }

    fn add(&mut self, a: Symbol, b: Symbol) -> Option<Symbol> {
        match (a, b) {
            (Symbol::State(a), Symbol::State(b)) => {
                let [shared, a, b] = parted(a, b);
                let [a, b] = [a, b].map(|events| Outcome::of(self.editor, self.sides, &events, &[]));
                let (a, b) = (a?, b?);
                let scale = Change::Scale(self.sides.sum(self.editor, &[a.scale, b.scale])?);
                let writes = a.writes.into_iter().chain(b.writes).map(Change::Write);
                Some(Symbol::then(shared, [scale].into_iter().chain(writes)))
            }
            (Symbol::State(version), Symbol::Sum(terms)) | (Symbol::Sum(terms), Symbol::State(version)) => {
                Some(Symbol::then(version, terms.into_iter().map(Change::Write)))
            }
            (Symbol::State(version), Symbol::Writes(writes))
            | (Symbol::Writes(writes), Symbol::State(version)) => {
                Some(Symbol::State([version, writes].concat()))
            }
            (a, b) => {
                // A sum of plain vectors stays one factor, so that it can scale the state.
                let both = a.as_free().zip(b.as_free());
                let vector = both.and_then(|(a, b)| self.sides.sum(self.editor, &[a, b]));
                let (Symbol::Sum(a), Symbol::Sum(b)) = (a, b) else { return None };
                Some(vector.map_or_else(|| Symbol::Sum([a, b].concat()), Symbol::free))
            }
        }
    }

    fn select(&mut self, mask: &Product, yes: Symbol, no: Symbol) -> Option<Symbol> {
        let both = yes.as_free().zip(no.as_free());
        let vector = both.and_then(|(yes, no)| self.sides.apply(self.editor, Op::Select, &[mask, &yes, &no]));
        if let Some(vector) = vector {
            return Some(Symbol::free(vector));
        }
        (mask.along()? == Along::Nothing).then_some(())?;
        let mask = self.sides.compute(self.editor, mask, Along::Nothing);
        let chosen = |of_yes: Vec<Event>, of_no: Vec<Event>| {
            [(of_yes, true), (of_no, false)].into_iter().flat_map(move |(events, holds)| {
                events.into_iter().map(move |mut event| {
                    event.conditions.push(Condition { mask, holds });
                    event
                })
            })
        };
        if let (Symbol::Sum(yes), Symbol::Sum(no)) = (&yes, &no) {
            let writes =
                |terms: &[Term]| terms.iter().cloned().map(Change::Write).map(Event::always).collect();
            return Some(Symbol::Writes(chosen(writes(yes), writes(no)).collect()));
        }
        let as_state = |own: &Symbol, other: &Symbol| match (own, other) {
            (Symbol::State(version), _) => Some(version.clone()),
            (Symbol::Sum(terms), Symbol::State(version)) if terms.is_empty() => {
                Some([&version[..], &[Event::always(Change::reset())]].concat())
            }
            _ => None,
        };
        let [shared, of_yes, of_no] = parted(as_state(&yes, &no)?, as_state(&no, &yes)?);
        Some(Symbol::State(shared.into_iter().chain(chosen(of_yes, of_no)).collect()))
    }

    fn sum_over_keys(&mut self, value: &Value) -> Option<Symbol> {
        let (summed, keys) = (value.mixed_axes(), &self.roles.keys);
        (summed.len() == keys.len() && summed.iter().all(|axis| keys.contains(axis))).then_some(())?;
        let mut product = self.symbol(value.args[0].value)?;
        for arg in value.arguments().skip(1) {
            product = product.times(self.symbol(arg)?)?;
        }
        Some(Symbol::Sum(match product {
            Symbol::State(version) => {
                self.readings.push(version);
                vec![Term { product: Product::number(1.0), reading: Some(self.readings.len() - 1) }]
            }
            Symbol::Sum(terms) => {
                let summed = |term: Term| Term {
                    product: self.sides.sum_over_keys(self.editor, &term.product),
                    ..term
                };
                terms.into_iter().map(summed).collect()
            }
            Symbol::Writes(_) => return None,
        }))
    }
}
