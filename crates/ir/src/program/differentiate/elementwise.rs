//! The derivative of each function of one or two elements.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::Backward;
use crate::program::ValueId;
use crate::{Binary, Op, Unary};

impl Backward {
    pub(super) fn times(&mut self, a: ValueId, b: ValueId) -> ValueId {
        self.out.binary(Binary::Mul, a, b)
    }

    /// `number op x`.
    fn with_number(&mut self, number: f64, op: Binary, x: ValueId) -> ValueId {
        let number = self.out.number(number);
        self.out.binary(op, number, x)
    }

    pub(super) fn not(&mut self, mask: ValueId) -> ValueId {
        self.with_number(0.0, Binary::Equal, mask)
    }

    fn function(&mut self, op: Unary, x: ValueId) -> ValueId {
        self.out.apply(Op::Unary(op), &[x])
    }

    fn negated(&mut self, x: ValueId) -> ValueId {
        self.function(Unary::Neg, x)
    }

    /// `1 - x²`, without cancelling near 1.
    fn one_less_square(&mut self, x: ValueId) -> ValueId {
        let [below, above] = [Binary::Sub, Binary::Add].map(|op| self.with_number(1.0, op, x));
        self.times(below, above)
    }

    fn one_plus_square(&mut self, x: ValueId) -> ValueId {
        let square = self.times(x, x);
        self.with_number(1.0, Binary::Add, square)
    }

    /// `scale * exp(-x²)`.
    fn bell(&mut self, scale: f64, x: ValueId) -> ValueId {
        let negated = self.negated(x);
        let exponent = self.times(x, negated);
        let bell = self.function(Unary::Exp, exponent);
        self.with_number(scale, Binary::Mul, bell)
    }

    pub(super) fn unary(&mut self, op: Unary, x: ValueId, y: ValueId, d: ValueId) -> ValueId {
        use Unary::*;
        // Asking for a primal is what saves a value, so each rule asks only for the one that it needs.
        let known = match op {
            Neg => return self.negated(d),
            Sigmoid | Tanh | Exp | Expm1 | Sqrt | Rsqrt | Tan | Erfinv => self.primal(y),
            _ => self.primal(x),
        };
        let (how, factor) = match op {
            Neg | Floor | Round | Trigamma | Detach => unreachable!("it has returned, or passes no gradient"),
            Abs => {
                let zero = self.out.number(0.0);
                let [above, below] =
                    [[zero, known], [known, zero]].map(|[a, b]| self.out.binary(Binary::Less, a, b));
                (Binary::Mul, self.out.binary(Binary::Sub, above, below))
            }
            Sigmoid => {
                let rest = self.with_number(1.0, Binary::Sub, known);
                (Binary::Mul, self.times(known, rest))
            }
            Tanh => {
                let square = self.times(known, known);
                (Binary::Mul, self.with_number(1.0, Binary::Sub, square))
            }
            Exp => (Binary::Mul, known),
            Expm1 => (Binary::Mul, self.with_number(1.0, Binary::Add, known)),
            Log => (Binary::Div, known),
            Log1p => (Binary::Div, self.with_number(1.0, Binary::Add, known)),
            Sqrt => (Binary::Div, self.with_number(2.0, Binary::Mul, known)),
            Rsqrt => {
                // The cube of `known` underflows for a norm of large inputs, where `d` is as large as they are.
                let (once, half) = (self.times(d, known), self.with_number(-0.5, Binary::Mul, known));
                let twice = self.times(once, known);
                return self.times(twice, half);
            }
            Erf => (Binary::Mul, self.bell(FRAC_2_SQRT_PI, known)),
            Erfc => (Binary::Mul, self.bell(-FRAC_2_SQRT_PI, known)),
            Erfinv => (Binary::Div, self.bell(FRAC_2_SQRT_PI, known)),
            Sin => (Binary::Mul, self.function(Cos, known)),
            Cos => {
                let sine = self.function(Sin, known);
                (Binary::Mul, self.negated(sine))
            }
            Tan => (Binary::Mul, self.one_plus_square(known)),
            Asin | Acos => {
                let rest = self.one_less_square(known);
                let slope = self.function(Rsqrt, rest);
                (Binary::Mul, if op == Asin { slope } else { self.negated(slope) })
            }
            Atan => (Binary::Div, self.one_plus_square(known)),
            Sinh => (Binary::Mul, self.function(Cosh, known)),
            Cosh => (Binary::Mul, self.function(Sinh, known)),
            Asinh => {
                let sum = self.one_plus_square(known);
                (Binary::Mul, self.function(Rsqrt, sum))
            }
            Acosh => {
                let [below, above] = [-1.0, 1.0].map(|number| self.with_number(number, Binary::Add, known));
                let product = self.times(below, above);
                (Binary::Mul, self.function(Rsqrt, product))
            }
            Atanh => (Binary::Div, self.one_less_square(known)),
            Lgamma => (Binary::Mul, self.function(Digamma, known)),
            Digamma => (Binary::Mul, self.function(Trigamma, known)),
        };
        self.out.binary(how, d, factor)
    }

    pub(super) fn binary(
        &mut self,
        op: Binary,
        args: &[ValueId],
        position: usize,
        y: ValueId,
        d: ValueId,
    ) -> ValueId {
        match (op, position) {
            (Binary::Add, _) | (Binary::Sub | Binary::Fmod, 0) => d,
            (Binary::Sub, _) => self.negated(d),
            (Binary::Mul, _) => {
                let other = self.primal(args[1 - position]);
                self.times(d, other)
            }
            (Binary::Div, _) => {
                let divisor = self.primal(args[1]);
                let share = self.out.binary(Binary::Div, d, divisor);
                if position == 0 {
                    return share;
                }
                let (y, share) = (self.primal(y), self.negated(share));
                self.times(share, y)
            }
            // A tie goes to the second argument, so that `relu` has no slope at 0.
            (Binary::Max | Binary::Min, _) => {
                let [a, b] =
                    [0, 1].map(|side| self.primal(args[if op == Binary::Max { 1 - side } else { side }]));
                let is_first = self.out.binary(Binary::Less, a, b);
                let chosen = if position == 0 { is_first } else { self.not(is_first) };
                self.out.only_where(chosen, d)
            }
            (Binary::Pow, _) => {
                let [base, exponent] = [0, 1].map(|side| self.primal(args[side]));
                let (slope, unless_zero) = if position == 0 {
                    let lower = self.with_number(-1.0, Binary::Add, exponent);
                    let power = self.out.binary(Binary::Pow, base, lower);
                    (self.times(exponent, power), exponent)
                } else {
                    let (y, logarithm) = (self.primal(y), self.function(Unary::Log, base));
                    (self.times(y, logarithm), base)
                };
                let slope = self.out.only_where(unless_zero, slope);
                self.times(d, slope)
            }
            (Binary::Fmod, _) => {
                let [a, b, y] = [args[0], args[1], y].map(|value| self.primal(value));
                let removed = self.out.binary(Binary::Sub, y, a);
                let times = self.out.binary(Binary::Div, removed, b);
                let times = self.function(Unary::Round, times);
                self.times(d, times)
            }
            (Binary::Atan2, _) => {
                let [a, b] = [0, 1].map(|side| self.primal(args[side]));
                let [first, second] = [a, b].map(|side| self.times(side, side));
                let square = self.out.binary(Binary::Add, first, second);
                let other = if position == 0 { b } else { self.negated(a) };
                let slope = self.out.binary(Binary::Div, other, square);
                let slope = self.out.only_where(square, slope);
                self.times(d, slope)
            }
            (Binary::CopySign, _) => {
                let [a, y] = [args[0], y].map(|value| self.primal(value));
                let [before, after] = [a, y].map(|value| self.with_number(1.0, Binary::CopySign, value));
                let slope = self.times(before, after);
                let slope = self.out.only_where(a, slope);
                self.times(d, slope)
            }
            _ => unreachable!("`{op:?}` passes no gradient"),
        }
    }
}
