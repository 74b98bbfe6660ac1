//! The derivative of each tensor operation.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::Backward;
use super::terms::Term;
use crate::program::{Summand, ValueId};
use crate::{Binary, Op, Reduction, Unary};

/// Whether a gradient reaches the argument at this position. None passes through jumps.
pub(super) fn passes_gradient(op: &Op, position: usize) -> bool {
    match op {
        Op::Unary(Unary::Floor | Unary::Detach) | Op::Binary(Binary::Less | Binary::Equal | Binary::Hash) => {
            false
        }
        Op::Select => position > 0,
        _ => true,
    }
}

impl Backward {
    /// Hands the gradient `d` of an operation's result `y` on to its arguments.
    pub(super) fn operation(
        &mut self,
        op: &Op,
        args: &[ValueId],
        y: ValueId,
        d: ValueId,
        guards: &[ValueId],
    ) {
        for (position, &arg) in args.iter().enumerate() {
            if !self.is_active(arg) || !passes_gradient(op, position) {
                continue;
            }
            let (shape, mut guards) = (self.out.shape(arg), guards.to_vec());
            let gradient = match op {
                Op::Constant(..) | Op::Columns(_) => unreachable!("they have no arguments"),
                Op::Unary(op) => self.unary(*op, arg, y, d),
                Op::Binary(op) => self.binary(*op, args, position, y, d),
                Op::Select => {
                    let mask = self.primal(args[0]);
                    let mask = self.out.without_unit_rows(mask);
                    let chosen = if position == 1 { mask } else { self.not(mask) };
                    if self.out.shape(mask).elements() > 1 {
                        self.out.only_where(chosen, d)
                    } else {
                        guards.extend((!guards.contains(&chosen)).then_some(chosen));
                        d
                    }
                }
                Op::Rearrange(layout) => self.out.unarrange(d, layout, &shape),
                Op::MatMul if position == 0 => {
                    let matrix = self.primal(args[1]);
                    let transposed = self.out.transpose(matrix);
                    self.out.apply(Op::MatMul, &[d, transposed])
                }
                Op::MatMul => {
                    let factors = vec![self.primal(args[0]), d];
                    self.add_term(
                        arg,
                        Term { summand: Summand::Outer(shape), levels: Vec::new(), factors, guards },
                    );
                    continue;
                }
                Op::Slice { start, .. } => {
                    self.add_piece(arg, *start, d, &guards);
                    continue;
                }
                Op::Concat => {
                    let start = args[..position].iter().map(|&part| self.out.shape(part).width()).sum();
                    self.out.slice(d, start, shape.width())
                }
                Op::Reduce(Reduction::Sum) => {
                    let ones = self.out.constant(1.0, shape.clone());
                    self.times(d, ones)
                }
                Op::Reduce(Reduction::Max) => self.among_largest(arg, d),
            };
            let gradient = self.out.unbroadcast(gradient, &shape);
            self.contribute(arg, gradient, &guards);
        }
    }

    fn times(&mut self, a: ValueId, b: ValueId) -> ValueId {
        self.out.binary(Binary::Mul, a, b)
    }

    /// `number op x`.
    fn with_number(&mut self, number: f64, op: Binary, x: ValueId) -> ValueId {
        let number = self.out.number(number);
        self.out.binary(op, number, x)
    }

    fn not(&mut self, mask: ValueId) -> ValueId {
        self.with_number(0.0, Binary::Equal, mask)
    }

    fn negated(&mut self, x: ValueId) -> ValueId {
        self.out.apply(Op::Unary(Unary::Neg), &[x])
    }

    fn unary(&mut self, op: Unary, x: ValueId, y: ValueId, d: ValueId) -> ValueId {
        // Asking for a primal is what saves a value, so each rule asks only for the one that it needs.
        let known = match op {
            Unary::Neg => return self.negated(d),
            Unary::Abs | Unary::Log | Unary::Log1p | Unary::Erf => self.primal(x),
            _ => self.primal(y),
        };
        let (how, factor) = match op {
            Unary::Neg | Unary::Floor | Unary::Detach => {
                unreachable!("it has returned, or passes no gradient")
            }
            Unary::Abs => {
                let zero = self.out.number(0.0);
                let [above, below] =
                    [[zero, known], [known, zero]].map(|[a, b]| self.out.binary(Binary::Less, a, b));
                (Binary::Mul, self.out.binary(Binary::Sub, above, below))
            }
            Unary::Sigmoid => {
                let rest = self.with_number(1.0, Binary::Sub, known);
                (Binary::Mul, self.times(known, rest))
            }
            Unary::Tanh => {
                let square = self.times(known, known);
                (Binary::Mul, self.with_number(1.0, Binary::Sub, square))
            }
            Unary::Exp => (Binary::Mul, known),
            Unary::Expm1 => (Binary::Mul, self.with_number(1.0, Binary::Add, known)),
            Unary::Log => (Binary::Div, known),
            Unary::Log1p => (Binary::Div, self.with_number(1.0, Binary::Add, known)),
            Unary::Sqrt => (Binary::Div, self.with_number(2.0, Binary::Mul, known)),
            Unary::Rsqrt => {
                // The cube of `known` underflows for a norm of large inputs, where `d` is as large as they are.
                let (once, half) = (self.times(d, known), self.with_number(-0.5, Binary::Mul, known));
                let twice = self.times(once, known);
                return self.times(twice, half);
            }
            Unary::Erf => {
                let negated = self.negated(known);
                let exponent = self.times(known, negated);
                let bell = self.out.apply(Op::Unary(Unary::Exp), &[exponent]);
                (Binary::Mul, self.with_number(FRAC_2_SQRT_PI, Binary::Mul, bell))
            }
        };
        self.out.binary(how, d, factor)
    }

    fn binary(&mut self, op: Binary, args: &[ValueId], position: usize, y: ValueId, d: ValueId) -> ValueId {
        match (op, position) {
            (Binary::Add, _) | (Binary::Sub, 0) => d,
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
                    let (y, logarithm) = (self.primal(y), self.out.apply(Op::Unary(Unary::Log), &[base]));
                    (self.times(y, logarithm), base)
                };
                let slope = self.out.only_where(unless_zero, slope);
                self.times(d, slope)
            }
            (Binary::Less | Binary::Equal | Binary::Hash, _) => unreachable!("it passes no gradient"),
        }
    }

    /// Shares a row's gradient evenly among its largest elements.
    fn among_largest(&mut self, row: ValueId, d: ValueId) -> ValueId {
        self.exact.insert(row);
        let row = self.primal(row);
        let largest = self.out.apply(Op::Reduce(Reduction::Max), &[row]);
        let is_largest = self.out.binary(Binary::Equal, row, largest);
        let count = self.out.apply(Op::Reduce(Reduction::Sum), &[is_largest]);
        let share = self.out.binary(Binary::Div, d, count);
        self.out.only_where(is_largest, share)
    }
}
