//! The shapes that a stepped kernel's tiles can take when warpgroups multiply them.

use crate::cell::matmuls::{Matmul, Packing};
use crate::cell::pre_tiled::Form;
use crate::context::Context;
use crate::cuda::{Engine, Format};
use crate::hardware::Target;

/// Room for the barriers, before the slots.
const HEADER_BYTES: usize = 128;
const MOST_SLOTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub rows: usize,
    /// The warpgroups of a block, each with 32 units. A lone one shares its multiprocessor with another block,
    /// so that the gates of one tile overlap the matmuls of the other.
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
    pub fn format(context: &Context) -> Format {
        Format::new(context.request.precision, true)
    }

    pub fn packing(self, context: &Context, matmul: &Matmul) -> Packing {
        matmul.packing(Self::format(context), Engine::Warpgroup, self.steps)
    }

    /// The bytes of a slot that holds a span of any of these matmuls.
    pub fn slot_bytes(self, matmuls: &[Matmul]) -> usize {
        let pairs = matmuls.iter().map(|matmul| matmul.gates.len().div_ceil(2)).max().unwrap_or(0);
        self.steps * (self.rows * 64 + self.groups * pairs * 4096)
    }

    pub fn slots(self, target: &Target, matmuls: &[Matmul]) -> usize {
        let own = target.shared_bytes_among(2 / self.groups);
        ((own - HEADER_BYTES) / self.slot_bytes(matmuls)).min(MOST_SLOTS)
    }

    pub fn shared_bytes(self, target: &Target, matmuls: &[Matmul]) -> usize {
        HEADER_BYTES + self.slots(target, matmuls) * self.slot_bytes(matmuls)
    }

    pub fn form(self, context: &Context, width: usize) -> Form {
        let format = Self::format(context);
        Form { format, rows: self.rows, width, padded: format.padded(width, self.steps) }
    }
}
