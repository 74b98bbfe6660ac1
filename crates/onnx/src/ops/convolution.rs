//! Convolutions, as products over windows. The channels are the row, so a window is a view and copies nothing.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};

use super::pooling::{Slide, slides, span, steps, windowed};
use crate::call::Call;
use crate::data::{Data, Frame};
use crate::movement::Windows;
use crate::size::{Size, show, sizes};
use crate::value::Value;

/// Up to this many places of a window each get a product of their own.
const MOST_PRODUCTS: usize = 16;
/// Fewer channels than this make too thin a product, so the window is joined into one operand.
const FEWEST_CHANNELS: usize = 8;
/// Up to this many places are written out where each channel is a group.
const MOST_DEPTHWISE_TAPS: usize = 128;

pub(super) fn conv(call: &Call) -> Outcome<Value> {
    let (x, w) = (call.ranked(3)?, call.input(1)?);
    let Filter { groups, kernel } = Filter::of(call)?;
    call.agree(&x.size(1), &w.size(1).scaled(groups as i64)).map_err(|_| misfit(x, w))?;
    convolved(call, x, w, groups, &slides(call, x, &kernel)?)
}

/// The convolution of the input, with zeros between its elements, and the weights turned round.
pub(super) fn conv_transpose(call: &Call) -> Outcome<Value> {
    let (x, w) = (call.ranked(3)?, call.input(1)?);
    let Filter { groups, kernel } = Filter::of(call)?;
    call.agree(&x.size(1), &w.size(0)).map_err(|_| misfit(x, w))?;
    let (spatial, mode) = (kernel.len(), call.text_or("auto_pad", "NOTSET")?);
    let attribute = |name: &str, count, least| steps(name, call.ints(name)?, count, least);
    let (strides, dilations) = (attribute("strides", spatial, 1)?, attribute("dilations", spatial, 1)?);
    let (pads, extras) = (attribute("pads", 2 * spatial, 0)?, attribute("output_padding", spatial, 0)?);
    let wanted = call.ints("output_shape")?.filter(|shape| !shape.is_empty());
    let wanted = wanted
        .map(|shape| steps("output_shape", Some(&shape[shape.len().saturating_sub(spatial)..]), spatial, 1));
    let wanted = wanted.transpose()?;

    let (mut spread, mut turned, mut slides) = (x.clone(), w.clone(), Vec::new());
    for (at, axis) in (2..x.rank()).enumerate() {
        let (stride, span) = (strides[at], span(kernel[at], dilations[at])?);
        let (length, zero) = (x.size(axis).scaled(stride), Value::scalar(x.dtype(), 0.0));
        let gaps = [0.into(), (stride - 1).into()];
        spread = call.padded(&spread.unsqueezed(axis + 1), axis + 1, gaps, "constant", &zero)?;
        (spread, turned) = (call.flattened(&spread, axis..axis + 2)?, call.reversed(&turned, axis)?);

        // What is cut from each end of the whole result.
        let surplus = span - stride + extras[at];
        let halved = |total: i64| {
            let front = (total.max(0) + i64::from(mode != "SAME_UPPER")) / 2;
            [front, total - front]
        };
        let [front, back] = match (&wanted, mode) {
            (Some(wanted), _) => halved((x.length(axis)? as i64 * stride) + surplus - wanted[at]),
            (None, "SAME_UPPER" | "SAME_LOWER") => halved(surplus),
            (None, "VALID") => [0, 0],
            (None, "NOTSET" | "") => [pads[at], pads[at + spatial]],
            _ => return Err(format!("its `auto_pad` of `{mode}` is unknown")),
        };
        let count = (&length + (surplus - front - back)).dimension()?;
        let margins = [span - 1 - front, surplus - back].map(|margin| margin.max(0));
        let start = (front - (span - 1)).max(0).into();
        let windows = Windows { start, count, stride: 1, size: kernel[at] as usize, dilation: dilations[at] };
        slides.push(Slide { windows, margins, back: margins[1] });
    }
    let grouped = call.divided(&turned, 0, w.length(0)? / groups)?;
    let turned = call.flattened(&call.with_axis_moved(&grouped, 1, 2)?, 0..2)?;
    convolved(call, &spread, &turned, groups, &slides)
}

/// What a node's weights and attributes say of its windows.
struct Filter {
    groups: usize,
    kernel: Vec<i64>,
}

impl Filter {
    fn of(call: &Call) -> Outcome<Self> {
        let (x, w) = (call.input(0)?, call.input(1)?);
        call.dtype_of(&[0, 1, 2])?;
        let lengths: Vec<_> = (0..w.rank()).map(|axis| w.length(axis)).collect::<Outcome<_>>()?;
        let groups = usize::try_from(call.int_or("group", 1)?).unwrap_or(0);
        if w.rank() != x.rank() || w.is_empty() || groups == 0 || !lengths[0].is_multiple_of(groups) {
            return Err(format!("{} in {groups} groups", misfit(x, w)));
        }
        let kernel: Vec<_> = lengths[2..].iter().map(|&length| length as i64).collect();
        if call.ints("kernel_shape")?.is_some_and(|given| !given.is_empty() && given != kernel) {
            return Err(format!("its `kernel_shape` differs from that of its weights, {}", show(&w.shape())));
        }
        Ok(Self { groups, kernel })
    }
}

fn misfit(x: &Value, w: &Value) -> String {
    format!("weights of shape {} do not suit an input of shape {}", show(&w.shape()), show(&x.shape()))
}

/// With the node's bias. The shapes of the input and the weights must have been checked.
fn convolved(call: &Call, x: &Value, w: &Value, groups: usize, slides: &[Slide]) -> Outcome<Value> {
    let lengths: Vec<_> = (0..w.rank()).map(|axis| w.length(axis)).collect::<Outcome<_>>()?;
    let (outputs, inputs, taps) = (lengths[0] / groups, lengths[1], lengths[2..].iter().product::<usize>());
    let (channels, rank) = (Size::from((inputs * groups) as i64), x.rank());

    let mut shape = x.shape();
    shape[1] = channels;
    let x = if shape[1].is(1) && x.size(1).is(1) {
        x.clone()
    } else {
        call.moved(x, Frame::spanning(&shape, &[1], &[x])?)?.into()
    };
    let windows = call.flattened(&windowed(call, &x, slides, 0.0)?, rank..2 * rank - 2)?;
    let w = call.reshaped(w, &sizes(&[groups, outputs, inputs, taps]), None)?;
    let matrix = |w: &Value, depth: usize| {
        let blocks = if groups == 1 { vec![depth, outputs] } else { vec![groups, depth, outputs] };
        call.whole(&call.reshaped(&call.transposed(w, &[0, 3, 2, 1])?, &sizes(&blocks), None)?)
    };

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
    let is_depthwise = inputs == 1 && outputs == 1 && groups > 1 && taps <= MOST_DEPTHWISE_TAPS;
    let (mut operands, mut weights) = (Vec::new(), Vec::new());
    if is_depthwise || taps == 1 || taps <= MOST_PRODUCTS && inputs >= FEWEST_CHANNELS {
        let frame = points.without(1, windows.size(1)).with_row(&[1])?;
        let live = Vec::from_iter((0..taps).filter(|&tap| meets_input(slides, &x, tap)));
        for tap in if live.is_empty() { vec![0] } else { live } {
            operands.push(call.fitted(&call.at(&windows, rank, tap)?, &frame)?);
            let w = call.at(&w, 3, tap)?;
            weights.push(if is_depthwise {
                call.whole(&call.flattened(&w, 0..4)?)?
            } else {
                matrix(&w, inputs)?
            });
        }
    } else {
        let (windows, mut frame) = (call.divided(&windows, 1, inputs)?, points.without(1, windows.size(1)));
        frame.axes.insert(1, frame.axes[1].clone());
        let frame =
            [1, 2, rank + 1].into_iter().fold(frame, |frame, axis| frame.without(axis, windows.size(axis)));
        operands.push(call.fitted(&windows, &frame.with_row(&[1, rank + 1, 2])?)?);
        weights.push(matrix(&w, taps * inputs)?);
    }
    let bias = call.optional(2).map(|bias| {
        call.expect_shape("`B`", bias, &sizes(&lengths[..1]))?;
        call.whole(bias)
    });
    let bias = bias.transpose()?;
    let sums = raw::map_to_one(points.lists.len(), &operands, |rows| {
        let terms =
            rows.iter().zip(&weights).map(|(&row, &w)| if is_depthwise { row * w } else { row.matmul(w) });
        terms.chain(bias).reduce(|sum: Tensor, term| sum + term).ok_or_else(|| misfit(&x, &w))
    })?;
    points.axes.pop();
    Ok(Data::new(sums, points.without(1, Size::from(lengths[0] as i64)).with_row(&[1])?, x.dtype()).into())
}

/// Whether a place of the window ever lies on the input rather than on its padding.
fn meets_input(slides: &[Slide], x: &Value, tap: usize) -> bool {
    let [Slide { windows, margins, .. }] = slides else { return true };
    let (Some(start), Some(count), Some(length)) =
        (windows.start.fixed(), windows.count.fixed(), x.size(2).fixed())
    else {
        return true;
    };
    let first = start + tap as i64 * windows.dilation - margins[0];
    first < length && first + (count - 1) * windows.stride >= 0
}
