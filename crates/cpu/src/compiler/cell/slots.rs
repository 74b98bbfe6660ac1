//! What a slot needs, before it has a place.

use wavefold_ir::DType;
use wavefold_ir::nests::Node;

use super::phases::Phase;
use crate::kernels::Vectors;
use crate::memory::LINE;

/// A tensor of several rows with at least this many numbers is computed by loops of its own, a point at a time.
const LARGE_TENSOR: usize = 512;

pub(super) fn is_large(node: &Node) -> bool {
    node.shape.rows() > 1 && node.shape.elements() >= LARGE_TENSOR
}

#[derive(Clone, Copy)]
pub(super) struct SlotSpec {
    pub rows: usize,
    /// The words in a row, and the distance between rows.
    pub width: usize,
    pub row: usize,
    pub is_f32: bool,
    pub phase: Phase,
    pub is_shared: bool,
    /// For a slot that may lie in a buffer, the words of a tensor that may be touched. Scratch has a vector to spare.
    pub room: Option<usize>,
    pub is_in_scratch: bool,
    /// Whether it holds the addresses of rows instead.
    pub is_listed: bool,
}

impl SlotSpec {
    /// For a value in scratch. Its rows lie end to end. A single row of f32 that fills a vector is padded to whole ones.
    pub fn new(node: &Node, phase: Phase, is_shared: bool, vectors: Vectors) -> Self {
        let (rows, width, is_f32) =
            (node.shape.rows(), node.shape.width() * node.dtype.words(), node.dtype == DType::F32);
        let mut row = width;
        if is_f32 && rows == 1 && width >= vectors.lanes {
            row = width.next_multiple_of(vectors.lanes);
            // Rows a large power of two apart would fight for the same sets of the cache.
            row += if row.is_multiple_of(16 * LINE) { LINE } else { 0 };
        }
        Self { rows, width, row, is_f32, phase, is_shared, room: None, is_in_scratch: true, is_listed: false }
    }

    /// With no padding.
    pub fn dense(self) -> Self {
        Self { row: self.width, ..self }
    }

    /// As one row of so many words in scratch.
    pub fn flat(self, words: usize) -> Self {
        Self { rows: 1, width: words, row: words, room: None, is_in_scratch: true, ..self }
    }

    /// The words that one tensor takes up.
    pub fn words(&self) -> usize {
        self.rows.saturating_mul(self.row)
    }
}
