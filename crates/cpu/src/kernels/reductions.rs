//! Kernels that reduce rows of f32, or the products of two sets of rows, along them or across them.
#![allow(clippy::needless_range_loop, reason = "plain loops are sure to be unrolled into registers")]

use std::marker::PhantomData;

use wavefold_ir::Binary;

use super::lanes::{Kernel, Lanes, Level};
use super::math;
use super::rows::{Row, RowKernel, RowWork};
use crate::memory::LINE;

/// A running sum in f32 loses accuracy with its length, so in a longer row this many numbers at a time are added in f64.
const LONGEST_SUM: usize = 512;
/// The index of each lane.
const LANES: [f32; LINE] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// What a kernel reduces.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Reducing {
    /// `Add`, `Max` or `Min`.
    pub op: Binary,
    /// Whether the terms of a sum are products of two arguments.
    pub of_products: bool,
    pub direction: Direction,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    /// Each row to one number, whose bits do not depend on the other rows.
    Along,
    /// The same, combined with the number that is there.
    AlongOnto,
    /// All rows onto the one row of the result, in any fixed order.
    Across,
    /// The same, one row after another. So the result does not depend on how many calls take them.
    AcrossInOrder,
}

pub(super) trait Combiner {
    const IDENTITY: f32;
    const IS_SUM: bool = false;
    const OF_PRODUCTS: bool = false;

    fn vectors<V: Lanes>(a: V, b: V) -> V;
    fn numbers(a: f32, b: f32) -> f32;

    /// With one more term, which is `a`, or `a * b`.
    #[inline(always)]
    fn with<V: Lanes>(total: V, a: V, b: V) -> V {
        if Self::OF_PRODUCTS { a.mul_add(b, total) } else { Self::vectors(total, a) }
    }
}

pub(super) struct Sum<const OF_PRODUCTS: bool>;

impl<const OF_PRODUCTS: bool> Combiner for Sum<OF_PRODUCTS> {
    const IDENTITY: f32 = 0.0;
    const IS_SUM: bool = true;
    const OF_PRODUCTS: bool = OF_PRODUCTS;

    #[inline(always)]
    fn vectors<V: Lanes>(a: V, b: V) -> V {
        a.add(b)
    }

    #[inline(always)]
    fn numbers(a: f32, b: f32) -> f32 {
        a + b
    }
}

pub(super) struct Extreme<const IS_MAX: bool>;

impl<const IS_MAX: bool> Combiner for Extreme<IS_MAX> {
    const IDENTITY: f32 = if IS_MAX { f32::NEG_INFINITY } else { f32::INFINITY };

    #[inline(always)]
    fn vectors<V: Lanes>(a: V, b: V) -> V {
        if IS_MAX { math::max(a, b) } else { math::min(a, b) }
    }

    #[inline(always)]
    fn numbers(a: f32, b: f32) -> f32 {
        if (if IS_MAX { a > b } else { a < b }) || a.is_nan() { a } else { b }
    }
}

pub(super) fn kernel<L: Level>(Reducing { op, of_products, direction }: Reducing) -> RowKernel {
    fn of<L: Level, C: Combiner>(direction: Direction) -> RowKernel {
        match direction {
            Direction::Along => L::run::<Along<C, false>>,
            Direction::AlongOnto => L::run::<Along<C, true>>,
            Direction::Across => L::run::<Across<C, false>>,
            Direction::AcrossInOrder => L::run::<Across<C, true>>,
        }
    }
    match (op, of_products) {
        (Binary::Add, true) => of::<L, Sum<true>>(direction),
        (Binary::Add, false) => of::<L, Sum<false>>(direction),
        (Binary::Max, false) => of::<L, Extreme<true>>(direction),
        (Binary::Min, false) => of::<L, Extreme<false>>(direction),
        _ => unreachable!("nothing is reduced by {op:?}"),
    }
}

/// One row of each argument.
#[inline(always)]
unsafe fn factors<V: Level>(work: &RowWork, row: usize, repeats: [bool; 2]) -> [Row<V>; 2] {
    // SAFETY: the caller's promise.
    unsafe { [Row::new(work.args[0].at(row, 0), repeats[0]), Row::new(work.args[1].at(row, 0), repeats[1])] }
}

struct Along<C, const ONTO: bool>(PhantomData<C>);

impl<C: Combiner, const ONTO: bool> Kernel for Along<C, ONTO> {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        let (count, width, mut first) = (work.count, work.width, 0);
        // SAFETY: it keeps to the caller's rows.
        unsafe {
            // A tree of shuffles finishes a vector's worth of rows together, in the order in which `across` does one.
            while count - first >= V::LEN / 2 && width <= LONGEST_SUM {
                let (rows, mut totals) = (V::LEN.min(count - first), [V::splat(C::IDENTITY); LINE]);
                for row in 0..rows {
                    totals[row] = Self::lanes(work, first + row, 0, width);
                }
                for half in [8, 4, 2, 1] {
                    for row in 0..if half < V::LEN { half } else { 0 } {
                        let [low, high] = totals[row].interleave(totals[row + half]);
                        totals[row] = C::vectors(low, high);
                    }
                }
                Self::store_rows(work, first, rows, totals[0]);
                first += rows;
            }
            for row in first..count {
                let mut total = f64::from(C::IDENTITY);
                for start in (0..width).step_by(LONGEST_SUM) {
                    let part =
                        Self::across(Self::lanes::<V>(work, row, start, width.min(start + LONGEST_SUM)));
                    total = if C::IS_SUM {
                        total + f64::from(part)
                    } else {
                        C::numbers(total as f32, part).into()
                    };
                }
                Self::store(work, row, total as f32);
            }
        }
    }
}

impl<C: Combiner, const ONTO: bool> Along<C, ONTO> {
    /// Some columns of a row, reduced to a vector.
    #[inline(always)]
    unsafe fn lanes<V: Level>(work: &RowWork, row: usize, mut column: usize, end: usize) -> V {
        let mut totals = [V::splat(C::IDENTITY); 2];
        // SAFETY: the caller's promise.
        unsafe {
            let [a, b] = factors::<V>(work, row, [work.repeats[0], work.repeats[1]]);
            while column + 2 * V::LEN <= end {
                for total in &mut totals {
                    *total = C::with(*total, a.vector(column), b.vector(column));
                    column += V::LEN;
                }
            }
            if column + V::LEN <= end {
                totals[0] = C::with(totals[0], a.vector(column), b.vector(column));
                column += V::LEN;
            }
            if column < end {
                let with_rest =
                    C::with(totals[1], a.part(column, end - column), b.part(column, end - column));
                totals[1] =
                    V::load(LANES.as_ptr()).if_less(V::splat((end - column) as f32), with_rest, totals[1]);
            }
        }
        C::vectors(totals[0], totals[1])
    }

    /// The lanes of a vector, combined in pairs.
    #[inline(always)]
    fn across<V: Level>(mut vector: V) -> f32 {
        for _ in 0..V::LEN.ilog2() {
            let [low, high] = vector.interleave(vector);
            vector = C::vectors(low, high);
        }
        let mut lanes = [0.0; LINE];
        // SAFETY: no register is longer than a cache line.
        unsafe { vector.store(lanes.as_mut_ptr()) };
        lanes[0]
    }

    #[inline(always)]
    unsafe fn store_rows<V: Level>(work: &RowWork, first: usize, rows: usize, totals: V) {
        let (to, mut lanes) = (work.out.at(first, 0), [0.0; LINE]);
        // SAFETY: the caller's promise, and no register is longer than a cache line.
        unsafe {
            if work.out.stride == 1 && rows == V::LEN {
                return if ONTO { C::vectors(V::load(to), totals) } else { totals }.store(to);
            }
            totals.store(lanes.as_mut_ptr());
            (0..rows).for_each(|row| Self::store(work, first + row, lanes[row]));
        }
    }

    #[inline(always)]
    unsafe fn store(work: &RowWork, row: usize, total: f32) {
        let to = work.out.at(row, 0);
        // SAFETY: the caller's promise.
        unsafe { *to = if ONTO { C::numbers(*to, total) } else { total } };
    }
}

struct Across<C, const IN_ORDER: bool>(PhantomData<C>);

impl<C: Combiner, const IN_ORDER: bool> Kernel for Across<C, IN_ORDER> {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        let (mut column, repeats) = (0, [work.repeats[0], work.repeats[1]]);
        // SAFETY: it keeps to the caller's rows.
        unsafe {
            while column + 4 * V::LEN <= work.width {
                match repeats {
                    [true, false] if C::OF_PRODUCTS => {
                        Self::columns::<V, 4, 2>(work, column, None, [true, false])
                    }
                    [false, true] if C::OF_PRODUCTS => {
                        Self::columns::<V, 4, 2>(work, column, None, [false, true])
                    }
                    _ => Self::columns::<V, 4, 2>(work, column, None, repeats),
                }
                column += 4 * V::LEN;
            }
            while column + V::LEN <= work.width {
                Self::columns::<V, 1, 4>(work, column, None, repeats);
                column += V::LEN;
            }
            if column < work.width {
                Self::columns::<V, 1, 4>(work, column, Some(work.width - column), repeats);
            }
        }
    }
}

impl<C: Combiner, const IN_ORDER: bool> Across<C, IN_ORDER> {
    /// Reduces `N` vectors of all rows, or a `part` of one. The rows take turns in `CHAINS` totals, to hide the latency.
    #[inline(always)]
    unsafe fn columns<V: Level, const N: usize, const CHAINS: usize>(
        work: &RowWork,
        column: usize,
        part: Option<usize>,
        repeats: [bool; 2],
    ) {
        let (chains, mut totals) = (if IN_ORDER { 1 } else { CHAINS }, [[V::splat(C::IDENTITY); N]; CHAINS]);
        // SAFETY: the caller's promise.
        unsafe {
            let out = Row::<V>::new(work.out.data, false);
            for n in 0..if IN_ORDER { N } else { 0 } {
                totals[0][n] = Self::get(&out, column + n * V::LEN, part);
            }
            let whole = work.count - work.count % chains;
            for first in (0..whole).step_by(chains) {
                for chain in 0..chains {
                    Self::add(&mut totals[chain], factors(work, first + chain, repeats), column, part);
                }
            }
            for row in whole..work.count {
                Self::add(&mut totals[0], factors(work, row, repeats), column, part);
            }
            for n in 0..N {
                let (at, mut total) = (column + n * V::LEN, totals[0][n]);
                for chain in 1..chains {
                    total = C::vectors(total, totals[chain][n]);
                }
                let total = if IN_ORDER { total } else { C::vectors(Self::get(&out, at, part), total) };
                match part {
                    Some(count) => total.store_first(work.out.at(0, at), count),
                    None => total.store(work.out.at(0, at)),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add<V: Level, const N: usize>(
        totals: &mut [V; N],
        [a, b]: [Row<V>; 2],
        column: usize,
        part: Option<usize>,
    ) {
        for n in 0..N {
            let at = column + n * V::LEN;
            // SAFETY: the caller's promise.
            totals[n] = unsafe { C::with(totals[n], Self::get(&a, at, part), Self::get(&b, at, part)) };
        }
    }

    #[inline(always)]
    unsafe fn get<V: Level>(row: &Row<V>, column: usize, part: Option<usize>) -> V {
        // SAFETY: the caller's promise.
        unsafe { if let Some(count) = part { row.part(column, count) } else { row.vector(column) } }
    }
}
