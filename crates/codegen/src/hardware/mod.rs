//! Facts about the target GPU, and every fitted constant.

pub(crate) mod costs;
mod resident_costs;
mod target;

pub use resident_costs::ResidentCosts;
pub use target::Target;
