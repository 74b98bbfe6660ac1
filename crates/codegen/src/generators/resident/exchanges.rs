//! The prelude's objects for a cell's exchanges, and the all-gather warps that forward them when they are copied.

use std::collections::BTreeMap;

use wavefold_ir::Op;
use wavefold_ir::nests::NodeId;

use super::frame::Frame;
use super::iteration::Iteration;
use crate::cell::lanes;
use crate::cuda::{Expr, Format, exprs, wf};
use crate::emit::KernelBuilder;
use crate::plan::Scope;

/// Declares one for each exchange of a cell.
pub(super) fn open(code: &mut KernelBuilder, frame: &Frame, cell: usize) -> Vec<Expr> {
    let (iteration, group) = (&frame.resident.iterations[cell], frame.group());
    let (nest, placement) = (&frame.resident.chain.cells[cell].view.nest, &frame.layout.placements[cell]);
    let exchanges = iteration.exchanges.iter().zip(&placement.exchanges).enumerate().map(
        |(index, (exchange, region))| {
            let mut start = region.at;
            let (kind, form) = match nest.cell[exchange.node].op() {
                Some(&Op::Reduce(how)) if exchange.is_reduction => {
                    ("Reduction", exprs!["Block", lanes::reduction(how)])
                }
                _ => {
                    let mut format = placement.format(exchange.node);
                    if iteration.is_rescaled(index, group) && !iteration.stays(index, group) {
                        start += format.tile_bytes(group.rows, 0);
                        format = Format::Whole;
                    }
                    let parts = match group.window() {
                        Some(window) => wf("Parts").of(exprs![0, window]),
                        None => parts(iteration, exchange.node),
                    };
                    let scope = scope(if exchange.is_scattered { Scope::OneBlock } else { group.scope });
                    (
                        "Operand",
                        exprs!["Block", scope, format.ty(), parts, placement.marked.contains(&exchange.node)],
                    )
                }
            };
            let place = exprs![group.slots(exchange.phase == 0), start, region.bytes, region.first_barrier];
            let value = wf(kind).of([form, place].concat()).call(exprs![&frame.block, frame.exchanged(code)]);
            code.constant(&format!("{} exchange", lanes::name(code.context, nest, exchange.node)), value)
        },
    );
    exchanges.collect()
}

/// Declares what finds the scales of each exchange that is rescaled.
pub(super) fn open_scales(code: &mut KernelBuilder, frame: &Frame, cell: usize) -> BTreeMap<usize, Expr> {
    let (iteration, view, group) =
        (&frame.resident.iterations[cell], &frame.resident.chain.cells[cell].view, frame.group());
    let each = frame.layout.placements[cell].largest.iter().map(|(&index, &largest)| {
        let exchange = iteration.exchanges[index];
        let ty = if iteration.stays(index, group) {
            wf("ScalesBeforeSending").of(exprs!["Block", largest])
        } else {
            let octets = exchange.depth(view.span(exchange.node), group).div_ceil(8);
            wf("ScalesOnArrival").of(exprs!["Block", octets, largest])
        };
        let name = format!("{} scales", lanes::name(code.context, &view.nest, exchange.node));
        (index, code.constant(&name, ty.call(exprs![&frame.block])))
    });
    each.collect()
}

/// Declares one for the partial sums of each phase that has any, by the exchange that stands for them.
pub(super) fn open_sums(code: &mut KernelBuilder, frame: &Frame, cell: usize) -> BTreeMap<usize, Expr> {
    let (iteration, nest) = (&frame.resident.iterations[cell], &frame.resident.chain.cells[cell].view.nest);
    let each = frame.layout.placements[cell].sums.iter().map(|(&index, region)| {
        let exchange = iteration.exchanges[index];
        let form = exprs!["Block", iteration.sums(exchange.phase).count(), region.at, region.first_barrier];
        let sums = wf("PartialSums").of(form).call(exprs![&frame.block, frame.polled_sums(code)]);
        (index, code.constant(&format!("{} sums", lanes::name(code.context, nest, exchange.node)), sums))
    });
    each.collect()
}

pub(super) fn scope(scope: Scope) -> Expr {
    wf(match scope {
        Scope::OneBlock => "ONE_BLOCK",
        Scope::Cluster => "CLUSTER",
        Scope::ThroughL2 => "THROUGH_L2",
        Scope::Copied => "COPIED",
    })
}

/// The prelude's type for the segments of an operand.
pub(super) fn parts(iteration: &Iteration, operand: NodeId) -> Expr {
    let ends = iteration.segments[operand].iter().map(|segment| segment.start + segment.columns);
    wf("Parts").of([0].into_iter().chain(ends).map(Expr::from).collect())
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
