//! Gives the backward pass the forward values that it asks for, and chooses which to save and which to compute again.
//!
//! Matmuls, reductions and look-ups are never repeated. Between them and what is asked for, the fewest numbers are
//! saved: a minimum cut of the loop's body.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::Graph;
use petgraph::algo::ford_fulkerson;
use petgraph::graph::NodeIndex;
use petgraph::visit::{Dfs, EdgeRef};

use super::Backward;
use super::writer::Writer;
use crate::program::{Elements, Loop, Program, Statement, ValueId};
use crate::{Binary, DType, Op, Unary};

/// The adjoint of a forward loop, while it is being written.
pub(super) struct AdjointLoop {
    /// The values that the forward loop defines for its body.
    pub own: BTreeSet<ValueId>,
    /// The adjoint's names for some of those. They are defined when it closes.
    primals: BTreeMap<ValueId, ValueId>,
    /// The lists of the backward pass that it reads beside those, each with its element.
    elements: BTreeMap<ValueId, ValueId>,
    /// How many loops are open in its body.
    depth: usize,
}

impl AdjointLoop {
    pub fn new(forward: &Loop, depth: usize) -> Self {
        Self { own: forward.own_values(), primals: BTreeMap::new(), elements: BTreeMap::new(), depth }
    }

    /// This iteration's element of a list that is in forward order.
    pub fn element_of(&mut self, out: &mut Writer, list: ValueId) -> ValueId {
        let ty = out.ty(list).element().expect("loops read lists").1;
        *self.elements.entry(list).or_insert_with(|| out.define_at(self.depth, ty))
    }
}

impl Backward {
    /// A forward value, under the name by which the open adjoint loops read it.
    pub(super) fn primal(&mut self, value: ValueId) -> ValueId {
        let Some(at) = self.adjoint_loops.iter().rposition(|adjoint| adjoint.own.contains(&value)) else {
            return value;
        };
        let depth = self.adjoint_loops[at].depth;
        *self.adjoint_loops[at].primals.entry(value).or_insert_with(|| {
            let primal = self.out.define_at(depth, self.out.ty(value).clone());
            self.out.program.values[primal].label = self.out.program.values[value].label.clone();
            primal
        })
    }

    /// Defines the primals of the innermost adjoint loop, and ends it. Returns the statements that it must begin
    /// with, and the lists that it must read, still in forward order.
    pub(super) fn define_primals(&mut self, forward: &mut Loop) -> (Vec<Statement>, Vec<Elements>) {
        let depth = self.adjoint_loops.len() - 1;
        let asked = self.adjoint_loops[depth].primals.keys().copied();
        let saved = cheapest_cut(&self.out.program, &forward.body, asked, &self.exact);
        let (mut again, mut is_computed) = (Vec::new(), BTreeSet::new());
        for statement in forward.body.iter().rev().filter(|it| !matches!(it, Statement::Loop(_))) {
            let (result, statement) = (statement.results()[0], statement.without_gradient_rule());
            if let Some(&primal) =
                self.adjoint_loops[depth].primals.get(&result).filter(|_| !saved.contains(&result))
            {
                let args = Vec::from_iter(statement.args().into_iter().map(|arg| self.primal(arg)));
                again.push(statement.renamed(primal, &args));
                is_computed.insert(result);
            }
        }
        again.reverse();
        let mut roundable = after_matmuls(forward);
        roundable
            .retain(|&value| self.out.ty(value).dtype.is_float() && self.out.ty(value).dtype != DType::F64);
        self.out
            .program
            .may_round
            .extend(saved.intersection(&roundable).filter(|it| !self.exact.contains(it)));
        let AdjointLoop { primals, elements, .. } = self.adjoint_loops.pop().expect("one is open");
        let reads =
            primals.into_iter().filter(|(value, _)| !is_computed.contains(value)).map(|(value, element)| {
                let list = self.list_of(forward, value);
                Elements { list: self.primal(list), element }
            });
        (again, reads.chain(elements.into_iter().map(|(list, element)| Elements { list, element })).collect())
    }

    /// The forward list that holds a value for every iteration.
    pub(super) fn list_of(&mut self, forward: &mut Loop, element: ValueId) -> ValueId {
        if let Some(known) =
            forward.reads.iter().chain(&forward.results).find(|known| known.element == element)
        {
            return known.list;
        }
        let list = self.out.define(self.out.ty(element).list(forward.extent));
        forward.results.push(Elements { list, element });
        self.adjoint_loops.last_mut().map(|outer| outer.own.insert(list));
        list
    }
}

/// The rows that already hold the rounding of a matmul's operands, and are no state. State can dwarf a matmul that it is
/// added to, as can a quotient or a power, so those must have been squashed since.
fn after_matmuls(forward: &Loop) -> BTreeSet<ValueId> {
    let (mut found, mut may_be_large) =
        (BTreeSet::new(), BTreeSet::from_iter(forward.carries.iter().map(|it| it.current)));
    may_be_large.extend(forward.reads.iter().map(|read| read.element));
    for statement in &forward.body {
        let Statement::Tensor { result, op, args } = statement else {
            may_be_large.extend(statement.results());
            continue;
        };
        let forgets = matches!(op, Op::MatMul | Op::Unary(Unary::Sigmoid | Unary::Tanh));
        let magnifies = matches!(
            op,
            Op::Unary(Unary::Exp | Unary::Expm1 | Unary::Rsqrt | Unary::Tan | Unary::Sinh | Unary::Cosh)
                | Op::Binary(Binary::Div | Binary::Pow)
        );
        if magnifies || !forgets && args.iter().any(|arg| may_be_large.contains(arg)) {
            may_be_large.insert(*result);
        }
        if *op == Op::MatMul || args.iter().any(|arg| found.contains(arg)) {
            found.insert(*result);
        }
    }
    may_be_large.extend(forward.carries.iter().map(|carry| carry.next));
    &found - &may_be_large
}

/// The values of a body to save, so that all that are `asked` for follow from them cheaply. Of equal cuts, the latest.
fn cheapest_cut(
    program: &Program,
    body: &[Statement],
    asked: impl Iterator<Item = ValueId>,
    exact: &BTreeSet<ValueId>,
) -> BTreeSet<ValueId> {
    const UNCUT: u64 = 1 << 60;
    let mut network = Graph::<(), u64>::new();
    let (source, sink) = (network.add_node(()), network.add_node(()));
    // Each value is an edge, from where it is computed to where it is used.
    let mut ends = BTreeMap::<ValueId, [NodeIndex; 2]>::new();
    for statement in body.iter().filter(|it| !matches!(it, Statement::Loop(_))) {
        let (result, [from, to]) = (statement.results()[0], [(); 2].map(|()| network.add_node(())));
        let (ty, statement) = (program.ty(result), statement.without_gradient_rule());
        // Of equally many numbers, few tensors are better than many.
        network.add_edge(
            from,
            to,
            if ty.lists.is_empty() {
                16 * (ty.shape.elements() * ty.dtype.words()) as u64 + 1
            } else {
                UNCUT
            },
        );
        match &statement {
            Statement::Tensor {
                op:
                    Op::MatMul
                    | Op::Matrix(..)
                    | Op::Reduce(_)
                    | Op::RunningSum { .. }
                    | Op::ArgSort
                    | Op::Gather
                    | Op::Scatter { .. },
                ..
            }
            | Statement::Lookup { .. } => {
                network.add_edge(source, from, UNCUT);
            }
            // Computed again from a rounded float, an index could be another one.
            Statement::Tensor { op: Op::Cast(dtype), .. } if dtype.is_integer() => {
                network.add_edge(source, from, UNCUT);
            }
            Statement::Tensor { .. } if exact.contains(&result) => _ = network.add_edge(source, from, UNCUT),
            _ => statement
                .args()
                .iter()
                .filter_map(|arg| ends.get(arg))
                .for_each(|arg| _ = network.add_edge(arg[1], from, UNCUT)),
        }
        ends.insert(result, [from, to]);
    }
    asked.filter_map(|value| ends.get(&value)).for_each(|&[_, to]| _ = network.add_edge(to, sink, UNCUT));
    let (_, flows) = ford_fulkerson(&network, source, sink);
    let mut towards_sink = network.map(|_, _| (), |_, _| ());
    towards_sink.clear_edges();
    for (edge, flow) in network.edge_references().zip(flows) {
        let (from, to) = (edge.source(), edge.target());
        towards_sink.extend_with_edges(
            (flow < *edge.weight()).then_some((to, from)).into_iter().chain((flow > 0).then_some((from, to))),
        );
    }
    let mut search = Dfs::new(&towards_sink, sink);
    while search.next(&towards_sink).is_some() {}
    let is_past = |node: NodeIndex| search.discovered.contains(node.index());
    ends.into_iter()
        .filter(|&(_, [from, to])| !is_past(from) && is_past(to))
        .map(|(value, _)| value)
        .collect()
}
