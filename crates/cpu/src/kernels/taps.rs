//! Combines many rows element by element with the results in registers, as a depthwise convolution or a pool does with
//! the places of its window.
#![allow(clippy::needless_range_loop, reason = "plain loops are sure to be unrolled into registers")]

use std::marker::PhantomData;

use wavefold_ir::Binary;

use super::lanes::{Kernel, Level};
use super::reductions::{Combiner, Extreme, Sum};
use super::rows::{Listed, Rows};

/// The rows whose results are in registers at once.
const ROWS: usize = 4;

/// One term for each row.
#[derive(Clone, Copy)]
pub(crate) struct Tap {
    pub rows: Listed,
    /// The one row that they are multiplied by, if the kernel takes products.
    pub weights: *const f32,
}

/// `out` is `first` combined with each tap in turn. It overlaps none of them.
pub(crate) struct TapWork {
    pub first: Listed,
    pub taps: *const [Tap],
    pub out: Rows,
    pub count: usize,
    pub width: usize,
}

pub(crate) type TapKernel = unsafe fn(&TapWork);

/// For `Add` or `Max`. Only a sum can be of products.
pub(super) fn kernel<L: Level>(op: Binary, of_products: bool) -> TapKernel {
    match op {
        Binary::Add if of_products => L::run::<Taps<Sum<true>>>,
        Binary::Add => L::run::<Taps<Sum<false>>>,
        _ => L::run::<Taps<Extreme<true>>>,
    }
}

struct Taps<C>(PhantomData<C>);

impl<C: Combiner> Kernel for Taps<C> {
    type Work = TapWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &TapWork) {
        for first in (0..work.count).step_by(ROWS) {
            // The last rows are computed twice, rather than by a loop of their own.
            let (rows, mut column) = (std::array::from_fn(|row| (first + row).min(work.count - 1)), 0);
            // SAFETY: it keeps to the caller's rows.
            unsafe {
                while column + 2 * V::LEN <= work.width {
                    Self::columns::<V, 2>(work, rows, column, None);
                    column += 2 * V::LEN;
                }
                if column + V::LEN <= work.width {
                    Self::columns::<V, 1>(work, rows, column, None);
                    column += V::LEN;
                }
                if column < work.width {
                    Self::columns::<V, 1>(work, rows, column, Some(work.width - column));
                }
            }
        }
    }
}

impl<C: Combiner> Taps<C> {
    /// Computes `N` vectors of some rows, or a `part` of one.
    #[inline(always)]
    unsafe fn columns<V: Level, const N: usize>(
        work: &TapWork,
        rows: [usize; ROWS],
        column: usize,
        part: Option<usize>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut totals = [[V::splat(0.0); N]; ROWS];
            for row in 0..ROWS {
                totals[row] = load(work.first.at(rows[row]).add(column), part);
            }
            for tap in &*work.taps {
                let weights = if C::OF_PRODUCTS { load(tap.weights.add(column), part) } else { totals[0] };
                for row in 0..ROWS {
                    let terms: [V; N] = load(tap.rows.at(rows[row]).add(column), part);
                    for n in 0..N {
                        totals[row][n] = C::with(totals[row][n], terms[n], weights[n]);
                    }
                }
            }
            for row in 0..ROWS {
                for n in 0..N {
                    let to = work.out.at(rows[row], column + n * V::LEN);
                    match part {
                        Some(count) => totals[row][n].store_first(to, count),
                        None => totals[row][n].store(to),
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn load<V: Level, const N: usize>(from: *const f32, part: Option<usize>) -> [V; N] {
    let mut vectors = [V::splat(0.0); N];
    for n in 0..N {
        // SAFETY: the caller's promise.
        vectors[n] = unsafe {
            match part {
                Some(count) => V::load_first(from, count),
                None => V::load(from.add(n * V::LEN)),
            }
        };
    }
    vectors
}
