//! What the warps of a layer do in one iteration: the cell, cut into phases wherever a value is needed whole.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Cut, Nest, NodeId, NodeKind, Use};
use wavefold_ir::{Arena, Op};

use super::chain::{Cell, Chain, Read};
use super::units::{Seams, Segment};
use crate::cell::lanes::{Column, Lane, Uses};
use crate::cell::matmuls::{self, Matmul};
use crate::context::Context;
use crate::cuda::Format;

#[derive(Clone, Debug)]
pub(super) struct Iteration {
    pub lanes: BTreeSet<Lane>,
    /// Of each value that is a row.
    pub segments: Arena<NodeId, Vec<Segment>>,
    /// The exchanges of its own iteration that each value waits for, one after another.
    pub phases: Arena<NodeId, usize>,
    /// Whether each value needs a matmul, a reduction or a look-up, rather than just the inputs and carries.
    pub is_late: Arena<NodeId, bool>,
    pub matmuls: Vec<Matmul>,
    /// For each gate, the terms that are only ever added to it, so that its sum can start from them.
    pub addends: BTreeMap<Lane, Vec<Lane>>,
    /// What is used instead for sums that are split between warps or blocks, since each would add those terms.
    pub chained: BTreeMap<Lane, Lane>,
    pub inbox: Vec<Delivery>,
    /// In the order of their phases.
    pub exchanges: Vec<Exchange>,
}

/// How a layer's work is divided among the threads of a group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Division {
    pub units: usize,
    /// Whether blocks exchange partial sums instead of operands, in each phase in which those are no more.
    pub scatters: bool,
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
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// The faster format that an operand could have, if only its rows had scales.
    pub if_scaled: Option<Format>,
    /// Whether an operand stays in its block, which multiplies its own columns and [scatters](super::scatter) the sums.
    pub is_scattered: bool,
}

impl Exchange {
    /// The value in whose segments it is sent.
    pub fn divided(self) -> NodeId {
        if self.is_reduction { self.sent } else { self.node }
    }
}

impl Iteration {
    pub fn new(context: &Context, chain: &Chain, index: usize, seams: &Seams, division: Division) -> Self {
        let is_carry = |node: NodeId| matches!(chain.cells[index].reads.get(&node), Some(Read::Carry { .. }));
        let scatters_carries =
            |it: &Self| it.exchanges.iter().all(|exchange| exchange.is_scattered || !is_carry(exchange.node));
        let sending = |sends_ahead| Self::sending(context, chain, index, seams, division, sends_ahead);
        division.scatters.then(|| sending(false)).filter(scatters_carries).unwrap_or_else(|| sending(true))
    }

    /// With `sends_ahead`, the step that computes a carried operand also sends it. Otherwise the one that uses it does.
    fn sending(
        context: &Context,
        chain: &Chain,
        index: usize,
        seams: &Seams,
        division: Division,
        sends_ahead: bool,
    ) -> Self {
        let cell = &chain.cells[index];
        let nest = &cell.view.nest;
        let segments: Arena<NodeId, _> = (nest.cell.ids())
            .map(
                |id| if cell.view.is_row[id] { seams.segments(cell, id, division.units) } else { Vec::new() },
            )
            .collect();
        let covering = |node: NodeId| segments[node].iter().map(|segment| segment.lane);
        let next_of = |node: NodeId| {
            if let Some(Read::Carry { next, .. }) = cell.reads.get(&node) { Some(*next) } else { None }
        };
        let is_stream = |node: NodeId| matches!(cell.reads.get(&node), Some(Read::Stream(_)));
        let sent_ahead = |node: NodeId| next_of(node).filter(|_| sends_ahead);

        let stored = cell.results.iter().map(|write| write.value);
        let checks = nest.cell.ids().filter(|&id| matches!(nest.cell[id].op(), Some(Op::Check(_))));
        let carried = cell.reads.keys().filter_map(|&node| Some((node, next_of(node)?)));
        let carried =
            carried.flat_map(|(carry, next)| covering(carry).map(move |lane| Lane { node: next, ..lane }));
        let roots = Vec::from_iter(
            stored.chain(chain.handed_over(index)).chain(checks).flat_map(covering).chain(carried),
        );
        let needs = |lane: Lane| match (nest.cell[lane.node].op(), nest.cell[lane.node].args()) {
            (Some(Op::MatMul), &[left, _]) if is_stream(left) || sent_ahead(left).is_some() => Vec::new(),
            (Some(Op::MatMul | Op::Reduce(_)), &[row, ..]) => covering(row).collect(),
            (None, [_]) => vec![lane.index(nest)],
            (None, _) => Vec::from_iter(next_of(lane.node).map(|node| Lane { node, ..lane })),
            _ => lane.arguments(nest),
        };
        let uses = Uses::new(roots, needs);
        let lanes = uses.lanes();
        let mut matmuls = Matmul::among(context, nest, lanes.iter().copied());
        matmuls.iter_mut().for_each(|matmul| matmul.depth = cell.view.span(matmul.operand));
        let gates = matmuls.iter().flat_map(|matmul| &matmul.gates);
        let addends = gates.map(|&gate| (gate, addends(nest, gate, &uses))).collect();

        // Streams arrive whole, and so does what was sent ahead.
        let phase = nest.phases(|Use { value, cut, .. }| match cut {
            Some(Cut::Row | Cut::Rearrange) => unreachable!("a chain has no such operation"),
            Some(Cut::Operand) => usize::from(!is_stream(value) && sent_ahead(value).is_none()),
            Some(Cut::Reduction) => 1,
            // Matrices are weights, a thread holds its unit of every part of a concatenation, and has each index.
            Some(Cut::Matrix | Cut::Concat | Cut::Index) | None => 0,
        });
        let operands = matmuls.iter().filter(|matmul| !is_stream(matmul.operand)).map(|matmul| {
            let node = matmul.operand;
            Exchange {
                phase: phase[matmul.gates[0].node],
                node,
                sent: sent_ahead(node).unwrap_or(node),
                is_reduction: false,
                parts: segments[node].len(),
                if_scaled: None,
                is_scattered: false,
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
            if_scaled: None,
            is_scattered: false,
        });
        let mut exchanges = Vec::from_iter(operands.chain(reductions));
        exchanges.sort_by_key(|exchange| (exchange.phase, exchange.node, exchange.is_reduction));
        exchanges.dedup();

        let part = |lane: &Lane| match lane.column {
            Column::Unit(first) if first == 0 || !chain.is_fed(index, lane.node) => Part::Own(first),
            _ => Part::Rows,
        };
        let wanted = matmuls.iter().map(|matmul| (matmul.operand, Part::Operand));
        let wanted = wanted.chain(lanes.iter().map(|lane| (lane.node, part(lane))));
        let inbox =
            wanted.filter(|&(node, _)| is_stream(node)).map(|(stream, part)| Delivery { stream, part });
        let inbox = Vec::from_iter(inbox.collect::<BTreeSet<_>>());

        let is_late = nest.analyse(|node, is_late| {
            matches!(node.kind, NodeKind::Op(Op::MatMul | Op::Reduce(_), _) | NodeKind::Lookup(_))
                || node.args().iter().any(|&arg| is_late[arg])
        });
        let mut iteration = Self {
            lanes,
            segments,
            phases: phase,
            is_late,
            matmuls,
            addends,
            chained: BTreeMap::new(),
            inbox,
            exchanges,
        };
        for phase in (1..=iteration.last_phase()).filter(|_| division.scatters) {
            iteration.scatter_if_no_more(nest, phase, &uses);
        }
        let gathered = iteration.exchanges.iter().filter(|it| !it.is_reduction && !it.is_scattered);
        let in_order = iteration.operands().chain(gathered.map(|it| it.node));
        let chained =
            matmuls::chained(nest, in_order.flat_map(|operand| iteration.matmuls_of(operand)), &uses);
        iteration.chained.extend(chained);
        iteration
    }

    fn scatter_if_no_more(&mut self, nest: &Nest, phase: usize, uses: &Uses) {
        let operands = Vec::from_iter(self.in_phase(phase).filter(|&at| !self.exchanges[at].is_reduction));
        let matmuls = || operands.iter().flat_map(|&at| self.matmuls_of(self.exchanges[at].node));
        let chained = matmuls::chained(nest, matmuls(), uses);
        let sums = matmuls().map(|matmul| matmul.gates.len()).sum::<usize>() - chained.len();
        if sums <= operands.iter().map(|&at| self.exchanges[at].parts).sum() {
            self.chained.extend(chained);
            operands.into_iter().for_each(|at| self.exchanges[at].is_scattered = true);
        }
    }

    pub fn matmuls_of(&self, operand: NodeId) -> impl Iterator<Item = &Matmul> {
        self.matmuls.iter().filter(move |matmul| matmul.operand == operand)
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

    /// What brings a matmul its operand, unless that is an input.
    pub fn exchange_of(&self, matmul: &Matmul) -> Option<&Exchange> {
        self.exchanges.iter().find(|exchange| !exchange.is_reduction && exchange.node == matmul.operand)
    }

    /// The gates of a matmul that no later one starts from.
    pub fn finished(&self, matmul: &Matmul) -> impl Iterator<Item = Lane> {
        matmul.gates.iter().copied().filter(|gate| self.chained.values().all(|earlier| earlier != gate))
    }

    /// The units of a head, if each needs nothing of the others: all that is exchanged meets only diagonal blocks.
    pub fn head(&self, nest: &Nest, units: usize) -> Option<usize> {
        self.exchanges.iter().all(|exchange| !exchange.is_reduction && exchange.parts == 1).then_some(())?;
        let exchanged = self.matmuls.iter().filter(|matmul| !self.is_of_input(matmul));
        let heads = exchanged.flat_map(|matmul| &matmul.gates).map(|gate| {
            let [blocks, depth, columns] = nest.cell[nest.cell[gate.node].args()[1]].shape.as_matrix()?;
            (gate.column == Column::Unit(0) && depth == columns && blocks * depth == units).then_some(depth)
        });
        heads.reduce(|a, b| a.filter(|_| a == b))?
    }

    /// The numbers of each row that a thread stores at every step.
    pub fn stores(&self, cell: &Cell) -> usize {
        let at_each_step = cell.results.iter().filter(|write| cell.stores_throughout(write));
        at_each_step.map(|write| self.segments[write.value].len()).sum()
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
