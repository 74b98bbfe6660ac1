//! The launch that adds the blocks' parts of sums, in their order.

use wavefold_ir::Reduction;

use super::exchanges::reduced;
use super::memory::store_run;
use super::parts::{BlockParts, Parts};
use super::thread::{bound_point, point_at};
use crate::cuda::{Blocks, Expr, Role, exprs, number_type, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::Formula;
use crate::tile::{Target, Tile, ValueId};

const THREADS: usize = 256;
/// More parts are added by a loop.
const MOST_UNROLLED: usize = 32;

impl BlockParts {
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
