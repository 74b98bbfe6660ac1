//! Pools: a few places of a window are combined as they are, and more by a fold.

use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::Binary;

use super::windows::{Slide, Taps, slides, windowed};
use crate::call::{self, Call};
use crate::data::Data;
use crate::size::Size;
use crate::term::Term;
use crate::value::Value;

/// Up to this many places of a window are written out.
const MOST_TAPS: usize = 64;

/// Combines the elements of each window. The padding is `fill`.
fn pooled(call: &Call, x: &Value, slides: &[Slide], op: Binary, fill: f64) -> Outcome<Value> {
    let count = slides.iter().map(|slide| slide.windows.size).fold(1, usize::saturating_mul);
    let has_rows = x.size(1).fixed().is_some() && !x.is_empty() && (x.varies(1) || x.size(1).is(1));
    if count > MOST_TAPS || !has_rows {
        let places = Vec::from_iter(x.rank()..x.rank() + slides.len());
        let pooled = call.reduced(&windowed(call, x, slides, fill)?, &places, op)?;
        return places.iter().try_rfold(pooled, |pooled, &axis| call.squeezed(&pooled, axis));
    }
    let taps = Taps::new(call, x, x.size(1), slides, fill)?;
    let rows: Vec<_> = (0..count).map(|tap| taps.rows(call, tap)).collect::<Outcome<_>>()?;
    let results = raw::map_to_one(taps.points.lists.len(), &rows, |rows| {
        Ok(rows[1..].iter().fold(Term::from(rows[0]), |total, &row| total.binary(op, row.into())).tensor())
    })?;
    Ok(Data::new(results, taps.frame(x.size(1)).with_row(&[1])?, x.dtype()).into())
}

pub(super) fn pool(call: &Call) -> Outcome<Value> {
    let x = call.ranked(3)?;
    let slides = slides(call, x, call.ints("kernel_shape")?.ok_or_else(|| call::missing("kernel_shape"))?)?;
    if call.node.op_type == "MaxPool" {
        return pooled(call, x, &slides, Binary::Max, f64::NEG_INFINITY);
    }
    let (sums, counts_pads) = (pooled(call, x, &slides, Binary::Add, 0.0)?, call.flag("count_include_pad")?);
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
    let counts = pooled(call, &Value::filled(&shape, x.dtype(), 1.0), &counted, Binary::Add, 0.0)?;
    // A dilated window may hold nothing but padding.
    call.zipped(&sums, &counts, |sum, count| sum / count.max(1.0))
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
