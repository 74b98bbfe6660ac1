//! Running a model: devices, the arrays on them, and a model loaded onto one.

mod array;
mod arrays;
mod batches;
pub(crate) mod carries;
mod choice;
mod cpu;
mod device;
mod gpu;
mod opening;
mod profile;
mod runner;
mod shared;
mod stream;
mod tuning;
mod variants;

pub use array::DeviceArray;
pub use arrays::DeviceArrays;
pub use choice::DeviceChoice;
pub use device::Device;
pub use opening::{ModelFile, Opened, Opening};
pub use profile::{KernelProfile, KernelResources, Profile, Role};
pub(crate) use profile::{bytes, percent};
pub use runner::Runner;
pub use shared::SharedRunner;
pub use stream::Stream;
pub use tuning::{Tuning, TuningProgress, TuningTrial};
