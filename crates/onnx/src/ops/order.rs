//! The operators that compare positions or find them.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{Binary, DType};

use super::constants::scalar;
use super::reduce::kept;
use crate::call::{self, Call};
use crate::size::Size;
use crate::term::Term;
use crate::value::Value;

pub(super) fn arg_extreme(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let axis = call.axis_or(0, x.rank())?;
    x.size(axis).require_at_least(&1.into())?;
    let best =
        call.reduced(x, &[axis], if call.node.op_type == "ArgMax" { Binary::Max } else { Binary::Min })?;
    let (op, never) =
        if call.flag("select_last_index")? { (Binary::Max, -1.0) } else { (Binary::Min, f64::INFINITY) };
    let places = call.elementwise(&[x, &best, &call.positions_in(x, axis)?], DType::I64, |x| {
        x[0].is_nan().select(1.0, x[0].equals(x[1])).select(x[2], never)
    })?;
    kept(call, call.reduced(&places, &[axis], op)?, vec![axis])
}

pub(super) fn top_k(call: &Call) -> Outcome<Vec<Value>> {
    let x = call.input(0)?;
    let axis = call.axis_or(-1, x.rank())?;
    let count = match call.optional(1).map(|_| call.required_sizes(1, "K")).transpose()?.as_deref() {
        None => call.required_int("k")?.into(),
        Some([count]) => count.clone(),
        Some(_) => return Err("its `K` must be one integer".into()),
    };
    let count = count.dimension()?;
    x.size(axis).require_at_least(&count)?;
    // The wanted elements have the largest keys. NaN counts as the largest, so that every element has a rank.
    let is_largest = call.int_or("largest", 1)? != 0;
    let keys = call.mapped(x, |x| {
        let key = x.is_nan().select(f64::INFINITY, x);
        if is_largest { key } else { key.mirrored() }
    })?;
    let indices = match (x.size(axis).length(), count.length()) {
        (Some(_), Some(count @ 1..)) => {
            let pick = |keys: &[Tensor]| raw::untyped(keys[0].top_k(-1, count).1);
            call.on_tensors(&[&keys], &[axis], &[count], DType::I64, pick)?
        }
        _ => largest_by_pairs(call, keys, axis, &count)?,
    };
    Ok(vec![call.along(x, axis, &indices)?, indices])
}

/// The positions of the largest keys along a run-time size, which no row can hold. Every pair is compared.
fn largest_by_pairs(call: &Call, keys: Value, axis: usize, count: &Size) -> Outcome<Value> {
    let (own, other) = (keys.clone().unsqueezed(axis + 1), keys.unsqueezed(axis));
    let places = [call.positions_in(&own, axis)?, call.positions_in(&other, axis + 1)?];
    let is_ahead = call.elementwise(&[&own, &other, &places[0], &places[1]], DType::I64, |x| {
        x[1].equals(x[0]).select(x[3].less(x[2]), x[1].greater(x[0]))
    })?;
    let ranks = call.reduced(&is_ahead, &[axis + 1], Binary::Add)?;
    let wanted = call.positions(count, axis + 1, own.rank())?;
    let marks = call
        .elementwise(&[&ranks, &wanted, &places[0]], DType::I64, |x| x[0].equals(x[1]).select(x[2], 0.0))?;
    call.squeezed(&call.reduced(&marks, &[axis], Binary::Add)?, axis)
}

pub(super) fn one_hot(call: &Call) -> Outcome<Value> {
    let (indices, values) = (call.input(0)?, call.input(2)?);
    let axis = call.axis_or(-1, indices.rank() + 1)?;
    let depth =
        call.required_sizes(1, "depth")?.first().ok_or_else(|| call::missing("depth"))?.dimension()?;
    call.expect_shape("`values`", values, &[2.into()])?;
    let operands = [
        &indices.clone().unsqueezed(axis),
        &call.positions(&depth, axis, indices.rank() + 1)?,
        &scalar(depth),
        &call.at(values, 0, 0)?,
        &call.at(values, 0, 1)?,
    ];
    call.elementwise(&operands, values.dtype(), |x| {
        let index = x[0].computed_as(DType::I64);
        index.less(0.0).select(index + x[2], index).equals(x[1]).select(x[4], x[3])
    })
}

pub(super) fn trilu(call: &Call) -> Outcome<Value> {
    let (x, is_upper) = (call.ranked(2)?, call.int_or("upper", 1)? != 0);
    let diagonal = call.optional(1).map_or(Ok(scalar(0.into())), |k| call.reshaped(k, &[], None))?;
    let [rows, columns] = [2, 1].map(|back| call.positions_in(x, x.rank() - back));
    call.elementwise(&[x, &rows?, &columns?, &diagonal], x.dtype(), |x| {
        let above: Term = x[2] - x[1];
        if is_upper { above.less(x[3]) } else { above.greater(x[3]) }.select(0.0, x[0])
    })
}
