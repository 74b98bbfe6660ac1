//! What all calls of one executor have in common.

use std::sync::Arc;

use wavefold_ir::Arena;
use wavefold_ir::nests::BufferId;

use crate::compiler::{Adapted, Formats};
use crate::kernels::Vectors;
use crate::memory::Aligned;
use crate::threads::ThreadPool;

#[derive(Clone)]
pub(super) struct Shared {
    pub schedule: Arc<Adapted>,
    pub vectors: Vectors,
    pub constants: Arc<Constants>,
    pub thread_pool: ThreadPool,
}

/// What calls read of the weights and of the work done on them.
pub(super) struct Constants {
    pub data: Arena<BufferId, Option<Aligned>>,
    pub formats: Formats,
}

impl Shared {
    /// One that has no weights.
    pub fn bare(schedule: Arc<Adapted>, vectors: Vectors, thread_pool: ThreadPool) -> Self {
        let buffers = &schedule.nests.buffers;
        let constants = Arc::new(Constants { data: buffers.map(|_| None), formats: buffers.map(|_| None) });
        Self { schedule, vectors, constants, thread_pool }
    }
}
