//! What a plan records about a resident kernel: for its report, and for the tests of its layout and its protocol.

use wavefold_ir::join;

use super::chain::Read;
use super::layout::{Layout, RING};
use super::recurrence::Recurrence;
use crate::cell::lanes;
use crate::cuda::KernelId;
use crate::emit::PlanBuilder;
use crate::plan::protocol::{Layer, ProducerAction, Protocol};
use crate::plan::{CellLayout, Exchanged, MatmulLayout};

pub(super) fn record(plan: &mut PlanBuilder, recurrence: &Recurrence, layout: &Layout, kernel: KernelId) {
    let (layers, us) = (recurrence.chain.layers(), recurrence.estimate_us(plan.context, layout));
    plan.note("resident:");
    let shape = layout.to_string();
    let mut lines = shape.lines();
    let first = lines.next().unwrap_or_default();
    plan.note_kernel(kernel, |kernel| format!("  {}: of {layers} layers, {first}", kernel.name));
    lines.for_each(|line| plan.note(format!("  {line}")));
    plan.note_kernel(kernel, |kernel| {
        format!("  {} bytes of shared memory; estimated {us:.0} µs", kernel.blocks.shared_bytes)
    });
    (0..recurrence.iterations.len()).for_each(|cell| record_cell(plan, recurrence, layout, cell));
    plan.record_protocol(protocol(recurrence, layout));
}

fn record_cell(plan: &mut PlanBuilder, recurrence: &Recurrence, layout: &Layout, index: usize) {
    let (cell, iteration, placement) =
        (&recurrence.chain.cells[index], &recurrence.iterations[index], &layout.placements[index]);
    let context = plan.context;
    let name = |node| lanes::name(context, &context.schedule.nests.nests[cell.nest], node);
    plan.note(format!("  layers {} to {}:", cell.layers.start, cell.layers.end - 1));
    let mut matmuls = Vec::new();
    for (matmul, weights) in iteration.matmuls.iter().zip(&placement.weights) {
        let (operand, format, gates) = (name(matmul.operand), weights.packing.format, matmul.gates.len());
        let percent = 100 * weights.held / weights.fragments();
        let role = match cell.reads.get(&matmul.operand) {
            Some(Read::Stream(_)) => "input",
            Some(_) => "state",
            None => "value",
        };
        plan.note(format!(
            "    the {role} `{operand}` times {gates} gates as {format:?}, {percent}% of the weights in registers"
        ));
        matmuls.push(MatmulLayout { operand, is_input: iteration.is_of_input(matmul), gates, format });
    }
    let exchanged = iteration.exchanges.iter().map(|exchange| Exchanged {
        name: name(exchange.node),
        is_marked: placement.marked.contains(&exchange.node),
    });
    let exchanged = Vec::from_iter(exchanged);
    if !exchanged.is_empty() {
        plan.note(format!("    exchanges {}", join(exchanged.iter().map(|it| &it.name), ", ")));
    }
    if recurrence.chain.heads > 1 {
        plan.note(format!("    runs each of {} heads in batch tiles of its own", recurrence.chain.heads));
    }
    if recurrence.ends.is_some() {
        plan.note("    skips the steps beyond a tile's longest row");
    }
    plan.record_cell(CellLayout { layers: cell.layers.clone(), matmuls, exchanged });
}

fn protocol(recurrence: &Recurrence, layout: &Layout) -> Protocol {
    let group = layout.group;
    let runs = recurrence.chain.runs.iter().flat_map(|run| run.layers.clone().map(move |_| run));
    let layers = runs.map(|run| {
        let iteration = &recurrence.iterations[run.cell];
        let carried = iteration.exchanges.iter().map(|exchange| exchange.phase == 0);
        Layer {
            producer: ProducerAction::ALL.into(),
            compute: iteration.actions(group),
            exchanges: carried.map(|is| (group.slots(is), if is { group.subtiles } else { 0 })).collect(),
            scattered: (0..iteration.exchanges.len())
                .filter(|&at| iteration.exchanges[at].is_scattered)
                .collect(),
            is_fed: !run.feeds.is_empty(),
            copies_inputs: layout.placements[run.cell].loaded_bytes(iteration, run)
                < layout.placements[run.cell].inbox.bytes,
        }
    });
    Protocol {
        blocks: group.blocks,
        octets: group.octets,
        k_slices: group.k_slices,
        owners: group.owners(),
        producers: group.inbox_producers(),
        all_gather_warps: group.all_gather_warps(),
        producer_set: layout.producer_set,
        subtiles: group.subtiles,
        inbox: group.inbox,
        ring: RING,
        scope: group.scope,
        groups: layout.layers,
        layers: layers.collect(),
    }
}
