//! What the benchmarks share.

pub mod cudnn;
pub mod flags;
pub mod machine;
pub mod plans;
pub mod reference;
pub mod tables;
pub mod training;
