//! How each thread walks through the points of a loop, several at a time so that their loads overlap.

use super::cost::Work;
use super::fusion::Loop;
use super::graph::{Sink, Task, Value};
use super::memory::least;
use super::moment::Moment;
use super::operations::{Form, Space};
use super::threads::{THREADS, Threads, WARP};
use super::values::Point;
use crate::cuda::{Expr, exprs};
use crate::emit::KernelBuilder;

/// The instructions that are unrolled, so that their loads are on their way together: if those go to global memory,
/// and otherwise.
const UNROLLED_INSTRUCTIONS: [f64; 2] = [900.0, 160.0];
/// The most rounds of a map, or of a reduction, and the most terms that are in flight.
const MOST_MAP_ROUNDS: usize = 8;
const MOST_REDUCE_ROUNDS: usize = 4;
const MOST_TERMS: usize = 64;

/// Its methods that compute and store are in `loops`.
pub(super) struct LoopWriter<'a> {
    pub moment: &'a Moment<'a>,
    /// The thread's number, counted from the loop's first warp.
    pub thread: Expr,
    /// What all its tasks compute, and those tasks whose results leave the loop.
    pub values: Vec<&'a Value>,
    pub tasks: Vec<&'a Task>,
    pub space: Space,
    pub threads: Threads,
    pub is_split: bool,
    /// The block's outputs.
    pub begin: Expr,
    pub end: Expr,
    /// The rounds that are computed before any is stored, and the turns that are unrolled.
    pub batch: usize,
    pub unrolled: usize,
}

/// One of the points that a thread takes together.
pub(super) struct Place {
    /// Among those, and among their rounds.
    pub number: Expr,
    pub round: Expr,
    /// Its output, which may lie beyond the end.
    pub at: Expr,
    pub has_term: Expr,
}

/// The first of a block's outputs, and their end.
pub(super) fn own_outputs(
    code: &mut KernelBuilder,
    moment: &Moment,
    outputs: usize,
    is_split: bool,
) -> [Expr; 2] {
    let (frame, owners) = (moment.frame, moment.frame.layout.arrangement.choice.owners);
    let span = owners.span(outputs);
    match is_split {
        true if outputs.is_multiple_of(span * owners.parts) => {
            [&frame.part * span, &frame.part * span + span]
        }
        true => [&frame.part * span, code.typed("int", "end", least(&frame.part * span + span, outputs))],
        false if owners.block_rows == 1 => [Expr::Int(0), outputs.into()],
        false => [Expr::Int(0), &frame.own_rows * outputs],
    }
}

impl<'a> LoopWriter<'a> {
    pub fn new(code: &mut KernelBuilder, moment: &'a Moment<'a>, own: &Loop) -> Self {
        let (graph, arrangement) = (&moment.frame.layout.graph, &moment.frame.layout.arrangement);
        let mut tasks = Vec::from_iter(own.tasks.iter().map(|&task| &graph.tasks[task]));
        let (space, threads) = (tasks[0].points.space, own.threads);
        let is_near =
            !tasks.iter().flat_map(|task| task.reads()).any(|(array, _)| arrangement.is_far(graph, array));
        let instructions =
            tasks.iter().map(|task| Work::new(graph, task).term_instructions).sum::<f64>() + 1.0;
        let points = (UNROLLED_INSTRUCTIONS[usize::from(is_near)] / instructions).max(1.0) as usize;
        let most_rounds = match space.form {
            Form::Map => MOST_MAP_ROUNDS,
            Form::Reduce | Form::Sort => MOST_REDUCE_ROUNDS,
            Form::RunningSum { .. } => 1,
        };
        let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most.max(1)));
        let batch = evenly(threads.rounds, most_rounds.min(points));
        let unrolled = evenly(threads.turns, points.min(MOST_TERMS / tasks.len()) / batch);
        let thread = match own.first_warp {
            0 => moment.thread.clone(),
            first => code.typed("int", "thread", (&moment.thread + (THREADS - first * WARP)) % THREADS),
        };
        let [begin, end] = own_outputs(code, moment, space.outputs, own.is_split);
        let values = tasks.iter().flat_map(|task| &task.values).collect();
        tasks.retain(|task| {
            task.targets
                .iter()
                .any(|it| !matches!(it.sink, Sink::Array(array) if arrangement.rings[array].is_none()))
        });
        Self {
            moment,
            thread,
            values,
            tasks,
            space,
            threads,
            is_split: own.is_split,
            begin,
            end,
            batch,
            unrolled,
        }
    }

    /// Which of a round's outputs the thread has, and which of the threads of that output it is.
    pub fn places(&self) -> [Expr; 2] {
        let (thread, Threads { sharing, apart, .. }) = (&self.thread, self.threads);
        if apart == 1 { [thread / sharing, thread % sharing] } else { [thread % apart, thread / apart] }
    }

    /// Whether every thread has an output in every round.
    pub fn is_full(&self) -> bool {
        let owners = self.moment.frame.layout.arrangement.choice.owners;
        owners.block_rows == 1
            && self.threads.count.is_multiple_of(self.batch * self.threads.at_once())
            && (!self.is_split || self.threads.count * owners.parts == self.space.outputs)
    }

    pub fn exists(&self, at: &Expr) -> Expr {
        if self.is_full() { true.into() } else { at.less(&self.end) }
    }

    /// Writes something for each round of a batch, with the round's number and the thread's output.
    pub fn each_round(
        &self,
        code: &mut KernelBuilder,
        first: &Expr,
        mut write: impl FnMut(&mut KernelBuilder, Expr, Expr),
    ) {
        let own = first + &self.places()[0];
        match self.batch {
            1 => write(code, Expr::Int(0), own),
            batch => code.looped("WF_UNROLLED", "round", exprs![batch], |code, round| {
                write(code, round.clone(), own + round * self.threads.at_once());
            }),
        }
    }

    pub fn point(&self, code: &mut KernelBuilder, at: Expr) -> Point<'a> {
        let at = if let Expr::Name(_) = at { at } else { code.typed("int", "i", at) };
        Point::new(self.moment, &at, self.space.outputs)
    }

    /// The point that a thread computes for an output. If there is none it repeats one, so that no branch keeps the
    /// loads apart: in a map its own first, which no other thread writes.
    pub fn computed_point(&self, code: &mut KernelBuilder, first: &Expr, at: Expr) -> Point<'a> {
        let at = match self.space.form {
            Form::Map => self.exists(&at).select(at, first + &self.thread),
            _ if self.is_full() => at,
            _ => least(at, &self.end - 1),
        };
        self.point(code, at)
    }

    /// The thread's term in a turn, or the last, and whether it has one.
    pub fn term(&self, code: &mut KernelBuilder, turn: Expr) -> (Expr, Expr) {
        let (Threads { sharing, turns, .. }, terms) = (self.threads, self.space.terms);
        let term = turn * sharing + &self.places()[1];
        match turns.next_multiple_of(self.unrolled) * sharing == terms {
            true => (code.typed("int", "k", term), true.into()),
            false => (code.typed("int", "k", least(term.clone(), terms - 1)), term.less(terms)),
        }
    }

    /// Whether the thread has an output or, if it shares those, its warp has.
    pub fn is_busy(&self, first: &Expr) -> Expr {
        match self.threads {
            Threads { apart: 1, sharing: 1 | WARP.., .. } => self.exists(&(first + &self.places()[0])),
            Threads { apart: 1, sharing, .. } => {
                self.exists(&(first + &self.thread / WARP * (WARP / sharing)))
            }
            Threads { sharing, apart, .. } if sharing * apart < THREADS => self.thread.less(sharing * apart),
            _ => true.into(),
        }
    }

    /// Writes something for each round of each of the turns that are unrolled.
    pub fn each_point(
        &self,
        code: &mut KernelBuilder,
        first: &Expr,
        first_turn: &Expr,
        mut write: impl FnMut(&mut KernelBuilder, &Place, Point),
    ) {
        let mut take = |code: &mut KernelBuilder, turn: Expr| {
            let (term, has_term) = self.term(code, first_turn + &turn);
            self.each_round(code, first, |code, round, at| {
                let mut point = self.computed_point(code, first, at.clone());
                point.term = term.clone();
                if self.space.form != Form::Map {
                    point.is_own = has_term.clone().and(self.exists(&at));
                }
                write(
                    code,
                    &Place { number: &turn * self.batch + &round, round, at, has_term: has_term.clone() },
                    point,
                );
            });
        };
        match self.unrolled {
            1 => take(code, Expr::Int(0)),
            count => code.looped("WF_UNROLLED", "turn", exprs![count], take),
        }
    }
}
