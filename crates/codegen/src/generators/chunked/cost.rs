//! The time that the kernels take.

use wavefold_ir::{DType, Decay};

use super::layout::{Columns, KeyRows, Pieces};
use super::scan::{SPAN, SQUARE, Scan};
use crate::context::Context;
use crate::hardware::costs::{CLOCKS_PER_US, chunked as costs};

/// Each piece starts by going through the summaries of all before it.
const MOST_PIECES: usize = 16;
/// Summaries have 16 bits. With a constant decay they all round the same way, so their errors add up.
const MOST_BF16_PIECES: usize = 8;
const MOST_SEGMENTS: usize = 256;
/// The lengths from which pieces may be used.
const LONG_CALLS: [usize; 6] = [512, 1024, 2048, 4096, 8192, 16384];

/// The clocks from one chunk to the next, with this many blocks on a multiprocessor.
fn pace(scan: &Scan, layout: &Columns, blocks: usize) -> f64 {
    let (squares, sides) = ((scan.padded_keys() / SQUARE) as f64, (scan.readers() + scan.writers()) as f64);
    let pairs = (scan.readers() * scan.writers()) as f64;
    let per_square = match scan.step.decay {
        Decay::PerKey => costs::LEVELS_CLOCKS + costs::LEVELS_PAIR_CLOCKS * pairs,
        _ => costs::PAIR_CLOCKS * pairs,
    };
    let preparing = squares * (per_square + costs::OPERATION_CLOCKS * scan.operations as f64)
        + costs::PREPARING_CLOCKS * scan.readers() as f64;
    let busy =
        blocks as f64 * (preparing + layout.consumers() as f64 * squares * sides * costs::PRODUCT_CLOCKS);
    let consumer = busy.max(costs::CHUNK_LATENCY_CLOCKS + squares * sides * costs::PRODUCT_LATENCY_CLOCKS);
    let producer = costs::FETCH_CLOCKS + costs::ONE_WARP_SLOWDOWN * preparing + consumer;
    consumer.max(producer / layout.slots as f64)
}

/// Of a launch in which each block takes some steps.
fn launch_us(context: &Context, scan: &Scan, layout: &Columns, blocks: usize, steps: usize) -> f64 {
    let sm_count = context.request.target.sm_count;
    let (waves, together) =
        (blocks.div_ceil(sm_count * layout.together), blocks.div_ceil(sm_count).min(layout.together));
    waves as f64
        * (costs::START_US + steps.div_ceil(SQUARE) as f64 * pace(scan, layout, together) / CLOCKS_PER_US)
}

fn whole_us(context: &Context, scan: &Scan, layout: &Columns, steps: usize) -> f64 {
    launch_us(
        context,
        scan,
        layout,
        scan.all_heads(context).saturating_mul(layout.slices(scan, false)),
        steps,
    )
}

pub(super) fn columns_us(context: &Context, scan: &Scan, layout: &Columns) -> f64 {
    whole_us(context, scan, layout, scan.steps(context))
}

fn pieces_us(
    context: &Context,
    scan: &Scan,
    &Pieces { ref layout, count, .. }: &Pieces,
    steps: usize,
) -> f64 {
    let each = [(count - 1, true), (count, false)].map(|(pieces, summarises)| {
        let blocks = scan.all_heads(context).saturating_mul(pieces * layout.slices(scan, summarises));
        launch_us(context, scan, layout, blocks, steps.div_ceil(count))
    });
    each.iter().sum::<f64>() + count as f64 * costs::SUMMARY_US
}

/// The fastest way to cut the longest calls, if that clearly beats `whole`.
pub(super) fn best_pieces(
    context: &Context,
    scan: &Scan,
    whole: &Columns,
    layouts: &[Columns],
) -> Option<Pieces> {
    let longest = LONG_CALLS[LONG_CALLS.len() - 1];
    let most = if scan.element == DType::Bf16 { MOST_BF16_PIECES } else { MOST_PIECES };
    let ways = layouts
        .iter()
        .flat_map(|&layout| (2..=most).map(move |count| Pieces { layout, count, from_steps: 0 }));
    let us = |pieces: &Pieces| pieces_us(context, scan, pieces, longest);
    let best = ways.min_by(|a, b| us(a).total_cmp(&us(b)))?;
    let gains = |&steps: &usize| {
        costs::PIECES_MARGIN * pieces_us(context, scan, &best, steps) < whole_us(context, scan, whole, steps)
    };
    Some(Pieces { from_steps: LONG_CALLS.into_iter().find(gains)?, ..best })
}

/// Into how many segments to cut each of some heads, so that they fill whole waves of this many blocks.
pub(super) fn best_segments(heads: usize, wave: usize) -> usize {
    let time = |segments: usize| {
        let waves = heads.saturating_mul(segments).div_ceil(wave.max(1)) as f64;
        waves * (1.0 / segments as f64 + costs::SEGMENT_START)
    };
    (1..=MOST_SEGMENTS).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1)
}

pub(super) fn key_rows_us(context: &Context, scan: &Scan, layout: &KeyRows) -> f64 {
    let spans = scan.steps(context).div_ceil(SPAN);
    let blocks = scan.all_heads(context).saturating_mul(layout.segments.min(spans));
    let waves = blocks.div_ceil(context.request.target.sm_count * layout.together) as f64;
    let sides = (scan.readers() + scan.writers()) as f64;
    let span = sides * (scan.padded_values() / SQUARE) as f64 * costs::SPAN_SQUARE_CLOCKS
        + sides
            * if scan.step.decay == Decay::None || scan.sums_decay_gradients() {
                0.0
            } else {
                costs::SPAN_LEVELS_CLOCKS
            }
        + costs::SPAN_OPERATION_CLOCKS * scan.operations as f64
        + if layout.sides == 1 { costs::SPAN_FETCH_CLOCKS } else { 0.0 };
    let clocks = spans.div_ceil(layout.segments) as f64 * span;
    waves * layout.slices(scan) as f64 * (costs::START_US + clocks / CLOCKS_PER_US)
}
