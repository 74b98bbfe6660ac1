//! Arithmetic, comparisons, logic and casts. On shapes they keep run-time sizes as symbols.

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{Binary, DType, Number};

use crate::call::Call;
use crate::size::Size;
use crate::stored::dtype_numbered;
use crate::term::Term;
use crate::value::{Value, common_dtype};

type Formula = fn(&[Term]) -> Term;
/// None where the result is not a function of sizes, so that the model has to compute it.
type OnSizes = fn(&[Size]) -> Option<Size>;

pub(super) struct Arithmetic {
    /// None for any number of inputs.
    arity: Option<usize>,
    formula: Formula,
    on_sizes: OnSizes,
    is_test: bool,
}

pub(super) fn find(name: &str) -> Option<Arithmetic> {
    let of = |arity, formula, on_sizes| Arithmetic { arity: Some(arity), formula, on_sizes, is_test: false };
    let test = |arity, formula, on_sizes| Arithmetic { is_test: true, ..of(arity, formula, on_sizes) };
    let many = |formula, on_sizes| Arithmetic { arity: None, ..of(0, formula, on_sizes) };
    let never: OnSizes = |_| None;
    Some(match name {
        "Add" => of(2, |x| x[0] + x[1], |n| (&n[0] + &n[1]).bounded().ok()),
        "Sub" => of(2, |x| x[0] - x[1], |n| (&n[0] - &n[1]).bounded().ok()),
        "Mul" => of(2, |x| x[0] * x[1], |n| n[0].times(&n[1]).ok()),
        "Div" => of(2, |x| x[0] / x[1], |n| quotient(&n[0], &n[1])),
        "Mod" => of(2, |x| x[0].modulo(x[1]), |n| remainder(&n[0], &n[1])),
        "Pow" => of(2, |x| power(x[0], x[1]), never),
        "Neg" => of(1, |x| -x[0], |n| Some(n[0].scaled(-1))),
        "Abs" => of(1, |x| x[0].abs(), |n| n[0].max(&n[0].scaled(-1)).ok()),
        "PRelu" => of(2, |x| x[0].less(0.0).select(x[0] * x[1], x[0]), never),
        "Where" => {
            of(3, |x| x[0].select(x[1], x[2]), |n| Some(n[if n[0].fixed()? != 0 { 1 } else { 2 }].clone()))
        }
        "Sum" => many(sum, |n| n[1..].iter().try_fold(n[0].clone(), |a, b| (&a + b).bounded().ok())),
        "Mean" => many(|x| sum(x) / x.len() as f64, never),
        "Max" => many(
            |x| x[1..].iter().fold(x[0], |a, &b| a.max(b)),
            |n| n[1..].iter().try_fold(n[0].clone(), |a, b| a.max(b).ok()),
        ),
        "Min" => many(
            |x| x[1..].iter().fold(x[0], |a, &b| a.min(b)),
            |n| n[1..].iter().try_fold(n[0].clone(), |a, b| a.min(b).ok()),
        ),
        "BitwiseAnd" => of(2, |x| x[0].binary(Binary::And, x[1]), never),
        "BitwiseOr" => of(2, |x| x[0].binary(Binary::Or, x[1]), never),
        "BitwiseXor" => of(2, |x| x[0].binary(Binary::Xor, x[1]), never),
        "BitwiseNot" => of(1, |x| x[0].complement(), never),
        "Equal" => test(2, |x| x[0].equals(x[1]), |n| are_equal(&n[0], &n[1])),
        "Less" => test(2, |x| x[0].less(x[1]), |n| is_at_least(&n[1], &(&n[0] + 1))),
        "Greater" => test(2, |x| x[0].greater(x[1]), |n| is_at_least(&n[0], &(&n[1] + 1))),
        "LessOrEqual" => test(2, |x| x[0].at_most(x[1]), |n| is_at_least(&n[1], &n[0])),
        "GreaterOrEqual" => test(2, |x| x[1].at_most(x[0]), |n| is_at_least(&n[0], &n[1])),
        "IsNaN" => test(1, |x| x[0].is_nan(), never),
        "Not" => test(1, |x| x[0].equals(0.0), never),
        "And" => test(2, |x| x[0].select(x[1], 0.0), never),
        "Or" => test(2, |x| x[0].select(1.0, x[1]), never),
        "Xor" => test(2, |x| x[0].equals(x[1]).equals(0.0), never),
        _ => return None,
    })
}

fn sum(terms: &[Term]) -> Term {
    terms[1..].iter().fold(terms[0], |sum, &term| sum + term)
}

/// The exponent may have another dtype, and neither side is rounded to suit the other.
fn power(base: Term, exponent: Term) -> Term {
    let own = base.dtype();
    let is_held =
        |number: Number| Term::from(number).computed_as(own).cast(number.dtype).number() == Some(number);
    let dtype = match exponent.dtype() {
        other if other.computed_as() == own.computed_as() => own,
        other if other.is_integer() && own.is_integer() => DType::I64,
        _ if own.is_float() && exponent.number().is_some_and(is_held) => own,
        _ => DType::F64,
    };
    base.computed_as(dtype).pow(exponent.computed_as(dtype))
}

/// Rounded towards zero. A call in which a dividend of sizes is negative is refused.
fn quotient(a: &Size, b: &Size) -> Option<Size> {
    match b.fixed() {
        Some(by @ 1..) if a.exactly_over(b).is_none() => {
            let sign = if a.is_at_most(0) { -1 } else { 1 };
            a.scaled(sign).require_at_least(&(1 - by).into()).ok()?;
            Some(a.scaled(sign).over(by).ok()?.scaled(sign))
        }
        _ => a.exactly_over(b),
    }
}

/// With the sign of the divisor.
fn remainder(a: &Size, b: &Size) -> Option<Size> {
    let by = b.fixed().filter(|&by| by > 0)?;
    let reduced = a.reduced(by);
    (&reduced - &reduced.over(by).ok()?.scaled(by)).bounded().ok()
}

fn is_at_least(a: &Size, b: &Size) -> Option<Size> {
    let margin = a - b;
    (margin.is_at_least(0) || margin.is_at_most(-1)).then(|| i64::from(margin.is_at_least(0)).into())
}

fn are_equal(a: &Size, b: &Size) -> Option<Size> {
    let gap = a - b;
    (gap.is(0) || gap.is_at_least(1) || gap.is_at_most(-1)).then(|| i64::from(gap.is(0)).into())
}

pub(super) fn arithmetic(call: &Call) -> Outcome<Value> {
    let name = &*call.node.op_type;
    let Arithmetic { arity, mut formula, mut on_sizes, is_test } = find(name).ok_or("it is not supported")?;
    let inputs = call.inputs_from(0)?;
    if let Some(arity) = arity.filter(|&arity| arity != inputs.len()) {
        return Err(format!("it takes {arity} inputs, but has {}", inputs.len()));
    }
    let dtype = match name {
        "Where" => common_dtype(&inputs[1..])?,
        "Pow" => inputs[0].dtype(),
        _ => common_dtype(&inputs)?,
    };
    match name {
        "Div" if dtype.is_float() => on_sizes = |n| n[1].fixed().and_then(|_| n[0].exactly_over(&n[1])),
        "Mod" if call.flag("fmod")? => {
            formula = |x| x[0].fmod(x[1]);
            on_sizes = |_| None;
        }
        _ => {}
    }
    let dtype = if is_test { DType::Bool } else { dtype };
    let result = call.symbolic(&Vec::from_iter(&inputs), dtype, formula, on_sizes)?;
    call.note_size_test(name, &inputs, &result);
    if name == "Add" {
        call.note_sum(&inputs, &result)?;
    }
    Ok(result)
}

pub(super) fn bit_shift(call: &Call) -> Outcome<Value> {
    let op = match call.text_or("direction", "")? {
        "LEFT" => Binary::ShiftLeft,
        "RIGHT" => Binary::ShiftRight,
        other => return Err(format!("its `direction` must be LEFT or RIGHT, but is `{other}`")),
    };
    call.elementwise(&[call.input(0)?, call.input(1)?], call.dtype_of(&[0, 1])?, |x| x[0].binary(op, x[1]))
}

pub(super) fn is_infinite(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let detects = |name| call.int_or(name, 1).map(|flag| flag != 0 && x.dtype().is_float());
    let sides = [detects("detect_negative")?, detects("detect_positive")?];
    call.elementwise(&[x], DType::Bool, |x| match sides {
        [true, true] => x[0].abs().equals(f64::INFINITY),
        [true, false] => x[0].equals(f64::NEG_INFINITY),
        [false, true] => x[0].equals(f64::INFINITY),
        [false, false] => 0.0.into(),
    })
}

pub(super) fn clip(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    // A missing bound is the end of the finite numbers.
    let largest = match x.dtype() {
        DType::F16 => half::f16::MAX.to_f64(),
        DType::Bf16 => half::bf16::MAX.to_f64(),
        DType::F32 => f32::MAX.into(),
        DType::F64 => f64::MAX,
        _ => f64::INFINITY,
    };
    let bound = |index: usize, name, default: f64| match call.optional(index) {
        Some(bound) if !bound.is_empty() => call.dtype_of(&[0, index]).map(|_| bound.clone()),
        _ => Ok(Value::scalar(x.dtype(), call.float(name)?.unwrap_or(default))),
    };
    let (low, high) = (bound(1, "min", -largest)?, bound(2, "max", largest)?);
    call.elementwise(&[x, &low, &high], x.dtype(), |x| x[0].max(x[1]).min(x[2]))
}

pub(super) fn cast(call: &Call) -> Outcome<Value> {
    let dtype = call.int("to")?.map_or_else(|| call.input(1).map(Value::dtype), dtype_numbered)?;
    call.cast(call.input(0)?, dtype)
}
