//! The three kernels of a linear scan. Neighbouring threads hold neighbouring columns.

use wavefold_ir::join;
use wavefold_ir::nests::{LinearScan, Nest, Nests, Write};
use wavefold_ir::schedule::Member;

use super::steps::{MOST_AHEAD, Walker, in_groups, number};
use crate::cell::lanes;
use crate::cuda::{Blocks, Expr, KernelId, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::Scratch;
use crate::storage::ScratchId;

pub(super) const THREADS: usize = 128;

pub(super) struct Writer<'a> {
    nest: &'a Nest,
    member: &'a Member,
    scan: &'a LinearScan,
    summaries: Vec<Summary>,
}

/// What each chunk does to one carry, as `[chunk][element]`.
struct Summary {
    name: String,
    slopes: ScratchId,
    /// The state that the chunk ends in: from a zero state until the chunks are linked, and then the real one.
    ends: ScratchId,
}

/// What every kernel knows of its thread and its launch.
struct Thread<'a> {
    walker: Walker<'a>,
    element: Expr,
    elements: Expr,
    chunk: Expr,
    chunks: Expr,
    steps_per_chunk: Expr,
}

impl Thread<'_> {
    fn slot(&self, code: &mut KernelBuilder, scratch: ScratchId, chunk: &Expr) -> Expr {
        code.storage(scratch).at(chunk * &self.elements + &self.element)
    }

    /// The steps of a chunk, if it is whole.
    fn steps(&self, code: &mut KernelBuilder, chunk: &Expr) -> [Expr; 2] {
        let from = code.index("from", chunk * &self.steps_per_chunk);
        let to = code.index("to", &from + &self.steps_per_chunk);
        [from, to]
    }
}

impl<'a> Writer<'a> {
    pub fn new<'s: 'a>(
        plan: &mut PlanBuilder<'s>,
        member: &'a Member,
        scan: &'a LinearScan,
        slots: usize,
    ) -> Self {
        let nest = &plan.context.schedule.nests.nests[scan.nest];
        let summaries = scan.carries.iter().map(|carry| {
            let name = lanes::name(plan.context, nest, carry.read);
            let [slopes, ends] =
                [("slopes", "double*", 8), ("ends", "float*", 4)].map(|(what, pointer, bytes)| {
                    plan.scratch(Scratch::workspace(format!("{name} {what}"), pointer, slots * bytes))
                });
            Summary { name, slopes, ends }
        });
        Self { nest, member, scan, summaries: summaries.collect() }
    }

    pub fn summarise(&self, plan: &mut PlanBuilder) -> KernelId {
        let mut code = KernelBuilder::new(plan);
        let thread = self.locate(&mut code);
        code.return_if(thread.chunk.at_least(&thread.chunks - 1));
        let unknown = vec![wf("unknown_state").call(Vec::new()); self.summaries.len()];
        let (states, [from, to]) = (self.states(&mut code, unknown), thread.steps(&mut code, &thread.chunk));
        thread.walker.walk(&mut code, [&from, &to], MOST_AHEAD, &states, &[]);
        for (summary, state) in self.summaries.iter().zip(&states) {
            for (scratch, value) in
                [(summary.slopes, state.dot("slope")), (summary.ends, number(&state.dot("offset")))]
            {
                let slot = thread.slot(&mut code, scratch, &thread.chunk);
                code.assign(&slot, value);
            }
        }
        self.finish(code, "summarise", "Composes each chunk's steps into one, for")
    }

    pub fn link(&self, plan: &mut PlanBuilder) -> KernelId {
        let mut code = KernelBuilder::new(plan);
        let thread = self.locate(&mut code);
        code.return_if(thread.chunk.at_least(1));
        let initial = thread.walker.initial(&mut code);
        let states = self.states(&mut code, initial);
        let group = (MOST_AHEAD / states.len()).max(1);
        in_groups(&mut code, "linked", [&0.into(), &(&thread.chunks - 1)], group, |code, chunks| {
            let mut load = |chunk: &Expr| {
                let loaded = self.summaries.iter().map(|summary| {
                    let [slope, end] =
                        [summary.slopes, summary.ends].map(|scratch| thread.slot(code, scratch, chunk));
                    code.constant(
                        "summary",
                        wf("Linear").call(exprs![slope, Expr::from("Value").call(exprs![end])]),
                    )
                });
                loaded.collect::<Vec<_>>()
            };
            let loaded: Vec<_> = chunks.iter().map(&mut load).collect();
            for (chunk, summaries) in chunks.iter().zip(loaded) {
                self.cross(code, &thread, chunk, &summaries, &states);
            }
        });
        self.finish(code, "link", "Finds where each chunk starts, for")
    }

    /// Takes the states to the end of a chunk, by its summaries where those can be trusted, and records them.
    fn cross(
        &self,
        code: &mut KernelBuilder,
        thread: &Thread,
        chunk: &Expr,
        summaries: &[Expr],
        states: &[Expr],
    ) {
        let each = |function: &'static str| {
            summaries
                .iter()
                .zip(states)
                .map(move |(summary, state)| wf(function).call(exprs![summary, state]))
        };
        code.cases(vec![Expr::all(each("can_skip")), true.into()], |code, case| {
            if case == 0 {
                states.iter().zip(each("state_after")).for_each(|(state, after)| code.assign(state, after));
            } else {
                let [from, to] = thread.steps(code, chunk);
                // This is rare, so short code matters more than loads in flight.
                thread.walker.walk(code, [&from, &to], 1, states, &[]);
            }
        });
        for (summary, state) in self.summaries.iter().zip(states) {
            let slot = thread.slot(code, summary.ends, chunk);
            code.assign(&slot, number(state));
        }
    }

    pub fn replay(&self, plan: &mut PlanBuilder) -> KernelId {
        let writes = self.wanted_writes(&plan.context.schedule.nests);
        let mut code = KernelBuilder::new(plan);
        let thread = self.locate(&mut code);
        code.return_if(thread.chunk.at_least(&thread.chunks));
        let initial = thread.walker.initial(&mut code);
        let starts = self.summaries.iter().zip(initial).map(|(summary, initial)| {
            let linked = thread.slot(&mut code, summary.ends, &(&thread.chunk - 1));
            thread.chunk.equals(0).select(initial, Expr::from("Value").call(exprs![linked]))
        });
        let starts = starts.collect();
        let (states, [from, to]) = (self.states(&mut code, starts), thread.steps(&mut code, &thread.chunk));
        let length = code.extent(self.nest.axes[self.scan.time].extent);
        let end = code.index("end", wf("least").of(exprs![wf("Index")]).call(exprs![to, length]));
        thread.walker.walk(&mut code, [&from, &end], MOST_AHEAD, &states, &writes);
        self.finish(code, "scan", "Takes each chunk's steps, for")
    }

    /// A carry that nothing else reads never leaves its register.
    fn wanted_writes(&self, nests: &Nests) -> Vec<&'a Write> {
        let is_carry =
            |nest, node| nest == self.scan.nest && self.scan.carries.iter().any(|carry| carry.read == node);
        let others = nests.nests.iter().flat_map(|(id, nest)| {
            let sources = nest.cell.iter().filter_map(|(node, about)| Some((node, about.memory()?)));
            // Only the last case of a carry is the step before.
            sources.flat_map(move |(node, source)| {
                let count = source.accesses().count() - usize::from(is_carry(id, node));
                source.accesses().take(count)
            })
        });
        let read: Vec<_> = others.map(|access| access.buffer).collect();
        let is_wanted = |buffer| !nests.is_temporary(buffer) || read.contains(&buffer);
        self.nest.writes.iter().filter(|write| is_wanted(write.target.buffer)).collect()
    }

    /// Declares the integers in the order that the launches pass them.
    fn locate(&self, code: &mut KernelBuilder) -> Thread<'a> {
        let (nest, scan) = (self.nest, self.scan);
        let (steps_per_chunk, chunks) = (code.integer("steps per chunk"), code.integer("chunks"));
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        self.member.bound.iter().for_each(|&axis| point[axis] = code.integer("loop index"));
        code.alias("Value", wf("Lanes").of(exprs![1]));

        let (axes, shape) = (Vec::from_iter(self.member.free_axes()), &nest.cell[scan.carries[0].read].shape);
        let elements = code.points(nest, &axes) * shape.elements();
        let (elements, block) = (code.index("elements", elements), code.index("block", "blockIdx.x".into()));
        let thread = code.index("thread", block * THREADS + "threadIdx.x");
        let (chunk, element) =
            (code.index("chunk", &thread / &elements), code.index("element", thread % &elements));
        split_index(code, nest, &axes, &element / shape.elements(), &mut point);
        axes.iter().for_each(|&axis| point[axis] = code.index("index", point[axis].clone()));
        let row = code.index("tensor row", &element / shape.width() % shape.rows());
        let unit = code.index("unit", &element % shape.width());
        Thread {
            walker: Walker { nest, scan, point, row, unit },
            element,
            elements,
            chunk,
            chunks,
            steps_per_chunk,
        }
    }

    fn states(&self, code: &mut KernelBuilder, values: Vec<Expr>) -> Vec<Expr> {
        self.summaries
            .iter()
            .zip(values)
            .map(|(summary, value)| code.variable(&summary.name, value))
            .collect()
    }

    fn finish(&self, mut code: KernelBuilder, purpose: &str, about: &str) -> KernelId {
        code.describe_ownership(
            "A thread owns one element of the state, for one chunk of time or, to link them, for all.",
        );
        let about = format!("{about} {}.", join(self.summaries.iter().map(|summary| &summary.name), ", "));
        code.finish(purpose, about, Role::Elementwise, Blocks::of(THREADS))
    }
}
