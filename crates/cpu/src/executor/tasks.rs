//! Hands the matmuls and instructions of a tile to the kernels.

use std::ptr::null_mut;

use wavefold_ir::Arena;

use super::cursor::Increment;
use super::split_n::MatMulThreads;
use crate::compiler::cell::{
    Action, Factors, Instruction, Kernel, LONGEST_SUM, MatMuls, Operand, SlotId, SlotLayout,
};
use crate::kernels::{MatMul, RowWork, Rows, Term, Vectors, scalar};
use crate::memory::{Aligned, View};

/// Where a value lies at the current step.
pub(crate) struct Slot {
    pub view: View,
    pub increment: Increment,
    /// These two are as in [`SlotLayout`].
    pub is_shared: bool,
    is_local: bool,
    /// Whether nothing is stored at this step.
    pub is_idle: bool,
}

// SAFETY: it holds only addresses, of scratch that moves with it or of a buffer of the current call.
unsafe impl Send for Slot {}

impl Slot {
    pub fn new(layout: &SlotLayout, scratch: &mut Aligned) -> Self {
        let &SlotLayout { start, point, row, rows, width, is_shared, is_local } = layout;
        let view =
            View { data: start.map_or(null_mut(), |start| scratch.address(start)), point, row, rows, width };
        Self { view, increment: Increment::by(0), is_shared, is_local, is_idle: false }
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
enum Run {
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

    #[inline(always)]
    pub fn view(self, Operand { slot, column, width }: Operand) -> View {
        let Slot { view, is_local, .. } = self.slots[slot];
        let first = if is_local { 0 } else { self.first };
        View {
            data: view.data.wrapping_offset(first as isize * view.point).wrapping_add(column),
            width,
            ..view
        }
    }

    /// How many tensors this many points have.
    #[inline(always)]
    pub fn copies(self, operand: Operand, count: usize) -> usize {
        if self.slots[operand.slot].is_shared { 1 } else { count }
    }

    #[inline(always)]
    fn rows(self, operand: Operand, run: Run) -> Rows {
        let view = self.view(operand);
        match run {
            Run::Points => Rows { data: view.data, stride: view.point },
            Run::Rows(point, row) => {
                Rows { data: view.at(point, row), stride: if view.rows == 1 { 0 } else { view.row as isize } }
            }
        }
    }

    /// Visits the rows of `count` points of `out` in the longest runs that `args` allow.
    #[inline(never)]
    fn each_run(
        self,
        out: Operand,
        args: &mut dyn Iterator<Item = &Operand>,
        count: usize,
        visit: &mut dyn FnMut(Run, usize),
    ) {
        let rows = self.slots[out.slot].view.rows;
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
            let count = self.copies(out, count);
            // SAFETY: the caller's promise. The cell has been verified, and `Code` pads what kernels take.
            unsafe {
                match action {
                    Action::Kernel(kernel) if slot.view.rows == 1 => {
                        self.kernel(kernel, out, Run::Points, count)
                    }
                    Action::Kernel(kernel) => {
                        self.each_run(out, &mut kernel.args.iter(), count, &mut |run, rows| {
                            self.kernel(kernel, out, run, rows)
                        });
                    }
                    &Action::Copy(from) => self.view(from).copy_to(self.view(out), count),
                    Action::Rearrange(copy, from) => copy.run(self.view(*from), self.view(out), count),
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
        let &Kernel { ref args, steps, width, dtype, .. } = kernel;
        let args = [self.rows(args[0], run), self.rows(args[1], run), self.rows(args[2], run)];
        let mut work = RowWork { args, steps, out: self.rows(out, run), count, width, dtype };
        if count > 1 && kernel.joins_rows {
            join_rows(&mut work, kernel, out);
        }
        // SAFETY: the caller's promise.
        unsafe { (kernel.run)(&work) }
    }

    /// # Safety
    /// The sum's slots must be valid for `count` points.
    #[inline(always)]
    pub unsafe fn sum(
        self,
        sum: &MatMuls,
        count: usize,
        is_reversed: bool,
        matmul_threads: &mut MatMulThreads,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match sum.has_own_matrices {
                true => self.sum_each(sum, count, matmul_threads),
                false => self.shared_sum(sum, count, is_reversed, matmul_threads),
            }
        }
    }

    #[inline(never)]
    unsafe fn sum_each(self, sum: &MatMuls, count: usize, matmul_threads: &mut MatMulThreads) {
        // SAFETY: the caller's promise.
        (0..count).for_each(|point| unsafe { self.skip(point).shared_sum(sum, 1, false, matmul_threads) });
    }

    /// For points that have the same matrices.
    #[inline(always)]
    unsafe fn shared_sum(
        self,
        sum: &MatMuls,
        count: usize,
        is_reversed: bool,
        matmul_threads: &mut MatMulThreads,
    ) {
        let vectors = matmul_threads.vectors;
        let &MatMuls { ref terms, ref addend, blocks, out, .. } = sum;
        let count = self.copies(out, count);
        if self.slots[out.slot].view.rows == 1 && blocks == 1 && terms[0].k <= LONGEST_SUM {
            // SAFETY: the caller's promise, and `Code` pads what kernels take.
            return unsafe {
                matmul_threads.multiply(&self.matmul(sum, Run::Points, [count, 0, 0], is_reversed, vectors))
            };
        }
        let mut parts = |run, rows| {
            // In this order, each block overwrites what the last vector of the one before it spilled.
            for block in 0..blocks {
                for first in (0..terms[0].k.max(1)).step_by(LONGEST_SUM) {
                    let matmul = self.matmul(sum, run, [rows, block, first], is_reversed, vectors);
                    // SAFETY: as above.
                    unsafe { matmul_threads.multiply(&matmul) };
                }
            }
        };
        self.each_run(out, &mut terms.iter().map(|term| &term.left).chain(addend), count, &mut parts);
    }

    /// Some rows of one block of a sum, from row `first` of its matrix on.
    #[inline(always)]
    fn matmul(
        self,
        sum: &MatMuls,
        run: Run,
        [rows, block, first]: [usize; 3],
        is_reversed: bool,
        vectors: &Vectors,
    ) -> MatMul {
        let out = self.rows(sum.out, run);
        let out = Rows { data: out.at(0, block * sum.n), ..out };
        let addend =
            if first > 0 { out } else { sum.addend.map_or(Rows::NONE, |addend| self.rows(addend, run)) };
        let at = [block, first, sum.n];
        MatMul {
            columns: 0..(sum.n + vectors.lanes - 1) >> vectors.lanes.trailing_zeros(),
            rows,
            out,
            addend,
            adds_last: first > 0,
            is_reversed,
            count: sum.terms.len(),
            terms: [
                self.term(sum.terms.first(), run, at, vectors),
                self.term(sum.terms.get(1), run, at, vectors),
                self.term(sum.terms.get(2), run, at, vectors),
            ],
        }
    }

    /// One block of a matmul with `n` columns, from row `first` of its matrix on.
    #[inline(always)]
    fn term(
        self,
        factors: Option<&Factors>,
        run: Run,
        [block, first, n]: [usize; 3],
        vectors: &Vectors,
    ) -> Term {
        let Some(factors) = factors else { return Term::NONE };
        let (left, right, k) = (self.rows(factors.left, run), self.view(factors.right), factors.k);
        let (stride, between_panels, between_blocks) = match factors.panel {
            Some(panel) => (panel, k * panel, if block == 0 { 0 } else { k * n.next_multiple_of(panel) }),
            None => (right.row, vectors.panel, k * right.row),
        };
        Term {
            left: Rows { data: left.at(0, block * k + first), ..left },
            matrix: Rows {
                data: right.data.wrapping_add(block * between_blocks + first * stride),
                stride: stride as isize,
            },
            between_panels,
            k: LONGEST_SUM.min(k - first),
        }
    }
}

/// Makes all rows one, if those of the result lie end to end, and each argument's do too or are one number.
#[inline(never)]
fn join_rows(work: &mut RowWork, kernel: &Kernel, out: Operand) {
    let continues =
        |at: usize| work.args[at].stride == kernel.args[at].width as isize * isize::from(work.steps[at]);
    if work.out.stride == out.width as isize && (0..work.args.len()).all(continues) {
        (work.count, work.width) = (1, work.count * work.width);
    }
}
