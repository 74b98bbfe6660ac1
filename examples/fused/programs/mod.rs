//! Three programs that are a reduce inside maps, with products of tiles in their bodies.

pub mod attention;
pub mod big_bird;
pub mod products;
