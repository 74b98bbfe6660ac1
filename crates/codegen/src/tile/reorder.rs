//! Multiplies and sums in the cheapest order, and reuses the sums that there already are.
//!
//! ```text
//! m[j, k] = a[j] * b[k]                          u[i] = sum of S[i, j] * a[j]
//! y[i, k] = sum of S[i, j] * m[j, k]       =>    y[i, k] = u[i] * b[k]
//! ```

use std::collections::HashSet;

use wavefold_ir::{Arena, Binary, Op, Reduction};

use super::body::{Axis, Body, Operation, Use, Value, ValueId, axes_of, elements};

/// Every order of this many factors is tried.
const MOST_FACTORS: usize = 4;

pub(super) fn reorder(body: &Body) -> Body {
    let users = body.users();
    let mut reorderer = Reorderer { body: Body::default(), paid: HashSet::new(), unused_name: 0 };
    let mut new: Arena<ValueId, Use> = Arena::default();
    for (id, value) in body.values.iter() {
        let args = value.args.iter().map(|arg| {
            let Use { value: new_id, axes } = &new[arg.value];
            Use { value: *new_id, axes: bound(axes, &body.values[arg.value].axes, &arg.axes) }
        });
        let mut op = value.op.clone();
        if let Operation::Move { units, .. } = &mut op {
            // A product in another order may list its axes in another order.
            let source = value.args[0].value;
            *units = bound(&new[source].axes, &body.values[source].axes, units);
        }
        let mut made = reorderer.body.add(Value { op, args: args.collect(), ..value.clone() });
        if is_product(value) && is_needed_as_such(body, value, &users[id]) {
            made = reorderer.cheapest(made);
            reorderer.paid.extend(reorderer.unpaid(made.value));
        }
        if is_accumulation(body, &users, id) {
            made = reorderer.term_by_term(&made, |term| {
                let old = new.iter().rev().find(|(_, it)| it.value == term);
                old.is_some_and(|(old, _)| users[old].len() == 1)
            });
        }
        reorderer.body.name(made.value, body.names.get(&id));
        new.push(made);
    }
    reorderer.body.pruned()
}

fn is_product(value: &Value) -> bool {
    value.dtype.is_float()
        && matches!(value.op, Operation::Map(Op::Binary(Binary::Mul)) | Operation::Reduce(Reduction::Sum))
}

fn is_addition(value: &Value) -> bool {
    value.dtype.is_float() && value.op == Operation::Map(Op::Binary(Binary::Add))
}

/// Whether a value only adds something to a matrix of state, as the gradient of a weight does.
fn is_accumulation(body: &Body, users: &Arena<ValueId, Vec<ValueId>>, id: ValueId) -> bool {
    let value = &body.values[id];
    let is_next = |&user: &ValueId| {
        let next = &body.values[user];
        matches!(next.op, Operation::Next(_)) && next.args[0].value == value.args[0].value
    };
    is_addition(value) && value.axes.len() > 1 && users[id].iter().any(is_next)
}

/// False for a product that its users may be able to do without.
fn is_needed_as_such(body: &Body, value: &Value, users: &[ValueId]) -> bool {
    let is_sum = |value: &Value| matches!(value.op, Operation::Reduce(_));
    let is_matmul = value.args.iter().all(|arg| arg.axes.len() < value.loop_axes().len());
    let is_inner_sum = matches!(users, &[user] if is_sum(&body.values[user]));
    users.iter().any(|&user| !is_product(&body.values[user])) || is_sum(value) && !is_matmul && !is_inner_sum
}

/// For some of a value's `own` axes, what a user has `given` to each of those, such as its name.
fn bound<T: Copy>(axes: &[Axis], own: &[Axis], given: &[T]) -> Vec<T> {
    axes.iter().map(|axis| given[own.iter().position(|it| it == axis).expect("it is one of them")]).collect()
}

struct Reorderer {
    body: Body,
    /// The products that will be computed in any case.
    paid: HashSet<ValueId>,
    unused_name: usize,
}

impl Reorderer {
    /// `state + (a + b)` as `(state + a) + b`, which needs no registers for the inner sum.
    fn term_by_term(&mut self, sum: &Use, is_used_once: impl Fn(ValueId) -> bool) -> Use {
        let (mut waiting, mut terms) = (self.factors(sum), Vec::new());
        let (state, dtype) = (waiting.remove(0), self.body.values[sum.value].dtype);
        while let Some(term) = waiting.pop() {
            if is_addition(&self.body.values[term.value])
                && term.axes.len() == sum.axes.len()
                && is_used_once(term.value)
            {
                waiting.extend(self.factors(&term));
            } else {
                terms.push(term);
            }
        }
        terms.sort();
        terms
            .into_iter()
            .fold(state, |total, term| self.body.map(Op::Binary(Binary::Add), vec![total, term], dtype))
    }

    fn cheapest(&mut self, written: Use) -> Use {
        // Vectors have too little to gain for their rounding to change.
        if self.unpaid(written.value).iter().all(|&it| self.body.values[it].loop_axes().len() < 2) {
            return written;
        }
        self.unused_name = written.axes.iter().map(|axis| axis.name + 1).max().unwrap_or(0);
        let mut factors = self.factors(&written);
        let mut ways = vec![written.clone()];
        while let Some(at) = self.next_to_open(&factors) {
            let opened = factors.remove(at);
            factors.extend(self.factors(&opened));
            ways.extend(self.orders(&factors, &written.axes));
        }
        ways.into_iter().min_by_key(|way| self.cost(way.value)).expect("it has the written way")
    }

    /// The largest factor that is itself a product.
    fn next_to_open(&self, factors: &[Use]) -> Option<usize> {
        let can_open = |at: &usize| {
            let (id, value) = (factors[*at].value, &self.body.values[factors[*at].value]);
            // What is squared has often been scaled to keep its squares in range.
            let is_squared = factors.iter().filter(|&it| *it == factors[*at]).count() > 1;
            is_product(value)
                && !is_squared
                && factors.len() + value.args.len() <= MOST_FACTORS + 1
                && (matches!(value.op, Operation::Map(_)) || !self.paid.contains(&id))
        };
        let size = |at: &usize| elements(&self.body.values[factors[*at].value].loop_axes());
        (0..factors.len()).filter(can_open).max_by_key(size)
    }

    /// The arguments of a value, with new names for the axes that it sums over.
    fn factors(&mut self, product: &Use) -> Vec<Use> {
        let (value, first) = (&self.body.values[product.value], self.unused_name);
        self.unused_name += value.loop_axes().len();
        let rename = |axis: Axis| match value.axes.iter().position(|&own| own == axis) {
            Some(at) => product.axes[at],
            None => Axis { name: first + axis.name, ..axis },
        };
        value.renamed(rename).args
    }

    /// The product of some factors in each order, summed as early as possible over the axes that are not `kept`.
    fn orders(&mut self, factors: &[Use], kept: &[Axis]) -> Vec<Use> {
        if factors.len() <= 2 {
            return vec![self.body.reduce(Reduction::Sum, factors.into(), kept)];
        }
        // Of equal costs the first wins, and a sum of the largest factors is the likeliest to be wanted again.
        let mut factors = factors.to_vec();
        factors.sort_by_key(|factor| std::cmp::Reverse(elements(&factor.axes)));
        let mut ways = Vec::new();
        for second in 1..factors.len() {
            for first in 0..second {
                let mut rest = factors.clone();
                let pair = vec![rest.remove(second), rest.remove(first)];
                rest.push(self.body.reduce(Reduction::Sum, pair, &[kept, &axes_of(&rest)].concat()));
                ways.extend(self.orders(&rest, kept));
            }
        }
        ways
    }

    /// The products that only this value would need.
    fn unpaid(&self, root: ValueId) -> Vec<ValueId> {
        let (mut found, mut waiting) = (Vec::new(), vec![root]);
        while let Some(id) = waiting.pop() {
            if is_product(&self.body.values[id]) && !self.paid.contains(&id) && !found.contains(&id) {
                found.push(id);
                waiting.extend(self.body.values[id].arguments());
            }
        }
        found
    }

    fn cost(&self, root: ValueId) -> usize {
        let each = self.unpaid(root).into_iter().map(|id| elements(&self.body.values[id].loop_axes()));
        each.fold(0, usize::saturating_add)
    }
}
