//! The tensor operations other than products, each over the tensors of a few points.

use fearless_simd::prelude::*;
use wavefold_ir::{Binary, Op, Reduction, Unary};

use super::math;
use super::memory::View;
use super::vectors::{load, store};

/// A running sum in f32 loses accuracy with its length, so this many numbers at a time are added in f64.
const LONGEST_SUM: usize = 512;

/// Fills `out` at `count` points. `arg` gives each of the `arity` arguments. They are flat if each is, like
/// `out`, one row of the same width.
///
/// # Safety
/// The views must be valid for that many points, up to a whole number of vectors in each row, and have the shapes
/// of a verified cell. Nothing else may overlap `out`.
#[inline(always)]
pub(super) unsafe fn apply<S: Simd>(
    simd: S,
    op: &Op,
    (arity, is_flat): (usize, bool),
    arg: impl Fn(usize) -> View,
    out: View,
    count: usize,
) {
    let (zero, one) = (S::f32s::splat(simd, 0.0), S::f32s::splat(simd, 1.0));
    // Each use is a loop of its own, with the function inlined.
    macro_rules! vectors {
        (|$($name:ident = $index:literal),*| $body:expr) => {
            if is_flat {
                $(let $name = arg($index);)*
                let ($(mut $name,)* mut to) = ($(($name.data, $name.point),)* out.data);
                for _ in 0..count {
                    let mut column = 0;
                    while column < out.width {
                        $(let $name = load(simd, $name.0.add(column));)*
                        store::<S>($body, to.add(column));
                        column += S::f32s::LEN;
                    }
                    $($name.0 = $name.0.wrapping_offset($name.1);)*
                    to = to.wrapping_offset(out.point);
                }
            } else {
                let args = [$(arg($index)),*];
                // Out of line, so that it costs the flat loops nothing.
                out_of_line(simd, #[inline(always)] move || {
                    each_vector(simd, args, out, count, #[inline(always)] |[$($name),*]| $body);
                });
            }
        };
    }
    // SAFETY: every loop keeps to the caller's views.
    unsafe {
        let element =
            |view: &View, point, row, column: usize| *view.at(point, row).add(column.min(view.width - 1));
        match *op {
            Op::Constant(value, _) => each_element(out, count, |_, _, _| value.get() as f32),
            Op::Columns(_) => each_element(out, count, |_, _, column| column as f32),
            Op::Unary(Unary::Neg) => vectors!(|x = 0| -x),
            Op::Unary(Unary::Abs) => vectors!(|x = 0| x.abs()),
            Op::Unary(Unary::Sigmoid) => vectors!(|x = 0| math::sigmoid(simd, x)),
            Op::Unary(Unary::Tanh) => vectors!(|x = 0| math::tanh(simd, x)),
            Op::Unary(Unary::Exp) => vectors!(|x = 0| math::exp(simd, x)),
            Op::Unary(Unary::Sqrt) => vectors!(|x = 0| x.sqrt()),
            Op::Unary(Unary::Rsqrt) => vectors!(|x = 0| one / x.sqrt()),
            Op::Unary(Unary::Floor) => vectors!(|x = 0| x.floor()),
            Op::Unary(op @ (Unary::Log | Unary::Expm1 | Unary::Log1p | Unary::Erf)) => {
                let x = arg(0);
                each_element(out, count, move |p, r, c| op.apply(element(&x, p, r, c).into()) as f32);
            }
            Op::Binary(Binary::Add) => vectors!(|a = 0, b = 1| a + b),
            Op::Binary(Binary::Sub) => vectors!(|a = 0, b = 1| a - b),
            Op::Binary(Binary::Mul) => vectors!(|a = 0, b = 1| a * b),
            Op::Binary(Binary::Div) => vectors!(|a = 0, b = 1| a / b),
            Op::Binary(Binary::Max) => vectors!(|a = 0, b = 1| math::max::<S>(a, b)),
            Op::Binary(Binary::Min) => vectors!(|a = 0, b = 1| -math::max::<S>(-a, -b)),
            Op::Binary(Binary::Less) => vectors!(|a = 0, b = 1| a.simd_lt(b).select(one, zero)),
            Op::Binary(Binary::Equal) => vectors!(|a = 0, b = 1| a.simd_eq(b).select(one, zero)),
            Op::Binary(Binary::Pow) => {
                let (a, b) = (arg(0), arg(1));
                each_element(out, count, move |p, r, c| element(&a, p, r, c).powf(element(&b, p, r, c)));
            }
            Op::Select => vectors!(|mask = 0, yes = 1, no = 2| mask.simd_eq(zero).select(no, yes)),
            Op::Rearrange(ref layout) => {
                let from = arg(0);
                each_element(out, count, move |point, row, column| {
                    let position = layout.position(row * out.width + column);
                    element(&from, point, position / from.width, position % from.width)
                });
            }
            Op::Slice { start, width } => {
                let from = arg(0);
                View { data: from.data.wrapping_add(start), width, ..from }.copy_to(out, count);
            }
            Op::Concat => {
                let mut rest = out;
                for part in (0..arity).map(&arg) {
                    part.copy_to(rest, count);
                    rest.data = rest.data.wrapping_add(part.width);
                }
            }
            Op::Reduce(op) => {
                let from = arg(0);
                each_element(out, count, move |point, row, _| {
                    let row = std::slice::from_raw_parts(from.at(point, row), from.width);
                    simd.vectorize(
                        #[inline(always)]
                        || reduce(simd, op, row),
                    )
                });
            }
            Op::MatMul => unreachable!("products have kernels of their own"),
        }
    }
}

#[inline(never)]
fn out_of_line<S: Simd>(simd: S, work: impl FnOnce()) {
    simd.vectorize(work);
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "iterators would be compiled without the vector instructions")]
unsafe fn each_vector<S: Simd, const N: usize>(
    simd: S,
    args: [View; N],
    out: View,
    count: usize,
    function: impl Fn([S::f32s; N]) -> S::f32s,
) {
    for point in 0..count {
        for row in 0..out.rows {
            let (mut from, to) = ([std::ptr::null_mut(); N], out.at(point, row));
            for index in 0..N {
                from[index] = args[index].at(point, row);
            }
            let mut column = 0;
            while column < out.width {
                let mut values = [S::f32s::splat(simd, 0.0); N];
                for index in 0..N {
                    // SAFETY: the caller's rows hold whole vectors.
                    values[index] = unsafe {
                        match args[index].width {
                            1 if N > 1 => S::f32s::splat(simd, *from[index]),
                            _ => load(simd, from[index].add(column)),
                        }
                    };
                }
                // SAFETY: as above.
                unsafe { store::<S>(function(values), to.add(column)) };
                column += S::f32s::LEN;
            }
        }
    }
}

#[inline(never)]
unsafe fn each_element(out: View, count: usize, element: impl Fn(usize, usize, usize) -> f32) {
    for point in 0..count {
        for row in 0..out.rows {
            for column in 0..out.width {
                // SAFETY: an element of the caller's view.
                unsafe { *out.at(point, row).add(column) = element(point, row, column) };
            }
        }
    }
}

#[inline(always)]
fn reduce<S: Simd>(simd: S, op: Reduction, row: &[f32]) -> f32 {
    if op == Reduction::Max {
        return row.iter().fold(f32::NEG_INFINITY, |a, &b| if a > b || a.is_nan() { a } else { b });
    }
    let (mut total, lanes) = (0.0, S::f32s::LEN);
    for part in row.chunks(LONGEST_SUM) {
        let (pairs, mut sums) = (part.chunks_exact(2 * lanes), [S::f32s::splat(simd, 0.0); 2]);
        total += pairs.remainder().iter().map(|&x| f64::from(x)).sum::<f64>();
        for pair in pairs {
            sums[0] += S::f32s::from_slice(simd, &pair[..lanes]);
            sums[1] += S::f32s::from_slice(simd, &pair[lanes..]);
        }
        total += f64::from((sums[0] + sums[1]).reduce_sum());
    }
    total as f32
}
