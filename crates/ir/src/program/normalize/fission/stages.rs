//! Says which of the new loops gets each statement and each carry of a scan.
//!
//! A *layer* begins wherever a large matmul leads from one recurrence to another. Layer `n` is the scan of stage
//! `2n + 1`, and stage `2n` is a map that prepares its inputs. The last stage is a map that finishes the results.

use std::collections::{BTreeSet, HashMap};

use super::Stacked;
use super::items::{Item, items};
use crate::program::normalize::editor::Editor;
use crate::program::{Loop, Statement, ValueId};

/// A recurrence multiplies a narrower input itself, or one of up to twice its own width. That saves a trip through memory.
const WIDE_INPUT: usize = 512;
/// A cell that is not plain is as well off multiplying by fewer weights itself.
const FEWEST_WEIGHTS: usize = 1024;

pub(super) struct Stages {
    /// None for the repeatable ones.
    of_statements: Vec<Option<usize>>,
    of_values: HashMap<ValueId, usize>,
    /// The numbers in the operands and results of the operations that are worth another loop.
    pub freed: usize,
}

/// What decides whether work is better done outside a scan.
struct Recurrence {
    /// Whether its cycles are all regular. It then multiplies its inputs while it waits for its state.
    is_plain: bool,
    /// Whether it is plain, and multiplies its state by weights.
    is_gated: bool,
    /// The widest operand of such a matmul.
    width: Option<usize>,
    /// Whether another scan could share its wavefront on that side, unless a map came between.
    has_scan_below: bool,
    has_scan_above: bool,
}

impl Recurrence {
    fn new(items: &[Item], stacked: &Stacked, looped: &Loop) -> Self {
        let in_cycles = || items.iter().filter(|item| item.is_in_cycle);
        let is_plain = !in_cycles().any(|item| item.is_irregular);
        Self {
            is_plain,
            is_gated: is_plain && in_cycles().any(|item| item.is_large_matmul),
            width: in_cycles().map(|item| item.operand).max().filter(|&width| width > 0),
            has_scan_below: stacked.has_scan_below(looped),
            has_scan_above: stacked.has_scan_above(looped),
        }
    }

    /// Whether an item would keep it from the generator that suits its cycles.
    fn is_foreign(&self, item: &Item) -> bool {
        let is_heavy = item.is_large_matmul && item.weights >= FEWEST_WEIGHTS;
        !self.is_plain && is_heavy || self.is_gated && item.is_irregular
    }

    /// For an item that needs a carry, and that no carry needs.
    fn leaves_after(&self, item: &Item) -> bool {
        self.is_foreign(item) || self.is_plain && item.is_large_matmul && !self.has_scan_above
    }

    /// For an item that needs no carry of its layer. It `is_deep` if it is more than one matmul of an input.
    fn leaves_before(&self, item: &Item, is_deep: bool) -> bool {
        let is_wide = item.is_large_matmul
            && item.operand >= WIDE_INPUT
            && self.width.is_some_and(|width| item.operand > 2 * width);
        self.is_foreign(item) || (is_deep || is_wide) && item.layer == 0 && !self.has_scan_below
    }
}

impl Stages {
    /// None if the scan stays whole.
    pub fn new(editor: &Editor, stacked: &Stacked, looped: &Loop) -> Option<Self> {
        let items = items(editor, looped);
        let recurrence = Recurrence::new(&items, stacked, looped);
        let last = 2 * items.iter().map(|item| item.layer).max()? + 2;
        let leaving_before = leaving_before(&items, &recurrence);
        let early = with_their_surroundings(&items, &leaving_before);

        let (mut stages, mut freed) = (vec![None; items.len()], 0);
        for (at, item) in items.iter().enumerate() {
            let is_output = !item.leads_to_carry && item.follows.is_some();
            let leaves_after = is_output && recurrence.leaves_after(item);
            freed += if leaves_after || leaving_before[at] || item.begins_layer { item.size } else { 0 };
            stages[at] =
                if leaves_after || is_output && item.args.iter().any(|&arg| stages[arg] == Some(last)) {
                    Some(last)
                } else if early[at] {
                    Some(2 * item.layer)
                } else {
                    // A reshape goes with its users, so that a border is a plain row.
                    (item.follows == Some(item.layer) && !(is_output && item.is_reshape))
                        .then_some(2 * item.layer + 1)
                };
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

    pub fn of(&self, value: ValueId) -> Option<usize> {
        self.of_values.get(&value).copied()
    }

    pub fn of_statement(&self, position: usize) -> Option<usize> {
        self.of_statements[position]
    }
}

/// Whether an item could run in the map before its layer.
fn is_input(item: &Item) -> bool {
    let is_ahead = item.follows.is_none() || item.leads_to_carry && item.follows != Some(item.layer);
    is_ahead && !item.is_repeatable
}

/// Whether each item is a reason for a map before its layer.
fn leaving_before(items: &[Item], recurrence: &Recurrence) -> Vec<bool> {
    let (mut leaves, mut holds_product) = (vec![false; items.len()], vec![false; items.len()]);
    for (at, item) in items.iter().enumerate().filter(|(_, item)| is_input(item)) {
        let product = item.args.iter().copied().find(|&arg| holds_product[arg]);
        holds_product[at] = item.is_large_matmul || product.is_some();
        // Of a network of the input, the last matmul is as any input's.
        let is_norm = product.is_some() && item.is_reduction && !item.is_large_matmul;
        leaves[at] = recurrence.leaves_before(item, is_norm);
        if let Some(operand) = product.filter(|_| item.is_large_matmul) {
            leaves[operand] |= recurrence.leaves_before(&items[operand], true);
        }
    }
    leaves
}

/// Some inputs, with what they need and the elementwise work that finishes them, such as adding a bias.
fn with_their_surroundings(items: &[Item], chosen: &[bool]) -> Vec<bool> {
    let mut all = chosen.to_vec();
    let inputs = || items.iter().enumerate().filter(|(_, item)| is_input(item));
    for (at, item) in inputs().rev() {
        item.args.iter().filter(|&&arg| is_input(&items[arg])).for_each(|&arg| all[arg] |= all[at]);
    }
    for (at, item) in inputs().filter(|(_, item)| item.can_follow) {
        let is_ready = |&arg: &usize| all[arg] || items[arg].is_repeatable;
        all[at] |= item.args.iter().all(is_ready) && item.args.iter().any(|&arg| all[arg]);
    }
    all
}

/// Gives each statement that has no stage yet that of its earliest user.
fn place_before_users(items: &[Item], stages: &mut [Option<usize>]) {
    let mut earliest: Vec<Option<usize>> = vec![None; items.len()];
    for (at, item) in items.iter().enumerate().rev().filter(|(_, item)| !item.is_repeatable) {
        let stage = *stages[at].get_or_insert(earliest[at].unwrap_or(2 * item.layer + 1));
        for &arg in &item.args {
            earliest[arg] = Some(earliest[arg].map_or(stage, |other| other.min(stage)));
        }
    }
}
