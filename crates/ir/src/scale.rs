//! What the passes count as small and as large, where that decides between two equal forms of a model.
//!
//! One form serves every back end, so these cannot depend on a device. They were chosen on GPUs, where the wrong form costs
//! most. What depends on the device is a back end's own rewrite.

/// A tensor of this many numbers stays in its loop if it is so many times as large as what it is made from.
pub(crate) const LARGE_TENSOR: usize = 1024;
pub(crate) const MOST_GROWTH: usize = 4;

/// A state is large from this many numbers on, and a value is small beside it if it has at most this part of them.
pub(crate) const LARGE_STATE: usize = 4096;
pub(crate) const SMALL_PART: usize = 16;

/// A backward pass with a narrower operand has room for both of its matrices, and keeps them.
pub(crate) const NARROWEST_OPERAND: usize = 768;
/// The weights of a narrower result take little of that room.
pub(crate) const NARROWEST_RESULT: usize = 128;

/// A loop sums the gradients of its matrices itself if they have at most this many times the numbers of their factors,
/// and if whoever holds one head of the state then holds at most so many more.
pub(crate) const SMALL_MATRIX_RATIO: usize = 5;
pub(crate) const MOST_ADDED: usize = 4096;
/// Of the longer side of a thin matrix to the shorter.
pub(crate) const THIN_RATIO: usize = 8;
