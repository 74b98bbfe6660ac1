//! Resize and Upsample: along each axis in turn, a weighted sum of a few neighbours.

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{DType, Unary};

use super::constants::scalar;
use crate::call::{self, Call};
use crate::size::Size;
use crate::term::Term;
use crate::value::Value;

/// A run-time size is scaled exactly, which agrees with arithmetic in f32 only for multiples of one over this.
const FINEST_SCALE: i64 = 256;

/// How one axis changes.
struct Stretch {
    axis: usize,
    length: Size,
    /// None where it is the ratio of the lengths.
    scale: Option<f32>,
}

pub(super) fn resize(call: &Call) -> Outcome<Value> {
    if call.flag("antialias")? {
        return Err("`antialias` is not supported".into());
    }
    let mut stretches = stretches(call)?;
    let x = call.input(0)?;
    stretches.retain(|it| it.length != x.size(it.axis) || it.scale.is_some_and(|scale| scale != 1.0));
    stretches.iter().try_fold(x.clone(), |x, stretch| resampled(call, &x, stretch))
}

fn stretches(call: &Call) -> Outcome<Vec<Stretch>> {
    let x = call.input(0)?;
    let axes = call.ints("axes")?.map_or(Ok((0..x.rank()).collect()), |axes| call::axes(axes, x.rank()))?;
    let counted = |count: usize| match count == axes.len() {
        true => Ok(()),
        false => Err(format!("it has {count} scales or sizes for {} axes", axes.len())),
    };
    if let Some(sizes) = call.sizes(3, "sizes")?.filter(|sizes| !sizes.is_empty()) {
        counted(sizes.len())?;
        if call.text_or("keep_aspect_ratio_policy", "stretch")? != "stretch" {
            return Err("its `keep_aspect_ratio_policy` is not supported".into());
        }
        let stretch =
            |(&axis, size): (_, &Size)| Ok(Stretch { axis, length: size.dimension()?, scale: None });
        return axes.iter().zip(&sizes).map(stretch).collect();
    }
    let scales: Vec<f32> = match call.optional(if call.opset < 11 { 1 } else { 2 }) {
        None => counted(call.floats("scales")?.len()).and(call.floats("scales"))?.into(),
        Some(given) => {
            let known = given.as_known().ok_or("its `scales` must be constants")?;
            counted(known.count())?;
            let scales = (0..known.count()).map(|at| Some(known.number(at)?.get() as f32));
            scales.collect::<Option<_>>().ok_or("its `scales` must be constants")?
        }
    };
    let stretches = axes.iter().zip(scales).map(|(&axis, scale)| {
        let (old, steps) = (x.size(axis), scale * FINEST_SCALE as f32);
        let length = match old.fixed() {
            _ if !(scale > 0.0 && scale.is_finite()) => return Err(format!("a scale cannot be {scale}")),
            _ if scale.fract() == 0.0 => old.scaled(scale as i64),
            Some(old) => Size::from((old as f32 * scale) as i64),
            None if steps.fract() == 0.0 => old.scaled(steps as i64).over(FINEST_SCALE)?,
            None => return Err(format!("a dimension must be fixed to be scaled by {scale}, but is {old}")),
        };
        Ok(Stretch { axis, length, scale: Some(scale) })
    });
    stretches.collect()
}

/// Where in the input each element of the result lies.
fn coordinates(call: &Call, old: &Value, stretch: &Stretch) -> Outcome<Value> {
    let default = if call.opset < 11 { "asymmetric" } else { "half_pixel" };
    // The position, the scale, and the old and new lengths.
    let formula: fn(Term, Term, Term, Term) -> Term = match call
        .text_or("coordinate_transformation_mode", default)?
    {
        "asymmetric" => |at, scale, _, _| at / scale,
        "half_pixel" => |at, scale, _, _| (at + 0.5) / scale - 0.5,
        "pytorch_half_pixel" => |at, scale, _, new| new.greater(1.0).select((at + 0.5) / scale - 0.5, 0.0),
        "half_pixel_symmetric" => |at, scale, old, new| (old - new / scale) * 0.5 + (at + 0.5) / scale - 0.5,
        "tf_half_pixel_for_nn" => |at, scale, _, _| (at + 0.5) / scale,
        "align_corners" => |at, _, old, new| at * (old - 1.0) / (new - 1.0).max(1.0),
        other => return Err(format!("its `coordinate_transformation_mode` of `{other}` is not supported")),
    };
    let operands = [&call.positions(&stretch.length, 0, 1)?, old, &scalar(stretch.length.clone())];
    // Which neighbour is nearest depends on the rounding of f32, so each quotient is rounded to it.
    call.elementwise(&operands, DType::F32, |x| {
        let [at, old, new] = [x[0], x[1], x[2]].map(|term| term.cast(DType::F32));
        formula(at, stretch.scale.map_or(new / old, |scale| f64::from(scale).into()), old, new)
            .cast(DType::F32)
    })
}

fn resampled(call: &Call, x: &Value, stretch: &Stretch) -> Outcome<Value> {
    let (axis, old) = (stretch.axis, scalar(x.size(stretch.axis)));
    let at = coordinates(call, &old, stretch)?;
    let taken = |place: &dyn Fn(Term) -> Term| {
        let clamped = |x: &[Term]| place(x[0]).cast(DType::I64).min(x[1] - 1.0).max(0.0);
        call.indexed(x, axis, &call.elementwise(&[&at, &old], DType::I64, clamped)?)
    };
    let cubic = call.float_or("cubic_coeff_a", -0.75)?;
    let (offsets, kernel): (_, &dyn Fn(Term) -> Term) = match call.text_or("mode", "nearest")? {
        "nearest" => return taken(&nearest(call, stretch)?),
        _ if !x.dtype().is_float() => {
            return Err(format!("it interpolates only floats, but has {}", x.dtype()));
        }
        "linear" | "bilinear" => (0..=1, &|distance| 1.0 - distance),
        "cubic" => (-1..=2, &|d| {
            let near = ((d * (cubic + 2.0) - (cubic + 3.0)) * d) * d + 1.0;
            d.less(1.0).select(near, (((d - 5.0) * d + 8.0) * d - 4.0) * cubic)
        }),
        other => return Err(format!("its mode `{other}` is unknown")),
    };
    let excludes_outside = call.flag("exclude_outside")?;
    let weight = |at: Term, old: Term, offset: i32| {
        let place = at.floor() + f64::from(offset);
        let weight = kernel((place - at).abs());
        if excludes_outside {
            place.less(0.0).select(0.0, place.less(old).select(weight, 0.0))
        } else {
            weight
        }
    };
    let mut sum = Value::scalar(x.dtype(), 0.0);
    for offset in offsets.clone() {
        let share = call.elementwise(&[&at, &old], x.dtype(), |x| {
            let total =
                offsets.clone().fold(Term::from(0.0), |total, other| total + weight(x[0], x[1], other));
            weight(x[0], x[1], offset) / if excludes_outside { total } else { 1.0.into() }
        })?;
        let share = (axis + 1..x.rank()).fold(share, |share, _| share.unsqueezed(1));
        let neighbour = taken(&|at| at.floor() + f64::from(offset))?;
        sum = call.elementwise(&[&neighbour, &share, &sum], x.dtype(), |x| x[0] * x[1] + x[2])?;
    }
    Ok(sum)
}

/// How a coordinate is rounded.
fn nearest(call: &Call, stretch: &Stretch) -> Outcome<fn(Term) -> Term> {
    let default = match stretch.scale {
        _ if call.opset >= 11 => "round_prefer_floor",
        Some(..1.0) => "ceil",
        _ => "floor",
    };
    Ok(match call.text_or("nearest_mode", default)? {
        "floor" => |at| at.unary(Unary::Floor),
        "ceil" => |at| -(-at).floor(),
        "round_prefer_floor" => |at| -(0.5 - at).floor(),
        "round_prefer_ceil" => |at| (at + 0.5).floor(),
        other => return Err(format!("its `nearest_mode` of `{other}` is unknown")),
    })
}
