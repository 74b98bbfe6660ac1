//! Hands the sums of a tile, of matmuls or of taps, to their kernels.

use std::mem::MaybeUninit;

use super::points::{Points, Run};
use super::split_n::MatMulThreads;
use crate::compiler::cell::{Factors, MatMuls, Taps};
use crate::kernels::{Format, LONGEST_SUM, MOST_TERMS, MatMul, Rows, Tap, TapWork, Term, Vectors};

impl Points<'_> {
    /// # Safety
    /// The slots must be valid for `count` points.
    #[inline(never)]
    pub unsafe fn taps(self, Taps { run, first, terms, out }: &Taps, count: usize) {
        let taps = &mut [const { MaybeUninit::uninit() }; MOST_TERMS][..terms.len()];
        for (tap, &(rows, weights)) in taps.iter_mut().zip(terms) {
            let weights = weights.map_or(std::ptr::null_mut(), |weights| self.view(weights).data);
            tap.write(Tap { rows: self.listed(rows, Run::Points, 0), weights });
        }
        let (first, count, width) =
            (self.listed(*first, Run::Points, 0), self.copies(out.slot, count), out.width);
        // SAFETY: the caller's promise, and every tap has been written.
        unsafe {
            run(&TapWork {
                first,
                taps: taps.assume_init_ref(),
                out: self.rows(*out, Run::Points),
                count,
                width,
            })
        };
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
        let &MatMuls { ref terms, ref addend, blocks, out, .. } = sum;
        let count = self.copies(out.slot, count);
        if out.rows == 1 && blocks == 1 && terms[0].k <= LONGEST_SUM {
            // SAFETY: the caller's promise, and `Code` pads what kernels take.
            return unsafe { self.multiply(sum, Run::Points, [count, 0, 0], is_reversed, matmul_threads) };
        }
        let mut parts = |run, rows| {
            // In this order, each block overwrites what the last vector of the one before it spilled.
            for block in 0..blocks {
                for first in (0..terms[0].k.max(1)).step_by(LONGEST_SUM) {
                    // SAFETY: as above.
                    unsafe { self.multiply(sum, run, [rows, block, first], is_reversed, matmul_threads) };
                }
            }
        };
        self.each_run(out, &mut terms.iter().map(|term| &term.left).chain(addend), count, &mut parts);
    }

    /// Some rows of one block of a sum, from row `first` of its matrix on.
    #[inline(always)]
    unsafe fn multiply(
        self,
        sum: &MatMuls,
        run: Run,
        [rows, block, first]: [usize; 3],
        is_reversed: bool,
        matmul_threads: &mut MatMulThreads,
    ) {
        let (vectors, mut terms) = (matmul_threads.vectors, [const { MaybeUninit::uninit() }; MOST_TERMS]);
        let terms = &mut terms[..sum.terms.len()];
        for (term, factors) in terms.iter_mut().zip(&sum.terms) {
            term.write(self.term(factors, sum.format, run, [block, first, sum.n], vectors));
        }
        let in_block = |operand| {
            let rows = self.rows(operand, run);
            Rows { data: rows.at(0, block * sum.n), ..rows }
        };
        let out = in_block(sum.out);
        // SAFETY: the caller's promise, and every term has been written.
        unsafe {
            matmul_threads.multiply(
                sum.run,
                &MatMul {
                    columns: 0..(sum.n + vectors.lanes - 1) >> vectors.lanes.trailing_zeros(),
                    rows,
                    out,
                    addend: if first > 0 { out } else { sum.addend.map_or(Rows::NONE, in_block) },
                    adds_last: first > 0,
                    is_reversed,
                    terms: terms.assume_init_ref(),
                },
            );
        }
    }

    /// One block of a matmul with `n` columns, from row `first` of its matrix on.
    #[inline(always)]
    fn term(
        self,
        factors: &Factors,
        format: Format,
        run: Run,
        [block, first, n]: [usize; 3],
        vectors: &Vectors,
    ) -> Term {
        let (right, k) = (self.view(factors.right), factors.k);
        let (stride, between_panels, between_blocks) = match factors.panel {
            Some(panel) => {
                (panel, format.height(k) * panel, if block == 0 { 0 } else { k * n.next_multiple_of(panel) })
            }
            None => (right.row, vectors.panel, k * right.row),
        };
        Term {
            left: self.listed(factors.left, run, block * k + first),
            matrix: Rows {
                data: right.data.wrapping_add(block * between_blocks + format.height(first) * stride),
                stride: stride as isize,
            },
            between_panels,
            k: LONGEST_SUM.min(k - first),
        }
    }
}
