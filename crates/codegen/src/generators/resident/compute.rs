//! The compute warps of a resident kernel: load weights and state, then run the cell iteration after iteration.

use std::collections::BTreeMap;

use wavefold_ir::DType;
use wavefold_ir::nests::{Nest, NodeId};

use super::chain::Cell;
use super::frame::{Frame, Turns};
use super::iteration::{Iteration, Part};
use super::placement::Placement;
use super::results::Now;
use super::units::Segment;
use super::{exchanges, weights};
use crate::cell::lanes::{self, Column, Lane, Values};
use crate::cell::matmuls::Matmul;
use crate::cuda::{Expr, Format, exprs, held_type, wf};
use crate::emit::KernelBuilder;
use crate::plan::Scope;
use crate::plan::protocol::Action;
use crate::storage::ScratchId;

pub(super) struct Writer<'w> {
    pub frame: &'w Frame<'w>,
    pub index: usize,
    pub cell: &'w Cell,
    pub nest: &'w Nest,
    pub iteration: &'w Iteration,
    placement: &'w Placement,
    pub values: Values<'w>,
    pub own_layer: Expr,
    pub unit: Expr,
    inbox: Expr,
    /// What goes to the layer above, and the value that it takes.
    outlets: Vec<(Expr, NodeId)>,
    pub weights: Vec<Expr>,
    pub exchanges: Vec<Expr>,
    /// By exchange: what finds its scales, and what scatters its phase's sums.
    pub scales: BTreeMap<usize, Expr>,
    pub sums: BTreeMap<usize, Expr>,
    /// The tile of each operand that has been exchanged.
    pub tiles: BTreeMap<NodeId, Expr>,
    /// The registers of each carried lane, and the lane that refills them.
    pub carries: Vec<(Lane, Expr, Lane)>,
    /// By their results' positions.
    pub cursors: BTreeMap<usize, Expr>,
    /// Where each carry waits for the next chunk of steps, as `[parity][own_layer][row][column]`.
    pub parked: BTreeMap<NodeId, ScratchId>,
}

pub(super) fn write(code: &mut KernelBuilder, frame: &Frame, index: usize) {
    let (resident, block) = (frame.resident, &frame.block);
    let (cell, iteration, group) = (&resident.chain.cells[index], &resident.iterations[index], frame.group());
    let nest = &cell.view.nest;
    code.comment(format!(
        "Layers {} to {}: the weights and the state stay on chip.",
        cell.layers.start,
        cell.layers.end - 1
    ));
    let (point, own_layer) = frame.locate(code, index);
    if frame.layout.layers > 1 {
        code.run(block.dot("let_lower_layers_load").call(Vec::new()));
    }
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
        weights: weights::load(code, frame, index, &point),
        exchanges: Vec::new(),
        scales: exchanges::open_scales(code, frame, index),
        sums: exchanges::open_sums(code, frame, index),
        tiles: BTreeMap::new(),
        carries: Vec::new(),
        cursors: BTreeMap::new(),
        parked: BTreeMap::new(),
    };
    writer.load_constants(code, &point);
    writer.load_state(code, &point);
    writer.open_outlets(code);
    writer.open_cursors(code, &point);
    let first_storing_iteration = writer.first_storing_iteration(code, &point);
    code.run(block.dot("start").call(Vec::new()));
    let [idles_first, idles_last] = resident.ends.as_ref().map_or([false; 2], |ends| ends[index].sides(cell));
    code.when(idles_first.into(), |code| writer.idle(code, &point, [0.into(), block.dot("idle_iterations")]));
    let unrolled = frame.layout.unrolled;
    frame.each_iteration(
        code,
        cell,
        &point,
        Turns { first: 0.into(), stride: 1, unrolled },
        |code, now, point| {
            writer.recall_carries(code);
            if let Some(ends) = &resident.ends {
                let (node, position) = ends[index].position(code, point);
                let value = lanes::filled(DType::I64, Expr::from("int").call(exprs![position]));
                writer.values.define(code, Lane::new(nest, node, Column::Unit(0)), value);
            }
            let may_store = now.at_least(&first_storing_iteration);
            writer.iterate(code, Now { iteration: now, point, may_store: &may_store });
        },
    );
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
    pub fn name(&self, code: &KernelBuilder, node: NodeId, suffix: &str) -> String {
        format!("{} {suffix}", lanes::name(code.context, self.nest, node))
    }

    pub fn width(&self, node: NodeId) -> usize {
        self.cell.view.span(node)
    }

    pub fn dtype(&self, node: NodeId) -> DType {
        self.nest.cell[node].dtype
    }

    /// Whatever does not need an exchange is done while that is on its way.
    fn iterate(&mut self, code: &mut KernelBuilder, now: Now) {
        let (iteration, group) = (self.iteration, self.frame.group());
        // The results of the phases before this one have been stored.
        let mut stored = 0;
        for action in iteration.actions(group) {
            let awaited = match action {
                Action::Await(index) if iteration.exchanges[index].is_scattered => None,
                Action::Await(index) | Action::AwaitPrevious(index) | Action::AwaitSums(index) => Some(index),
                _ => None,
            };
            for &lane in
                iteration.lanes.iter().filter(|lane| awaited.is_some() && !iteration.is_late[lane.node])
            {
                self.values.compute(code, lane);
            }
            // A flag that is raised for a copy would have to wait for the stores.
            if let Some(index) = awaited.filter(|_| group.scope != Scope::Copied) {
                let due = stored..iteration.exchanges[index].phase.max(stored);
                self.store(code, now, |write| due.contains(&iteration.phases[write.value]));
                stored = due.end;
            }
            self.act(code, action, now.iteration);
        }
        self.check(code, now.iteration);
        self.store(code, now, |write| iteration.phases[write.value] >= stored);
        self.move_on(code, now);
    }

    fn act(&mut self, code: &mut KernelBuilder, action: Action, now: &Expr) {
        match action {
            Action::AwaitInbox => code.run(self.inbox.dot("wait").call(exprs![now])),
            Action::ReadInbox => self.read_inbox(code, now),
            Action::MultiplyInputs => self.multiply_inputs(code, now),
            Action::ReleaseInbox => code.run(self.inbox.dot("release").call(exprs![now])),
            Action::Await(index) => code.run(self.exchanges[index].dot("wait").call(exprs![now])),
            Action::AwaitPrevious(index) => {
                code.run(self.exchanges[index].dot("wait_for_previous").call(exprs![now]))
            }
            Action::Measure(index) => self.measure(code, index),
            Action::Send(index) => self.send(code, index, now),
            Action::FindLargest(index) => self.find_largest(code, index, now),
            Action::Rescale(index) => self.rescale(code, index, now),
            Action::Meet => code.run(self.frame.block.dot("meet").call(Vec::new())),
            Action::Use(index) => self.use_exchange(code, index, now),
            Action::ScatterSums(index) => self.scatter(code, index, now),
            Action::AwaitSums(index) => code.run(self.sums[&index].dot("wait").call(exprs![now])),
            Action::AddSums(index) => self.add_sums(code, index, now),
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
                Part::Operand => {}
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

    fn multiply_inputs(&mut self, code: &mut KernelBuilder, now: &Expr) {
        let deliveries = self.iteration.inbox.iter().zip(&self.placement.deliveries);
        for (&delivery, &offset) in deliveries.filter(|(delivery, _)| delivery.part == Part::Operand) {
            let runs = self.frame.resident.chain.runs.iter();
            let runs = runs.filter(|run| run.cell == self.index && !run.feeds.contains_key(&delivery.stream));
            let is_from_memory = runs
                .map(|run| self.frame.is_in(&self.cell.layers, 0, &run.layers))
                .fold(false.into(), Expr::or);
            let tile = self.inbox.dot("tile").of(exprs![self.placement.delivered(delivery).ty(), offset]);
            self.multiply(code, delivery.stream, tile.call(exprs![now, is_from_memory]));
        }
    }

    pub fn multiply(&mut self, code: &mut KernelBuilder, operand: NodeId, tile: Expr) {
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

    /// Whether the thread holds a column of a segment.
    pub fn holds(&self, Segment { columns, .. }: Segment) -> Expr {
        if columns == self.frame.group().units() { true.into() } else { self.unit.less(columns) }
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
}
