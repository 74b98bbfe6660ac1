//! The compute warps of a resident kernel: load weights and state, then run the cell iteration after iteration.

use std::collections::BTreeMap;

use wavefold_ir::nests::{Nest, NodeId, NodeKind};
use wavefold_ir::{Affine, DType, Op};

use super::chain::{Cell, Read};
use super::exchanges;
use super::frame::Frame;
use super::iteration::{Iteration, Part};
use super::placement::{Placement, Weights};
use super::ragged::idle_value;
use crate::cell::faults;
use crate::cell::lanes::{self, Column, Lane, Store, Values};
use crate::cell::matmuls::Matmul;
use crate::cuda::{Engine, Expr, Format, Instruction, exprs, held_type, number_type, pointer, wf};
use crate::emit::KernelBuilder;
use crate::plan::protocol::Action;
use crate::plan::{Formula, Scope, Scratch};
use crate::storage::ScratchId;

struct Writer<'w> {
    frame: &'w Frame<'w>,
    index: usize,
    cell: &'w Cell,
    nest: &'w Nest,
    iteration: &'w Iteration,
    placement: &'w Placement,
    values: Values<'w>,
    own_layer: Expr,
    unit: Expr,
    inbox: Expr,
    /// What goes to the layer above, and the value that it takes.
    outlets: Vec<(Expr, NodeId)>,
    weights: Vec<Expr>,
    exchanges: Vec<Expr>,
    /// The registers of each carried lane, and the lane that refills them.
    carries: Vec<(Lane, Expr, Lane)>,
    /// Where each carry waits for the next chunk of steps, as `[parity][own_layer][row][column]`.
    parked: BTreeMap<NodeId, ScratchId>,
}

pub(super) fn write(code: &mut KernelBuilder, frame: &Frame, index: usize) {
    let (resident, block) = (frame.resident, &frame.block);
    let (cell, iteration, group) = (&resident.chain.cells[index], &resident.iterations[index], frame.group());
    let nest = &code.context.schedule.nests.nests[cell.nest];
    code.comment(format!(
        "Layers {} to {}: the weights and the state stay on chip.",
        cell.layers.start,
        cell.layers.end - 1
    ));
    let (point, own_layer) = frame.locate(code, index);
    let mut writer = Writer {
        frame,
        index,
        cell,
        nest,
        iteration,
        placement: &frame.layout.placements[index],
        values: Values::new(nest),
        own_layer,
        unit: code.typed("int", "unit", block.dot("unit").call(Vec::new())),
        inbox: frame.inbox(code, index),
        outlets: Vec::new(),
        weights: Vec::new(),
        exchanges: Vec::new(),
        carries: Vec::new(),
        parked: BTreeMap::new(),
    };
    writer.load_weights(code, &point);
    writer.open_tables(code, &point);
    writer.load_state(code, &point);
    writer.open_outlets(code);
    let first_storing_iteration = writer.first_storing_iteration(code, &point);
    code.run(block.dot("start").call(Vec::new()));
    let [idles_first, idles_last] = resident.ends.as_ref().map_or([false; 2], |ends| ends[index].sides(cell));
    code.when(idles_first.into(), |code| writer.idle(code, &point, [0.into(), block.dot("idle_iterations")]));
    frame.each_iteration(code, cell, &point, (0.into(), 1), |code, now, point| {
        writer.recall_carries(code);
        if let Some(ends) = &resident.ends {
            let (node, position) = ends[index].position(code, point);
            let value = lanes::filled(DType::I64, Expr::from("int").call(exprs![position]));
            writer.values.define(code, Lane::new(nest, node, Column::Unit(0)), value);
        }
        iteration.actions(group).into_iter().for_each(|action| writer.act(code, action, now));
        writer.check(code, now);
        writer.finish_iteration(code, now, point, now.at_least(&first_storing_iteration));
    });
    let finished = [block.dot("idle_iterations") + block.dot("iterations"), block.dot("all_iterations")];
    code.when(idles_last.into(), |code| writer.idle(code, &point, finished));
    for (exchange, name) in iteration.exchanges.iter().zip(&writer.exchanges) {
        if exchange.phase == 0 && group.scope == Scope::Cluster {
            code.comment("A block must outlive what its peers send to it.");
            code.run(name.dot("wait_for_previous").call(exprs![block.dot("iterations")]));
        }
    }
}

impl<'w> Writer<'w> {
    fn name(&self, code: &KernelBuilder, node: NodeId, suffix: &str) -> String {
        format!("{} {suffix}", lanes::name(code.context, self.nest, node))
    }

    fn width(&self, node: NodeId) -> usize {
        self.nest.cell[node].shape.width()
    }

    fn dtype(&self, node: NodeId) -> DType {
        self.nest.cell[node].dtype
    }

    fn load_weights(&mut self, code: &mut KernelBuilder, point: &[Expr]) {
        let group = self.frame.group();
        for (matmul, &Weights { packing, held, at }) in
            self.iteration.matmuls.iter().zip(&self.placement.weights)
        {
            let packed = matmul.pack(code.plan, self.nest, packing, group.units() / 8);
            if group.engine == Engine::Warpgroup {
                code.plan.use_instruction(Instruction::new(packing.format, group.rows));
            }
            let args = exprs![
                &self.frame.block,
                code.storage(packed),
                code.flat_index(self.nest, &matmul.axes, point)
            ];
            let weights = wf("Weights").of(exprs!["Block", packing.ty(), held, at]).call(args);
            self.weights.push(code.constant(&self.name(code, matmul.matrix(self.nest), "on chip"), weights));
        }
        for &lane in self
            .iteration
            .lanes
            .iter()
            .filter(|lane| self.cell.reads.get(&lane.node) == Some(&Read::Constant))
        {
            let column = wf("least").call(exprs![lane.column.index(&self.unit), self.width(lane.node) - 1]);
            let address =
                code.source(self.nest.cell[lane.node].source().expect("constants are reads"), point);
            self.values.define(code, lane, lanes::filled(self.dtype(lane.node), address.at(column)));
        }
    }

    /// Prepares what follows from where a value lies: the numbers of columns, and tables to look rows up in.
    fn open_tables(&mut self, code: &mut KernelBuilder, point: &[Expr]) {
        for &lane in &self.iteration.lanes {
            let column = wf("least").call(exprs![lane.column.index(&self.unit), self.width(lane.node) - 1]);
            match &self.nest.cell[lane.node].kind {
                NodeKind::Op(Op::Columns(_), _) => {
                    self.values.define(code, lane, lanes::filled(DType::I64, column));
                }
                NodeKind::Lookup(lookup) => {
                    let element = code.source(&lookup.source, &[point, &[Expr::row()]].concat()) + column;
                    let table = faults::table(code, lookup, element.of_row());
                    self.values.set_table(lane, code.constant(&self.name(code, lane.node, "table"), table));
                }
                _ => {}
            }
        }
    }

    fn load_state(&mut self, code: &mut KernelBuilder, point: &[Expr]) {
        let (resident, block) = (self.frame.resident, &self.frame.block);
        let mut starts = BTreeMap::new();
        for (&node, read) in &self.cell.reads {
            let Read::Carry { next, initial } = read else { continue };
            let (mut address, dtype) = (code.source(initial, point), self.dtype(node));
            if self.frame.is_chunked() {
                let bytes = 2 * self.cell.layers.len() * self.width(node) * dtype.held_as().bytes();
                let scratch = Scratch::workspace(
                    self.name(code, node, "parked"),
                    pointer(dtype),
                    Formula::product(resident.chain.batch.iter().copied()) * bytes,
                );
                self.parked.insert(node, code.plan.scratch(scratch));
                address = self.frame.first_step.equals(0).select(address, self.parking(code, node, 0));
            }
            let start = code.constant(&self.name(code, *next, "at start"), address.of_row());
            for &lane in self.iteration.lanes.iter().filter(|lane| lane.node == node) {
                let ty = match dtype {
                    _ if self.cell.short_length == Some(node) => wf("RowLengths").of(exprs!["Block"]),
                    DType::F32 => wf("Carry").of(exprs!["Block", self.width(node)]),
                    _ => wf("Carry").of(exprs!["Block", self.width(node), number_type(dtype)]),
                };
                let carry = ty.call(exprs![block, &start, lane.column.index(&self.unit)]);
                self.carries.push((
                    lane,
                    code.variable(&self.name(code, *next, "carry"), carry),
                    Lane { node: *next, ..lane },
                ));
            }
            starts.insert(node, start);
        }
        self.exchanges = exchanges::open(code, self.frame, self.index);
        for (exchange, name) in
            self.iteration.exchanges.iter().zip(&self.exchanges).filter(|(it, _)| it.phase == 0)
        {
            code.run(name.dot("start_from").call(exprs![&starts[&exchange.node]]));
        }
    }

    /// The row of a carry that the previous launch left, or with `ahead` that this one leaves.
    fn parking(&self, code: &mut KernelBuilder, node: NodeId, ahead: usize) -> Expr {
        let own_layer = (&self.frame.first_step / self.frame.layout.chunk + ahead) % 2
            * self.cell.layers.len()
            + &self.own_layer;
        code.storage(self.parked[&node]) + (own_layer * &self.frame.rows + Expr::row()) * self.width(node)
    }

    fn recall_carries(&mut self, code: &mut KernelBuilder) {
        for (lane, registers, _) in &self.carries {
            self.values.define(code, *lane, registers.dot("previous").call(Vec::new()));
        }
    }

    /// Iterations in which no row has work: they only store zeros and the state as it stands.
    fn idle(&mut self, code: &mut KernelBuilder, point: &[Expr], [from, to]: [Expr; 2]) {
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
            self.finish_iteration(code, &iteration, &point, true.into());
        });
        self.values = working;
    }

    fn act(&mut self, code: &mut KernelBuilder, action: Action, now: &Expr) {
        match action {
            Action::AwaitInbox => code.run(self.inbox.dot("wait").call(exprs![now])),
            Action::ReadInbox => self.read_inbox(code, now),
            Action::ReleaseInbox => code.run(self.inbox.dot("release").call(exprs![now])),
            Action::Await(index) => code.run(self.exchanges[index].dot("wait").call(exprs![now])),
            Action::AwaitPrevious(index) => {
                code.run(self.exchanges[index].dot("wait_for_previous").call(exprs![now]))
            }
            Action::Send(index) => {
                let value = self.contribution(code, index);
                let is_reduction = self.iteration.exchanges[index].is_reduction;
                let args = if is_reduction { exprs![now, value] } else { exprs![now, &self.unit, value] };
                code.run(self.exchanges[index].dot("send").call(args));
            }
            Action::Use(index) => {
                let (exchange, name) = (self.iteration.exchanges[index], self.exchanges[index].clone());
                if exchange.is_reduction {
                    let total = name.dot("total").call(exprs![now]);
                    let total = lanes::converted(total, DType::F32, self.dtype(exchange.node));
                    self.values.define(code, Lane { node: exchange.node, column: Column::Fixed(0) }, total);
                } else {
                    self.multiply(
                        code,
                        exchange.node,
                        name.dot(if exchange.phase == 0 { "previous" } else { "current" }).call(exprs![now]),
                    );
                }
            }
            Action::ReduceKSlices(index) => self.split_k_reduction(code, &self.iteration.matmuls[index]),
            Action::HandOver => {
                for (outlet, node) in &self.outlets {
                    let value = self.values.compute(code, Lane::new(self.nest, *node, Column::Unit(0)));
                    code.run(outlet.dot("send").call(exprs![now, &self.unit, value]));
                }
            }
        }
    }

    fn read_inbox(&mut self, code: &mut KernelBuilder, now: &Expr) {
        for (&delivery, &offset) in self.iteration.inbox.iter().zip(&self.placement.deliveries) {
            let lanes = self.iteration.lanes.iter().filter(|lane| lane.node == delivery.stream);
            match delivery.part {
                Part::Operand => {
                    let runs = self.frame.resident.chain.runs.iter();
                    let runs = runs
                        .filter(|run| run.cell == self.index && !run.feeds.contains_key(&delivery.stream));
                    let is_from_memory = runs
                        .map(|run| self.frame.is_in(&self.cell.layers, 0, &run.layers))
                        .fold(false.into(), Expr::or);
                    let tile =
                        self.inbox.dot("tile").of(exprs![self.placement.delivered(delivery).ty(), offset]);
                    self.multiply(code, delivery.stream, tile.call(exprs![now, is_from_memory]));
                }
                Part::Own(first) => {
                    let element = match self.cell.element_bytes(code.context, delivery.stream) {
                        2 => Format::new(code.context.request.precision, false).ty().scoped("Element"),
                        _ => held_type(self.dtype(delivery.stream)),
                    };
                    let value = self.inbox.dot("read_own").of(exprs![element, offset]).call(exprs![now]);
                    self.values.define(
                        code,
                        Lane { node: delivery.stream, column: Column::Unit(first) },
                        value,
                    );
                }
                Part::Rows => {
                    for &lane in lanes.filter(|&&lane| !self.iteration.has_own(lane)) {
                        let read = self.inbox.dot("read").of(exprs![
                            held_type(self.dtype(lane.node)),
                            self.width(lane.node),
                            offset
                        ]);
                        self.values.define(code, lane, read.call(exprs![now, lane.column.index(&self.unit)]));
                    }
                }
            }
        }
    }

    fn multiply(&mut self, code: &mut KernelBuilder, operand: NodeId, tile: Expr) {
        let is_split = self.frame.group().k_slices > 1;
        for (matmul, weights) in
            self.iteration.matmuls.iter().zip(&self.weights).filter(|(matmul, _)| matmul.operand == operand)
        {
            let starts = if is_split {
                matmul.starts(&self.iteration.chained, &mut self.values)
            } else {
                let starts = matmul.gates.iter().map(|gate| {
                    let terms = self.iteration.addends[gate]
                        .iter()
                        .filter_map(|&term| self.values.take_term(code, term));
                    match terms.fold(Expr::Int(0), |sum, term| sum + term) {
                        Expr::Int(0) => Expr::from("Value").call(exprs![0]),
                        sum => sum,
                    }
                });
                Expr::List(starts.collect())
            };
            let matrix = matmul.matrix(self.nest);
            let gates = code.constant(
                &self.name(code, matrix, "matmul"),
                weights.dot("times").call(exprs![&tile, starts]),
            );
            matmul.gates.iter().enumerate().for_each(|(gate, &lane)| self.values.set(lane, gates.at(gate)));
        }
    }

    fn split_k_reduction(&mut self, code: &mut KernelBuilder, matmul: &Matmul) {
        let gates: Vec<_> = self.iteration.finished(matmul).collect();
        let parts = Expr::List(gates.iter().map(|&gate| self.values.get(gate)).collect());
        let reduce_k_slices =
            wf("reduce_k_slices").of(exprs!["Block", self.placement.tiles_end, gates.len()]);
        let name = self.name(code, matmul.matrix(self.nest), "total");
        let totals = code.constant(&name, reduce_k_slices.call(exprs![&self.frame.block, parts]));
        gates.into_iter().enumerate().for_each(|(at, gate)| self.values.set(gate, totals.at(at)));
    }

    /// Whether the thread holds a column of a value, in the lane that starts at `start`.
    fn in_row(&self, node: NodeId, start: usize) -> Expr {
        let (resident, group) = (self.frame.resident, self.frame.group());
        let columns = resident.units.min(self.width(node) - start);
        if columns == group.units() { true.into() } else { self.unit.less(columns) }
    }

    fn contribution(&mut self, code: &mut KernelBuilder, index: usize) -> Expr {
        let exchange = self.iteration.exchanges[index];
        let how = match self.nest.cell[exchange.node].op() {
            Some(&Op::Reduce(how)) if exchange.is_reduction => lanes::reduction(how),
            _ => {
                let lanes = lanes::covering(self.nest, exchange.sent, self.frame.resident.units);
                let mut parts = Vec::from_iter(lanes.map(|(_, lane)| self.values.compute(code, lane)));
                return if exchange.parts > 1 { Expr::List(parts) } else { parts.remove(0) };
            }
        };
        let nothing = Expr::from("Value").call(exprs![how.scoped("nothing").call(Vec::new())]);
        lanes::covering(self.nest, exchange.sent, self.frame.resident.units).fold(
            nothing,
            |total, (start, lane)| {
                let term =
                    lanes::converted(self.values.compute(code, lane), self.dtype(lane.node), DType::F32);
                let args = exprs![total, self.in_row(exchange.sent, start), term];
                code.constant("part", wf("include").of(exprs![&how]).call(args))
            },
        )
    }

    fn check(&mut self, code: &mut KernelBuilder, now: &Expr) {
        let rows = self.frame.block.dot("own_rows").call(exprs![now]);
        for (id, node) in self.nest.cell.iter() {
            let Some(&Op::Check(fault)) = node.op() else { continue };
            for (start, lane) in lanes::covering(self.nest, id, self.frame.resident.units) {
                let holds = self.values.compute(code, lane);
                faults::check(code, fault, &rows, self.in_row(id, start), holds);
            }
        }
    }

    fn open_outlets(&mut self, code: &mut KernelBuilder) {
        let (frame, resident) = (self.frame, self.frame.resident);
        for run in resident.chain.fed_by(self.index) {
            let placement = &frame.layout.placements[run.cell];
            for (&delivery, &offset) in resident.iterations[run.cell].inbox.iter().zip(&placement.links) {
                let Some(&(_, node)) = run.feeds.get(&delivery.stream) else { continue };
                let outlet = match delivery.part {
                    Part::Own(_) => wf("OwnOutlet").of(exprs!["Block", offset, "Link"]),
                    _ => wf("Outlet").of(exprs![
                        "Block",
                        placement.delivered(delivery).ty(),
                        self.width(node),
                        offset,
                        "Link"
                    ]),
                };
                let args = exprs![
                    &frame.block,
                    frame.link(code, true),
                    frame.is_in(&self.cell.layers, 1, &run.layers)
                ];
                let outlet = code.constant(&self.name(code, node, "outlet"), outlet.call(args));
                self.outlets.push((outlet, node));
            }
        }
    }

    /// The first iteration at which the layer may store anything. Most layers then skip all stores with one branch.
    fn first_storing_iteration(&self, code: &mut KernelBuilder, point: &[Expr]) -> Expr {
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

    /// Stores results, if `may_store`, and moves the carries on.
    fn finish_iteration(&mut self, code: &mut KernelBuilder, now: &Expr, point: &[Expr], may_store: Expr) {
        let mut targets = Vec::new();
        for write in &self.cell.results {
            targets.push((
                write.value,
                code.address(&write.target, point),
                code.pins_hold(&write.only_at, point),
            ));
        }
        for (&node, read) in self.cell.reads.iter().filter(|(node, _)| self.parked.contains_key(node)) {
            if let Read::Carry { next, .. } = read {
                let is_last = point[self.cell.time].equals(&self.frame.first_step + &self.frame.steps - 1);
                targets.push((*next, self.parking(code, node, 1), is_last));
            }
        }
        let mut stores = Vec::new();
        for (node, address, condition) in targets {
            for (start, lane) in lanes::covering(self.nest, node, self.frame.resident.units) {
                let (value, in_row) = (self.values.compute(code, lane), self.in_row(node, start));
                let (address, condition) = (address.clone(), condition.clone());
                stores.push(Store { address, condition, column: &self.unit + start, in_row, value });
            }
        }
        code.when(may_store, |code| {
            let rows = code.constant("rows", self.frame.block.dot("own_rows").call(exprs![now]));
            stores.into_iter().for_each(|store| store.write(code, &rows));
        });
        for (_, registers, next) in &self.carries {
            let value = self.values.compute(code, *next);
            code.run(registers.dot("keep").call(exprs![value]));
        }
    }
}
