//! Kernels that apply a formula to each element of some rows.

use std::marker::PhantomData;

use wavefold_ir::{Binary, Unary};

use super::lanes::{Kernel, Lanes, Level, Pair};
use super::math;
use super::rows::{Row, RowKernel, RowWork};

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
    /// `a`, times `b` where it is negative.
    Leaky,
    /// `a`, or 0 if that is subnormal.
    Flush,
}

impl Formula {
    pub const PRODUCT: Self = Self::Gated { gate: Gate::Plain, adds: false };
    pub const PRODUCT_PLUS: Self = Self::Gated { gate: Gate::Plain, adds: true };
}

/// The activations of the two factors of a product.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Gate {
    Plain,
    Sigmoid,
    Tanh,
    SigmoidTanh,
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
        Formula::Leaky => map!(false, |a, b| a.if_less(V::splat(0.0), a.mul(b), a)),
        Formula::Flush => map!(false, |a| math::flush(a)),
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
        let [a, b, c] = work.repeats;
        // SAFETY: the caller's promise.
        unsafe {
            // In a short loop, testing what repeats would take as long as the formula.
            match [a, b && F::ARITY > 1, c && F::ARITY > 2] {
                repeats if F::IS_LONG => Self::rows::<V>(work, repeats),
                [false, false, false] => Self::rows::<V>(work, [false; 3]),
                [true, false, false] if F::ARITY > 1 => Self::rows::<V>(work, [true, false, false]),
                [false, true, false] => Self::rows::<V>(work, [false, true, false]),
                repeats => Self::rows::<V>(work, repeats),
            }
        }
    }
}

impl<F: Function> Map<F> {
    #[inline(always)]
    unsafe fn rows<V: Level>(work: &RowWork, repeats: [bool; 3]) {
        let &RowWork { args, out, count, width, .. } = work;
        for row in 0..count {
            let (to, mut column) = (out.at(row, 0), 0);
            // SAFETY: it keeps to the caller's rows.
            unsafe {
                let from = [
                    Row::<V>::new(args[0].at(row, 0), repeats[0]),
                    Row::new(args[1].at(row, 0), repeats[1]),
                    Row::new(args[2].at(row, 0), repeats[2]),
                ];
                // Those with wide panels have the registers for four long chains at once.
                while (!F::IS_LONG || V::PANEL >= 4) && column + 4 * V::LEN <= width {
                    let halves = paired(Self::two(&from, column), Self::two(&from, column + 2 * V::LEN));
                    F::apply(halves).store(to.add(column));
                    column += 4 * V::LEN;
                }
                while F::IS_LONG && column + 2 * V::LEN <= width {
                    F::apply(Self::two(&from, column)).store(to.add(column));
                    column += 2 * V::LEN;
                }
                while column + V::LEN <= width {
                    F::apply(Self::one(&from, column)).store(to.add(column));
                    column += V::LEN;
                }
                if column < width {
                    let mut values = [V::splat(0.0); 3];
                    for index in 0..F::ARITY {
                        values[index] = from[index].part(column, width - column);
                    }
                    F::apply(values).store_first(to.add(column), width - column);
                }
            }
        }
    }

    /// A vector of each argument.
    #[inline(always)]
    unsafe fn one<V: Level>(from: &[Row<V>; 3], column: usize) -> [V; 3] {
        let mut values = [V::splat(0.0); 3];
        for index in 0..F::ARITY {
            // SAFETY: the caller's promise.
            values[index] = unsafe { from[index].vector(column) };
        }
        values
    }

    #[inline(always)]
    unsafe fn two<V: Level>(from: &[Row<V>; 3], column: usize) -> [Pair<V>; 3] {
        // SAFETY: the caller's promise.
        unsafe { paired(Self::one(from, column), Self::one(from, column + V::LEN)) }
    }
}

#[inline(always)]
fn paired<V: Lanes>(a: [V; 3], b: [V; 3]) -> [Pair<V>; 3] {
    [Pair([a[0], b[0]]), Pair([a[1], b[1]]), Pair([a[2], b[2]])]
}

#[cfg(test)]
mod tests {
    use wavefold_ir::DType;

    use super::super::{Rows, Vectors};
    use super::*;
    use crate::memory::LINE;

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
            (Formula::Leaky, each(&|i| if a[i] < 0.0 { a[i] * b[i] } else { a[i] })),
            (gated(Gate::Plain, true), each(&|i| a[i] * b[i] + c[i])),
            (gated(Gate::Sigmoid, false), each(&|i| sigmoid(a[i]) * b[i])),
            (gated(Gate::Tanh, true), each(&|i| a[i].tanh() * b[i] + c[i])),
            (gated(Gate::SigmoidTanh, true), each(&|i| sigmoid(a[i]) * b[i].tanh() + c[i])),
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
                    repeats: [false; 3],
                    out: of(&mut out),
                    count: 1,
                    width: WIDTH,
                    dtype: DType::F32,
                };
                // SAFETY: the rows are so wide.
                unsafe { (vectors.row_kernel)(*formula).unwrap()(&work) };
                let is_near = |(&found, exact): (&f32, &f64)| {
                    (f64::from(found) - exact).abs() < 1e-6 || found.is_nan() && exact.is_nan()
                };
                assert!(out.iter().zip(expected).all(is_near), "case {index} with {vectors:?}");
                assert_eq!(out[WIDTH..], [0.0; 3], "case {index} with {vectors:?}");
            }
        }
    }
}
