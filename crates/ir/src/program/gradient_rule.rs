//! Gradients that the user has written, which take the place of an operation's derivative.

use std::collections::BTreeSet;

use super::{Statement, ValueId};
use crate::{Binary, Op, Reduction, Unary};

/// The backward half of an [`Op::CustomGradient`]: a body that names no value from outside.
#[derive(Clone, Debug)]
pub struct GradientRule {
    /// Its name for each of the operation's arguments.
    pub parameters: Vec<ValueId>,
    /// Its name for the gradient of the operation's result.
    pub cotangent: ValueId,
    /// What it computes.
    pub body: Vec<Statement>,
    /// The gradient of each of the operation's inputs.
    pub gradients: Vec<ValueId>,
}

impl GradientRule {
    /// Whether applying it to a sum of cotangents gives the sum of its results for each, as a clipped gradient does not.
    pub(super) fn is_linear(&self) -> bool {
        let (mut linear, mut zeros) = (BTreeSet::from([self.cotangent]), BTreeSet::new());
        for statement in &self.body {
            let Statement::Tensor { result, op, args } = statement else { return false };
            if matches!(op, Op::Constant(number, _) if number.get() == 0.0) {
                zeros.insert(*result);
            }
            let varies = |at: usize| linear.contains(&args[at]);
            let all_vary =
                |args: &[ValueId]| args.iter().all(|arg| linear.contains(arg) || zeros.contains(arg));
            let keeps_linear = match op {
                _ if !(0..args.len()).any(varies) => continue,
                Op::Unary(Unary::Neg | Unary::Detach)
                | Op::Rearrange(_)
                | Op::Slice { .. }
                | Op::Reduce(Reduction::Sum)
                | Op::RunningSum { .. } => true,
                Op::Cast(dtype) => dtype.is_float(),
                Op::Binary(Binary::Add | Binary::Sub) | Op::Concat => all_vary(args),
                Op::Binary(Binary::Mul) | Op::MatMul => varies(0) != varies(1),
                Op::Binary(Binary::Div) | Op::Gather | Op::Scatter { how: Reduction::Sum, .. } => !varies(1),
                Op::Select => !varies(0) && all_vary(&args[1..]),
                _ => false,
            };
            if !keeps_linear {
                return false;
            }
            linear.insert(*result);
        }
        self.gradients.iter().all(|gradient| linear.contains(gradient) || zeros.contains(gradient))
    }

    /// Its checks and the statements that some values of its body need, and all the values that those name.
    pub(super) fn needed_for(&self, wanted: &[ValueId]) -> (Vec<Statement>, BTreeSet<ValueId>) {
        let (mut statements, mut needed) = (Vec::new(), BTreeSet::from_iter(wanted.iter().copied()));
        for statement in self.body.iter().rev() {
            if has_check(statement) || statement.results().iter().any(|result| needed.contains(result)) {
                needed.extend(statement.uses());
                statements.push(statement.clone());
            }
        }
        statements.reverse();
        (statements, needed)
    }
}

fn has_check(statement: &Statement) -> bool {
    match statement {
        Statement::Tensor { op, .. } => matches!(op, Op::Check(_)),
        Statement::Loop(looped) => looped.body.iter().any(has_check),
        _ => false,
    }
}
