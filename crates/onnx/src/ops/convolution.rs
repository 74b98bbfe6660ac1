//! Convolutions, as products over windows. The channels are the row, so a window is a view and copies nothing.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};

use super::windows::{Slide, Taps, slides};
use crate::call::Call;
use crate::data::{Axis, Data};
use crate::size::{show, sizes};
use crate::value::Value;

/// Up to this many places of a window each get a product of their own.
const MOST_PRODUCTS: usize = 64;
/// So do only this many if they are consecutive in a signal of few channels. More are one row of the signal's memory.
const MOST_THIN_PRODUCTS: usize = 16;
const FEWEST_CHANNELS: usize = 8;
/// A window of up to so many places, over at least so many channels, has a weight for each. Others have one for all.
const MOST_SEPARATE_WEIGHTS: usize = 16;
const FEWEST_SEPARATE_CHANNELS: usize = 8;
/// Up to this many places times outputs are written out where each channel is a group.
const MOST_DEPTHWISE_TAPS: usize = 128;

pub(super) fn conv(call: &Call) -> Outcome<Value> {
    let (x, w) = (call.ranked(3)?, call.input(1)?);
    let Filter { groups, kernel } = Filter::of(call)?;
    call.agree(&x.size(1), &w.size(1).scaled(groups as i64)).map_err(|_| misfit(x, w))?;
    let shape = [groups, w.length(0)? / groups, w.length(1)?, kernel.iter().product::<i64>() as usize];
    let (w, bias) = (call.reshaped(w, &sizes(&shape), None)?, bias(call, groups, shape[1])?);
    call.flattened(&convolved(call, x, &w, bias, &slides(call, x, &kernel)?)?, 1..3)
}

/// What a node's weights and attributes say of its windows.
pub(super) struct Filter {
    pub groups: usize,
    pub kernel: Vec<i64>,
}

impl Filter {
    pub fn of(call: &Call) -> Outcome<Self> {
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

pub(super) fn misfit(x: &Value, w: &Value) -> String {
    format!("weights of shape {} do not suit an input of shape {}", show(&w.shape()), show(&x.shape()))
}

/// The node's bias, for each output of each group.
pub(super) fn bias(call: &Call, groups: usize, outputs: usize) -> Outcome<Option<Value>> {
    let bias = call.optional(2).map(|bias| {
        call.expect_shape("`B`", bias, &sizes(&[groups * outputs]))?;
        call.reshaped(bias, &sizes(&[groups, outputs]), None)
    });
    bias.transpose()
}

/// By weights of `[groups, outputs, inputs, places]`, which must suit the input. The result has an axis for the groups
/// and one for their outputs.
pub(super) fn convolved(
    call: &Call,
    x: &Value,
    w: &Value,
    bias: Option<Value>,
    slides: &[Slide],
) -> Outcome<Value> {
    let [groups, outputs, inputs, places] = [w.length(0)?, w.length(1)?, w.length(2)?, w.length(3)?];
    let taps = Taps::new(call, x, ((inputs * groups) as i64).into(), slides, 0.0)?;
    let mut live =
        Vec::from_iter((0..places.min(MOST_DEPTHWISE_TAPS)).filter(|&tap| meets_input(slides, x, tap)));
    live.extend(live.is_empty().then_some(0));
    let is_depthwise = inputs == 1 && groups > outputs && places * outputs <= MOST_DEPTHWISE_TAPS;
    let is_thin = inputs < FEWEST_CHANNELS && slides.len() == 1;

    let sums = if is_depthwise {
        depthwise(call, &taps, &live, w, bias)?
    } else if places <= if is_thin { MOST_THIN_PRODUCTS } else { MOST_PRODUCTS } {
        let terms = live.iter().map(|&tap| Ok((taps.rows(call, tap)?, matrix_at(call, w, tap)?)));
        products(call, &taps, terms.collect::<Outcome<_>>()?, bias)?
    } else {
        products(call, &taps, vec![(joined(call, &taps, inputs)?, matrix(call, w)?)], bias)?
    };
    let mut frame = taps.frame((groups as i64).into());
    frame.axes.insert(2, Axis::Repeat((outputs as i64).into()));
    Ok(Data::new(sums, frame.with_row(if is_depthwise { &[2, 1] } else { &[1, 2] })?, x.dtype()).into())
}

/// Each whole window as one row, by group, place and channel.
fn joined(call: &Call, taps: &Taps, inputs: usize) -> Outcome<Tensor> {
    let (windows, mut frame) = (call.divided(&taps.windows, 1, inputs)?, taps.points.clone());
    frame.axes.insert(1, frame.axes[1].clone());
    let row = [1, windows.rank() - 1, 2];
    let frame = row.into_iter().fold(frame, |frame, axis| frame.without(axis, windows.size(axis)));
    call.fitted(&windows, &frame.with_row(&row)?)
}

/// The weights of some places as one matrix, by place and input, with a block for each group if there are several.
fn matrix(call: &Call, w: &Value) -> Outcome<Tensor> {
    let blocks = [w.length(0)?, w.length(3)? * w.length(2)?, w.length(1)?];
    let shape = sizes(&blocks[usize::from(blocks[0] == 1)..]);
    call.whole(&call.reshaped(&call.transposed(w, &[0, 3, 2, 1])?, &shape, None)?)
}

/// That of one place. Users save a model's weights, so which places share one must never change.
fn matrix_at(call: &Call, w: &Value, place: usize) -> Outcome<Tensor> {
    let (inputs, places) = (w.length(2)?, w.length(3)?);
    if places == 1 || places <= MOST_SEPARATE_WEIGHTS && inputs >= FEWEST_SEPARATE_CHANNELS {
        return matrix(call, &call.at(w, 3, place)?);
    }
    Ok(matrix(call, w)?.narrow(-2, place * inputs..(place + 1) * inputs))
}

/// The sum of some rows, each times the weights of its places.
fn products(call: &Call, taps: &Taps, terms: Vec<(Tensor, Tensor)>, bias: Option<Value>) -> Outcome<Tensor> {
    let bias = bias.map(|bias| call.whole(&call.flattened(&bias, 0..2)?)).transpose()?;
    raw::map_to_one(taps.points.lists.len(), &Vec::from_iter(terms.iter().map(|&(rows, _)| rows)), |rows| {
        Ok(sum(rows.iter().zip(&terms).map(|(row, &(_, matrix))| row.matmul(matrix)).chain(bias)))
    })
}

/// Where each group has one input, every output of it is a sum of elementwise products. The outputs lie one after another.
fn depthwise(call: &Call, taps: &Taps, live: &[usize], w: &Value, bias: Option<Value>) -> Outcome<Tensor> {
    let row = |numbers: &Value| call.whole(&call.flattened(numbers, 0..numbers.rank())?);
    let (groups, count, mut outputs) = (w.length(0)?, w.length(1)?, Vec::new());
    for output in 0..count {
        let column = |all: Tensor| all.reshape([groups, count]).slice(output..output + 1).flatten();
        let weights = live.iter().map(|&tap| match count {
            1 => row(&call.at(w, 3, tap)?),
            _ => matrix_at(call, w, tap).map(column),
        });
        let bias = bias.as_ref().map(row).transpose()?.map(|all| if count == 1 { all } else { column(all) });
        outputs.push((weights.collect::<Outcome<Vec<_>>>()?, bias));
    }
    let rows: Vec<_> = live.iter().map(|&tap| taps.rows(call, tap)).collect::<Outcome<_>>()?;
    raw::map_to_one(taps.points.lists.len(), &rows, |rows| {
        let sums = outputs.iter().map(|(weights, bias)| {
            sum(bias.iter().copied().chain(rows.iter().zip(weights).map(|(&row, &w)| row * w)))
        });
        let sums = Vec::from_iter(sums);
        Ok(if let [only] = sums[..] { only } else { Tensor::concat(sums) })
    })
}

fn sum(terms: impl Iterator<Item = Tensor>) -> Tensor {
    terms.reduce(|sum, term| sum + term).expect("a window has a place")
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
