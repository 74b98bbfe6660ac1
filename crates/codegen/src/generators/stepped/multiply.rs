//! The products of a task that have packed weights.

use super::tasks::TILE_UNITS;
use super::tiling::Tiling;
use super::writer::Writer;
use crate::cell::lanes::{self, Values};
use crate::cell::products;
use crate::cuda::{Engine, Expr, Format, Instruction, exprs, wf};
use crate::emit::KernelBuilder;

impl Writer<'_> {
    pub(super) fn multiply_by_warps(
        &self,
        code: &mut KernelBuilder,
        values: &mut Values,
        height: usize,
        warp: &Expr,
        first_row: &Expr,
    ) {
        let (nest, format) = (self.cuts.nest, Format::new(code.context.request.precision, false));
        let warps = self.task.width.next_multiple_of(TILE_UNITS) / 8;
        for product in self.task.products(code.context, self.cuts) {
            let packing = product.packing(format, Engine::Warp, 1);
            let packed = product.pack(code.plan, nest, packing, warps);
            let args = exprs![
                code.storage(packed),
                code.flat_index(nest, &product.axes, &self.point) * warps + warp,
                self.row_of(code, product.operand).of_row(),
                first_row,
                &self.count
            ];
            let call = wf("streamed_product")
                .of(exprs![packing.ty(), height, product.depth, self.is_aligned(product.operand)])
                .call(args);
            let gates =
                code.constant(&format!("{} product", lanes::name(code.context, nest, product.operand)), call);
            product.gates.iter().enumerate().for_each(|(gate, &lane)| values.set(lane, gates.at(gate)));
        }
    }

    /// `first_warp` counts the warps of 8 units before the block's.
    pub(super) fn multiply_by_warpgroups(
        &self,
        code: &mut KernelBuilder,
        values: &mut Values,
        tiling: Tiling,
        first_warp: &Expr,
        first_row: &Expr,
    ) {
        let (nest, products) = (self.cuts.nest, self.task.products(code.context, self.cuts));
        let warps = self.task.width.next_multiple_of(tiling.units()) / 8;
        code.plan.use_instruction(Instruction::new(Tiling::format(code.context), tiling.rows));
        let factors = products.iter().map(|product| {
            let image = match self.cuts.gathered.get(&product.operand) {
                Some(images) => {
                    let cell = code.flat_index(nest, &self.cuts.cells, &self.point);
                    images.at(code, cell)
                }
                None => {
                    let source = nest.cell[product.operand].source().expect("only reads need no gathering");
                    self.operands.image(code, self.cuts.member.nest, source, &self.cuts.rows, &self.point)
                }
            };
            let packing = tiling.packing(code.context, product);
            let packed = product.pack(code.plan, nest, packing, warps);
            let args = exprs![
                code.storage(packed),
                code.flat_index(nest, &product.axes, &self.point) * warps + first_warp,
                image.dot("tile").call(exprs![first_row])
            ];
            let factors = wf("Factors").of(exprs![packing.ty(), tiling.rows, tiling.steps]).call(args);
            code.constant(&format!("{} factors", lanes::name(code.context, nest, product.operand)), factors)
        });
        let factors: Vec<_> = factors.collect();
        let shape = exprs![
            tiling.groups,
            tiling.slots(&code.context.request.target, &products),
            tiling.slot_bytes(&products)
        ];
        let conveyor = code.variable("conveyor", wf("conveyor").of(shape).call(factors.clone()));

        let chained = products::chained(nest, &products, &self.task.uses(self.cuts));
        for (product, factors) in products.iter().zip(factors) {
            let call = conveyor.dot("multiply").call(exprs![factors, product.starts(&chained, values)]);
            let gates =
                code.constant(&format!("{} product", lanes::name(code.context, nest, product.operand)), call);
            product.gates.iter().enumerate().for_each(|(gate, &lane)| values.set(lane, gates.at(gate)));
        }
    }
}
