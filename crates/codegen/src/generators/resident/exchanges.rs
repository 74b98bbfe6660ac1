//! The prelude's objects for a cell's exchanges, and the couriers that forward them when they are copied.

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
        resident.ticks[cell].exchanges.iter().zip(&placement.exchanges).map(|(exchange, region)| {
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

pub(super) fn write_couriers(code: &mut KernelBuilder, frame: &Frame, cell: usize) {
    let (tick, group, block) = (&frame.resident.ticks[cell], frame.group(), &frame.block);
    code.comment("Couriers: tell the other blocks of what this one has sent, and fetch what they have.");
    frame.locate(code, cell);
    let (names, courier) = (open(code, frame, cell), block.dot("courier").call(Vec::new()));
    code.when(courier.less(group.couriers()), |code| {
        code.repeat(
            wf("u32"),
            "tick",
            [courier.clone(), block.dot("ticks"), group.couriers().into()],
            |code, now| {
                for index in tick.sent(group) {
                    // No step follows the last.
                    let is_needed = if tick.exchanges[index].phase == 0 {
                        (&now + group.subtiles).less(block.dot("ticks"))
                    } else {
                        true.into()
                    };
                    code.when(is_needed, |code| code.run(names[index].dot("forward").call(exprs![&now])));
                }
            },
        );
    });
}
