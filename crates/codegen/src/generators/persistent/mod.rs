//! The persistent generator, which takes all steps of any single cell in one launch on the whole GPU.
//!
//! It is for cells that mix large products with attention, sampling, norms or matrices of their own rows. A step is a
//! few *phases*, with a barrier after each. A *product* with weights is spread over all multiprocessors, which keep the
//! weights in shared memory as far as they fit. All else is *loops* of the block that owns a row.
//!
//! | Pass | Does |
//! |---|---|
//! | `products` | finds the matmuls to spread, and joins those that are only added |
//! | `points`, `cut` | cut the rest into loops, which hand arrays to each other |
//! | `search` | chooses how many blocks a row has, and which loops they split |
//! | `timing` | puts the tasks into as few phases as the states allow |
//! | `fusion`, `arrangement` | fuse loops, and give each array a ring in shared or global memory |
//! | `shares`, `tiling`, `layout` | give each product its blocks, and each block its weights |
//!
//! The tile generator holds every value in registers, unrolled. These loops are rolled, so no value is too large.

mod arrangement;
mod borders;
mod cost;
mod cut;
mod ending;
mod fusion;
mod graph;
mod index;
mod kernel;
mod layout;
mod loops;
mod matmuls;
mod memory;
mod moment;
mod operations;
mod points;
mod products;
mod protocol;
mod search;
mod shares;
mod threads;
mod tiling;
mod timing;
mod values;
mod walk;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::nests::Node;
use wavefold_ir::schedule::{Member, Separated, Wavefront};
use wavefold_ir::{Op, ensure};

use self::layout::Layout;
use crate::cell::matmuls::packable;
use crate::context::{Context, points};
use crate::cuda::Engine;
use crate::emit::{MOST_PARAMETERS, PlanBuilder};
use crate::generator::{Candidate, Generator, Offer, Rewrite, is_recurrent};
use crate::hardware::costs::{CLOCKS_PER_US, MEMORY_BYTES_PER_US_AND_SM, persistent as costs};
use crate::plan::{self, Scope};
use crate::request::Strategy;
use crate::tile::Step;

/// Larger cells are left to other generators, which bounds the time to plan and to compile.
const MOST_VALUES: usize = 4096;
/// A block's rows of a tensor are indexed with 32 bits.
const MOST_ELEMENTS: usize = 1 << 26;

pub(crate) struct Persistent;

impl Generator for Persistent {
    fn name(&self) -> &'static str {
        "persistent"
    }

    fn manner(&self) -> &'static str {
        "as one persistent kernel, which spreads its large matmuls over the whole GPU"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[include_str!("phases.cuh"), include_str!("products.cuh")]
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        if context.request.strategy != Strategy::Auto || !is_recurrent(wavefront) {
            return Ok(Vec::new());
        }
        let [member] = &wavefront.members[..] else { return Err("it has several cells".into()) };
        if context.schedule.nests.nests[member.nest].matrix_step().is_some() {
            return Ok(Vec::new());
        }
        let step = Step::new(&context.schedule.nests, member)?;
        let cell = &step.cell;
        ensure!(cell.len() <= MOST_VALUES, "its cell has too many operations");
        let accesses = cell.values().filter_map(|node| node.memory()).flat_map(|source| source.accesses());
        ensure!(accesses.count() + step.stores.len() <= MOST_PARAMETERS, "it has too many arrays");
        let layouts = search::layouts(context, &step);
        let is_small = |layout: &Layout| {
            let mut values = layout.graph.tasks.values().flat_map(|task| &task.values);
            values.all(|value| cell[value.element.node].shape.elements() <= MOST_ELEMENTS)
        };
        ensure!(!layouts.is_empty(), "its products do not fit side by side");
        ensure!(layouts.iter().all(is_small), "one of its tensors is too large");
        Ok(layouts.into_iter().map(|layout| Rc::new(layout) as _).collect())
    }

    /// Only for cells that do more than multiply rows by weights, since the others gain from their wavefront.
    fn rewrite(&self, context: &Context, wavefront: &Wavefront, position: usize) -> Option<Rewrite> {
        let is_mixed = |member: &Member| {
            let nest = &context.schedule.nests.nests[member.nest];
            let mut operations = nest.cell.values().filter_map(Node::op);
            nest.matmuls().any(|(matmul, ..)| packable(context, nest, matmul).is_none())
                || operations.any(|op| {
                    matches!(
                        op,
                        Op::Rearrange(_)
                            | Op::Gather
                            | Op::Scatter { .. }
                            | Op::RunningSum { .. }
                            | Op::ArgSort
                    )
                })
        };
        let has_layers = |member: &Member| member.free_axes().any(|axis| member.normal[axis] != 0);
        let members = &wavefront.members;
        let is_compound = members.len() > 1 || members.iter().any(has_layers);
        (context.request.strategy == Strategy::Auto && is_compound && members.iter().any(is_mixed))
            .then_some(())?;
        let Separated { schedule, stages, .. } = context.schedule.layer_by_layer(position)?;
        Some(Rewrite {
            name: "a cell at a time, as persistent kernels",
            schedule: schedule.into(),
            stages,
            claims: Vec::new(),
            exposed_traffic: 1.0,
            judged_length: None,
        })
    }

    fn shares_its_rewrite(&self) -> bool {
        true
    }
}

impl Candidate for Layout {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        let (member, timing) = (&self.graph.step.member, &self.arrangement.timing);
        let axes = &context.schedule.nests.nests[member.nest].axes;
        let rows = points(member.free_axes().map(|axis| &axes[axis].extent), &context.sizes);
        let latest = timing.times.values().copied().fold(0, i64::max);
        let taken = if self.poll().is_some() { costs::TAKEN_PART } else { 1.0 };
        let steps = taken * axes[member.sweep?].extent.get(&context.sizes) as f64 + timing.lag(latest) as f64;
        let loading_us = self.weight_bytes()[0] as f64
            / MEMORY_BYTES_PER_US_AND_SM
            / context.request.target.sm_count as f64;
        let launches = rows.div_ceil(self.arrangement.choice.owners.rows) as f64;
        Some(launches * (costs::START_US + loading_us + steps * self.step_clocks / CLOCKS_PER_US))
    }

    fn layout(&self) -> plan::Layout {
        let has_barriers = self.arrangement.has_barriers();
        plan::Layout {
            generator: Persistent.name(),
            engine: self.spreads.first().map(|_| Engine::Warp),
            exchange: Some(if has_barriers { Scope::ThroughL2 } else { Scope::OneBlock }),
            tile_rows: Some(self.arrangement.choice.owners.block_rows),
            skips_idle_steps: self.poll().is_some(),
            ..plan::Layout::default()
        }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        plan.note(format!("persistent: {self}"));
        matmuls::describe(plan, self);
        kernel::emit(plan, self, &self.to_string());
    }

    fn needs_plain_buffers(&self) -> bool {
        true
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owners = self.arrangement.choice.owners;
        write!(f, "{} phases on {} blocks, ", self.workers.len(), self.blocks())?;
        match owners.parts {
            1 => write!(f, "with {} rows to a block", owners.block_rows)?,
            parts => write!(f, "with {parts} blocks to a row")?,
        }
        match self.weight_bytes() {
            [0, _] => Ok(()),
            [all, streamed] => {
                write!(
                    f,
                    "; {} products, with {}% of their weights on chip",
                    self.spreads.len(),
                    100 - 100 * streamed / all
                )
            }
        }
    }
}
