//! How the terms of each list reduction are spread over blocks.

use wavefold_ir::nests::{Nest, NestId, Nests, Node};
use wavefold_ir::program::Summand;
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{DType, Precision};

use super::products::{FEWEST_SPANS, Factors, Products};
use crate::context::{Context, points};
use crate::cuda::{Format, pointer};
use crate::emit::PlanBuilder;
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

pub(super) const THREADS: usize = 256;
/// The blocks of a multiprocessor, so that one multiplies while the other loads.
pub(super) const TOGETHER: usize = 2;
/// K slices of far fewer terms would take more memory than their factors, and spend their time on filling it.
const TERMS_PER_K_SLICE: usize = 768;
/// Tiles wait for a factor that they have to round, so one that this many read is rounded once, ahead.
const READERS_TO_ROUND_AHEAD: usize = 16;
/// Each warp of a scatter reads all its indices, so there are no more than run at once.
const SCATTERING_WARPS_PER_SM: usize = TOGETHER * THREADS / 32;

/// How one list reduction is spread over blocks.
#[derive(Clone)]
pub(super) struct Sum {
    pub nest: NestId,
    pub bound: Vec<usize>,
    /// The axes that index its results, and those that it sums over.
    pub kept: Vec<usize>,
    pub summed: Vec<usize>,
    /// The terms at each point: for an outer product, the rows of its factors.
    pub rows: usize,
    pub elements: usize,
    pub dtype: DType,
    /// The results of a scatter that one warp owns. They are neighbours along the last of the `kept` axes.
    pub run: usize,
    /// Of one result. Each takes a block, or a warp if the terms are scattered.
    pub tiles: usize,
    pub tiles_per_block: usize,
    pub most_k_slices: usize,
    /// As `[point][k_slice][element]`.
    pub partial: Option<ScratchId>,
    /// For each factor of an outer product, any copy that is rounded ahead, as `[point][term][octet]`.
    pub rounded: [Option<ScratchId>; 2],
    /// Its tiles, if they load through index maps.
    pub products: Option<Products>,
}

/// The rows of a tile of outer products, which is always 128 wide. Wider formats keep two sums of each element.
pub(super) fn tile_height(context: &Context, depth: usize) -> usize {
    depth.next_power_of_two().clamp(32, 128 / Format::new(context.request.precision, false).parts())
}

pub(super) fn summand(nest: &Nest) -> &Summand {
    &nest.list_reduction().expect("a stage of list reductions has nothing else").0.summand
}

pub(super) fn factor(nest: &Nest, side: usize) -> &Node {
    &nest.cell[nest.list_reduction().expect("a stage of list reductions has nothing else").1[side]]
}

impl Sum {
    fn new(context: &Context, member: &Member) -> Self {
        let nest = &context.schedule.nests.nests[member.nest];
        let (kept, summed): (Vec<_>, _) = member.free_axes().partition(|&axis| axis < nest.levels());
        let (result, elements) = nest
            .cell
            .values()
            .next_back()
            .map(|it| (it, it.shape.elements()))
            .expect("it has a list reduction");
        let is_double = result.dtype == DType::F64;
        let (rows, tiles, tiles_per_block) = match summand(nest) {
            Summand::Plain => (1, elements.div_ceil(if is_double { THREADS } else { 64 }), 1),
            Summand::Scatter(_) => (1, elements.div_ceil(128), THREADS / 32),
            Summand::Outer(shape) => {
                let [blocks, k, n] = shape.as_matrix().expect("verified");
                (
                    nest.cell[result.args()[0]].shape.rows(),
                    if is_double {
                        elements.div_ceil(THREADS)
                    } else {
                        blocks * k.div_ceil(tile_height(context, k)) * n.div_ceil(128)
                    },
                    1,
                )
            }
        };
        let bound = member.bound.clone();
        let run = match (summand(nest), kept.last()) {
            (Summand::Scatter(extents), Some(&last)) if !extents.is_empty() && last + 1 == nest.levels() => {
                let warps = points(kept.iter().map(|&axis| &nest.axes[axis].extent), &context.sizes)
                    .saturating_mul(tiles);
                let run = warps.div_ceil(SCATTERING_WARPS_PER_SM * context.request.target.sm_count);
                run.min(nest.axes[last].extent.get(&context.sizes))
            }
            _ => 1,
        };
        Self {
            nest: member.nest,
            bound,
            kept,
            summed,
            rows,
            elements,
            dtype: result.dtype,
            run,
            tiles,
            tiles_per_block,
            most_k_slices: 1,
            partial: None,
            rounded: [None; 2],
            products: None,
        }
    }

    /// The list reductions of a wavefront. Those that load through index maps share the size of their blocks.
    pub fn of(context: &Context, wavefront: &Wavefront) -> Vec<Self> {
        let mut sums = Vec::from_iter(wavefront.members.iter().map(|member| Self::new(context, member)));
        let mapped = sums.iter_mut().filter_map(|sum| {
            Some((
                Factors::new(context, &context.schedule.nests.nests[sum.nest], &sum.kept, &sum.summed)?,
                sum,
            ))
        });
        let mapped = Vec::from_iter(mapped);
        let ways = [2, 4, 1].into_iter().filter_map(|groups| {
            mapped
                .iter()
                .map(|(factors, _)| factors.best(context, groups, mapped.len()))
                .collect::<Option<Vec<_>>>()
        });
        let us = |way: &[Products]| way.iter().map(|products| products.us).sum::<f64>();
        let best = ways.min_by(|a, b| us(a).total_cmp(&us(b))).expect("the smallest tile fits every GPU");
        for ((_, sum), products) in mapped.into_iter().zip(best) {
            (sum.tiles, sum.most_k_slices, sum.products) =
                (products.tiles(), products.k_slices, Some(products));
        }
        sums
    }

    /// The same, with memory for the K slices of those that have too few tiles to fill the GPU.
    pub fn all(plan: &mut PlanBuilder, wavefront: &Wavefront) -> Vec<Self> {
        let (context, nests) = (plan.context, &plan.context.schedule.nests);
        let mut sums = Self::of(context, wavefront);
        // The matmuls take longest, so they start first.
        let is_matmul = |sum: &Self| matches!(summand(&nests.nests[sum.nest]), Summand::Outer(_));
        sums.sort_by_key(|sum| !is_matmul(sum));
        // Each block of the matmuls gets about as many terms as any other, and likewise each of the rest.
        let terms = |sum: &Self| (sum.points(nests, &sum.summed) * sum.rows).at(&context.sizes) as f64;
        let all_terms = [false, true].map(|are_matmuls| {
            let alike = sums.iter().filter(|sum| {
                is_matmul(sum) == are_matmuls && sum.tiles_per_block == 1 && sum.products.is_none()
            });
            alike
                .map(|sum| (sum.results(nests) * sum.tiles).at(&context.sizes) as f64 * terms(sum))
                .sum::<f64>()
        });
        let blocks = (TOGETHER * context.request.target.sm_count) as f64;
        for sum in sums.iter_mut().filter(|sum| sum.tiles_per_block == 1) {
            if sum.products.is_none() {
                sum.most_k_slices =
                    ((blocks * terms(sum) / all_terms[usize::from(is_matmul(sum))]) as usize).max(1);
                sum.rounded = [0, 1].map(|side| sum.round_ahead(plan, side));
            }
            if sum.most_k_slices > 1 {
                let bytes = sum.results(nests) * sum.k_slices(nests) * sum.elements * sum.dtype.bytes();
                sum.partial = Some(plan.scratch(Scratch::overwritten("k_slices", pointer(sum.dtype), bytes)));
            }
        }
        sums
    }

    fn round_ahead(&self, plan: &mut PlanBuilder, side: usize) -> Option<ScratchId> {
        let (context, nests) = (plan.context, &plan.context.schedule.nests);
        let nest = &nests.nests[self.nest];
        let Summand::Outer(shape) = summand(nest) else { return None };
        let pointer = match context.request.precision {
            Precision::F16 => "wf::F16*",
            Precision::Bf16 => "wf::Bf16*",
            Precision::F32 | Precision::Tf32 => return None,
        };
        let [blocks, k, n] = shape.as_matrix().expect("verified");
        let (width, readers) = [(k, n.div_ceil(128)), (n, k.div_ceil(tile_height(context, k)))][side];
        let is_wide = factor(nest, side).source()?.accesses().all(|it| !context.buffers.is_narrow(it.buffer));
        let is_worth = is_wide && readers >= READERS_TO_ROUND_AHEAD;
        (is_worth && self.dtype == DType::F32 && (blocks == 1 || width.is_multiple_of(8))).then(|| {
            plan.scratch(Scratch::overwritten("rounded factor", pointer, self.octets(nests, side) * 16))
        })
    }

    /// Those of a factor, in all terms of all results.
    pub fn octets(&self, nests: &Nests, side: usize) -> Formula {
        let each = factor(&nests.nests[self.nest], side).shape.width().div_ceil(8);
        self.results(nests) * self.points(nests, &self.summed) * self.rows * each
    }

    fn points(&self, nests: &Nests, axes: &[usize]) -> Formula {
        Formula::product(axes.iter().map(|&axis| nests.nests[self.nest].axes[axis].extent))
    }

    /// The tensors that it yields, with each run counting as one.
    pub fn results(&self, nests: &Nests) -> Formula {
        let (outer, last) = self.kept.split_at(self.kept.len().saturating_sub(1));
        self.points(nests, outer) * self.points(nests, last).div_ceil(self.run)
    }

    /// At least as many as the parameters that it adds to a kernel.
    pub fn parameters(&self, nests: &Nests) -> usize {
        const INTEGERS_AND_K_SLICES: usize = 3;
        let nest = &nests.nests[self.nest];
        INTEGERS_AND_K_SLICES
            + nest.sources().flat_map(|source| source.accesses()).count()
            + nest.writes.len()
    }

    pub fn k_slices(&self, nests: &Nests) -> Formula {
        let fewest = self.products.as_ref().map_or(TERMS_PER_K_SLICE, |it| FEWEST_SPANS * it.tile().channels);
        (self.points(nests, &self.summed) * self.rows).div_ceil(fewest).min(self.most_k_slices)
    }
}
