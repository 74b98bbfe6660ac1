//! Writes a loop: its terms, how they are combined, and its stores.

use wavefold_ir::{Number, Reduction};

use super::graph::Task;
use super::operations::{Form, reduction};
use super::threads::THREADS;
use super::values::Point;
use super::walk::{LoopWriter, Place};
use crate::cell::lanes;
use crate::cell::scalars::number;
use crate::cuda::{Expr, exprs, number_type, wf};
use crate::emit::KernelBuilder;

/// An array, or a single variable.
struct Registers {
    array: Expr,
    count: usize,
}

impl Registers {
    fn at(&self, index: &Expr) -> Expr {
        if self.count == 1 { self.array.clone() } else { self.array.at(index) }
    }
}

impl LoopWriter<'_> {
    /// The warps of a reduction meet in shared memory from `meeting_offset` on.
    pub fn write(&self, code: &mut KernelBuilder, meeting_offset: usize) {
        let body = |code: &mut KernelBuilder, first: Expr| match self.space.form {
            Form::Map | Form::Reduce | Form::Sort => self.map_and_reduce(code, &first, meeting_offset),
            Form::RunningSum { is_reversed } => self.running_sum(code, &first, is_reversed),
        };
        if self.batch == self.threads.rounds {
            body(code, self.begin.clone());
        } else {
            let range = exprs![&self.begin, &self.end, self.batch * self.threads.at_once()];
            code.looped("WF_STRIDED", "first", range, |code, first| body(code, first));
        }
    }

    /// Registers for so many of a task's numbers.
    fn registers(&self, code: &mut KernelBuilder, task: &Task, suffix: &str, count: usize) -> Registers {
        let nest = self.moment.frame.nest;
        let name = format!("{} {suffix}", lanes::name(code.context, nest, task.node));
        let lengths = Vec::from_iter((count > 1).then_some(count));
        Registers { array: code.array(number_type(nest.cell[task.node].dtype), &name, lengths), count }
    }

    fn how(&self, task: &Task) -> Reduction {
        reduction(&self.moment.frame.layout.graph.step.cell, task.node)
    }

    /// The result of a task that has no terms.
    fn nothing(&self, task: &Task) -> Expr {
        let dtype = self.moment.frame.nest.cell[task.node].dtype;
        number(Number { scalar: self.how(task).identity(dtype), dtype })
    }

    fn store(&self, code: &mut KernelBuilder, point: &Point, task: &Task, value: &Expr) {
        point.store(code, &task.targets, &task.points.written(), value, self.is_split);
    }

    fn map_and_reduce(&self, code: &mut KernelBuilder, first: &Expr, meeting_offset: usize) {
        let totals = Vec::from_iter(self.tasks.iter().map(|task| {
            let total =
                (!task.points.is_pointwise()).then(|| self.registers(code, task, "total", self.batch))?;
            self.each_round(code, first, |code, round, _| code.assign(&total.at(&round), self.nothing(task)));
            Some(total)
        }));
        let reduced = Vec::from_iter(
            self.tasks.iter().zip(&totals).filter_map(|(task, it)| Some((*task, it.as_ref()?))),
        );
        let (threads, take) =
            (self.threads, |code: &mut KernelBuilder, turn| self.take_turns(code, first, &turn, &totals));
        code.when(self.is_busy(first), |code| {
            match self.unrolled == threads.turns {
                true => take(code, Expr::Int(0)),
                false => code.looped("WF_STRIDED", "turns", exprs![0, threads.turns, self.unrolled], take),
            }
            for (task, total) in reduced.iter().filter(|_| threads.lanes() > 1) {
                let among = wf("among_lanes").of(exprs![
                    lanes::reduction(self.how(task)),
                    threads.lanes(),
                    threads.apart
                ]);
                self.each_round(code, first, |code, round, _| {
                    code.assign(&total.at(&round), among.call(exprs![total.at(&round)]))
                });
            }
        });
        if !reduced.is_empty() {
            self.store_totals(code, first, &reduced, meeting_offset);
        }
    }

    /// Computes some turns of a batch, until all their marks have arrived. Only then is anything added or stored.
    fn take_turns(
        &self,
        code: &mut KernelBuilder,
        first: &Expr,
        first_turn: &Expr,
        totals: &[Option<Registers>],
    ) {
        let use_values = |code: &mut KernelBuilder, place: &Place, point: &Point, values: Vec<Expr>| {
            let tasks = || self.tasks.iter().zip(totals).zip(&values);
            for ((task, total), value) in tasks() {
                let Some(total) = total.as_ref().map(|it| it.at(&place.round)) else { continue };
                let term = place.has_term.clone().select(value.clone(), self.nothing(task));
                code.assign(&total, lanes::reduction(self.how(task)).scoped("of").call(exprs![&total, term]));
            }
            let is_alone = self.space.form == Form::Map && self.batch == 1;
            let is_due = place.has_term.clone().and(self.exists(&place.at).or(is_alone.into()));
            code.when(is_due.and(totals.iter().any(Option::is_none).into()), |code| {
                tasks()
                    .filter(|((_, total), _)| total.is_none())
                    .for_each(|((task, _), value)| self.store(code, point, task, value));
            });
        };
        let mut reads = self.values.iter().filter_map(|value| value.array);
        let reads_marks = reads.any(|array| self.moment.frame.layout.arrangement.is_marked(array));
        let count = self.batch * self.unrolled;
        // A store would hold back the loads that follow it.
        if !reads_marks && (count == 1 || totals.iter().all(Option::is_some)) {
            return self.each_point(code, first, first_turn, |code, place, mut point| {
                let values = point.compute(code, &self.values, &self.tasks);
                use_values(code, place, &point, values);
            });
        }
        let values = Vec::from_iter(self.tasks.iter().map(|task| self.registers(code, task, "value", count)));
        let compute = |code: &mut KernelBuilder, attempt: Option<Expr>| {
            self.each_point(code, first, first_turn, |code, place, mut point| {
                point.attempt = attempt.clone();
                let computed = point.compute(code, &self.values, &self.tasks);
                values
                    .iter()
                    .zip(computed)
                    .for_each(|(registers, value)| code.assign(&registers.at(&place.number), value));
            });
        };
        if reads_marks {
            let limit = exprs![self.moment.frame.limit()];
            code.looped("WF_UNTIL_ARRIVED", "attempt", limit, |code, attempt| compute(code, Some(attempt)));
        } else {
            compute(code, None);
        }
        self.each_point(code, first, first_turn, |code, place, point| {
            use_values(
                code,
                place,
                &point,
                values.iter().map(|registers| registers.at(&place.number)).collect(),
            );
        });
    }

    /// The first thread of each output stores it, once it has the totals of any other warps.
    fn store_totals(
        &self,
        code: &mut KernelBuilder,
        first: &Expr,
        reduced: &[(&Task, &Registers)],
        mut meeting_offset: usize,
    ) {
        let (threads, frame, mut meetings) = (self.threads, self.moment.frame, Vec::new());
        for (task, total) in reduced.iter().filter(|_| threads.warps() > 1) {
            let dtype = frame.nest.cell[task.node].dtype;
            let own = code.constant("meeting", frame.tile(number_type(dtype), meeting_offset) + &self.thread);
            code.assign(&own.at(0), total.array.clone());
            let parameters =
                exprs![lanes::reduction(self.how(task)), threads.warps(), threads.lanes() * threads.apart];
            meetings.push((&total.array, wf("among_warps").of(parameters).call(exprs![own])));
            meeting_offset += THREADS * dtype.held_as().bytes();
        }
        if !meetings.is_empty() {
            sync_threads(code);
        }
        self.each_round(code, first, |code, round, at| {
            code.when(self.places()[1].equals(0).and(self.exists(&at)), |code| {
                meetings.iter().for_each(|(total, all)| code.assign(total, all.clone()));
                let mut point = self.point(code, at.clone());
                for (task, total) in reduced {
                    if self.space.form == Form::Sort {
                        point.rank = code.typed("int", "rank", total.at(&round));
                        self.store(code, &point, task, &(&at % self.space.terms));
                    } else {
                        self.store(code, &point, task, &total.at(&round));
                    }
                }
            });
        });
    }

    fn running_sum(&self, code: &mut KernelBuilder, first: &Expr, is_reversed: bool) {
        // All lanes take part in its shuffles, even if each has a row of its own.
        let is_busy = if self.threads.sharing == 1 { true.into() } else { self.is_busy(first) };
        code.when(is_busy, |code| {
            let (at, turns) = (first + &self.places()[0], self.threads.turns.next_multiple_of(self.unrolled));
            let before =
                Vec::from_iter(self.tasks.iter().map(|task| code.variable("before", self.nothing(task))));
            code.looped("WF_UNROLLED_BY", "turn", exprs![turns, self.unrolled], |code, turn| {
                let ((term, has_term), mut point) =
                    (self.term(code, turn), self.computed_point(code, first, at.clone()));
                point.term = if is_reversed { Expr::from(self.space.terms - 1) - term } else { term };
                let terms =
                    point.compute(code, &self.values, &self.tasks).into_iter().zip(&self.tasks).zip(&before);
                let sums = Vec::from_iter(terms.map(|((term, task), before)| {
                    let args = exprs![has_term.clone().select(term, self.nothing(task)), before];
                    code.constant(
                        "sum",
                        wf("running_sum_of_lanes").of(exprs![self.threads.sharing]).call(args),
                    )
                }));
                code.when(has_term.and(self.exists(&at)), |code| {
                    self.tasks.iter().zip(&sums).for_each(|(task, sum)| self.store(code, &point, task, sum));
                });
            });
        });
    }
}

pub(super) fn sync_threads(code: &mut KernelBuilder) {
    code.run(Expr::from("__syncthreads").call(Vec::new()));
}
