//! Where each buffer lives: some hold 16-bit numbers, and some lie inside others.

use std::collections::BTreeSet;

use wavefold_ir::nests::{Access, BufferId, NestId, Nests};
use wavefold_ir::schedule::{Aliases, Place};

/// By default, every buffer has memory of its own and holds its dtype in full.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct BufferAssignment {
    /// The buffers that hold numbers in the precision of operands.
    pub narrow: BTreeSet<BufferId>,
    pub aliases: Aliases,
}

impl BufferAssignment {
    pub fn is_narrow(&self, buffer: BufferId) -> bool {
        self.narrow.contains(&buffer)
    }

    pub fn element_bytes(&self, nests: &Nests, buffer: BufferId) -> usize {
        if self.is_narrow(buffer) { 2 } else { nests.buffers[buffer].ty.dtype.held_as().bytes() }
    }

    /// The buffer whose memory holds this one.
    pub fn host(&self, buffer: BufferId) -> BufferId {
        self.aliases.host(buffer)
    }

    /// The tensor whose memory holds the one that an access names, and the column at which it starts there.
    pub fn locate(&self, access: &Access) -> (Access, usize) {
        let Place { tensor, column } = self.aliases.locate(access);
        (tensor, column)
    }

    /// Whether an output holds all that would be stored in a buffer.
    pub fn repeats_output(&self, buffer: BufferId) -> bool {
        self.aliases.repeats_output(buffer)
    }

    /// Whether the nest that reads a buffer stores its results there.
    pub fn is_overwritten(&self, buffer: BufferId) -> bool {
        self.aliases.overwriter(buffer).is_some()
    }

    /// The nests that do so.
    pub fn overwriters(&self) -> impl Iterator<Item = NestId> {
        self.aliases.overwriters()
    }
}
