//! Finds the sums that need not be finished within a step, and so the axes along which nothing mixes.
//!
//! If all that follows from a sum is linear in it, up to the stores, then each holder of a part of its axis can go on
//! with its own *partial* sum, even in a state. The parts are added once, on their way to memory.
//!
//! ```text
//! dk[k] = sum over v of dS[k, v] * delta[v]          partial over v
//! store dk[k] * beta                                 partial over v, so v is independent
//! ```
//!
//! An infinite factor would make parts of both signs into NaN, where their sum gives an infinity. So a factor must be
//! provably finite, except in a backward pass, whose gradient is of no use in either case.

use std::collections::BTreeSet;

use wavefold_ir::{Arena, Binary, Op, Reduction, Unary};

use super::body::{Axis, Body, Operation, Value, ValueId};
use super::bounds::{Bounds, bounds};
use super::step::{Step, Target};

pub(crate) struct Partials {
    /// The axes over whose holders each value is still to be summed.
    pub over: Arena<ValueId, Vec<Axis>>,
    /// Whether the holders of each axis need nothing from each other, and so may be different blocks.
    pub is_independent: Vec<bool>,
}

impl Partials {
    pub fn new(step: &Step, body: &Body, axes: &[Axis]) -> Self {
        let (mut users, mut mixing) = (body.users(), vec![Vec::new(); axes.len()]);
        for (id, value) in body.values.iter() {
            value.mixed_axes().into_iter().for_each(|axis| mixing[axis.name].push(id));
            if let Operation::Next(_) = value.op {
                users[id].push(value.args[0].value);
            }
        }
        let tails = Tails { step, body, users, bounds: bounds(body) };
        let (mut over, mut is_independent) = (body.values.map(|_| Vec::new()), Vec::new());
        for &axis in axes {
            let mut partial = BTreeSet::new();
            let mut defer = |&id: &ValueId| {
                let value = &body.values[id];
                let is_sum = value.op == Operation::Reduce(Reduction::Sum) && value.dtype.is_float();
                let grown = is_sum.then(|| tails.with_all_after(axis, &partial, id)).flatten();
                grown.map(|grown| partial = grown).is_some()
            };
            let deferred = mixing[axis.name].iter().filter(|id| defer(id)).count();
            is_independent.push(deferred == mixing[axis.name].len());
            partial.into_iter().for_each(|id| over[id].push(axis));
        }
        Self { over, is_independent }
    }
}

/// What follows from sums.
struct Tails<'a> {
    step: &'a Step,
    body: &'a Body,
    /// A state counts as a user of its next value.
    users: Arena<ValueId, Vec<ValueId>>,
    bounds: Arena<ValueId, Bounds>,
}

impl Tails<'_> {
    /// The `partial` values, with a sum and all that follows from it. None if any of those needs the whole sum.
    fn with_all_after(
        &self,
        axis: Axis,
        partial: &BTreeSet<ValueId>,
        sum: ValueId,
    ) -> Option<BTreeSet<ValueId>> {
        let (mut partial, mut waiting) = (partial.clone(), vec![sum]);
        partial.insert(sum);
        while let Some(id) = waiting.pop() {
            for &user in &self.users[id] {
                let value = &self.body.values[user];
                let has_axis =
                    value.axes.contains(&axis) || value.args.iter().any(|arg| arg.axes.contains(&axis));
                (!has_axis && self.is_linear(value, &partial)).then_some(())?;
                waiting.extend(partial.insert(user).then_some(user));
            }
        }
        Some(partial)
    }

    /// Whether it is the sum of what it gives for each part of some arguments, if the first part alone gets its other terms.
    fn is_linear(&self, value: &Value, partial: &BTreeSet<ValueId>) -> bool {
        let whole = Vec::from_iter(value.arguments().filter(|arg| !partial.contains(arg)));
        let is_whole = |at: usize| whole.contains(&value.args[at].value);
        // A gradient that would be infinite may be NaN. Backward passes need their independent axes more.
        let are_safe =
            |test: fn(Bounds) -> bool| self.step.is_backward || whole.iter().all(|&it| test(self.bounds[it]));
        match &value.op {
            Operation::Map(Op::Unary(Unary::Neg) | Op::Binary(Binary::Add | Binary::Sub)) => true,
            Operation::Map(Op::Binary(Binary::Mul)) | Operation::Reduce(Reduction::Sum) => {
                whole.len() + 1 == value.args.len() && are_safe(Bounds::is_finite)
            }
            Operation::Map(Op::Binary(Binary::Div)) => is_whole(1) && are_safe(Bounds::excludes_zero),
            Operation::Map(Op::Select) => is_whole(0),
            Operation::Move { .. } | Operation::Next(_) | Operation::State(_) => true,
            Operation::Store(store, _) => matches!(self.step.stores[*store].target, Target::Buffer { .. }),
            _ => false,
        }
    }
}

impl Value {
    /// Whether an argument is added to the others or stands in for them, so that only one holder may count it whole.
    pub fn is_term(&self, position: usize) -> bool {
        match self.op {
            Operation::Map(Op::Binary(Binary::Add | Binary::Sub)) | Operation::State(_) => true,
            Operation::Map(Op::Select) | Operation::Next(_) => position > 0,
            _ => false,
        }
    }
}
