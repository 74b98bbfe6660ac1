//! The resident generator's cost model. Its constants are the target's [`ResidentCosts`].

use wavefold_ir::schedule::Wavefront;
use wavefold_ir::{Binary, Op, Precision, Unary};

use super::chain::{Cell, Run};
use super::group::Group;
use super::iteration::{Exchange, Iteration, Part};
use super::placement::{Placement, Weights};
use super::recurrence::Recurrence;
use crate::cell::matmuls::{Packing, packed_weights};
use crate::context::Context;
use crate::cuda::{Engine, Format};
use crate::hardware::ResidentCosts;
use crate::hardware::costs::resident::{FEWEST_WEIGHTS_APART, LARGE_TILE_BYTES, LOAD_BYTES};
use crate::hardware::costs::{CLOCKS_PER_US, conversion_us, instruction_clocks};
use crate::plan::Scope;

/// Whether it is worth pricing to run a layer at a time, with only what its carries need inside the recurrence.
pub(super) fn may_gain_apart(context: &Context, wavefront: &Wavefront) -> bool {
    let Ok(recurrences) = Recurrence::all(context, wavefront) else {
        return wavefront.members.iter().any(|member| packed_weights(context, member) > 0);
    };
    let is_large =
        wavefront.members.iter().any(|member| packed_weights(context, member) >= FEWEST_WEIGHTS_APART);
    let Recurrence { chain, iterations, .. } = &recurrences[0];
    let is_burdened = chain.cells.iter().zip(iterations).any(|(cell, iteration)| {
        let nest = &cell.view.nest;
        let is_recurrent = nest.recurrent_values(cell.time);
        let weights = |wanted: bool| -> usize {
            let matmuls = nest.matmuls().filter(|&(matmul, ..)| is_recurrent[matmul] == wanted);
            matmuls.map(|(_, _, matrix)| nest.cell[matrix].shape.elements()).sum()
        };
        let is_needless = |exchange: &Exchange| !is_recurrent[exchange.node];
        weights(false) > weights(true) || iteration.exchanges.iter().any(is_needless)
    });
    is_large || is_burdened && chain.runs.iter().all(|run| run.feeds.is_empty())
}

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

#[derive(Clone, Copy, Default)]
struct LayerClocks {
    /// Before the first iteration of a pass.
    start: f64,
    /// From an iteration's input to its arrival in the layer above.
    hop: f64,
    /// Of all sub-tiles.
    step: f64,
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
        let layers = recurrence.chain.runs.iter().map(|run| {
            let (iteration, placement) = (&recurrence.iterations[run.cell], &placements[run.cell]);
            let layer = Layer { costs: &context.request.target.resident_costs, iteration, placement, group };
            let nest = &recurrence.chain.cells[run.cell].view.nest;
            let operations = iteration.lanes.iter().filter_map(|lane| nest.cell[lane.node].op());
            let issued: f64 = operations.map(|op| layer.issue_clocks(op, context.request.precision)).sum();
            let issued = issued + layer.access_clocks(&recurrence.chain.cells[run.cell]);
            layer.clocks(issued, layer.loading_clocks(run, producer_set))
        });
        let slowest = layers.fold(LayerClocks::default(), |a, b| LayerClocks {
            start: a.start.max(b.start),
            hop: a.hop.max(b.hop),
            step: a.step.max(b.step),
        });
        let converted =
            group.copies_inputs.then(|| recurrence.typical_rows as f64 * recurrence.converted_width() as f64);
        Self { context, recurrence, group, slowest, converted }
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

/// One cell on one group.
struct Layer<'a> {
    costs: &'a ResidentCosts,
    iteration: &'a Iteration,
    placement: &'a Placement,
    group: Group,
}

impl Layer<'_> {
    /// From the clocks that a warp's operations take for one row, and those that the producers take for an iteration.
    fn clocks(&self, issued: f64, loading: f64) -> LayerClocks {
        let &Self { costs, iteration, placement, group } = self;
        // Matmuls of inputs can run while the state is on its way.
        let (mut of_inputs, mut of_state, mut fragments) = (0.0, 0.0, 0.0);
        for (matmul, &weights) in iteration.matmuls.iter().zip(&placement.weights) {
            let is_split = iteration.split_k_gates(matmul, group) > 0;
            let adding = costs.split_k_clocks
                + placement.split_k_reduction_bytes as f64 / costs.split_k_bytes_per_clock;
            let total = if iteration.is_of_input(matmul) { &mut of_inputs } else { &mut of_state };
            *total += self.matmul_clocks(weights, iteration.at_once(matmul, weights.packing))
                + if is_split { adding } else { 0.0 };
            fragments += weights.fragments() as f64;
        }
        let elementwise = costs.elementwise_factor * self.rivals() * (group.lanes() as f64 * issued);
        let reductions = iteration.exchanges.iter().filter(|exchange| exchange.is_reduction).count() as f64;
        let is_single_row = group.rows == 1 && group.engine == Engine::Warp;
        let fixed = costs.iteration_clocks + if is_single_row { costs.single_row_clocks } else { 0.0 };
        let exchange = self.exchange_clocks(0);
        let phases: f64 = (1..=iteration.last_phase()).map(|phase| self.exchange_clocks(phase)).sum();
        let rescaling: f64 = (0..=iteration.last_phase()).map(|phase| self.rescaling_clocks(phase)).sum();
        let others =
            fixed + of_state + elementwise + costs.reduction_clocks * reductions + phases + rescaling;

        // The part of a carried exchange that holds the compute warps up even when they have other work.
        let exposed = match group.scope {
            Scope::OneBlock | Scope::Copied => 0.0,
            Scope::Cluster => costs.cluster_exposed_part,
            Scope::ThroughL2 => 1.0,
        };
        let hidden = if iteration.defers_inputs() { (1.0 - exposed) * self.exchange_clocks(1) } else { 0.0 };
        let busy = others + (of_inputs - hidden).max(0.0) + exposed * exchange;
        let (waiting, fetching) = match group.scope {
            Scope::Copied => (
                others + exchange,
                (self.sent_bytes() + placement.inbox.bytes as f64) / costs.l2_bytes_per_clock,
            ),
            _ => (0.0, 0.0),
        };
        LayerClocks {
            start: costs.pass_clocks + costs.weight_fragment_clocks * fragments * group.warps() as f64,
            hop: costs.hop_clocks + costs.hop_iterations * busy,
            step: (group.subtiles as f64 * busy.max(loading).max(fetching)).max(waiting),
        }
    }

    /// What one row's loads from the inbox and stores add, beyond the one of each that any iteration has.
    fn access_clocks(&self, cell: &Cell) -> f64 {
        let at_each_step = cell.results.iter().filter(|write| cell.stores_throughout(write));
        let stores: usize = at_each_step.map(|write| self.iteration.segments[write.value].len()).sum();
        let loads = self.iteration.inbox.iter().filter(|delivery| delivery.part != Part::Operand).count();
        self.costs.store_clocks * stores.saturating_sub(1) as f64
            + self.costs.own_load_clocks * loads.saturating_sub(1) as f64
    }

    /// The warps that share a scheduler.
    fn rivals(&self) -> f64 {
        self.group.warps().div_ceil(4) as f64
    }

    fn sent_bytes(&self) -> f64 {
        self.placement.exchanges.iter().map(|region| region.bytes).sum::<usize>() as f64
    }

    fn rescaling_clocks(&self, phase: usize) -> f64 {
        let &Self { costs, iteration, placement, group } = self;
        let rescaled =
            Vec::from_iter(iteration.in_phase(phase).filter(|&at| iteration.is_rescaled(at, group)));
        let each = rescaled.iter().map(|&at| match iteration.stays(at, group) {
            true => costs.measured_row_clocks * self.rivals() * group.lanes() as f64,
            false => {
                costs.rewriting_clocks
                    + placement.exchanges[at].bytes as f64 / costs.rewritten_bytes_per_clock
            }
        });
        if rescaled.is_empty() { 0.0 } else { costs.rescaling_clocks + each.sum::<f64>() }
    }

    /// Of all exchanges of a phase.
    fn exchange_clocks(&self, phase: usize) -> f64 {
        let &Self { costs, iteration, placement, group } = self;
        let gathered = || iteration.in_phase(phase).filter(|&at| !iteration.exchanges[at].is_scattered);
        let sums = iteration.sums(phase).count();
        let bytes =
            gathered().map(|at| placement.exchanges[at].bytes).sum::<usize>() + group.scattered_bytes(sums);
        let (bytes, blocks) = (bytes as f64, group.blocks as f64);
        let polls = if group.scope == Scope::ThroughL2 { group.blocks * sums * group.lanes() / 2 } else { 0 };
        let adding =
            if sums > 0 { costs.scatter_clocks } else { 0.0 } + costs.polled_sum_clocks * polls as f64;
        adding
            + match group.scope {
                _ if bytes == 0.0 => 0.0,
                Scope::OneBlock => 0.0,
                Scope::Cluster => {
                    let sent = gathered().map(|at| match iteration.exchanges[at] {
                        Exchange { is_reduction: true, .. } => 1,
                        Exchange { parts, .. } if iteration.is_rescaled(at, group) => {
                            parts * stores(Format::Whole, group)
                        }
                        Exchange { parts, node, .. } => parts * stores(placement.format(node), group),
                    });
                    costs.cluster_clocks
                        + costs.cluster_clocks_per_block * blocks
                        + costs.cluster_store_clocks
                            * (blocks - 1.0)
                            * (sent.sum::<usize>() + (sums * group.lanes()).div_ceil(4)) as f64
                        + bytes / costs.cluster_bytes_per_clock
                }
                Scope::ThroughL2 if placement.marked.is_empty() => {
                    costs.l2_clocks + bytes / costs.tagged_bytes_per_clock
                }
                Scope::ThroughL2 => costs.l2_clocks + bytes / costs.marked_bytes_per_clock,
                Scope::Copied => {
                    costs.copied_clocks
                        + costs.copied_clocks_per_block * blocks
                        + bytes / costs.copied_bytes_per_clock
                }
            }
    }

    fn loading_clocks(&self, run: &Run, producer_set: usize) -> f64 {
        let (bytes, producer_set) = (self.placement.loaded_bytes(self.iteration, run), producer_set as f64);
        let is_slow = run.feeds.is_empty() && bytes > LARGE_TILE_BYTES;
        let bytes = bytes as f64 * if is_slow { self.costs.large_tile_factor } else { 1.0 };
        (bytes / LOAD_BYTES / producer_set).ceil() * producer_set / self.group.inbox_producers() as f64
            * self.costs.load_clocks
    }

    /// One matmul of one iteration, by all warps of a block.
    fn matmul_clocks(&self, weights: Weights, at_once: Packing) -> f64 {
        let (&Self { costs, group, .. }, packing) = (self, weights.packing);
        let (own, held) = (weights.fragments() as f64, weights.held as f64);
        let (steps, turns) =
            ((packing.steps() / weights.k_slices) as f64, packing.gates.div_ceil(at_once.gates) as f64);
        if group.engine == Engine::Warpgroup {
            let each = held * instruction_clocks(group.rows, true)
                + (own - held) * instruction_clocks(group.rows, false);
            let factor = match packing.format.parts() {
                2 => costs.split_warpgroup_matmul_factor,
                _ => costs.warpgroup_matmul_factor,
            };
            return turns * costs.warpgroup_matmul_clocks + self.rivals() * each * factor;
        }
        let fragment = match packing.format {
            Format::Fma => costs.fma_fragment_clocks,
            Format::SplitF16 => costs.split_f16_fragment_clocks,
            Format::SplitTf32 => costs.split_tf32_fragment_clocks,
            _ => costs.plain_fragment_clocks,
        };
        // On tensor cores a folded fragment takes two instructions. Any other takes one, or if it is split, one and a half.
        let more_if_folded = match packing.format {
            Format::Fma => 0.0,
            Format::SplitF16 => 1.0 / 3.0,
            _ => 1.0,
        };
        let uses = own + if packing.is_folded { steps * more_if_folded } else { 0.0 };
        let row_groups = group.rows.div_ceil(8) as f64;
        let loads = turns * steps * row_groups + own - held;
        let factor = costs.warp_matmul_factor + costs.warp_matmul_factor_per_rival * self.rivals();
        factor * uses * row_groups * fragment
            + (costs.fragment_load_clocks + costs.fragment_load_clocks_per_warp * group.warps() as f64)
                * loads
    }

    /// The clocks for which one warp's operation on one value occupies its scheduler.
    fn issue_clocks(&self, op: &Op, precision: Precision) -> f64 {
        let is_rough = matches!(precision, Precision::F16 | Precision::Bf16);
        match op {
            Op::Unary(Unary::Sigmoid | Unary::Tanh) if is_rough => self.costs.fast_activation_clocks,
            Op::Unary(Unary::Neg | Unary::Abs) => 0.0,
            Op::Unary(_) | Op::Binary(Binary::Div) => self.costs.transcendental_clocks,
            Op::Binary(_) | Op::Select => self.costs.arithmetic_clocks,
            _ => 0.0,
        }
    }
}

/// The stores in which a thread sends its part of an operand to each peer. Each takes two rows.
fn stores(format: Format, group: Group) -> usize {
    group.lanes().div_ceil(2) * if format == Format::SplitF16 { 2 } else { 1 }
}
