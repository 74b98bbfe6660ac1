//! Seeded random models, each with inputs for it.

mod heads;
mod linear;
mod mixed;
mod nests;
mod operations;
mod spellings;
mod stack;
mod tangle;
mod tiles;
mod uneven;
mod views;

use rand::Rng;
use rand::rngs::SmallRng;
use wavefold::{Array, Arrays, Model};

/// A random nesting of every combinator, over small tensors. A run-time size is now and then 0.
pub fn random_nests(seed: u64) -> (Model, Arrays) {
    nests::generate(seed)
}

/// A stack of one to five layers of a random well-conditioned cell.
///
/// The cell has one to three products by weights and one to three carries. Every carry has the hidden width,
/// and every product one to four times that.
pub fn random_stack(seed: u64) -> (Model, Arrays) {
    stack::generate(seed, None)
}

/// One or two such layers of a given size.
pub fn random_wide_stack(seed: u64, hidden: usize) -> (Model, Arrays) {
    stack::generate(seed, Some(hidden))
}

/// A cell whose values have unrelated widths up to `widest`, and are joined and sliced anywhere. It has several matmuls in
/// a row, and may have a mask, parameters for each row and a readout.
pub fn random_uneven(seed: u64, widest: usize) -> (Model, Arrays) {
    uneven::generate(seed, widest)
}

/// A gated cell of a few heads with this many units each. Three consecutive seeds spell it in three ways.
pub fn random_heads(seed: u64, units: usize) -> (Model, Arrays) {
    heads::generate(seed, units)
}

/// Awkwardly nested loops with tame arithmetic.
pub fn random_tangle(seed: u64) -> (Model, Arrays) {
    tangle::generate(seed)
}

/// One to three layers with two linear carries, of this batch size, width and length. They may be reset, ragged
/// (and padded with NaN) or reversed, and have products before and after the scan.
pub fn random_linear(seed: u64, shape: [usize; 3]) -> (Model, Arrays) {
    linear::generate(seed, shape)
}

/// A recurrence with a few of the operations. [`ALL_OPERATIONS`] consecutive seeds have them all, and every dtype.
pub fn random_operations(seed: u64) -> (Model, Arrays) {
    operations::generate(seed)
}

/// A cell with a few small matrices of state. It may be reset, ragged or reversed.
pub fn random_tiles(seed: u64) -> (Model, Arrays) {
    tiles::generate(seed)
}

/// One or two layers of a gated cell. Those with the same `cell` compute the same, with the same arrays.
pub fn random_spelling(cell: u64, spelling: u64) -> (Model, Arrays) {
    spellings::generate(cell, spelling)
}

/// A recurrence that is mostly views and joins. It may be ragged, and is then padded with NaN.
pub fn random_views(seed: u64) -> (Model, Arrays) {
    views::generate(seed)
}

/// A cell whose matmuls take turns with norms, attention and look-ups. It may be ragged or reversed.
pub fn random_mixed(seed: u64) -> (Model, Arrays) {
    mixed::generate(seed)
}

pub const ALL_OPERATIONS: usize = operations::PERIOD;

/// Numbers uniform within `±bound`.
pub fn noise(rng: &mut SmallRng, shape: &[usize], bound: f32) -> Array {
    Array::from_fn(shape, |_| rng.random_range(-bound..bound))
}

/// Matrices that roughly keep the size of what they multiply.
pub fn matrices(rng: &mut SmallRng, shape: &[usize]) -> Array {
    noise(rng, shape, (2.0 / shape[shape.len() - 2] as f32).sqrt())
}
