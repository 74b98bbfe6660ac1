//! Moves work on weights out of all loops, as maps over the layers that it differs by.
//!
//! A cell that transposes its matrix would otherwise need that matrix's gradient at every step, and not once.
//! Data that differ by iteration are only ever rearranged ahead: arithmetic on them must stay behind its guards.

use std::collections::HashMap;

use super::writer::Writer;
use crate::program::{Elements, Loop, Program, Statement, ValueId};
use crate::{Affine, Extent, Op};

/// If `time` is to be cut into chunks, views leave all other loops too.
pub(super) fn lift(mut program: Program, time: Option<Extent>) -> Program {
    let body = std::mem::take(&mut program.body);
    let inputs = program.inputs.values();
    let lifted = inputs.map(|input| (input.value, Lifted::whole(input.value, input.is_weight))).collect();
    let mut lifter = Lifter { out: Writer::new(program), lifted, loops: Vec::new(), time };
    for mut statement in body {
        let is_weight = statement.uses().iter().all(|value| lifter.lifted[value].is_weight);
        if let Statement::Loop(looped) = &mut statement {
            lifter.iteration(looped);
        }
        lifter
            .lifted
            .extend(statement.results().into_iter().map(|value| (value, Lifted::whole(value, is_weight))));
        lifter.out.push(statement);
    }
    lifter.out.finish(Vec::new())
}

/// A value for all iterations at once: a list at the top level, with a level for each of some open loops.
#[derive(Clone)]
struct Lifted {
    list: ValueId,
    loops: Vec<usize>,
    /// Whether it is made of weights alone.
    is_weight: bool,
}

impl Lifted {
    fn whole(list: ValueId, is_weight: bool) -> Self {
        Self { list, loops: Vec::new(), is_weight }
    }
}

struct Lifter {
    /// It writes at the top level, before the loop that is being visited.
    out: Writer,
    lifted: HashMap<ValueId, Lifted>,
    /// The extent of each open loop, and the reads that it gains.
    loops: Vec<(Extent, Vec<Elements>)>,
    time: Option<Extent>,
}

impl Lifter {
    fn iteration(&mut self, looped: &mut Loop) {
        for read in looped.reads.iter().filter(|_| Some(looped.extent) != self.time) {
            if let Some(mut lifted) = self.lifted.get(&read.list).cloned() {
                lifted.loops.push(self.loops.len());
                self.lifted.insert(read.element, lifted);
            }
        }
        self.loops.push((looped.extent, Vec::new()));
        looped.body.retain_mut(|statement| match statement {
            Statement::Loop(inner) => {
                self.iteration(inner);
                true
            }
            Statement::Tensor { result, op: op @ Op::Constant(..), .. } => {
                let copy = self.out.apply(op.clone(), &[]);
                self.lifted.insert(*result, Lifted::whole(copy, true));
                true
            }
            // Outside the loop, it would see the sum of all iterations' gradients.
            Statement::Tensor { op: Op::CustomGradient { rule, .. }, .. }
                if !self.out.program.gradient_rules[*rule].is_linear() =>
            {
                true
            }
            Statement::Tensor { .. } | Statement::View { .. } => self.move_out(statement).is_none(),
            Statement::Lookup { .. } | Statement::ListReduction { .. } => true,
        });
        looped.reads.extend(self.loops.pop().into_iter().flat_map(|(_, reads)| reads));
    }

    /// None if the statement has to stay, or differs with every loop anyway.
    fn move_out(&mut self, statement: &Statement) -> Option<()> {
        let args: Vec<_> =
            statement.args().iter().map(|arg| self.lifted.get(arg).cloned()).collect::<Option<_>>()?;
        let loops =
            Vec::from_iter((0..self.loops.len()).filter(|at| args.iter().any(|arg| arg.loops.contains(at))));
        let extents = Vec::from_iter(loops.iter().map(|&at| self.loops[at].0));
        let pays = loops.len() < self.loops.len() && extents.iter().all(|it| matches!(it, Extent::Fixed(_)));
        let moves = match statement {
            Statement::View { .. } => pays || self.time.is_some(),
            Statement::Tensor { op: Op::Rearrange(_) | Op::Slice { .. } | Op::Concat, .. } => pays,
            _ => pays && args.iter().all(|arg| arg.is_weight || arg.loops.is_empty()),
        };
        moves.then_some(())?;
        let axis = |at: &usize| Affine::axis(loops.partition_point(|other| other < at));
        let spread =
            |arg: &Lifted| self.out.reindex(arg.list, extents.clone(), arg.loops.iter().map(axis).collect());
        let (lists, result) = (Vec::from_iter(args.iter().map(spread)), statement.results()[0]);
        let mut copy = |out: &mut Writer, args: &[ValueId]| {
            let own = if loops.is_empty() {
                result
            } else {
                out.program.values.push(out.program.values[result].clone())
            };
            out.push(statement.renamed(own, args));
            own
        };
        let whole = self.out.map(loops.len(), &lists, &mut copy);
        loops.iter().fold(whole, |list, &at| {
            let ty = self.out.ty(list).element().expect("it has a level for each loop").1;
            let element = if Some(&at) == loops.last() { result } else { self.out.define(ty) };
            self.loops[at].1.push(Elements { list, element });
            element
        });
        self.lifted
            .insert(result, Lifted { list: whole, loops, is_weight: args.iter().all(|arg| arg.is_weight) });
        Some(())
    }
}
