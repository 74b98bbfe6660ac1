//! The tensor operations that have no vector kernel, each over the tensors of a few points.

use std::cmp::Ordering;

use wavefold_ir::{Binary, DType, Op, Reduction, Scalar};

use super::element::{Element, Held, numbers, numbers_mut};
use crate::memory::View;

/// The columns of a matmul whose sums are in registers at once.
const SUMS: usize = 8;

/// The floats that are converted to f64 together.
const BATCH: usize = 16;

/// An operation, with what its views do not say.
pub(crate) struct Operation {
    pub op: Op,
    /// That of its first argument, or else of its result.
    pub dtype: DType,
}

/// Calls a generic function with the type in which a dtype is held, after any other types.
macro_rules! held_as {
    ($dtype:expr, $function:ident $(::<$first:ty>)? ($($arg:expr),*)) => {
        match $dtype.held_as() {
            DType::I64 => $function::<$($first,)? i64>($($arg),*),
            DType::F64 => $function::<$($first,)? f64>($($arg),*),
            _ => $function::<$($first,)? f32>($($arg),*),
        }
    };
}

/// Fills `out` at `count` points.
///
/// # Safety
/// The views must be valid for that many points, and have the types of a verified cell. Nothing else may overlap `out`.
#[inline(never)]
pub(crate) unsafe fn apply(
    operation: &Operation,
    args: &mut dyn Iterator<Item = View>,
    out: View,
    count: usize,
) {
    let args = [(); 2].map(|()| args.next().unwrap_or(View { width: 0, ..out }));
    // SAFETY: the caller's promise.
    unsafe { held_as!(operation.dtype, each_row(operation, args, out, count)) }
}

/// Whether none of the f32 at `count` points is 0.
///
/// # Safety
/// The view must be valid for that many points.
#[inline(never)]
pub(crate) unsafe fn all_hold(view: View, count: usize) -> bool {
    // SAFETY: the caller's promise.
    (0..count).all(|point| (0..view.rows).all(|row| !unsafe { view.words(point, row) }.contains(&0.0)))
}

/// # Safety
/// As for [`apply`], with `T` for the operation's dtype.
unsafe fn each_row<T: Element>(operation: &Operation, [a, b]: [View; 2], out: View, count: usize) {
    let &Operation { ref op, dtype } = operation;
    for point in 0..count {
        for row in 0..out.rows {
            // SAFETY: rows of the caller's views.
            let (x, other, out) = unsafe {
                let out = std::slice::from_raw_parts_mut(out.at(point, row), out.width);
                (numbers::<T>(a.words(point, row)), b.words(point, row), out)
            };
            match *op {
                Op::Constant(number, _) => numbers_mut(out).fill(Held(T::from_scalar(number.scalar))),
                Op::Columns(_) => fill::<i64>(out, |column| (column as i64).into()),
                Op::Unary(op) if !dtype.is_integer() => {
                    in_f64([x, x], numbers_mut(out), |a, _| a.iter_mut().for_each(|a| *a = op.apply(*a)))
                }
                Op::Binary(op) if !dtype.is_integer() && !op.is_comparison() => {
                    in_f64([x, numbers(other)], numbers_mut(out), |a, b| {
                        a.iter_mut().zip(b).for_each(|(a, &b)| *a = op.apply(*a, b))
                    })
                }
                Op::Unary(op) => fill::<T>(out, |column| op.on(get(x, column), dtype)),
                Op::Binary(op) => {
                    let y = numbers::<T>(other);
                    let (last_x, last_y) = (x.len().saturating_sub(1), y.len().saturating_sub(1));
                    let result = |at: usize| op.on(get(x, at.min(last_x)), get(y, at.min(last_y)), dtype);
                    if op.is_comparison() { fill::<f32>(out, result) } else { fill::<T>(out, result) }
                }
                Op::Cast(to) => held_as!(to, fill(out, |column| get(x, column).cast(dtype, to))),
                Op::Reduce(how) => {
                    let all = (0..x.len()).map(|column| get(x, column));
                    let total = all.fold(how.identity(dtype), |a, b| combine(how, a, b, dtype));
                    fill::<T>(out, |_| total);
                }
                Op::RunningSum { is_reversed } => running_sum(x, numbers_mut(out), is_reversed, dtype),
                Op::ArgSort => sort_columns(x, numbers_mut(out), dtype),
                Op::Gather => gather(x, numbers(other), numbers_mut(out)),
                Op::Scatter { how, .. } => scatter(x, numbers(other), numbers_mut(out), how, dtype),
                // SAFETY: the same.
                Op::MatMul => unsafe {
                    matmul(x, View { data: b.at(point, 0), ..b }, numbers_mut(out), operation)
                },
                _ => unreachable!("`{op}` is done elsewhere"),
            }
        }
    }
}

#[inline(always)]
fn get<T: Element>(row: &[Held<T>], column: usize) -> Scalar {
    { row[column].0 }.scalar()
}

#[inline(always)]
fn fill<T: Element>(row: &mut [f32], element: impl Fn(usize) -> Scalar) {
    for (column, out) in numbers_mut::<T>(row).iter_mut().enumerate() {
        *out = Held(T::from_scalar(element(column)));
    }
}

/// Has `apply` replace the first argument by the results. Converting apart from the calls lets those overlap.
fn in_f64<T: Element>(args: [&[Held<T>]; 2], out: &mut [Held<T>], apply: impl Fn(&mut [f64], &[f64])) {
    let mut floats = [[0.0; BATCH]; 2];
    for (out, first) in out.chunks_mut(BATCH).zip((0..).step_by(BATCH)) {
        for (floats, arg) in floats.iter_mut().zip(args) {
            match arg {
                [_] => floats.fill(get(arg, 0).float()),
                _ => floats.iter_mut().zip(&arg[first..]).for_each(|(to, &Held(x))| *to = x.scalar().float()),
            }
        }
        let [a, b] = &mut floats;
        apply(&mut a[..out.len()], b);
        out.iter_mut().zip(a).for_each(|(out, result)| *out = Held(T::from_scalar((*result).into())));
    }
}

#[inline(always)]
fn combine(how: Reduction, a: Scalar, b: Scalar, dtype: DType) -> Scalar {
    match how {
        Reduction::Sum if dtype.is_integer() => dtype.wrap(a.integer().wrapping_add(b.integer())).into(),
        Reduction::Sum => (a.float() + b.float()).into(),
        Reduction::Max => Binary::Max.on(a, b, dtype),
    }
}

/// The sum of f32 is kept in f64, so it stays accurate along any row.
fn running_sum<T: Element>(x: &[Held<T>], out: &mut [Held<T>], is_reversed: bool, dtype: DType) {
    let mut sum = Scalar::default();
    for step in 0..x.len() {
        let column = if is_reversed { x.len() - 1 - step } else { step };
        sum = if step == 0 { get(x, column) } else { combine(Reduction::Sum, sum, get(x, column), dtype) };
        out[column] = Held(T::from_scalar(sum));
    }
}

/// A stable sort would allocate, so the columns themselves break ties.
fn sort_columns<T: Element>(x: &[Held<T>], out: &mut [Held<i64>], dtype: DType) {
    let order = |a: Scalar, b: Scalar| -> Ordering {
        if dtype.is_integer() {
            return dtype.value_of(a.integer()).cmp(&dtype.value_of(b.integer()));
        }
        let (a, b) = (a.float(), b.float());
        a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
    };
    out.iter_mut().zip(0..).for_each(|(out, column)| *out = Held(column));
    out.sort_unstable_by(|&Held(a), &Held(b)| order(get(x, a as usize), get(x, b as usize)).then(a.cmp(&b)));
}

fn gather<T: Element>(x: &[Held<T>], indices: &[Held<i64>], out: &mut [Held<T>]) {
    for (out, &Held(index)) in out.iter_mut().zip(indices) {
        let found = usize::try_from(index).ok().and_then(|column| x.get(column));
        *out = found.copied().unwrap_or(Held(T::default()));
    }
}

fn scatter<T: Element>(
    x: &[Held<T>],
    indices: &[Held<i64>],
    out: &mut [Held<T>],
    how: Reduction,
    dtype: DType,
) {
    out.fill(Held(T::from_scalar(how.identity(dtype))));
    for (&Held(number), &Held(index)) in x.iter().zip(indices) {
        if let Some(out) = usize::try_from(index).ok().and_then(|column| out.get_mut(column)) {
            *out = Held(T::from_scalar(combine(how, { out.0 }.scalar(), number.scalar(), dtype)));
        }
    }
}

/// One row times a matrix of f64 or of integers.
///
/// # Safety
/// The matrix must be valid.
unsafe fn matmul<T: Element>(x: &[Held<T>], matrix: View, out: &mut [Held<T>], operation: &Operation) {
    let (n, dtype) = (matrix.width / T::WORDS, operation.dtype);
    let k = x.len() * n / out.len().max(1);
    for (block, out) in out.chunks_mut(n.max(1)).enumerate() {
        let x = &x[block * k..][..k];
        // SAFETY: the caller's promise.
        let row = |index: usize| numbers::<T>(unsafe { matrix.words(0, block * k + index) });
        let (groups, rest) = out.as_chunks_mut::<SUMS>();
        for (group, out) in groups.iter_mut().enumerate() {
            *out = dot_products(x, |index| &row(index)[group * SUMS..], dtype);
        }
        for (column, out) in (n - n % SUMS..).zip(rest) {
            [*out] = dot_products(x, |index| &row(index)[column..], dtype);
        }
    }
}

/// `x` times the first `N` columns of some rows.
#[inline(always)]
fn dot_products<'a, T: Element + 'a, const N: usize>(
    x: &[Held<T>],
    row: impl Fn(usize) -> &'a [Held<T>],
    dtype: DType,
) -> [Held<T>; N] {
    let mut sums = [T::default(); N];
    for (index, &Held(factor)) in x.iter().enumerate() {
        for (sum, &Held(weight)) in sums.iter_mut().zip(&row(index)[..N]) {
            *sum = sum.plus_product(factor, weight);
        }
    }
    sums.map(|sum| {
        Held(if dtype.is_integer() { T::from_scalar(dtype.wrap(sum.scalar().integer()).into()) } else { sum })
    })
}
