//! Where the work of a stage comes from in the user's source, for profiles.

use std::collections::HashSet;

use wavefold_ir::Op;
use wavefold_ir::nests::{Node, NodeKind};
use wavefold_ir::program::{Place, Summand};

use super::dependences::Dependences;

/// The places that made the values of a stage, in order, and each once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origins {
    /// Those of its matmuls.
    pub products: Vec<Place>,
    /// Those of all else that it computes.
    pub others: Vec<Place>,
}

impl Origins {
    pub(super) fn new(stage: &Dependences) -> Self {
        let places = |is_chosen: &dyn Fn(&Node) -> bool| {
            let nodes = stage.members.iter().flat_map(|loops| loops.nest.cell.values());
            let (places, mut seen) = (nodes.filter(|node| is_chosen(node)), HashSet::new());
            Vec::from_iter(
                places.filter_map(|node| node.label.location.clone()).filter(|it| seen.insert(it.clone())),
            )
        };
        let computed = places(&|node| {
            !is_product(node) && !matches!(node.kind, NodeKind::Read(_) | NodeKind::Op(Op::Constant(..), _))
        });
        let (products, all) = (places(&is_product), || places(&|_| true));
        Self { products, others: if computed.is_empty() { all() } else { computed } }
    }
}

fn is_product(node: &Node) -> bool {
    match &node.kind {
        NodeKind::ListReduction(reduction, _) => matches!(reduction.summand, Summand::Outer(_)),
        _ => node.op() == Some(&Op::MatMul),
    }
}
