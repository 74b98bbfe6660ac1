//! The kernels of a linear scan. Neighbouring threads hold neighbouring elements.

use std::collections::BTreeSet;

use wavefold_ir::{DType, join};

use super::scalars::Store;
use super::scan::{MOST_AHEAD, Scan};
use super::steps::{States, Walker, in_groups, number};
use crate::cell::lanes;
use crate::cuda::{Blocks, Expr, KernelId, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::Scratch;
use crate::storage::ScratchId;

pub(super) const WARP: usize = 32;

/// Each number of a summary has `slots` of its own, as `[chunk][element]`.
pub(super) struct Writer<'a> {
    scan: &'a Scan,
    slots: usize,
    /// Of a block.
    threads: usize,
    /// A matrix for each set of coupled states.
    slopes: ScratchId,
    /// The states that a chunk ends in, set by set: from zeros until the chunks are linked, and then the real ones.
    /// Its totals follow.
    ends: ScratchId,
}

/// Some states that affect each other, and where their summary begins.
struct Set<'a> {
    states: &'a [usize],
    first_slope: usize,
    first_end: usize,
}

/// What every kernel knows of its thread and its launch.
struct Thread<'a> {
    walker: Walker<'a>,
    /// Among those of all rows.
    element: Expr,
    elements: Expr,
    /// How many threads before it have the same element.
    copy: Expr,
    chunks: Expr,
    steps_per_chunk: Expr,
    threads: usize,
}

fn value(number: Expr) -> Expr {
    lanes::filled(DType::F32, number)
}

impl Thread<'_> {
    fn slot(&self, code: &mut KernelBuilder, scratch: ScratchId, chunk: &Expr) -> Expr {
        code.storage(scratch) + (chunk * &self.elements + &self.element)
    }

    /// The steps of a chunk, if it is whole.
    fn steps(&self, code: &mut KernelBuilder, chunk: &Expr) -> [Expr; 2] {
        let from = code.index("from", chunk * &self.steps_per_chunk);
        let to = code.index("to", &from + &self.steps_per_chunk);
        [from, to]
    }

    /// Variables that start from these values.
    fn states(&self, code: &mut KernelBuilder, values: States) -> States {
        let (walker, all) = (&self.walker, &self.walker.scan.unrolled.states);
        values
            .into_iter()
            .map(|(it, value)| (it, code.variable(&walker.name(code, all[it].read), value)))
            .collect()
    }

    fn finish(&self, mut code: KernelBuilder, purpose: &str, about: &str) -> KernelId {
        code.describe_ownership(
            "A thread owns some numbers of the state that affect no others, for one chunk of time or, to link them, for all.",
        );
        let names = self.walker.scan.unrolled.states.iter().map(|state| self.walker.name(&code, state.read));
        let about = format!("{about} {}.", join(BTreeSet::from_iter(names), ", "));
        code.finish(purpose, about, Role::Elementwise, Blocks::of(self.threads))
    }
}

impl<'a> Writer<'a> {
    pub fn new(plan: &mut PlanBuilder, scan: &'a Scan, slots: usize, threads: usize) -> Self {
        let slopes =
            Scratch::overwritten("slopes", "double*", slots * scan.slopes().max(1) * size_of::<f64>());
        let ends =
            Scratch::overwritten("ends", "float*", slots * scan.unrolled.states.len() * size_of::<f32>());
        Self { scan, slots, threads, slopes: plan.scratch(slopes), ends: plan.scratch(ends) }
    }

    fn sets(&self) -> Vec<Set<'a>> {
        let (mut sets, mut first_slope, mut first_end) = (Vec::new(), 0, 0);
        for states in &self.scan.coupled {
            sets.push(Set { states, first_slope, first_end });
            (first_slope, first_end) = (first_slope + states.len().pow(2), first_end + states.len());
        }
        sets
    }

    fn ends(&self, code: &mut KernelBuilder, thread: &Thread, chunk: &Expr) -> States {
        let (ends, states) = (thread.slot(code, self.ends, chunk), self.scan.coupled.iter().flatten());
        states.chain(&self.scan.totals).enumerate().map(|(at, &it)| (it, ends.at(at * self.slots))).collect()
    }

    /// The stores of the last values of the totals, or else of the other states.
    fn last_stores(&self, are_totals: bool) -> Vec<&'a Store> {
        let Scan { tile, unrolled, totals, .. } = self.scan;
        let is_total = |store: &Store| totals.iter().any(|&it| unrolled.states[it].read == store.value);
        unrolled
            .stores
            .iter()
            .filter(|it| tile.step.stores[it.store].is_final && is_total(it) == are_totals)
            .collect()
    }

    pub fn summarise(&self, plan: &mut PlanBuilder) -> KernelId {
        let mut code = KernelBuilder::new(plan);
        let (thread, columns) = (self.locate(&mut code, 1), self.scan.columns());
        let chunk = code.index("chunk", &thread.copy / columns);
        let column = if columns > 1 { code.index("column", &thread.copy % columns) } else { 0.into() };
        code.return_if(chunk.at_least(&thread.chunks - 1));
        let positions = self.scan.coupled.iter().flat_map(|set| set.iter().enumerate());
        let unknown =
            positions.map(|(at, &it)| (it, wf("unknown_state").call(exprs![column.equals(at)]))).collect();
        let (states, [from, to]) = (thread.states(&mut code, unknown), thread.steps(&mut code, &chunk));
        thread.walker.walk(&mut code, [&from, &to], MOST_AHEAD, &states, &[]);
        let slopes = thread.slot(&mut code, self.slopes, &chunk);
        for Set { states: own, first_slope, .. } in self.sets() {
            code.when(if own.len() < columns { column.less(own.len()) } else { true.into() }, |code| {
                for (row, &state) in own.iter().enumerate() {
                    let slope = slopes.at((&column + (first_slope + row * own.len())) * self.slots);
                    code.assign(&slope, states[&state].dot("slope"));
                }
            });
        }
        let ends = self.ends(&mut code, &thread, &chunk);
        code.when(column.equals(0), |code| {
            states.iter().for_each(|(state, value)| code.assign(&ends[state], number(&value.dot("offset"))));
        });
        thread.finish(code, "summarise", "Composes each chunk's steps into one, for")
    }

    pub fn link(&self, plan: &mut PlanBuilder) -> KernelId {
        let mut code = KernelBuilder::new(plan);
        let thread = self.locate(&mut code, 1);
        code.return_if(thread.copy.at_least(1));
        let initial = thread.walker.initial(&mut code, self.scan.coupled.iter().flatten().copied());
        let (states, last) = (thread.states(&mut code, initial), &thread.chunks - 1);
        in_groups(&mut code, "linked", [&0.into(), &last], self.scan.links_ahead(), |code, chunks| {
            let mut load = |chunk: &Expr| {
                let [slopes, ends] =
                    [self.slopes, self.ends].map(|scratch| thread.slot(code, scratch, chunk));
                Vec::from_iter(self.sets().iter().map(|set| {
                    let args = exprs![
                        &slopes + set.first_slope * self.slots,
                        &ends + set.first_end * self.slots,
                        self.slots
                    ];
                    code.constant("summary", wf("summary_at").of(exprs![set.states.len()]).call(args))
                }))
            };
            let loaded: Vec<_> = chunks.iter().map(&mut load).collect();
            for (chunk, summaries) in chunks.iter().zip(loaded) {
                self.cross(code, &thread, chunk, &summaries, &states);
            }
        });
        thread.finish(code, "link", "Finds where each chunk starts, for")
    }

    /// Takes the states to the end of a chunk, by its summaries where those can be trusted, and records them.
    fn cross(
        &self,
        code: &mut KernelBuilder,
        thread: &Thread,
        chunk: &Expr,
        summaries: &[Expr],
        states: &States,
    ) {
        let skips = Vec::from_iter(self.scan.coupled.iter().zip(summaries).map(|(set, summary)| {
            let args = [summary].into_iter().chain(set.iter().map(|state| &states[state]));
            code.constant("skipped", wf("skip").call(args.cloned().collect()))
        }));
        let is_trusted = Expr::all(skips.iter().map(|skip| skip.dot("is_trusted")));
        code.cases(vec![is_trusted, true.into()], |code, case| {
            if case == 0 {
                for (set, skip) in self.scan.coupled.iter().zip(&skips) {
                    set.iter()
                        .enumerate()
                        .for_each(|(at, it)| code.assign(&states[it], skip.dot("after").at(at)));
                }
            } else {
                let [from, to] = thread.steps(code, chunk);
                // This is rare, so short code matters more than loads in flight.
                thread.walker.walk(code, [&from, &to], 1, states, &[]);
            }
        });
        let ends = self.ends(code, thread, chunk);
        states.iter().for_each(|(state, value)| code.assign(&ends[state], number(value)));
    }

    pub fn scan(&self, plan: &mut PlanBuilder) -> KernelId {
        let mut code = KernelBuilder::new(plan);
        let (thread, step) = (self.locate(&mut code, 1), &self.scan.tile.step);
        let chunk = &thread.copy;
        code.return_if(chunk.at_least(&thread.chunks));
        let mut starts = thread.walker.initial(&mut code, 0..self.scan.unrolled.states.len());
        for (state, end) in self.ends(&mut code, &thread, &(chunk - 1)) {
            let later = if self.scan.totals.contains(&state) { Expr::Float(0.0) } else { end };
            starts.insert(state, chunk.equals(0).select(starts[&state].clone(), value(later)));
        }
        let (states, [from, to]) = (thread.states(&mut code, starts), thread.steps(&mut code, chunk));
        let length =
            code.extent(code.context.schedule.nests.nests[step.member.nest].axes[self.scan.time()].extent);
        let end = code.index("end", wf("least").of(exprs![wf("Index")]).call(exprs![to, length]));
        let each =
            Vec::from_iter(self.scan.unrolled.stores.iter().filter(|it| !step.stores[it.store].is_final));
        thread.walker.walk(&mut code, [&from, &end], MOST_AHEAD, &states, &each);
        let last = self.last_stores(false);
        let stores_last = if last.is_empty() { false.into() } else { chunk.equals(&thread.chunks - 1) };
        code.when(stores_last, |code| thread.walker.store_states(code, &states, &last));
        if !self.scan.totals.is_empty() {
            let ends = self.ends(&mut code, &thread, chunk);
            code.cases(vec![thread.chunks.equals(1), true.into()], |code, case| match case {
                0 => thread.walker.store_states(code, &states, &self.last_stores(true)),
                _ => self.scan.totals.iter().for_each(|it| code.assign(&ends[it], number(&states[it]))),
            });
        }
        thread.finish(code, "scan", "Takes each chunk's steps, for")
    }

    /// A warp has each element, and its lanes take turns with the chunks.
    pub fn add_totals(&self, plan: &mut PlanBuilder) -> KernelId {
        let mut code = KernelBuilder::new(plan);
        let thread = self.locate(&mut code, WARP);
        code.return_if(thread.copy.at_least(1));
        let zeros = self.scan.totals.iter().map(|&state| (state, value(Expr::Float(0.0))));
        let (totals, lane) = (thread.states(&mut code, zeros.collect()), wf("lane").call(Vec::new()));
        code.repeat(
            wf("Index"),
            "chunk",
            [lane.clone(), thread.chunks.clone(), WARP.into()],
            |code, chunk| {
                let ends = self.ends(code, &thread, &chunk);
                totals
                    .iter()
                    .for_each(|(state, total)| code.assign(total, total + value(ends[state].clone())));
            },
        );
        for total in totals.values() {
            code.assign(total, wf("across_warp").of(exprs![wf("Sum"), 1]).call(exprs![total]));
        }
        code.when(lane.equals(0), |code| thread.walker.store_states(code, &totals, &self.last_stores(true)));
        thread.finish(code, "add_totals", "Adds up the chunks' totals, for")
    }

    /// Declares the integers in the order that the launches pass them. So many neighbouring `lanes` have the same place.
    fn locate(&self, code: &mut KernelBuilder, lanes: usize) -> Thread<'a> {
        let (member, per_row) = (&self.scan.tile.step.member, self.scan.unrolled.elements);
        let nest = &code.context.schedule.nests.nests[member.nest];
        let (steps_per_chunk, chunks) = (code.integer("steps per chunk"), code.integer("chunks"));
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        member.bound.iter().for_each(|&axis| point[axis] = code.integer("loop index"));
        code.alias("Value", wf("Lanes").of(exprs![1]));

        let axes = Vec::from_iter(member.free_axes());
        let elements = code.points(nest, &axes) * per_row;
        let (elements, block) = (code.index("elements", elements), code.index("block", "blockIdx.x".into()));
        let thread = code.index("thread", (block * self.threads + "threadIdx.x") / lanes);
        let (copy, element) =
            (code.index("copy", &thread / &elements), code.index("element", thread % &elements));
        split_index(code, nest, &axes, &element / per_row, &mut point);
        axes.iter().for_each(|&axis| point[axis] = code.index("index", point[axis].clone()));
        let walker = Walker { scan: self.scan, point, element: code.index("in row", &element % per_row) };
        Thread { walker, element, elements, copy, chunks, steps_per_chunk, threads: self.threads }
    }
}
