//! The time of a whole call, from that of its layers' steps.

use super::cost::LayerClocks;
use super::group::Group;
use super::placement::Placement;
use super::recurrence::Recurrence;
use crate::context::Context;
use crate::hardware::costs::{CLOCKS_PER_US, conversion_us};

/// The layers and the tiles of the batch that run at once, and the steps of a launch that has several passes.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub layers: usize,
    pub tiles: usize,
    pub chunk: usize,
}

/// A recurrence on groups of one shape, which runs at the pace of its slowest layer.
pub(super) struct Pipeline<'a> {
    context: &'a Context,
    recurrence: &'a Recurrence,
    group: Group,
    slowest: LayerClocks,
    /// The numbers of each step that are converted ahead, if any are.
    converted: Option<f64>,
}

impl<'a> Pipeline<'a> {
    /// `producer_set` is the producers that share an iteration.
    pub fn new(
        context: &'a Context,
        recurrence: &'a Recurrence,
        group: Group,
        placements: &[Placement],
        producer_set: usize,
    ) -> Self {
        let runs = recurrence.chain.runs.iter();
        let layers = runs
            .map(|run| LayerClocks::of(context, recurrence, run, group, &placements[run.cell], producer_set));
        let slowest = layers.fold(LayerClocks::default(), |a, b| LayerClocks {
            start: a.start.max(b.start),
            hop: a.hop.max(b.hop),
            step: a.step.max(b.step),
        });
        let converted =
            group.copies_inputs.then(|| recurrence.typical_rows as f64 * recurrence.converted_width() as f64);
        Self { context, recurrence, group, slowest, converted }
    }

    pub fn iteration_clocks(&self) -> f64 {
        self.slowest.step / self.group.subtiles as f64
    }

    /// The time of a call, on the line through those of one step and of the typical length.
    pub fn estimate_us(&self, spread: Spread, steps: usize) -> f64 {
        let typical = self.recurrence.typical_steps;
        let first = self.call_us(spread, 1);
        let per_step = (self.call_us(spread, typical) - first) / (typical - 1).max(1) as f64;
        first - per_step + steps as f64 * per_step
    }

    fn call_us(&self, Spread { layers, tiles, chunk }: Spread, steps: usize) -> f64 {
        let (target, group) = (&self.context.request.target, self.group);
        let waves = self.recurrence.tiles(group.rows * group.subtiles).div_ceil(tiles);
        let each = if layers < self.recurrence.chain.layers() { steps.min(chunk) } else { steps };
        let launches = waves as f64 * steps as f64 / each as f64;
        let converting = self.converted.map_or(0.0, |numbers| {
            target.resident_costs.launch_gap_us + conversion_us(numbers * steps as f64, target.sm_count)
        });
        converting + launches * self.launch_clocks(layers, each) / CLOCKS_PER_US
    }

    /// One launch with this many layers at once: the pipeline fills, then runs at the pace of a step.
    fn launch_clocks(&self, at_once: usize, steps: usize) -> f64 {
        let (LayerClocks { start, hop, step }, last) = (self.slowest, self.recurrence.chain.layers() - 1);
        let (pass, earlier_passes, position) = (start + steps as f64 * step, last / at_once, last % at_once);
        self.context.request.target.resident_costs.launch_clocks
            + earlier_passes as f64 * pass.max(at_once as f64 * hop)
            + position as f64 * hop
            + pass
    }
}
