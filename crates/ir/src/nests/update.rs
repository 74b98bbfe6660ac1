//! Finds carries that become `A·h + b`, where no carry affects `A` or `b`, and what a scan of them can do on its way.

use std::collections::BTreeSet;

use super::{Carry, Nest, Node, NodeId, linear};
use crate::{Affine, Arena, Binary, Op, Reduction, Unary};

/// A thread that holds the whole state has room for values so many times as large as that may be.
const ROOM: usize = 4;

/// The reads of carries that each value is computed from.
type Uses = Arena<NodeId, BTreeSet<NodeId>>;

/// The work of one scan.
pub(super) struct Update {
    pub carries: Vec<Carry>,
    /// Whether they only hand on what no carry affects, which needs no scan.
    pub is_delay: bool,
    /// Whether the scan can compute each value from its arguments.
    pub is_local: Arena<NodeId, bool>,
    /// What follows from its carries there, and is small enough to store from there.
    results: BTreeSet<NodeId>,
}

/// Some carries that need no others, and are linear.
struct Closed {
    carries: Vec<Carry>,
    /// Their reads, and the values on the way from those to the next ones.
    between: BTreeSet<NodeId>,
    /// Whether they have one shape, and each element needs only itself.
    is_elementwise: bool,
}

impl Update {
    /// Of some carries that need no others. No sum of theirs has more than `most_coupled` terms.
    pub fn first(nest: &Nest, all: &[Carry], most_coupled: usize) -> Option<Self> {
        let uses = nest.carries_used(all);
        let delays = Vec::from_iter(all.iter().filter(|carry| uses[carry.next].is_empty()).cloned());
        if (1..all.len()).contains(&delays.len()) {
            let is_local = nest.cell.map(|_| true);
            return Some(Self { carries: delays, is_delay: true, is_local, results: BTreeSet::new() });
        }
        let Closed { mut carries, between, is_elementwise } = Closed::first(nest, &uses, all, most_coupled)?;
        let shapes = Vec::from_iter(carries.iter().map(|carry| &nest.cell[carry.read].shape));
        let is_whole =
            !is_elementwise && shapes.iter().map(|it| it.elements()).sum::<usize>() <= most_coupled;
        let is_small = |node: &Node| is_whole && node.shape.elements() <= ROOM * most_coupled;
        let (mut is_local, mut results) = (Arena::default(), BTreeSet::new());
        for (value, node) in nest.cell.iter() {
            let only_moves = matches!(node.op(), Some(Op::Rearrange(_) | Op::Concat | Op::Slice { .. }));
            let stays_in_thread = is_small(node) && (only_moves || is_short_sum(nest, node, most_coupled));
            let is_plain = node.op().is_some_and(Op::is_elementwise) || stays_in_thread;
            is_local.push(
                is_plain
                    || linear::is_local(node)
                    || between.contains(&value)
                    || only_moves && !is_elementwise,
            );
            let is_at_hand = |arg: &NodeId| uses[*arg].is_empty() || results.contains(arg);
            let follows = is_plain && !uses[value].is_empty() && node.args().iter().all(is_at_hand);
            if between.contains(&value) || follows {
                results.insert(value);
            }
        }
        results.retain(|&value| shapes.contains(&&nest.cell[value].shape) || is_small(&nest.cell[value]));
        let last = |carry: &Carry| (carry.axis, Affine::from(nest.axes[carry.axis].extent) - 1);
        // A running total that nothing else reads can be added up chunk by chunk, whatever its terms are.
        let is_total = |carry: &&Carry| {
            let mut writes = nest.writes.iter().filter(|it| [carry.read, carry.next].contains(&it.value));
            let is_only_last = writes.all(|it| {
                it.target.buffer == carry.buffer
                    || it.value == carry.next && it.only_at.contains(&last(carry))
            });
            !between.contains(&carry.read)
                && is_only_last
                && term_of(nest, carry).is_some_and(|it| results.contains(&it))
        };
        carries.extend(all.iter().filter(is_total).cloned());
        Some(Self { carries, is_delay: false, is_local, results })
    }

    /// Whether it does the writes of a value.
    pub fn makes(&self, value: NodeId) -> bool {
        self.results.contains(&value) || self.carries.iter().any(|carry| carry.next == value)
    }
}

impl Closed {
    /// All the elementwise carries of one shape, or else the fewest that are coupled.
    fn first(nest: &Nest, uses: &Uses, all: &[Carry], most_coupled: usize) -> Option<Self> {
        // A product of two carries is linear once one of them is in memory.
        let each =
            all.iter().filter_map(|it| Self::new(nest, uses, with_feeders(uses, all, it), most_coupled));
        let mut each = Vec::from_iter(each);
        each.sort_by_key(|closed| (!closed.is_elementwise, closed.carries.len()));
        let (mut each, shape) = (each.into_iter(), |closed: &Self| &nest.cell[closed.carries[0].read].shape);
        let mut first = each.next()?;
        for other in each.filter(|other| other.is_elementwise) {
            if shape(&other) == shape(&first) {
                first.carries.extend(other.carries);
                first.between.extend(other.between);
            }
        }
        Some(first)
    }

    fn new(nest: &Nest, uses: &Uses, carries: Vec<Carry>, most_coupled: usize) -> Option<Self> {
        let is_free = |value: NodeId| uses[value].is_empty();
        let roots = carries.iter().flat_map(|carry| [carry.read, carry.next]);
        let mut between = nest.needed(roots, |value| !is_free(value));
        between.retain(|&value| !is_free(value));
        let computed =
            || between.iter().map(|&value| &nest.cell[value]).filter(|node| node.source().is_none());
        let is_linear = computed().all(|node| match (node.op(), node.args()) {
            (Some(Op::Binary(Binary::Add | Binary::Sub) | Op::Unary(Unary::Neg)), _) => true,
            (Some(Op::Slice { .. } | Op::Concat | Op::Rearrange(_)), _) => true,
            (Some(Op::Binary(Binary::Mul)), &[a, b]) => is_free(a) || is_free(b),
            (Some(Op::Binary(Binary::Div)), &[_, divisor]) => is_free(divisor),
            (Some(Op::Select), &[mask, ..]) => is_free(mask),
            (_, args) => {
                is_short_sum(nest, node, most_coupled) && args.iter().filter(|&&it| !is_free(it)).count() == 1
            }
        });
        let is_elementwise =
            carries.len() == 1 && computed().all(|node| node.op().is_some_and(Op::is_elementwise));
        is_linear.then_some(Self { carries, between, is_elementwise })
    }
}

fn is_short_sum(nest: &Nest, node: &Node, most_terms: usize) -> bool {
    match (node.op(), node.args()) {
        (Some(Op::Reduce(Reduction::Sum) | Op::RunningSum { .. }), &[row]) => {
            nest.cell[row].shape.width() <= most_terms
        }
        (Some(Op::MatMul), &[_, matrix]) => {
            nest.cell[matrix].shape.as_matrix().is_some_and(|[_, k, _]| k <= most_terms)
        }
        _ => false,
    }
}

/// What a carry adds to itself, if that is all that it does.
fn term_of(nest: &Nest, carry: &Carry) -> Option<NodeId> {
    let (Some(Op::Binary(Binary::Add)), &[a, b]) = (nest.cell[carry.next].op(), nest.cell[carry.next].args())
    else {
        return None;
    };
    let users =
        nest.cell.values().flat_map(Node::args).filter(|&&arg| arg == carry.read || arg == carry.next);
    let term = if a == carry.read { Some(b) } else { (b == carry.read).then_some(a) };
    term.filter(|&term| users.count() == 1 && nest.cell[term].shape == nest.cell[carry.read].shape)
}

/// A carry and all that affect it, in their order.
fn with_feeders(uses: &Uses, all: &[Carry], carry: &Carry) -> Vec<Carry> {
    let (mut found, mut waiting) = (BTreeSet::from([carry.read]), vec![carry]);
    while let Some(fed) = waiting.pop() {
        waiting.extend(all.iter().filter(|it| uses[fed.next].contains(&it.read) && found.insert(it.read)));
    }
    all.iter().filter(|it| found.contains(&it.read)).cloned().collect()
}

impl Nest {
    pub(super) fn carries_used(&self, carries: &[Carry]) -> Uses {
        let mut uses: Uses = self.cell.map(|_| BTreeSet::new());
        carries.iter().for_each(|carry| uses[carry.read] = [carry.read].into());
        for (value, node) in self.cell.iter() {
            let inherited: Vec<_> = node.args().iter().flat_map(|&arg| &uses[arg]).copied().collect();
            uses[value].extend(inherited);
        }
        uses
    }
}
