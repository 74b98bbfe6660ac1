//! Runs a compiled cell on one tile: some rows of one track, for a block of steps.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wavefold_ir::Arena;

use super::context::Context;
use super::cursor::Increment;
use super::patches::Extent;
use super::points::{Points, Slot};
use super::split_n::MatMulThreads;
use super::{row_tasks, strips};
use crate::compiler::CompiledMember;
use crate::compiler::cell::{Binding, Phase, SlotId, SlotLayout, Task};
use crate::kernels::scalar;
use crate::memory::{Aligned, View};
use crate::{Error, Result};

pub(crate) struct Tile {
    pub compiled: Arc<CompiledMember>,
    slots: Arena<SlotId, Slot>,
    pub scratch: Aligned,
    /// The tile's first point, and then the index of a look-up.
    pub point: Vec<i64>,
    /// Where the values that it computes once were last computed. It is empty if they are from an earlier run of the stage.
    once_point: Vec<i64>,
    sweep: Option<usize>,
    /// No more points than the code has room for.
    pub extent: Extent,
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
            once_point: Vec::with_capacity(compiled.lengths.len() + 1),
            sweep: compiled.member.sweep,
            extent: Extent { axes: [compiled.along, compiled.inner], lengths: [0, compiled.inner_length] },
            matmul_time: Duration::ZERO,
        })
    }

    /// Gets ready for a run of its stage, in which all memory may have changed.
    pub fn reset(&mut self) {
        self.once_point.clear();
    }

    /// Computes what needs no carry, for all these steps.
    pub fn look_ahead(
        &mut self,
        steps: Range<i64>,
        matmul_threads: &mut MatMulThreads,
        context: &Context,
    ) -> Result<()> {
        let first = steps.start..steps.start + 1;
        let has_moved = |&axis: &usize| self.once_point[axis] != self.point[axis];
        if self.once_point.is_empty() || self.compiled.code.once_axes.iter().any(has_moved) {
            self.run(Phase::Once, first.clone(), 1, matmul_threads, context)?;
            self.once_point.clone_from(&self.point);
        }
        if self.compiled.code.collected.is_empty() {
            return Ok(());
        }
        self.collect(steps.clone(), context);
        self.run(Phase::Ahead, first, steps.count() * self.extent.points(), matmul_threads, context)
    }

    /// Takes the steps that were looked ahead to.
    pub fn take(
        &mut self,
        steps: Range<i64>,
        matmul_threads: &mut MatMulThreads,
        context: &Context,
    ) -> Result<()> {
        self.run(Phase::Step, steps, self.extent.points(), matmul_threads, context)
    }

    fn collect(&mut self, steps: Range<i64>, context: &Context) {
        let sweep = self.sweep.expect("only steps are looked ahead to");
        let (count, Self { compiled, scratch, point, extent, .. }) = (self.extent.points(), self);
        for (map, slot) in &compiled.code.collected {
            let mut to = in_scratch(&compiled.code.slots[*slot], scratch);
            point[sweep] = steps.start;
            while point[sweep] < steps.end {
                // SAFETY: the sources are checked, and scratch has room for the block.
                let taken = unsafe {
                    if map.is_strided() {
                        map.follow(point, count, steps.end - point[sweep], context.memory)
                            .copy_steps(to, count, context)
                    } else {
                        extent.gather(map, point, to, false, context);
                        1
                    }
                };
                (to.data, point[sweep]) = (to.at(taken * count, 0), point[sweep] + taken as i64);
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
                    slot.increment.advance(&mut slot.data);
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
        for (id, binding) in &compiled.code.routines[phase as usize].bindings {
            let (slot, layout) = (&mut slots[*id], &compiled.code.slots[*id]);
            let extent = if slot.is_shared { Extent { lengths: [1, 1], ..self.extent } } else { self.extent };
            match binding {
                Binding::Block => {
                    let step = self.extent.points() as isize * slot.point;
                    slot.data = in_scratch(layout, scratch).data.wrapping_offset(taken as isize * step);
                    slot.increment = Increment::by(step);
                }
                Binding::Gathered(map) => {
                    // SAFETY: its scratch has room for the tile.
                    let found = unsafe {
                        extent.gather(map, &mut self.point, in_scratch(layout, scratch), true, context)
                    };
                    (slot.data, slot.point, most) = (found.data, found.point, 1);
                }
                Binding::Listed(map) => {
                    // SAFETY: as above.
                    unsafe { extent.list(map, &mut self.point, slot.data.cast(), context) };
                    most = 1;
                }
                Binding::Memory(map, only_at) => {
                    slot.is_idle = only_at.iter().any(|&(axis, at)| self.point[axis] != at);
                    for &(axis, at) in only_at.iter().filter(|(axis, _)| Some(*axis) == self.sweep) {
                        if at >= self.point[axis] {
                            most = most.min((at - self.point[axis]).max(1));
                        }
                    }
                    if !slot.is_idle {
                        let cursor = map.follow(&self.point, extent.points(), most, context.memory);
                        (slot.data, slot.point) = (cursor.data, cursor.point);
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
                    Task::Taps(taps) => points.taps(taps, count),
                    Task::Strips(nest) => strips::run(nest, points, count),
                    Task::Check { value, fault } => {
                        if !scalar::all_hold(points.view(*value), points.copies(value.slot, count)) {
                            return Err(Error::InvalidInput(fault.clone()));
                        }
                    }
                    _ => row_tasks::run(task, points, &mut self.point, self.extent, context)?,
                }
            }
        }
        Ok(())
    }
}

/// A slot's own memory, with each tensor as one row.
fn in_scratch(layout: &SlotLayout, scratch: &mut Aligned) -> View {
    let data = scratch.address(layout.start.expect("the slot has scratch"));
    View { data, point: layout.point, row: layout.words, rows: 1, width: layout.words }
}
