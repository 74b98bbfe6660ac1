//! Tensors that are made from attributes and shapes.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{Affine, DType, Extent, Number};

use crate::call::Call;
use crate::context::Context;
use crate::data::{Data, Frame};
use crate::known::{Known, Numbers};
use crate::size::Size;
use crate::value::Value;

/// More positions than this are counted by the model.
const MOST_FOLDED_POSITIONS: usize = 1 << 12;

pub(super) fn constant(call: &Call) -> Outcome<Value> {
    let name = call.node.output.first().map_or("constant", String::as_str);
    let given = call.node.attribute.iter().find_map(|own| Some((&*own.name, call.attribute(&own.name)?)));
    let (field, attribute) = given.ok_or("it has no value")?;
    call.store(attribute.floats.len() + attribute.ints.len() * DType::I64.words())?;
    let floats = |shape, values: &[f32]| {
        Known::new(shape, DType::F32, Numbers::Fixed(wavefold_ir::Data::F32(values.into())))
    };
    let known = match (field, &attribute.t) {
        ("value", Some(tensor)) => call.read(name, tensor)?,
        ("value_float", _) => floats(Vec::new(), &[attribute.f]),
        ("value_floats", _) => floats(vec![attribute.floats.len()], &attribute.floats),
        ("value_int", _) => Known::integers(vec![attribute.i.into()]).reshaped(Vec::new()),
        ("value_ints", _) => Known::integers(attribute.ints.iter().map(|&value| value.into()).collect()),
        _ => return Err(format!("its `{field}` is not supported")),
    };
    Ok(known.named(name).into())
}

pub(super) fn constant_of_shape(call: &Call) -> Outcome<Value> {
    let value = match call.attribute("value").and_then(|attribute| attribute.t.as_ref()) {
        Some(tensor) => call.read("value", tensor)?,
        None => Known::filled(Vec::new(), Number::new(0.0)),
    };
    if value.count() != 1 {
        return Err("its `value` must have one element".into());
    }
    let shape: Vec<_> =
        call.required_sizes(0, "shape")?.iter().map(Size::dimension).collect::<Outcome<_>>()?;
    call.expanded(&value.reshaped(Vec::new()).into(), &shape)
}

pub(super) fn shape(call: &Call) -> Outcome<Value> {
    let shape = call.input(0)?.shape();
    let rank = shape.len() as i64;
    let place = |given: i64| (if given < 0 { given + rank } else { given }).clamp(0, rank) as usize;
    let (start, end) = (place(call.int_or("start", 0)?), place(call.int_or("end", rank)?));
    Ok(Known::integers(shape[start..end.max(start)].into()).into())
}

pub(super) fn size(call: &Call) -> Outcome<Value> {
    Ok(scalar(Size::product(&call.input(0)?.shape())?))
}

/// The size that a scalar of the data gives, or 0 if that is negative.
pub(super) fn measured(call: &Call, scalar: &Value) -> Outcome<Size> {
    call.measuring.measure(call.whole(&call.cast(scalar, DType::I64)?)?)
}

/// One integer.
pub(super) fn scalar(size: Size) -> Value {
    Known::integers(vec![size]).reshaped(Vec::new()).into()
}

pub(super) fn range(call: &Call) -> Outcome<Value> {
    let [start, limit, delta] = [0, 1, 2].map(|index| call.reshaped(call.input(index)?, &[], None));
    let (start, limit, dtype) = (start?, limit?, call.dtype_of(&[0, 1, 2])?);
    let step = delta?
        .uniform()
        .filter(|step| step.get() != 0.0)
        .ok_or("its `delta` must be a constant other than 0")?;
    let count = match (start.uniform(), limit.uniform()) {
        (Some(start), Some(limit)) if dtype.is_integer() => {
            let [start, limit, step] = [start, limit, step].map(|it| dtype.value_of(it.scalar.integer()));
            let count = ((limit - start) * step.signum() + step.abs() - 1) / step.abs();
            Size::from(count.clamp(0, i64::MAX.into()) as i64)
        }
        (Some(start), Some(limit)) => {
            let round = |number| dtype.computed_as().round(number);
            Size::from(round(round(limit.get() - start.get()) / step.get()).ceil().max(0.0) as i64)
        }
        _ => {
            let step = Size::of_number(step).and_then(|step| step.fixed());
            let step = step.ok_or("its `delta` must be whole where a bound is not a constant")?;
            let span = &call.required_sizes(1, "limit")?[0] - &call.required_sizes(0, "start")?[0];
            let stride = step.saturating_abs();
            (&span.scaled(step.signum()) + (stride - 1)).over(stride)?
        }
    };
    let positions = call.positions(&count, 0, 1)?;
    call.elementwise(&[&positions, &start], dtype, |x| x[0].computed_as(dtype) * step + x[1])
}

/// Nothing is dropped at inference.
pub(super) fn dropout(call: &Call) -> Outcome<Vec<Value>> {
    let is_zero = |index| call.optional(index).map(Value::is_zero);
    if is_zero(2) == Some(false) && is_zero(1) != Some(true) {
        return Err("training mode is not supported".into());
    }
    let x = call.input(0)?;
    let mask = Value::filled(&x.shape(), if call.opset < 10 { x.dtype() } else { DType::Bool }, 1.0);
    Ok(vec![x.clone(), mask])
}

/// The list of the integers below an extent, as the model counts them.
pub(super) fn counted(extent: Extent) -> Outcome<Tensor> {
    raw::reindex(raw::counts(extent)?, vec![extent], Affine::identity(1))
}

impl Context<'_> {
    /// The integers below `count` along one axis of a tensor whose other dimensions are 1.
    pub fn positions(&self, count: &Size, axis: usize, rank: usize) -> Outcome<Value> {
        let positions: Value = match count.length().filter(|&count| count <= MOST_FOLDED_POSITIONS) {
            Some(count) => {
                self.spend(count * DType::I64.words())?;
                Known::integers((0..count).map(|at| Extent::Fixed(at).into()).collect()).into()
            }
            None => {
                let frame = Frame::dense(std::slice::from_ref(count), 1)?;
                Data::new(counted(frame.lists[0])?, frame, DType::I64).into()
            }
        };
        Ok((axis + 1..rank).fold(positions, |value, _| value.unsqueezed(1)).with_rank(rank))
    }

    /// The index of each element along one axis of a value, in a shape that broadcasts with it.
    pub fn positions_in(&self, value: &Value, axis: usize) -> Outcome<Value> {
        self.positions(&value.size(axis), axis, value.rank())
    }
}
