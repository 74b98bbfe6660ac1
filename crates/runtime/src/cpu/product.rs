//! Register-blocked matrix products. Each sum has one order, however many rows are multiplied at once.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::memory::{Aligned, LINE, View};
use super::vectors::{Vectors, load, prefetch, store};
use crate::Result;

/// How many other values a product can add to its result.
pub(super) const MOST_ADDENDS: usize = 2;
/// The rows whose sums fit in registers.
const MOST_ROWS: usize = 6;
/// This much of a panel stays in the first cache. Adding such parts also keeps a long sum accurate.
const MOST_TERMS: usize = 256;
/// The terms in one pass of a kernel's loop.
const UNROLLED: usize = 4;

/// How a matrix of `[blocks, k, n]` lies in memory: row by row, or packed as `[block][panel][k][column]`.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub dimensions: [usize; 3],
    pub is_packed: bool,
}

/// The numbers in one packed matrix.
pub(super) fn packed_length([blocks, k, n]: [usize; 3], panel: usize) -> usize {
    blocks * k * n.next_multiple_of(panel)
}

/// Packs matrices of `k` rows and `n` columns that lie end to end.
pub(super) fn pack(matrices: &[f32], k: usize, n: usize, panel: usize) -> Result<Aligned> {
    let length = packed_length([1, k, n], panel);
    let mut packed = Aligned::zeros(matrices.len() / (k * n) * length)?;
    for (from, to) in matrices.chunks_exact(k * n).zip(packed.get_mut().chunks_exact_mut(length)) {
        for (term, row) in from.chunks_exact(n).enumerate() {
            for (index, part) in row.chunks(panel).enumerate() {
                to[(index * k + term) * panel..][..part.len()].copy_from_slice(part);
            }
        }
    }
    Ok(packed)
}

/// The start of some rows, and the distance between them.
type Rows = (*mut f32, isize);

/// Some terms of one block's product.
struct Part {
    left: Rows,
    matrix: Rows,
    between_panels: usize,
    /// The sum of the earlier terms, and then the other values.
    addends: [Option<Rows>; 1 + MOST_ADDENDS],
    out: Rows,
    rows: usize,
    terms: usize,
    panels: usize,
    /// Whether to take the panels from last to first.
    is_reversed: bool,
}

/// `out = left × right + addends` at `count` points. Calls that alternate `is_reversed` start with the part of the
/// matrix that is still in the cache.
///
/// # Safety
/// The views must be valid for that many points, and all but `left` up to a whole number of panels. Nothing else may
/// overlap `out`. A matrix of several blocks takes no addends.
#[allow(clippy::too_many_arguments)]
#[inline(always)]
pub(super) unsafe fn multiply(
    (vectors, panel): (Vectors, usize),
    left: View,
    right: View,
    matrix: Matrix,
    addend: impl Fn(usize) -> Option<View>,
    out: View,
    count: usize,
    is_reversed: bool,
) {
    let [blocks, k, n] = matrix.dimensions;
    let panels = (n + panel - 1) >> panel.trailing_zeros();
    let (between_terms, between_panels, between_blocks) = if matrix.is_packed {
        (panel, k * panel, k * panel * panels)
    } else {
        (right.row, panel, k * right.row)
    };
    // Points of one row each make a single product.
    let (products, rows) = if out.rows == 1 { (1, count) } else { (count, out.rows) };
    for point in 0..products {
        let rows_of = |view: View, column| {
            let between_rows = if view.rows == 1 { 0 } else { view.row as isize };
            (
                view.data.wrapping_offset(point as isize * view.point).wrapping_add(column),
                if out.rows == 1 { view.point } else { between_rows },
            )
        };
        // In this order, each block overwrites what the last panel of the one before it spilled.
        for block in 0..blocks {
            let out = rows_of(out, block * n);
            for first in (0..k.div_ceil(MOST_TERMS).max(1)).map(|part| part * MOST_TERMS) {
                // Added last, so that they round as an addition of their own would.
                let mut addends = [(first > 0).then_some(out), None, None];
                for index in 0..if first + MOST_TERMS >= k { MOST_ADDENDS } else { 0 } {
                    let Some(addend) = addend(index) else { break };
                    addends[1 + index] = Some(rows_of(addend, 0));
                }
                let start = right.data.wrapping_add(block * between_blocks + first * between_terms);
                let part = Part {
                    left: rows_of(left, block * k + first),
                    matrix: (start, between_terms as isize),
                    between_panels,
                    addends,
                    out,
                    rows,
                    terms: MOST_TERMS.min(k - first),
                    panels,
                    is_reversed,
                };
                // SAFETY: the part lies within the caller's views.
                dispatch!(vectors.0, simd => unsafe { part.run(simd) });
            }
        }
    }
}

impl Part {
    /// Few rows take several panels at once, so that there are always enough sums to hide their latency.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let has_32_registers = S::f32s::LEN == 16 || cfg!(target_arch = "aarch64");
        let groups = self.rows.div_ceil(MOST_ROWS);
        let (fewest, larger) =
            if groups > 1 { (self.rows / groups, self.rows % groups) } else { (self.rows, 0) };
        let mut done = 0;
        while done < self.panels {
            let width = match (self.rows, self.panels - done) {
                (1, rest @ ..=5) => rest,
                (1, _) => 4,
                (rows, 2..) if rows <= 3 || has_32_registers => 2,
                _ => 1,
            };
            let panel = if self.is_reversed { self.panels - done - width } else { done };
            let mut row = 0;
            for group in 0..groups {
                let height = fewest + usize::from(group < larger);
                macro_rules! kernels {
                    ($($rows:literal x $panels:literal $(if $condition:ident)?),*) => {
                        match (height, width) {
                            // SAFETY: these rows and panels are the part's.
                            $(($rows, $panels) $(if $condition)? => unsafe {
                                self.kernel::<S, $rows, { 2 * $panels }>(simd, group, row, panel)
                            },)*
                            _ => unreachable!("every block has a kernel"),
                        }
                    };
                }
                kernels!(
                    1 x 1, 1 x 2, 1 x 3, 1 x 4, 1 x 5, 2 x 1, 2 x 2, 3 x 1, 3 x 2, 4 x 1, 5 x 1, 6 x 1,
                    4 x 2 if has_32_registers, 5 x 2 if has_32_registers, 6 x 2 if has_32_registers
                );
                row += height;
            }
            done += width;
        }
    }

    /// Computes `M` rows of `N` vectors.
    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "iterators would be compiled without the vector instructions"
    )]
    unsafe fn kernel<S: Simd, const M: usize, const N: usize>(
        &self,
        simd: S,
        group: usize,
        row: usize,
        panel: usize,
    ) {
        let lanes = S::f32s::LEN;
        let at = |(data, stride): Rows, row: usize, column: usize| {
            data.wrapping_offset(row as isize * stride).wrapping_add(column)
        };
        let zero = S::f32s::splat(simd, 0.0);
        let mut sums = [[zero; N]; M];
        let (left, mut matrix) =
            ((at(self.left, row, 0), self.left.1), at(self.matrix, 0, panel * self.between_panels));
        let mut term = 0;
        macro_rules! add_term {
            () => {
                let mut weights = [zero; N];
                for n in 0..N {
                    let from = matrix.wrapping_add(n / 2 * self.between_panels + n % 2 * lanes);
                    // SAFETY: a vector of one of the caller's panels.
                    weights[n] = unsafe { load(simd, from) };
                }
                for m in 0..M {
                    // SAFETY: a term of one of the caller's rows.
                    let factor = S::f32s::splat(simd, unsafe { *at(left, m, term) });
                    for n in 0..N {
                        sums[m][n] = weights[n].mul_add(factor, sums[m][n]);
                    }
                }
                matrix = matrix.wrapping_offset(self.matrix.1);
                term += 1;
            };
        }
        if M >= 4 && lanes >= 8 {
            // The first groups of rows each fetch a share of the next panels, so that no group waits for all of them.
            let onward = (N / 2 * self.between_panels) as isize * if self.is_reversed { -1 } else { 1 };
            let share = (group % UNROLLED * self.terms / UNROLLED) as isize;
            let mut next = matrix.wrapping_offset(onward + share * self.matrix.1);
            while term + UNROLLED <= self.terms {
                for n in (0..N).step_by(LINE / lanes) {
                    prefetch(next.wrapping_add(n / 2 * self.between_panels + n % 2 * lanes));
                }
                next = next.wrapping_offset(self.matrix.1);
                for _ in 0..UNROLLED {
                    add_term!();
                }
            }
        }
        while term < self.terms {
            add_term!();
        }
        let column = 2 * panel * lanes;
        for index in 0..1 + MOST_ADDENDS {
            let Some(addend) = self.addends[index] else { continue };
            for m in 0..M {
                for n in 0..N {
                    // SAFETY: addends are valid wherever the result is.
                    sums[m][n] += unsafe { load(simd, at(addend, row + m, column + n * lanes)) };
                }
            }
        }
        for m in 0..M {
            for n in 0..N {
                // SAFETY: the result has room for whole panels.
                unsafe { store::<S>(sums[m][n], at(self.out, row + m, column + n * lanes)) };
            }
        }
    }
}
