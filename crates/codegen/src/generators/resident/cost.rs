//! What a step of one layer costs. The constants are the target's [`ResidentCosts`].

use wavefold_ir::{Binary, Op, Precision, Unary};

use super::chain::{Cell, Run};
use super::group::Group;
use super::iteration::{Iteration, Part};
use super::placement::{Placement, Weights};
use super::recurrence::Recurrence;
use crate::cell::matmuls::Packing;
use crate::context::Context;
use crate::cuda::{Engine, Format};
use crate::hardware::ResidentCosts;
use crate::hardware::costs::instruction_clocks;
use crate::hardware::costs::resident::{LARGE_TILE_BYTES, LOAD_BYTES};
use crate::plan::Scope;

#[derive(Clone, Copy, Default)]
pub(super) struct LayerClocks {
    /// Before the first iteration of a pass.
    pub start: f64,
    /// From an iteration's input to its arrival in the layer above.
    pub hop: f64,
    /// Of all sub-tiles.
    pub step: f64,
}

impl LayerClocks {
    /// `producer_set` is the producers that share an iteration.
    pub fn of(
        context: &Context,
        recurrence: &Recurrence,
        run: &Run,
        group: Group,
        placement: &Placement,
        producer_set: usize,
    ) -> Self {
        let (cell, iteration) = (&recurrence.chain.cells[run.cell], &recurrence.iterations[run.cell]);
        let layer = Layer { costs: &context.request.target.resident_costs, iteration, placement, group };
        let operations = iteration.lanes.iter().filter_map(|lane| cell.view.nest.cell[lane.node].op());
        let issued: f64 = operations.map(|op| layer.issue_clocks(op, context.request.precision)).sum();
        layer.clocks(issued + layer.access_clocks(cell), layer.loading_clocks(run, producer_set))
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
        let stores = self.iteration.stores(cell);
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
        let gathered =
            Vec::from_iter(iteration.in_phase(phase).filter(|&at| !iteration.exchanges[at].is_scattered));
        let sums = iteration.sums(phase).count();
        let bytes = gathered.iter().map(|&at| placement.exchanges[at].bytes).sum::<usize>()
            + group.scattered_bytes(sums);
        let (bytes, blocks, own_sums) = (bytes as f64, group.blocks as f64, sums * group.lanes());
        let crossing = match group.scope {
            _ if bytes == 0.0 => 0.0,
            Scope::OneBlock => 0.0,
            Scope::Cluster => {
                let stores =
                    gathered.iter().map(|&at| self.stores_per_peer(at)).sum::<usize>() + own_sums.div_ceil(4);
                costs.cluster_clocks
                    + costs.cluster_clocks_per_block * blocks
                    + costs.cluster_store_clocks * (blocks - 1.0) * stores as f64
                    + bytes / costs.cluster_bytes_per_clock
            }
            Scope::ThroughL2 => {
                let speed = if placement.marked.is_empty() {
                    costs.tagged_bytes_per_clock
                } else {
                    costs.marked_bytes_per_clock
                };
                costs.l2_clocks + bytes / speed + costs.polled_sum_clocks * blocks * (own_sums / 2) as f64
            }
            Scope::Copied => {
                costs.copied_clocks
                    + costs.copied_clocks_per_block * blocks
                    + bytes / costs.copied_bytes_per_clock
            }
        };
        crossing + if sums > 0 { costs.scatter_clocks } else { 0.0 }
    }

    /// Of one thread, in an exchange within a cluster. Each store of an operand takes two rows.
    fn stores_per_peer(&self, index: usize) -> usize {
        let &Self { iteration, placement, group, .. } = self;
        let exchange = iteration.exchanges[index];
        if exchange.is_reduction {
            return 1;
        }
        let is_split =
            placement.format(exchange.node) == Format::SplitF16 && !iteration.is_rescaled(index, group);
        exchange.parts * group.lanes().div_ceil(2) * if is_split { 2 } else { 1 }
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
