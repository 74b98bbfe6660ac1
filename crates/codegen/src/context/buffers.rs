//! Where each buffer lives: some hold 16-bit numbers, and some lie inside others.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Access, BufferId, NestId};

/// By default, every buffer has memory of its own and holds f32.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct BufferAssignment {
    /// The buffers that hold numbers in the precision of operands.
    pub narrow: BTreeSet<BufferId>,
    pub aliases: BTreeMap<BufferId, Alias>,
}

/// A buffer that has no memory of its own.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Alias {
    /// The tensor that holds each of its own, whose indices are the axes.
    pub host: Access,
    pub column: usize,
    /// The nest that replaces each of its numbers with the host's, if there is one.
    pub overwriter: Option<NestId>,
}

impl BufferAssignment {
    pub fn is_narrow(&self, buffer: BufferId) -> bool {
        self.narrow.contains(&buffer)
    }

    pub fn element_bytes(&self, buffer: BufferId) -> usize {
        if self.is_narrow(buffer) { 2 } else { size_of::<f32>() }
    }

    /// The buffer whose memory holds this one.
    pub fn host(&self, buffer: BufferId) -> BufferId {
        self.aliases.get(&buffer).map_or(buffer, |alias| alias.host.buffer)
    }

    /// The tensor whose memory holds the one that an access names, and the column at which it starts there.
    pub fn locate(&self, access: &Access) -> (Access, usize) {
        match self.aliases.get(&access.buffer) {
            Some(alias) => (alias.host.substitute(&|axis| access.index[axis].clone()), alias.column),
            None => (access.clone(), 0),
        }
    }

    /// Whether an output holds all that would be stored in a buffer.
    pub fn repeats_output(&self, buffer: BufferId) -> bool {
        self.aliases.get(&buffer).is_some_and(|alias| alias.overwriter.is_none())
    }

    /// Whether the nest that reads a buffer stores its results there.
    pub fn is_overwritten(&self, buffer: BufferId) -> bool {
        self.aliases.get(&buffer).is_some_and(|alias| alias.overwriter.is_some())
    }

    /// The nests that do so.
    pub fn overwriters(&self) -> impl Iterator<Item = NestId> {
        self.aliases.values().filter_map(|alias| alias.overwriter)
    }
}
