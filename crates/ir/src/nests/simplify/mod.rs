//! Simplifies each cell by equality saturation. What it leaves of weights alone is for `hoist` to move out.

mod language;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use egg::{CostFunction, Extractor, Id, Runner};

use self::language::{EGraph, Head, Term, add_slice};
use self::rules::Rule;
use super::{BufferId, Cell, Nest, Nests, Node, NodeId, NodeKind};
use crate::program::Label;
use crate::{Arena, Op};

/// Larger cells are left as they are, which bounds compile time.
const MOST_NODES: usize = 1000;
/// What a matmul costs before any arithmetic, in multiply-adds.
const PRODUCT_OVERHEAD: u128 = 1 << 12;

pub(super) fn simplify(nests: &mut Nests) {
    let constant = nests.constant_buffers();
    let is_constant = |buffer| constant[buffer];
    let (folding, merging) = (rules::folding(), rules::merging());
    let splitting = [folding.clone(), rules::splitting()].concat();
    for nest in nests.nests.values_mut() {
        if nest.cell.len() > MOST_NODES
            || nest.list_reduction().is_some()
            || nest.fixed_values(is_constant).values().all(|&fixed| fixed)
        {
            continue;
        }
        // Extraction prices trees and cannot see that slices share a matmul, so both forms are priced whole.
        let forms = [&folding, &splitting]
            .map(|rules| rewrite(&rewrite(nest, rules, &is_constant), &merging, &is_constant));
        *nest = forms.into_iter().min_by_key(|form| cost(form, &is_constant)).expect("there are two forms");
    }
}

fn op_cost(op: &Op, elements: usize, matrix_elements: usize) -> u128 {
    match op {
        Op::MatMul => PRODUCT_OVERHEAD + matrix_elements as u128,
        Op::Slice { .. } => 1,
        _ => 16 + elements as u128,
    }
}

fn cost(nest: &Nest, is_constant: &impl Fn(BufferId) -> bool) -> u128 {
    let fixed = nest.fixed_values(is_constant);
    let costs = nest.cell.iter().filter(|(id, _)| !fixed[*id]).filter_map(|(_, node)| {
        let matrix = node.args().last().map_or(0, |&arg| nest.cell[arg].shape.elements());
        Some(op_cost(node.op()?, node.shape.elements(), matrix))
    });
    costs.sum()
}

fn rewrite(nest: &Nest, rules: &[Rule], is_constant: &impl Fn(BufferId) -> bool) -> Nest {
    let fixed = nest.fixed_values(is_constant);
    let mut egraph = EGraph::default();
    let mut classes: Arena<NodeId, Id> = Arena::default();
    for (id, node) in nest.cell.iter() {
        let args: Vec<_> = node.args().iter().map(|&arg| classes[arg]).collect();
        classes.push(match node.op() {
            None => egraph.add(Term(Head::Read(id, node.shape.clone(), node.dtype, fixed[id]), args)),
            Some(&Op::Slice { start, width }) => add_slice(&mut egraph, start, width, args[0]),
            Some(op) => egraph.add(Term(Head::Op(op.clone()), args)),
        });
    }
    // No time limit: the result must not depend on the machine's load.
    let runner =
        Runner::default().with_iter_limit(8).with_node_limit(4 * MOST_NODES).with_time_limit(Duration::MAX);
    let egraph = runner.with_egraph(egraph).run(rules).egraph;
    let extractor = Extractor::new(&egraph, TreeCost(&egraph));
    if nest.writes.iter().any(|write| extractor.find_best_cost(classes[write.value]) == u128::MAX) {
        // Saturated costs tie, and a tie can choose a term that contains itself.
        return nest.clone();
    }
    let mut labels: HashMap<Id, &Label> = HashMap::new();
    for (id, node) in nest.cell.iter() {
        let label = labels.entry(egraph.find(classes[id])).or_insert(&node.label);
        *label = if label.name.is_none() { &node.label } else { label };
    }
    let mut builder =
        Builder { nest, egraph: &egraph, extractor, labels, cell: Cell::default(), built: HashMap::new() };
    let mut writes = nest.writes.clone();
    // By value, not by write, so that like layers give like cells whichever results they return.
    let mut roots: Vec<_> = writes.iter().map(|write| write.value).collect();
    roots.sort();
    for root in roots {
        builder.build(classes[root]);
    }
    writes.iter_mut().for_each(|write| write.value = builder.build(classes[write.value]));
    Nest::new(nest.axes.clone(), builder.cell, writes)
}

struct TreeCost<'a>(&'a EGraph);

impl CostFunction<Term> for TreeCost<'_> {
    type Cost = u128;

    fn cost<C: FnMut(Id) -> u128>(&mut self, term: &Term, costs: C) -> u128 {
        let Term(head, args) = term;
        let own = match head {
            Head::Op(op) if args.iter().any(|&arg| !self.0[arg].data.fixed) => {
                let elements = |arg: &Id| self.0[*arg].data.shape.elements();
                let last = args[args.len() - 1];
                // A merged matmul serves all its parts, so it is chosen wherever it exists.
                let is_merged =
                    *op == Op::MatMul && self.0[last].iter().any(|term| term.0 == Head::Op(Op::Concat));
                if is_merged {
                    1
                } else {
                    op_cost(op, args.iter().map(elements).max().unwrap_or(0), elements(&last))
                }
            }
            _ => 1,
        };
        args.iter().copied().map(costs).fold(own, u128::saturating_add)
    }
}

struct Builder<'a> {
    nest: &'a Nest,
    egraph: &'a EGraph,
    extractor: Extractor<'a, TreeCost<'a>, Term, language::Facts>,
    labels: HashMap<Id, &'a Label>,
    cell: Cell,
    built: HashMap<Id, NodeId>,
}

impl Builder<'_> {
    fn build(&mut self, class: Id) -> NodeId {
        let class = self.egraph.find(class);
        if let Some(&node) = self.built.get(&class) {
            return node;
        }
        let Term(head, args) = self.extractor.find_best_node(class).clone();
        let kind = match head {
            Head::Read(read, ..) => {
                let index: Vec<_> = args.iter().map(|&arg| self.build(arg)).collect();
                self.nest.cell[read].renumbered(|_| index[0]).kind
            }
            Head::Op(op) => NodeKind::Op(op, args.iter().map(|&arg| self.build(arg)).collect()),
            Head::Slice | Head::Columns(..) => {
                let Head::Columns(start, width) = self.extractor.find_best_node(args[0]).0 else {
                    unreachable!("a slice's first argument is its columns")
                };
                NodeKind::Op(Op::Slice { start, width }, vec![self.build(args[1])])
            }
        };
        let label = self.labels.get(&class).map(|&label| label.clone()).unwrap_or_default();
        let fact = &self.egraph[class].data;
        let node = self.cell.push(Node { kind, shape: fact.shape.clone(), dtype: fact.dtype, label });
        self.built.insert(class, node);
        node
    }
}
