//! What to queue on the GPU for one call, at its sizes.

use wavefold_ir::Precision;

use crate::cuda::KernelId;
use crate::storage::ScratchId;

/// Work for the GPU's queue.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Command {
    Launch(Launch),
    Matmul(LibraryMatmul),
    /// The same commands several times over; they count their progress on the device. Repeats do not nest.
    Repeat {
        times: usize,
        body: Vec<Command>,
    },
}

/// One launch of a kernel.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Launch {
    pub kernel: KernelId,
    pub blocks: usize,
    /// The values of the kernel's integer parameters.
    pub integers: Vec<i64>,
}

/// A strided batched matmul for cuBLAS, of dense row-major matrices.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct LibraryMatmul {
    pub precision: Precision,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// Which matrices of `left` and `result` take part.
    pub batches: std::ops::Range<usize>,
    pub left: ScratchId,
    pub right: ScratchId,
    /// Whether `right` has one matrix for all batches.
    pub shares_right: bool,
    pub result: ScratchId,
}

impl Command {
    /// How many kernels and library calls it queues.
    pub fn launches(&self) -> usize {
        match self {
            Self::Repeat { times, body } => times * body.len(),
            _ => 1,
        }
    }
}
