//! Runs a compiled cell on one tile: some rows of one track, for a block of steps.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wavefold_ir::Arena;
use wavefold_ir::program::checked_index;

use super::context::Context;
use super::cursor::Increment;
use super::split_n::MatMulThreads;
use super::tasks::{Points, Slot};
use crate::compiler::CompiledMember;
use crate::compiler::address::AddressMap;
use crate::compiler::cell::{Binding, Phase, SlotId, Task};
use crate::kernels::scalar;
use crate::memory::{Aligned, View};
use crate::{Error, Result};

pub(crate) struct Tile {
    pub compiled: Arc<CompiledMember>,
    slots: Arena<SlotId, Slot>,
    pub scratch: Aligned,
    /// The tile's first point, and then the index of a look-up.
    pub point: Vec<i64>,
    /// The axes of its rows and of its steps.
    along: Option<usize>,
    sweep: Option<usize>,
    /// Its rows, which are no more than the code has room for.
    pub count: usize,
    /// The time spent in matmuls, if the call is timed.
    pub matmul_time: Duration,
}

impl Tile {
    pub fn new(compiled: &Arc<CompiledMember>) -> Result<Self> {
        let mut scratch = Aligned::zeros(compiled.code.scratch_length)?;
        Ok(Self {
            compiled: compiled.clone(),
            slots: compiled.code.slots.values().map(|layout| Slot::new(layout, &mut scratch)).collect(),
            scratch,
            point: vec![0; compiled.lengths.len() + 1],
            along: compiled.along,
            sweep: compiled.member.sweep,
            count: 0,
            matmul_time: Duration::ZERO,
        })
    }

    /// Computes what needs no carry, for all these steps.
    pub fn look_ahead(
        &mut self,
        steps: Range<i64>,
        matmul_threads: &mut MatMulThreads,
        context: &Context,
    ) -> Result<()> {
        let first = steps.start..steps.start + 1;
        self.run(Phase::Once, first.clone(), 1, matmul_threads, context)?;
        if self.compiled.code.collected.is_empty() {
            return Ok(());
        }
        self.collect(steps.clone(), context);
        self.run(Phase::Ahead, first, steps.count() * self.count, matmul_threads, context)
    }

    /// Takes the steps that were looked ahead to.
    pub fn take(
        &mut self,
        steps: Range<i64>,
        matmul_threads: &mut MatMulThreads,
        context: &Context,
    ) -> Result<()> {
        self.run(Phase::Step, steps, self.count, matmul_threads, context)
    }

    fn collect(&mut self, steps: Range<i64>, context: &Context) {
        let sweep = self.sweep.expect("only steps are looked ahead to");
        for (map, start, out) in &self.compiled.code.collected {
            let view = View { data: self.scratch.address(*start), ..self.slots[*out].view };
            let together = if map.is_strided() { self.count } else { 1 };
            for row in (0..self.count).step_by(together) {
                self.along.inspect(|&axis| self.point[axis] += row as i64);
                self.point[sweep] = steps.start;
                let mut to = View { data: view.at(row, 0), ..view };
                while self.point[sweep] < steps.end {
                    let most = steps.end - self.point[sweep];
                    let cursor = map.follow(&self.point, together, most, context.sizes, context.memory);
                    let mut from = View { point: cursor.point, ..view.dense(cursor.data) };
                    for _ in 0..cursor.steps {
                        // SAFETY: `follow` has checked the source, and scratch has room for the block.
                        unsafe { from.copy_to(to, together) };
                        cursor.increment.advance(&mut from.data);
                        to.data = to.at(self.count, 0);
                    }
                    self.point[sweep] += cursor.steps;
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
        matmul_threads: &mut MatMulThreads,
        context: &Context,
    ) -> Result<()> {
        let mut valid_until = steps.start;
        for step in steps.clone() {
            if let Some(sweep) = self.sweep {
                self.point[sweep] = step;
            }
            if step == valid_until {
                valid_until += self.seek(phase, (step - steps.start) as usize, steps.end - step, context);
            } else {
                for (slot, _) in &self.compiled.code.routines[phase as usize].bindings {
                    let slot = &mut self.slots[*slot];
                    slot.increment.advance(&mut slot.view.data);
                }
            }
            self.compute(phase, count, step & 1 == 1, matmul_threads, context)?;
        }
        Ok(())
    }

    /// Points the slots at the current step, which follows `taken` others of the block. Returns for how many steps, up
    /// to `most`, each of them then only moves by its stride.
    #[inline(never)]
    fn seek(&mut self, phase: Phase, taken: usize, mut most: i64, context: &Context) -> i64 {
        let Self { compiled, slots, scratch, .. } = self;
        for (slot, binding) in &compiled.code.routines[phase as usize].bindings {
            let slot = &mut slots[*slot];
            match binding {
                &Binding::Block(start) => {
                    let step = self.count as isize * slot.view.point;
                    slot.view.data = scratch.address(start).wrapping_offset(taken as isize * step);
                    slot.increment = Increment::by(step);
                }
                Binding::Memory(map, only_at) => {
                    slot.is_idle = only_at.iter().any(|&(axis, at)| self.point[axis] != at);
                    for &(axis, at) in only_at.iter().filter(|(axis, _)| Some(*axis) == self.sweep) {
                        if at >= self.point[axis] {
                            most = most.min((at - self.point[axis]).max(1));
                        }
                    }
                    if !slot.is_idle {
                        let count = if slot.is_shared { 1 } else { self.count };
                        let cursor = map.follow(&self.point, count, most, context.sizes, context.memory);
                        (slot.view.data, slot.view.point) = (cursor.data, cursor.point);
                        (slot.increment, most) = (cursor.increment, cursor.steps);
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
        matmul_threads: &mut MatMulThreads,
        context: &Context,
    ) -> Result<()> {
        let points = Points::new(&self.slots);
        for task in &self.compiled.code.routines[phase as usize].tasks {
            // SAFETY: the slots point at this step, and the code was compiled for tiles of at least `count` points.
            unsafe {
                match task {
                    Task::MatMuls(sum) => {
                        let start = context.is_timed.then(Instant::now);
                        points.sum(sum, count, is_odd, matmul_threads);
                        if let Some(start) = start {
                            self.matmul_time += start.elapsed();
                        }
                    }
                    Task::Fused { instructions, strip } => points.fused(instructions, *strip, count),
                    Task::Check { value, fault } => {
                        if !scalar::all_hold(points.view(*value), points.copies(*value, count)) {
                            return Err(Error::InvalidInput(fault.clone()));
                        }
                    }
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
            |map: &AddressMap, point: &[i64]| map.follow(point, 1, 1, context.sizes, context.memory).data;
        // SAFETY: the caller's promise. `follow` checks what it finds, and only this point writes a target.
        unsafe {
            match task {
                Task::Gather { map, out } => view(*out).dense(find(map, point)).copy_to(view(*out), 1),
                Task::Scatter { value, map, only_at } => {
                    if only_at.iter().all(|&(axis, at)| point[axis] == at) {
                        view(*value).copy_to(view(*value).dense(find(map, point)), 1);
                    }
                }
                Task::Position { out } => view(*out).data.cast::<i64>().write_unaligned(point[0]),
                Task::Lookup { index, map, length, fault, out } => {
                    let index = checked_index(view(*index).data.cast::<i64>().read_unaligned(), *length);
                    point[point.len() - 1] = index.ok_or_else(|| Error::InvalidInput(fault.clone()))? as i64;
                    view(*out).dense(find(map, point)).copy_to(view(*out), 1);
                }
                Task::MatMuls(_) | Task::Fused { .. } | Task::Check { .. } => {
                    unreachable!("these take all rows at once")
                }
            }
        }
    }
    first.inspect(|&(axis, first)| point[axis] = first);
    Ok(())
}
