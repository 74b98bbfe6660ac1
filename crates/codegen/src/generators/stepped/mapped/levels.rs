//! Chooses the values that pass through memory, and finds the first launch that can compute each value: its *level*.
//!
//! A matmul needs its operands in memory, or views of what is. Everything else is computed again by each launch that
//! needs it, unless that would repeat a matmul, a reduction or a long formula.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::{Arena, Binary, Layout, Op, Unary};

use crate::mapped::{Form, is_view};

/// The operations that are computed again rather than stored: by a later launch, for each of several views, and for each
/// element that a broadcast spreads them to.
const MOST_REPEATED: usize = 32;
const MOST_OVERLAPPED: usize = 16;
const MOST_SPREAD: usize = 64;
/// Views of views could double a formula again and again.
const LONGEST_FORMULA: usize = 1024;
/// The places that one element of a view may come from.
const MOST_PLACES: usize = 8;

#[derive(Clone, Copy, Default)]
struct Facts {
    level: usize,
    /// The operations that one element takes at that level.
    cost: usize,
    /// Whether those include the result of a matmul or a reduction of that level.
    has_total: bool,
    /// For a view, the places that an element may come from.
    places: usize,
    /// Whether its rows, and not its columns, are neighbours in the memory that it comes from.
    is_across: bool,
}

pub(super) struct Levels<'n> {
    nest: &'n Nest,
    facts: Arena<NodeId, Facts>,
    pub stored: BTreeSet<NodeId>,
    /// The stored values that their own launch does not go on to use.
    apart: BTreeSet<NodeId>,
    /// For each computed value, the slices of it that are stored in its place.
    slices: BTreeMap<NodeId, BTreeSet<NodeId>>,
}

/// The value that has the same elements in the same order, and is no reshape.
pub(super) fn unshaped(nest: &Nest, id: NodeId) -> NodeId {
    let node = &nest.cell[id];
    match (node.op(), node.args()) {
        (Some(Op::Rearrange(layout)), &[arg]) if layout.takes_same(&Layout::dense(&nest.cell[arg].shape)) => {
            unshaped(nest, arg)
        }
        _ => id,
    }
}

impl<'n> Levels<'n> {
    /// The `written` values are in memory anyway. Those that are `apart` could not be computed with their users.
    pub fn new(nest: &'n Nest, written: BTreeSet<NodeId>, apart: &BTreeSet<NodeId>) -> Self {
        let (facts, slices) = Default::default();
        let mut levels = Self { nest, facts, stored: &written | apart, apart: apart.clone(), slices };
        let viewed = viewed_elements(nest);
        for id in nest.cell.ids() {
            let facts = levels.facts_of(id, &viewed);
            levels.facts.push(facts);
            if facts.places > MOST_PLACES {
                levels.stored.insert(id);
                levels.apart.insert(id);
            }
        }
        for (whole, slices) in std::mem::take(&mut levels.slices) {
            let elements: usize = slices.iter().map(|&slice| nest.cell[slice].shape.elements()).sum();
            if levels.stored.contains(&whole) || elements >= nest.cell[whole].shape.elements() {
                levels.stored.retain(|it| !slices.contains(it));
                levels.stored.insert(whole);
            }
        }
        levels
    }

    pub fn level(&self, id: NodeId) -> usize {
        self.facts[id].level
    }

    pub fn is_across(&self, id: NodeId) -> bool {
        self.facts[id].is_across
    }

    fn facts_of(&mut self, id: NodeId, viewed: &Arena<NodeId, usize>) -> Facts {
        let (nest, node) = (self.nest, &self.nest.cell[id]);
        let form = Form::of(nest, id);
        let mut level = 0;
        for (position, &arg) in node.args().iter().enumerate() {
            let Facts { cost, has_total, .. } = self.facts[arg];
            let needs_memory = match (node.op(), form) {
                (Some(Op::MatMul), _) => true,
                (_, Some((Form::Team, _))) => has_total || cost > MOST_OVERLAPPED,
                (Some(Op::Gather), _) => has_total || position == 0,
                _ => is_view(node) && cost > MOST_OVERLAPPED && viewed[arg] > nest.cell[arg].shape.elements(),
            };
            let is_spread =
                cost > MOST_SPREAD && node.shape.elements() >= 4 * nest.cell[arg].shape.elements();
            let copies =
                if let Some((Form::SpeltOut, terms)) = form { terms } else { usize::from(is_view(node)) };
            let is_too_long = cost.saturating_mul(copies) > LONGEST_FORMULA;
            let is_tied = form.is_some() && is_compared_with(nest, id, arg);
            let first = if needs_memory || is_spread || is_too_long || is_tied {
                self.put_in_memory(arg)
            } else {
                self.level(arg)
            };
            level = level.max(first).max(self.level(arg) + usize::from(self.apart.contains(&arg)));
        }
        let mut facts = Facts { level, places: usize::from(node.source().is_some()), ..Facts::default() };
        for &arg in node.args() {
            let own = self.facts[arg];
            if own.level < level && (own.has_total || own.cost > MOST_REPEATED) {
                self.put_in_memory(self.before_constants(arg));
            }
            if self.in_memory_from(arg).is_none_or(|first| first > level) {
                facts.cost = facts.cost.saturating_add(own.cost);
                facts.has_total |= own.has_total && own.level == level;
            }
            if is_view(node) {
                facts.places +=
                    if self.apart.contains(&arg) || !is_view(&nest.cell[arg]) { 1 } else { own.places };
                facts.places -= usize::from(matches!(nest.cell[arg].op(), Some(Op::Constant(..))));
            }
        }
        facts.is_across = self.across(id);
        match form {
            Some((Form::SpeltOut, terms)) => Facts { cost: (facts.cost + 1).saturating_mul(terms), ..facts },
            Some(_) => Facts { cost: 1, has_total: true, ..facts },
            None => Facts {
                cost: facts.cost.saturating_add(node.op().is_some_and(Op::is_elementwise).into()),
                ..facts
            },
        }
    }

    fn across(&self, id: NodeId) -> bool {
        let node = &self.nest.cell[id];
        match (node.op(), node.args()) {
            (Some(Op::Rearrange(layout)), &[arg]) => self.is_across(arg) != is_transposing(layout),
            (Some(Op::MatMul | Op::Slice { .. } | Op::Gather | Op::Scatter { .. }), &[arg, ..]) => {
                self.is_across(arg)
            }
            (Some(op), args) if op.is_elementwise() => {
                args.iter().any(|&arg| self.is_across(arg) && self.nest.cell[arg].shape == node.shape)
            }
            _ => false,
        }
    }

    /// The first level at which a value is in memory, or a view of values that are.
    fn in_memory_from(&self, id: NodeId) -> Option<usize> {
        let node = &self.nest.cell[id];
        let as_view = match node.op() {
            None | Some(Op::Constant(..)) => Some(0),
            _ if self.apart.contains(&id) || !is_view(node) => None,
            _ => self
                .viewed(id)
                .iter()
                .try_fold(self.level(id), |first, &arg| Some(first.max(self.in_memory_from(arg)?))),
        };
        as_view.into_iter().chain(self.stored.contains(&id).then(|| self.level(id) + 1)).min()
    }

    fn viewed(&self, id: NodeId) -> &'n [NodeId] {
        let node = &self.nest.cell[id];
        if node.op() == Some(&Op::Gather) { &node.args()[..1] } else { node.args() }
    }

    /// Stores the least that makes a value a view of memory, and returns from which level on it is.
    fn put_in_memory(&mut self, value: NodeId) -> usize {
        let (nest, mut id, mut slice) = (self.nest, value, None);
        while self.in_memory_from(id).is_none() {
            match (nest.cell[id].op(), nest.cell[id].args()) {
                (Some(Op::Rearrange(_) | Op::Slice { .. }), &[arg]) => {
                    let is_smaller = nest.cell[id].shape.elements() < nest.cell[arg].shape.elements();
                    (slice, id) = (if is_smaller { Some(id) } else { slice }, arg);
                }
                (Some(Op::Concat | Op::Gather), _) => {
                    self.viewed(id).iter().for_each(|&arg| _ = self.put_in_memory(arg))
                }
                _ => {
                    self.stored.insert(slice.unwrap_or(id));
                    self.slices.entry(id).or_default().extend(slice);
                    break;
                }
            }
        }
        self.in_memory_from(value).expect("it has just been put there")
    }

    /// What a value follows from by plain arithmetic with constants, as `1 - u` does from `u`. That may be stored anyway.
    fn before_constants(&self, id: NodeId) -> NodeId {
        let node = &self.nest.cell[id];
        let is_plain = matches!(
            node.op(),
            Some(Op::Unary(Unary::Neg) | Op::Binary(Binary::Add | Binary::Sub | Binary::Mul))
        );
        let varying =
            node.args().iter().filter(|&&arg| !matches!(self.nest.cell[arg].op(), Some(Op::Constant(..))));
        match Vec::from_iter(varying)[..] {
            [&arg] if is_plain && !self.stored.contains(&id) && self.facts[arg].has_total => {
                self.before_constants(arg)
            }
            _ => id,
        }
    }
}

/// How many elements the views of each value take from it in all, not counting those that a broadcast repeats.
fn viewed_elements(nest: &Nest) -> Arena<NodeId, usize> {
    let mut counts = nest.cell.map(|_| 0);
    for (id, node) in nest.cell.iter().filter(|&(id, _)| unshaped(nest, id) == id) {
        let taken = match node.op() {
            Some(Op::Rearrange(layout)) => {
                layout.dimensions.iter().filter(|(_, stride)| *stride > 0).map(|(length, _)| length).product()
            }
            Some(Op::Slice { .. }) => node.shape.elements(),
            _ => continue,
        };
        counts[unshaped(nest, nest.cell[id].args()[0])] += taken;
    }
    nest.cell.ids().map(|id| counts[unshaped(nest, id)]).collect()
}

/// Whether it puts neighbours, or nearly so, into different rows.
fn is_transposing(layout: &Layout) -> bool {
    const NEAR: usize = 4;
    let strides =
        Vec::from_iter(layout.dimensions.iter().filter(|(length, _)| *length > 1).map(|(_, stride)| *stride));
    strides.windows(2).any(|pair| (1..=NEAR).contains(&pair[0]) && pair[1] > pair[0])
}

/// Whether a row is tested for being equal to its reduction. Two kernels may round it differently, and then no element is.
fn is_compared_with(nest: &Nest, reduction: NodeId, row: NodeId) -> bool {
    let mut tests = nest.cell.values().filter(|node| node.op() == Some(&Op::Binary(Binary::Equal)));
    nest.cell[row].dtype.is_float()
        && tests.any(|test| test.args().contains(&reduction) && test.args().contains(&row))
}
