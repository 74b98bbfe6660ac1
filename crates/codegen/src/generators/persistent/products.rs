//! Finds the matmuls that are spread over the whole GPU, and joins those that are only added to each other.
//!
//! ```text
//! g = x @ W + h @ U        =>        g = concat(x, h) @ (W above U)
//! ```
//!
//! The result then crosses the GPU once rather than twice.

use std::collections::BTreeMap;

use wavefold_ir::nests::{Cell, NodeId, NodeKind, Source};
use wavefold_ir::{Arena, Binary, DType, Op};

use super::operations::{Inset, matrix};
use crate::tile::{Origin, Step};

/// A narrower matrix would leave most of the tensor cores' sums unused.
const FEWEST_COLUMNS: usize = 8;
/// Rows of operands start at a multiple of this many numbers.
const OCTET: usize = 8;

/// A matmul by a matrix that all rows and steps share.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Product {
    pub node: NodeId,
    pub factors: Vec<Factors>,
    /// The rows of the operand that each row of the batch has.
    pub rows: usize,
    /// The diagonal blocks of the matrix, and the columns of each.
    pub heads: usize,
    pub columns: usize,
}

/// One of the matmuls that a product is the sum of.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Factors {
    pub operand: NodeId,
    pub matrix: Source,
    pub depth: usize,
}

/// Some columns of a matmul, and the sum that is their only use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Summed {
    start: usize,
    sum: NodeId,
}

impl Product {
    /// The length of its sums.
    pub fn terms(&self) -> usize {
        self.factors.iter().map(|it| it.depth).sum()
    }

    /// The same with the padding of an operand's rows.
    pub fn depth(&self) -> usize {
        self.terms().next_multiple_of(OCTET)
    }

    pub fn weights(&self) -> usize {
        self.heads * self.depth() * self.columns
    }

    /// Each operand, with where it lies in the joined one.
    pub fn operands(&self) -> impl Iterator<Item = (NodeId, Inset)> + '_ {
        self.factors.iter().scan(0, |start, &Factors { operand, depth, .. }| {
            *start += depth;
            Some((operand, Inset { width: depth, pitch: self.depth(), start: *start - depth }))
        })
    }
}

/// The products that `is_worth` admits. The step's cell no longer uses the matmuls that were joined to another.
pub(super) fn spread(step: &mut Step, is_worth: impl Fn(&Product) -> bool) -> Vec<Product> {
    let (users, mut groups) = (users(step), BTreeMap::<_, Vec<Product>>::new());
    for product in step.cell.ids().filter_map(|id| shared_matmul(step, id)) {
        let sums = sums(&step.cell, &users, product.node);
        groups.entry((sums, product.heads, product.columns)).or_default().push(product);
    }
    let (mut products, mut is_absorbed) = (Vec::new(), step.cell.map(|_| false));
    for group in groups.into_values() {
        let factors = group.iter().flat_map(|it| it.factors.clone()).collect();
        // The last comes after all the operands.
        let (last, earlier) = group.split_last().expect("a group has members");
        let joined = Product { factors, ..last.clone() };
        if is_worth(&joined) {
            earlier.iter().for_each(|it| is_absorbed[it.node] = true);
            products.push(joined);
        }
    }
    drop_terms(&mut step.cell, is_absorbed);
    products
}

fn shared_matmul(step: &Step, id: NodeId) -> Option<Product> {
    let node = &step.cell[id];
    (node.op() == Some(&Op::MatMul) && node.dtype == DType::F32).then_some(())?;
    let ([heads, depth, columns], source) = (matrix(&step.cell, id), step.cell[node.args()[1]].source()?);
    let is_shared = !step.varies_in_time(source) && !step.varies_by_row(&Origin::Source(source.clone()));
    (is_shared && columns >= FEWEST_COLUMNS).then(|| Product {
        node: id,
        factors: vec![Factors { operand: node.args()[0], matrix: source.clone(), depth }],
        rows: node.shape.rows(),
        heads,
        columns,
    })
}

/// The uses of each value: by another, or by a store or a state.
fn users(step: &Step) -> Arena<NodeId, Vec<Option<NodeId>>> {
    let mut users = step.cell.map(|_| Vec::new());
    step.cell.iter().for_each(|(id, node)| node.args().iter().for_each(|&arg| users[arg].push(Some(id))));
    let kept = step.stores.iter().map(|it| it.value).chain(step.states.iter().map(|it| it.next));
    kept.for_each(|value| users[value].push(None));
    users
}

/// All uses of a matmul. Two that have the same can be added before those.
fn sums(cell: &Cell, users: &Arena<NodeId, Vec<Option<NodeId>>>, matmul: NodeId) -> Vec<Summed> {
    let is_sum = |id: NodeId| {
        cell[id].op() == Some(&Op::Binary(Binary::Add))
            && cell[id].args().iter().all(|&arg| cell[arg].shape == cell[id].shape)
    };
    let last_sum = |mut value: NodeId| {
        while let [Some(user)] = users[value][..]
            && is_sum(user)
        {
            value = user;
        }
        value
    };
    let of_slice = |user: &Option<NodeId>| match cell[(*user)?].op()? {
        &Op::Slice { start, .. } => Some(Summed { start, sum: last_sum((*user)?) }),
        _ => None,
    };
    let sliced: Option<Vec<_>> = users[matmul].iter().map(of_slice).collect();
    let mut sums =
        sliced.filter(|it| !it.is_empty()).unwrap_or(vec![Summed { start: 0, sum: last_sum(matmul) }]);
    sums.sort();
    sums
}

/// Makes each sum with an absorbed term a view of its other term.
fn drop_terms(cell: &mut Cell, mut is_absorbed: Arena<NodeId, bool>) {
    for (id, node) in cell.iter_mut() {
        let kept = Vec::from_iter(node.args().iter().copied().filter(|&arg| !is_absorbed[arg]));
        if kept.len() < node.args().len() {
            is_absorbed[id] = kept.is_empty();
            if !kept.is_empty() {
                node.kind = NodeKind::Op(Op::Slice { start: 0, width: node.shape.width() }, kept);
            }
        }
    }
}
