//! Runs a compiled cell on one tile: some rows of one track, for a block of steps.

use std::ops::Range;
use std::time::{Duration, Instant};

use wavefold_ir::Sizes;
use wavefold_ir::program::checked_index;

use crate::code::{Binding, Code, Phase, Task};
use crate::kernels::Vectors;
use crate::memory::{Memory, View};
use crate::route::{Motion, Route};
use crate::share::Multiplier;
use crate::tasks::Points;
use crate::{Error, Result};

/// What all the tiles of a call share. `memory` holds the buffers that the code was compiled for, and whoever runs a
/// tile sees to it that no other thread writes what it reads or uses what it writes.
pub(crate) struct Context<'a> {
    pub sizes: &'a Sizes,
    pub memory: &'a Memory,
    pub vectors: Vectors,
    pub handover_work: usize,
    pub is_timed: bool,
    /// The index of the checkpointed loop around the stage, if there is one.
    pub chunk: i64,
}

pub(crate) struct Tile {
    pub code: Code,
    /// The tile's first point, and then the index of a look-up.
    pub point: Vec<i64>,
    /// The axes of its rows and of its steps.
    pub along: Option<usize>,
    pub sweep: Option<usize>,
    /// Its rows, which are no more than the code has room for.
    pub count: usize,
    /// The time spent in products, if the call is timed.
    pub products: Duration,
}

impl Tile {
    /// Computes what needs no carry, for all these steps.
    pub fn look_ahead(
        &mut self,
        steps: Range<i64>,
        multiplier: &mut Multiplier,
        context: &Context,
    ) -> Result<()> {
        let first = steps.start..steps.start + 1;
        self.run(Phase::Once, first.clone(), 1, multiplier, context)?;
        if self.code.collected.is_empty() {
            return Ok(());
        }
        self.collect(steps.clone(), context);
        self.run(Phase::Ahead, first, steps.count() * self.count, multiplier, context)
    }

    /// Takes the steps that were looked ahead to.
    pub fn take(&mut self, steps: Range<i64>, multiplier: &mut Multiplier, context: &Context) -> Result<()> {
        self.run(Phase::Step, steps, self.count, multiplier, context)
    }

    fn collect(&mut self, steps: Range<i64>, context: &Context) {
        let sweep = self.sweep.expect("only steps are looked ahead to");
        for (route, start, out) in &self.code.collected {
            let view = View { data: self.code.scratch.address(*start), ..self.code.slots[*out].view };
            let together = if route.is_strided() { self.count } else { 1 };
            for row in (0..self.count).step_by(together) {
                self.along.inspect(|&axis| self.point[axis] += row as i64);
                self.point[sweep] = steps.start;
                let mut to = View { data: view.at(row, 0), ..view };
                while self.point[sweep] < steps.end {
                    let most = steps.end - self.point[sweep];
                    let found = route.follow(&self.point, together, most, context.sizes, context.memory);
                    let mut from = View { point: found.point, ..view.dense(found.data) };
                    for _ in 0..found.steps {
                        // SAFETY: `follow` has checked the source, and scratch has room for the block.
                        unsafe { from.copy_to(to, together) };
                        found.motion.advance(&mut from.data);
                        to.data = to.at(self.count, 0);
                    }
                    self.point[sweep] += found.steps;
                }
                self.along.inspect(|&axis| self.point[axis] -= row as i64);
            }
        }
    }

    fn run(
        &mut self,
        phase: Phase,
        steps: Range<i64>,
        count: usize,
        multiplier: &mut Multiplier,
        context: &Context,
    ) -> Result<()> {
        let mut aimed_until = steps.start;
        for step in steps.clone() {
            if let Some(sweep) = self.sweep {
                self.point[sweep] = step;
            }
            if step == aimed_until {
                aimed_until += self.aim(phase, (step - steps.start) as usize, steps.end - step, context);
            } else {
                for (slot, _) in &self.code.routines[phase as usize].bindings {
                    let slot = &mut self.code.slots[*slot];
                    slot.motion.advance(&mut slot.view.data);
                }
            }
            self.compute(phase, count, step & 1 == 1, multiplier, context)?;
        }
        Ok(())
    }

    /// Points the slots at the current step, which follows `taken` others of the block. Returns for how many steps, up
    /// to `most`, each of them then only moves by its stride.
    #[inline(never)]
    fn aim(&mut self, phase: Phase, taken: usize, mut most: i64, context: &Context) -> i64 {
        let Code { routines, slots, scratch, .. } = &mut self.code;
        for (slot, binding) in &routines[phase as usize].bindings {
            let slot = &mut slots[*slot];
            match binding {
                &Binding::Block(start) => {
                    let step = self.count as isize * slot.view.point;
                    slot.view.data = scratch.address(start).wrapping_offset(taken as isize * step);
                    slot.motion = Motion::by(step);
                }
                Binding::Memory(route, pins) => {
                    slot.is_idle = pins.iter().any(|&(axis, at)| self.point[axis] != at);
                    for &(axis, at) in pins.iter().filter(|(axis, _)| Some(*axis) == self.sweep) {
                        if at >= self.point[axis] {
                            most = most.min((at - self.point[axis]).max(1));
                        }
                    }
                    if !slot.is_idle {
                        let count = if slot.is_shared { 1 } else { self.count };
                        let found = route.follow(&self.point, count, most, context.sizes, context.memory);
                        (slot.view.data, slot.view.point) = (found.data, found.point);
                        (slot.motion, most) = (found.motion, found.steps);
                    }
                }
            }
        }
        most
    }

    #[inline(always)]
    fn compute(
        &mut self,
        phase: Phase,
        count: usize,
        is_odd: bool,
        multiplier: &mut Multiplier,
        context: &Context,
    ) -> Result<()> {
        let points = Points::new(&self.code.slots);
        for task in &self.code.routines[phase as usize].tasks {
            // SAFETY: the slots have been aimed, and the code was compiled for tiles of at least `count` points.
            unsafe {
                match task {
                    Task::Sum(sum) => {
                        let start = context.is_timed.then(Instant::now);
                        points.sum(sum, count, is_odd, multiplier);
                        if let Some(start) = start {
                            self.products += start.elapsed();
                        }
                    }
                    Task::Fused { instructions, strip } => points.fused(instructions, *strip, count),
                    _ => row_by_row(task, points, count, &mut self.point, self.along, context)?,
                }
            }
        }
        Ok(())
    }
}

/// Runs a task that needs each row's own point.
///
/// # Safety
/// Its slots must be valid for `count` points.
#[inline(never)]
unsafe fn row_by_row(
    task: &Task,
    points: Points,
    count: usize,
    point: &mut [i64],
    along: Option<usize>,
    context: &Context,
) -> Result<()> {
    let count = match task {
        Task::Gather { out, .. } | Task::Lookup { out, .. } | Task::Position { out } => {
            points.copies(*out, count)
        }
        _ => count,
    };
    let first = along.map(|axis| (axis, point[axis]));
    for row in 0..count {
        first.inspect(|&(axis, first)| point[axis] = first + row as i64);
        let view = |operand| points.skip(row).view(operand);
        let find =
            |route: &Route, point: &[i64]| route.follow(point, 1, 1, context.sizes, context.memory).data;
        // SAFETY: the caller's promise. `follow` checks what it finds, and only this point writes a target.
        unsafe {
            match task {
                Task::Gather { route, out } => view(*out).dense(find(route, point)).copy_to(view(*out), 1),
                Task::Scatter { value, route, only_at } => {
                    if only_at.iter().all(|&(axis, at)| point[axis] == at) {
                        view(*value).copy_to(view(*value).dense(find(route, point)), 1);
                    }
                }
                Task::Position { out } => *view(*out).data = point[0] as f32,
                Task::Lookup { index, route, length, fault, out } => {
                    let index = checked_index((*view(*index).data).into(), *length);
                    point[point.len() - 1] = index.ok_or_else(|| Error::InvalidInput(fault.clone()))? as i64;
                    view(*out).dense(find(route, point)).copy_to(view(*out), 1);
                }
                Task::Sum(_) | Task::Fused { .. } => unreachable!("these take all rows at once"),
            }
        }
    }
    first.inspect(|&(axis, first)| point[axis] = first);
    Ok(())
}
