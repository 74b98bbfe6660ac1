//! The generators. Each knows neither the planner nor another.

pub(crate) mod chunked;
pub mod fused;
pub mod linear;
pub mod persistent;
pub mod reductions;
pub mod resident;
pub mod stepped;
pub(crate) mod tile;
