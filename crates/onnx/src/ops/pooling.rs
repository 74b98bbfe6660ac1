//! The windows that pools and convolutions slide over their input, and the pools themselves.

use wavefold_dsl::raw::Outcome;
use wavefold_ir::Binary;

use crate::call::{self, Call};
use crate::limits::LARGEST_STEP;
use crate::movement::Windows;
use crate::size::Size;
use crate::value::{Value, check_shape};

/// The windows along one spatial axis.
pub(super) struct Slide {
    /// Over the input with its margins.
    pub windows: Windows,
    /// What is added at each end. It may be more than the windows reach, so that it is fixed.
    pub margins: [i64; 2],
    /// The padding at the back, beyond which a window may only overhang.
    pub back: i64,
}

/// `count` numbers of at least `least`, which they all are if none are given.
pub(super) fn steps(name: &str, given: Option<&[i64]>, count: usize, least: i64) -> Outcome<Vec<i64>> {
    match given.filter(|it| !it.is_empty()) {
        None => Ok(vec![least; count]),
        Some(given) if given.len() == count && given.iter().all(|it| (least..=LARGEST_STEP).contains(it)) => {
            Ok(given.into())
        }
        Some(_) => Err(format!("its `{name}` must be {count} numbers from {least} to {LARGEST_STEP}")),
    }
}

/// The distance that a window covers.
pub(super) fn span(size: i64, dilation: i64) -> Outcome<i64> {
    match (size - 1) * dilation + 1 {
        span @ ..=LARGEST_STEP => Ok(span),
        span => Err(format!("its windows span {span} elements, beyond the limit of {LARGEST_STEP}")),
    }
}

/// The windows that a node's attributes describe, along each axis of `x` after the first two.
pub(super) fn slides(call: &Call, x: &Value, kernel: &[i64]) -> Outcome<Vec<Slide>> {
    let spatial = x.rank() - 2;
    let attribute = |name: &str, count, least| steps(name, call.ints(name)?, count, least);
    let (strides, dilations) = (attribute("strides", spatial, 1)?, attribute("dilations", spatial, 1)?);
    let (pads, kernel) =
        (attribute("pads", 2 * spatial, 0)?, steps("kernel_shape", Some(kernel), spatial, 1)?);
    let (mode, rounds_up) = (call.text_or("auto_pad", "NOTSET")?, call.flag("ceil_mode")?);
    let slide = |at: usize| {
        let (length, stride, span) = (x.size(at + 2), strides[at], span(kernel[at], dilations[at])?);
        let (start, count, margins, back) = match mode {
            "SAME_UPPER" | "SAME_LOWER" => {
                let count = (&length + (stride - 1)).over(stride)?;
                let total = if stride == 1 {
                    (span - 1).into()
                } else {
                    (&(&count.scaled(stride) + (span - stride)) - &length).over(1)?
                };
                let most = total.fixed().unwrap_or(span - 1);
                let odd = i64::from(mode == "SAME_LOWER");
                let front = (most + odd) / 2;
                (&Size::from(front) - &(&total + odd).over(2)?, count, [front, most - front], most - front)
            }
            "NOTSET" | "VALID" | "" => {
                let [front, back] = if mode == "VALID" { [0, 0] } else { [pads[at], pads[at + spatial]] };
                let room = &length + (front + back - span + stride);
                let overhang = if rounds_up { stride - 1 } else { 0 };
                let mut count = (&room + overhang).over(stride)?;
                if rounds_up && back + overhang >= span {
                    // No window starts in the padding at the back.
                    count = count.min(&(&length + (front + stride - 1)).over(stride)?)?.over(1)?;
                }
                (0.into(), count, [front, back + overhang], back)
            }
            _ => return Err(format!("its `auto_pad` of `{mode}` is unknown")),
        };
        if count.is(0) {
            return Err(format!("a window of {span} does not fit into a dimension of {length}"));
        }
        let windows = Windows { start, count, stride, size: kernel[at] as usize, dilation: dilations[at] };
        Ok(Slide { windows, margins, back })
    };
    (0..spatial).map(slide).collect()
}

/// `x` with the windows in place of its spatial axes, and the places within them as further axes.
pub(super) fn windowed(call: &Call, x: &Value, slides: &[Slide], fill: f64) -> Outcome<Value> {
    slides.iter().zip(2..).try_fold(x.clone(), |x, (slide, axis)| {
        let x = call.padded(
            &x,
            axis,
            slide.margins.map(Size::from),
            "constant",
            &Value::scalar(x.dtype(), fill),
        )?;
        let windows = Value::from(call.listed(&x, axis)?.windows(axis, &slide.windows)?);
        check_shape(&windows.shape()).map(|()| windows)
    })
}

pub(super) fn pool(call: &Call) -> Outcome<Value> {
    let x = call.ranked(3)?;
    let slides = slides(call, x, call.ints("kernel_shape")?.ok_or_else(|| call::missing("kernel_shape"))?)?;
    let places = Vec::from_iter(x.rank()..x.rank() + slides.len());
    let pooled = |x: &Value, slides: &[Slide], op, fill| {
        let pooled = call.reduced(&windowed(call, x, slides, fill)?, &places, op)?;
        places.iter().try_rfold(pooled, |pooled, &axis| call.squeezed(&pooled, axis))
    };
    if call.node.op_type == "MaxPool" {
        return pooled(x, &slides, Binary::Max, f64::NEG_INFINITY);
    }
    let (sums, counts_pads) = (pooled(x, &slides, Binary::Add, 0.0)?, call.flag("count_include_pad")?);
    let is_whole =
        |slide: &Slide| if counts_pads { slide.margins[1] == slide.back } else { slide.margins == [0, 0] };
    if slides.iter().all(is_whole) {
        let count: f64 = slides.iter().map(|slide| slide.windows.size as f64).product();
        return call.mapped(&sums, |sum| sum / count);
    }
    // The same pool over ones counts what each window holds.
    let (mut shape, mut counted) = (vec![Size::from(1); 2], Vec::new());
    for (slide, size) in slides.iter().zip(&x.shape()[2..]) {
        let [front, back] = if counts_pads { [slide.margins[0], slide.back] } else { [0, 0] };
        shape.push((size + (front + back)).dimension()?);
        let margins = [slide.margins[0] - front, slide.margins[1] - back];
        counted.push(Slide { windows: slide.windows.clone(), margins, back: 0 });
    }
    let counts = pooled(&Value::filled(&shape, x.dtype(), 1.0), &counted, Binary::Add, 0.0)?;
    call.zipped(&sums, &counts, |sum, count| sum / count)
}

pub(super) fn global_pool(call: &Call) -> Outcome<Value> {
    let x = call.ranked(2)?;
    let axes = Vec::from_iter(2..x.rank());
    if call.node.op_type == "GlobalMaxPool" {
        call.reduced(x, &axes, Binary::Max)
    } else {
        call.mean(x, &axes)
    }
}
