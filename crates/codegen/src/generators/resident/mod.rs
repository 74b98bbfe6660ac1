//! The resident generator: a whole wavefront in one launch, with the weights on chip throughout.
//!
//! Where layers are too large to share the chip, it also offers to run them one at a time, each after a matmul of
//! its inputs for all steps.

mod chain;
mod compute;
mod cost;
mod exchanges;
mod facts;
mod frame;
mod group;
mod iteration;
mod kernel;
mod launches;
mod layout;
mod placement;
mod producer;
mod ragged;
mod recurrence;
mod units;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::ensure;
use wavefold_ir::nests::NestId;
use wavefold_ir::schedule::{Separated, Wavefront};

use self::recurrence::Recurrence;
use crate::context::Context;
use crate::emit::PlanBuilder;
use crate::generator::{Candidate, Generator, Offer, Rewrite, is_recurrent};
use crate::hardware::costs::resident::EXPOSED_TRAFFIC_PART;
use crate::plan::Layout;
use crate::request::Strategy;

pub(crate) struct Resident;

struct Way {
    recurrence: Rc<Recurrence>,
    layout: layout::Layout,
}

fn is_wanted(context: &Context, wavefront: &Wavefront) -> bool {
    is_recurrent(wavefront) && matches!(context.request.strategy, Strategy::Auto | Strategy::Resident)
}

impl Generator for Resident {
    fn name(&self) -> &'static str {
        "resident"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[
            include_str!("prelude/resident.cuh"),
            include_str!("prelude/weights.cuh"),
            include_str!("prelude/exchanges.cuh"),
            include_str!("prelude/layers.cuh"),
        ]
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        if !is_wanted(context, wavefront) {
            return Ok(Vec::new());
        }
        let recurrence = Rc::new(Recurrence::new(context, wavefront)?);
        let layouts = recurrence.layouts(context);
        ensure!(!layouts.is_empty(), "{}", recurrence.too_large());
        Ok(layouts
            .into_iter()
            .map(|layout| Rc::new(Way { recurrence: recurrence.clone(), layout }) as _)
            .collect())
    }

    fn rewrite(&self, context: &Context, wavefront: &Wavefront, position: usize) -> Option<Rewrite> {
        (is_wanted(context, wavefront) && cost::has_large_layers(context, wavefront)).then_some(())?;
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

impl Candidate for Way {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        Some(self.recurrence.estimate_us(context, &self.layout))
    }

    fn layout(&self) -> Layout {
        let group = self.layout.group;
        Layout {
            generator: Resident.name(),
            is_resident: true,
            engine: Some(group.engine),
            exchange: Some(group.span),
            tile_rows: Some(group.rows),
            subtiles: Some(group.subtiles),
            block_units: Some(8 * group.octets),
            split_k: Some(group.k_slices),
            has_pre_tiled_operands: group.copies_inputs,
            skips_idle_steps: self.recurrence.ends.is_some(),
            ..Layout::default()
        }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        launches::emit(plan, &self.recurrence, &self.layout);
    }

    fn is_safe_in_place(&self, context: &Context, nest: NestId) -> bool {
        let cell = self.recurrence.chain.cells.iter().position(|cell| cell.nest == nest);
        cell.is_some_and(|cell| self.recurrence.reads_before_overwriting(context, cell))
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.layout.to_string().replace('\n', "; "))
    }
}
