//! What all calls of one executor have in common.

use std::sync::Arc;

use wavefold_ir::Arena;
use wavefold_ir::nests::BufferId;

use super::thread_pool::ThreadPool;
use crate::compiler::{Adapted, Formats};
use crate::kernels::Vectors;
use crate::memory::Aligned;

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
