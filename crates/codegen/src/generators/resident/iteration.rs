//! What the warps of a layer do in one iteration: the cell, cut into phases wherever a value is needed whole.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::Op;
use wavefold_ir::nests::{Cut, Nest, NodeId, Use};

use super::chain::{Chain, Read};
use super::group::Group;
use crate::cell::lanes::{self, Column, Lane, Uses};
use crate::cell::matmuls::{self, Matmul};
use crate::context::Context;
use crate::plan::Scope;
use crate::plan::protocol::Action;

#[derive(Clone, Debug)]
pub(super) struct Iteration {
    pub lanes: BTreeSet<Lane>,
    pub matmuls: Vec<Matmul>,
    /// For each gate, the terms that are only ever added to it, so that its sum can start from them.
    pub addends: BTreeMap<Lane, Vec<Lane>>,
    /// What is used instead under split-K, since every K slice would add those terms.
    pub chained: BTreeMap<Lane, Lane>,
    pub inbox: Vec<Delivery>,
    /// In the order of their phases.
    pub exchanges: Vec<Exchange>,
}

/// A stream in the form that one kind of use needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Delivery {
    pub stream: NodeId,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    /// Whole rows, as they are.
    Rows,
    /// The block's own units of the columns from this one on.
    Own(usize),
    /// Whole rows, as a matmul takes them.
    Operand,
}

/// A value that every warp of a group contributes to and needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Exchange {
    /// 0 for a carried operand, which the previous step sent.
    pub phase: usize,
    /// The operand or reduction that it provides.
    pub node: NodeId,
    /// The value that is sent.
    pub sent: NodeId,
    pub is_reduction: bool,
    /// The columns of an operand that each thread sends.
    pub parts: usize,
}

impl Iteration {
    pub fn new(context: &Context, chain: &Chain, index: usize, units: usize) -> Self {
        let cell = &chain.cells[index];
        let nest = &context.schedule.nests.nests[cell.nest];
        let next_of = |node: NodeId| {
            if let Some(Read::Carry { next, .. }) = cell.reads.get(&node) { Some(*next) } else { None }
        };
        let is_stream = |node: NodeId| matches!(cell.reads.get(&node), Some(Read::Stream(_)));

        let stored = cell.results.iter().map(|write| write.value);
        let carried = cell.reads.keys().filter_map(|&node| next_of(node));
        let roots: Vec<_> = stored
            .chain(carried)
            .chain(chain.handed_over(index))
            .chain(nest.cell.ids().filter(|&id| matches!(nest.cell[id].op(), Some(Op::Check(_)))))
            .flat_map(|node| lanes::covering(nest, node, units))
            .map(|(_, lane)| lane)
            .collect();
        let needs = |lane: Lane| match (nest.cell[lane.node].op(), nest.cell[lane.node].args()) {
            (Some(Op::MatMul), &[left, _]) if is_stream(left) || next_of(left).is_some() => Vec::new(),
            (Some(Op::MatMul | Op::Reduce(_)), &[row, ..]) => {
                lanes::covering(nest, row, units).map(|(_, lane)| lane).collect()
            }
            (None, [_]) => vec![lane.index(nest)],
            (None, _) => Vec::from_iter(next_of(lane.node).map(|node| Lane { node, ..lane })),
            _ => lane.arguments(nest),
        };
        let uses = Uses::new(roots, needs);
        let lanes = uses.lanes();
        let matmuls = Matmul::among(context, nest, lanes.iter().copied());
        let gates = matmuls.iter().flat_map(|matmul| &matmul.gates);
        let addends = gates.map(|&gate| (gate, addends(nest, gate, &uses))).collect();

        // The exchanges of its own iteration that each value waits for. Streams and carries arrive whole.
        let phase = nest.phases(|Use { value, cut, .. }| match cut {
            Some(Cut::Row | Cut::Rearrange) => unreachable!("a chain has no such operation"),
            Some(Cut::Operand) => usize::from(!is_stream(value) && next_of(value).is_none()),
            Some(Cut::Reduction) => 1,
            // Matrices are weights, a thread holds its unit of every part of a concatenation, and has each index.
            Some(Cut::Matrix | Cut::Concat | Cut::Index) | None => 0,
        });
        let operands = matmuls.iter().filter(|matmul| !is_stream(matmul.operand)).map(|matmul| {
            let node = matmul.operand;
            Exchange {
                phase: phase[matmul.gates[0].node],
                node,
                sent: next_of(node).unwrap_or(node),
                is_reduction: false,
                parts: matmul.depth.div_ceil(units),
            }
        });
        let reductions = lanes
            .iter()
            .map(|lane| lane.node)
            .filter(|&node| matches!(nest.cell[node].op(), Some(Op::Reduce(_))));
        let reductions = reductions.map(|node| Exchange {
            phase: phase[node],
            node,
            sent: nest.cell[node].args()[0],
            is_reduction: true,
            parts: 1,
        });
        let exchanges = Vec::from_iter(operands.chain(reductions).collect::<BTreeSet<_>>());

        let part = |lane: &Lane| match lane.column {
            Column::Unit(first) if first == 0 || !chain.is_fed(index, lane.node) => Part::Own(first),
            _ => Part::Rows,
        };
        let wanted = matmuls.iter().map(|matmul| (matmul.operand, Part::Operand));
        let wanted = wanted.chain(lanes.iter().map(|lane| (lane.node, part(lane))));
        let inbox =
            wanted.filter(|&(node, _)| is_stream(node)).map(|(stream, part)| Delivery { stream, part });
        let inbox = Vec::from_iter(inbox.collect::<BTreeSet<_>>());

        let mut iteration = Self { lanes, matmuls, addends, chained: BTreeMap::new(), inbox, exchanges };
        let multiplied = iteration.exchanges.iter().filter(|it| !it.is_reduction).map(|it| it.node);
        let in_order = iteration
            .operands()
            .chain(multiplied)
            .flat_map(|node| iteration.matmuls.iter().filter(move |it| it.operand == node));
        iteration.chained = matmuls::chained(nest, in_order, &uses);
        iteration
    }

    /// The streams that are multiplied.
    pub fn operands(&self) -> impl Iterator<Item = NodeId> {
        self.inbox.iter().filter(|delivery| delivery.part == Part::Operand).map(|delivery| delivery.stream)
    }

    /// Whether a lane is delivered on its own.
    pub fn has_own(&self, Lane { node, column }: Lane) -> bool {
        matches!(column, Column::Unit(first) if self.inbox.contains(&Delivery { stream: node, part: Part::Own(first) }))
    }

    /// Whether a matmul needs no exchange.
    pub fn is_of_input(&self, matmul: &Matmul) -> bool {
        self.operands().any(|stream| stream == matmul.operand)
    }

    /// The gates of a matmul that no later one starts from.
    pub fn finished(&self, matmul: &Matmul) -> impl Iterator<Item = Lane> {
        matmul.gates.iter().copied().filter(|gate| self.chained.values().all(|earlier| earlier != gate))
    }

    /// The units of a head, if each needs nothing of the others: all that is exchanged meets only diagonal blocks.
    pub fn head(&self, nest: &Nest, units: usize) -> Option<usize> {
        self.exchanges.iter().all(|exchange| !exchange.is_reduction).then_some(())?;
        let exchanged = self.matmuls.iter().filter(|matmul| !self.is_of_input(matmul));
        let heads = exchanged.flat_map(|matmul| &matmul.gates).map(|gate| {
            let [blocks, depth, columns] = nest.cell[nest.cell[gate.node].args()[1]].shape.as_matrix()?;
            (gate.column == Column::Unit(0) && depth == columns && blocks * depth == units).then_some(depth)
        });
        heads.reduce(|a, b| a.filter(|_| a == b))?
    }

    /// The exchanges in the order in which they are sent.
    pub fn sent(&self, group: Group) -> impl Iterator<Item = usize> {
        self.actions(group)
            .into_iter()
            .filter_map(|action| if let Action::Send(index) = action { Some(index) } else { None })
    }

    pub fn actions(&self, group: Group) -> Vec<Action> {
        let in_phase = |phase: usize| {
            (0..self.exchanges.len()).filter(move |&index| self.exchanges[index].phase == phase)
        };
        // A carried exchange is awaited as late as it can be, so that it arrives meanwhile: with several sub-tiles
        // the previous iteration is another one's.
        let awaits = || in_phase(0).map(Action::AwaitPrevious);
        let awaits_own = group.subtiles == 1 || group.scope == Scope::Copied;
        let mut actions = vec![Action::AwaitInbox, Action::ReadInbox, Action::ReleaseInbox];
        actions.extend(awaits().filter(|_| awaits_own).chain(in_phase(0).map(Action::Use)));
        for phase in 1..=self.exchanges.last().map_or(0, |last| last.phase) {
            actions.extend(
                [Action::Send, Action::Await, Action::Use]
                    .into_iter()
                    .flat_map(|act| in_phase(phase).map(act)),
            );
        }
        actions.extend(awaits().filter(|_| !awaits_own).chain(in_phase(0).map(Action::Send)));
        actions.push(Action::HandOver);
        actions
            .into_iter()
            .flat_map(|action| [action].into_iter().chain(self.split_k_reductions_after(action, group)))
            .collect()
    }

    fn split_k_reductions_after(&self, action: Action, group: Group) -> impl Iterator<Item = Action> {
        let is_done = move |matmul: &Matmul| match action {
            Action::ReleaseInbox => self.is_of_input(matmul),
            Action::Use(index) => {
                !self.exchanges[index].is_reduction && self.exchanges[index].node == matmul.operand
            }
            _ => false,
        };
        let reduce_k_slices = self.matmuls.iter().enumerate().filter(move |(_, matmul)| {
            group.k_slices > 1 && is_done(matmul) && self.finished(matmul).next().is_some()
        });
        reduce_k_slices.map(|(index, _)| Action::ReduceKSlices(index))
    }
}

/// Follows a value through the sums and slices that are its only use, and collects their other terms.
fn addends(nest: &Nest, mut value: Lane, uses: &Uses) -> Vec<Lane> {
    let mut terms = Vec::new();
    for user in matmuls::sums_of(nest, value, uses) {
        terms.extend(
            user.arguments(nest).into_iter().filter(|&term| term != value && uses.only(term).is_some()),
        );
        value = user;
    }
    terms
}

/// The barriers and slots that a group needs for some cells.
impl Group {
    /// The slots of all exchanges, in the cell that has most.
    pub fn all_slots(self, iterations: &[Iteration]) -> usize {
        let slots = |iteration: &Iteration| {
            iteration.exchanges.iter().map(|exchange| self.slots(exchange.phase == 0)).sum()
        };
        iterations.iter().map(slots).max().unwrap_or(0)
    }

    /// The barriers that come first in shared memory.
    pub fn barriers(self, iterations: &[Iteration]) -> usize {
        2 * self.inbox + self.barriers_per_slot() * self.all_slots(iterations)
    }
}
