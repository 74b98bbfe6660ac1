//! The producer warps of a resident kernel, which keep memory's latency off the recurrence.

use super::chain::{Read, Run};
use super::frame::{Frame, Turns};
use super::iteration::{Delivery, Part};
use crate::cuda::{Expr, exprs};
use crate::emit::KernelBuilder;
use crate::plan::protocol::ProducerAction;

pub(super) fn write(code: &mut KernelBuilder, frame: &Frame, run: &Run) {
    let (chain, placement) = (&frame.resident.chain, &frame.layout.placements[run.cell]);
    let cell = &chain.cells[run.cell];
    let nest = &cell.view.nest;
    let from = if run.feeds.is_empty() { "memory" } else { "the layer below" };
    code.comment(format!(
        "Producers of layers {} to {}: fill the inbox from {from}.",
        run.layers.start,
        run.layers.end - 1
    ));
    let (point, _) = frame.locate(code, run.cell);
    let inbox = frame.inbox(code, run.cell);
    let below = (!run.feeds.is_empty()).then(|| {
        let link = frame.link(code, false);
        code.constant("below", link)
    });
    let hands_over = chain
        .fed_by(run.cell)
        .map(|fed| frame.is_in(&run.layers, 1, &fed.layers))
        .fold(false.into(), Expr::or);
    let above = (hands_over.as_bool() != Some(false)).then(|| {
        let link = frame.link(code, true);
        code.variable("above", link)
    });

    let turns = Turns {
        first: inbox.dot("first_iteration").call(Vec::new()),
        stride: frame.group().inbox_producers() / frame.layout.producer_set,
        unrolled: 1,
    };
    frame.each_iteration(code, cell, &point, turns, |code, iteration, point| {
        for action in ProducerAction::ALL {
            match (action, &above) {
                (ProducerAction::AwaitSlot, _) => {
                    code.run(inbox.dot("wait_for_slot").call(exprs![iteration]))
                }
                (ProducerAction::Report, _) => code.when((chain.layers() > 1).into(), |code| {
                    code.run(inbox.dot("report").call(exprs![iteration]))
                }),
                (ProducerAction::AwaitRoom, Some(above)) => {
                    code.when(hands_over.clone(), |code| {
                        code.run(above.dot("wait_for_room").call(exprs![&frame.block, iteration]))
                    });
                }
                (ProducerAction::AwaitRoom, None) => {}
                (ProducerAction::Fetch, _) => {
                    let deliveries = &frame.resident.iterations[run.cell].inbox;
                    for (at, &delivery) in deliveries.iter().enumerate() {
                        let (offset, linked) = (placement.deliveries[at], placement.links[at]);
                        let (Delivery { stream, part }, width) = (delivery, cell.view.span(delivery.stream));
                        let words = nest.cell[stream].dtype.words();
                        let rows = exprs![placement.delivered(delivery).ty(), width * words, offset];
                        let pre_tiled =
                            frame.conversions.get(&(run.cell, stream)).filter(|_| part == Part::Operand);
                        let (how, form, from) = match (&cell.reads[&stream], &below, pre_tiled, part) {
                            (_, Some(below), _, Part::Own(_)) if run.feeds.contains_key(&stream) => {
                                ("receive_own", exprs![offset, linked], below.clone())
                            }
                            (_, Some(below), ..) if run.feeds.contains_key(&stream) => {
                                ("receive", [rows, exprs![linked]].concat(), below.clone())
                            }
                            (_, _, Some(pre_tiled), _) => ("copy", exprs![offset], pre_tiled.at(code, point)),
                            (Read::Stream(Some(memory)), ..) => {
                                let row = code.source(memory, point) + frame.head_start(cell, stream);
                                let together = 16 / cell.element_bytes(code.context, stream);
                                let is_aligned = cell.view.is_aligned(stream, together);
                                let (how, form) = match part {
                                    Part::Own(first) => {
                                        let is_aligned = is_aligned && first.is_multiple_of(together);
                                        ("load_own", exprs![width, first, is_aligned, offset])
                                    }
                                    Part::Rows if placement.is_copied[at] => {
                                        ("load_rows", exprs![width, is_aligned, offset])
                                    }
                                    _ => ("load", rows),
                                };
                                (how, form, row.of_row())
                            }
                            _ => unreachable!("a stream comes from below or from memory"),
                        };
                        code.run(inbox.dot(how).of(form).call(exprs![iteration, from]));
                    }
                    let mut copies = deliveries.iter().zip(&placement.is_copied);
                    if copies.any(|(delivery, &is_copied)| is_copied && delivery.part != Part::Operand) {
                        code.run(inbox.dot("expect_own").call(exprs![iteration]));
                    }
                }
                (ProducerAction::Deliver, _) => code.run(inbox.dot("deliver").call(exprs![iteration])),
            }
        }
    });
}
