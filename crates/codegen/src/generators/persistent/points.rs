//! Chooses the points of each value's loop, and the variable along which neighbouring threads go.
//!
//! A large elementwise value takes the points of a reduction that it has an argument in common with. The two can then
//! share a loop, which loads that argument once:
//!
//! ```text
//! d[l, h] = ...
//! dq[h] = sum over l of d[l, h]            =>   for h, for l: { d = ...; dq += d; keys_grad[l, h] += d }
//! next keys_grad = keys_grad + d
//! ```

use std::collections::HashSet;

use wavefold_ir::nests::{Cell, NodeId};
use wavefold_ir::{Arena, Op};

use super::index::{Index, Variable};
use super::operations::{Element, Form, Space, arguments, is_reshape};
use super::products::Product;
use super::threads::WARP;

/// How many elements are followed from a reduction towards its arrays.
const MOST_FOLLOWED: usize = 64;
/// A smaller value gains more from a loop that has a thread for each element.
const LEAST_JOINED: usize = 2048;

/// The loop that computes a value.
#[derive(Clone, PartialEq)]
pub(super) struct Points {
    pub space: Space,
    /// What neighbouring threads differ in.
    pub fastest: Variable,
    /// The element that a point computes, or contributes to.
    pub element: Index,
}

impl Points {
    pub fn of(space: Space, fastest: Variable) -> Self {
        Self { space, fastest, element: space.element() }
    }

    /// Whether each point gives an element of its own, rather than a term.
    pub fn is_pointwise(&self) -> bool {
        self.space.form == Form::Map || self.space.form == Form::Reduce && self.element != self.space.output()
    }

    /// Whether two loops can be one.
    pub fn are_like(&self, other: &Self) -> bool {
        (self.space, &self.fastest) == (other.space, &other.fastest)
    }

    /// The element that a point writes.
    pub fn written(&self) -> Index {
        let Space { form, terms, .. } = self.space;
        match form {
            Form::Sort => self.element.divided(terms).0 * terms + Index::of(Variable::Rank, terms),
            _ => self.element.clone(),
        }
    }
}

pub(super) fn of_each_value(cell: &Cell, products: &[Product]) -> Arena<NodeId, Points> {
    let is_product = |id: NodeId| products.iter().any(|product| product.node == id);
    let space =
        |id: NodeId| if is_product(id) { Space::map(cell[id].shape.elements()) } else { Space::of(cell, id) };
    let is_array = |id: NodeId| {
        cell[id].memory().is_some()
            || is_product(id)
            || space(id).form != Form::Map
            || cell[id].op() == Some(&Op::Concat)
    };
    let (mut all, mut joined) = (Arena::default(), cell.map(|_| None));
    for id in cell.ids() {
        let space = space(id);
        let followed = if space.form == Form::Reduce { followed(cell, id, is_array) } else { Vec::new() };
        let scattered = |variable: &Variable| {
            let apart = followed.iter().filter(|it| is_array(it.node) && it.index.stride_along(variable) > 1);
            apart.map(|it| cell[it.node].shape.elements()).sum::<usize>()
        };
        let fastest = match space.form {
            Form::Map | Form::Sort => Variable::Output,
            Form::RunningSum { .. } => Variable::Term,
            Form::Reduce => {
                [Variable::Term, Variable::Output].into_iter().min_by_key(scattered).expect("there are two")
            }
        };
        let count = space.outputs * space.terms;
        for Element { node, index } in
            followed.into_iter().filter(|_| count >= LEAST_JOINED && space.outputs >= WARP)
        {
            if cell[node].shape.elements() == count
                && index.is_permutation(count)
                && index.stride_along(&fastest) == 1
            {
                joined[node].get_or_insert(Points { space, fastest: fastest.clone(), element: index });
            }
        }
        all.push(Points::of(space, fastest));
    }
    for (id, node) in cell.iter() {
        let keeps_places = node.op().is_some_and(Op::is_elementwise) || is_reshape(cell, id);
        let alike = node
            .args()
            .iter()
            .filter(|&&arg| keeps_places && cell[arg].shape.elements() == node.shape.elements());
        joined[id] = joined[id].clone().or(alike.into_iter().find_map(|&arg| joined[arg].clone()));
        if let Some(points) = joined[id].clone().filter(|_| space(id).form == Form::Map) {
            all[id] = points;
        }
    }
    all
}

/// The elements that one term of a reduction is computed from, as far as arrays.
fn followed(cell: &Cell, id: NodeId, is_array: impl Fn(NodeId) -> bool) -> Vec<Element> {
    let mut waiting = arguments(cell, &Element { node: id, index: Space::of(cell, id).element() });
    let (mut seen, mut found) = (HashSet::new(), Vec::new());
    while let Some(element) = waiting.pop().filter(|_| found.len() < MOST_FOLLOWED) {
        if seen.insert(element.clone()) {
            waiting.extend(if is_array(element.node) { Vec::new() } else { arguments(cell, &element) });
            found.push(element);
        }
    }
    found
}
