//! Where everything lies in a block's registers and shared memory.

use std::collections::BTreeMap;

use wavefold_ir::nests::NodeId;

use super::chain::Run;
use super::group::{Group, MOST_WARPS};
use super::iteration::{Delivery, Iteration, Part};
use super::recurrence::{Recurrence, sent};
use super::registers;
use crate::cell::matmuls::{Matmul, Packing};
use crate::context::Context;
use crate::cuda::{Engine, Format};
use crate::plan::Scope;

/// A reduction spreads a thread's rows over the lanes of its warp.
const MOST_REDUCED_LANES: usize = 8;
/// The gates of all its targets that one warp multiplies.
const MOST_SCATTERED_GATES: usize = 32;

/// Where one cell keeps things. Positions are bytes into shared memory.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    /// The format of each operand.
    formats: BTreeMap<NodeId, Format>,
    pub inbox: Region,
    /// Where each delivery starts within a slot of the inbox.
    pub deliveries: Vec<usize>,
    /// The same within a slot of the link from the layer below, and the bytes of that slot, both without tags.
    pub links: Vec<usize>,
    pub link_bytes: usize,
    /// Whether each delivery from memory is a plain copy, which the producers need not wait for.
    pub is_copied: Vec<bool>,
    pub exchanges: Vec<Region>,
    /// For each exchange that is rescaled, where the warps gather the largest number of each row.
    pub largest: BTreeMap<usize, usize>,
    /// Where partial sums arrive, by the exchange that stands for them. Through L2, that is no part of shared memory.
    pub sums: BTreeMap<usize, Region>,
    /// What those that go through L2 take there, without tags.
    pub polled_sum_bytes: usize,
    /// The operands that cross L2 with a mark in a spare bit, rather than beside a tag.
    pub marked: Vec<NodeId>,
    pub tiles_end: usize,
    /// Where the K slices of a sum meet lies between the tiles and the weights.
    pub split_k_reduction_bytes: usize,
    pub weights: Vec<Weights>,
    pub end: usize,
}

/// Slots of equal size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    pub at: usize,
    pub bytes: usize,
    pub first_barrier: usize,
}

/// The weights of one matmul.
#[derive(Clone, Copy, Debug)]
pub(super) struct Weights {
    pub packing: Packing,
    /// The warps that divide its steps.
    pub k_slices: usize,
    /// The fragments of each thread that are in registers, and where the others lie.
    pub held: usize,
    pub at: usize,
}

impl Weights {
    /// Of each thread.
    pub fn fragments(self) -> usize {
        self.packing.fragments() / self.k_slices
    }
}

impl Placement {
    /// None if the cell does not fit.
    pub fn new(context: &Context, recurrence: &Recurrence, index: usize, group: Group) -> Option<Self> {
        let (cell, iteration, target) =
            (&recurrence.chain.cells[index], &recurrence.iterations[index], &context.request.target);
        let nest = &cell.view.nest;
        let width = |node: NodeId| cell.view.span(node);
        let rescaled =
            Vec::from_iter((0..iteration.exchanges.len()).filter(|&at| iteration.is_rescaled(at, group)));
        let is_rescaled =
            |operand: NodeId| rescaled.iter().any(|&at| iteration.exchanges[at].node == operand);
        let format = |fits: bool| {
            if group.engine == Engine::Fma {
                Format::Fma
            } else {
                Format::new(context.request.precision, fits)
            }
        };
        let formats: BTreeMap<_, _> = recurrence.fit_f16[index]
            .iter()
            .map(|(&operand, &fits)| (operand, format(fits || is_rescaled(operand))))
            .collect();
        (group.engine != Engine::Warpgroup || formats.values().all(|format| format.suits_warpgroups()))
            .then_some(())?;

        let at = (8 * group.barriers(&recurrence.iterations)).next_multiple_of(128);
        let (mut inbox, mut deliveries) = (Region { at, bytes: 0, first_barrier: 0 }, Vec::new());
        let (mut links, mut link_bytes, mut is_copied) = (Vec::new(), 0, Vec::new());
        for &Delivery { stream, part } in &iteration.inbox {
            let bytes = match part {
                Part::Rows => {
                    Format::Whole.tile_bytes(group.rows, width(stream) * nest.cell[stream].dtype.words())
                }
                Part::Own(_) => group.rows * (group.octets * 8 * cell.element_bytes(context, stream) + 16),
                Part::Operand => group.form(formats[&stream], width(stream)).tile_bytes(),
            };
            is_copied.push(match part {
                Part::Rows => cell.element_bytes(context, stream) > 2,
                Part::Own(_) => true,
                Part::Operand => group.copies_inputs,
            });
            deliveries.push(inbox.bytes);
            links.push(link_bytes);
            inbox.bytes += bytes;
            if recurrence.chain.is_fed(index, stream) {
                link_bytes += if let Part::Own(_) = part {
                    group.rows * group.units() * size_of::<f32>()
                } else {
                    bytes
                };
            }
        }
        let (mut end, mut first_barrier, mut exchanges) =
            (inbox.at + group.inbox * inbox.bytes, 2 * group.inbox, Vec::new());
        for exchange in &iteration.exchanges {
            let bytes = if exchange.is_reduction {
                (group.lanes() <= MOST_REDUCED_LANES).then_some(())?;
                group.units() / 8 * group.owners() * group.lanes().next_power_of_two() * 16
            } else {
                let (format, width) = (formats[&exchange.node], exchange.width(group));
                format.tile_bytes(group.rows, format.padded(width, exchange.k_slices(group)))
            };
            exchanges.push(Region { at: end, bytes, first_barrier });
            end += group.slots(exchange.phase == 0) * bytes;
            first_barrier += group.slots(exchange.phase == 0) * group.barriers_per_slot();
        }
        let (mut sums, mut polled_sum_bytes) = (BTreeMap::new(), 0);
        for phase in 1..=iteration.last_phase() {
            let Some(index) = iteration.scattering(phase) else { continue };
            let bytes = group.scattered_bytes(iteration.sums(phase).count());
            let taken = if group.scope == Scope::Cluster { &mut end } else { &mut polled_sum_bytes };
            sums.insert(index, Region { at: *taken, bytes, ..exchanges[index] });
            *taken += group.slots(false) * bytes;
        }
        let mut largest = BTreeMap::new();
        for &at in &rescaled {
            largest.insert(at, end);
            end += (group.rows * MOST_WARPS * size_of::<f32>()).next_multiple_of(128);
        }

        let has_spare_bit = |operand: &NodeId| {
            matches!(formats[operand], Format::PlainF16 | Format::PlainBf16)
                && context.ranges.is_within_one(cell.nest, sent(context, cell, iteration, *operand))
        };
        let polled = iteration
            .exchanges
            .iter()
            .filter(|it| group.scope == Scope::ThroughL2 && !it.is_reduction && !it.is_scattered);
        let marked = polled.map(|exchange| exchange.node).filter(has_spare_bit).collect();

        let weights = iteration
            .matmuls
            .iter()
            .map(|matmul| weights(iteration, matmul, formats[&matmul.operand], group));
        let mut weights = Vec::from_iter(weights);
        weights.iter().all(|it| it.packing.gates <= MOST_SCATTERED_GATES).then_some(())?;
        let reduce_k_slices =
            iteration.matmuls.iter().map(|it| iteration.split_k_gates(it, group)).max().unwrap_or(0);
        let split_k_reduction_bytes = (group.k_slices - 1)
            * group.octets
            * group.owners()
            * (reduce_k_slices * group.lanes()).div_ceil(4)
            * 512;
        let tiles_end = end.next_multiple_of(128);
        end = tiles_end + split_k_reduction_bytes;

        let mut spare =
            group.registers(target).checked_sub(registers::working(cell, iteration, &weights, group))? / 4;
        // Matmuls share the registers evenly, so that none is held up by shared memory alone.
        let mut waiting = weights.iter().map(|it| it.fragments()).sum::<usize>();
        for weights in &mut weights {
            let fragments = weights.fragments();
            let held = fragments.min(spare * fragments / waiting);
            (weights.held, weights.at) = (held, end);
            (spare, waiting) = (spare - held, waiting - fragments);
            end += (fragments - held) * group.warps() * 32 * 16;
        }
        (end <= target.shared_bytes).then_some(Self {
            formats,
            inbox,
            deliveries,
            links,
            link_bytes,
            is_copied,
            exchanges,
            largest,
            sums,
            polled_sum_bytes,
            marked,
            tiles_end,
            split_k_reduction_bytes,
            weights,
            end,
        })
    }

    pub fn format(&self, operand: NodeId) -> Format {
        self.formats[&operand]
    }

    /// The format of a delivery of whole rows.
    pub fn delivered(&self, delivery: Delivery) -> Format {
        if delivery.part == Part::Operand { self.format(delivery.stream) } else { Format::Whole }
    }

    /// The bytes of each iteration that pass through the registers of a run's producers.
    pub fn loaded_bytes(&self, iteration: &Iteration, run: &Run) -> usize {
        let end = |at: usize| self.deliveries.get(at + 1).copied().unwrap_or(self.inbox.bytes);
        let is_loaded =
            |&at: &usize| !self.is_copied[at] || run.feeds.contains_key(&iteration.inbox[at].stream);
        (0..self.deliveries.len()).filter(is_loaded).map(|at| end(at) - self.deliveries[at]).sum()
    }
}

/// The weights of a matmul, before they have their places.
fn weights(iteration: &Iteration, matmul: &Matmul, format: Format, group: Group) -> Weights {
    let exchange = iteration.exchange_of(matmul);
    let k_slices = exchange.map_or(group.k_slices, |exchange| exchange.k_slices(group));
    let depth = exchange.map_or(matmul.depth, |exchange| exchange.depth(matmul.depth, group));
    let gates = matmul.gates.len() * if iteration.is_scattered(matmul) { group.targets() } else { 1 };
    let is_folded = match format {
        Format::PlainF16 | Format::PlainBf16 => gates == 1 && group.engine == Engine::Warp,
        Format::SplitF16 => gates % 2 == 1 && group.engine == Engine::Warp,
        Format::Fma => gates % 2 == 1,
        _ => false,
    };
    let packing =
        Packing { format, engine: group.engine, gates, depth: format.padded(depth, k_slices), is_folded };
    Weights { packing, k_slices, held: 0, at: 0 }
}
