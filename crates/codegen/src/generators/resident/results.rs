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
    /// False only if it stores nothing but through cursors.
    pub may_store: &'a Expr,
}

impl Writer<'_> {
    /// The first iteration at which the layer may store a result that has no cursor. One branch then skips all those.
    pub fn first_storing_iteration(&self, code: &mut KernelBuilder, point: &[Expr]) -> Expr {
        let last_step = (self.cell.time, Affine::from(self.frame.resident.chain.length) - 1);
        let early = self.cell.results.iter().enumerate().filter(|(index, write)| {
            !self.cursors.contains_key(index) && !write.only_at.contains(&last_step)
        });
        let stores_early = early.map(|(_, write)| {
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

    /// Declares a cursor for each result that is stored at every step, at addresses that are evenly spaced.
    pub fn open_cursors(&mut self, code: &mut KernelBuilder, point: &[Expr]) {
        let (cell, block) = (self.cell, &self.frame.block);
        let [row] = cell.rows[..] else { return };
        let mut first = point.to_vec();
        (first[row], first[cell.time]) =
            (block.dot("first_row") + block.dot("own_row"), self.frame.first_step.clone());
        for (index, write) in
            cell.results.iter().enumerate().filter(|(_, write)| cell.stores_throughout(write))
        {
            let Some((by_row, by_step)) =
                code.pitch(&write.target, row).zip(code.pitch(&write.target, cell.time))
            else {
                continue;
            };
            let start =
                code.address(&write.target, &first) + self.frame.head_start(cell, write.value) + &self.unit;
            let is_wanted = code.pins_hold(&write.only_at, point);
            let cursor = wf("cursor").call(exprs![block, is_wanted, start, by_row, by_step]);
            self.cursors.insert(index, code.variable(&self.name(code, write.value, "cursor"), cursor));
        }
    }

    /// Stores the results that are `due`.
    pub fn store(&mut self, code: &mut KernelBuilder, now: Now, due: impl Fn(&Write) -> bool) {
        let due = Vec::from_iter(self.cell.results.iter().enumerate().filter(|(_, write)| due(write)));
        // The values are declared outside the branch, since others may need them.
        for segment in due.iter().flat_map(|(_, write)| &self.iteration.segments[write.value]) {
            self.values.compute(code, segment.lane);
        }
        let mut stores = Vec::new();
        for (index, write) in due {
            let Some(cursor) = self.cursors.get(&index) else {
                let address =
                    code.address(&write.target, now.point) + self.frame.head_start(self.cell, write.value);
                let condition = code.pins_hold(&write.only_at, now.point);
                stores.extend(self.stores(code, [write.value; 2], address, condition));
                continue;
            };
            for &segment in &self.iteration.segments[write.value] {
                let args =
                    exprs![now.iteration, segment.start, self.holds(segment), self.values.get(segment.lane)];
                code.run(cursor.dot("store").call(args));
            }
            code.run(cursor.dot("move_on").call(exprs![now.iteration]));
        }
        self.write_stores(code, now, stores);
    }

    fn write_stores(&self, code: &mut KernelBuilder, now: Now, stores: Vec<Store>) {
        code.when(now.may_store.clone().and((!stores.is_empty()).into()), |code| {
            let rows = code.constant("rows", self.frame.block.dot("own_rows").call(exprs![now.iteration]));
            stores.into_iter().for_each(|store| store.write(code, &rows));
        });
    }

    /// Hands the carries to the next step, which may be in the next launch.
    pub fn move_on(&mut self, code: &mut KernelBuilder, now: Now) {
        let mut stores = Vec::new();
        for (&node, read) in &self.cell.reads {
            if let (&Read::Carry { next, .. }, true) = (read, self.parked.contains_key(&node)) {
                let is_last =
                    now.point[self.cell.time].equals(&self.frame.first_step + &self.frame.steps - 1);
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
    fn stores(
        &mut self,
        code: &mut KernelBuilder,
        [like, value]: [NodeId; 2],
        address: Expr,
        condition: Expr,
    ) -> Vec<Store> {
        let each = self.iteration.segments[like].iter().map(|&segment| Store {
            address: address.clone(),
            condition: condition.clone(),
            column: &self.unit + segment.start,
            in_row: self.holds(segment),
            value: self.values.compute(code, Lane { node: value, ..segment.lane }),
        });
        each.collect()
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
