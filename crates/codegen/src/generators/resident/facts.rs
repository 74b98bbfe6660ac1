//! What a plan records about a resident kernel: for its report, and for the tests of its layout and its protocol.

use wavefold_ir::join;

use super::chain::Read;
use super::layout::{Layout, RING};
use super::recurrence::Recurrence;
use crate::cell::lanes;
use crate::cuda::KernelId;
use crate::emit::PlanBuilder;
use crate::plan::protocol::{LoaderAction, Protocol, Stage};
use crate::plan::{CellLayout, Exchanged, Matmul};

pub(super) fn record(plan: &mut PlanBuilder, recurrence: &Recurrence, layout: &Layout, kernel: KernelId) {
    let (layers, us) = (recurrence.chain.stages(), recurrence.estimate_us(plan.context, layout));
    plan.note("resident:");
    let shape = layout.to_string();
    let mut lines = shape.lines();
    let first = lines.next().unwrap_or_default();
    plan.note_kernel(kernel, |kernel| format!("  {}: of {layers} layers, {first}", kernel.name));
    lines.for_each(|line| plan.note(format!("  {line}")));
    plan.note_kernel(kernel, |kernel| {
        format!("  {} bytes of shared memory; estimated {us:.0} µs", kernel.blocks.shared_bytes)
    });
    (0..recurrence.ticks.len()).for_each(|cell| record_cell(plan, recurrence, layout, cell));
    plan.record_protocol(protocol(recurrence, layout));
}

fn record_cell(plan: &mut PlanBuilder, recurrence: &Recurrence, layout: &Layout, index: usize) {
    let (cell, tick, placement) =
        (&recurrence.chain.cells[index], &recurrence.ticks[index], &layout.placements[index]);
    let context = plan.context;
    let name = |node| lanes::name(context, &context.schedule.nests.nests[cell.nest], node);
    plan.note(format!("  layers {} to {}:", cell.stages.start, cell.stages.end - 1));
    let mut matmuls = Vec::new();
    for (product, weights) in tick.products.iter().zip(&placement.weights) {
        let (operand, format, gates) = (name(product.operand), weights.packing.format, product.gates.len());
        let percent = 100 * weights.held * layout.group.shares / weights.packing.fragments();
        let role = match cell.reads.get(&product.operand) {
            Some(Read::Stream(_)) => "input",
            Some(_) => "state",
            None => "value",
        };
        plan.note(format!(
            "    the {role} `{operand}` times {gates} gates as {format:?}, {percent}% of the weights in registers"
        ));
        matmuls.push(Matmul { operand, is_input: tick.is_of_input(product), gates, format });
    }
    let exchanged = tick.exchanges.iter().map(|exchange| Exchanged {
        name: name(exchange.node),
        is_marked: placement.marked.contains(&exchange.node),
    });
    let exchanged = Vec::from_iter(exchanged);
    if !exchanged.is_empty() {
        plan.note(format!("    exchanges {}", join(exchanged.iter().map(|it| &it.name), ", ")));
    }
    if recurrence.ends.is_some() {
        plan.note("    skips the steps beyond a tile's longest row");
    }
    plan.record_cell(CellLayout { layers: cell.stages.clone(), matmuls, exchanged });
}

fn protocol(recurrence: &Recurrence, layout: &Layout) -> Protocol {
    let group = layout.group;
    let runs = recurrence.chain.runs.iter().flat_map(|run| run.stages.clone().map(move |_| run));
    let stages = runs.map(|run| {
        let tick = &recurrence.ticks[run.cell];
        let carried = tick.exchanges.iter().map(|exchange| exchange.phase == 0);
        Stage {
            loader: LoaderAction::ALL.into(),
            compute: tick.actions(group),
            exchanges: carried.map(|is| (group.slots(is), if is { group.subtiles } else { 0 })).collect(),
            is_fed: !run.feeds.is_empty(),
            copies_inputs: layout.placements[run.cell].loaded_bytes(tick, run, group)
                < layout.placements[run.cell].inbox.bytes,
        }
    });
    Protocol {
        blocks: group.blocks,
        chunks: group.chunks,
        shares: group.shares,
        owners: group.owners(),
        loaders: group.fillers(),
        couriers: group.couriers(),
        team: layout.team,
        subtiles: group.subtiles,
        inbox: group.inbox,
        ring: RING,
        span: group.span,
        groups: layout.stages,
        stages: stages.collect(),
    }
}
