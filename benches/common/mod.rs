//! What the benchmarks share.

pub mod cudnn;
pub mod flags;
pub mod machine;
pub mod page;
pub mod plans;
pub mod reference;
pub mod results;
pub mod tables;
pub mod training;
