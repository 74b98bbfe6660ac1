//! The prelude's objects for a cell's exchanges, and the all-gather warps that forward them when they are copied.

use wavefold_ir::Op;

use super::frame::Frame;
use crate::cell::lanes;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;

/// Declares one for each exchange of a cell.
pub(super) fn open(code: &mut KernelBuilder, frame: &Frame, cell: usize) -> Vec<Expr> {
    let (resident, group) = (frame.resident, frame.group());
    let (nest, placement) =
        (&code.context.schedule.nests.nests[resident.chain.cells[cell].nest], &frame.layout.placements[cell]);
    let exchanges =
        resident.iterations[cell].exchanges.iter().zip(&placement.exchanges).map(|(exchange, region)| {
            let node = &nest.cell[exchange.node];
            let (kind, form) = match node.op() {
                Some(&Op::Reduce(how)) if exchange.is_reduction => {
                    ("Reduction", exprs!["Block", lanes::reduction(how)])
                }
                _ if exchange.parts > 1 => (
                    "WideOperand",
                    exprs!["Block", placement.format(exchange.node).ty(), node.shape.width(), resident.units],
                ),
                _ => {
                    let width = group.window().unwrap_or(node.shape.width());
                    let is_marked = placement.marked.contains(&exchange.node);
                    ("Operand", exprs!["Block", placement.format(exchange.node).ty(), width, is_marked])
                }
            };
            let place =
                exprs![group.slots(exchange.phase == 0), region.at, region.bytes, region.first_barrier];
            let value = wf(kind).of([form, place].concat()).call(exprs![&frame.block, frame.exchanged(code)]);
            code.constant(&format!("{} exchange", lanes::name(code.context, nest, exchange.node)), value)
        });
    exchanges.collect()
}

pub(super) fn write_all_gather_warps(code: &mut KernelBuilder, frame: &Frame, cell: usize) {
    let (iteration, group, block) = (&frame.resident.iterations[cell], frame.group(), &frame.block);
    code.comment(
        "All-gather warps: tell the other blocks of what this one has sent, and fetch what they have.",
    );
    frame.locate(code, cell);
    let (names, all_gather_warp) = (open(code, frame, cell), block.dot("all_gather_warp").call(Vec::new()));
    code.when(all_gather_warp.less(group.all_gather_warps()), |code| {
        code.repeat(
            wf("u32"),
            "iteration",
            [all_gather_warp.clone(), block.dot("iterations"), group.all_gather_warps().into()],
            |code, now| {
                for index in iteration.sent(group) {
                    // No step follows the last.
                    let is_needed = if iteration.exchanges[index].phase == 0 {
                        (&now + group.subtiles).less(block.dot("iterations"))
                    } else {
                        true.into()
                    };
                    code.when(is_needed, |code| code.run(names[index].dot("forward").call(exprs![&now])));
                }
            },
        );
    });
}
