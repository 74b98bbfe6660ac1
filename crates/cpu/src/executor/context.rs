//! What the workers of a call share while it runs.

use wavefold_ir::Sizes;

use crate::kernels::Vectors;
use crate::memory::Memory;

/// `memory` holds the buffers that the code was compiled for, and whoever runs a tile sees to it that no
/// other thread writes what it reads or uses what it writes.
pub(crate) struct Context<'a> {
    pub sizes: &'a Sizes,
    pub memory: &'a Memory,
    pub vectors: Vectors,
    pub handover_work: usize,
    pub is_timed: bool,
    /// The index of the checkpointed loop around the stage, if there is one.
    pub chunk: i64,
}
