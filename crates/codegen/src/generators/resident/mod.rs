//! The resident generator: a whole wavefront in one launch, with the weights on chip throughout.
//!
//! It also offers to run layers one at a time, with whatever needs no carry done before for all steps, and whatever no
//! carry needs after. That suits layers that are too large to share the chip, wide inputs, and work that it cannot do.
//!
//! It needs a chain of layers, each of which reads only its own previous step and the layer below. A cell may also look
//! rows up in a table, so a decoder that feeds its choice back is one launch. A *group* of blocks owns one layer and one
//! tile of the batch for all steps. Its weights stay in registers, with the remainder in shared memory, and carries
//! such as an LSTM's `c` never leave registers.
//!
//! - **Warps.** A block has up to 8 compute warps and 4 producers, which fill its inbox ahead of each iteration.
//! - **Split-K.** Up to 8 warps can own the same units, each with a slice of every sum, so that more weights fit in
//!   registers. They add up through shared memory, and divide the rows.
//! - **Phases.** The cell is cut wherever a value is needed whole: as an operand, or in a row reduction. An LSTM has one
//!   exchange in each step, and a projected LSTM two. Of a join or a wide value, a thread holds a column in each
//!   [segment](units). It sends them in one exchange, in an order that the packed weights follow.
//! - **Partial sums.** Where a matmul's results are fewer than its operand, as in a gradient, blocks can
//!   [exchange those](scatter) instead.
//! - **Scales.** An operand that has no bound gets a scale for each row at each step, and is then held in f16.
//! - **Exchanges** go through shared memory within a block, by `st.async` within a cluster, and otherwise through L2.
//!   Small tiles cross L2 as tagged words that readers poll. In f16 and bf16, values within ±1 carry a one-bit mark in
//!   their exponent instead, which halves the bytes. Large tiles are written plainly behind a flag for each block, and
//!   two producers become *all-gather warps* that fetch them by bulk copies. The input's matmul, or another sub-tile of
//!   the batch, runs while the state is in flight.
//! - **Heads** that need nothing of each other [have groups of their own](heads). If only the layer above mixes them,
//!   the blocks of one group can still hold whole heads, and exchange nothing.
//! - **Between layers** lies a ring of 16 iterations in L2. Each word travels with a tag in one 64-bit access and
//!   readers poll the data itself, so there are no fences. Readers report progress, which holds the writer back.
//! - **Passes.** With more layers than groups, a group takes one layer after another, so the pipeline fills only once.
//!   A launch then covers at most 128 steps, which keeps the memory between passes within 64 MiB.
//! - **Ragged rows.** A tile computes only up to its longest row, and stores zeros in the other steps.
//! - **Directions.** The two of a bidirectional layer are two layers of the chain that hand nothing over.
//! - **Waves.** A batch with more tiles than fit takes several launches.
//!
//! Tags count on from an epoch that each block advances itself, so a launch can follow another of the same sizes with
//! nothing cleared, also in a graph. Cooperative launches keep two processes on one GPU from starving each other.
//! Nsight Compute cannot launch a kernel that is both cooperative and clustered: profile one layer, or use
//! `--no-clusters`.

mod actions;
mod apart;
mod chain;
mod compute;
mod cost;
mod exchanges;
mod facts;
mod frame;
mod group;
mod heads;
mod iteration;
mod kernel;
mod launches;
mod layout;
mod pipeline;
mod placement;
mod producer;
mod ragged;
mod recurrence;
mod registers;
mod results;
mod rounds;
mod scatter;
mod state;
mod units;
mod weights;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::ensure;
use wavefold_ir::nests::{Nest, NestId, NodeId};
use wavefold_ir::schedule::{Separated, Wavefront};

use self::recurrence::Recurrence;
use crate::cell::lanes;
use crate::context::Context;
use crate::emit::PlanBuilder;
use crate::generator::{Candidate, Generator, Offer, Rewrite, is_recurrent};
use crate::hardware::costs::resident::EXPOSED_TRAFFIC_PART;
use crate::plan::Layout;
use crate::request::Strategy;

pub(crate) struct Resident;

struct ResidentCandidate {
    recurrence: Rc<Recurrence>,
    layout: layout::Layout,
}

fn is_wanted(context: &Context, wavefront: &Wavefront) -> bool {
    is_recurrent(wavefront) && matches!(context.request.strategy, Strategy::Auto | Strategy::Resident)
}

/// A value, as the reasons that users read name it.
fn mention(context: &Context, nest: &Nest, value: NodeId) -> String {
    format!("`{}`{}", lanes::name(context, nest, value), nest.cell[value].label.at())
}

impl Generator for Resident {
    fn name(&self) -> &'static str {
        Layout::RESIDENT
    }

    fn manner(&self) -> &'static str {
        "resident, with its weights on chip for all steps"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[
            include_str!("prelude/resident.cuh"),
            include_str!("prelude/weights.cuh"),
            include_str!("prelude/exchanges.cuh"),
            include_str!("prelude/rescaling.cuh"),
            include_str!("prelude/scatter.cuh"),
            include_str!("prelude/layers.cuh"),
        ]
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        if !is_wanted(context, wavefront) {
            return Ok(Vec::new());
        }
        let recurrences = Vec::from_iter(Recurrence::all(context, wavefront)?.into_iter().map(Rc::new));
        let candidates = recurrences.iter().flat_map(|recurrence| {
            let layouts = recurrence.layouts(context).into_iter();
            layouts.map(|layout| Rc::new(ResidentCandidate { recurrence: recurrence.clone(), layout }) as _)
        });
        let candidates = Vec::from_iter(candidates);
        ensure!(!candidates.is_empty(), "{}", recurrences[0].too_large());
        Ok(candidates)
    }

    fn rewrite(&self, context: &Context, wavefront: &Wavefront, position: usize) -> Option<Rewrite> {
        (is_wanted(context, wavefront) && apart::may_gain(context, wavefront)).then_some(())?;
        let Separated { schedule, stages, .. } = context.schedule.layer_by_layer(position)?;
        Some(Rewrite {
            name: "a layer at a time",
            schedule: schedule.into(),
            stages,
            claims: Vec::new(),
            exposed_traffic: EXPOSED_TRAFFIC_PART,
            judged_length: None,
        })
    }
}

impl Candidate for ResidentCandidate {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        Some(self.recurrence.estimate_us(context, &self.layout))
    }

    fn layout(&self) -> Layout {
        let group = self.layout.group;
        Layout {
            generator: Resident.name(),
            is_resident: true,
            engine: Some(group.engine),
            exchange: Some(group.scope),
            tile_rows: Some(group.rows),
            subtiles: Some(group.subtiles),
            block_units: Some(8 * group.octets),
            split_k: Some(group.k_slices),
            has_pre_tiled_operands: group.copies_inputs,
            rescales: group.rescales,
            scatters: group.scatters,
            heads: Some(self.recurrence.chain.heads),
            skips_idle_steps: self.recurrence.ends.is_some(),
            ..Layout::default()
        }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        launches::emit(plan, &self.recurrence, &self.layout);
    }

    fn needs_plain_buffers(&self) -> bool {
        // 16-bit numbers are read in whole octets.
        let mut strides = self.recurrence.chain.cells.iter().flat_map(|cell| cell.view.strides.values());
        strides.any(|stride| !stride.is_multiple_of(8))
    }

    fn is_safe_in_place(&self, context: &Context, nest: NestId) -> bool {
        let cell = self.recurrence.chain.cells.iter().position(|cell| cell.nest == nest);
        cell.is_some_and(|cell| self.recurrence.reads_before_overwriting(context, cell))
    }
}

impl fmt::Display for ResidentCandidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.layout.to_string().replace('\n', "; "))
    }
}
