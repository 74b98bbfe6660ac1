//! Packs the weights of a cell's matmuls to suit a group, and brings them on chip.

use super::exchanges;
use super::frame::Frame;
use super::heads::MatrixStrides;
use super::placement::Weights;
use crate::cell::lanes::{self, Lane};
use crate::cell::matmuls::{self, Packer};
use crate::cuda::{Engine, Expr, Instruction, exprs, wf};
use crate::emit::KernelBuilder;

/// The prelude's object for each matmul of a cell.
pub(super) fn load(code: &mut KernelBuilder, frame: &Frame, cell: usize, point: &[Expr]) -> Vec<Expr> {
    let (view, iteration) = (&frame.resident.chain.cells[cell].view, &frame.resident.iterations[cell]);
    let (nest, group) = (&view.nest, frame.group());
    let each = iteration.matmuls.iter().zip(&frame.layout.placements[cell].weights);
    let each = each.map(|(matmul, &Weights { packing, held, at })| {
        let exchange = iteration.exchange_of(matmul);
        let columns = |code: &mut KernelBuilder, Packer { point, head, unit }: Packer| {
            let column = |gate: &Lane| {
                let MatrixStrides { rows, columns } = view.matrix_strides(gate.node);
                let skipped = match group.window().filter(|_| exchange.is_some()) {
                    Some(window) => Some(unit / window * window),
                    None => (rows > 0).then(|| head * rows),
                };
                let index = gate.column.index(unit) + head * columns;
                let column = matmuls::column(code, nest, gate.node, point, index, skipped);
                match exchange.filter(|exchange| exchange.parts > 1) {
                    Some(exchange) => wf("Woven").of(exprs![exchanges::parts(iteration, exchange.node)]).call(exprs![column]),
                    None => column,
                }
            };
            matmul.gates.iter().map(column).collect()
        };
        let packed = matmul.pack_columns(code.plan, nest, packing, [view.heads, group.units() / 8], columns);
        if group.engine == Engine::Warpgroup {
            code.plan.use_instruction(Instruction::new(packing.format, group.rows));
        }
        let args = exprs![&frame.block, code.storage(packed), code.flat_index(nest, &matmul.axes, point)];
        let name = format!("{} on chip", lanes::name(code.context, nest, matmul.matrix(nest)));
        code.constant(&name, wf("Weights").of(exprs!["Block", packing.ty(), held, at]).call(args))
    });
    each.collect()
}
