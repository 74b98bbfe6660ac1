//! ConvTranspose, as a convolution that moves by 1 and multiplies no inserted zeros.
//!
//! With a stride of `s`, element `s * q + r` of the result is the sum over `t` of `x[q - t] * w[s * t + r]`. So each
//! *phase* `r` is an output of its own at position `q`, and the phases are then put between the positions.

use wavefold_dsl::raw::Outcome;

use super::convolution::{Filter, bias, convolved, misfit};
use super::windows::{Slide, span, steps};
use crate::call::Call;
use crate::movement::Windows;
use crate::size::{Size, sizes};
use crate::value::Value;

/// What a node does along one spatial axis.
struct Spread {
    stride: i64,
    dilation: i64,
    /// What is cut from the front of the whole result.
    front: i64,
    /// How much longer the result is than the input times the stride.
    growth: i64,
}

pub(super) fn conv_transpose(call: &Call) -> Outcome<Value> {
    let (x, w) = (call.ranked(3)?, call.input(1)?);
    let Filter { groups, kernel } = Filter::of(call)?;
    call.agree(&x.size(1), &w.size(0)).map_err(|_| misfit(x, w))?;
    let (spreads, inputs, outputs) = (spreads(call, x, &kernel)?, w.length(0)? / groups, w.length(1)?);
    let lengths =
        spreads.iter().zip(2..).map(|(it, axis)| (&x.size(axis).scaled(it.stride) + it.growth).dimension());
    let lengths: Vec<_> = lengths.collect::<Outcome<_>>()?;

    // The weights become [group, input, output], and then a place and a phase for each axis.
    let (mut w, mut slides) = (call.divided(w, 0, inputs)?, Vec::new());
    for (at, spread) in spreads.iter().enumerate() {
        w = spread.by_phase(call, &w, 3 + 2 * at)?;
        slides.push(spread.slide(&x.size(2 + at), w.length(3 + 2 * at)?)?);
    }
    let [places, phases] = [3, 4].map(|first| (first..w.rank()).step_by(2));
    let order = Vec::from_iter([0].into_iter().chain(phases).chain([2, 1]).chain(places));
    let w = call.flattened(&call.transposed(&w, &order)?, 1..2 + spreads.len())?;
    let w = call.flattened(&w, 3..w.rank())?;
    let bias = bias(call, groups, outputs)?.map(|bias| {
        let shape = sizes(&[groups, w.length(1)? / outputs, outputs]);
        call.flattened(&call.expanded(&bias.unsqueezed(1), &shape)?, 1..3)
    });
    let mut y = convolved(call, x, &w, bias.transpose()?, &slides)?;

    // In [batch, group, output, position...], the outermost phase that is left leads the outputs.
    for (at, (spread, length)) in spreads.iter().zip(&lengths).enumerate() {
        let phased = call.divided(&y, 2, y.length(2)? / spread.stride as usize)?;
        let listed = call.data(&phased)?.unpacked(2)?.into();
        let whole = call.flattened(&call.with_axis_moved(&listed, 2, 4 + at)?, 3 + at..5 + at)?;
        y = call.range(&whole, 3 + at, &spread.front.rem_euclid(spread.stride).into(), length, 1)?;
    }
    call.flattened(&y, 1..3)
}

fn spreads(call: &Call, x: &Value, kernel: &[i64]) -> Outcome<Vec<Spread>> {
    let (spatial, mode) = (kernel.len(), call.text_or("auto_pad", "NOTSET")?);
    let attribute = |name: &str, count, least| steps(name, call.ints(name)?, count, least);
    let (strides, dilations) = (attribute("strides", spatial, 1)?, attribute("dilations", spatial, 1)?);
    let (pads, extras) = (attribute("pads", 2 * spatial, 0)?, attribute("output_padding", spatial, 0)?);
    let wanted = call.ints("output_shape")?.filter(|shape| !shape.is_empty());
    let wanted = wanted
        .map(|shape| steps("output_shape", Some(&shape[shape.len().saturating_sub(spatial)..]), spatial, 1));
    let wanted = wanted.transpose()?;
    let spread = |at: usize| {
        let (stride, dilation) = (strides[at], dilations[at]);
        let surplus = span(kernel[at], dilation)? - stride + extras[at];
        let halved = |total: i64| {
            let front = (total.max(0) + i64::from(mode != "SAME_UPPER")) / 2;
            [front, total - front]
        };
        let [front, back] = match (&wanted, mode) {
            (Some(wanted), _) => halved((x.length(2 + at)? as i64 * stride) + surplus - wanted[at]),
            (None, "SAME_UPPER" | "SAME_LOWER") => halved(surplus),
            (None, "VALID") => [0, 0],
            (None, "NOTSET" | "") => [pads[at], pads[at + spatial]],
            _ => return Err(format!("its `auto_pad` of `{mode}` is unknown")),
        };
        Ok(Spread { stride, dilation, front, growth: surplus - front - back })
    };
    (0..spatial).map(spread).collect()
}

impl Spread {
    /// The weights with one axis as two: the places of a window, last first, and the phases.
    fn by_phase(&self, call: &Call, w: &Value, axis: usize) -> Outcome<Value> {
        let zeros_after = |w: &Value, axis: usize, count: i64| {
            call.padded(w, axis, [0.into(), count.into()], "constant", &Value::scalar(w.dtype(), 0.0))
        };
        let mut w = w.clone();
        if self.stride > 1 && self.dilation > 1 {
            let span = span(w.length(axis)? as i64, self.dilation)?;
            let spaced = zeros_after(&w.unsqueezed(axis + 1), axis + 1, self.dilation - 1)?;
            w = call.range(&call.flattened(&spaced, axis..axis + 2)?, axis, &0.into(), &span.into(), 1)?;
        }
        let whole = zeros_after(&w, axis, (-(w.length(axis)? as i64)).rem_euclid(self.stride))?;
        call.reversed(&call.divided(&whole, axis, self.stride as usize)?, axis)
    }

    /// The windows of so many places for each position that the result keeps some phase of.
    fn slide(&self, length: &Size, places: usize) -> Outcome<Slide> {
        let dilation = if self.stride == 1 { self.dilation } else { 1 };
        let start = self.front.div_euclid(self.stride) - (places as i64 - 1) * dilation;
        // How far the last position lies beyond the input's.
        let beyond = (self.front + self.growth - 1).div_euclid(self.stride) + 1;
        let count = (length + (beyond - self.front.div_euclid(self.stride))).dimension()?;
        let windows = Windows { start: start.max(0).into(), count, stride: 1, size: places, dilation };
        Ok(Slide { windows, margins: [(-start).max(0), beyond.max(0)], back: beyond.max(0) })
    }
}
