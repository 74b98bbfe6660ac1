//! What the compute warps do in each round of an exchange: send their part, and use the whole.

use wavefold_ir::{DType, Op, Reduction};

use super::compute::Writer;
use crate::cell::lanes::{self, Column, Lane};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;

impl Writer<'_> {
    /// The thread's column of each segment of what it sends.
    fn parts(&mut self, code: &mut KernelBuilder, index: usize) -> Vec<Expr> {
        let exchange = self.iteration.exchanges[index];
        let parts = self.iteration.segments[exchange.divided()].iter().map(|segment| {
            let part = self.values.compute(code, Lane { node: exchange.sent, ..segment.lane });
            lanes::converted(part, self.dtype(exchange.sent), DType::F32)
        });
        parts.collect()
    }

    /// Combines those of some parts that the thread really holds.
    fn combined(&self, code: &mut KernelBuilder, index: usize, how: Reduction, parts: Vec<Expr>) -> Expr {
        let (how, segments) =
            (lanes::reduction(how), &self.iteration.segments[self.iteration.exchanges[index].divided()]);
        let nothing = Expr::from("Value").call(exprs![how.scoped("nothing").call(Vec::new())]);
        segments.iter().zip(parts).fold(nothing, |total, (&segment, part)| {
            code.constant(
                "part",
                wf("include").of(exprs![&how]).call(exprs![total, self.holds(segment), part]),
            )
        })
    }

    pub fn measure(&mut self, code: &mut KernelBuilder, index: usize) {
        let magnitudes =
            self.parts(code, index).into_iter().map(|part| wf("abs").call(exprs![part])).collect();
        let largest = self.combined(code, index, Reduction::Max, magnitudes);
        code.run(self.scales[&index].dot("measure").call(exprs![largest]));
    }

    pub fn send(&mut self, code: &mut KernelBuilder, index: usize, now: &Expr) {
        let (exchange, mut parts) = (self.iteration.exchanges[index], self.parts(code, index));
        let send = self.exchanges[index].dot("send");
        if let (Some(&Op::Reduce(how)), true) = (self.nest.cell[exchange.node].op(), exchange.is_reduction) {
            let own = self.combined(code, index, how, parts);
            return code.run(send.call(exprs![now, own]));
        }
        if let Some(scales) =
            self.scales.get(&index).filter(|_| self.iteration.stays(index, self.frame.group()))
        {
            let tile = self.exchanges[index].dot("current").call(exprs![now]);
            let scale = code.constant("scale", scales.dot("settle").call(exprs![tile]));
            parts = parts.into_iter().map(|part| part * &scale).collect();
        }
        code.run(send.call(exprs![now, &self.unit, Expr::List(parts)]));
    }

    /// The tile that an exchange has brought for this iteration.
    fn arrived(&self, index: usize, now: &Expr) -> Expr {
        let is_carried = self.iteration.exchanges[index].phase == 0;
        self.exchanges[index].dot(if is_carried { "previous" } else { "current" }).call(exprs![now])
    }

    pub fn find_largest(&self, code: &mut KernelBuilder, index: usize, now: &Expr) {
        code.run(self.scales[&index].dot("find_largest").call(exprs![self.arrived(index, now)]));
    }

    pub fn rescale(&mut self, code: &mut KernelBuilder, index: usize, now: &Expr) {
        let operand = self.iteration.exchanges[index].node;
        let tile = self.scales[&index].dot("rescale").call(exprs![self.arrived(index, now)]);
        self.tiles.insert(operand, code.constant(&self.name(code, operand, "rescaled"), tile));
    }

    pub fn use_exchange(&mut self, code: &mut KernelBuilder, index: usize, now: &Expr) {
        let exchange = self.iteration.exchanges[index];
        if exchange.is_reduction {
            let total = self.exchanges[index].dot("total").call(exprs![now]);
            let total = lanes::converted(total, DType::F32, self.dtype(exchange.node));
            return self.values.define(code, Lane { node: exchange.node, column: Column::Fixed(0) }, total);
        }
        let arrived = match self.scales.get(&index) {
            Some(scales) => scales.dot("scaled").call(exprs![self.arrived(index, now)]),
            None => self.arrived(index, now),
        };
        let tile = self.tiles.entry(exchange.node).or_insert(arrived).clone();
        if !exchange.is_scattered {
            self.multiply(code, exchange.node, tile);
        }
    }
}
