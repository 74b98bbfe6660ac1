//! The evaluation of a cell's values, which the generators share.

pub mod faults;
pub mod lanes;
pub mod matmuls;
pub mod pre_tiled;
pub mod scalars;
