//! Gives axes that meet one name. Where a value would then have one name twice, an argument is moved instead.
//!
//! ```text
//! z[i, j] = alpha[i] + w[i, j]                 moved[a] = move alpha[b]
//! next alpha[j] = max of z[i, j]         =>    z[a, b] = moved[a] + w[a, b]
//!                                              next alpha[b] = max of z[a, b]
//! ```
//!
//! Large values meet first, so that it is the small ones that move. Fragment axes lie in one of two places, so
//! they also stay apart where joining them would call for a third.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use wavefold_ir::Arena;

use super::body::{Axis, Body, MatMul, Operation, Position, Use, Value, ValueId, axes_of, elements};
use super::matmuls::two_colours;

/// The body in which every argument has its own axes, and those axes by their names.
pub(super) fn unify(body: &Body) -> (Body, Vec<Axis>) {
    let mut classes = Classes::new(body);
    let mut uses = Vec::from_iter(
        body.values.iter().flat_map(|(id, value)| (0..value.args.len()).map(move |at| (id, at))),
    );
    uses.sort_by_cached_key(|&(id, at)| {
        let (user, arg) = (&body.values[id], &body.values[id].args[at]);
        let is_own_state = matches!(user.op, Operation::Next(_)) && at == 0;
        let repeats = arg.axes.len() < user.loop_axes().len();
        (!is_own_state, body.values[arg.value].is_free_to_repeat(), Reverse(elements(&arg.axes)), repeats)
    });
    for &(id, at) in &uses {
        let arg = &body.values[id].args[at];
        for (&given, &own) in arg.axes.iter().zip(&body.values[arg.value].axes) {
            classes.try_to_join(classes.of(id, given), classes.of(arg.value, own));
        }
    }
    // An operand that shares an axis with its matmul can be divided along that.
    for (id, at) in uses {
        let value = &body.values[id];
        if let Operation::MatMul(MatMul { sides, .. }) = &value.op {
            let (outer, result) = (value.args[at].axes[sides[at].outer], value.axes[sides[at].result]);
            classes.try_to_join(classes.of(id, outer), classes.of(id, result));
        }
    }

    let (mut unified, mut new_ids) = (Body::default(), Arena::<ValueId, ValueId>::default());
    for (id, value) in body.values.iter() {
        let mut value = classes.renamed(id, value);
        value.args.iter_mut().for_each(|arg| *arg = with_axes(&mut unified, new_ids[arg.value], &arg.axes));
        let new_id = unified.insert(value);
        unified.name(new_id, body.names.get(&id));
        new_ids.push(new_id);
    }
    numbered(unified.pruned())
}

/// A value under these names for its axes.
fn with_axes(body: &mut Body, id: ValueId, axes: &[Axis]) -> Use {
    let source = body.values[id].clone();
    let value = if source.axes == axes || source.is_free_to_repeat() {
        Value { axes: axes.into(), ..source }
    } else {
        let (mut unit, mut units) = (1, vec![None; axes.len()]);
        for at in (0..axes.len()).rev().filter(|&at| axes[at] != source.axes[at]) {
            (units[at], unit) = (Some(unit), unit * axes[at].length);
        }
        let position =
            Position { strides: units.iter().map(|it| it.unwrap_or(0)).collect(), ..Position::default() };
        let args = vec![Use { value: id, axes: source.axes }];
        Value { op: Operation::Move { position, units }, args, axes: axes.into(), dtype: source.dtype }
    };
    Use { value: body.insert(value), axes: axes.into() }
}

/// With axes that are named from 0 up.
fn numbered(mut body: Body) -> (Body, Vec<Axis>) {
    let (mut axes, mut names) = (Vec::new(), HashMap::new());
    for value in body.values.values_mut() {
        *value = value.renamed(|axis| {
            *names.entry(axis).or_insert_with(|| *axes.push_mut(Axis { name: axes.len(), ..axis }))
        });
    }
    (body, axes)
}

/// Sets of the values' own axes.
struct Classes {
    /// Where each value's axes begin among all.
    first: Arena<ValueId, usize>,
    parents: Vec<usize>,
    /// For the root of each set, the values that loop over it.
    loops: Vec<BTreeSet<ValueId>>,
    /// The roots of the sets that have a fragment axis.
    fragments: BTreeSet<usize>,
}

impl Classes {
    fn new(body: &Body) -> Self {
        let (mut first, mut loops, mut fragments) = (Arena::default(), Vec::new(), BTreeSet::new());
        for (id, value) in body.values.iter() {
            first.push(loops.len());
            fragments.extend(value.fragment_axes().iter().map(|axis| loops.len() + axis.name));
            // What a move or a matmul takes from is no loop of its own, and may well be an axis that it fills.
            let taken = if let Operation::Reduce(_) = value.op { 0 } else { value.mixed_axes().len() };
            loops.extend(value.loop_axes().iter().map(|_| BTreeSet::from([id])));
            loops.extend((0..taken).map(|_| BTreeSet::new()));
        }
        Self { first, parents: (0..loops.len()).collect(), loops, fragments }
    }

    fn of(&self, value: ValueId, axis: Axis) -> usize {
        let mut at = self.first[value] + axis.name;
        while self.parents[at] != at {
            at = self.parents[at];
        }
        at
    }

    fn renamed(&self, id: ValueId, value: &Value) -> Value {
        let joined = value.renamed(|axis| Axis { name: self.of(id, axis), ..axis });
        if joined.args.iter().all(|arg| axes_of([arg]).len() == arg.axes.len()) {
            return joined;
        }
        // A move would take from an axis that it also keeps, so it takes from a copy with axes of its own.
        let own = |axis: Axis| self.first[id] + axis.name;
        value.renamed(|axis| Axis {
            name: if value.axes.contains(&axis) { self.of(id, axis) } else { own(axis) },
            ..axis
        })
    }

    fn try_to_join(&mut self, a: usize, b: usize) {
        let (small, large) = if self.loops[a].len() < self.loops[b].len() { (a, b) } else { (b, a) };
        if a != b && self.loops[small].is_disjoint(&self.loops[large]) && self.fragments_allow(small, large) {
            if self.fragments.remove(&small) {
                self.fragments.insert(large);
            }
            let moved = std::mem::take(&mut self.loops[small]);
            self.loops[large].extend(moved);
            self.parents[small] = large;
        }
    }

    /// Whether the fragment axes can still be laid out once two sets are one.
    fn fragments_allow(&self, small: usize, large: usize) -> bool {
        if !self.fragments.contains(&small) && !self.fragments.contains(&large) {
            return true;
        }
        let others = self.fragments.iter().copied().filter(|&root| root != small && root != large);
        let shares = |a: usize, b: usize| !self.loops[a].is_disjoint(&self.loops[b]);
        let meet = |a, b| shares(a, b) || a == large && shares(small, b) || b == large && shares(a, small);
        two_colours(&Vec::from_iter(others.chain([large])), meet).is_some()
    }
}
