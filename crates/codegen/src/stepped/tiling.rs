//! The shapes that a stepped kernel's tiles can take when warpgroups multiply them, and what each costs.

use std::collections::BTreeMap;

use wavefold_ir::Precision;

use super::cuts::Cuts;
use super::tasks::Task;
use crate::plan::Draft;
use crate::products::{self, Engine, Format, Packing, Product};
use crate::target::Target;
use crate::warpgroups::instruction_clocks;

/// Room for the barriers, before the slots.
const HEADER_BYTES: usize = 128;
const MOST_SLOTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tiling {
    pub rows: usize,
    /// The warpgroups of a block, each with 32 units. A lone one shares its multiprocessor with another block,
    /// so that the gates of one tile overlap the products of the other.
    pub groups: usize,
    /// The steps of a sum that are copied at once.
    pub steps: usize,
}

impl Tiling {
    pub fn all() -> impl Iterator<Item = Self> {
        let shapes = [128, 96, 64, 48, 32, 16].into_iter().flat_map(|rows| [(rows, 1), (rows, 2)]);
        shapes.flat_map(|(rows, groups)| [4, 2, 1].map(|steps| Self { rows, groups, steps }))
    }

    pub fn threads(self) -> usize {
        128 * self.groups
    }

    pub fn units(self) -> usize {
        32 * self.groups
    }

    /// Operands are always f16 or bf16. Those without a proven bound get a scale per row.
    pub fn format(draft: &Draft) -> Format {
        Format::new(draft.request.precision, true)
    }

    pub fn packing(self, draft: &Draft, product: &Product) -> Packing {
        product.packing(Self::format(draft), Engine::Warpgroup, self.steps)
    }

    /// The bytes of a slot that holds a span of any of these products.
    pub fn slot_bytes(self, products: &[Product]) -> usize {
        let pairs = products.iter().map(|product| product.gates.len().div_ceil(2)).max().unwrap_or(0);
        self.steps * (self.rows * 64 + self.groups * pairs * 4096)
    }

    pub fn slots(self, target: &Target, products: &[Product]) -> usize {
        let own = target.shared_bytes_among(2 / self.groups);
        ((own - HEADER_BYTES) / self.slot_bytes(products)).min(MOST_SLOTS)
    }

    pub fn shared_bytes(self, target: &Target, products: &[Product]) -> usize {
        HEADER_BYTES + self.slots(target, products) * self.slot_bytes(products)
    }

    /// Whether a task's sums and its rows' scales fit the registers, and enough of its spans the shared memory.
    pub(super) fn fits(self, draft: &Draft, cuts: &Cuts, task: &Task) -> bool {
        const SPARE_REGISTERS: usize = 208;
        let (products, format) = (task.products(draft, cuts), Self::format(draft));
        let chained: BTreeMap<_, _> = products::chained(cuts.nest, &products, &task.uses(cuts));
        let (mut held, mut most) = (0, 0);
        for product in &products {
            let taken = product.gates.iter().filter(|gate| chained.contains_key(gate)).count();
            let sums = product.gates.len().next_multiple_of(2) * format.parts();
            most = most.max(held + sums - if format.is_scaled() { 0 } else { taken });
            held += product.gates.len() - taken;
        }
        // An image has each row of its operand once, so a product cannot be repeated along the task's rows.
        products.iter().all(|product| cuts.nest.cell[product.operand].shape.rows() == task.tensor_rows)
            && (most + usize::from(format.is_scaled())) * self.rows / 4 <= SPARE_REGISTERS
            && self.slots(&draft.request.target, &products) >= 3
    }

    /// The clocks for which one tile of a task occupies its multiprocessor, and those of its gates that only
    /// another block can hide.
    pub(super) fn clocks(self, draft: &Draft, cuts: &Cuts, task: &Task, has_company: bool) -> (f64, f64) {
        const L2_BYTES_PER_CLOCK: f64 = 48.0;
        // A wait, a meeting and the next copies, which only another warpgroup's products can hide.
        let (span, exposed) = match (self.groups, has_company) {
            (1, true) => (200.0, 0.0),
            (1, false) => (400.0, 220.0),
            _ => (400.0, 0.0),
        };
        let products = task.products(draft, cuts);
        let each = products.iter().map(|product| {
            let packing = self.packing(draft, product);
            let instructions = self.groups * self.steps * packing.pairs() * (1 + packing.format.parts());
            let multiplying = 1.12 * instructions as f64 * instruction_clocks(self.rows, false);
            // As in the prelude's conveyor, such sums are waited for after each span.
            let is_crowded = packing.format.parts() == 2 && packing.pairs() * self.rows >= 128;
            let exposed = if is_crowded { 2.0 * exposed } else { exposed };
            let fetching = self.slot_bytes(std::slice::from_ref(product)) as f64 / L2_BYTES_PER_CLOCK;
            (packing.steps() / self.steps) as f64 * (multiplying + exposed).max(fetching).max(span)
        });
        let work = task.lanes(cuts).len() + 6 * task.outputs.len();
        let is_exact = matches!(draft.request.precision, Precision::F32 | Precision::Tf32);
        (each.sum(), if is_exact { 5.0 } else { 2.5 } * (work * self.groups * self.rows / 4) as f64)
    }
}
