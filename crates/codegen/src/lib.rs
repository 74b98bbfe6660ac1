//! Internal to wavefold, with no stable interface: plans a schedule for a GPU and writes its CUDA.
//!
//! Nothing here needs a GPU.

mod faults;
mod fused;
mod homes;
mod images;
mod kernel;
mod lanes;
mod linear;
mod plan;
mod products;
mod range;
mod resident;
mod stepped;
mod target;
mod totals;
mod warpgroups;

pub use faults::fault_of_alarm;
pub use kernel::{Blocks, Kernel, Parameter, Role};
pub use plan::{
    Alternative, Command, KernelId, Launch, LibraryProduct, Plan, Request, Scratch, ScratchId, Storage,
    Strategy, alternatives, plan, typical_sizes,
};
pub use range::Ranges;
pub use resident::protocol;
pub use target::Target;
