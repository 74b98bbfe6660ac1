//! The evaluation of a cell's values, which the generators share.

pub mod faults;
pub mod images;
pub mod lanes;
pub mod products;
