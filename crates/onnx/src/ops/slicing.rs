//! The operators that cut axes and join them.

use wavefold_dsl::element_count;
use wavefold_dsl::raw::Outcome;
use wavefold_ir::{DType, Number};

use super::constants::{measured, scalar};
use crate::call::{self, Call};
use crate::context::Context;
use crate::known::Known;
use crate::limits::{LARGEST_STEP, MOST_RANK};
use crate::size::{Size, show, sizes};
use crate::term::Term;
use crate::value::{Value, check_shape, common_dtype};

/// An index that counts from the end if it is negative. A call in which one of sizes has the other sign is refused.
pub(super) fn from_front(index: &Size, length: &Size) -> Outcome<Size> {
    if index.is_at_most(0) && !index.is(0) {
        index.scaled(-1).require_at_least(&1.into())?;
        return Ok(index + length);
    }
    index.require_at_least(&0.into()).map(|()| index.clone())
}

/// The first index and the number of indices that a slice takes of an axis.
fn extent_of_slice(length: &Size, start: &Size, end: &Size, step: i64) -> Outcome<(Size, Size)> {
    let (zero, last) = (Size::from(0), length + -1);
    // One element at either end has a fixed length, so that it can be squeezed or broadcast.
    let is_far = |bound: &Size| bound.fixed().is_some_and(|bound| bound.unsigned_abs() >= i32::MAX as u64);
    let is_single =
        step > 0 && (start.is(0) && end.is(1) || start.is(-1) && is_far(end) && end.is_at_least(0));
    if is_single && length.fixed().is_none() {
        length.require_at_least(&1.into())?;
        return Ok((if start.is(0) { zero } else { last }, 1.into()));
    }
    let clamped = |bound: &Size, least: &Size, most: &Size| match from_front(bound, length)? {
        _ if is_far(bound) && length.fixed().is_none() => {
            Ok(if bound.is_at_least(0) { most } else { least }.clone())
        }
        place if bound.is_at_most(-1) || bound.fixed().is_none() && bound.is_at_most(0) => place.max(least),
        place => place.min(most),
    };
    let unclamped = |bound: &Size, otherwise: Outcome<Size>| {
        // Where this is out of range nothing is taken anyway, and the plainer formula equals more of the others.
        if bound.fixed().is_some() && !is_far(bound) { from_front(bound, length) } else { otherwise }
    };
    let (first, span) = if step > 0 {
        let first = clamped(start, &zero, length);
        let first = if start.is_at_least(0) { unclamped(start, first)? } else { first? };
        let end = if end.is_at_most(-1) {
            unclamped(end, clamped(end, &zero, length))?
        } else {
            clamped(end, &zero, length)?
        };
        (first.clone(), &end - &first)
    } else {
        let first = if start.is(-1) { last.clone() } else { clamped(start, &zero, &last)?.min(&last)? };
        // As in ONNX Runtime, the largest integer means the far end whichever way the slice runs.
        let is_open = end.is(i64::MAX) || end.is(i32::MAX.into());
        (first.clone(), &first - &if is_open { (-1).into() } else { clamped(end, &(-1).into(), &last)? })
    };
    let stride = step.unsigned_abs().min(i32::MAX as u64) as i64;
    Ok((first, (&span + (stride - 1)).bounded()?.over(stride)?))
}

/// Bounds that the data gives, counted from the front and brought within their axes.
fn measured_bounds(call: &Call, bounds: &Value, x: &Value, axes: &[usize]) -> Outcome<Vec<Size>> {
    call.expect_shape("one of its bounds", bounds, &sizes(&[axes.len()]))?;
    let each = axes.iter().enumerate().map(|(at, &axis)| {
        let bound = call.cast(&call.reshaped(&call.at(bounds, 0, at)?, &[], None)?, DType::I64)?;
        let within = |x: &[Term]| x[0].less(0.0).select(x[0] + x[1], x[0]).min(x[1]);
        measured(call, &call.elementwise(&[&bound, &scalar(x.size(axis))], DType::I64, within)?)
    });
    each.collect()
}

pub(super) fn slice(call: &Call) -> Outcome<Value> {
    let x = call.input(0)?;
    let count = match call.optional(1) {
        Some(starts) if starts.rank() == 1 => starts.length(0)?.min(MOST_RANK),
        _ => call.required_sizes(1, "starts")?.len(),
    };
    let axes = call.axes(3, x.rank())?.unwrap_or_else(|| (0..count.min(x.rank())).collect());
    let steps = call.constants(4, "steps")?.unwrap_or_else(|| vec![1; count]);
    let is_forward = steps.iter().all(|&step| step > 0);
    let bounds =
        |index, name| match call.optional(index).filter(|_| is_forward && call.measuring.is_possible()) {
            Some(data @ Value::Data(_)) if data.dtype().is_integer() => measured_bounds(call, data, x, &axes),
            _ => call.required_sizes(index, name),
        };
    let (starts, ends) = (bounds(1, "starts")?, bounds(2, "ends")?);
    if [ends.len(), axes.len(), steps.len()] != [starts.len(); 3] || steps.contains(&0) {
        return Err("it needs as many starts, ends, axes and steps, and no step of 0".into());
    }
    (0..axes.len()).try_fold(x.clone(), |x, at| {
        let (first, count) = extent_of_slice(&x.size(axes[at]), &starts[at], &ends[at], steps[at])?;
        let first = if count.is(0) { 0.into() } else { first };
        call.range(&x, axes[at], &first, &count, steps[at].clamp((-i32::MAX).into(), i32::MAX.into()))
    })
}

pub(super) fn split(call: &Call) -> Outcome<Vec<Value>> {
    let (x, count) = (call.input(0)?, call.node.output.len() as i64);
    let axis = call.axis_or(0, x.rank())?;
    let length = x.size(axis);
    let sizes = match (call.sizes(1, "split")?.filter(|sizes| !sizes.is_empty()), call.int("num_outputs")?) {
        (Some(sizes), _) => sizes,
        (None, given) if count == 0 || given.is_some_and(|given| given != count) => {
            return Err(format!("it cannot make {} parts for {count} outputs", given.unwrap_or(0)));
        }
        (None, None) => vec![length.over(count)?; count as usize],
        (None, Some(_)) => {
            let each = (&length + (count - 1)).over(count)?;
            let rest = &length - &each.scaled(count - 1);
            [vec![each; count as usize - 1], vec![rest]].concat()
        }
    };
    if sizes.len() as i64 != count {
        return Err(format!(
            "a dimension of {length} cannot be split into {} for {count} outputs",
            show(&sizes)
        ));
    }
    call.parts(x, axis, &sizes)
}

pub(super) fn concat(call: &Call) -> Outcome<Value> {
    let parts = call.inputs_from(0)?;
    let rank = parts.iter().map(Value::rank).max().unwrap_or(0);
    call.concatenated(&parts, call::axis(call.required_int("axis")?, rank)?)
}

pub(super) fn pad(call: &Call) -> Outcome<Value> {
    let (x, pads) = (call.input(0)?, call.required_sizes(1, "pads")?);
    let axes = call.axes(3, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    if pads.len() != 2 * axes.len() {
        return Err(format!("it has {} pads for {} axes", pads.len(), axes.len()));
    }
    let fill = match call.optional(2).filter(|fill| !fill.is_empty()) {
        Some(fill) => call.dtype_of(&[0, 2]).and_then(|_| call.reshaped(fill, &[], None))?,
        None => Known::filled(Vec::new(), Number::of(call.float_or("value", 0.0)?, x.dtype())).into(),
    };
    let mode = call.text_or("mode", "constant")?;
    axes.iter().enumerate().try_fold(x.clone(), |x, (at, &axis)| {
        // A negative pad cuts.
        let pads = [&pads[at], &pads[at + axes.len()]];
        let [front, back] = pads.map(|pad| if pad.is_at_most(0) { pad.scaled(-1) } else { 0.into() });
        let kept = (&(&x.size(axis) - &front) - &back).dimension()?;
        let x = call.range(&x, axis, &front, &kept, 1)?;
        let [before, after] = pads.map(|pad| if pad.is_at_most(0) { Ok(0.into()) } else { pad.dimension() });
        call.padded(&x, axis, [before?, after?], mode, &fill)
    })
}

impl Context<'_> {
    /// Cuts all of an axis into parts of these sizes.
    pub fn parts(&self, x: &Value, axis: usize, sizes: &[Size]) -> Outcome<Vec<Value>> {
        let total = sizes.iter().try_fold(Size::default(), |total, size| (&total + size).bounded())?;
        self.agree(&total, &x.size(axis))
            .map_err(|_| format!("a dimension of {} cannot be split into {}", x.size(axis), show(sizes)))?;
        let sizes: Vec<_> = sizes.iter().map(Size::dimension).collect::<Outcome<_>>()?;
        let mut start = Size::default();
        let parts = sizes.iter().map(|size| {
            let end = &start + size;
            self.range(x, axis, &std::mem::replace(&mut start, end), size, 1)
        });
        parts.collect()
    }

    pub fn concatenated(&self, parts: &[Value], axis: usize) -> Outcome<Value> {
        let full: Vec<_> =
            parts.iter().filter(|part| part.rank() <= axis || !part.size(axis).is(0)).cloned().collect();
        let Some(first) = full.first() else { return Ok(parts[0].clone()) };
        common_dtype(&full)?;
        let mut shape = first.shape();
        for part in &full {
            let mut own = part.shape();
            if own.len() != shape.len() || own.len() <= axis {
                return Err(format!("{} and {} differ in rank", show(&first.shape()), show(&own)));
            }
            own[axis] = shape[axis].clone();
            for (common, size) in shape.iter_mut().zip(own) {
                self.agree(common, &size).map_err(|_| {
                    format!(
                        "{} and {} cannot be joined along axis {axis}",
                        show(&first.shape()),
                        show(&part.shape())
                    )
                })?;
                if size.fixed().is_some() {
                    *common = size;
                }
            }
        }
        let known: Option<Vec<_>> = full.iter().map(Value::as_known).collect();
        match known {
            _ if full.len() == 1 => Ok(first.clone()),
            Some(parts)
                if !parts.iter().any(|part| part.needs_sizes())
                    || parts.iter().all(|part| (0..part.count()).all(|at| part.size(at).is_some())) =>
            {
                let (mut shape, mut ends) = (parts[0].shape.clone(), Vec::new());
                shape[axis] = 0;
                for part in &parts {
                    shape[axis] += part.shape[axis];
                    ends.push(shape[axis]);
                }
                let (inner, total) = (element_count(&shape[axis + 1..]), shape[axis]);
                let joined = self.picked(&parts, shape, |at| {
                    let (outer, along) = (at / inner / total, at / inner % total);
                    let part = ends.partition_point(|&end| end <= along);
                    let length = parts[part].shape[axis];
                    (part, (outer * length + along + length - ends[part]) * inner + at % inner)
                });
                Ok(joined?.into())
            }
            _ => Ok(self.joined(&full, axis, &shape)?.into()),
        }
    }

    /// Lengthens an axis at both ends in one of ONNX's modes. `fill` is a scalar of the same dtype.
    pub fn padded(
        &self,
        x: &Value,
        axis: usize,
        [before, after]: [Size; 2],
        mode: &str,
        fill: &Value,
    ) -> Outcome<Value> {
        let length = x.size(axis);
        let margin = |count: &Size, is_front: bool| {
            let mut shape = x.shape();
            shape[axis] = count.clone();
            check_shape(&shape)?;
            let side = |front: Size, back: Size| if is_front { front } else { back };
            match mode {
                _ if count.is_at_least(LARGEST_STEP + 1) => {
                    Err(format!("a pad of {count} is beyond the limit of 2^24"))
                }
                "constant" => self.expanded(fill, &shape),
                "edge" => {
                    length.require_at_least(&1.into())?;
                    self.expanded(&self.range(x, axis, &side(0.into(), &length + -1), &1.into(), 1)?, &shape)
                }
                "reflect" => {
                    length
                        .require_at_least(&(count + 1))
                        .map_err(|_| format!("{count} elements cannot be reflected from {length}"))?;
                    self.range(x, axis, &side(count.clone(), &length + -2), count, -1)
                }
                "wrap" => {
                    length
                        .require_at_least(count)
                        .map_err(|_| format!("{count} elements cannot be wrapped from {length}"))?;
                    self.range(x, axis, &side(&length - count, 0.into()), count, 1)
                }
                _ => Err(format!("its mode `{mode}` is unknown")),
            }
        };
        let mut parts = vec![x.clone()];
        if !before.is(0) {
            parts.insert(0, margin(&before, true)?);
        }
        if !after.is(0) {
            parts.push(margin(&after, false)?);
        }
        self.concatenated(&parts, axis)
    }
}
