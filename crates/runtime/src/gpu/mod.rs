//! Runs a schedule on a GPU.
//!
//! The `compiler` plans for the sizes of a call and loads the kernels, and a `queue` launches them. There are two kinds
//! of caller. An [`Executor`] owns its weights, memory and stream, and replays graphs. A [`GpuHost`] borrows all three
//! from another framework in each call.

mod compiler;
mod error_flag;
mod executor;
mod foreign;
mod labels;
mod loaded;
mod parallel;
mod placement;
mod probe;
mod profile;
mod queue;
mod replay;
mod transfer;
mod tuning;
mod weights;

pub use error_flag::Receipt;
pub use executor::{Call, Executor};
pub use foreign::{GpuCall, GpuHost, planned_for};
pub use placement::FOREIGN_ALIGNMENT;
pub use probe::target;
pub use profile::{KernelProfile, KernelResources};
pub use tuning::Candidate;
