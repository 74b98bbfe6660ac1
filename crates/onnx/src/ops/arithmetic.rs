//! Arithmetic, comparisons, logic and casts. On shapes they are exact, and keep run-time sizes as symbols.

use wavefold_dsl::raw::Outcome;

use crate::call::Call;
use crate::kind::Kind;
use crate::known::Known;
use crate::limits::MOST_OPERANDS;
use crate::size::Size;
use crate::stored::Element;
use crate::term::Term;
use crate::value::Value;

type Formula = fn(&[Term]) -> Term;
/// None where the result is not a function of sizes, so that the model has to compute it.
type Exact = fn(&[Size]) -> Option<Size>;

pub(super) struct Arithmetic {
    /// None for any number of inputs.
    arity: Option<usize>,
    formula: Formula,
    exact: Exact,
    is_test: bool,
}

pub(super) fn find(name: &str) -> Option<Arithmetic> {
    let of = |arity, formula, exact| Arithmetic { arity: Some(arity), formula, exact, is_test: false };
    let test = |arity, formula, exact| Arithmetic { is_test: true, ..of(arity, formula, exact) };
    let many = |formula, exact| Arithmetic { arity: None, ..of(0, formula, exact) };
    let inexact: Exact = |_| None;
    Some(match name {
        "Add" => of(2, |x| x[0] + x[1], |n| (&n[0] + &n[1]).bounded().ok()),
        "Sub" => of(2, |x| x[0] - x[1], |n| (&n[0] - &n[1]).bounded().ok()),
        "Mul" => of(2, |x| x[0] * x[1], |n| n[0].times(&n[1]).ok()),
        "Div" => of(2, |x| x[0] / x[1], |n| quotient(&n[0], &n[1])),
        "Mod" => of(2, |x| x[0].modulo(x[1]), |n| remainder(&n[0], &n[1])),
        "Pow" => of(2, |x| x[0].pow(x[1]), inexact),
        "Neg" => of(1, |x| -x[0], |n| Some(n[0].scaled(-1))),
        "Abs" => of(1, |x| x[0].abs(), |n| n[0].max(&n[0].scaled(-1)).ok()),
        "PRelu" => of(2, |x| x[0].less(0.0).select(x[0] * x[1], x[0]), inexact),
        "Where" => {
            of(3, |x| x[0].select(x[1], x[2]), |n| Some(n[if n[0].fixed()? != 0 { 1 } else { 2 }].clone()))
        }
        "Sum" => many(sum, inexact),
        "Mean" => many(|x| sum(x) / x.len() as f64, inexact),
        "Max" => many(
            |x| x[1..].iter().fold(x[0], |a, &b| a.max(b)),
            |n| n[1..].iter().try_fold(n[0].clone(), |a, b| a.max(b).ok()),
        ),
        "Min" => many(
            |x| x[1..].iter().fold(x[0], |a, &b| a.min(b)),
            |n| n[1..].iter().try_fold(n[0].clone(), |a, b| a.min(b).ok()),
        ),
        "Equal" => test(2, |x| x[0].equals(x[1]), |n| are_equal(&n[0], &n[1])),
        "Less" => test(2, |x| x[0].less(x[1]), |n| is_at_least(&n[1], &(&n[0] + 1))),
        "Greater" => test(2, |x| x[0].greater(x[1]), |n| is_at_least(&n[0], &(&n[1] + 1))),
        "LessOrEqual" => test(2, |x| x[0].at_most(x[1]), |n| is_at_least(&n[1], &n[0])),
        "GreaterOrEqual" => test(2, |x| x[1].at_most(x[0]), |n| is_at_least(&n[0], &n[1])),
        "IsNaN" => test(1, |x| x[0].is_nan(), inexact),
        "Not" => test(1, |x| x[0].equals(0.0), inexact),
        "And" => test(2, |x| x[0].select(x[1], 0.0), inexact),
        "Or" => test(2, |x| x[0].select(1.0, x[1]), inexact),
        "Xor" => test(2, |x| x[0].equals(x[1]).equals(0.0), inexact),
        _ => return None,
    })
}

fn sum(terms: &[Term]) -> Term {
    terms[1..].iter().fold(terms[0], |sum, &term| sum + term)
}

/// Rounded towards zero. A call in which a dividend of sizes is negative is refused.
fn quotient(a: &Size, b: &Size) -> Option<Size> {
    match (a.fixed(), b.fixed()) {
        (Some(a), Some(b)) => a.checked_div(b).map(Size::from),
        (_, Some(by @ 1..)) if a.exactly_over(b).is_none() => {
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
    let Arithmetic { arity, mut formula, mut exact, is_test } = find(name).ok_or("it is not supported")?;
    let inputs = call.inputs_from(0)?;
    if let Some(arity) = arity.filter(|&arity| arity != inputs.len()) {
        return Err(format!("it takes {arity} inputs, but has {}", inputs.len()));
    }
    let inputs: Vec<_> = inputs.iter().collect();
    let kind = if is_test { Kind::Bool } else { inputs[usize::from(name == "Where")].kind() };
    match (name, kind) {
        ("Div", Kind::Float) => exact = |_| None,
        ("Div", _) => formula = |x| x[0].whole_quotient(x[1]),
        // A power of whole numbers may be computed a little too low.
        ("Pow", Kind::Integer) if inputs[1].kind() == Kind::Integer => {
            formula = |x| {
                let power = x[0].pow(x[1]);
                x[1].less(0.0).select(power.truncated(), (power + 0.5).floor())
            }
        }
        ("Pow", Kind::Integer) => formula = |x| x[0].pow(x[1]).truncated(),
        ("Mod", _) if call.flag("fmod")? => {
            formula = |x| x[0] - x[0].whole_quotient(x[1]) * x[1];
            exact = |_| None;
        }
        _ => {}
    }
    let shape = call.broadcast(&Vec::from_iter(inputs.iter().map(|input| input.shape())))?;
    // Each element of sizes may need a formula of its own.
    let is_small = Size::product(&shape).is_ok_and(|count| count.is_at_most(MOST_OPERANDS as i64));
    let is_exact = |known: &Known| known.as_integers().is_some() && (is_small || !known.needs_sizes());
    if inputs.iter().all(|input| input.as_known().is_some_and(is_exact)) {
        let read = |value: &Value, position: usize| Some(value.as_known()?.as_integers()?[position].clone());
        if let Some(known) = call.folded(&inputs, &shape, Kind::Integer, read, exact)? {
            return Ok(Value::from(known).with_kind(kind));
        }
    }
    call.elementwise(&inputs, kind, formula)
}

pub(super) fn clip(call: &Call) -> Outcome<Value> {
    let bound = |index: usize, name, default| match call.optional(index) {
        Some(bound) if !bound.is_empty() => Ok(bound.clone()),
        _ => call.float_or(name, default).map(Value::scalar),
    };
    let (x, low, high) =
        (call.input(0)?, bound(1, "min", f32::NEG_INFINITY)?, bound(2, "max", f32::INFINITY)?);
    call.elementwise(&[x, &low, &high], x.kind(), |x| x[0].max(x[1]).min(x[2]))
}

/// A float of any width is held as f32, so a cast between two of them does nothing.
pub(super) fn cast(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let element = call.int("to")?.map(Element::numbered).transpose()?;
    let kind = element.map_or_else(|| call.input(1).map(Value::kind), |element| Ok(element.kind()))?;
    let is_whole = x.kind() != Kind::Float || x.as_known().is_some_and(|known| known.as_integers().is_some());
    let whole = |x: Term| if is_whole { x } else { x.truncated() };
    match (kind, element) {
        (Kind::Bool, _) if x.kind() != Kind::Bool => {
            call.elementwise(&[x], kind, |x| x[0].equals(0.0).equals(0.0))
        }
        (
            _,
            Some(
                narrow
                @ (Element::Signed { bytes: bytes @ ..=2 } | Element::Unsigned { bytes: bytes @ ..=2 }),
            ),
        ) if x.kind() != Kind::Bool => {
            let span = f64::from(1 << (8 * bytes));
            let least = if matches!(narrow, Element::Signed { .. }) { -span / 2.0 } else { 0.0 };
            call.elementwise(&[x], kind, |x| (whole(x[0]) - least).modulo(span) + least)
        }
        (Kind::Integer, _) if !is_whole => call.elementwise(&[x], kind, |x| whole(x[0])),
        _ => Ok(x.clone().with_kind(kind)),
    }
}
