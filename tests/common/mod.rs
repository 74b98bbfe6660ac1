//! Helpers shared by the test programs.
#![allow(dead_code, reason = "each test program uses only some of them")]

pub mod backward;
pub mod both;
pub mod cell;
pub mod changes;
pub mod failures;
pub mod fused;
#[path = "../../examples/gallery/models/mod.rs"]
pub mod gallery;
pub mod gradients;
pub mod linear;
pub mod mapped;
pub mod matrices;
pub mod mixed;
pub mod multiplied;
pub mod operations;
pub mod owned;
pub mod random;
pub mod shapes;
pub mod suites;
pub mod training;
pub mod trial;
pub mod wide;
