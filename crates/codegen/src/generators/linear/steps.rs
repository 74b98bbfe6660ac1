//! One thread's walk along time, for one element of the carries.

use wavefold_ir::nests::{LinearScan, Nest, NodeId, Write};

use crate::cell::lanes::{self, Column, Lane, Values};
use crate::cuda::{Expr, wf};
use crate::emit::KernelBuilder;

/// The most steps whose loads are in flight together.
pub(super) const MOST_AHEAD: usize = 8;
/// Registers for the loads that are in flight.
const MOST_LOADS: usize = 32;

/// Where a thread's element lies.
pub(super) struct Walker<'a> {
    pub nest: &'a Nest,
    pub scan: &'a LinearScan,
    /// At the first step.
    pub point: Vec<Expr>,
    /// The row within the carries' tensors.
    pub row: Expr,
    pub unit: Expr,
}

/// A loop over `from..to` in whole groups, and then one over the rest. `write` gets the indices of one turn.
pub(super) fn in_groups(
    code: &mut KernelBuilder,
    hint: &str,
    [from, to]: [&Expr; 2],
    group: usize,
    write: impl Fn(&mut KernelBuilder, Vec<Expr>),
) {
    let rest = code.index("rest", to - (to - from) % group);
    let loops = [(from, &rest, group), (&rest, to, 1)];
    for (from, to, group) in loops.into_iter().take(if group == 1 { 1 } else { 2 }) {
        code.repeat(wf("Index"), hint, [from.clone(), to.clone(), group.into()], |code, first| {
            write(code, (0..group).map(|ahead| &first + ahead).collect())
        });
    }
}

impl Walker<'_> {
    /// The initial value of each carry.
    pub fn initial(&self, code: &mut KernelBuilder) -> Vec<Expr> {
        self.scan.carries.iter().map(|carry| self.load(code, self.lane(carry.read), &self.point)).collect()
    }

    /// Takes the carries in the variables `states` through some steps, at most `ahead` at a time, and makes `writes`.
    pub fn walk(
        &self,
        code: &mut KernelBuilder,
        steps: [&Expr; 2],
        ahead: usize,
        states: &[Expr],
        writes: &[&Write],
    ) {
        let (nest, carries) = (self.nest, &self.scan.carries);
        let results = || carries.iter().map(|carry| carry.next).chain(writes.iter().map(|write| write.value));
        let needed = lanes::closure(results().map(|value| self.lane(value)), |lane| lane.arguments(nest));
        let reads = needed.into_iter().filter(|lane| {
            nest.cell[lane.node].source().is_some() && carries.iter().all(|carry| carry.read != lane.node)
        });
        let varying = nest.varying_axes();
        let (moving, still): (Vec<_>, Vec<_>) =
            reads.partition(|lane| varying[lane.node].contains(&self.scan.time));
        let mut throughout = Values::new(nest);
        self.define(code, &mut throughout, &still, &self.point);
        carries
            .iter()
            .zip(states)
            .for_each(|(carry, state)| throughout.set(self.lane(carry.read), state.clone()));

        let fitting = (MOST_LOADS / moving.len().max(1)).clamp(1, MOST_AHEAD);
        in_groups(code, "t", steps, ahead.min(1 << fitting.ilog2()), |code, times| {
            // All loads come first: the compiler cannot move one above a store that might overlap it.
            let loaded = times.into_iter().map(|t| {
                let (mut point, mut values) = (self.point.clone(), throughout.clone());
                point[self.scan.time] = t;
                self.define(code, &mut values, &moving, &point);
                (point, values)
            });
            for (point, mut values) in loaded.collect::<Vec<_>>() {
                let computed: Vec<_> =
                    results().map(|value| values.compute(code, self.lane(value))).collect();
                for (write, value) in writes.iter().zip(&computed[carries.len()..]) {
                    let tensor = code.address(&write.target, &point);
                    let target = self.element(tensor, self.lane(write.value));
                    let is_wanted = code.pins_hold(&write.only_at, &point);
                    code.when(is_wanted, |code| code.assign(&target, number(value)));
                }
                states.iter().zip(computed).for_each(|(state, next)| code.assign(state, next));
            }
        });
    }

    fn lane(&self, value: NodeId) -> Lane {
        Lane::new(self.nest, value, Column::Unit(0))
    }

    /// A value with fewer rows than the carries repeats.
    fn element(&self, tensor: Expr, lane: Lane) -> Expr {
        let shape = &self.nest.cell[lane.node].shape;
        (tensor + &self.row % shape.rows() * shape.width()).at(lane.column.index(&self.unit))
    }

    fn load(&self, code: &mut KernelBuilder, lane: Lane, point: &[Expr]) -> Expr {
        let tensor = code.source(self.nest.cell[lane.node].source().expect("only reads are loaded"), point);
        lanes::filled(self.nest.cell[lane.node].dtype, self.element(tensor, lane))
    }

    fn define(&self, code: &mut KernelBuilder, values: &mut Values, lanes: &[Lane], point: &[Expr]) {
        for &lane in lanes {
            let value = self.load(code, lane, point);
            values.define(code, lane, value);
        }
    }
}

/// The number in a `Value`.
pub(super) fn number(value: &Expr) -> Expr {
    value.dot("at").at(0)
}
