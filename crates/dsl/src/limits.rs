//! The limits of the language.

pub(crate) const MAX_NESTING: usize = 8;
pub(crate) const MAX_STATEMENTS: usize = 100_000;
pub(crate) const MAX_TENSOR_ELEMENTS: usize = 1 << 28;
/// Integers up to this size are exact in `f32`.
pub(crate) const LARGEST_EXACT: usize = 1 << 24;

/// The product of the dimensions. It saturates instead of overflowing, so it can be compared with a limit.
pub fn element_count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}
