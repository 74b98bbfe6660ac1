//! The tile generator, which gives each piece of a state to a thread, some lanes, a warp or a block for all steps.
//!
//! It runs any cell whose values fit there, as one launch. The [tile IR](crate::tile) finds the axes along which nothing
//! mixes. With the nest's rows those become the grid, and a layout spreads the others over threads and registers.
//!
//! | A kernel | By |
//! |---|---|
//! | gets its inputs | copying the next *chunk* of steps into shared memory while it runs this one |
//! | reduces and moves | registers, shuffles or shared memory, whichever the layout needs |
//! | multiplies matrices | plain arithmetic or the tensor cores, whichever is estimated to be faster |
//! | stores a partial sum | adding its threads' parts after each chunk, and its blocks' in a second launch |
//! | gets the large states of its forward pass | replaying each chunk from a checkpoint, into registers |
//!
//! Nothing is atomic, and no block waits for another.

mod add_parts;
mod chunks;
mod cost;
mod exchanges;
mod kernel;
mod layout;
mod matmuls;
mod memory;
mod operands;
mod parts;
mod placement;
mod search;
mod shared;
mod starts;
mod thread;
mod values;
mod work;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::nests::NodeId;
use wavefold_ir::schedule::{Member, Separated, Wavefront};
use wavefold_ir::{Arena, Op, Precision, ensure, join};

use self::cost::Estimate;
use self::layout::{Layout, WARP};
use self::search::JUDGED_LENGTH;
use self::work::Facts;
use crate::cell::matmuls::packed_weights;
use crate::context::{Context, points};
use crate::cuda::Engine;
use crate::emit::{MOST_PARAMETERS, PlanBuilder};
use crate::generator::{Candidate, Claims, Generator, Offer, Rewrite, is_recurrent};
use crate::hardware::costs::tile::WEIGHTS_MARGIN;
use crate::plan;
use crate::request::Strategy;
use crate::tile::{Replay, Step, Tile};

/// How many layouts a tuner is offered.
const MOST_CANDIDATES: usize = 4;
/// A matrix with more numbers fills the registers of a block, so it is not worth a search.
const LARGEST_MATRIX: usize = 1 << 15;

/// Of one instruction of the tensor cores.
const LARGE_SIDE: usize = 8;

pub(crate) struct Tiled;

struct TileCandidate {
    tile: Rc<Tile>,
    facts: Rc<Facts>,
    layout: Layout,
}

impl Generator for Tiled {
    fn name(&self) -> &'static str {
        plan::Layout::TILE
    }

    fn manner(&self) -> &'static str {
        "as a tile kernel, with its state in registers for all steps"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[include_str!("tile.cuh")]
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        if context.request.strategy != Strategy::Auto
            || !(is_recurrent(wavefront) || has_cuts(context, wavefront))
        {
            return Ok(Vec::new());
        }
        let [member] = &wavefront.members[..] else { return Err("it has several cells".into()) };
        let found = candidates(context, Step::new(&context.schedule.nests, member)?, 1, MOST_CANDIDATES)?;
        Ok(found.into_iter().map(|candidate| Rc::new(candidate) as _).collect())
    }

    fn rewrite(&self, context: &Context, wavefront: &Wavefront, position: usize) -> Option<Rewrite> {
        (context.request.strategy == Strategy::Auto && is_recurrent(wavefront)).then_some(())?;
        match &wavefront.members[..] {
            [member] if member.free_axes().all(|axis| member.normal[axis] == 0) => {
                let Claims { schedule, claims } = with_checkpoints(context, member)?;
                let stages = position..position + 1;
                Some(Rewrite {
                    name: "from checkpoints",
                    schedule,
                    stages,
                    claims,
                    exposed_traffic: 1.0,
                    judged_length: None,
                })
            }
            _ => layer_by_layer(context, wavefront, position),
        }
    }

    fn claims(&self, context: &Context, member: &Member) -> Option<Claims> {
        (context.request.strategy == Strategy::Auto).then(|| with_checkpoints(context, member))?
    }
}

/// Whether parallel work would otherwise take several launches. Tensor cores are better for what multiplies by weights.
fn has_cuts(context: &Context, wavefront: &Wavefront) -> bool {
    let (member, nests) = (&wavefront.members[0], &context.schedule.nests);
    let cuts = nests.nests[member.nest].cell.values().filter(|node| {
        node.op().is_some_and(|op| {
            !op.is_elementwise() && !matches!(op, Op::Constant(..) | Op::Slice { .. } | Op::Concat)
        })
    });
    !wavefront.sums(nests) && packed_weights(context, member) == 0 && cuts.count() > 1
}

/// Whether it only reduces over matmuls of many rows, as attention does, in a precision that warpgroups take.
fn suits_tensor_cores(context: &Context, step: &Step) -> bool {
    let nest = &context.schedule.nests.nests[step.member.nest];
    let (row_axes, _) = step.member.rows_and_cells(&context.schedule.nests);
    let shared = points(row_axes.iter().map(|&axis| &nest.axes[axis].extent), &context.sizes);
    let is_large = |value: NodeId| {
        let shape = &nest.cell[value].shape;
        shape.rows().saturating_mul(shared).min(shape.width()) >= LARGE_SIDE
    };
    matches!(context.request.precision, Precision::F16 | Precision::Bf16)
        && context.request.target.has_warpgroups()
        && packed_weights(context, &step.member) == 0
        && (step.states.is_empty() || step.stores.iter().all(|store| store.is_final))
        && nest.matmuls().any(|(matmul, left, _)| is_large(left) && is_large(matmul))
}

/// The `most` fastest without the tensor cores and as many with them, in order. There is at least one.
fn candidates(
    context: &Context,
    step: Step,
    interval: usize,
    most: usize,
) -> Result<Vec<TileCandidate>, String> {
    let nest = &context.schedule.nests.nests[step.member.nest];
    let varying = nest.varying_axes();
    for (_, _, matrix) in nest.matmuls().filter(|&(.., matrix)| varying[matrix].is_empty()) {
        let [_, k, n] = nest.cell[matrix].shape.as_matrix().expect("verified");
        ensure!(k * n <= LARGEST_MATRIX, "its weights are too large for one block");
    }
    ensure!(!suits_tensor_cores(context, &step), "tensor cores suit its matmuls better");
    let accesses = step.cell.values().filter_map(|node| node.memory()).flat_map(|source| source.accesses());
    ensure!(accesses.count() + 2 * step.stores.len() <= MOST_PARAMETERS, "it has too many arrays");
    let mut found = Vec::new();
    for tile in Tile::variants(step, context.request.precision)?.into_iter().map(Rc::new) {
        let facts = Rc::new(Facts::new(&tile));
        let layouts = search::layouts(context, &tile, &facts, interval, most).into_iter();
        found.extend(layouts.map(|layout| TileCandidate {
            tile: tile.clone(),
            facts: facts.clone(),
            layout,
        }));
    }
    ensure!(!found.is_empty(), "what mixes in a step is too large for one block");
    let us = |it: &TileCandidate| cost::estimate(context, &it.tile, &it.facts, &it.layout, JUDGED_LENGTH).us;
    found.sort_by(|a, b| us(a).total_cmp(&us(b)));
    Ok(found)
}

/// A backward pass and then its forward pass, with only checkpoints between them.
fn with_checkpoints(context: &Context, member: &Member) -> Option<Claims> {
    let Replay { forward, backward, schedule } = Replay::new(&context.schedule, member)?;
    let context = context.rewritten(&schedule.into());
    let backward = candidates(&context, backward, 1, 1).ok()?.swap_remove(0);
    let forward = candidates(&context, forward, backward.layout.choice.interval, 1).ok()?.swap_remove(0);
    let claims = [backward, forward].map(|it| (it.tile.step.member.nest, Rc::new(it) as _));
    Some(Claims { schedule: context.schedule, claims: claims.into() })
}

/// Only for cells whose states meet no weights in a matmul, since the others gain from their wavefront.
fn layer_by_layer(context: &Context, wavefront: &Wavefront, position: usize) -> Option<Rewrite> {
    for member in &wavefront.members {
        let nest = &context.schedule.nests.nests[member.nest];
        let is_state = |id| nest.carry(id).is_some_and(|carry| Some(carry.axis) == member.sweep);
        let mut has_state = Arena::default();
        for (id, node) in nest.cell.iter() {
            has_state.push(is_state(id) || node.args().iter().any(|&arg| has_state[arg]));
        }
        let is_weight = nest.fixed_values(|buffer| context.constant[buffer]);
        nest.matmuls().all(|(_, left, matrix)| !has_state[left] || !is_weight[matrix]).then_some(())?;
    }
    let Separated { schedule, stages, .. } = context.schedule.projections_first(position)?;
    Some(Rewrite {
        name: "a layer at a time, as tiles",
        schedule: schedule.into(),
        stages,
        claims: Vec::new(),
        exposed_traffic: 1.0,
        judged_length: None,
    })
}

impl TileCandidate {
    fn estimate(&self, context: &Context) -> Estimate {
        let member = &self.tile.step.member;
        let axes = &context.schedule.nests.nests[member.nest].axes;
        let steps = member.sweep.map_or(1, |time| axes[time].extent.get(&context.sizes));
        cost::estimate(context, &self.tile, &self.facts, &self.layout, steps)
    }
}

impl Candidate for TileCandidate {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        let Estimate { own_us, excess, .. } = self.estimate(context);
        let has_weights = packed_weights(context, &self.tile.step.member) > 0;
        (excess <= 1.0).then_some(if has_weights { WEIGHTS_MARGIN * own_us } else { own_us })
    }

    fn layout(&self) -> plan::Layout {
        plan::Layout {
            generator: Tiled.name(),
            engine: (!self.tile.matmuls.is_empty()).then_some(Engine::Warp),
            tile_rows: Some(self.layout.choice.rows),
            ..plan::Layout::default()
        }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        let pace = self.estimate(plan.context).pace;
        plan.note(format!("tile: {self}, in chunks of {} steps", pace.chunk));
        kernel::emit(plan, &self.tile, &self.facts, &self.layout, pace, &self.to_string());
    }

    fn needs_plain_buffers(&self) -> bool {
        true
    }
}

impl fmt::Display for TileCandidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (layout, values) = (&self.layout, self.tile.body.values.values());
        let largest = values.map(|value| value.loop_axes()).max_by_key(|axes| crate::tile::elements(axes));
        let largest = largest.unwrap_or_default();
        let each = |fact: &dyn Fn(&layout::Split) -> usize| match &largest[..] {
            [] => "1".into(),
            axes => join(axes.iter().map(|&axis| fact(layout.of(axis))), " x "),
        };
        let (blocks, threads, registers) =
            (each(&|it| it.blocks), each(&|it| it.threads), each(&|it| it.registers));
        write!(f, "a row has {blocks} blocks of {threads} threads ({} to a warp)", each(&|it| it.lanes()))?;
        write!(f, " with {registers} numbers each; a block has {} rows", layout.choice.rows)?;
        write!(f, " and {} warps", layout.threads() / WARP)?;
        if !self.tile.matmuls.is_empty() {
            write!(f, "; tensor cores do its matmuls")?;
        }
        if layout.choice.interval > 1 {
            write!(f, "; checkpoints are {} steps apart", layout.choice.interval)?;
        }
        Ok(())
    }
}
