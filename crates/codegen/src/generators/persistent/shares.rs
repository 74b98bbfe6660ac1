//! Gives the products of each phase their blocks, on which they run side by side, and finds each one's tiling.

use super::arrangement::Arrangement;
use super::cost::{k_slices_clocks, product_clocks, streaming_bytes_per_clock};
use super::graph::{Content, Graph, Job};
use super::tiling::{Streaming, Tiling};
use crate::context::Context;
use crate::cuda::Format;
use crate::hardware::costs::persistent as costs;

/// What the tiles of an operand may take of shared memory, even if weights then stream.
pub(super) const LEAST_TILE_BYTES: usize = 40 << 10;
/// Eight rows of it fit there.
const LONGEST_K_SLICE: usize = 1024;
/// How often the blocks are dealt out again, in proportion to what the products turned out to take.
const DEALS: usize = 3;

/// Where and when a product runs.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub time: i64,
    pub phase: usize,
    pub first_block: usize,
    pub tiling: Tiling,
    pub streaming: Streaming,
}

/// The blocks that a product may take.
#[derive(Clone, Copy, PartialEq)]
struct Share {
    first_block: usize,
    blocks: usize,
}

pub(super) struct Dealer<'a> {
    pub context: &'a Context,
    pub graph: &'a Graph,
    pub arrangement: &'a Arrangement,
    /// The shared memory for weights and for what passes within a phase, and the most that loops need of the latter.
    pub free_bytes: usize,
    pub row_bytes: usize,
}

impl Dealer<'_> {
    /// One for each product. None if they do not fit.
    pub fn spreads(&self) -> Option<Vec<Spread>> {
        let (graph, timing) = (self.graph, &self.arrangement.timing);
        let mut times = vec![0; graph.products.len()];
        for (id, task) in graph.tasks.iter() {
            if let Job::Product(product) = task.job {
                times[product] = timing.times[id];
            }
        }
        // At first, a product's time goes with its weights, and with the rows that it loads and stores.
        let mut loads = Vec::from_iter(graph.products.iter().map(|product| {
            let rows = (self.arrangement.choice.owners.rows * product.rows) as f64;
            let numbers = rows * (product.heads * (product.depth() + product.columns)) as f64;
            product.weights() as f64 * rows.max(costs::FEWEST_ROWS) + numbers * costs::PRODUCTS_PER_NUMBER
        }));
        let (mut dealt, mut found) = (Vec::new(), Vec::new());
        while dealt.len() < DEALS {
            let shares = self.deal(&times, &loads)?;
            let Some(priced) = (!dealt.contains(&shares)).then(|| self.tile(&times, &shares)).flatten()
            else {
                break;
            };
            loads =
                priced.iter().zip(&shares).map(|((_, clocks), share)| clocks * share.blocks as f64).collect();
            let slowest =
                |phase| priced.iter().filter(|it| it.0.phase == phase).map(|it| it.1).fold(0.0, f64::max);
            let clocks = (0..timing.period as usize).map(slowest).sum::<f64>();
            found.push((priced.into_iter().map(|(spread, _)| spread).collect(), clocks));
            dealt.push(shares);
        }
        found.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).map(|(spreads, _)| spreads)
    }

    /// Blocks in proportion to the loads. The owners of rows are left out if they are busy and few.
    fn deal(&self, times: &[i64], loads: &[f64]) -> Option<Vec<Share>> {
        let (products, timing) = (&self.graph.products, &self.arrangement.timing);
        let (owners, sm_count) =
            (self.arrangement.choice.owners.blocks(), self.context.request.target.sm_count);
        let mut shares = Vec::from_iter(products.iter().map(|product| {
            let k_slices = product.depth().div_ceil(LONGEST_K_SLICE).next_power_of_two();
            Share { first_block: 0, blocks: product.heads * k_slices }
        }));
        for phase in 0..timing.period as usize {
            let own = Vec::from_iter((0..times.len()).filter(|&at| timing.phase(times[at]) == phase));
            let are_apart = self.arrangement.loops_in(phase).next().is_some() && 3 * owners <= sm_count;
            let mut next_block = if are_apart { owners } else { 0 };
            let mut spare =
                (sm_count - next_block).checked_sub(own.iter().map(|&at| shares[at].blocks).sum())?;
            loop {
                let load = |at: &usize| loads[*at] / shares[*at].blocks as f64;
                let fitting = own.iter().copied().filter(|&at| products[at].heads <= spare);
                let Some(slowest) = fitting.max_by(|a, b| load(a).total_cmp(&load(b))) else { break };
                shares[slowest].blocks += products[slowest].heads;
                spare -= products[slowest].heads;
            }
            for at in own {
                shares[at].first_block = next_block;
                next_block += shares[at].blocks;
            }
        }
        Some(shares)
    }

    /// The fastest tiling of each product with its clocks, if the phases divide the room for weights by their needs.
    fn tile(&self, times: &[i64], shares: &[Share]) -> Option<Vec<(Spread, f64)>> {
        let Self { context, graph, arrangement, free_bytes, row_bytes } = *self;
        let (format, sm_count) =
            (Format::new(context.request.precision, true), context.request.target.sm_count);
        let (owners, timing) = (arrangement.choice.owners, &arrangement.timing);
        let mut needs = vec![0; timing.period as usize];
        for ((product, share), &time) in graph.products.iter().zip(shares).zip(times) {
            let need = &mut needs[timing.phase(time)];
            *need = (product.weights() * 2 * format.parts()).div_ceil(share.blocks).max(*need);
        }
        let need = needs.iter().sum::<usize>();
        let tile_bytes =
            (free_bytes.saturating_sub(need) / 2).max(LEAST_TILE_BYTES).max(row_bytes).min(free_bytes);
        let room_bytes = free_bytes - tile_bytes;
        let reach = streaming_bytes_per_clock(need.saturating_sub(room_bytes) * sm_count);

        let each = graph.products.iter().enumerate().map(|(at, product)| {
            let (Share { first_block, blocks }, time, phase) =
                (shares[at], times[at], timing.phase(times[at]));
            let mut readers =
                graph.edges.iter().filter(|it| graph.arrays[it.array].content == Content::Result(at));
            let parts =
                if readers.all(|edge| arrangement.choice.is_split[edge.reader]) { owners.parts } else { 1 };
            let numbers = owners.block_rows * product.rows * product.heads * product.columns / parts;
            let tilings = Tiling::all(product, format, owners.rows * product.rows, blocks, tile_bytes);
            let priced = tilings.into_iter().map(|tiling| {
                let streaming = tiling.streaming(room_bytes * needs[phase] / need / tiling.step_bytes());
                let reading = k_slices_clocks(&tiling, numbers, owners.blocks(), sm_count);
                (
                    Spread { time, phase, first_block, tiling, streaming },
                    product_clocks(&tiling, streaming, reach) + reading,
                )
            });
            priced.min_by(|a, b| a.1.total_cmp(&b.1))
        });
        each.collect()
    }
}
