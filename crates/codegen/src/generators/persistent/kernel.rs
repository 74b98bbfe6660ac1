//! The frame of the kernel: what comes before the loop, the phases of each iteration, and what comes after.

use std::collections::BTreeMap;

use wavefold_ir::join;

use super::borders::Fetch;
use super::fusion::Loop;
use super::graph::TaskId;
use super::layout::{Layout, meeting_bytes};
use super::loops::sync_threads;
use super::matmuls::{Share, pack};
use super::memory::Frame;
use super::moment::Moment;
use super::protocol;
use super::threads::THREADS;
use super::values::is_below;
use super::walk::LoopWriter;
use crate::cell::lanes;
use crate::cuda::{Blocks, Expr, KernelId, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::plan::Formula;
use crate::plan::phases::{Phases, Wait};

struct Writer<'a> {
    frame: &'a Frame<'a>,
    phases: &'a Phases,
    shares: Vec<Share>,
    fetches: Vec<Fetch>,
    poll: Option<TaskId>,
}

/// `ownership` says what the layout is.
pub(super) fn emit(plan: &mut PlanBuilder, layout: &Layout, ownership: &str) {
    let (member, owners) = (&layout.graph.step.member, layout.arrangement.choice.owners);
    let phases = protocol::phases(layout);
    let kernel = write(plan, layout, &phases, ownership);
    plan.record_phases(phases);
    let axes = &plan.context.schedule.nests.nests[member.nest].axes;
    let rows = Formula::product(member.free_axes().map(|axis| axes[axis].extent));
    plan.for_each([0.into(), rows.clone(), owners.rows.into()], |plan, first| {
        let own = [first.clone(), (rows - first).min(owners.rows)];
        plan.launch(kernel, layout.blocks(), [plan.loop_indices(), own.into()].concat());
    });
    plan.list_kernel(kernel);
}

fn write(plan: &mut PlanBuilder, layout: &Layout, phases: &Phases, ownership: &str) -> KernelId {
    let Layout { graph, arrangement, workers, .. } = layout;
    let packed = Vec::from_iter((0..graph.products.len()).map(|product| pack(plan, layout, product)));
    let poll = layout.poll();
    let mut code = KernelBuilder::new(plan);
    let frame = Frame::new(&mut code, layout, poll.is_some());
    code.comment("What stays on chip, and the first step's states and inputs.");
    let shares =
        packed.iter().enumerate().map(|(product, &packed)| Share::new(&mut code, &frame, product, packed));
    let writer = Writer { frame: &frame, phases, shares: shares.collect(), fetches: frame.fetches(), poll };
    writer.start(&mut code);

    let lag = arrangement.timing.times.values().map(|&time| arrangement.timing.lag(time)).fold(0, i64::max);
    code.repeat(wf("Index"), "iteration", [0.into(), &frame.steps + lag, 1.into()], |code, iteration| {
        (0..workers.len()).for_each(|phase| writer.phase(code, phase, &iteration));
    });
    if poll.is_some() {
        code.comment("All rows had ended, so the results of the other steps are zeros.");
        code.when(writer.has_rows(), |code| frame.pad_results(code));
    }
    writer.signal(&mut code, "leave", Vec::new());

    code.describe_ownership(&format!("It has {ownership}."));
    let about = format!("Takes all steps, each in {} phases.", workers.len());
    let cooperative = arrangement.has_barriers();
    let blocks = Blocks { shared_bytes: layout.shared_bytes, cooperative, ..Blocks::of(THREADS) };
    code.finish("persistent", about, Role::Fused, blocks)
}

impl Writer<'_> {
    fn has_rows(&self) -> Expr {
        Expr::Int(0).less(&self.frame.own_rows)
    }

    fn signal(&self, code: &mut KernelBuilder, method: &'static str, args: Vec<Expr>) {
        if let Some(barriers) = &self.frame.barriers {
            code.run(barriers.dot(method).call(args));
        }
    }

    fn start(&self, code: &mut KernelBuilder) {
        let layout = self.frame.layout;
        code.when(self.has_rows(), |code| {
            // A time before the first iteration's is at most one phase early.
            for &fetch in self.fetches.iter().filter(|it| it.time.is_none_or(|time| time < 0)) {
                self.frame.fetch(code, fetch, &Expr::Int(0));
            }
            self.frame.start_states(code);
        });
        code.run(wf("await_fetches").call(Vec::new()));
        self.signal(code, "arrive", exprs![layout.workers.len(), wf("FENCED")]);
        self.signal(code, "wait", exprs![layout.workers.len(), layout.blocks(), wf("FENCED")]);
    }

    fn phase(&self, code: &mut KernelBuilder, phase: usize, iteration: &Expr) {
        let Layout { graph, arrangement, spreads, workers, .. } = self.frame.layout;
        let (timing, loops) = (&arrangement.timing, Vec::from_iter(arrangement.loops_in(phase)));
        let step_at = |time: i64| iteration + -timing.lag(time);
        let fence = |barrier: usize| wf(if self.phases.fences[barrier] { "FENCED" } else { "RELAXED" });
        let fetch = |code: &mut KernelBuilder| {
            let due = self
                .fetches
                .iter()
                .filter_map(|it| Some((*it, it.time.filter(|&time| timing.phase(time) == phase)?)));
            if due.clone().next().is_some() {
                code.when(self.has_rows(), |code| {
                    due.for_each(|(it, time)| self.frame.fetch(code, it, &step_at(time)))
                });
            }
        };
        let mut fetched = arrangement.rings.values().filter_map(|ring| ring.as_ref()?.fetch_time);
        let awaits_fetches =
            self.frame.barriers.is_none() || fetched.any(|time| timing.phase(time + 1) == phase);
        let products = Vec::from_iter((0..spreads.len()).filter(|&at| spreads[at].phase == phase));

        code.comment(format!("Phase {phase}: {}.", self.summary(code, &loops, products.len())));
        if !awaits_fetches {
            fetch(code);
        }
        code.when(Expr::from("blockIdx.x").less(workers[phase]), |code| {
            let thread = code.typed("int", "thread", wf("thread_anew").call(Vec::new()));
            let mut moments = BTreeMap::new();
            for own in loops.chunk_by(|a, b| a.time == b.time) {
                let t = code.index("t", step_at(own[0].time));
                let tasks = own.iter().flat_map(|it| &it.tasks).map(|&task| &graph.tasks[task]);
                moments.insert(own[0].time, Moment::new(code, self.frame, [t, thread.clone()], tasks));
            }
            if awaits_fetches {
                code.run(wf("await_fetches").call(Vec::new()));
                fetch(code);
            }
            // Loops need the registers that weights stream through.
            let mut streamed = loops.is_empty().then(|| self.start_streaming(code, &products, &thread));
            let Wait { barrier, arrivals, includes_iteration } = self.phases.wait_before(phase);
            self.signal(
                code,
                "wait",
                exprs![barrier, (iteration + usize::from(includes_iteration)) * arrivals, fence(barrier)],
            );
            let poll = self.poll.filter(|&poll| timing.phase(timing.times[poll]) == phase);
            let is_live = poll.map(|poll| self.read_liveness(code, poll, &step_at(timing.times[poll])));

            for (position, own) in loops.chunk_by(|a, b| a.time == b.time).enumerate() {
                let moment = &moments[&own[0].time];
                code.when(self.has_rows().and(is_below(&moment.t, &self.frame.steps)), |code| {
                    self.loops(code, moment, own, position > 0);
                });
            }
            if !loops.is_empty() && !products.is_empty() {
                sync_threads(code);
            }
            for &at in &products {
                let streamed = streamed.get_or_insert_with(|| self.start_streaming(code, &products, &thread));
                self.shares[at].multiply(code, self.frame, &step_at(spreads[at].time), &thread, streamed);
            }
            self.signal(code, "arrive", exprs![phase, fence(phase)]);
            if let Some(is_live) = is_live {
                assert_eq!(workers[phase], self.frame.layout.blocks(), "all blocks must leave together");
                // The next step has not begun, so that one can store the last states.
                let fewer = wf("least").call(exprs![&self.frame.steps, iteration + 2]);
                let has_ended = Expr::from("__syncthreads_or").call(exprs![is_live]).equals(0);
                code.when(has_ended, |code| code.assign(&self.frame.steps, fewer));
            }
        });
    }

    fn start_streaming(&self, code: &mut KernelBuilder, products: &[usize], thread: &Expr) -> Expr {
        let streamed = code.array(wf("StreamedWeights"), "streamed", Vec::new());
        products.iter().for_each(|&at| self.shares[at].start_streaming(code, thread, &streamed));
        streamed
    }

    /// Whether any of the rows that fall to this thread had not yet ended in a step.
    fn read_liveness(&self, code: &mut KernelBuilder, poll: TaskId, t: &Expr) -> Expr {
        let mut flags = self.frame.layout.graph.tasks[poll]
            .reads()
            .filter_map(|(array, _)| self.frame.marked_slot(array, t));
        let any = wf("any_own_flag").call(exprs![
            flags.next().expect("it reads the flags"),
            &self.frame.rows,
            self.frame.limit()
        ]);
        code.typed("bool", "is live", is_below(t, &self.frame.steps).select(any, true.into()))
    }

    /// The loops of one time. They may follow those of another.
    fn loops(&self, code: &mut KernelBuilder, moment: &Moment, loops: &[&Loop], follows: bool) {
        for (position, level) in loops.chunk_by(|a, b| a.level == b.level).enumerate() {
            if follows || position > 0 {
                sync_threads(code);
            }
            let mut meeting_offset = self.frame.meeting_offset;
            for own in level {
                LoopWriter::new(code, moment, own).write(code, meeting_offset);
                meeting_offset += meeting_bytes(&self.frame.layout.graph, own);
            }
        }
    }

    fn summary(&self, code: &KernelBuilder, loops: &[&Loop], products: usize) -> String {
        const MOST_NAMES: usize = 6;
        let tasks =
            loops.iter().flat_map(|it| &it.tasks).map(|&task| self.frame.layout.graph.tasks[task].node);
        let mut names = Vec::from_iter(tasks.map(|node| lanes::name(code.context, self.frame.nest, node)));
        names.dedup();
        let more = if names.len() > MOST_NAMES { " and more" } else { "" };
        let rows = (!names.is_empty())
            .then(|| format!("each row's {}{more}", join(names.iter().take(MOST_NAMES), ", ")));
        let products = match products {
            0 => rows.is_none().then(|| "nothing".into()),
            1 => Some("a product".into()),
            count => Some(format!("{count} products, side by side")),
        };
        join(rows.into_iter().chain(products), "; ")
    }
}
