//! The formats of operands, and the instructions that multiply them.
//!
//! | Precision | An operand that is bounded, or comes from memory | Any other |
//! |---|---|---|
//! | f32 | two scaled f16 parts, three matmuls | two TF32 parts, three matmuls |
//! | tf32 | scaled f16, which has the same mantissa | TF32 |
//! | f16, bf16 | as named, with an approximate `tanh` | the same |
//!
//! The middle column is for resident kernels and warpgroups; a stepped operand that is gathered counts as coming from
//! memory. Weights get a power-of-two scale for each column, and inputs and initial states one for each row. Computed
//! operands get a fixed scale, which needs them to be proven within ±2. A resident kernel can instead find a scale for
//! each row at each step, which moves any operand that it exchanges to the middle column.
//!
//! Kernels that load through index maps take the last column. In f32 they put the two small products into one instruction of
//! bf16, so that each product is exact to about 21 bits.
//!
//! Weights are the left operand of `mma.sync`, two gates of eight units in each instruction. The batch is the N
//! dimension, so a tile can be as small as 8 rows. A tile of one row is given eight times, or uses FMA. On Hopper four
//! warps can instead multiply as one warpgroup (`wgmma`), which leaves each sum in the same thread.

use wavefold_ir::Precision;

use super::expr::{Expr, wf};

/// How operands are stored and multiplied. Each is the prelude's type of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Rounded to f16.
    PlainF16,
    /// Rounded to bf16.
    PlainBf16,
    /// Rounded to tf32.
    PlainTf32,
    /// f16 with a power-of-two scale per column of weights and per row of the operand.
    ScaledF16,
    /// The same plus the remainders: three matmuls give f32's accuracy.
    SplitF16,
    /// Likewise in tf32, which needs no scale.
    SplitTf32,
    /// One row in f32, without tensor cores.
    Fma,
    /// Not an operand: f32 values for elementwise use.
    Whole,
}

impl Format {
    /// The fastest format for a precision. Scaled formats need operands that `fit_f16`.
    pub(crate) fn new(precision: Precision, fit_f16: bool) -> Self {
        match (precision, fit_f16) {
            (Precision::F16, _) => Self::PlainF16,
            (Precision::Bf16, _) => Self::PlainBf16,
            (Precision::Tf32, true) => Self::ScaledF16,
            (Precision::Tf32, false) => Self::PlainTf32,
            (Precision::F32, true) => Self::SplitF16,
            (Precision::F32, false) => Self::SplitTf32,
        }
    }

    pub(crate) fn ty(self) -> Expr {
        wf(&format!("{self:?}"))
    }

    /// The 16-byte pieces that 8 values take.
    pub(crate) fn parts(self) -> usize {
        if matches!(self, Self::PlainF16 | Self::PlainBf16 | Self::ScaledF16) { 1 } else { 2 }
    }

    pub(crate) fn is_scaled(self) -> bool {
        matches!(self, Self::ScaledF16 | Self::SplitF16)
    }

    /// The steps of a sum of this length.
    pub(crate) fn steps(self, depth: usize) -> usize {
        depth.div_ceil(32 / self.parts())
    }

    /// The length of a sum once zeros have made its steps a multiple of these.
    pub(crate) fn padded(self, depth: usize, steps: usize) -> usize {
        depth.next_multiple_of(steps * 32 / self.parts())
    }

    /// The bytes of a tile, padded to whole steps.
    pub(crate) fn tile_bytes(self, rows: usize, width: usize) -> usize {
        rows * self.steps(width) * 64 + if self.is_scaled() { (rows * 4).next_multiple_of(128) } else { 0 }
    }

    /// Whether a warpgroup can multiply it.
    pub(crate) fn suits_warpgroups(self) -> bool {
        matches!(self, Self::PlainF16 | Self::PlainBf16 | Self::ScaledF16 | Self::SplitF16)
    }
}

/// What multiplies a tile by weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Plain arithmetic, on one row.
    Fma,
    /// `mma.sync`.
    Warp,
    /// `wgmma`.
    Warpgroup,
}

impl Engine {
    /// The warps that multiply together.
    pub(crate) fn warps(self) -> usize {
        if self == Self::Warpgroup { 4 } else { 1 }
    }
}
