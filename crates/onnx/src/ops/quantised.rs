//! Quantised operators. Their integers are multiplied as floats, so constant weights are converted at import.

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{Binary, DType, Data, Unary};

use super::{convolution, products, recurrent};
use crate::call::Call;
use crate::known::{Known, Numbers};
use crate::size::show;
use crate::stored::dtype_numbered;
use crate::term::Term;
use crate::value::Value;

/// The nearest step of an integer dtype, as a float.
fn quantised(x: Term, scale: Term, zero: Term, dtype: DType) -> Term {
    let [least, most] =
        [-1.0, 1.0].map(|sign| Term::from(sign * f64::INFINITY).computed_as(dtype).cast(DType::F32));
    let steps = ((x / scale).unary(Unary::Round) + zero.computed_as(DType::F32)).max(least).min(most);
    // As a cast would.
    steps.equals(steps).select(steps, 0.0)
}

/// The same for whole values, as numbers of that dtype.
fn quantised_all(call: &Call, x: &Value, scale: &Value, zero: &Value, dtype: DType) -> Outcome<Value> {
    let zero = call.twin(zero).unwrap_or_else(|| zero.clone());
    let floats = call.elementwise(&[x, scale, &zero], DType::F32, |x| quantised(x[0], x[1], x[2], dtype))?;
    call.with_twin(floats, dtype)
}

/// `x` less its zero point and times its scale, in a float dtype. Both broadcast with it.
fn dequantised(call: &Call, x: &Value, zero: Option<Value>, scale: Option<Value>) -> Outcome<Value> {
    if !x.dtype().is_integer() {
        return Err(format!("it needs quantised integers, but has {}", x.dtype()));
    }
    let zero = zero.unwrap_or(Value::scalar(x.dtype(), 0.0));
    let scale = scale.unwrap_or(Value::scalar(DType::F32, 1.0));
    if let Some(weights) = folded(call, x, &zero, &scale)? {
        return Ok(weights.into());
    }
    let [floats, zero] = [x, &zero].map(|integers| call.twin(integers).unwrap_or_else(|| integers.clone()));
    let result = call.elementwise(&[&floats, &zero, &scale], scale.dtype(), |x| {
        (x[0].computed_as(DType::F32) - x[1].computed_as(DType::F32)) * x[2]
    })?;
    call.expect_shape("what its scale and zero point give", &result, &x.shape()).map(|()| result)
}

/// The same for constants, many times faster than folding a formula element by element.
fn folded(call: &Call, x: &Value, zero: &Value, scale: &Value) -> Outcome<Option<Known>> {
    let Some(known) = x.as_known().filter(|known| known.count() > 0) else { return Ok(None) };
    let Numbers::Fixed(Data::I64(integers)) = &*known.numbers else { return Ok(None) };
    if scale.dtype() != DType::F32 || call.broadcast(&[x.shape(), zero.shape(), scale.shape()])? != x.shape()
    {
        return Ok(None);
    }
    call.spend(known.count())?;
    let mut floats = Vec::from_iter(integers.iter().map(|&integer| integer as f32));
    let subtract: fn(f32, f32) -> f32 = |x, zero| x - zero;
    for (operand, apply) in [(zero, subtract), (scale, |x, scale| x * scale)] {
        if let Some(number) = operand.uniform().map(|number| number.get() as f32) {
            floats.iter_mut().for_each(|x| *x = apply(*x, number));
            continue;
        }
        let Some(operand) = operand.as_known().filter(|it| !it.needs_sizes()) else { return Ok(None) };
        let layout = operand.broadcast_layout(&known.shape);
        for (index, x) in floats.iter_mut().enumerate() {
            *x = apply(*x, operand.number(layout.position(index)).expect("it needs no sizes").get() as f32);
        }
    }
    Ok(Some(
        Known::new(known.shape.clone(), DType::F32, Numbers::Fixed(Data::F32(floats))).named(&known.name),
    ))
}

/// A scale or a zero point, in a shape that broadcasts with `x`. A vector of them lies along an axis.
fn along(call: &Call, index: usize, x: &Value, axis: usize) -> Option<Value> {
    let value = call.optional(index)?.clone();
    let behind = if value.rank() == 1 { x.rank().saturating_sub(axis + 1) } else { 0 };
    Some((0..behind).fold(value, |value, _| value.unsqueezed(1)))
}

/// The scale and the zero point of a QuantizeLinear or a DequantizeLinear.
fn parameters(call: &Call) -> Outcome<(Value, Option<Value>)> {
    let (x, scale) = (call.input(0)?, call.input(1)?);
    if call.flag("block_size")? || scale.rank() > 1 {
        return Err("quantisation in blocks is not supported".into());
    }
    if scale.shape().iter().all(|size| size.is(1)) {
        let single = |value: &Value| call.reshaped(value, &[], None);
        return Ok((single(scale)?, call.optional(2).map(single).transpose()?));
    }
    let axis = call.axis_or(1, x.rank())?;
    Ok((along(call, 1, x, axis).expect("it has a scale"), along(call, 2, x, axis)))
}

/// The attribute `output_dtype`, in which 0 stands for none.
fn output_dtype(call: &Call) -> Outcome<Option<DType>> {
    call.int("output_dtype")?.filter(|&code| code != 0).map(dtype_numbered).transpose()
}

pub(super) fn quantise(call: &Call) -> Outcome<Value> {
    let (scale, zero) = parameters(call)?;
    let zero = zero.unwrap_or(Value::scalar(output_dtype(call)?.unwrap_or(DType::U8), 0.0));
    let dtype = zero.dtype();
    if !dtype.is_integer() || dtype.bytes() > 2 {
        return Err(format!("it cannot quantise to {dtype}"));
    }
    quantised_all(call, call.input(0)?, &scale, &zero, dtype)
}

pub(super) fn dequantise(call: &Call) -> Outcome<Value> {
    let (scale, zero) = parameters(call)?;
    let dtype = output_dtype(call)?.unwrap_or(scale.dtype());
    call.cast(&dequantised(call, call.input(0)?, zero, Some(scale))?, dtype)
}

/// Bytes that span the input's range and 0, with their scale and zero point.
pub(super) fn quantise_dynamically(call: &Call) -> Outcome<Vec<Value>> {
    let x = call.input(0)?;
    // Whole rows are combined first, in the order in which they lie.
    let lists = x.as_data().map(|data| data.frame.list_axes()).unwrap_or_default();
    let extreme = |op| {
        let row = lists.iter().try_rfold(x.clone(), |x, &axis| call.reduced(&x, &[axis], op))?;
        let extreme = call.reshaped(&call.reduced(&row, &Vec::from_iter(0..x.rank()), op)?, &[], None)?;
        call.mapped(&extreme, |extreme| extreme.binary(op, 0.0.into()))
    };
    let (least, most) = (extreme(Binary::Min)?, extreme(Binary::Max)?);
    let scale =
        call.zipped(&least, &most, |least, most| least.equals(most).select(1.0, (most - least) / 255.0))?;
    let (below, origin) = (call.mapped(&least, |least| -least)?, Value::scalar(DType::U8, 0.0));
    let zero = quantised_all(call, &below, &scale, &origin, DType::U8)?;
    Ok(vec![quantised_all(call, x, &scale, &zero, DType::U8)?, scale, zero])
}

pub(super) fn matmul_integer(call: &Call) -> Outcome<Value> {
    let (a, b) = (call.input(0)?, call.input(1)?);
    let left = dequantised(call, a, along(call, 2, a, a.rank().saturating_sub(2)), None)?;
    let right = dequantised(call, b, call.optional(3).cloned(), None)?;
    call.with_twin(products::matmul(&call.with_inputs(vec![Some(left), Some(right)]))?, DType::I32)
}

pub(super) fn conv_integer(call: &Call) -> Outcome<Value> {
    let (x, w) = (call.input(0)?, call.input(1)?);
    let signal = dequantised(call, x, call.optional(2).cloned(), None)?;
    let filter = dequantised(call, w, along(call, 3, w, 0), None)?;
    call.with_twin(convolution::conv(&call.with_inputs(vec![Some(signal), Some(filter)]))?, DType::I32)
}

/// ONNX Runtime's DynamicQuantizeMatMul, whose left side stays as exact as it is, and its MatMulIntegerToFloat.
pub(super) fn matmul_to_float(call: &Call) -> Outcome<Value> {
    let given = |index: usize| call.optional(index).cloned();
    let (a, b) = (call.input(0)?, call.input(1)?);
    let (left, right, bias) = match &*call.node.op_type {
        "DynamicQuantizeMatMul" => (a.clone(), dequantised(call, b, given(3), given(2))?, given(4)),
        _ => (dequantised(call, a, given(4), given(2))?, dequantised(call, b, given(5), given(3))?, given(6)),
    };
    let product = products::matmul(&call.with_inputs(vec![Some(left), Some(right)]))?;
    bias.map_or(Ok(product.clone()), |bias| call.zipped(&product, &bias, |product, bias| product + bias))
}

/// ONNX Runtime's DynamicQuantizeLSTM, as an LSTM on floats. Its matrices are stored transposed.
pub(super) fn lstm(call: &Call) -> Outcome<Vec<Value>> {
    let mut inputs = Vec::from_iter((0..8).map(|index| call.optional(index).cloned()));
    for (index, scale, zero) in [(1, 8, 9), (2, 10, 11)] {
        let matrix = call.input(index)?;
        if matrix.rank() != 3 {
            return Err(format!(
                "its input {index} has shape {}, but must have rank 3",
                show(&matrix.shape())
            ));
        }
        // One for each direction, or for each of its columns too.
        let spread = |index| -> Outcome<Option<Value>> {
            let value = call.input(index)?.clone().with_rank(1);
            Ok(Some((value.rank()..3).fold(value, |value, _| value.unsqueezed(1))))
        };
        let floats = dequantised(call, matrix, spread(zero)?, spread(scale)?)?;
        inputs[index] = Some(call.transposed(&floats, &[0, 2, 1])?);
    }
    recurrent::recurrent(&call.with_inputs(inputs))
}
