//! The launches of a resident wavefront: a conversion of its inputs, then one for each wave of tiles and chunk of steps.

use std::collections::BTreeMap;

use wavefold_ir::nests::NodeId;

use super::chain::Read;
use super::layout::Layout;
use super::recurrence::Recurrence;
use super::{facts, kernel};
use crate::cell::pre_tiled::{self, Conversion};
use crate::emit::PlanBuilder;
use crate::plan::Formula;

pub(super) fn emit(plan: &mut PlanBuilder, recurrence: &Recurrence, layout: &Layout) {
    let conversions = conversions(plan, recurrence, layout);
    pre_tiled::convert_ahead(plan, &Vec::from_iter(conversions.values().cloned()));
    let kernel = kernel::write(plan, recurrence, layout, &conversions);

    let (rows, length) =
        (Formula::product(recurrence.chain.batch.iter().copied()), Formula::from(recurrence.chain.length));
    let all_tiles = rows.div_ceil(layout.group.rows * layout.group.subtiles) * recurrence.chain.heads;
    let chunk = if recurrence.passes(layout) > 1 { layout.chunk.into() } else { length.clone() };
    plan.for_each([0.into(), all_tiles, layout.tiles.into()], |plan, first_tile| {
        plan.for_each([0.into(), length.clone(), chunk.clone()], |plan, first_step| {
            let steps = chunk.min(length - &first_step);
            let integers = vec![layout.tiles.into(), first_tile, first_step, steps];
            plan.launch(kernel, layout.blocks(), [integers, plan.loop_indices()].concat());
        })
    });
    facts::record(plan, recurrence, layout, kernel);
}

/// The pre-tiled forms of each cell's operands that some layer reads from memory.
fn conversions(
    plan: &mut PlanBuilder,
    recurrence: &Recurrence,
    layout: &Layout,
) -> BTreeMap<(usize, NodeId), Conversion> {
    let mut conversions = BTreeMap::new();
    for run in recurrence.chain.runs.iter().filter(|_| layout.group.copies_inputs) {
        let (cell, placement) = (&recurrence.chain.cells[run.cell], &layout.placements[run.cell]);
        for stream in
            recurrence.iterations[run.cell].operands().filter(|stream| !run.feeds.contains_key(stream))
        {
            let Read::Stream(Some(memory)) = &cell.reads[&stream] else { continue };
            let form = layout.group.form(placement.format(stream), cell.view.span(stream));
            conversions
                .entry((run.cell, stream))
                .or_insert_with(|| Conversion::new(plan, &cell.member, memory.clone(), form));
        }
    }
    conversions
}
