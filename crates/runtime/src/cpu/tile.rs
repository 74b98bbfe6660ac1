//! Runs a compiled cell on one tile: some rows of one track, for a block of steps.

use std::ops::Range;
use std::time::{Duration, Instant};

use fearless_simd::dispatch;
use fearless_simd::prelude::*;
use wavefold_ir::nests::NodeId;
use wavefold_ir::program::checked_index;
use wavefold_ir::{Arena, Sizes};

use super::code::{Code, Instruction, Load, Operand, Phase, Slot, Task};
use super::memory::{Memory, View};
use super::vectors::Vectors;
use super::{ops, product};
use crate::{Error, Result};

/// What all the tiles of a call share. `memory` holds the buffers that the code was compiled for, and whoever runs a
/// tile sees to it that no other thread writes what it reads or uses what it writes.
pub(super) struct Context<'a> {
    pub sizes: &'a Sizes,
    pub memory: &'a Memory,
    /// With the width of their panels.
    pub vectors: (Vectors, usize),
    pub is_timed: bool,
}

pub(super) struct Tile {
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

/// Some points of the current phase.
#[derive(Clone, Copy)]
struct Points<'a> {
    slots: &'a Arena<NodeId, Slot>,
    first: usize,
    /// The points that earlier steps take up in values that were computed ahead.
    earlier: usize,
}

impl Points<'_> {
    #[inline(always)]
    fn of(self, value: NodeId) -> View {
        let Slot { view, is_ahead, is_local, .. } = self.slots[value];
        let index = if is_local { 0 } else { self.first + if is_ahead { self.earlier } else { 0 } };
        View { data: view.data.wrapping_offset(index as isize * view.point), ..view }
    }

    #[inline(always)]
    fn part(self, operand: Operand) -> View {
        let view = self.of(operand.value);
        View { data: view.data.wrapping_add(operand.column), width: operand.width, ..view }
    }

    #[inline(always)]
    fn copies(self, value: NodeId, count: usize) -> usize {
        if self.slots[value].is_shared { 1 } else { count }
    }
}

impl Tile {
    /// Computes what needs no carry, for all these steps.
    pub fn look_ahead(&mut self, steps: Range<i64>, context: &Context) -> Result<()> {
        self.move_to(steps.start);
        self.load(Phase::Once, 0, context);
        self.compute(Phase::Once, 1, 0, context)?;
        for (index, step) in steps.clone().enumerate() {
            self.move_to(step);
            self.load(Phase::Ahead, index * self.count, context);
        }
        self.compute(Phase::Ahead, steps.count() * self.count, 0, context)
    }

    /// Takes the steps that were looked ahead to.
    pub fn take(&mut self, steps: Range<i64>, context: &Context) -> Result<()> {
        for (index, step) in steps.enumerate() {
            self.move_to(step);
            self.load(Phase::Step, 0, context);
            self.compute(Phase::Step, self.count, index * self.count, context)?;
            self.store(index * self.count, context);
        }
        Ok(())
    }

    fn move_to(&mut self, step: i64) {
        if let Some(sweep) = self.sweep {
            self.point[sweep] = step;
        }
    }

    #[inline(always)]
    fn load(&mut self, phase: Phase, first: usize, &Context { sizes, memory, .. }: &Context) {
        let Code { routines, slots, .. } = &mut self.code;
        for &Load { value, ref route, is_strided, is_in_place } in &routines[phase as usize].loads {
            let count = if slots[value].is_shared { 1 } else { self.count };
            if is_in_place {
                let view = &mut slots[value].view;
                (view.data, view.point) = route.find(&self.point, count, sizes, memory);
                continue;
            }
            each_run(
                &mut self.point,
                self.along,
                count,
                is_strided,
                #[inline(always)]
                |point, row, count| {
                    let to = Points { slots, first: first + row, earlier: 0 }.of(value);
                    let (data, stride) = route.find(point, count, sizes, memory);
                    // SAFETY: `find` has checked the source, and scratch has room for the tile.
                    unsafe { to.dense(data, stride).copy_to(to, count) };
                },
            );
        }
    }

    #[inline(always)]
    fn store(&mut self, earlier: usize, &Context { sizes, memory, .. }: &Context) {
        for store in &self.code.stores {
            each_run(
                &mut self.point,
                self.along,
                self.count,
                store.is_strided,
                #[inline(always)]
                |point, first, count| {
                    if store.only_at.iter().all(|(axis, at)| point[*axis] == *at) {
                        let from = Points { slots: &self.code.slots, first, earlier }.part(store.value);
                        let (data, stride) = store.route.find(point, count, sizes, memory);
                        // SAFETY: `find` has checked the target, which only this point writes.
                        unsafe { from.copy_to(from.dense(data, stride), count) };
                    }
                },
            );
        }
    }

    fn compute(&mut self, phase: Phase, count: usize, earlier: usize, context: &Context) -> Result<()> {
        let points = Points { slots: &self.code.slots, first: 0, earlier };
        for task in &self.code.routines[phase as usize].tasks {
            match task {
                &Task::Product { left, right, matrix, ref addends, out } => {
                    let start = context.is_timed.then(Instant::now);
                    let is_odd = self.sweep.is_some_and(|sweep| self.point[sweep] & 1 == 1);
                    // SAFETY: `Code` pads its operands, and gives each result scratch of its own.
                    unsafe {
                        product::multiply(
                            context.vectors,
                            points.part(left),
                            points.part(right),
                            matrix,
                            #[inline(always)]
                            |index| Some(points.part(addends[index]?)),
                            points.of(out),
                            points.copies(out, count),
                            is_odd,
                        );
                    }
                    if let Some(start) = start {
                        self.products += start.elapsed();
                    }
                }
                Task::Fused { instructions, strip } => {
                    dispatch!(context.vectors.0.0, simd => fused(simd, instructions, *strip, points, count));
                }
                &Task::Position { out } => {
                    for row in 0..points.copies(out, count) {
                        // SAFETY: scratch has room for the tile.
                        unsafe { *points.of(out).at(row, 0) = (self.point[0] + row as i64) as f32 };
                    }
                }
                Task::Lookup { index, route, length, fault, out } => {
                    let (indices, mut is_valid) = (points.part(*index), true);
                    each_run(
                        &mut self.point,
                        self.along,
                        points.copies(*out, count),
                        false,
                        |point, first, _| {
                            // SAFETY: the index is a scalar at each point of the tile.
                            let index = unsafe { *indices.at(first, 0) };
                            let Some(index) = checked_index(index.into(), *length) else {
                                return is_valid = false;
                            };
                            point[point.len() - 1] = index as i64;
                            let (data, _) = route.find(point, 1, context.sizes, context.memory);
                            let to = Points { first, ..points }.of(*out);
                            // SAFETY: `find` has checked the source, and scratch has room for the tile.
                            unsafe { to.dense(data, 0).copy_to(to, 1) };
                        },
                    );
                    if !is_valid {
                        return Err(Error::InvalidInput(fault.clone()));
                    }
                }
            }
        }
        Ok(())
    }
}

/// Visits the rows of a tile, together or else one by one, with the first one's point and index and their count.
#[inline(always)]
fn each_run(
    point: &mut [i64],
    along: Option<usize>,
    count: usize,
    together: bool,
    mut visit: impl FnMut(&mut [i64], usize, usize),
) {
    let Some(axis) = along.filter(|_| !together && count > 1) else { return visit(point, 0, count) };
    for row in 0..count {
        visit(point, row, 1);
        point[axis] += 1;
    }
    point[axis] -= count as i64;
}

#[inline(always)]
fn fused<S: Simd>(simd: S, instructions: &[Instruction], strip: usize, mut points: Points, count: usize) {
    while points.first < count {
        for Instruction { op, args, is_flat, out } in instructions {
            if points.first == 0 || !points.slots[*out].is_shared {
                let count = points.copies(*out, strip.min(count - points.first));
                // SAFETY: `Code` pads its operands, and gives each result scratch of its own.
                unsafe {
                    ops::apply(
                        simd,
                        op,
                        (args.len(), *is_flat),
                        #[inline(always)]
                        |index| points.part(args[index]),
                        points.of(*out),
                        count,
                    );
                }
            }
        }
        points.first += strip;
    }
}
