//! The generators. Each knows neither the planner nor another.

pub mod fused;
pub mod linear;
pub mod reductions;
pub mod resident;
pub mod stepped;
pub(crate) mod tile;
