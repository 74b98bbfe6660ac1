//! All that a generator may write: kernels, memory, launches, and what the plan says about them.

mod address;
mod kernel;
mod plan;

pub(crate) use address::split_index;
pub(crate) use kernel::{KernelBuilder, MOST_PARAMETERS, within_limit};
pub(crate) use plan::{Emitted, PlanBuilder};
