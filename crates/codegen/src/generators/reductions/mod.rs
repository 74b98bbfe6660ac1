//! The generator of list reductions, such as the gradients of weights. One launch computes all those of a stage,
//! as far as a kernel has room for their parameters.
//!
//! A list reduction with too few tiles to fill the GPU has its terms cut into K slices, which a second launch adds in
//! their order.
//!
//! In a 16-bit precision, a launch before it rounds the f32 factors that many tiles read.
//!
//! Outer products of views, and on Hopper large ones in f32 and tf32, have a launch of their own: see [`products`].
//!
//! Nothing is atomic, so repeats give the same bits.

mod cost;
mod kernels;
mod products;
mod sum;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::schedule::Wavefront;

use self::sum::{Sum, THREADS};
use crate::context::Context;
use crate::cuda::{Engine, KernelId};
use crate::emit::{PlanBuilder, within_limit};
use crate::generator::{Candidate, Generator, Offer};
use crate::plan::{Formula, Layout};

pub(crate) struct Reductions;

struct ReductionsCandidate {
    wavefront: Wavefront,
    has_views: bool,
}

impl Generator for Reductions {
    fn name(&self) -> &'static str {
        "reductions"
    }

    fn manner(&self) -> &'static str {
        "as large sums over all rows and steps"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[include_str!("reductions.cuh")]
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        let has_views = wavefront
            .members
            .iter()
            .any(|member| products::has_views(&context.schedule.nests.nests[member.nest]));
        let way = wavefront
            .sums(&context.schedule.nests)
            .then(|| Rc::new(ReductionsCandidate { wavefront: wavefront.clone(), has_views }) as _);
        Ok(Vec::from_iter(way))
    }
}

impl Candidate for ReductionsCandidate {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        Some(cost::estimate_us(context, &self.wavefront))
    }

    fn layout(&self) -> Layout {
        Layout {
            generator: Reductions.name(),
            engine: Some(Engine::Warp),
            follows_index_maps: self.has_views,
            ..Layout::default()
        }
    }

    fn needs_plain_buffers(&self) -> bool {
        self.has_views
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        let (nests, sums) = (&plan.context.schedule.nests, Sum::all(plan, &self.wavefront));
        plan.note("reductions:");
        let (mapped, others): (Vec<_>, Vec<_>) = sums.into_iter().partition(|sum| sum.products.is_some());
        for sums in
            [mapped, others].into_iter().flat_map(|sums| within_limit(sums, |sum| sum.parameters(nests)))
        {
            for side in 0..2 {
                let rounded = Vec::from_iter(sums.iter().filter(|sum| sum.rounded[side].is_some()).cloned());
                if !rounded.is_empty() {
                    let kernel = kernels::round(plan, &rounded, side);
                    launch(plan, kernel, &rounded, |sum, _| sum.octets(nests, side).div_ceil(THREADS));
                }
            }
            let kernel = kernels::sum(plan, &sums);
            launch(plan, kernel, &sums, |sum, k_slices| {
                (sum.results(nests) * sum.tiles * k_slices).div_ceil(sum.tiles_per_block)
            });
            for tile in sums.iter().filter_map(|sum| Some(sum.products.as_ref()?.tile())) {
                plan.note(format!("    through index maps, in tiles of {tile}"));
            }
            if sums.iter().any(|sum| sum.partial.is_some()) {
                let kernel = kernels::add_k_slices(plan, &sums);
                launch(plan, kernel, &sums, |sum, k_slices| {
                    k_slices.greater(1).select(sum.results(nests) * sum.elements.div_ceil(THREADS), 0)
                });
            }
        }
    }
}

/// `blocks_of` gives the blocks of one sum, from its K slices.
fn launch(
    plan: &mut PlanBuilder,
    kernel: KernelId,
    sums: &[Sum],
    blocks_of: impl Fn(&Sum, &Formula) -> Formula,
) {
    let (mut blocks, mut integers) = (Formula::from(0), plan.loop_indices());
    for sum in sums {
        let k_slices = plan.define(sum.k_slices(&plan.context.schedule.nests));
        blocks = plan.define(blocks + blocks_of(sum, &k_slices));
        integers.extend([k_slices, blocks.clone()]);
    }
    plan.launch(kernel, blocks, integers);
    plan.list_kernel(kernel);
}

impl fmt::Display for ReductionsCandidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} sums in one launch", self.wavefront.members.len())
    }
}
