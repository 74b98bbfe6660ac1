//! Kernels that are written for one number: those with integers or f64, and the functions of f32 that need its bits.

use wavefold_ir::{Binary, DType, Op, Reduction, Unary};

use super::lanes::Level;
use super::loops::{Bits, Function, Map, Reduce};
use super::{RowKernel, functions};

/// The kernel of an operation whose last argument has this dtype, if it has one.
pub(super) fn kernel<L: Level>(op: &Op, dtype: DType) -> Option<RowKernel> {
    macro_rules! function {
        ($first:ty, $rest:ty => $out:ty, |$($arg:ident),+; $bits:pat_param| $body:expr $(, $more:item)*) => {
            struct This;
            impl Function for This {
                type First = $first;
                type Rest = $rest;
                type Out = $out;
                const ARITY: usize = [$(stringify!($arg)),+].len();

                #[inline(always)]
                fn apply(($($arg,)+ ..): ($first, $rest, $rest), $bits: Bits) -> $out {
                    $body
                }

                $(#[inline(always)] $more)*
            }
        };
    }
    macro_rules! map {
        ($first:ty => $($function:tt)+) => { map!($first, $first => $($function)+) };
        ($($function:tt)+) => {{
            function!($($function)+);
            L::run::<Map<This>>
        }};
    }
    macro_rules! reduce {
        ($number:ty, $($function:tt)+) => {{
            function!($number, $number => $number, $($function)+);
            L::run::<Reduce<This>>
        }};
    }
    macro_rules! wave {
        ($name:ident) => {
            map!(f32 => f32, |a; _| functions::$name(a),
                fn is_exception(a: f32, _: f32) -> bool { functions::is_far(a) },
                fn exception(a: f32, _: f32) -> f32 { f64::from(a).$name() as f32 }
            )
        };
    }
    let is_signed_order = dtype != DType::U64;
    Some(match (dtype.held_as(), op) {
        // Only bits are moved, so f64 is an integer here.
        (DType::I64 | DType::F64, Op::Select) => {
            map!(f32, i64 => i64, |mask, yes, no; _| if mask != 0.0 { yes } else { no })
        }

        (DType::I64, Op::Unary(Unary::Neg)) => map!(i64 => i64, |a; bits| bits.wrap(a.wrapping_neg())),
        (DType::I64, Op::Binary(op)) => match op {
            Binary::Add => map!(i64 => i64, |a, b; bits| bits.wrap(a.wrapping_add(b))),
            Binary::Sub => map!(i64 => i64, |a, b; bits| bits.wrap(a.wrapping_sub(b))),
            Binary::Mul => map!(i64 => i64, |a, b; bits| bits.wrap(a.wrapping_mul(b))),
            Binary::Max => map!(i64 => i64, |a, b; bits| if bits.less(a, b) { b } else { a }),
            Binary::Min => map!(i64 => i64, |a, b; bits| if bits.less(a, b) { a } else { b }),
            Binary::Less => map!(i64 => f32, |a, b; bits| truth(bits.less(a, b))),
            Binary::Equal => map!(i64 => f32, |a, b; _| truth(a == b)),
            Binary::And => map!(i64 => i64, |a, b; _| a & b),
            Binary::Or => map!(i64 => i64, |a, b; _| a | b),
            Binary::Xor => map!(i64 => i64, |a, b; _| a ^ b),
            Binary::ShiftLeft => {
                map!(i64 => i64, |a, b; bits| if (b as u64) < 64 { bits.wrap(a << b) } else { 0 })
            }
            Binary::ShiftRight if is_signed_order => map!(i64 => i64, |a, b; _| a >> (b as u64).min(63)),
            Binary::ShiftRight => {
                map!(i64 => i64, |a, b; _| if (b as u64) < 64 { (a as u64 >> b) as i64 } else { 0 })
            }
            Binary::Div if is_signed_order => {
                map!(i64 => i64, |a, b; bits| if b == 0 { 0 } else { bits.wrap(a.wrapping_div(b)) })
            }
            Binary::Fmod if is_signed_order => map!(i64 => i64, |a, b; _| a.checked_rem(b).unwrap_or(0)),
            Binary::Hash => {
                map!(i64 => i64, |a, b; _| functions::hash(a, b))
            }
            _ => return None,
        },
        (DType::I64, Op::Reduce(Reduction::Sum)) => reduce!(i64, |a, b; bits| bits.wrap(a.wrapping_add(b))),
        (DType::I64, Op::Reduce(Reduction::Max)) => {
            reduce!(i64, |a, b; bits| if bits.less(a, b) { b } else { a })
        }
        (DType::I64, Op::Cast(to)) => match to {
            DType::Bool => map!(i64 => f32, |a; _| truth(a != 0)),
            DType::F32 if is_signed_order => map!(i64 => f32, |a; _| a as f32),
            DType::F64 if is_signed_order => map!(i64 => f64, |a; _| a as f64),
            _ if to.is_integer() => map!(i64 => i64, |a; bits| bits.wrap(a)),
            _ => return None,
        },

        (DType::F64, Op::Unary(Unary::Neg)) => map!(f64 => f64, |a; _| -a),
        (DType::F64, Op::Unary(Unary::Sqrt)) => map!(f64 => f64, |a; _| a.sqrt()),
        (DType::F64, Op::Binary(op)) => match op {
            Binary::Add => map!(f64 => f64, |a, b; _| a + b),
            Binary::Sub => map!(f64 => f64, |a, b; _| a - b),
            Binary::Mul => map!(f64 => f64, |a, b; _| a * b),
            Binary::Div => map!(f64 => f64, |a, b; _| a / b),
            Binary::Less => map!(f64 => f32, |a, b; _| truth(a < b)),
            Binary::Equal => map!(f64 => f32, |a, b; _| truth(a == b)),
            _ => return None,
        },
        (DType::F64, Op::Reduce(Reduction::Sum)) => reduce!(f64, |a, b; _| a + b),
        (DType::F64, Op::Reduce(Reduction::Max)) => {
            reduce!(f64, |a, b; _| if a > b || a.is_nan() { a } else { b })
        }
        (DType::F64, Op::Cast(DType::F32)) => map!(f64 => f32, |a; _| a as f32),

        (DType::F32, Op::Unary(Unary::Log)) => map!(f32 => f32, |a; _| functions::log(a)),
        (DType::F32, Op::Unary(Unary::Log1p)) => map!(f32 => f32, |a; _| functions::log1p(a)),
        (DType::F32, Op::Unary(Unary::Expm1)) => map!(f32 => f32, |a; _| functions::expm1(a)),
        (DType::F32, Op::Unary(Unary::Erf)) => map!(f32 => f32, |a; _| functions::erf(a)),
        (DType::F32, Op::Unary(Unary::Erfinv)) => map!(f32 => f32, |a; _| functions::erfinv(a)),
        (DType::F32, Op::Binary(Binary::Pow)) => map!(f32 => f32, |a, b; _| functions::pow(a, b),
            fn is_exception(a: f32, b: f32) -> bool { !functions::is_ordinary_power(a, b) },
            fn exception(a: f32, b: f32) -> f32 { a.powf(b) }
        ),
        (DType::F32, Op::Unary(Unary::Sin)) => wave!(sin),
        (DType::F32, Op::Unary(Unary::Cos)) => wave!(cos),
        (DType::F32, Op::Binary(Binary::Fmod)) => map!(f32 => f32, |a, b; _| functions::fmod(a, b),
            fn is_exception(a: f32, b: f32) -> bool { !functions::has_short_quotient(a, b) },
            fn exception(a: f32, b: f32) -> f32 { a % b }
        ),
        (DType::F32, Op::Cast(to)) => match to {
            DType::Bool => map!(f32 => f32, |a; _| truth(a != 0.0)),
            DType::F32 => map!(f32 => f32, |a; _| a),
            DType::F64 => map!(f32 => f64, |a; _| a.into()),
            DType::F16 => map!(f32 => f32, |a; _| functions::round_to_f16(a)),
            DType::Bf16 => map!(f32 => f32, |a; _| functions::round_to_bf16(a)),
            DType::U64 => return None,
            _ => map!(f32 => i64, |a; bits| bits.wrap(functions::truncate(a))),
        },
        _ => return None,
    })
}

#[inline(always)]
fn truth(holds: bool) -> f32 {
    if holds { 1.0 } else { 0.0 }
}
