//! Matmuls whose blocks exchange partial sums instead of operands: a reduce-scatter in place of an all-gather.
//!
//! The gradient of an LSTM multiplies the four gates of every unit to get one number for each. Gathering the gates would
//! bring each block four numbers for every unit of the layer. Here a block multiplies only its own gates, but for all
//! units, and sends each other block the sums of that block's units. So it receives a quarter as much.
//!
//! A warp has the same octet in each block that it sends to, and takes each such *target* as further gates. Warps that
//! share an octet divide the targets.

use std::collections::BTreeMap;
use std::ops::Range;

use super::compute::Writer;
use super::group::Group;
use super::iteration::{Exchange, Iteration};
use crate::cell::lanes::Lane;
use crate::cell::matmuls::{Matmul, Packing};
use crate::cuda::{Expr, exprs};
use crate::emit::KernelBuilder;

impl Iteration {
    pub fn is_scattered(&self, matmul: &Matmul) -> bool {
        self.exchange_of(matmul).is_some_and(|exchange| exchange.is_scattered)
    }

    /// The first exchange of a phase that is scattered, which stands for the sums of them all.
    pub fn scattering(&self, phase: usize) -> Option<usize> {
        self.in_phase(phase).find(|&index| self.exchanges[index].is_scattered)
    }

    /// The matmuls of a phase that are scattered, in the order in which they run, as positions among all.
    pub fn scattered(&self, phase: usize) -> impl Iterator<Item = usize> {
        let operands = self.in_phase(phase).map(|index| self.exchanges[index]).filter(|it| it.is_scattered);
        operands.flat_map(move |it| {
            (0..self.matmuls.len()).filter(move |&at| self.matmuls[at].operand == it.node)
        })
    }

    /// The gates that they yield.
    pub fn sums(&self, phase: usize) -> impl Iterator<Item = Lane> {
        self.scattered(phase).flat_map(|at| self.finished(&self.matmuls[at]))
    }

    /// The targets that are multiplied together. They make whole pairs of gates, and just enough to keep a tensor core busy.
    pub fn targets_at_once(&self, phase: usize) -> usize {
        if self.scattered(phase).all(|at| self.matmuls[at].gates.len() == 1) { 4 } else { 2 }
    }

    /// The part of a matmul's weights that is multiplied at once.
    pub fn at_once(&self, matmul: &Matmul, whole: Packing) -> Packing {
        match self.exchange_of(matmul).filter(|exchange| exchange.is_scattered) {
            Some(exchange) => Packing {
                gates: whole.gates.min(matmul.gates.len() * self.targets_at_once(exchange.phase)),
                ..whole
            },
            None => whole,
        }
    }
}

impl Exchange {
    /// The columns of an operand that a block receives, padding included.
    pub fn width(self, group: Group) -> usize {
        let is_own = self.is_scattered || group.window().is_some();
        self.parts * if is_own { 8 * group.octets } else { group.units() }
    }

    /// Those that a block multiplies, of an operand that is this wide.
    pub fn depth(self, whole: usize, group: Group) -> usize {
        if self.parts > 1 || self.is_scattered { self.width(group) } else { whole.min(self.width(group)) }
    }

    /// The warps that divide them.
    pub fn k_slices(self, group: Group) -> usize {
        if self.is_scattered { 1 } else { group.k_slices }
    }
}

impl Group {
    /// The blocks that one warp sends sums to.
    pub fn targets(self) -> usize {
        self.blocks.div_ceil(self.k_slices)
    }

    /// What a block receives of this many sums.
    pub fn scattered_bytes(self, sums: usize) -> usize {
        sums * self.units() * self.rows * size_of::<f32>()
    }
}

impl Writer<'_> {
    /// Multiplies and sends a few targets at a time, so that the first are on their way while the others are computed.
    pub fn scatter(&mut self, code: &mut KernelBuilder, index: usize, now: &Expr) {
        let (phase, all) = (self.iteration.exchanges[index].phase, self.frame.group().targets());
        let at_once = self.iteration.targets_at_once(phase);
        for targets in (0..all).step_by(at_once).map(|first| first..all.min(first + at_once)) {
            let partial = self.multiply_for(code, phase, targets.clone());
            for target in targets {
                let sums = Expr::List(
                    self.iteration.sums(phase).map(|gate| partial[&(target, gate)].clone()).collect(),
                );
                code.run(self.sums[&index].dot("send").call(exprs![now, target, Expr::List(vec![sums])]));
            }
        }
        code.run(self.sums[&index].dot("publish").call(exprs![now]));
    }

    /// The partial sum of each target and gate.
    fn multiply_for(
        &self,
        code: &mut KernelBuilder,
        phase: usize,
        targets: Range<usize>,
    ) -> BTreeMap<(usize, Lane), Expr> {
        let mut partial = BTreeMap::<_, Expr>::new();
        for at in self.iteration.scattered(phase) {
            let matmul = &self.iteration.matmuls[at];
            let gates = Vec::from_iter(
                targets.clone().flat_map(|target| matmul.gates.iter().map(move |&gate| (target, gate))),
            );
            let starts = gates.iter().map(|(target, gate)| match self.iteration.chained.get(gate) {
                Some(&earlier) => partial[&(*target, earlier)].clone(),
                None => Expr::List(Vec::new()),
            });
            let starts = Expr::List(vec![Expr::List(starts.collect())]);
            let times =
                self.weights[at].dot("times").of(exprs![targets.start * matmul.gates.len(), gates.len()]);
            let name = self.name(code, matmul.matrix(self.nest), "partial");
            let sums = code.constant(&name, times.call(exprs![&self.tiles[&matmul.operand], starts]));
            partial.extend(gates.into_iter().enumerate().map(|(position, key)| (key, sums.at(position))));
        }
        partial
    }

    pub fn add_sums(&mut self, code: &mut KernelBuilder, index: usize, now: &Expr) {
        let exchange = self.iteration.exchanges[index];
        let name = self.name(code, exchange.node, "totals");
        let totals = code.constant(&name, self.sums[&index].dot("totals").call(exprs![now]));
        // A gate that another's sum has started from is part of that.
        let gates = self.iteration.scattered(exchange.phase).flat_map(|at| &self.iteration.matmuls[at].gates);
        gates.for_each(|&gate| self.values.set(gate, Expr::Int(0)));
        self.iteration
            .sums(exchange.phase)
            .enumerate()
            .for_each(|(at, gate)| self.values.set(gate, totals.at(at)));
    }
}
