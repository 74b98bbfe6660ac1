//! The resident generator: a whole wavefront in one launch, with the weights on chip throughout.

mod chain;
mod compute;
mod cost;
mod exchanges;
mod group;
mod kernel;
mod layout;
mod loader;
mod placement;
pub mod protocol;
mod ragged;
mod tick;
mod units;

use std::collections::BTreeMap;

use wavefold_ir::nests::{NestId, Nests, NodeId, Source};
use wavefold_ir::schedule::Wavefront;
use wavefold_ir::{Arena, Extent, Sizes, ensure, join};

use self::chain::{Chain, Read};
pub(crate) use self::layout::Layout;
use self::ragged::Ends;
use self::tick::{Part, Tick};
use crate::images::{Conversion, Converter};
use crate::kernel::Kernel;
use crate::lanes;
use crate::plan::{Draft, KernelId, Launch, points};

/// The ticks that a ring between two stages holds: enough to cover the delay of its readers' reports.
const RING: usize = 16;
/// A loader warp holds a whole row of an operand in registers to find its scale.
const WIDEST_STREAM: usize = 1024;

/// A chain, with what its cells do whatever the layout.
#[derive(Clone, Debug)]
pub(crate) struct Recurrence {
    chain: Chain,
    ticks: Vec<Tick>,
    /// For each cell, if idle steps can be skipped.
    ends: Option<Vec<Ends>>,
    /// For each cell, whether each operand may be held in f16 with a scale.
    fit_f16: Vec<BTreeMap<NodeId, bool>>,
    units: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Resident {
    recurrence: Recurrence,
    layout: Layout,
    converter: Option<Converter>,
    kernel: KernelId,
    /// The nests in which whatever gets overwritten is read once, by the block that then overwrites it.
    pub careful: Vec<NestId>,
    /// Where each cell's weights are, what it exchanges, and how long all that should take.
    notes: Vec<String>,
}

impl Recurrence {
    /// Fails with the reason why the wavefront cannot be resident.
    pub fn new(draft: &Draft, wavefront: &Wavefront) -> Result<Self, String> {
        let (mut chain, nests) = (Chain::new(draft, wavefront)?, &draft.schedule.nests.nests);
        let ends = Ends::take_from(&draft.schedule.nests, &mut chain);
        let (units, cells) = (units::count(draft, &chain)?, 0..chain.cells.len());
        let ticks: Vec<_> = cells.clone().map(|cell| Tick::new(draft, &chain, cell, units)).collect();
        for (nest, tick) in chain.cells.iter().map(|cell| &nests[cell.nest]).zip(&ticks) {
            units::check_joins(draft, nest, &tick.lanes, units)?;
            let carried =
                tick.exchanges.iter().filter(|exchange| exchange.phase == 0).map(|exchange| exchange.node);
            for node in tick.operands().chain(carried) {
                ensure!(
                    nest.cell[node].shape.width() <= WIDEST_STREAM,
                    "`{}` is wider than {WIDEST_STREAM}",
                    lanes::name(draft, nest, node)
                );
            }
        }
        let fit_f16 = cells.map(|cell| placement::fit_f16(draft, &chain, cell, &ticks[cell])).collect();
        Ok(Self { chain, ticks, ends, fit_f16, units })
    }

    pub fn length(&self) -> Extent {
        self.chain.length
    }

    /// Why it has no layout.
    pub fn too_large(&self) -> String {
        format!(
            "a layer of {} units does not fit in the registers and shared memory of one group of blocks",
            self.units
        )
    }

    fn passes(&self, layout: &Layout) -> usize {
        self.chain.stages().div_ceil(layout.stages)
    }

    /// The images of each cell's operands that some layer reads from memory.
    fn conversions(&self, draft: &mut Draft, layout: &Layout) -> BTreeMap<(usize, NodeId), Conversion> {
        let mut conversions = BTreeMap::new();
        for run in self.chain.runs.iter().filter(|_| layout.group.copies_inputs) {
            let (cell, placement) = (&self.chain.cells[run.cell], &layout.placements[run.cell]);
            for stream in self.ticks[run.cell].operands().filter(|stream| !run.feeds.contains_key(stream)) {
                let Read::Stream(Some(memory)) = &cell.reads[&stream] else { continue };
                let width = draft.schedule.nests.nests[cell.nest].cell[stream].shape.width();
                let form = layout.group.form(placement.format(stream), width);
                conversions
                    .entry((run.cell, stream))
                    .or_insert_with(|| Conversion::new(draft, &cell.member, memory.clone(), form));
            }
        }
        conversions
    }

    fn reads_before_overwriting(&self, draft: &Draft, cell: usize) -> bool {
        let nest = &draft.schedule.nests.nests[self.chain.cells[cell].nest];
        self.ticks[cell].inbox.iter().all(|delivery| {
            let read = nest.cell[delivery.stream].source().and_then(Source::as_access);
            read.is_none_or(|access| !draft.homes.is_overwritten(access.buffer))
                || matches!(delivery.part, Part::Own(first) if first.is_multiple_of(self.units))
        })
    }

    fn notes(&self, draft: &Draft, layout: &Layout, index: usize) -> Vec<String> {
        let (cell, tick, placement) =
            (&self.chain.cells[index], &self.ticks[index], &layout.placements[index]);
        let name = |node| lanes::name(draft, &draft.schedule.nests.nests[cell.nest], node);
        let products = tick.products.iter().zip(&placement.weights).map(|(product, weights)| {
            let (format, gates) = (weights.packing.format, product.gates.len());
            let percent = 100 * weights.held * layout.group.shares / weights.packing.fragments();
            let role = match cell.reads.get(&product.operand) {
                Some(Read::Stream(_)) => "input",
                Some(_) => "state",
                None => "value",
            };
            format!(
                "  the {role} `{}` times {gates} gates as {format:?}, {percent}% of the weights in registers",
                name(product.operand)
            )
        });
        let exchanged = tick.exchanges.iter().map(|exchange| name(exchange.node));
        let exchanges =
            (!tick.exchanges.is_empty()).then(|| format!("  exchanges {}", join(exchanged, ", ")));
        [format!("layers {} to {}:", cell.stages.start, cell.stages.end - 1)]
            .into_iter()
            .chain(products)
            .chain(exchanges)
            .chain(self.ends.is_some().then(|| "  skips the steps beyond a tile's longest row".into()))
            .collect()
    }
}

pub(crate) fn generate(draft: &mut Draft, recurrence: Recurrence, layout: Layout) -> Resident {
    let conversions = recurrence.conversions(draft, &layout);
    let converter = Converter::new(draft, conversions.values().cloned().collect());
    let kernel = kernel::write(draft, &recurrence, &layout, &conversions);
    let (bytes, steps) = (draft.kernels[kernel].blocks.shared_bytes, recurrence.length().get(&draft.sizes));
    let mut notes =
        vec![format!("{bytes} bytes of shared memory; estimated {:.0} µs", layout.estimate_us(steps))];
    notes.extend((0..recurrence.ticks.len()).flat_map(|cell| recurrence.notes(draft, &layout, cell)));
    let careful =
        (0..recurrence.ticks.len()).filter(|&cell| recurrence.reads_before_overwriting(draft, cell));
    let careful = careful.map(|cell| recurrence.chain.cells[cell].nest).collect();
    Resident { recurrence, layout, converter, kernel, careful, notes }
}

impl Chain {
    fn rows(&self, sizes: &Sizes) -> usize {
        points(&self.batch, sizes)
    }
}

impl Resident {
    pub fn steps(&self, sizes: &Sizes) -> usize {
        self.recurrence.length().get(sizes)
    }

    /// The launches of the whole wavefront, inside loops that stand at these indices.
    pub fn launches(&self, nests: &Nests, sizes: &Sizes, loops: &[i64]) -> Vec<Launch> {
        let (layout, length) = (&self.layout, self.steps(sizes));
        let all_tiles = self.recurrence.chain.rows(sizes).div_ceil(layout.group.rows * layout.group.subtiles);
        let chunk = if self.recurrence.passes(layout) > 1 { layout.chunk } else { length };
        let mut launches = Vec::from_iter(self.converter.iter().map(|it| it.launch(nests, sizes, loops)));
        for first_tile in (0..all_tiles).step_by(layout.tiles) {
            for first_step in (0..length).step_by(chunk) {
                let integers = [layout.tiles, first_tile, first_step, chunk.min(length - first_step)];
                launches.push(Launch {
                    kernel: self.kernel,
                    blocks: layout.blocks(),
                    integers: [&integers.map(|number| number as i64), loops].concat(),
                });
            }
        }
        launches
    }

    pub fn describe(&self, kernels: &Arena<KernelId, Kernel>) -> Vec<String> {
        let layout = format!(
            "{}: of {} layers, {}",
            kernels[self.kernel].name,
            self.recurrence.chain.stages(),
            self.layout
        );
        let lines =
            layout.lines().chain(self.notes.iter().map(String::as_str)).map(|line| format!("  {line}"));
        let converting = self.converter.iter().map(|converter| kernels[converter.kernel].summary());
        converting.chain(["resident:".into()]).chain(lines).collect()
    }
}
