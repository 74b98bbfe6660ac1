//! The stepped generator, which runs any wavefront but one of list reductions: a few launches per hyperplane.
//!
//! A cell is cut wherever one thread needs what others computed, and cut values pass through memory. Temporaries are
//! rings indexed by hyperplane and layer, so results are written in place at a fixed stride and nothing scatters. Past
//! 256 hyperplanes one run of launches is repeated, and counts its steps on the device.
//!
//! On Hopper, large matmuls go to warpgroups, in tiles of up to 128 rows and 64 units. Weights and pre-tiled operands
//! stream through shared memory by bulk copies. Two blocks usually share a multiprocessor, so that one's gates overlap
//! the other's matmuls. A state is stored straight into the pre-tiled operand that the next hyperplane reads, and any
//! other operand is gathered first.
//!
//! Cells with views of large tensors, such as convolutions, have a variant of their own in [`mapped`].

mod cost;
mod cuts;
mod grid;
mod hyperplane;
mod kernel;
mod launches;
mod library;
mod limits;
mod mapped;
mod multiply;
mod operands;
mod rows;
mod slices;
mod tasks;
mod tiling;
mod variant;
mod writer;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::schedule::Wavefront;

use self::mapped::Division;
use self::tiling::Tiling;
use self::variant::Variant;
use crate::context::Context;
use crate::cuda::Engine;
use crate::emit::PlanBuilder;
use crate::generator::{Candidate, Generator, Offer, is_recurrent};
use crate::plan::Layout;
use crate::request::Strategy;

pub(crate) struct Stepped;

struct SteppedCandidate {
    wavefront: Wavefront,
    variant: Variant,
    /// Whether it stores views of large tensors, which a [`MappedCandidate`] would not.
    stores_views: bool,
}

struct MappedCandidate {
    wavefront: Wavefront,
    division: Division,
}

impl Generator for Stepped {
    fn name(&self) -> &'static str {
        Layout::STEPPED
    }

    fn manner(&self) -> &'static str {
        "stepped, with launches of its own for each step"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[include_str!("rows.cuh")]
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        let (mut division, is_large) = (None, Division::suits(context, wavefront, mapped::LARGE_TENSOR));
        let variants = match context.request.strategy {
            _ if wavefront.sums(&context.schedule.nests) => Vec::new(),
            Strategy::Resident if is_recurrent(wavefront) => Vec::new(),
            Strategy::LibraryUnfused => vec![Variant::LibraryUnfused],
            Strategy::LibraryFused => vec![Variant::LibraryFused],
            _ => {
                // Whoever asks for this generator gets all its variants to choose from.
                if is_large
                    || context.request.strategy == Strategy::Stepped && Division::suits(context, wavefront, 1)
                {
                    division = Division::new(context, wavefront);
                }
                let has_tilings =
                    context.request.target.has_warpgroups() && cost::is_large(context, wavefront);
                let tilings = Tiling::all().filter(|_| has_tilings).map(Variant::Warpgroups);
                [Variant::Warps].into_iter().chain(tilings).collect()
            }
        };
        let stores_views = is_large && division.is_some();
        let mapped =
            division.map(|division| Rc::new(MappedCandidate { wavefront: wavefront.clone(), division }) as _);
        let others = variants.into_iter().map(|variant| {
            Rc::new(SteppedCandidate { wavefront: wavefront.clone(), variant, stores_views }) as _
        });
        Ok(others.chain(mapped).collect())
    }
}

impl Candidate for SteppedCandidate {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        let views_us = if self.stores_views { cost::views_us(context, &self.wavefront) } else { 0.0 };
        Some(cost::estimate_us(context, &self.wavefront, self.variant)? + views_us)
    }

    fn layout(&self) -> Layout {
        let library = Layout { generator: Stepped.name(), ..Layout::default() };
        match self.variant {
            Variant::LibraryFused | Variant::LibraryUnfused => library,
            Variant::Warps => Layout { engine: Some(Engine::Warp), ..library },
            Variant::Warpgroups(tiling) => Layout {
                engine: Some(Engine::Warpgroup),
                tile_rows: Some(tiling.rows),
                block_units: Some(tiling.units()),
                has_pre_tiled_operands: true,
                ..library
            },
        }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        launches::emit(plan, &self.wavefront, self.variant);
    }
}

impl fmt::Display for SteppedCandidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.variant.fmt(f)
    }
}

impl Candidate for MappedCandidate {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        Some(self.division.estimate_us(context, &self.wavefront))
    }

    fn layout(&self) -> Layout {
        let tile = self.division.tiles().next();
        Layout {
            generator: Stepped.name(),
            engine: tile.map(|tile| tile.engine),
            tile_rows: tile.map(|tile| tile.rows()),
            follows_index_maps: true,
            ..Layout::default()
        }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        launches::emit_mapped(plan, &self.wavefront, &self.division);
    }

    fn needs_plain_buffers(&self) -> bool {
        true
    }
}

impl fmt::Display for MappedCandidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.division.fmt(f)
    }
}
