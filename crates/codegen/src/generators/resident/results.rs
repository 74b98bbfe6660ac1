//! How the compute warps store a cell's results, check its assertions and move its carries on.

use wavefold_ir::nests::{NodeId, Write};
use wavefold_ir::{Affine, Op};

use super::chain::Read;
use super::compute::Writer;
use super::ragged::idle_value;
use crate::cell::faults;
use crate::cell::lanes::{Lane, Store, Values};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;

/// One iteration, as the code names it.
#[derive(Clone, Copy)]
pub(super) struct Now<'a> {
    pub iteration: &'a Expr,
    pub point: &'a [Expr],
    /// False only if it stores nothing.
    pub may_store: &'a Expr,
}

impl Writer<'_> {
    /// The first iteration at which the layer may store anything. Most layers then skip all stores with one branch.
    pub fn first_storing_iteration(&self, code: &mut KernelBuilder, point: &[Expr]) -> Expr {
        let last_step = (self.cell.time, Affine::from(self.frame.resident.chain.length) - 1);
        let early = self.cell.results.iter().filter(|write| !write.only_at.contains(&last_step));
        let stores_early = early.map(|write| {
            let pins = write
                .only_at
                .iter()
                .filter(|(axis, value)| self.cell.is_fixed(*axis) && value.axes().count() == 0);
            code.pins_hold(&Vec::from_iter(pins.cloned()), point)
        });
        let late = self.frame.block.dot("iterations") - self.frame.group().subtiles;
        let iteration = stores_early.fold(false.into(), Expr::or).select(Expr::Int(0), late);
        code.constant("first storing iteration", wf("in_register").call(exprs![iteration]))
    }

    /// Stores the results that are `due`.
    pub fn store(&mut self, code: &mut KernelBuilder, now: Now, due: impl Fn(&Write) -> bool) {
        let mut stores = Vec::new();
        for write in self.cell.results.iter().filter(|write| due(write)) {
            let address = code.address(&write.target, now.point) + self.frame.head_start(self.cell, write.value);
            let condition = code.pins_hold(&write.only_at, now.point);
            stores.extend(self.stores(code, [write.value; 2], address, condition));
        }
        self.write_stores(code, now, stores);
    }

    /// Hands the carries to the next step, which may be in the next launch.
    pub fn move_on(&mut self, code: &mut KernelBuilder, now: Now) {
        let mut stores = Vec::new();
        for (&node, read) in &self.cell.reads {
            if let (&Read::Carry { next, .. }, true) = (read, self.parked.contains_key(&node)) {
                let is_last = now.point[self.cell.time].equals(&self.frame.first_step + &self.frame.steps - 1);
                let address = self.parking(code, node, 1) + self.frame.head_start(self.cell, node);
                stores.extend(self.stores(code, [node, next], address, is_last));
            }
        }
        self.write_stores(code, now, stores);
        for (_, registers, next) in &self.carries {
            let value = self.values.compute(code, *next);
            code.run(registers.dot("keep").call(exprs![value]));
        }
    }

    /// Of a value, in the segments of one `like` it.
    fn stores(&mut self, code: &mut KernelBuilder, [like, value]: [NodeId; 2], address: Expr, condition: Expr) -> Vec<Store> {
        let each = self.iteration.segments[like].iter().map(|&segment| Store {
            address: address.clone(),
            condition: condition.clone(),
            column: &self.unit + segment.start,
            in_row: self.holds(segment),
            value: self.values.compute(code, Lane { node: value, ..segment.lane }),
        });
        each.collect()
    }

    fn write_stores(&self, code: &mut KernelBuilder, now: Now, stores: Vec<Store>) {
        if stores.is_empty() {
            return;
        }
        code.when(now.may_store.clone(), |code| {
            let rows = code.constant("rows", self.frame.block.dot("own_rows").call(exprs![now.iteration]));
            stores.into_iter().for_each(|store| store.write(code, &rows));
        });
    }

    pub fn check(&mut self, code: &mut KernelBuilder, iteration: &Expr) {
        let rows = self.frame.block.dot("own_rows").call(exprs![iteration]);
        for (id, node) in self.nest.cell.iter() {
            let Some(&Op::Check(fault)) = node.op() else { continue };
            for &segment in &self.iteration.segments[id] {
                let holds = self.values.compute(code, segment.lane);
                faults::check(code, fault, &rows, self.holds(segment), holds);
            }
        }
    }

    /// Iterations in which no row has work: they only store zeros and the state as it stands.
    pub fn idle(&mut self, code: &mut KernelBuilder, point: &[Expr], [from, to]: [Expr; 2]) {
        let working = std::mem::replace(&mut self.values, Values::new(self.nest));
        code.comment("No row of the tile has these steps.");
        code.repeat(wf("u32"), "idle iteration", [from, to, 1.into()], |code, iteration| {
            self.recall_carries(code);
            let is_result = |lane: &&Lane| self.nest.writes.iter().any(|write| write.value == lane.node);
            for &lane in self.iteration.lanes.iter().filter(is_result) {
                let idle = idle_value(&code.context.schedule.nests, self.cell, lane.node);
                let value = self.values.compute(code, Lane::new(self.nest, idle, lane.column));
                self.values.set(lane, value);
            }
            let point = self.frame.point_at(code, self.cell, point, iteration.clone());
            let now = Now { iteration: &iteration, point: &point, may_store: &true.into() };
            self.store(code, now, |_| true);
            self.move_on(code, now);
        });
        self.values = working;
    }
}
