//! The windows that pools and convolutions slide over their input.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::Outcome;

use crate::call::Call;
use crate::data::Frame;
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
                if length.fixed().is_none() {
                    length.require_at_least(&(span - front - back - overhang).into())?;
                }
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

/// The windows of an input whose channels are its row, so that each place of them, or *tap*, is a view.
pub(super) struct Taps {
    /// With the places as one last axis.
    pub windows: Value,
    /// The loops over the windows. The channels and the places lie nowhere in it, and have a length of 1.
    pub points: Frame,
}

impl Taps {
    pub fn new(call: &Call, x: &Value, channels: Size, slides: &[Slide], fill: f64) -> Outcome<Self> {
        let (mut shape, rank) = (x.shape(), x.rank());
        shape[1] = channels;
        let x = if shape[1].is(1) && x.size(1).is(1) {
            x.clone()
        } else {
            call.moved(x, Frame::spanning(&shape, &[1], &[x])?)?.into()
        };
        let windows = call.flattened(&windowed(call, &x, slides, fill)?, rank..2 * rank - 2)?;

        // Batch first and then time is the order of a recurrence's loops.
        let mut shape = windows.shape();
        (shape[1], shape[rank]) = (1.into(), 1.into());
        let mut points = Frame::repeating(&shape);
        for axis in (0..rank).filter(|&axis| axis != 1 && windows.varies(axis)) {
            points = match windows.factors(axis) {
                Some(factors) => points.with_levels(axis, &factors),
                None => points.with_level(axis)?,
            };
        }
        Ok(Self { windows, points })
    }

    /// The channels at one place of each window, under the lists of `points`.
    pub fn rows(&self, call: &Call, tap: usize) -> Outcome<Tensor> {
        let frame = self.points.without(1, self.windows.size(1)).with_row(&[1])?;
        call.fitted(&call.at(&self.windows, self.windows.rank() - 1, tap)?, &frame)
    }

    /// That of a result with so many channels, which lie nowhere yet.
    pub fn frame(&self, channels: Size) -> Frame {
        let mut frame = self.points.without(1, channels);
        frame.axes.pop();
        frame
    }
}
