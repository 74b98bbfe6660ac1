//! A scan's statements and carries as a graph, with what decides where each belongs.

use std::collections::HashMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use crate::Op;
use crate::program::normalize::editor::Editor;
use crate::program::normalize::flow::Flow;
use crate::program::{Loop, Statement, ValueId};

/// A matmul with shorter sums costs less where it is than its result does in memory.
const SHORTEST_SUM: usize = 16;
/// So does one with sums shorter than this, and a result wider than that.
const SHORT_SUM: usize = 64;
const WIDE_RESULT: usize = 1024;

/// A statement or a carry.
#[derive(Default)]
pub(super) struct Item {
    /// The positions of the items that it needs.
    pub args: Vec<usize>,
    /// The numbers in its result and in its largest argument that is no weight.
    pub size: usize,
    /// For a matmul by weights, the width of its operand and the number of weights.
    pub operand: usize,
    pub weights: usize,
    pub is_carry: bool,
    pub is_in_cycle: bool,
    pub leads_to_carry: bool,
    /// Whether it is cheap work on inputs and weights, which several loops may each do.
    pub is_repeatable: bool,
    /// Whether it multiplies one row by weights, and is worth storing the result of.
    pub is_large_matmul: bool,
    pub is_reduction: bool,
    pub is_reshape: bool,
    /// Whether it is more than threads that each hold a column of one row can do.
    pub is_irregular: bool,
    /// Whether it is elementwise on other items and weights, and makes nothing larger of them.
    pub can_follow: bool,
    /// Whether it is a large matmul that leads from one recurrence to another.
    pub begins_layer: bool,
    /// The earliest layer that can have it.
    pub layer: usize,
    /// The latest layer whose carries it needs.
    pub follows: Option<usize>,
}

/// The statements in their order, and then the carries.
pub(super) fn items(editor: &Editor, looped: &Loop) -> Vec<Item> {
    let (flow, count) = (Flow::new(looped), looped.body.len());
    let mut makers = HashMap::<_, _>::from_iter(looped.carries.iter().map(|it| it.current).zip(count..));
    let mut items: Vec<Item> = Vec::new();
    for statement in &looped.body {
        let (uses, results) = (statement.uses(), statement.results());
        let args = Vec::from_iter(uses.iter().filter_map(|value| makers.get(value).copied()));
        let mut item = match statement {
            Statement::Tensor { result, op, .. } => operation(editor, *result, op, &uses),
            Statement::View { result, .. } => {
                Item { is_repeatable: editor.is_weight(*result), ..Item::default() }
            }
            _ => Item { is_irregular: !matches!(statement, Statement::Lookup { .. }), ..Item::default() },
        };
        item.is_repeatable &= args.iter().all(|&arg| items.get(arg).is_some_and(|it| it.is_repeatable));
        item.can_follow &= uses.iter().all(|value| editor.is_weight(*value) || makers.contains_key(value));
        item.leads_to_carry = results.iter().any(|&value| flow.leads_to_carry(value));
        makers.extend(results.into_iter().map(|value| (value, items.len())));
        items.push(Item { args, ..item });
    }
    items.extend(looped.carries.iter().map(|carry| Item {
        args: Vec::from_iter(makers.get(&carry.next).copied()),
        is_carry: true,
        leads_to_carry: true,
        ..Item::default()
    }));
    assign_layers(&mut items);
    items
}

fn operation(editor: &Editor, result: ValueId, op: &Op, args: &[ValueId]) -> Item {
    if editor.is_weight(result) {
        // Two copies of a gradient rule would each see only a part of the gradient.
        return Item { is_repeatable: !matches!(op, Op::CustomGradient { .. }), ..Item::default() };
    }
    let data = args.iter().filter(|&&arg| !editor.is_weight(arg));
    let largest = data.map(|&arg| editor.elements(arg)).max().unwrap_or(0);
    let (shape, is_reshape) = (editor.shape(result), editor.without_reshapes(result) != result);
    let is_regular = match op {
        _ if is_reshape => true,
        _ if shape.rows() > 1 => false,
        Op::MatMul => editor.is_weight(args[1]),
        Op::Concat | Op::Slice { .. } | Op::Reduce(_) | Op::CustomGradient { .. } => true,
        _ => op.is_elementwise(),
    };
    let is_cheap = op.is_elementwise() && !matches!(op, Op::Check(_)) || matches!(op, Op::Slice { .. });
    let matrix = editor.as_linear(result).and_then(|[_, matrix]| editor.shape(matrix).as_matrix());
    let [blocks, sum, columns] = matrix.unwrap_or_default();
    Item {
        size: largest + shape.elements(),
        operand: blocks * sum,
        weights: blocks * sum * columns,
        is_repeatable: is_reshape || is_cheap && is_regular,
        is_large_matmul: shape.rows() == 1
            && sum >= SHORTEST_SUM
            && (sum >= SHORT_SUM || shape.width() <= WIDE_RESULT),
        is_reduction: matches!(op, Op::Reduce(_) | Op::MatMul),
        is_irregular: !is_regular,
        is_reshape,
        can_follow: is_reshape || op.is_elementwise() && shape.elements() <= largest,
        ..Item::default()
    }
}

fn assign_layers(items: &mut [Item]) {
    let mut needs = DiGraphMap::<usize, ()>::new();
    for (at, item) in items.iter().enumerate() {
        needs.add_node(at);
        item.args.iter().for_each(|&arg| _ = needs.add_edge(at, arg, ()));
    }
    // Each group needs itself, and comes after the others that it needs.
    for group in kosaraju_scc(&needs) {
        let args = || group.iter().flat_map(|&at| &items[at].args).map(|&arg| &items[arg]);
        let mut layer = args().map(|arg| arg.layer).max().unwrap_or(0);
        let mut follows = args().filter_map(|arg| arg.follows).max();
        if group.iter().any(|&at| items[at].is_carry) {
            follows = Some(layer);
        } else {
            let only = &mut items[group[0]];
            only.begins_layer = only.is_large_matmul && only.leads_to_carry && follows == Some(layer);
            layer += usize::from(only.begins_layer);
        }
        for &at in &group {
            (items[at].layer, items[at].follows, items[at].is_in_cycle) = (layer, follows, group.len() > 1);
        }
    }
}
