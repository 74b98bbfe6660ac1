//! What the compute warps load before their first step, beside weights: constants, tables and carries.

use std::collections::BTreeMap;

use wavefold_ir::nests::{NodeId, NodeKind};
use wavefold_ir::{DType, Op};

use super::chain::Read;
use super::compute::Writer;
use super::exchanges;
use crate::cell::faults;
use crate::cell::lanes::{self, Lane};
use crate::cuda::{Expr, exprs, number_type, pointer, wf};
use crate::emit::KernelBuilder;
use crate::plan::{Formula, Scratch};

impl Writer<'_> {
    /// Prepares what is the same at each step: biases and the like, the numbers of columns, and tables to look rows up in.
    pub fn load_constants(&mut self, code: &mut KernelBuilder, point: &[Expr]) {
        for &lane in &self.iteration.lanes {
            let column = wf("least").call(exprs![lane.column.index(&self.unit), self.width(lane.node) - 1])
                + self.frame.head_start(self.cell, lane.node);
            match &self.nest.cell[lane.node].kind {
                NodeKind::Read(source) if self.cell.reads[&lane.node] == Read::Constant => {
                    let number = code.source(source, point).at(column);
                    self.values.define(code, lane, lanes::filled(self.dtype(lane.node), number));
                }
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

    pub fn load_state(&mut self, code: &mut KernelBuilder, point: &[Expr]) {
        let (resident, block) = (self.frame.resident, &self.frame.block);
        let mut starts = BTreeMap::new();
        for (&node, read) in &self.cell.reads {
            let Read::Carry { next, initial } = read else { continue };
            let (mut address, dtype) = (code.source(initial, point), self.dtype(node));
            if self.frame.is_chunked() {
                let bytes = 2
                    * self.cell.layers.len()
                    * self.nest.cell[node].shape.elements()
                    * dtype.held_as().bytes();
                let scratch = Scratch::workspace(
                    self.name(code, node, "parked"),
                    pointer(dtype),
                    Formula::product(resident.chain.batch.iter().copied()) * bytes,
                );
                self.parked.insert(node, code.plan.scratch(scratch));
                address = self.frame.first_step.equals(0).select(address, self.parking(code, node, 0));
            }
            let address = address + self.frame.head_start(self.cell, node);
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
    pub fn parking(&self, code: &mut KernelBuilder, node: NodeId, ahead: usize) -> Expr {
        let own_layer = (&self.frame.first_step / self.frame.layout.chunk + ahead) % 2
            * self.cell.layers.len()
            + &self.own_layer;
        code.storage(self.parked[&node])
            + (own_layer * &self.frame.rows + Expr::row()) * self.nest.cell[node].shape.elements()
    }

    pub fn recall_carries(&mut self, code: &mut KernelBuilder) {
        for (lane, registers, _) in &self.carries {
            self.values.define(code, *lane, registers.dot("previous").call(Vec::new()));
        }
    }
}
