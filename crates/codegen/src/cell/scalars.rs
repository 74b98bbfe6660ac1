//! Elementwise work on single numbers, for kernels that have no [lanes](super::lanes).

use wavefold_ir::{Binary, DType, Number, Op, Unary};

use super::lanes;
use crate::cuda::{Expr, exprs, function, literal, number_type, wf};
use crate::emit::KernelBuilder;

pub(crate) fn number(number: Number) -> Expr {
    let literal = literal(number.scalar, number.dtype);
    if number.dtype.is_integer() { number_type(number.dtype).call(exprs![literal]) } else { literal }
}

/// A number from memory, in the type that it is computed in.
pub(crate) fn loaded(held: Expr, dtype: DType) -> Expr {
    if dtype.bytes() == dtype.held_as().bytes() { held } else { number_type(dtype).call(exprs![held]) }
}

/// An elementwise operation on single numbers.
pub(crate) fn applied(code: &KernelBuilder, op: &Op, dtype: DType, args: Vec<Expr>) -> Expr {
    let is_fast = dtype == DType::F32 && !code.context.divides_exactly;
    match op {
        Op::Binary(Binary::Div) if is_fast => wf("quotient").call(args),
        // The compiler makes products of the usual constant powers.
        Op::Binary(Binary::Pow) if is_fast && !matches!(args[1], Expr::Float(_)) => wf("fast_pow").call(args),
        // Its error is that of rounding its argument.
        Op::Unary(Unary::Exp) if dtype == DType::F32 => wf("fast_exp").call(args),
        Op::Check(_) => args[0].clone(),
        _ if dtype.is_integer() || *op == Op::Binary(Binary::Div) => function(op).call(args),
        _ => lanes::elementwise(code.context, op, dtype, args),
    }
}

/// The instructions of an operation on one number, and how many of them are special functions.
pub(crate) fn instructions(op: &Op, dtype: DType) -> (f64, f64) {
    let (plain, special) = match op {
        Op::Unary(Unary::Neg | Unary::Abs) => (0.2, 0.0),
        Op::Unary(Unary::Exp | Unary::Rsqrt) => (2.0, 1.0),
        Op::Unary(Unary::Sigmoid) => (4.0, 2.0),
        Op::Unary(Unary::Tanh) => (14.0, 2.0),
        Op::Unary(Unary::Sqrt) | Op::Binary(Binary::Div) => (8.0, 1.0),
        Op::Unary(Unary::Floor | Unary::Round) | Op::Cast(_) => (1.0, 1.0),
        Op::Unary(_) | Op::Binary(Binary::Hash | Binary::Fmod | Binary::Atan2) => (26.0, 1.0),
        Op::Binary(Binary::Pow) => (14.0, 2.0),
        _ => (1.0, 0.0),
    };
    let is_dear = dtype == DType::F64 && special > 0.0;
    (plain * dtype.words() as f64 + if is_dear { 40.0 } else { 0.0 }, special)
}
