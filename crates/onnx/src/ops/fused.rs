//! The operators into which ONNX Runtime's optimiser fuses standard ones, taken apart again.

use wavefold_dsl::raw::Outcome;

use super::{activations, convolution, normalise, products};
use crate::call::Call;
use crate::term::Term;
use crate::value::{Value, common_dtype};

/// The sum of a value and those of these inputs that the node has.
fn plus(call: &Call, value: &Value, indices: &[usize]) -> Outcome<Value> {
    indices.iter().filter_map(|&index| call.optional(index)).try_fold(value.clone(), |sum, addend| {
        call.elementwise(&[&sum, addend], common_dtype([&sum, addend])?, |x| x[0] + x[1])
    })
}

/// Applies the node's `activation`. Its parameters are these, and then the defaults.
fn activated(call: &Call, x: &Value, given: &[f64]) -> Outcome<Value> {
    match (call.text_or("activation", "")?, given) {
        ("", _) => Ok(x.clone()),
        ("Clip", &[low, high]) => call.mapped(x, |x| x.max(low).min(high)),
        (name, _) => {
            let function =
                activations::find(name).ok_or_else(|| format!("its activation `{name}` is unknown"))?;
            let defaults =
                function.parameters.iter().skip(given.len()).map(|&(_, default)| f64::from(default));
            let parameters = Vec::from_iter(given.iter().copied().chain(defaults));
            call.mapped(x, |x| (function.formula)(x, &parameters))
        }
    }
}

pub(super) fn conv(call: &Call) -> Outcome<Value> {
    let parameters = Vec::from_iter(call.floats("activation_params")?.iter().copied().map(f64::from));
    activated(call, &plus(call, &convolution::conv(call)?, &[3])?, &parameters)
}

pub(super) fn gemm(call: &Call) -> Outcome<Value> {
    let function = activations::find(call.text_or("activation", "")?);
    let parameters = function.iter().flat_map(|function| function.parameters);
    let parameters = parameters.map(|&(name, default)| call.float_or(&format!("activation_{name}"), default));
    activated(call, &products::gemm(call)?, &parameters.collect::<Outcome<Vec<_>>>()?)
}

pub(super) fn matmul(call: &Call) -> Outcome<Value> {
    let side = |index: usize, name: &str| {
        let mut x = call.input(index)?.clone();
        if let Some(rows) = x.rank().checked_sub(2) {
            if call.flag(&format!("transBatch{name}"))? {
                x = call.with_axis_moved(&x, 0, rows)?;
            }
            if call.flag(&format!("trans{name}"))? {
                x = call.with_axis_moved(&x, rows, rows + 1)?;
            }
        }
        Ok::<_, String>(Some(x))
    };
    let alpha = call.float_or("alpha", 1.0)?;
    call.mapped(&products::matmul(&call.with_inputs(vec![side(0, "A")?, side(1, "B")?]))?, |x| x * alpha)
}

/// Gelu, BiasGelu, FastGelu and QuickGelu.
pub(super) fn gelu(call: &Call) -> Outcome<Value> {
    let alpha = call.float_or("alpha", 1.702)?;
    call.mapped(&plus(call, call.input(0)?, &[1])?, |x: Term| match &*call.node.op_type {
        "FastGelu" => activations::gelu_by_tanh(x),
        "QuickGelu" => x * (x * alpha).sigmoid(),
        _ => activations::gelu(x),
    })
}

/// SkipLayerNormalization, and SkipSimplifiedLayerNormalization, which leaves the mean alone and has no shift.
pub(super) fn skip_norm(call: &Call) -> Outcome<Vec<Value>> {
    let is_centred = call.node.op_type == "SkipLayerNormalization";
    call.input(1)?;
    let sum = plus(call, call.ranked(1)?, &[1, if is_centred { 4 } else { 3 }])?;
    let (axes, epsilon) = ([sum.rank() - 1], call.float_or("epsilon", 1e-12)?);
    let mean = call.mean(&sum, &axes)?;
    let centred = if is_centred { call.zipped(&sum, &mean, |x, mean| x - mean)? } else { sum.clone() };
    let [scaled, inverse] = normalise::scaled_with(call, &centred, &axes, epsilon)?;
    let result = normalise::affine(call, &scaled, call.input(2)?, call.optional(3).filter(|_| is_centred))?;
    Ok(vec![result, mean, inverse, sum])
}
