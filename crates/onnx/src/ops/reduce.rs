//! Reductions: along the row by its own operations, and along lists by folds.

use wavefold_dsl::raw::{self, Outcome};
use wavefold_dsl::{Keep, Tensor};
use wavefold_ir::{Binary, DType, Number, Op, Shape};

use super::constants::scalar;
use crate::call::{self, Call};
use crate::context::Context;
use crate::data::{Data, Frame};
use crate::size::Size;
use crate::term::Term;
use crate::value::Value;

/// A constant axis up to this length is reduced at import, element by element, so that it can still be a shape.
const LONGEST_FOLDED: usize = 16;

pub(super) fn is_reduction(name: &str) -> bool {
    let kinds = ["Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"];
    name.strip_prefix("Reduce").is_some_and(|kind| kinds.contains(&kind))
}

pub(super) fn reduce(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let mut axes = call.axes(1, x.rank())?.unwrap_or_default();
    if axes.is_empty() && !call.flag("noop_with_empty_axes")? {
        axes.extend(0..x.rank());
    }
    let (name, dtype) = (&call.node.op_type["Reduce".len()..], x.dtype());
    // Roots and logarithms of integers are rounded only at the end.
    let needs_floats = dtype.is_integer() && matches!(name, "L2" | "LogSum" | "LogSumExp");
    let x = &call.cast(x, if needs_floats { DType::F64 } else { dtype })?;
    let sum_of = |formula: fn(Term) -> Term| call.reduced(&call.mapped(x, formula)?, &axes, Binary::Add);
    let result = match name {
        "Sum" => call.reduced(x, &axes, Binary::Add)?,
        "Max" => call.reduced(x, &axes, Binary::Max)?,
        "Min" => call.reduced(x, &axes, Binary::Min)?,
        "Prod" => call.reduced(x, &axes, Binary::Mul)?,
        "Mean" => call.mean(x, &axes)?,
        "SumSquare" => sum_of(|x| x * x)?,
        "L1" => sum_of(Term::abs)?,
        "L2" => call.mapped(&sum_of(|x| x * x)?, Term::sqrt)?,
        "LogSum" => call.mapped(&sum_of(|x| x)?, Term::log)?,
        _ => {
            // An infinite maximum would turn the differences into NaN.
            let top = call.reduced(x, &axes, Binary::Max)?;
            let top = call.mapped(&top, |top| top.abs().less(f64::INFINITY).select(top, 0.0))?;
            let sum = call.reduced(&call.zipped(x, &top, |x, top| (x - top).exp())?, &axes, Binary::Add)?;
            call.zipped(&sum, &top, |sum, top| sum.log() + top)?
        }
    };
    kept(call, call.cast(&result, dtype)?, axes)
}

/// Drops the reduced axes unless the node keeps them.
pub(super) fn kept(call: &Call, result: Value, mut axes: Vec<usize>) -> Outcome<Value> {
    if call.int_or("keepdims", 1)? != 0 {
        return Ok(result);
    }
    axes.sort();
    axes.into_iter().try_rfold(result, |result, axis| call.squeezed(&result, axis))
}

pub(super) fn cumulative_sum(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let axis = call::axis(call.constant(1, "axis")?.ok_or_else(|| call::missing("axis"))?, x.rank())?;
    let (is_exclusive, is_reverse) = (call.flag("exclusive")?, call.flag("reverse")?);
    let zeros = |width| raw::apply(Op::Constant(Number::of(0.0, x.dtype()), Shape(vec![width])), &[]);
    let turned = |x: &Value| if is_reverse { call.reversed(x, axis) } else { Ok(x.clone()) };
    if let Some(frame) = x.as_data().map(|data| &data.frame).filter(|frame| frame.row_axes() == [axis]) {
        let width = frame.width();
        return call.on_tensors(&[x], &[axis], &[width], x.dtype(), |row| {
            let sums = raw::apply(Op::RunningSum { is_reversed: is_reverse }, row);
            match (is_exclusive, is_reverse) {
                (false, _) => sums,
                (true, false) => Tensor::concat([zeros(1), sums.slice(0..width - 1)]),
                (true, true) => Tensor::concat([sums.slice(1..width), zeros(1)]),
            }
        });
    }
    let data = call.listed(x, axis)?.unpacked(axis)?;
    let frame = data.frame.without(axis, x.size(axis)).with_levels(axis, &[x.size(axis).extent()?]);
    let list = call.fitted(&turned(&data.into())?, &frame)?;
    let sums = raw::map_to_one(frame.lists.len() - 1, &[list], |list| {
        let step = |sum: Tensor, x| {
            let next = sum + x;
            (next, if is_exclusive { sum } else { next })
        };
        Ok(raw::of_list(raw::as_list(list[0]).scan(zeros(frame.width()), step).1))
    })?;
    turned(&Data::new(sums, frame, x.dtype()).into())
}

impl Context<'_> {
    pub fn mean(&self, x: &Value, axes: &[usize]) -> Outcome<Value> {
        let count = Size::product(&Vec::from_iter(axes.iter().map(|&axis| x.size(axis))))?;
        let sum = self.reduced(x, axes, Binary::Add)?;
        match count.fixed().filter(|_| x.dtype().is_float()) {
            Some(count) => self.mapped(&sum, |sum| sum * (1.0 / count as f64)),
            None => self.zipped(&sum, &scalar(count), |sum, count| sum / count.computed_as(x.dtype())),
        }
    }

    /// Combines the elements along these axes by `Add`, `Mul`, `Max` or `Min`. The axes stay, with a length of 1.
    pub fn reduced(&self, x: &Value, axes: &[usize], op: Binary) -> Outcome<Value> {
        let mut x = x.clone();
        let row = x.as_data().map(|data| data.frame.row_axes()).unwrap_or_default();
        let is_whole_row = !row.is_empty() && row.iter().all(|axis| axes.contains(axis)) && op != Binary::Mul;
        if let Some(data) = x.as_data().filter(|_| is_whole_row) {
            let rows = self.fitted(&x, &data.frame)?;
            let reduced = raw::map_to_one(data.frame.lists.len(), &[rows], |row| {
                Ok(match op {
                    Binary::Add => row[0].row_sum(),
                    Binary::Max => row[0].row_max(),
                    _ => row[0].amin(Keep(-1)),
                })
            })?;
            let frame = row.iter().fold(data.frame.clone(), |frame, &axis| frame.without(axis, 1.into()));
            x = Data::new(reduced, frame, data.dtype).into();
        }
        axes.iter().try_fold(x, |x, &axis| self.folded_along(&x, axis, op))
    }

    fn folded_along(&self, x: &Value, axis: usize, op: Binary) -> Outcome<Value> {
        let (mut shape, neutral) = (x.shape(), neutral(op));
        let length = std::mem::replace(&mut shape[axis], 1.into());
        match (x, length.length()) {
            (_, Some(1)) => return Ok(x.clone()),
            _ if x.is_empty() => return Ok(Value::filled(&shape, x.dtype(), neutral)),
            (Value::Known(_), Some(length @ ..=LONGEST_FOLDED)) => {
                return (1..length).try_fold(self.at(x, axis, 0)?, |total, at| {
                    let pair = [&total, &self.at(x, axis, at)?];
                    let on_sizes = |n: &[Size]| match op {
                        Binary::Add => (&n[0] + &n[1]).bounded().ok(),
                        Binary::Mul => n[0].times(&n[1]).ok(),
                        Binary::Max => n[0].max(&n[1]).ok(),
                        _ => n[0].min(&n[1]).ok(),
                    };
                    self.symbolic(&pair, x.dtype(), |x| x[0].binary(op, x[1]), on_sizes)
                });
            }
            _ => {}
        }
        let data = self.listed(x, axis)?.unpacked(axis)?;
        let frame = data.frame.without(axis, 1.into());
        let factors = Some(data.frame.factors(axis)).filter(|factors| !factors.is_empty());
        let factors = factors.map_or_else(|| length.extent().map(|extent| vec![extent]), Ok)?;
        let lists: Frame = frame.without(axis, length).with_levels(axis, &factors);
        let mut list = self.fitted(&data.into(), &lists)?;
        let start = self.fitted(
            &Value::filled(&shape, x.dtype(), neutral),
            &Frame::repeating(&shape).with_row(&frame.row_axes())?,
        )?;
        for depth in (frame.lists.len()..lists.lists.len()).rev() {
            list = raw::map_to_one(depth, &[list], |list| {
                Ok(raw::as_list(list[0])
                    .fold(start, |total, x| Term::from(total).binary(op, x.into()).tensor()))
            })?;
        }
        Ok(Data::new(list, frame, x.dtype()).into())
    }
}

/// The result for no elements.
pub(super) fn neutral(op: Binary) -> f64 {
    match op {
        Binary::Add => 0.0,
        Binary::Mul => 1.0,
        Binary::Max => f64::NEG_INFINITY,
        _ => f64::INFINITY,
    }
}
