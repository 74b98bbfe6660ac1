//! The operators that write at indices.

use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{Binary, DType, Op, Reduction};

use super::constants::scalar;
use super::reduce::neutral;
use crate::call::Call;
use crate::context::Context;
use crate::size::{Size, show};
use crate::term::Term;
use crate::value::Value;

pub(super) fn scatter_elements(call: &Call) -> Outcome<Value> {
    let (x, indices, updates) = (call.input(0)?, call.input(1)?, call.input(2)?);
    let axis = call.axis_or(0, x.rank())?;
    if indices.rank() != x.rank() {
        return Err(format!("{} and {} differ in rank", show(&x.shape()), show(&indices.shape())));
    }
    let mut shape = x.shape();
    shape[axis] = indices.size(axis);
    call.expect_shape("`indices`", indices, &shape)?;
    call.expect_shape("`updates`", updates, &shape)?;
    // Looking them up checks them, and counts them from the front.
    let targets = call.along(&call.positions_in(x, axis)?, axis, indices)?;
    written(call, x, axis, &targets, updates)
}

pub(super) fn scatter_nd(call: &Call) -> Outcome<Value> {
    let (x, indices, updates) = (call.input(0)?, call.input(1)?, call.input(2)?);
    let misfit = || format!("{} cannot be indexed by {}", show(&x.shape()), show(&indices.shape()));
    let last = indices.rank().checked_sub(1).ok_or_else(misfit)?;
    let depth =
        Some(indices.length(last)?).filter(|depth| (1..=x.rank()).contains(depth)).ok_or_else(misfit)?;
    call.expect_shape("`updates`", updates, &[&indices.shape()[..last], &x.shape()[depth..]].concat())?;
    if updates.is_empty() {
        return Ok(x.clone());
    }
    // The indexed axes become one, and so do those that count the updates.
    let merged = |index: &dyn Fn(usize) -> Outcome<Value>| {
        (0..depth).try_fold(scalar(0.into()), |outer, axis| {
            call.elementwise(&[&outer, &scalar(x.size(axis)), &index(axis)?], DType::I64, |x| {
                x[0] * x[1] + x[2]
            })
        })
    };
    // Looking them up checks them, and counts them from the front.
    let targets = merged(&|axis| {
        call.indexed(
            &call.positions(&x.size(axis), 0, 1)?,
            0,
            &call.squeezed(&call.at(indices, last, axis)?, last)?,
        )
    })?;
    let targets =
        (depth..x.rank()).fold(call.flattened(&targets, 0..last)?, |targets, _| targets.unsqueezed(1));
    let result =
        written(call, &call.flattened(x, 0..depth)?, 0, &targets, &call.flattened(updates, 0..last)?)?;
    // A view cannot cut an axis into pieces of a run-time size.
    match (1..depth).all(|axis| x.size(axis).fixed().is_some()) {
        true => call.reshaped(&result, &x.shape(), None),
        false => call.indexed(&result, 0, &merged(&|axis| call.positions(&x.size(axis), axis, depth))?),
    }
}

/// `x` with each update at its target along an axis, combined by the node's `reduction`. The targets broadcast.
fn written(call: &Call, x: &Value, axis: usize, targets: &Value, updates: &Value) -> Outcome<Value> {
    let (length, dtype) = (x.size(axis), call.dtype_of(&[0, 2])?);
    let op = match call.text_or("reduction", "none")? {
        "add" if dtype == DType::Bool => Binary::Max,
        "add" => Binary::Add,
        "mul" => Binary::Mul,
        "max" => Binary::Max,
        "min" => Binary::Min,
        "none" => {
            let positions = call.positions_in(targets, axis)?;
            let latest = call.scattered(&positions, targets, axis, &length, Binary::Max)?;
            let found = call.along(updates, axis, &call.mapped(&latest, |at| at.max(0.0))?)?;
            return call.elementwise(&[&latest, x, &found], dtype, |x| x[0].less(0.0).select(x[1], x[2]));
        }
        other => return Err(format!("its reduction `{other}` is unknown")),
    };
    let targets = call.expanded(targets, &updates.shape())?;
    call.zipped(x, &call.scattered(updates, &targets, axis, &length, op)?, |x, more| x.binary(op, more))
}

impl Context<'_> {
    /// For each of `length` places along an axis, the values whose target it is, combined by `op`.
    fn scattered(
        &self,
        values: &Value,
        targets: &Value,
        axis: usize,
        length: &Size,
        op: Binary,
    ) -> Outcome<Value> {
        let are_rows = targets.size(axis).fixed().is_some() && values.dtype() != DType::Bool;
        match (op, length.length().filter(|_| are_rows)) {
            (Binary::Add | Binary::Max, Some(width)) => {
                let how = if op == Binary::Add { Reduction::Sum } else { Reduction::Max };
                self.on_tensors(&[targets, values], &[axis], &[width], values.dtype(), |rows| {
                    raw::apply(Op::Scatter { how, width }, &[rows[1], rows[0]])
                })
            }
            (Binary::Min, Some(_)) => {
                let mirrored = self.mapped(values, Term::mirrored)?;
                self.mapped(&self.scattered(&mirrored, targets, axis, length, Binary::Max)?, Term::mirrored)
            }
            // The language has no such scatter, so every target is compared with every place.
            _ => {
                let [targets, values] = [targets, values].map(|value| value.clone().unsqueezed(axis));
                let places = self.positions(length, axis, targets.rank())?;
                let hits = self.elementwise(&[&targets, &places, &values], values.dtype(), |x| {
                    x[0].equals(x[1]).select(x[2], Term::from(neutral(op)).computed_as(values.dtype()))
                })?;
                self.squeezed(&self.reduced(&hits, &[axis + 1], op)?, axis + 1)
            }
        }
    }
}
