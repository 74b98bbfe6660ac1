//! The derivative of each tensor operation.

use std::collections::HashMap;

use super::Backward;
use super::terms::Term;
use crate::program::{GradientRule, Summand, ValueId};
use crate::{Binary, Op, Reduction, Unary};

impl Op {
    /// Whether a gradient reaches the argument at this position. None passes through jumps.
    pub(in crate::program) fn passes_gradient(&self, position: usize) -> bool {
        match self {
            Self::Unary(Unary::Floor | Unary::Round | Unary::Trigamma | Unary::Detach)
            | Self::Binary(Binary::Less | Binary::Equal)
            | Self::ArgSort
            | Self::Check(_) => false,
            Self::Cast(dtype) => dtype.is_float(),
            Self::Binary(Binary::CopySign) | Self::Gather | Self::Scatter { .. } => position == 0,
            Self::CustomGradient { inputs, .. } => (1..=*inputs).contains(&position),
            Self::Select => position > 0,
            _ => true,
        }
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
        if let &Op::CustomGradient { rule, .. } = op {
            return self.by_rule(&self.out.program.gradient_rules[rule].clone(), args, d, guards);
        }
        for (position, &arg) in args.iter().enumerate() {
            if !self.is_active(arg) || !op.passes_gradient(position) {
                continue;
            }
            let (shape, mut guards) = (self.out.shape(arg), guards.to_vec());
            let gradient = match op {
                Op::Constant(..)
                | Op::Columns(_)
                | Op::ArgSort
                | Op::Check(_)
                | Op::CustomGradient { .. } => {
                    unreachable!("no gradient passes through `{op}` here")
                }
                // Only the state before a step, since `matrix_step` has taken the gradients of the others.
                Op::Matrix(..) => d,
                Op::Cast(_) => self.out.converted(d, self.out.ty(arg).dtype),
                &Op::RunningSum { is_reversed } => {
                    self.out.apply(Op::RunningSum { is_reversed: !is_reversed }, &[d])
                }
                Op::Gather => {
                    let index = self.primal(args[1]);
                    self.out.apply(Op::Scatter { how: Reduction::Sum, width: shape.width() }, &[d, index])
                }
                Op::Scatter { how: Reduction::Sum, .. } => {
                    let index = self.primal(args[1]);
                    self.out.apply(Op::Gather, &[d, index])
                }
                &Op::Scatter { how: Reduction::Max, width } => self.among_largest_scattered(args, width, d),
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
                Op::Rearrange(layout) if shape.rows() == 1 && layout.is_part_of_row(&shape) => {
                    let piece = self.out.reshape(d, &shape.with_width(layout.shape().elements()));
                    self.add_piece(arg, layout.start, piece, &guards);
                    continue;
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
                    let ones = self.out.constant_like(d, 1.0, shape.clone());
                    self.times(d, ones)
                }
                Op::Reduce(Reduction::Max) => self.among_largest(arg, d),
            };
            let gradient = self.out.unbroadcast(gradient, &shape);
            self.contribute(arg, gradient, &guards);
        }
    }

    /// Writes the user's rule, as far as the inputs that need a gradient use it.
    fn by_rule(&mut self, rule: &GradientRule, args: &[ValueId], d: ValueId, guards: &[ValueId]) {
        let pairs = args[1..].iter().copied().zip(rule.gradients.iter().copied());
        let (inputs, gradients): (Vec<_>, Vec<_>) = pairs.filter(|&(input, _)| self.is_active(input)).unzip();
        let (body, needed) = rule.needed_for(&gradients);
        let mut names = HashMap::from([(rule.cotangent, d)]);
        for (parameter, &arg) in rule.parameters.iter().zip(args).filter(|(it, _)| needed.contains(it)) {
            names.insert(*parameter, self.primal(arg));
        }
        self.out.copy(&body, &mut names).into_iter().for_each(|statement| self.out.push(statement));
        for (input, gradient) in inputs.into_iter().zip(gradients) {
            let gradient = self.out.converted(names[&gradient], self.out.ty(input).dtype);
            self.contribute(input, gradient, guards);
        }
    }

    /// The same as [`among_largest`](Self::among_largest), for the elements that meet in each column of a scatter.
    fn among_largest_scattered(&mut self, args: &[ValueId], width: usize, d: ValueId) -> ValueId {
        self.exact.insert(args[0]);
        let [values, index] = [0, 1].map(|at| self.primal(args[at]));
        let largest = self.out.apply(Op::Scatter { how: Reduction::Max, width }, &[values, index]);
        let largest = self.out.apply(Op::Gather, &[largest, index]);
        let is_largest = self.out.binary(Binary::Equal, values, largest);
        let count = self.out.apply(Op::Scatter { how: Reduction::Sum, width }, &[is_largest, index]);
        let share = self.out.binary(Binary::Div, d, count);
        let share = self.out.apply(Op::Gather, &[share, index]);
        self.out.only_where(is_largest, share)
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
