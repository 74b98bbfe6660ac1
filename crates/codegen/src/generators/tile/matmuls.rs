//! Matmuls on the tensor cores. Like an exchange, one sends its operands at once, and multiplies when it is needed.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::QUAD;
use super::operands::{Operand, Product, has_last_barrier, staged_shape};
use super::shared::Dimension;
use super::thread::{Indices, least};
use super::values::{Held, Pending, Writer};
use crate::cuda::{Expr, exprs, number_type, wf};
use crate::emit::KernelBuilder;
use crate::tile::ValueId;

#[derive(Clone, Default)]
pub(super) struct Staging {
    /// The operands that have been put into shared memory.
    pub operands: BTreeMap<ValueId, Pending>,
    /// The matmuls that have yet to take theirs.
    waiting: BTreeSet<ValueId>,
}

impl Writer<'_> {
    fn product(&self, id: ValueId) -> Product {
        Product::new(self.thread.tile, self.thread.layout, id).expect("it is a matmul")
    }

    /// Stages the operands that are the same in every step. The first chunk's barrier follows.
    pub fn stage_constant_operands(&mut self, code: &mut KernelBuilder) {
        let tile = self.thread.tile;
        for id in self.placement.staged(tile, self.thread.layout, &tile.matmuls) {
            if !tile.order.varies[id] {
                self.stage(code, id);
            }
        }
        self.staging.operands.values_mut().for_each(|operand| operand.has_arrived = true);
    }

    pub fn begin_matmul(&mut self, code: &mut KernelBuilder, id: ValueId) {
        for operand in self.placement.staged(self.thread.tile, self.thread.layout, &[id]) {
            self.stage(code, operand);
        }
        self.staging.waiting.insert(id);
    }

    /// Keeps the next step from overwriting operands that are still being read.
    pub fn end_step(&mut self, code: &mut KernelBuilder) {
        if has_last_barrier(self.thread.tile) {
            self.meet(code);
        }
    }

    fn stage(&mut self, code: &mut KernelBuilder, id: ValueId) {
        if self.staging.operands.contains_key(&id) {
            return;
        }
        let (layout, axes, name) = (self.thread.layout, &self.value(id).axes, self.name(code, id));
        let tile = self.allocator.place(code, &name, &staged_shape(self.thread.tile, layout, id), layout, 1);
        let has_rows = tile.dimensions().any(|it| it == Dimension::Row);
        let is_own_row = if has_rows { true.into() } else { self.thread.row.local.equals(0) };
        code.when(is_own_row.and(self.thread.is_first_thread_beside(axes)), |code| {
            self.thread.each_register(code, axes, &Indices::default(), &mut |code, registers| {
                let number = self.element(code, id, registers);
                code.assign(&tile.at(|dimension| self.in_exchange(dimension, registers)), number);
            });
        });
        self.staging.operands.insert(id, Pending { tile, has_arrived: false });
    }

    /// Multiplies, if this is a matmul that is waiting.
    pub fn finish_matmul(&mut self, code: &mut KernelBuilder, id: ValueId) {
        if !self.staging.waiting.remove(&id) {
            return;
        }
        let (product, layout) = (self.product(id), self.thread.layout);
        let staged = self.placement.staged(self.thread.tile, layout, &[id]);
        if staged.iter().any(|operand| !self.staging.operands[operand].has_arrived) {
            self.meet(code);
        }
        let batch = Vec::from_iter(product.batch.iter().copied().filter(|&it| layout.of(it).registers > 1));
        let axes = [&batch[..], &product.operands.map(|operand| operand.result)].concat();
        let lengths = axes.iter().map(|&axis| layout.of(axis).registers).collect();
        let float = number_type(self.value(id).dtype);
        let sums = Held { array: code.array(float.clone(), &self.name(code, id), lengths), axes };
        self.fill(code, &sums, |_, _| Expr::Float(0.0));
        let matrices = Held { array: sums.array.clone(), axes: batch };
        self.thread.each_register(code, &matrices.axes, &Indices::default(), &mut |code, registers| {
            code.looped(
                if product.is_rolled() { "WF_ROLLED" } else { "WF_UNROLLED" },
                "step",
                exprs![product.steps],
                |code, step| {
                    let [left, right] = product.operands.map(|operand| {
                        let name = if operand.is_left { "left" } else { "right" };
                        let fragments = code.array(float.clone(), name, vec![operand.count, product.terms]);
                        code.looped("WF_UNROLLED", "outer", exprs![operand.count], |code, outer| {
                            code.looped("WF_UNROLLED", "term", exprs![product.terms], |code, term| {
                                let at = [outer.clone(), &step * product.terms + &term];
                                let number = self.operand(code, &product, &operand, registers, at);
                                code.assign(&fragments.at(&outer).at(term), number);
                            });
                        });
                        fragments
                    });
                    let add_product = wf("add_product").of(exprs![product.format.ty()]);
                    code.run(add_product.call(exprs![matrices.at(registers), left, right]));
                },
            );
        });
        self.held.insert(id, sums);
    }

    /// The number that a thread gives for one of its indices of the outer axis, and one of its terms.
    fn operand(
        &self,
        code: &mut KernelBuilder,
        product: &Product,
        operand: &Operand,
        batch: &Indices,
        [outer, term]: [Expr; 2],
    ) -> Expr {
        let (thread, layout) = (&self.thread, self.thread.layout);
        let depth = &term / 2 * (2 * QUAD) + &thread.index_in_quad * 2 + &term % 2;
        let is_padded = product.steps * product.terms * QUAD > operand.depth.length;
        let exists = if is_padded { depth.less(operand.depth.length) } else { true.into() };
        let is_tiled = self.placement.is_tiled[operand.value];
        if operand.is_fragment && !is_tiled {
            let term = if is_padded { term % layout.of(operand.depth).registers } else { term };
            let registers = batch.with(operand.outer, outer).with(operand.depth, term);
            return exists.select(self.element(code, operand.value, &registers), Expr::Float(0.0));
        }
        let local = if operand.is_left {
            thread.local(operand.result, &Indices::default().with(operand.result, outer))
        } else {
            thread.column_of_quad(operand.result, outer)
        };
        let outer = if operand.outer == operand.result {
            local
        } else {
            let global = thread.global(operand.result, &Indices::default().with(operand.result, local));
            let is_padded = layout.of(operand.result).is_padded;
            if is_padded { least(global, operand.outer.length - 1, "int".into()) } else { global }
        };
        let tile =
            if is_tiled { &self.tiles[&operand.value] } else { &self.staging.operands[&operand.value].tile };
        let number = tile.at(|dimension| match dimension {
            Dimension::Element(axis) if axis == operand.outer => outer.clone(),
            Dimension::Element(axis) if axis == operand.depth => depth.clone(),
            _ if is_tiled => thread.own(dimension, batch).unwrap_or_else(|| self.now.along(dimension)),
            _ => self.in_exchange(dimension, batch),
        });
        exists.select(number, Expr::Float(0.0))
    }
}
