//! The adjoint of a matrix step. Its reading and its next state are differentiated together, so that the adjoint loop
//! is again nothing but one step.

use super::Backward;
use crate::program::{Statement, ValueId};
use crate::{MatrixResult, Op};

impl Backward {
    /// Takes the gradients of both results, if a body ends with a matrix step.
    pub(super) fn matrix_step(&mut self, body: &[Statement]) {
        let [
            ..,
            Statement::Tensor { op: Op::Matrix(_, MatrixResult::Reading), result: reading, .. },
            Statement::Tensor { op: Op::Matrix(step, MatrixResult::After), result: after, args },
        ] = body
        else {
            return;
        };
        let mut given: Vec<ValueId> = args.iter().map(|&arg| self.primal(arg)).collect();
        given.extend([*after, *reading].map(|result| self.take_or_zeros(result)));
        for (operand, &arg) in step.operands().into_iter().zip(args) {
            if self.is_active(arg) {
                let gradient = self.out.apply(Op::Matrix(*step, MatrixResult::Gradient(operand)), &given);
                self.contribute(arg, gradient, &[]);
            }
        }
    }
}
