//! The resident generator's cost model, in clock cycles. Its constants are fitted to times on an H100 and an H200.

use wavefold_ir::nests::Nest;
use wavefold_ir::{Binary, Op, Precision, Unary};

use super::group::{Group, Span};
use super::placement::{Placement, Weights};
use super::tick::Tick;
use crate::products::{Engine, Format};
use crate::warpgroups::instruction_clocks;

pub(super) const CLOCKS_PER_US: f64 = 1980.0;
const LAUNCH: f64 = 4100.0;
/// Setting up the barriers and loading the state.
const PASS: f64 = 3750.0;
/// Waits, arrivals and the latency of the elementwise chain.
const TICK: f64 = 350.0;
/// Only a few lanes own a single row, and the others must be kept from acting on it.
const SINGLE_ROW: f64 = 100.0;
const REDUCTION: f64 = 255.0;
/// The meetings at which shares are added.
const POOL: f64 = 120.0;
/// A warp's round trip to L2, and what it fetches in one.
const JOB: f64 = 780.0;
const JOB_BYTES: f64 = 1024.0;
/// What each multiprocessor gets when all of them copy.
const L2_BYTES_PER_CLOCK: f64 = 26.0;

/// What one stage costs.
#[derive(Clone, Copy, Debug)]
pub(super) struct StageCost {
    /// Before the first tick of a pass.
    start: f64,
    /// From a tick's input to its arrival in the stage above.
    hop: f64,
    /// Of all sub-tiles.
    step: f64,
}

impl StageCost {
    /// `loading` has the bytes that loaders move in each tick, and how many share that.
    pub fn new(
        nest: &Nest,
        tick: &Tick,
        placement: &Placement,
        group: Group,
        loading: (usize, usize),
        precision: Precision,
    ) -> Self {
        let (warps, rivals, lanes) =
            (group.warps() as f64, group.warps().div_ceil(4) as f64, group.lanes() as f64);
        // Products of inputs can run while the state is on its way.
        let (mut of_inputs, mut of_state, mut fragments) = (0.0, 0.0, 0.0);
        for (product, &weights) in tick.products.iter().zip(&placement.weights) {
            let is_pooled = group.shares > 1 && tick.finished(product).next().is_some();
            let pooling = if is_pooled { POOL + placement.pool_bytes as f64 / 56.0 } else { 0.0 };
            let total = if tick.is_of_input(product) { &mut of_inputs } else { &mut of_state };
            *total += product_clocks(weights, group) + pooling;
            fragments += (weights.packing.fragments() / group.shares) as f64;
        }
        let operations = tick.lanes.iter().filter_map(|lane| nest.cell[lane.node].op());
        let elementwise = lanes * operations.map(|op| issue_clocks(op, precision)).sum::<f64>();
        let sent_bytes = placement.exchanges.iter().map(|region| region.bytes).sum::<usize>() as f64;
        let phases = tick.exchanges.last().map_or(0, |last| last.phase) as f64;
        let reductions = tick.exchanges.iter().filter(|exchange| exchange.is_reduction).count() as f64;

        let (exchange_bytes, blocks) = (sent_bytes / tick.exchanges.len().max(1) as f64, group.blocks as f64);
        // The second is the part of a carried exchange that holds the compute warps up even when they have other work.
        let (exchange, exposed) = match group.span {
            Span::OneBlock => (0.0, 0.0),
            Span::Cluster => {
                // Each word of a thread is a store to each peer.
                let sent = tick.exchanges.iter().map(|it| {
                    if it.is_reduction { 1 } else { it.parts * words(placement.format(it.node), group) }
                });
                let words = sent.max().unwrap_or(0) as f64;
                (185.0 + 7.0 * blocks + 9.5 * (blocks - 1.0) * words + exchange_bytes / 36.0, 0.63)
            }
            Span::ThroughL2 if placement.marked.is_empty() => (570.0 + exchange_bytes / 19.0, 1.0),
            Span::ThroughL2 => (570.0 + exchange_bytes / 33.0, 1.0),
            Span::Copied => (1680.0 + 19.0 * blocks + exchange_bytes / 40.0, 0.0),
        };
        let fixed = TICK + if group.rows == 1 && group.engine == Engine::Warp { SINGLE_ROW } else { 0.0 };
        let others =
            fixed + of_state + 1.22 * rivals * elementwise + REDUCTION * reductions + phases * exchange;
        let busy = others + of_inputs + exposed * exchange;
        let waiting = if group.span == Span::Copied { others + exchange } else { 0.0 };
        let fetching = if group.span == Span::Copied {
            (sent_bytes + placement.inbox.bytes as f64) / L2_BYTES_PER_CLOCK
        } else {
            0.0
        };
        let (loaded, team) = (loading.0 as f64, loading.1 as f64);
        let loading = (loaded / JOB_BYTES / team).ceil() * team / group.fillers() as f64 * JOB;
        Self {
            start: PASS + 17.3 * fragments * warps,
            hop: 400.0 + 1.5 * busy,
            step: (group.subtiles as f64 * busy.max(loading).max(fetching)).max(waiting),
        }
    }

    pub fn slower(self, other: Self) -> Self {
        Self {
            start: self.start.max(other.start),
            hop: self.hop.max(other.hop),
            step: self.step.max(other.step),
        }
    }

    /// One launch with this many stages at once: the pipeline fills, then runs at the pace of a step.
    pub fn launch(self, stages: usize, at_once: usize, steps: usize) -> f64 {
        let pass = self.start + steps as f64 * self.step;
        let (earlier_passes, position) = ((stages - 1) / at_once, (stages - 1) % at_once);
        LAUNCH
            + earlier_passes as f64 * pass.max(at_once as f64 * self.hop)
            + position as f64 * self.hop
            + pass
    }
}

/// The words in which a thread sends its part of an operand.
fn words(format: Format, group: Group) -> usize {
    if format.suits_warpgroups() { group.lanes().div_ceil(2) * format.parts() } else { group.lanes() }
}

/// One product of one tick, by all warps of a block.
fn product_clocks(Weights { packing, held, .. }: Weights, group: Group) -> f64 {
    let (warps, rivals) = (group.warps() as f64, group.warps().div_ceil(4) as f64);
    let (own, held) = ((packing.fragments() / group.shares) as f64, held as f64);
    if group.engine == Engine::Warpgroup {
        let each = held * instruction_clocks(group.rows, true)
            + (own - held) * instruction_clocks(group.rows, false);
        return 115.0 + rivals * each * if packing.format.parts() == 2 { 1.9 } else { 1.07 };
    }
    let (row_groups, uses) = (group.rows.div_ceil(8) as f64, if packing.is_folded { 2.0 } else { 1.0 });
    let loads = (packing.steps() / group.shares) as f64 * row_groups + own - held;
    (0.28 + 0.47 * rivals) * own * uses * row_groups * fragment_clocks(packing.format)
        + (8.6 + 1.35 * warps) * loads
}

/// The clocks for which multiplying 8 rows, or the only one, by a fragment of weights occupies a scheduler.
fn fragment_clocks(format: Format) -> f64 {
    match format {
        Format::Fma => 3.7,
        Format::SplitF16 => 13.2,
        Format::SplitTf32 => 50.0,
        _ => 6.0,
    }
}

/// The clocks for which one warp's operation on one value occupies its scheduler.
fn issue_clocks(op: &Op, precision: Precision) -> f64 {
    let is_rough = matches!(precision, Precision::F16 | Precision::Bf16);
    match op {
        Op::Unary(Unary::Sigmoid | Unary::Tanh) if is_rough => 8.0,
        Op::Unary(Unary::Neg | Unary::Abs) => 0.0,
        Op::Unary(_) | Op::Binary(Binary::Div) => 16.0,
        Op::Binary(_) | Op::Select => 1.0,
        _ => 0.0,
    }
}
