//! What a block's rows take from memory ahead of their steps, and what they leave there after an early end.

use wavefold_ir::Number;

use super::graph::{ArrayId, Content, Sink, Target};
use super::memory::Frame;
use super::moment::Moment;
use super::operations::Space;
use super::threads::{THREADS, WARP, WARPS};
use super::values::{Point, is_below};
use super::walk::own_outputs;
use crate::cell::scalars::number;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;
use crate::tile::Origin;

/// An input that is sent for ahead of its use: into shared memory if it has a ring, and otherwise into L2.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    pub array: ArrayId,
    /// None if it is the same in every step.
    pub time: Option<i64>,
    /// A warp of its own works out each address. The first warp watches the barriers.
    warp: usize,
}

impl Frame<'_> {
    pub fn fetches(&self) -> Vec<Fetch> {
        let (graph, arrangement) = (&self.layout.graph, &self.layout.arrangement);
        let inputs = graph.arrays.ids().filter(|&array| graph.arrays[array].content == Content::Input);
        let timed = inputs.filter_map(|array| match arrangement.rings[array] {
            Some(ring) => Some((array, ring.fetch_time)),
            None => {
                let readers =
                    graph.tasks.iter().filter(|(_, task)| task.reads().any(|(read, _)| read == array));
                let first = readers.map(|(task, _)| arrangement.timing.times[task]).min()?;
                graph.varies_in_time(array).then_some((array, Some(first - 1)))
            }
        });
        timed
            .enumerate()
            .map(|(at, (array, time))| Fetch { array, time, warp: 1 + at % (WARPS - 1) })
            .collect()
    }

    pub fn fetch(&self, code: &mut KernelBuilder, Fetch { array, time, warp }: Fetch, t: &Expr) {
        let (graph, about) = (&self.layout.graph, self.layout.graph.arrays[array]);
        let (source, slot) =
            (graph.step.cell[about.node].source().expect("it is an input"), self.own_slot(array, t));
        let exists = if time.is_some() { is_below(t, &self.steps) } else { true.into() };
        let is_wanted = exists.and(Expr::from(slot.is_some()).or(self.part.equals(0)));
        let send_for = |code: &mut KernelBuilder, row: Expr| {
            let tensor = self.tensor(code, source, &row, t);
            code.run(match &slot {
                Some(slot) => wf("fetch_tensor")
                    .of(exprs![about.elements])
                    .call(exprs![slot + row * self.row_numbers(array), tensor]),
                None => wf("prefetch_tensor").of(exprs![about.elements]).call(exprs![tensor]),
            });
        };
        code.when((Expr::from("threadIdx.x") / WARP).equals(warp).and(is_wanted), |code| {
            if graph.varies_by_row(array) {
                self.each_row(code, send_for)
            } else {
                send_for(code, Expr::Int(0))
            }
        });
    }

    /// Writes the states as if a step had come before the first.
    pub fn start_states(&self, code: &mut KernelBuilder) {
        let (graph, arrangement) = (&self.layout.graph, &self.layout.arrangement);
        let moment = Moment::new(code, self, [Expr::Int(-1), "threadIdx.x".into()], [].into_iter());
        for (id, array) in graph.arrays.iter() {
            let (Content::State(state), Some(ring)) = (array.content, arrangement.rings[id]) else {
                continue;
            };
            let Origin::Source(source) = &graph.step.states[state].initial else {
                unreachable!("it is not replayed")
            };
            let is_split = arrangement.choice.owners.parts > 1 && (ring.is_global || ring.is_sliced);
            let [begin, end] = own_outputs(code, &moment, array.elements, is_split);
            code.looped("WF_STRIDED", "i", exprs![begin + &moment.thread, end, THREADS], |code, at| {
                let point = Point::new(&moment, &at, array.elements);
                let (initial, written) = (point.initial(code, source), Space::map(array.elements).output());
                point.store(code, &[Target::whole(Sink::Array(id))], &written, &initial, is_split);
            });
        }
    }

    /// Stores the zeros of the steps that were not taken.
    pub fn pad_results(&self, code: &mut KernelBuilder) {
        let step = &self.layout.graph.step;
        code.repeat(wf("Index"), "t", [self.steps.clone(), self.length.clone(), 1.into()], |code, t| {
            let moment = Moment::new(code, self, [t, "threadIdx.x".into()], [].into_iter());
            for (index, store) in step.stores.iter().enumerate().filter(|(_, store)| !store.is_final) {
                let (node, is_split) =
                    (&step.cell[store.value], self.layout.arrangement.choice.owners.parts > 1);
                let (space, zero) = (Space::map(node.shape.elements()), number(Number::of(0.0, node.dtype)));
                let [begin, end] = own_outputs(code, &moment, space.outputs, is_split);
                code.looped("WF_STRIDED", "i", exprs![begin + &moment.thread, end, THREADS], |code, at| {
                    let targets = [Target::whole(Sink::Store(index))];
                    Point::new(&moment, &at, space.outputs).store(
                        code,
                        &targets,
                        &space.output(),
                        &zero,
                        is_split,
                    );
                });
            }
        });
    }
}
