//! Functions of one element, as operators and as the activations of a recurrent node.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use wavefold_dsl::raw::Outcome;
use wavefold_ir::Unary;

use crate::call::Call;
use crate::known::Known;
use crate::term::Term;
use crate::value::Value;

#[derive(Clone, Copy)]
pub(super) struct Function {
    /// Its attributes, with their defaults.
    pub parameters: &'static [(&'static str, f32)],
    pub formula: fn(Term, &[f64]) -> Term,
}

pub(super) fn find(name: &str) -> Option<Function> {
    let plain = |formula| Function { parameters: &[], formula };
    let with = |parameters, formula| Function { parameters, formula };
    Some(match name {
        "Sigmoid" => plain(|x, _| x.sigmoid()),
        "Tanh" => plain(|x, _| x.tanh()),
        "Relu" => plain(|x, _| x.max(0.0)),
        "Exp" => plain(|x, _| x.exp()),
        "Log" => plain(|x, _| x.log()),
        "Sqrt" => plain(|x, _| x.sqrt()),
        "Erf" => plain(|x, _| x.erf()),
        "Reciprocal" => plain(|x, _| 1.0 / x),
        "Floor" => plain(|x, _| x.floor()),
        "Ceil" => plain(|x, _| -(-x).floor()),
        "Round" => plain(|x, _| x.unary(Unary::Round)),
        "Sign" => plain(|x, _| x.greater(0.0).select(1.0, x.less(0.0).select(-1.0, x))),
        "Sin" => plain(|x, _| x.unary(Unary::Sin)),
        "Cos" => plain(|x, _| x.unary(Unary::Cos)),
        "Tan" => plain(|x, _| x.unary(Unary::Tan)),
        "Asin" => plain(|x, _| x.unary(Unary::Asin)),
        "Acos" => plain(|x, _| x.unary(Unary::Acos)),
        "Atan" => plain(|x, _| x.unary(Unary::Atan)),
        "Sinh" => plain(|x, _| x.unary(Unary::Sinh)),
        "Cosh" => plain(|x, _| x.unary(Unary::Cosh)),
        "Asinh" => plain(|x, _| x.unary(Unary::Asinh)),
        "Acosh" => plain(|x, _| x.unary(Unary::Acosh)),
        "Atanh" => plain(|x, _| x.unary(Unary::Atanh)),
        "Softplus" => plain(|x, _| softplus(x)),
        "Softsign" => plain(|x, _| x / (x.abs() + 1.0)),
        "Mish" => plain(|x, _| x * softplus(x).tanh()),
        "HardSwish" => plain(|x, _| x * (x / 6.0 + 0.5).max(0.0).min(1.0)),
        "Gelu" => plain(|x, _| gelu(x)),
        "Swish" => with(&[("alpha", 1.0)], |x, p| x * (x * p[0]).sigmoid()),
        "LeakyRelu" => with(&[("alpha", 0.01)], |x, p| x.less(0.0).select(x * p[0], x)),
        "ThresholdedRelu" => with(&[("alpha", 1.0)], |x, p| x.greater(p[0]).select(x, 0.0)),
        "Elu" => with(&[("alpha", 1.0)], |x, p| elu(x, p[0])),
        "Celu" => {
            with(&[("alpha", 1.0)], |x, p| Term::from(0.0).max(x) + ((x / p[0]).expm1() * p[0]).min(0.0))
        }
        "Selu" => with(&[("alpha", 1.673_263_2), ("gamma", 1.050_701)], |x, p| elu(x, p[0]) * p[1]),
        "HardSigmoid" => with(&[("alpha", 0.2), ("beta", 0.5)], |x, p| (x * p[0] + p[1]).max(0.0).min(1.0)),
        "Affine" => with(&[("alpha", 1.0), ("beta", 0.0)], |x, p| x * p[0] + p[1]),
        "ScaledTanh" => with(&[("alpha", 1.0), ("beta", 1.0)], |x, p| (x * p[1]).tanh() * p[0]),
        "Shrink" => with(&[("lambd", 0.5), ("bias", 0.0)], |x, p| {
            x.less(-p[0]).select(x + p[1], x.greater(p[0]).select(x - p[1], 0.0))
        }),
        _ => return None,
    })
}

/// Here and in the ELUs, `min` and `max` have their sides in the order that gives the right slope at 0.
fn softplus(x: Term) -> Term {
    x.max(0.0) + (-x).min(x).exp().log1p()
}

fn elu(x: Term, alpha: f64) -> Term {
    x.greater(0.0).select(x, Term::from(0.0).min(x).expm1() * alpha)
}

pub(super) fn gelu(x: Term) -> Term {
    x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0)
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which keeps its accuracy far below zero.
pub(super) fn gelu_by_tanh(x: Term) -> Term {
    x * ((x + x * x * x * 0.044715) * (2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)).sigmoid()
}

pub(super) fn activate(call: &Call) -> Outcome<Value> {
    let function = find(&call.node.op_type).ok_or("it is not supported")?;
    let is_whole = call.input(0)?.as_known().is_some_and(Known::needs_sizes);
    if is_whole && matches!(&*call.node.op_type, "Floor" | "Ceil" | "Round") {
        return call.input(0).cloned();
    }
    let parameters = function.parameters.iter().map(|&(name, default)| call.float_or(name, default));
    let parameters: Vec<_> = parameters.collect::<Outcome<_>>()?;
    let formula = match (&*call.node.op_type, call.text_or("approximate", "none")?) {
        ("Gelu", "tanh") => |x: Term, _: &[f64]| gelu_by_tanh(x),
        (_, "none") => function.formula,
        (_, other) => return Err(format!("its approximation `{other}` is unknown")),
    };
    call.mapped(call.input(0)?, |x| formula(x, &parameters))
}
