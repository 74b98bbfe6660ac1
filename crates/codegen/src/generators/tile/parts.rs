//! Sums of which several blocks each hold a part. `add_parts` finishes them.

use std::collections::BTreeMap;

use super::layout::Layout;
use super::thread::{Row, Thread};
use crate::cuda::{Expr, pointer};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;
use crate::tile::{Operation, Tile, ValueId};

/// By their stores.
pub(super) struct BlockParts(pub BTreeMap<ValueId, Parts>);

pub(super) struct Parts {
    /// As `[step][row][part][element]`.
    pub scratch: ScratchId,
    pub store: usize,
    pub count: usize,
    pub elements: usize,
    /// How many neighbours one thread adds.
    pub run: usize,
    /// The steps times the rows.
    pub tensors: Formula,
}

impl BlockParts {
    pub fn new(plan: &mut PlanBuilder, tile: &Tile, layout: &Layout) -> Self {
        let member = &tile.step.member;
        let axes = &plan.context.schedule.nests.nests[member.nest].axes;
        let each = tile.body.values.iter().filter_map(|(id, value)| {
            let Operation::Store(store, _) = value.op else { return None };
            let count =
                Some(layout.product(&tile.partials.over[id], |split| split.blocks)).filter(|&it| it > 1)?;
            let time = member.sweep.filter(|_| !tile.step.stores[store].is_final);
            let tensors = Formula::product(member.free_axes().chain(time).map(|axis| axes[axis].extent));
            let elements = tile.step.cell[tile.step.stores[store].value].shape.elements();
            let bytes = &tensors * (count * elements * value.dtype.bytes());
            let scratch = plan.scratch(Scratch::overwritten("parts", pointer(value.dtype), bytes));
            let run = if value.dtype.words() == 1 { 1 << (elements | 4).trailing_zeros() } else { 1 };
            Some((id, Parts { scratch, store, count, elements, run, tensors }))
        });
        Self(each.collect())
    }

    /// Where this block's part of a store goes, if it has only a part.
    pub fn address(
        &self,
        code: &mut KernelBuilder,
        thread: &Thread,
        id: ValueId,
        row: &Row,
        t: &Expr,
    ) -> Option<Expr> {
        let parts = self.0.get(&id)?;
        let axes = thread.tile.partials.over[id].iter();
        let part = axes
            .fold(Expr::Int(0), |outer, &axis| outer * thread.layout.of(axis).blocks + thread.block(axis));
        let tensor = t * &thread.rows + &row.global;
        Some(code.storage(parts.scratch) + (tensor * parts.count + part) * parts.elements)
    }

    /// How far that moves in each step.
    pub fn pitch(&self, thread: &Thread, id: ValueId) -> Option<Expr> {
        self.0.get(&id).map(|parts| &thread.rows * (parts.count * parts.elements))
    }
}
