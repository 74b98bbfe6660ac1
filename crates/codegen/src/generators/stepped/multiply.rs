//! The matmuls of a task that have packed weights.

use super::tasks::TILE_UNITS;
use super::tiling::Tiling;
use super::writer::Writer;
use crate::cell::lanes::{self, Values};
use crate::cell::matmuls;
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
        for matmul in self.task.matmuls(code.context, self.cuts) {
            let packing = matmul.packing(format, Engine::Warp, 1);
            let packed = matmul.pack(code.plan, nest, packing, warps);
            let args = exprs![
                code.storage(packed),
                code.flat_index(nest, &matmul.axes, &self.point) * warps + warp,
                self.row_of(code, matmul.operand).of_row(),
                first_row,
                &self.count
            ];
            let call = wf("streamed_matmul")
                .of(exprs![packing.ty(), height, matmul.depth, self.is_aligned(matmul.operand)])
                .call(args);
            let gates =
                code.constant(&format!("{} matmul", lanes::name(code.context, nest, matmul.operand)), call);
            matmul.gates.iter().enumerate().for_each(|(gate, &lane)| values.set(lane, gates.at(gate)));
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
        let (nest, matmuls) = (self.cuts.nest, self.task.matmuls(code.context, self.cuts));
        let warps = self.task.width.next_multiple_of(tiling.units()) / 8;
        code.plan.use_instruction(Instruction::new(Tiling::format(code.context), tiling.rows));
        let factors = matmuls.iter().map(|matmul| {
            let pre_tiled = match self.cuts.gathered.get(&matmul.operand) {
                Some(pre_tiled) => {
                    let cell = code.flat_index(nest, &self.cuts.cells, &self.point);
                    pre_tiled.at(code, cell)
                }
                None => {
                    let source = nest.cell[matmul.operand].source().expect("only reads need no gathering");
                    self.operands.pre_tiled(code, self.cuts.member.nest, source, &self.cuts.rows, &self.point)
                }
            };
            let packing = tiling.packing(code.context, matmul);
            let packed = matmul.pack(code.plan, nest, packing, warps);
            let args = exprs![
                code.storage(packed),
                code.flat_index(nest, &matmul.axes, &self.point) * warps + first_warp,
                pre_tiled.dot("tile").call(exprs![first_row])
            ];
            let factors = wf("Factors").of(exprs![packing.ty(), tiling.rows, tiling.steps]).call(args);
            code.constant(&format!("{} factors", lanes::name(code.context, nest, matmul.operand)), factors)
        });
        let factors: Vec<_> = factors.collect();
        let shape = exprs![
            tiling.groups,
            tiling.slots(&code.context.request.target, &matmuls),
            tiling.slot_bytes(&matmuls)
        ];
        let main_loop = code.variable("main_loop", wf("main_loop").of(shape).call(factors.clone()));

        let chained = matmuls::chained(nest, &matmuls, &self.task.uses(self.cuts));
        for (matmul, factors) in matmuls.iter().zip(factors) {
            let call = main_loop.dot("multiply").call(exprs![factors, matmul.starts(&chained, values)]);
            let gates =
                code.constant(&format!("{} matmul", lanes::name(code.context, nest, matmul.operand)), call);
            matmul.gates.iter().enumerate().for_each(|(gate, &lane)| values.set(lane, gates.at(gate)));
        }
    }
}
