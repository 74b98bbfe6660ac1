//! How the terms of each list reduction are spread over blocks.

use wavefold_ir::nests::{Nest, NestId, Nests};
use wavefold_ir::program::Summand;
use wavefold_ir::schedule::{Member, Wavefront};

use crate::context::Context;
use crate::cuda::Format;
use crate::emit::PlanBuilder;
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

pub(super) const THREADS: usize = 256;
/// The blocks of a multiprocessor, so that one multiplies while the other loads.
pub(super) const TOGETHER: usize = 2;
/// K slices of far fewer terms would take more memory than their factors, and spend their time on filling it.
const TERMS_PER_K_SLICE: usize = 768;

/// How one list reduction is spread over blocks.
#[derive(Clone, Debug)]
pub(super) struct Sum {
    pub nest: NestId,
    pub bound: Vec<usize>,
    /// The axes that index its results, and those that it sums over.
    pub kept: Vec<usize>,
    pub summed: Vec<usize>,
    /// The terms at each point: for an outer product, the rows of its factors.
    pub rows: usize,
    pub elements: usize,
    /// Of one result. Each takes a block, or a warp if the terms are scattered.
    pub tiles: usize,
    pub tiles_per_block: usize,
    pub most_k_slices: usize,
    /// As `[point][k_slice][element]`.
    pub partial: Option<ScratchId>,
}

/// The rows of a tile of outer products, which is always 128 wide. Wider formats keep two sums of each element.
pub(super) fn tile_height(context: &Context, depth: usize) -> usize {
    depth.next_power_of_two().clamp(32, 128 / Format::new(context.request.precision, false).parts())
}

pub(super) fn summand(nest: &Nest) -> &Summand {
    &nest.list_reduction().expect("a stage of list reductions has nothing else").0.summand
}

impl Sum {
    fn new(context: &Context, member: &Member) -> Self {
        let nest = &context.schedule.nests.nests[member.nest];
        let (kept, summed) = member.free_axes().partition(|&axis| axis < nest.levels());
        let (result, elements) = nest
            .cell
            .values()
            .next_back()
            .map(|it| (it, it.shape.elements()))
            .expect("it has a list reduction");
        let (rows, tiles, tiles_per_block) = match summand(nest) {
            Summand::Plain => (1, elements.div_ceil(64), 1),
            Summand::Scatter(_) => (1, elements.div_ceil(128), THREADS / 32),
            Summand::Outer(shape) => {
                let [blocks, k, n] = shape.as_matrix().expect("verified");
                (
                    nest.cell[result.args()[0]].shape.rows(),
                    blocks * k.div_ceil(tile_height(context, k)) * n.div_ceil(128),
                    1,
                )
            }
        };
        let bound = member.bound.clone();
        Self {
            nest: member.nest,
            bound,
            kept,
            summed,
            rows,
            elements,
            tiles,
            tiles_per_block,
            most_k_slices: 1,
            partial: None,
        }
    }

    /// The list reductions of a wavefront, with memory for the K slices of those that have too few tiles to fill the GPU.
    pub fn all(plan: &mut PlanBuilder, wavefront: &Wavefront) -> Vec<Self> {
        let (context, nests) = (plan.context, &plan.context.schedule.nests);
        let mut sums = Vec::from_iter(wavefront.members.iter().map(|member| Self::new(context, member)));
        // The matmuls take longest, so they start first.
        let is_matmul = |sum: &Self| matches!(summand(&nests.nests[sum.nest]), Summand::Outer(_));
        sums.sort_by_key(|sum| !is_matmul(sum));
        let tiles_of = |are_matmuls: bool| {
            let alike = sums.iter().filter(|sum| is_matmul(sum) == are_matmuls && sum.tiles_per_block == 1);
            alike
                .map(|sum| (sum.results(nests) * sum.tiles).at(&context.sizes))
                .fold(0, usize::saturating_add)
        };
        let k_slices = [false, true]
            .map(|are_matmuls| TOGETHER * context.request.target.sm_count / tiles_of(are_matmuls).max(1));
        for sum in sums.iter_mut().filter(|sum| sum.tiles_per_block == 1) {
            sum.most_k_slices = k_slices[usize::from(is_matmul(sum))].max(1);
            if sum.most_k_slices > 1 {
                let bytes = sum.results(nests) * sum.k_slices(nests) * sum.elements * size_of::<f32>();
                sum.partial = Some(plan.scratch(Scratch::workspace("k_slices", "float*", bytes)));
            }
        }
        sums
    }

    fn points(&self, nests: &Nests, axes: &[usize]) -> Formula {
        Formula::product(axes.iter().map(|&axis| nests.nests[self.nest].axes[axis].extent))
    }

    /// The tensors that it yields.
    pub fn results(&self, nests: &Nests) -> Formula {
        self.points(nests, &self.kept)
    }

    pub fn k_slices(&self, nests: &Nests) -> Formula {
        (self.points(nests, &self.summed) * self.rows).div_ceil(TERMS_PER_K_SLICE).min(self.most_k_slices)
    }
}
