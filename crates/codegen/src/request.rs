//! What the planner is asked for.

use std::collections::BTreeSet;

use wavefold_ir::Precision;
use wavefold_ir::nests::BufferId;

use crate::hardware::Target;

/// How recurrences are run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// Whichever the cost model prefers: one of the next two or, for linear carries, a scan parallel over time.
    Auto,
    /// One launch whose weights stay on chip.
    Resident,
    /// One generated launch per hyperplane.
    Stepped,
    /// cuBLAS and one elementwise kernel per hyperplane.
    LibraryFused,
    /// cuBLAS and one kernel per elementwise operation.
    LibraryUnfused,
}

/// The choices that a plan is made under.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Request {
    /// The user's name for the model.
    pub name: String,
    pub target: Target,
    pub precision: Precision,
    pub strategy: Strategy,
    /// Runs each recurrence in the way that the cost model ranks here; 0 is its favourite.
    pub rank: usize,
    /// Whether every call is to take the same steps with the same kernels, whatever its length and its rows.
    pub is_step_by_step: bool,
    /// Inputs and outputs that the caller has in the 16-bit format of the precision. The plan may hold them so too.
    pub narrow_arrays: BTreeSet<BufferId>,
}

impl Request {
    /// Whether matrix states may run in chunks.
    pub fn allows_chunks(&self) -> bool {
        let has_16_bits = matches!(self.precision, Precision::F16 | Precision::Bf16);
        has_16_bits && self.strategy == Strategy::Auto && !self.is_step_by_step
    }
}
