//! Sums of which several blocks each hold a part. A second launch adds those in their order.

use std::collections::BTreeMap;

use wavefold_ir::Reduction;

use super::exchanges::reduced;
use super::layout::Layout;
use super::memory::store_run;
use super::thread::{Row, Thread, bound_point, point_at};
use crate::cuda::{Blocks, Expr, Role, exprs, number_type, pointer, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;
use crate::tile::{Operation, Target, Tile, ValueId};

const THREADS: usize = 256;
/// More parts are added by a loop.
const MOST_UNROLLED: usize = 32;

/// By their stores.
pub(super) struct BlockParts(BTreeMap<ValueId, Parts>);

struct Parts {
    /// As `[step][row][part][element]`.
    scratch: ScratchId,
    store: usize,
    count: usize,
    elements: usize,
    /// How many neighbours one thread adds.
    run: usize,
    /// The steps times the rows.
    tensors: Formula,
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

    pub fn add(&self, plan: &mut PlanBuilder, tile: &Tile) {
        if self.0.is_empty() {
            return;
        }
        let (mut blocks, mut integers) = (Formula::from(0), plan.loop_indices());
        for parts in self.0.values() {
            let threads = plan.define(&parts.tensors * (parts.elements / parts.run));
            blocks = plan.define(blocks + threads.div_ceil(THREADS));
            integers.extend([threads, blocks.clone()]);
        }
        let mut code = KernelBuilder::new(plan);
        let bound = bound_point(&mut code, tile);
        let jobs = Vec::from_iter(
            self.0.iter().map(|job| (job, code.integer("threads"), code.integer("end block"))),
        );
        code.divide_blocks(jobs.iter().map(|(.., end)| end), |code, job, block| {
            let ((id, parts), threads, _) = &jobs[job];
            let thread = code.index("thread", wf("Index").call(exprs![block]) * THREADS + "threadIdx.x");
            code.return_if(thread.at_least(threads));
            parts.add(code, tile, **id, &bound, &(thread * parts.run));
        });
        code.describe_ownership("A thread adds the parts of a few neighbouring numbers.");
        let about = "Finishes the sums of which several blocks have each left a part.".into();
        let kernel = code.finish("add_parts", about, Role::Elementwise, Blocks::of(THREADS));
        plan.launch(kernel, blocks, integers);
        plan.list_kernel(kernel);
    }
}

impl Parts {
    /// For a run from this number on, among those of all rows and steps.
    fn add(&self, code: &mut KernelBuilder, tile: &Tile, id: ValueId, bound: &[Expr], first: &Expr) {
        let Target::Buffer { access, only_at } = &tile.step.stores[self.store].target else {
            unreachable!("checkpoints are whole")
        };
        let nest = &code.context.schedule.nests.nests[tile.step.member.nest];
        let rows = code.points(nest, &Vec::from_iter(tile.step.member.free_axes()));
        let (tensor, element) =
            (code.index("tensor", first / self.elements), code.index("element", first % self.elements));
        let point = point_at(code, tile, bound, &(&tensor % &rows), &(&tensor / rows));
        let from = code.storage(self.scratch) + tensor * (self.count * self.elements) + &element;
        let is_wanted = code.pins_hold(only_at, &point);
        code.when(is_wanted, |code| {
            let from = code.constant("from", wf("aligned").of(exprs![self.run]).call(exprs![from]));
            let totals = code.array(number_type(tile.body.values[id].dtype), "totals", vec![self.run]);
            let group = (1..=MOST_UNROLLED).rev().find(|&it| self.count.is_multiple_of(it)).unwrap_or(1);
            code.looped("WF_UNROLLED", "e", exprs![self.run], |code, within| {
                code.assign(&totals.at(within), 0.into())
            });
            code.repeat(wf("Index"), "done", [0.into(), self.count.into(), group.into()], |code, done| {
                code.looped("WF_UNROLLED", "e", exprs![self.run], |code, within| {
                    let sum = reduced(code, Reduction::Sum, [group, self.run], "part", |_, part| {
                        from.at((&done + part) * self.elements + &within)
                    });
                    code.assign(&totals.at(&within), totals.at(&within) + sum);
                });
            });
            let to = code.address(access, &point);
            store_run(code, &to, element, self.run, &|_, within| totals.at(within));
        });
    }
}
