//! The limits of the language.

pub(crate) const MAX_NESTING: usize = 8;
pub(crate) const MAX_STATEMENTS: usize = 100_000;
pub(crate) const MAX_TENSOR_ELEMENTS: usize = 1 << 28;
/// The rows of a matrix that is solved or factored. Each costs some operations.
pub(crate) const MAX_MATRIX_SIZE: usize = 64;
/// What an access operator may take as a count or a distance, so that their products cannot overflow.
pub(crate) const MAX_VIEW_NUMBER: usize = 1 << 24;

/// The product of the dimensions. It saturates instead of overflowing, so it can be compared with a limit.
pub fn element_count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}
