//! Kernels over the rows of a tile: elementwise formulas and reductions.

use std::marker::PhantomData;

use wavefold_ir::{Binary, DType, Reduction, Unary};

use super::lanes::{Kernel, Lanes, Level, Pair};
use super::{Rows, math};
use crate::memory::LINE;

/// A running sum in f32 loses accuracy with its length, so this many numbers at a time are added in f64.
const LONGEST_SUM: usize = 512;

/// What a kernel computes from its arguments `a`, `b` and `c`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Formula {
    Unary(Unary),
    Binary(Binary),
    Select,
    /// A product of `a` and `b`, one or both after an activation, plus `c` if `adds`.
    Gated {
        gate: Gate,
        adds: bool,
    },
    /// `a`, or 0 if that is subnormal.
    Flush,
    /// A whole vector of the first number of `a`.
    Spread,
    Reduce(Reduction),
    /// The sum of `a * b` along each row.
    Dot,
}

/// The activations of the two factors of a product.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Gate {
    Plain,
    Sigmoid,
    Tanh,
    SigmoidTanh,
}

/// Needs every row that is named to be valid up to a whole number of vectors, and nothing else to overlap `out`. It
/// stores its rows in order, so the last vector of one may spill into the next.
pub(crate) type RowKernel = unsafe fn(&RowWork);

pub(crate) struct RowWork {
    pub args: [Rows; 3],
    /// 1 for an argument that is a whole row, and 0 for one that repeats along it: a vector, or for a typed kernel a number.
    pub steps: [u8; 3],
    pub out: Rows,
    pub count: usize,
    /// The numbers in a row of the arguments.
    pub width: usize,
    /// For a kernel on integers, the dtype that it works in or casts to.
    pub dtype: DType,
}

/// A function of each element.
trait Function {
    const ARITY: usize;
    /// Whether it is so long a chain of instructions that the processor cannot see the next one by itself.
    const IS_LONG: bool;

    fn apply<V: Lanes>(args: [V; 3]) -> V;
}

/// The kernel of a formula, unless it is computed an element at a time.
pub(super) fn kernel<L: Level>(formula: Formula) -> Option<RowKernel> {
    macro_rules! map {
        ($is_long:literal, |$($arg:ident),+| $body:expr) => {{
            struct This;
            impl Function for This {
                const ARITY: usize = [$(stringify!($arg)),+].len();
                const IS_LONG: bool = $is_long;

                #[inline(always)]
                fn apply<V: Lanes>([$($arg,)+ ..]: [V; 3]) -> V {
                    $body
                }
            }
            L::run::<Map<This>>
        }};
    }
    // A product of two factors that are given by an expression, with or without an addend.
    macro_rules! gated {
        ($adds:ident, $is_long:literal, |$a:ident, $b:ident| $factors:expr) => {
            match $adds {
                false => map!($is_long, |$a, $b| {
                    let (first, second) = $factors;
                    first.mul(second)
                }),
                true => map!($is_long, |$a, $b, c| {
                    let (first, second) = $factors;
                    first.mul_add(second, c)
                }),
            }
        };
    }
    Some(match formula {
        Formula::Unary(Unary::Neg) => map!(false, |a| math::neg(a)),
        Formula::Unary(Unary::Abs) => map!(false, |a| a.copysign(V::splat(1.0))),
        Formula::Unary(Unary::Sigmoid) => map!(true, |a| quotient(math::sigmoid(a))),
        Formula::Unary(Unary::Tanh) => map!(true, |a| quotient(math::tanh(a))),
        Formula::Unary(Unary::Exp) => map!(true, |a| math::exp(a)),
        Formula::Unary(Unary::Sqrt) => map!(false, |a| a.sqrt()),
        Formula::Unary(Unary::Rsqrt) => map!(false, |a| V::splat(1.0).div(a.sqrt())),
        Formula::Unary(Unary::Floor) => map!(false, |a| a.floor()),
        Formula::Unary(Unary::Round) => map!(false, |a| math::round(a)),
        Formula::Binary(Binary::CopySign) => map!(false, |a, b| a.copysign(b)),
        Formula::Binary(Binary::Add) => map!(false, |a, b| a.add(b)),
        Formula::Binary(Binary::Sub) => map!(false, |a, b| a.sub(b)),
        Formula::Binary(Binary::Mul) => map!(false, |a, b| a.mul(b)),
        Formula::Binary(Binary::Div) => map!(false, |a, b| a.div(b)),
        Formula::Binary(Binary::Max) => map!(false, |a, b| math::max(a, b)),
        Formula::Binary(Binary::Min) => map!(false, |a, b| math::min(a, b)),
        Formula::Binary(Binary::Less) => map!(false, |a, b| a.if_less(b, V::splat(1.0), V::splat(0.0))),
        Formula::Binary(Binary::Equal) => map!(false, |a, b| a.if_equal(b, V::splat(1.0), V::splat(0.0))),
        Formula::Unary(_) | Formula::Binary(_) => return None,
        Formula::Select => map!(false, |mask, yes, no| mask.if_equal(V::splat(0.0), no, yes)),
        Formula::Gated { gate: Gate::Plain, adds } => gated!(adds, false, |a, b| (a, b)),
        Formula::Gated { gate: Gate::Sigmoid, adds } => {
            gated!(adds, true, |a, b| (quotient(math::sigmoid(a)), b))
        }
        Formula::Gated { gate: Gate::Tanh, adds } => gated!(adds, true, |a, b| (quotient(math::tanh(a)), b)),
        Formula::Gated { gate: Gate::SigmoidTanh, adds } => gated!(adds, true, |a, b| {
            let (a, b) = (math::sigmoid(a), math::tanh(b));
            (a.0.div(a.1.mul(b.1)), b.0)
        }),
        Formula::Flush => map!(false, |a| math::flush(a)),
        Formula::Spread => L::run::<Spread>,
        Formula::Reduce(Reduction::Sum) => L::run::<Sum<false>>,
        Formula::Dot => L::run::<Sum<true>>,
        Formula::Reduce(Reduction::Max) => L::run::<Largest>,
    })
}

#[inline(always)]
fn quotient<V: Lanes>((numerator, denominator): math::Ratio<V>) -> V {
    numerator.div(denominator)
}

struct Map<F>(PhantomData<F>);

impl<F: Function> Kernel for Map<F> {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        let &RowWork { args, steps, out, count, width, .. } = work;
        for row in 0..count {
            let (mut from, to) =
                ([args[0].at(row, 0), args[1].at(row, 0), args[2].at(row, 0)], out.at(row, 0));
            let mut column = 0;
            // SAFETY: the caller's rows hold whole vectors.
            unsafe {
                // Those with wide panels have the registers for four vectors at once.
                while F::IS_LONG && V::PANEL >= 4 && column + 3 * V::LEN < width {
                    let first = paired(next::<V, F>(&mut from, steps), next::<V, F>(&mut from, steps));
                    let second = paired(next::<V, F>(&mut from, steps), next::<V, F>(&mut from, steps));
                    F::apply(paired(first, second)).store(to.add(column));
                    column += 4 * V::LEN;
                }
                while F::IS_LONG && column + V::LEN < width {
                    F::apply(paired(next::<V, F>(&mut from, steps), next::<V, F>(&mut from, steps)))
                        .store(to.add(column));
                    column += 2 * V::LEN;
                }
                while column < width {
                    F::apply(next::<V, F>(&mut from, steps)).store(to.add(column));
                    column += V::LEN;
                }
            }
        }
    }
}

#[inline(always)]
fn paired<V: Lanes>(a: [V; 3], b: [V; 3]) -> [Pair<V>; 3] {
    [Pair([a[0], b[0]]), Pair([a[1], b[1]]), Pair([a[2], b[2]])]
}

/// Loads a vector of each argument, and moves on by `steps` vectors.
#[inline(always)]
unsafe fn next<V: Lanes, F: Function>(from: &mut [*mut f32; 3], steps: [u8; 3]) -> [V; 3] {
    let mut values = [V::splat(0.0); 3];
    for index in 0..F::ARITY {
        // SAFETY: the caller's promise.
        values[index] = unsafe { V::load(from[index]) };
        from[index] = from[index].wrapping_add(usize::from(steps[index]) * V::LEN);
    }
    values
}

struct Spread;

impl Kernel for Spread {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        for row in 0..work.count {
            // SAFETY: the caller's rows hold whole vectors.
            unsafe { V::splat(*work.args[0].at(row, 0)).store(work.out.at(row, 0)) };
        }
    }
}

/// The lanes of a vector, combined in pairs.
#[inline(always)]
fn across<V: Lanes>(vector: V, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; LINE];
    // SAFETY: no register is longer than a cache line.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    for half in [8, 4, 2, 1] {
        for lane in 0..if half < V::LEN { half } else { 0 } {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

struct Sum<const OF_PRODUCTS: bool>;

impl<const OF_PRODUCTS: bool> Kernel for Sum<OF_PRODUCTS> {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        let whole = work.width - work.width % Pair::<V>::LEN;
        for row in 0..work.count {
            let (a, b, mut total) = (work.args[0].at(row, 0), work.args[1].at(row, 0), 0.0);
            let mut column = 0;
            // SAFETY: it keeps to the caller's rows.
            unsafe {
                while column < whole {
                    let (end, mut sums) = (whole.min(column + LONGEST_SUM), Pair::<V>::splat(0.0));
                    while column < end {
                        let x = Pair::load(a.add(column));
                        sums = if OF_PRODUCTS {
                            x.mul_add(Pair::load(b.add(column)), sums)
                        } else {
                            sums.add(x)
                        };
                        column += Pair::<V>::LEN;
                    }
                    total += f64::from(across(sums.0[0].add(sums.0[1]), |a, b| a + b));
                }
                for column in whole..work.width {
                    total += f64::from(*a.add(column) * if OF_PRODUCTS { *b.add(column) } else { 1.0 });
                }
                V::splat(total as f32).store(work.out.at(row, 0));
            }
        }
    }
}

struct Largest;

impl Kernel for Largest {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        let larger = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
        for row in 0..work.count {
            // SAFETY: it keeps to the caller's rows.
            unsafe {
                let vectors =
                    std::slice::from_raw_parts(work.args[0].at(row, 0), work.width).chunks_exact(V::LEN);
                let (rest, mut most) = (vectors.remainder(), V::splat(f32::NEG_INFINITY));
                for vector in vectors {
                    most = math::max(most, V::load(vector.as_ptr()));
                }
                V::splat(rest.iter().copied().fold(across(most, larger), larger)).store(work.out.at(row, 0));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Vectors;
    use super::*;

    #[test]
    fn every_level_agrees_with_the_definitions() {
        const WIDTH: usize = 7 * LINE - 3;
        let (sigmoid, gated) = (|x| Unary::Sigmoid.apply(x), |gate, adds| Formula::Gated { gate, adds });
        let mut rows =
            [3, 5, 7].map(|seed| Vec::from_iter((0..7 * LINE).map(|at| (at * seed % 23) as f32 / 4.0 - 2.0)));
        let [a, b, c] = rows.each_ref().map(|row| Vec::from_iter(row[..WIDTH].iter().map(|&x| f64::from(x))));
        let each = |function: &dyn Fn(usize) -> f64| Vec::from_iter((0..WIDTH).map(function));
        let mut cases = vec![
            (Formula::Select, each(&|i| if a[i] == 0.0 { c[i] } else { b[i] })),
            (gated(Gate::Plain, true), each(&|i| a[i] * b[i] + c[i])),
            (gated(Gate::Sigmoid, false), each(&|i| sigmoid(a[i]) * b[i])),
            (gated(Gate::Tanh, true), each(&|i| a[i].tanh() * b[i] + c[i])),
            (gated(Gate::SigmoidTanh, true), each(&|i| sigmoid(a[i]) * b[i].tanh() + c[i])),
            (Formula::Dot, vec![each(&|i| a[i] * b[i]).iter().sum()]),
            (Formula::Reduce(Reduction::Sum), vec![a.iter().sum()]),
            (Formula::Reduce(Reduction::Max), vec![a.iter().copied().fold(f64::MIN, f64::max)]),
        ];
        let unary = [Unary::Neg, Unary::Abs, Unary::Floor, Unary::Round, Unary::Sqrt];
        cases.extend(unary.map(|op| (Formula::Unary(op), each(&|i| op.apply(a[i])))));
        let binary = [Binary::Sub, Binary::Max, Binary::Min, Binary::Less, Binary::Equal, Binary::CopySign];
        cases.extend(binary.map(|op| (Formula::Binary(op), each(&|i| op.apply(a[i], b[i])))));

        let of = |row: &mut Vec<f32>| Rows { data: row.as_mut_ptr(), stride: 0 };
        for vectors in Vectors::all() {
            for (index, (formula, expected)) in cases.iter().enumerate() {
                let mut out = vec![0.0; 7 * LINE];
                let work = RowWork {
                    args: rows.each_mut().map(of),
                    steps: [1; 3],
                    out: of(&mut out),
                    count: 1,
                    width: WIDTH,
                    dtype: DType::F32,
                };
                // SAFETY: each row holds whole vectors.
                unsafe { (vectors.row_kernel)(*formula).unwrap()(&work) };
                let is_near = |(&found, exact): (&f32, &f64)| {
                    (f64::from(found) - exact).abs() < 1e-6 || found.is_nan() && exact.is_nan()
                };
                assert!(out.iter().zip(expected).all(is_near), "case {index} with {vectors:?}");
            }
        }
    }
}
