//! The operators that write at indices.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{Affine, Binary, DType, Op, Reduction, Shape};

use super::constants::{counted, scalar};
use super::reduce::neutral;
use crate::call::Call;
use crate::context::Context;
use crate::data::{Data, Frame};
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
    written(call, x, axis, &targets, updates, None)
}

pub(super) fn scatter_nd(call: &Call) -> Outcome<Value> {
    scatter_nd_where(call, None)
}

/// If `is_made` is given, it says along the first axis of the updates which of them count. The node has no `reduction` then.
pub(super) fn scatter_nd_where(call: &Call, is_made: Option<&Value>) -> Outcome<Value> {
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
    let in_line = |each: &Value| -> Outcome<Value> {
        let each = call.flattened(&call.expanded(each, &indices.shape()[..last])?, 0..last)?;
        Ok((depth..x.rank()).fold(each, |each, _| each.unsqueezed(1)))
    };
    let is_made = is_made.map(|flags| in_line(&(1..last).fold(flags.clone(), |it, _| it.unsqueezed(1))));
    let (flat, updates) = (call.flattened(x, 0..depth)?, call.flattened(updates, 0..last)?);
    let result = written(call, &flat, 0, &in_line(&targets)?, &updates, is_made.transpose()?)?;
    // A view cannot cut an axis into pieces of a run-time size.
    match (1..depth).all(|axis| x.size(axis).fixed().is_some()) {
        true => call.reshaped(&result, &x.shape(), None),
        false => call.indexed(&result, 0, &merged(&|axis| call.positions(&x.size(axis), axis, depth))?),
    }
}

/// `x` with each update at its target along an axis, combined by the node's `reduction`. The targets broadcast.
fn written(
    call: &Call,
    x: &Value,
    axis: usize,
    targets: &Value,
    updates: &Value,
    is_made: Option<Value>,
) -> Outcome<Value> {
    let (length, dtype) = (x.size(axis), call.dtype_of(&[0, 2])?);
    let op = match call.text_or("reduction", "none")? {
        "add" if dtype == DType::Bool => Binary::Max,
        "add" => Binary::Add,
        "mul" => Binary::Mul,
        "max" => Binary::Max,
        "min" => Binary::Min,
        "none" => {
            let mut positions = call.positions_in(targets, axis)?;
            if let Some(is_made) = is_made {
                positions = call.zipped(&positions, &is_made, |at, is_made| is_made.select(at, -1.0))?;
            }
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
            _ => self.compared(values, targets, axis, length, op),
        }
    }

    /// The language has no scatter into a list, so each place folds all values, and takes those that aim at it. The CPU
    /// recognises that fold, and visits each value once.
    fn compared(
        &self,
        values: &Value,
        targets: &Value,
        axis: usize,
        length: &Size,
        op: Binary,
    ) -> Outcome<Value> {
        let mut shape = self.broadcast(&[values.shape(), targets.shape()])?;
        let count = std::mem::replace(&mut shape[axis], 1.into());
        if count.is(0) {
            shape[axis] = length.clone();
            return Ok(Value::filled(&shape, values.dtype(), neutral(op)));
        }
        let mut row = values.as_data().map(|data| data.frame.row_axes()).unwrap_or_default();
        row.retain(|&other| other != axis && !targets.varies(other));
        let points =
            Frame::spanning(&shape, &row, &[&values.apart_from(&[axis]), &targets.apart_from(&[axis])])?;
        let along = |size: &Size| -> Outcome<Frame> {
            Ok(points.without(axis, size.clone()).with_levels(axis, &[size.extent()?]))
        };
        let single = row.iter().fold(along(&count)?, |frame, &other| frame.without(other, 1.into()));
        let targets = row.iter().try_fold(targets.clone(), |it, &other| self.at(&it, other, 0))?;
        // Going backwards keeps the fold out of the wavefront of a loop that makes the values, and so on its own.
        let backwards = |value: &Value, frame: Frame| {
            let mut index = Affine::identity(frame.lists.len());
            index[points.lists.len()] = count.affine()? - Affine::axis(points.lists.len()) - 1;
            raw::reindex(self.fitted(value, &frame)?, frame.lists, index)
        };
        let lists = [backwards(&targets, single)?, backwards(values, along(&count)?)?];

        let miss = Term::from(neutral(op)).computed_as(values.dtype());
        let start = raw::apply(
            Op::Constant(miss.number().expect("it is a constant"), Shape(vec![points.width()])),
            &[],
        );
        let places = counted(length.extent()?)?;
        let totals = raw::map_to_one(points.lists.len(), &lists, |lists| {
            raw::map_to_one(1, &[places], |place| {
                let step = |total: Vec<Tensor>, items: Vec<Tensor>| {
                    let term = Term::from(items[0]).equals(place[0]).select(items[1], miss);
                    Ok((vec![Term::from(total[0]).binary(op, term).tensor()], Vec::new()))
                };
                Ok(raw::scan(lists, vec![start], step)?.0[0])
            })
        })?;
        Ok(Data::new(totals, along(length)?, values.dtype()).into())
    }
}
