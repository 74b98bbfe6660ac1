//! What a slot needs, before it has a place.

use wavefold_ir::DType;
use wavefold_ir::nests::Node;

use super::phases::Phase;
use crate::kernels::Vectors;
use crate::memory::LINE;

#[derive(Clone, Copy)]
pub(super) struct SlotSpec {
    pub rows: usize,
    /// The words in a row, and the distance between rows.
    pub width: usize,
    pub row: usize,
    pub is_f32: bool,
    pub phase: Phase,
    pub is_shared: bool,
    /// For a slot in a buffer, the columns that may be touched. Scratch has as many as it takes.
    pub room: Option<usize>,
}

impl SlotSpec {
    /// For a value in scratch. Only rows of f32 that fill a vector are padded: narrower ones would be mostly padding.
    pub fn new(node: &Node, phase: Phase, is_shared: bool, vectors: Vectors) -> Self {
        let (width, is_f32) = (node.shape.width() * node.dtype.words(), node.dtype == DType::F32);
        let dense = Self { rows: node.shape.rows(), width, row: width, is_f32, phase, is_shared, room: None };
        if is_f32 && width >= vectors.lanes { dense.padded(vectors) } else { dense }
    }

    /// With rows that lie end to end.
    pub fn dense(self) -> Self {
        Self { row: self.width, ..self }
    }

    /// With rows in which a vector may start at any column: that of a slice, or of the last block of a matmul.
    pub fn padded(self, vectors: Vectors) -> Self {
        let row = (self.width + vectors.lanes - 1).next_multiple_of(vectors.lanes);
        // Rows a large power of two apart would fight for the same sets of the cache.
        Self { row: row + if row.is_multiple_of(16 * LINE) { LINE } else { 0 }, ..self }
    }

    /// The words that one tensor takes up.
    pub fn words(&self) -> usize {
        self.rows.saturating_mul(self.row)
    }
}
