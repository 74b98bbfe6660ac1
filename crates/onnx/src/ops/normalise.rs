//! Softmax and the normalisations, written with reductions so that they work along any axes.

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{Binary, Extent};

use crate::call::Call;
use crate::stored::dtype_numbered;
use crate::term::Term;
use crate::value::Value;

pub(super) fn softmax(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    // Before opset 13, all the axes from this one on count as one.
    let axes = match call.opset {
        ..13 => Vec::from_iter(call.axis_or(1, x.rank())?..x.rank()),
        _ => vec![call.axis_or(-1, x.rank())?],
    };
    let shifted = call.zipped(x, &call.reduced(x, &axes, Binary::Max)?, |x, top| x - top)?;
    let powers = call.mapped(&shifted, Term::exp)?;
    let sum = |terms: &Value| call.reduced(terms, &axes, Binary::Add);
    if call.node.op_type == "Softmax" {
        return call.zipped(&powers, &sum(&powers)?, |power, sum| power / sum);
    }
    // The largest powers are 1, and would swallow tiny ones. So they are counted apart.
    let tops = call.mapped(&shifted, |x| x.equals(0.0))?;
    let rest = sum(&call.zipped(&powers, &tops, |power, top| power - top)?)?;
    let log = call.zipped(&rest, &sum(&tops)?, |rest, tops| (rest + (tops - 1.0)).log1p())?;
    call.zipped(&shifted, &log, |x, log| x - log)
}

/// `x` over the root of its mean square, and the inverse of that root.
fn scaled(call: &Call, x: &Value, axes: &[usize]) -> Outcome<[Value; 2]> {
    scaled_with(call, x, axes, call.float_or("epsilon", 1e-5)?)
}

pub(super) fn scaled_with(call: &Call, x: &Value, axes: &[usize], epsilon: f64) -> Outcome<[Value; 2]> {
    let square = call.mean(&call.mapped(x, |x| x * x)?, axes)?;
    let inverse = call.mapped(&square, |square| (square + epsilon).rsqrt())?;
    Ok([call.zipped(x, &inverse, |x, inverse| x * inverse)?, inverse])
}

/// `x` with a mean of 0 and a variance of 1, its mean, and the inverse of its deviation.
fn standardised(call: &Call, x: &Value, axes: &[usize]) -> Outcome<[Value; 3]> {
    let mean = call.mean(x, axes)?;
    let [result, inverse] = scaled(call, &call.zipped(x, &mean, |x, mean| x - mean)?, axes)?;
    Ok([result, mean, inverse])
}

pub(super) fn affine(call: &Call, x: &Value, scale: &Value, bias: Option<&Value>) -> Outcome<Value> {
    let result =
        call.elementwise(&[x, scale, bias.unwrap_or(&Value::scalar(x.dtype(), 0.0))], x.dtype(), |x| {
            x[0] * x[1] + x[2]
        })?;
    call.expect_shape("the scaled result", &result, &x.shape()).map(|()| result)
}

pub(super) fn layer(call: &Call) -> Outcome<Vec<Value>> {
    let x = call.input(0)?;
    let [result, mean, inverse] =
        standardised(call, x, &Vec::from_iter(call.axis_or(-1, x.rank())?..x.rank()))?;
    let stashed = dtype_numbered(call.int_or("stash_type", 1)?)?;
    let statistics = [mean, inverse].into_iter().take(call.node.output.len().saturating_sub(1));
    let result = affine(call, &result, call.input(1)?, call.optional(2));
    [result].into_iter().chain(statistics.map(|value| call.cast(&value, stashed))).collect()
}

pub(super) fn root_mean_square(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let [result, _] = scaled(call, x, &Vec::from_iter(call.axis_or(-1, x.rank())?..x.rank()))?;
    let scale = call.input(1)?;
    affine(call, &call.cast(&result, scale.dtype())?, scale, None)
}

/// An input that lies along axis 1 of `x`, in a shape that broadcasts with it.
fn per_channel(call: &Call, index: usize, x: &Value) -> Outcome<Value> {
    let value = call.input(index)?.clone();
    Ok((value.rank() + 1..x.rank()).fold(value, |value, rank| value.unsqueezed(rank - 1)))
}

pub(super) fn batch(call: &Call) -> Outcome<Value> {
    if call.flag("training_mode")? {
        return Err("training mode is not supported".into());
    }
    let (x, epsilon) = (call.ranked(1)?, call.float_or("epsilon", 1e-5)?);
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|index| per_channel(call, index, x));
    let scale = call.zipped(&scale?, &variance?, |scale, variance| scale * (variance + epsilon).rsqrt())?;
    affine(call, &call.zipped(x, &mean?, |x, mean| x - mean)?, &scale, Some(&bias?))
}

/// InstanceNormalization has a group for each channel.
pub(super) fn group(call: &Call) -> Outcome<Value> {
    let x = call.ranked(2)?;
    let finish = |x: &Value| affine(call, x, &per_channel(call, 1, x)?, Some(&per_channel(call, 2, x)?));
    let within = |x: &Value| standardised(call, x, &Vec::from_iter(2..x.rank())).map(|[result, ..]| result);
    if call.node.op_type == "InstanceNormalization" {
        return finish(&within(x)?);
    }
    let (channels, groups) = (x.length(1)?, call.required_int("num_groups")?);
    let size = usize::try_from(groups)
        .ok()
        .and_then(|groups| channels.checked_div(groups).filter(|size| size * groups == channels));
    let size = size.ok_or_else(|| format!("{groups} groups do not divide {channels} channels"))?;
    let result = within(&call.divided(x, 1, size)?)?;
    // Before opset 21, the scale and the bias are per group.
    match call.opset < 21 && call.input(1)?.shape() != [Extent::Fixed(channels).into()] {
        true => call.flattened(&finish(&result)?, 1..3),
        false => finish(&call.flattened(&result, 1..3)?),
    }
}

pub(super) fn unit_length(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let sum_of = |formula: fn(Term) -> Term| {
        call.reduced(&call.mapped(x, formula)?, &[call.axis_or(-1, x.rank())?], Binary::Add)
    };
    let norm = match call.int_or("p", 2)? {
        1 => sum_of(Term::abs)?,
        2 => call.mapped(&sum_of(|x| x * x)?, Term::sqrt)?,
        other => return Err(format!("its `p` must be 1 or 2, but is {other}")),
    };
    call.zipped(x, &norm, |x, norm| norm.equals(0.0).select(0.0, x / norm))
}
