//! The fused generator: a reduce and the maps around it in one kernel, when the cell multiplies by matrices that are
//! new at each step or for each group of rows. Everything between the inputs and the results stays on chip.
//!
//! Here the rows are the left operand. A warpgroup owns 64 of them and each lies within four lanes, so a row reduction
//! is two shuffles, and a matmul's result is already the operand of the next. Each step's matrices are converted from
//! f32 into shared memory, a step ahead if there is room. Each then has a barrier of its own, so warpgroups can drift up
//! to a step apart. Values too wide for one warpgroup's registers are split by columns among several. Without a loop, a
//! block converts its matrices once for several tiles of rows. A running sum of rows stays in four parts until the loop
//! ends, and a constant factor moves past a row's maximum and into its exponential.

mod cost;
mod fusion;
mod kernel;
mod patterns;
mod shape;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::nests::{Enclosure, NestId};
use wavefold_ir::schedule::{Member, Stage, Wavefront};
use wavefold_ir::{Precision, ensure};

use self::fusion::{Fusion, multiplies_data};
use self::shape::Shape;
use crate::context::Context;
use crate::cuda::Engine;
use crate::emit::PlanBuilder;
use crate::generator::{Candidate, Generator, Offer};
use crate::plan::Layout;
use crate::request::Strategy;

pub(crate) struct Fused;

struct FusedCandidate {
    fusion: Rc<Fusion>,
    shape: Shape,
}

impl Generator for Fused {
    fn name(&self) -> &'static str {
        "fused"
    }

    fn manner(&self) -> &'static str {
        "fused with the work around it, storing only its results"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[include_str!("fragments.cuh")]
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        let (request, [member]) = (&context.request, &wavefront.members[..]) else { return Ok(Vec::new()) };
        let is_plain = member.bound.is_empty() && member.normal.iter().sum::<i64>() <= 1;
        if !is_plain || request.strategy != Strategy::Auto || wavefront.sums(&context.schedule.nests) {
            return Ok(Vec::new());
        }
        let mut offers = enclosures(context, member).map(|enclosure| offer(context, member, enclosure));
        match offers.next() {
            Some(Err(reason)) if has_instructions(context) => {
                offers.find(Result::is_ok).unwrap_or(Err(reason))
            }
            first => first.unwrap_or(Ok(Vec::new())),
        }
    }
}

fn has_instructions(context: &Context) -> bool {
    matches!(context.request.precision, Precision::F16 | Precision::Bf16)
        && context.request.target.has_warpgroups()
}

/// The member with all the maps around it, and then with fewer: a neighbour that does not suit is better left outside
/// than the whole given up. Only those count that multiply by data.
fn enclosures(context: &Context, member: &Member) -> impl Iterator<Item = Enclosure> {
    let parallel = context.schedule.run.iter().filter_map(|stage| match stage {
        Stage::Wavefront(Wavefront { members }) if members.len() == 1 && members[0].sweep.is_none() => {
            Some(members[0].nest)
        }
        _ => None,
    });
    let enclose = |parallel: Vec<NestId>| {
        let enclosure = context.schedule.nests.enclose(member.nest, member.sweep, &parallel);
        enclosure.filter(|it| multiplies_data(context, &it.nest, member.sweep))
    };
    enclose(parallel.collect()).into_iter().flat_map(move |all| {
        let but = |unwanted| Vec::from_iter(all.neighbours.iter().copied().filter(|nest| nest != unwanted));
        let fewer: Vec<_> = all.neighbours.iter().map(but).chain([Vec::new()]).collect();
        [all].into_iter().chain(fewer.into_iter().filter_map(enclose))
    })
}

fn offer(context: &Context, member: &Member, enclosure: Enclosure) -> Offer {
    ensure!(has_instructions(context), "that needs f16 or bf16, and sm_90a");
    let fusion = Rc::new(Fusion::new(context, enclosure, member.sweep)?);
    let shapes = fusion.shapes(&context.request.target);
    ensure!(!shapes.is_empty(), "its values do not fit in the registers and shared memory of a block");
    Ok(shapes
        .into_iter()
        .map(|shape| Rc::new(FusedCandidate { fusion: fusion.clone(), shape }) as _)
        .collect())
}

impl Candidate for FusedCandidate {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        Some(cost::estimate_us(context, &self.fusion, self.shape))
    }

    fn layout(&self) -> Layout {
        let (engine, tile_rows) = (Some(Engine::Warpgroup), Some(self.shape.rows()));
        Layout { generator: Fused.name(), engine, tile_rows, ..Layout::default() }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        let Self { fusion, shape } = self;
        let kernel = kernel::write(plan, fusion, *shape);
        plan.launch(kernel, fusion.blocks(*shape), vec![fusion.blocks_per_cell(*shape)]);
        plan.note("fused with the maps around it:");
        plan.list_kernel(kernel);
        plan.note(format!("  in {shape}"));
    }

    fn encloses(&self) -> &[NestId] {
        &self.fusion.neighbours
    }

    fn needs_plain_buffers(&self) -> bool {
        true
    }
}

impl fmt::Display for FusedCandidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shape.fmt(f)
    }
}
