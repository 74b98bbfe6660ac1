//! The names of the memory that kernels address.

use wavefold_ir::id;
use wavefold_ir::nests::BufferId;

id!(
    /// Memory that a plan adds to the schedule's buffers.
    ScratchId, "s"
);

/// Memory that kernels address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Storage {
    Buffer(BufferId),
    Scratch(ScratchId),
}

impl From<BufferId> for Storage {
    fn from(buffer: BufferId) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<ScratchId> for Storage {
    fn from(scratch: ScratchId) -> Self {
        Self::Scratch(scratch)
    }
}
