//! Says which of the new loops gets each statement and each carry of a scan.
//!
//! A *layer* begins wherever a large matmul leads from one recurrence to another. Layer `n` is the scan of stage
//! `2n + 1`, and stage `2n` is a map that prepares its inputs.

use std::collections::{BTreeSet, HashMap};

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use super::Stacked;
use crate::Op;
use crate::program::normalize::editor::Editor;
use crate::program::normalize::flow::Flow;
use crate::program::normalize::selection::Selection;
use crate::program::{Loop, Statement, ValueId};

/// A matmul with shorter sums costs less where it is than its result does in memory.
const SHORTEST_SUM: usize = 16;
/// So does one with sums shorter than this, and a result wider than that.
const SHORT_SUM: usize = 64;
const WIDE_RESULT: usize = 1024;
/// A recurrence multiplies a narrower input itself, or one of up to twice its own width. That saves a trip through memory.
const WIDE_INPUT: usize = 512;

pub(super) struct Stages {
    /// None for cheap work on inputs and weights, which every loop that needs it repeats.
    of_statements: Vec<Option<usize>>,
    of_values: HashMap<ValueId, usize>,
    /// The numbers in the operands and results of the operations that are worth a loop of their own.
    pub freed: usize,
}

/// A statement or a carry, with what is known of it. The statements come first, in their order.
#[derive(Default)]
struct Item {
    args: Vec<usize>,
    /// The numbers in its result and its largest argument that is no weight.
    size: usize,
    /// For a matmul by weights, the width of its operand.
    operand: usize,
    is_carry: bool,
    is_in_cycle: bool,
    leads_to_carry: bool,
    is_repeatable: bool,
    is_large_matmul: bool,
    is_reduction: bool,
    /// Whether it is more than threads that each hold a column of one row can do.
    is_irregular: bool,
    /// Whether it needs only other items and weights, and makes nothing larger of them.
    can_follow: bool,
    /// The latest layer whose carries it needs.
    follows: Option<usize>,
    /// The earliest layer that can have it.
    layer: usize,
}

impl Stages {
    /// None if the scan stays whole.
    pub fn new(editor: &Editor, stacked: &Stacked, looped: &Loop) -> Option<Self> {
        let mut items = items(editor, looped);
        let order = sort_into_cycles(&mut items);
        let in_cycles = || items.iter().filter(|item| item.is_in_cycle);
        let is_plain = !in_cycles().any(|item| item.is_irregular);
        let is_gated = is_plain && in_cycles().any(|item| item.is_large_matmul);
        let state = in_cycles().map(|item| item.operand).max().filter(|&width| width > 0);
        let mut freed = assign_layers(&mut items, &order);

        let last = 2 * items.iter().map(|item| item.layer).max()? + 2;
        let mut stages = vec![None; items.len()];
        let may_leave_after = !is_plain || !stacked.has_scan_above(looped);
        let leaves = |item: &Item| item.is_large_matmul || is_gated && item.is_irregular;
        for (at, item) in items.iter().enumerate().filter(|(_, item)| !item.leads_to_carry) {
            let starts = may_leave_after && leaves(item) && item.follows.is_some();
            freed += if starts { item.size } else { 0 };
            stages[at] = (starts || item.args.iter().any(|&arg| stages[arg] == Some(last))).then_some(last);
        }
        let is_first = !stacked.has_scan_below(looped);
        let early = early_inputs(&items, |item, follows_matmul| {
            let is_wide = item.operand >= WIDE_INPUT && state.is_some_and(|state| item.operand > 2 * state);
            let is_heavy = (follows_matmul || is_wide && item.is_large_matmul) && is_first && item.layer == 0;
            let leaves = !is_plain && item.is_large_matmul || is_gated && item.is_irregular || is_heavy;
            freed += if leaves { item.size } else { 0 };
            leaves
        });
        for (at, item) in items.iter().enumerate() {
            if stages[at].is_none() && (item.follows == Some(item.layer) || early[at]) {
                stages[at] = Some(2 * item.layer + usize::from(!early[at]));
            }
        }
        place_before_users(&items, &mut stages);

        let carries = looped.carries.iter().map(|carry| vec![carry.current]);
        let results = looped.body.iter().map(Statement::results).chain(carries).zip(&stages);
        let of_values =
            results.flat_map(|(values, &stage)| values.into_iter().filter_map(move |it| Some((it, stage?))));
        let all =
            Self { of_values: of_values.collect(), of_statements: stages[..looped.body.len()].into(), freed };
        (all.all().len() > 1).then_some(all)
    }

    pub fn all(&self) -> BTreeSet<usize> {
        self.of_statements.iter().flatten().chain(self.of_values.values()).copied().collect()
    }

    pub fn last(&self) -> usize {
        self.of_values.values().copied().max().unwrap_or(0)
    }

    pub fn of(&self, value: ValueId) -> Option<usize> {
        self.of_values.get(&value).copied()
    }

    pub fn of_statement(&self, position: usize) -> Option<usize> {
        self.of_statements[position]
    }
}

fn items(editor: &Editor, looped: &Loop) -> Vec<Item> {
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
    items
}

fn operation(editor: &Editor, result: ValueId, op: &Op, args: &[ValueId]) -> Item {
    if editor.is_weight(result) {
        // Two copies of a gradient rule would each see only a part of the gradient.
        return Item { is_repeatable: !matches!(op, Op::CustomGradient { .. }), ..Item::default() };
    }
    let data = args.iter().filter(|&&arg| !editor.is_weight(arg));
    let largest = data.map(|&arg| editor.elements(arg)).max().unwrap_or(0);
    let shape = editor.shape(result);
    let is_reshape =
        editor.as_view(result).is_some_and(|(source, it)| it == Selection::whole(editor.shape(source)));
    let is_regular = match op {
        _ if is_reshape => true,
        _ if shape.rows() > 1 => false,
        Op::MatMul => editor.is_weight(args[1]),
        Op::Concat | Op::Slice { .. } | Op::Reduce(_) | Op::CustomGradient { .. } => true,
        _ => op.is_elementwise(),
    };
    let is_large = |[_, matrix]: [ValueId; 2]| {
        let sum = editor.shape(matrix).as_matrix().map_or(0, |[_, k, _]| k);
        shape.rows() == 1 && sum >= SHORTEST_SUM && (sum >= SHORT_SUM || shape.width() <= WIDE_RESULT)
    };
    let is_cheap = op.is_elementwise() && !matches!(op, Op::Check(_)) || matches!(op, Op::Slice { .. });
    Item {
        size: largest + shape.elements(),
        operand: editor.as_linear(result).map_or(0, |[operand, _]| editor.shape(operand).width()),
        is_repeatable: is_reshape || is_cheap && is_regular,
        is_large_matmul: editor.as_linear(result).is_some_and(is_large),
        is_reduction: matches!(op, Op::Reduce(_) | Op::MatMul),
        is_irregular: !is_regular,
        can_follow: op.is_elementwise() && shape.elements() <= largest,
        ..Item::default()
    }
}

/// The items in groups that need each other, with each group after those that it needs.
fn sort_into_cycles(items: &mut [Item]) -> Vec<Vec<usize>> {
    let mut needs = DiGraphMap::<usize, ()>::new();
    for (at, item) in items.iter().enumerate() {
        needs.add_node(at);
        item.args.iter().for_each(|&arg| _ = needs.add_edge(at, arg, ()));
    }
    let groups = kosaraju_scc(&needs);
    groups.iter().filter(|group| group.len() > 1).flatten().for_each(|&at| items[at].is_in_cycle = true);
    groups
}

/// Returns the size of the matmuls that lead from one layer to the next.
fn assign_layers(items: &mut [Item], groups: &[Vec<usize>]) -> usize {
    let mut freed = 0;
    for group in groups {
        let args = || group.iter().flat_map(|&at| &items[at].args).map(|&arg| &items[arg]);
        let (mut layer, mut follows) =
            (args().map(|arg| arg.layer).max().unwrap_or(0), args().filter_map(|arg| arg.follows).max());
        let first = &items[group[0]];
        if group.iter().any(|&at| items[at].is_carry) {
            follows = Some(layer);
        } else if first.is_large_matmul && first.leads_to_carry && follows == Some(layer) {
            (layer, freed) = (layer + 1, freed + first.size);
        }
        group.iter().for_each(|&at| (items[at].layer, items[at].follows) = (layer, follows));
    }
    freed
}

/// Whether each item runs in the map before its layer: one that `leaves`, what that needs, or what finishes it.
///
/// `leaves` is told whether the item reduces what a large matmul has made, as a norm or a second matmul does.
fn early_inputs(items: &[Item], mut leaves: impl FnMut(&Item, bool) -> bool) -> Vec<bool> {
    let is_input = |item: &Item| {
        let is_ahead = item.follows.is_none() || item.leads_to_carry && item.follows != Some(item.layer);
        is_ahead && !item.is_repeatable
    };
    let (mut early, mut holds_product) = (vec![false; items.len()], vec![false; items.len()]);
    let inputs = Vec::from_iter(items.iter().enumerate().filter(|(_, item)| is_input(item)));
    for &(at, item) in &inputs {
        let follows_matmul = item.args.iter().any(|&arg| holds_product[arg]);
        holds_product[at] = item.is_large_matmul || follows_matmul;
        early[at] = if item.is_large_matmul && follows_matmul {
            // The last matmul of an input's network is for the planner to place.
            let operand = item.args.iter().copied().find(|&arg| holds_product[arg]);
            operand.into_iter().for_each(|operand| early[operand] |= leaves(&items[operand], true));
            leaves(item, false)
        } else {
            leaves(item, follows_matmul && item.is_reduction)
        };
    }
    for &(at, item) in inputs.iter().rev() {
        for &arg in item.args.iter().filter(|&&arg| is_input(&items[arg])) {
            early[arg] |= early[at];
        }
    }
    for &(at, item) in &inputs {
        let is_ready = |&arg: &usize| early[arg] || items[arg].is_repeatable;
        early[at] |=
            item.can_follow && item.args.iter().all(is_ready) && item.args.iter().any(|&arg| early[arg]);
    }
    early
}

/// Gives each statement that has no stage yet that of its earliest user.
fn place_before_users(items: &[Item], stages: &mut [Option<usize>]) {
    let mut earliest: Vec<Option<usize>> = vec![None; items.len()];
    for (at, item) in items.iter().enumerate().rev().filter(|(_, item)| !item.is_repeatable) {
        let stage = *stages[at].get_or_insert(earliest[at].unwrap_or(2 * item.layer + 1));
        item.args
            .iter()
            .for_each(|&arg| earliest[arg] = Some(earliest[arg].map_or(stage, |it| it.min(stage))));
    }
}
