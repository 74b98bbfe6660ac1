//! The types, literals and functions that stand for the IR's dtypes and elementwise operations in `scalars.cuh`.

use wavefold_ir::{Binary, DType, Op, Scalar, Unary};

use super::expr::{Expr, exprs, wf};

/// The type of a number in a register.
pub(crate) fn number_type(dtype: DType) -> Expr {
    match dtype.computed_as() {
        DType::F32 => "float".into(),
        DType::F64 => "double".into(),
        integer => wf(&integer.to_string()),
    }
}

/// The type of a number in memory.
pub(crate) fn held_type(dtype: DType) -> Expr {
    let number = number_type(dtype);
    if dtype.computed_as().bytes() == dtype.held_as().bytes() {
        number
    } else {
        wf("Held").of(exprs![number])
    }
}

/// The type of a pointer to those.
pub(crate) fn pointer(dtype: DType) -> &'static str {
    const_pointer(dtype).trim_start_matches("const ")
}

/// The same for memory that is only read.
pub(crate) fn const_pointer(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::F16 | DType::Bf16 | DType::F32 => "const float*",
        DType::F64 => "const double*",
        DType::I64 => "const wf::i64*",
        DType::U64 => "const wf::u64*",
        DType::I32 => "const wf::Held<wf::i32>*",
        DType::U32 => "const wf::Held<wf::u32>*",
        DType::I16 => "const wf::Held<wf::i16>*",
        DType::U16 => "const wf::Held<wf::u16>*",
        DType::I8 => "const wf::Held<wf::i8>*",
        DType::U8 => "const wf::Held<wf::u8>*",
    }
}

/// A number that converts to [`number_type`] without loss. Overloads need that conversion spelt out.
pub(crate) fn literal(scalar: Scalar, dtype: DType) -> Expr {
    let (float, integer) = (scalar.float(), scalar.integer());
    match dtype.computed_as() {
        DType::F32 => Expr::Float(float as f32),
        DType::F64 if float.is_normal() || float == 0.0 => Expr::Name(format!("{float:?}")),
        DType::F64 => Expr::from("__longlong_as_double").call(exprs![integer]),
        DType::U64 => Expr::Name(format!("{}ull", integer as u64)),
        // C++ has no literal for it.
        _ if integer == i64::MIN => wf("lowest").of(exprs![wf("i64")]).call(Vec::new()),
        _ => integer.into(),
    }
}

/// The function for a `Unary`, `Binary`, `Select` or `Cast`. It takes single numbers, or `Lanes`.
pub(crate) fn function(op: &Op) -> Expr {
    match op {
        Op::Cast(to @ (DType::Bool | DType::F16 | DType::Bf16)) => wf(&format!("to_{to}")),
        Op::Cast(to) => wf("cast").of(exprs![number_type(*to)]),
        Op::Unary(Unary::Round) => wf("round_to_even"),
        Op::Binary(Binary::And | Binary::Or | Binary::Xor) => wf(&format!("bit_{op}")),
        Op::Binary(Binary::ShiftLeft) => wf("shift_left"),
        Op::Binary(Binary::ShiftRight) => wf("shift_right"),
        _ => wf(&op.name()),
    }
}
