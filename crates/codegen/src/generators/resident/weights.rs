//! Packs the weights of a cell's matmuls to suit a group, and brings them on chip.

use super::exchanges;
use super::frame::Frame;
use super::group::Group;
use super::heads::{HeadView, MatrixStrides};
use super::iteration::Iteration;
use super::placement::Weights;
use crate::cell::lanes::{self, Lane};
use crate::cell::matmuls::{self, Matmul, Packer};
use crate::cuda::{Engine, Expr, Instruction, exprs, wf};
use crate::emit::KernelBuilder;

/// The prelude's object for each matmul of a cell.
pub(super) fn load(code: &mut KernelBuilder, frame: &Frame, cell: usize, point: &[Expr]) -> Vec<Expr> {
    let (view, iteration) = (&frame.resident.chain.cells[cell].view, &frame.resident.iterations[cell]);
    let (nest, group) = (&view.nest, frame.group());
    let each = iteration.matmuls.iter().zip(&frame.layout.placements[cell].weights);
    let each = each.map(|(matmul, &Weights { packing, k_slices, held, at })| {
        let warps = group.units() / 8 * (group.k_slices / k_slices);
        let packed = matmul.pack_columns(code.plan, nest, packing, [view.heads, warps], |code, packer| {
            Columns { view, iteration, matmul, group }.of(code, packer)
        });
        if group.engine == Engine::Warpgroup {
            code.plan.use_instruction(Instruction::new(packing.format, group.rows));
        }
        let args = exprs![&frame.block, code.storage(packed), code.flat_index(nest, &matmul.axes, point)];
        let name = format!("{} on chip", lanes::name(code.context, nest, matmul.matrix(nest)));
        code.constant(&name, wf("Weights").of(exprs!["Block", packing.ty(), k_slices, held, at]).call(args))
    });
    each.collect()
}

/// Finds the column of a matrix that each gate of a thread multiplies by.
struct Columns<'a> {
    view: &'a HeadView,
    iteration: &'a Iteration,
    matmul: &'a Matmul,
    group: Group,
}

impl Columns<'_> {
    fn of(&self, code: &mut KernelBuilder, packer: Packer) -> Vec<Expr> {
        if !self.iteration.is_scattered(self.matmul) {
            return self.of_unit(code, packer, None);
        }
        // The warps of each K slice follow those of the one before.
        let (group, own_units) = (self.group, 8 * self.group.octets);
        let k_slice = code.typed("int", "k slice", packer.unit / group.units());
        let rank = code.typed("int", "rank", packer.unit % group.units() / own_units);
        let each = (0..group.targets()).flat_map(|target| {
            let block = (&rank + &k_slice + (target * group.k_slices + 1)) % group.blocks;
            let unit = block * own_units + packer.unit % own_units;
            self.of_unit(code, Packer { unit: &unit, ..packer }, Some(&rank * own_units))
        });
        each.collect()
    }

    /// `first_unit` is that of a block that multiplies only its own columns of the operand.
    fn of_unit(&self, code: &mut KernelBuilder, packer: Packer, first_unit: Option<Expr>) -> Vec<Expr> {
        let (Packer { point, head, unit }, exchange) = (packer, self.iteration.exchange_of(self.matmul));
        let is_woven = exchange.is_some_and(|exchange| exchange.parts > 1 || exchange.is_scattered);
        let column = |gate: &Lane| {
            let MatrixStrides { rows, columns } = self.view.matrix_strides(gate.node);
            let skipped = match self.group.window().filter(|_| exchange.is_some()) {
                Some(window) => Some(unit / window * window),
                None => (rows > 0).then(|| head * rows),
            };
            let index = gate.column.index(unit) + head * columns;
            let column = matmuls::column(code, &self.view.nest, gate.node, point, index, skipped);
            if !is_woven {
                return column;
            }
            let woven = wf("Woven").of(exprs![exchanges::parts(self.iteration, self.matmul.operand)]);
            woven.call([column].into_iter().chain(first_unit.clone()).collect())
        };
        self.matmul.gates.iter().map(column).collect()
    }
}
