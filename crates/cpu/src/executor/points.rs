//! Finds the operands of a tile's points, and hands its instructions to the kernels.

use std::ptr::null_mut;

use wavefold_ir::Arena;

use super::cursor::Increment;
use crate::compiler::cell::{Action, Instruction, Kernel, Operand, SlotId, SlotLayout};
use crate::kernels::{Listed, RowWork, Rows, scalar};
use crate::memory::{Aligned, View};

/// Where a value lies at the current step.
pub(crate) struct Slot {
    pub data: *mut f32,
    /// The distance between points.
    pub point: isize,
    pub increment: Increment,
    /// These three are as in [`SlotLayout`].
    pub is_shared: bool,
    is_local: bool,
    is_listed: bool,
    /// Whether nothing is stored at this step.
    pub is_idle: bool,
}

// SAFETY: it holds only addresses, of scratch that moves with it or of a buffer of the current call.
unsafe impl Send for Slot {}

impl Slot {
    pub fn new(layout: &SlotLayout, scratch: &mut Aligned) -> Self {
        let &SlotLayout { start, point, is_shared, is_local, is_listed, .. } = layout;
        let data = start.map_or(null_mut(), |start| scratch.address(start));
        Self { data, point, increment: Increment::by(0), is_shared, is_local, is_listed, is_idle: false }
    }
}

/// The points of a tile, from one of them on.
#[derive(Clone, Copy)]
pub(crate) struct Points<'a> {
    slots: &'a Arena<SlotId, Slot>,
    first: usize,
}

/// Rows of a result that lie one stride apart, as do those of its arguments.
#[derive(Clone, Copy)]
pub(super) enum Run {
    /// Every point, each of which has one row.
    Points,
    /// From this point and row on.
    Rows(usize, usize),
}

impl<'a> Points<'a> {
    pub fn new(slots: &'a Arena<SlotId, Slot>) -> Self {
        Self { slots, first: 0 }
    }

    pub fn skip(self, points: usize) -> Self {
        Self { first: self.first + points, ..self }
    }

    /// Where the tensor of the first point starts.
    #[inline(always)]
    pub fn start(self, slot: SlotId) -> *mut f32 {
        let Slot { data, point, is_local, .. } = self.slots[slot];
        data.wrapping_offset(if is_local { 0 } else { self.first as isize * point })
    }

    #[inline(always)]
    pub fn view(self, Operand { slot, column, width, rows, row }: Operand) -> View {
        View { data: self.start(slot).wrapping_add(column), point: self.slots[slot].point, row, rows, width }
    }

    /// How many tensors this many points have.
    #[inline(always)]
    pub fn copies(self, slot: SlotId, count: usize) -> usize {
        if self.slots[slot].is_shared { 1 } else { count }
    }

    #[inline(always)]
    pub(super) fn rows(self, operand: Operand, run: Run) -> Rows {
        let view = self.view(operand);
        match run {
            Run::Points => Rows { data: view.data, stride: view.point },
            Run::Rows(point, row) => {
                Rows { data: view.at(point, row), stride: if view.rows == 1 { 0 } else { view.row as isize } }
            }
        }
    }

    /// The same from one column on, for a slot that may hold addresses.
    #[inline(always)]
    pub(super) fn listed(self, operand: Operand, run: Run, column: usize) -> Listed {
        Listed::new(self.rows(operand, run), self.slots[operand.slot].is_listed, column)
    }

    /// Visits the rows of `count` points of `out` in the longest runs that `args` allow.
    #[inline(never)]
    pub(super) fn each_run(
        self,
        out: Operand,
        args: &mut dyn Iterator<Item = &Operand>,
        count: usize,
        visit: &mut dyn FnMut(Run, usize),
    ) {
        let rows = out.rows;
        if rows == 1 {
            return visit(Run::Points, count);
        }
        let longest = |operand| match self.view(operand) {
            View { rows: 1, point: 0, .. } => rows * count,
            View { rows: 1, .. } => rows,
            view if view.rows == rows && view.point == (rows * view.row) as isize => rows * count,
            view => view.rows,
        };
        let height = args.copied().chain([out]).map(longest).fold(usize::MAX, usize::min);
        for first in (0..rows * count).step_by(height.max(1)) {
            visit(Run::Rows(first / rows, first % rows), height);
        }
    }

    /// # Safety
    /// The instructions' slots must be valid for `count` points, or for a strip if they are local.
    #[inline(always)]
    pub unsafe fn fused(self, instructions: &[Instruction], strip: usize, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            // The first strip needs no offsets, and for a small cell it is the only one.
            self.strip(instructions, strip.min(count));
            if count > strip {
                self.later_strips(instructions, strip, count);
            }
        }
    }

    #[inline(never)]
    unsafe fn later_strips(self, instructions: &[Instruction], strip: usize, count: usize) {
        for first in (strip..count).step_by(strip) {
            // SAFETY: the caller's promise.
            unsafe { self.skip(first).strip(instructions, strip.min(count - first)) };
        }
    }

    #[inline(always)]
    unsafe fn strip(self, instructions: &[Instruction], count: usize) {
        for &Instruction { ref action, out } in instructions {
            let slot = &self.slots[out.slot];
            if slot.is_idle || slot.is_shared && self.first > 0 {
                continue;
            }
            let count = self.copies(out.slot, count);
            // SAFETY: the caller's promise. The cell has been verified.
            unsafe {
                match action {
                    Action::Kernel(kernel) if out.rows == 1 => self.kernel(kernel, out, Run::Points, count),
                    Action::Kernel(kernel) => {
                        self.each_run(out, &mut kernel.args.iter(), count, &mut |run, rows| {
                            self.kernel(kernel, out, run, rows)
                        });
                    }
                    Action::Copy(copy, from) => copy.run(self.view(*from), self.view(out), count),
                    Action::Other(op, args) => {
                        let mut args = args.iter().map(move |&arg| self.view(arg));
                        scalar::apply(op, &mut args, self.view(out), count);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn kernel(self, kernel: &Kernel, out: Operand, run: Run, count: usize) {
        let &Kernel { ref args, repeats, width, rounded_width, dtype, words, .. } = kernel;
        let args = [self.rows(args[0], run), self.rows(args[1], run), self.rows(args[2], run)];
        let mut work = RowWork { args, repeats, out: self.rows(out, run), count, width, dtype };
        if count == 1 || !words.is_some_and(|words| work.join_rows(words)) {
            work.width = rounded_width;
        }
        // SAFETY: the caller's promise.
        unsafe { (kernel.run)(&work) }
    }
}
