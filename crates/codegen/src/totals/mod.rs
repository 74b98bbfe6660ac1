//! The generator of totals, such as the gradients of weights. One launch computes all those of a stage.
//!
//! A total with too few tiles to fill the GPU has its terms cut into shares, which a second launch adds in their order.

mod kernels;

use wavefold_ir::nests::{Nest, NestId, Nests};
use wavefold_ir::program::Summand;
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Arena, Extent, Sizes};

use crate::Kernel;
use crate::plan::{Draft, KernelId, Launch, Scratch, ScratchId, points};
use crate::products::Format;

const THREADS: usize = 256;
/// The blocks of a multiprocessor, so that one multiplies while the other loads.
const TOGETHER: usize = 2;
/// Shares of far fewer terms would take more memory than their factors, and spend their time on filling it.
const TERMS_PER_SHARE: usize = 768;

#[derive(Clone, Debug)]
pub(crate) struct Totals {
    sums: Vec<Sum>,
    kernel: KernelId,
    adder: Option<KernelId>,
}

/// How one total is spread over blocks.
#[derive(Clone, Debug)]
struct Sum {
    nest: NestId,
    bound: Vec<usize>,
    /// The axes that index its results, and those that it sums over.
    kept: Vec<usize>,
    summed: Vec<usize>,
    /// The terms at each point: for an outer product, the rows of its factors.
    rows: usize,
    elements: usize,
    /// Of one result. Each takes a block, or a warp if the terms are scattered.
    tiles: usize,
    tiles_per_block: usize,
    most_shares: usize,
    /// As `[point][share][element]`.
    partial: Option<ScratchId>,
}

/// The rows of a tile of outer products, which is always 128 wide. Wider formats keep two sums of each element.
fn tile_height(draft: &Draft, depth: usize) -> usize {
    depth.next_power_of_two().clamp(32, 128 / Format::new(draft.request.precision, false).parts())
}

fn summand(nest: &Nest) -> &Summand {
    &nest.total().expect("a stage of totals has nothing else").0.summand
}

impl Sum {
    fn new(draft: &Draft, member: &Member) -> Self {
        let nest = &draft.schedule.nests.nests[member.nest];
        let (kept, summed) = member.free_axes().partition(|&axis| axis < nest.levels());
        let (result, elements) =
            nest.cell.values().next_back().map(|it| (it, it.shape.elements())).expect("it has a total");
        let (rows, tiles, tiles_per_block) = match summand(nest) {
            Summand::Plain => (1, elements.div_ceil(64), 1),
            Summand::Scatter(_) => (1, elements.div_ceil(128), THREADS / 32),
            Summand::Outer(shape) => {
                let [blocks, k, n] = shape.as_matrix().expect("verified");
                (
                    nest.cell[result.args()[0]].shape.rows(),
                    blocks * k.div_ceil(tile_height(draft, k)) * n.div_ceil(128),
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
            most_shares: 1,
            partial: None,
        }
    }

    fn extents(&self, nests: &Nests, axes: &[usize]) -> Vec<Extent> {
        axes.iter().map(|&axis| nests.nests[self.nest].axes[axis].extent).collect()
    }

    /// `each` for every point of some axes.
    fn count(&self, nests: &Nests, axes: &[usize], sizes: &Sizes, each: usize) -> usize {
        points(&self.extents(nests, axes), sizes).saturating_mul(each)
    }

    fn shares(&self, nests: &Nests, sizes: &Sizes) -> usize {
        self.count(nests, &self.summed, sizes, self.rows).div_ceil(TERMS_PER_SHARE).min(self.most_shares)
    }
}

pub(crate) fn generate(draft: &mut Draft, wavefront: &Wavefront) -> Totals {
    let nests = &draft.schedule.nests;
    let kind = |sum: &Sum| summand(&nests.nests[sum.nest]);
    let mut sums = Vec::from_iter(wavefront.members.iter().map(|member| Sum::new(draft, member)));
    // The products take longest, so they start first.
    let is_product = |sum: &Sum| matches!(kind(sum), Summand::Outer(_));
    sums.sort_by_key(|sum| !is_product(sum));
    let tiles_of = |are_products: bool| {
        let alike = sums.iter().filter(|sum| is_product(sum) == are_products && sum.tiles_per_block == 1);
        alike.map(|sum| sum.count(nests, &sum.kept, &draft.sizes, sum.tiles)).fold(0, usize::saturating_add)
    };
    let shares = [false, true]
        .map(|are_products| TOGETHER * draft.request.target.sm_count / tiles_of(are_products).max(1));
    for sum in sums.iter_mut().filter(|sum| sum.tiles_per_block == 1) {
        sum.most_shares = shares[usize::from(is_product(sum))].max(1);
        if sum.most_shares > 1 {
            let (bytes, terms) = (
                sum.elements * size_of::<f32>(),
                [sum.extents(nests, &sum.summed), vec![Extent::Fixed(sum.rows)]].concat(),
            );
            let scratch = Scratch::workspace("shares", "float*", bytes, sum.extents(nests, &sum.kept));
            sum.partial = Some(
                draft
                    .scratch
                    .push(scratch.for_each_tile(terms, TERMS_PER_SHARE).for_at_most(sum.most_shares)),
            );
        }
    }
    let kernel = kernels::sum(draft, &sums);
    let adder = sums.iter().any(|sum| sum.partial.is_some()).then(|| kernels::add_shares(draft, &sums));
    Totals { sums, kernel, adder }
}

impl Totals {
    /// The launches of the stage, inside loops that stand at these indices.
    pub fn launches(&self, nests: &Nests, sizes: &Sizes, loops: &[i64]) -> Vec<Launch> {
        let launch = |kernel: KernelId, blocks_of: &dyn Fn(&Sum, usize) -> usize| {
            let (mut blocks, mut integers) = (0usize, loops.to_vec());
            for sum in &self.sums {
                let shares = sum.shares(nests, sizes);
                blocks = blocks.saturating_add(blocks_of(sum, shares));
                integers.extend([shares as i64, blocks as i64]);
            }
            (blocks > 0).then_some(Launch { kernel, blocks, integers })
        };
        let summing = |sum: &Sum, shares| {
            sum.count(nests, &sum.kept, sizes, sum.tiles * shares).div_ceil(sum.tiles_per_block)
        };
        let adding = |sum: &Sum, shares| {
            if shares > 1 { sum.count(nests, &sum.kept, sizes, sum.elements.div_ceil(THREADS)) } else { 0 }
        };
        [launch(self.kernel, &summing), self.adder.and_then(|adder| launch(adder, &adding))]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn describe(&self, kernels: &Arena<KernelId, Kernel>) -> Vec<String> {
        let lines = [self.kernel]
            .into_iter()
            .chain(self.adder)
            .map(|kernel| format!("  {}", kernels[kernel].summary()));
        ["totals:".into()].into_iter().chain(lines).collect()
    }
}
