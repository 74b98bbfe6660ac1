//! The second level: flat loop nests that read and write buffers through affine index maps.
//!
//! Every run-time size is at least 1 here; [`Program::with_empty`] covers the other calls.

mod accumulation;
mod buffer;
mod carry;
mod cell;
mod communication;
mod dataflow;
mod dependence;
mod distribute;
mod enclose;
#[cfg(test)]
pub(crate) mod fixtures;
mod flatten;
mod fuse;
mod hoist;
mod linear;
mod nest;
mod peel;
mod print;
mod prune;
mod ragged;
mod reshape;
mod roll;
mod simplify;
mod sink;
mod source;
pub(crate) mod split;
mod tabulate;
mod update;
mod verify;

pub use accumulation::{Accumulation, Accumulations};
pub use buffer::{Buffer, BufferId, BufferKind};
pub use cell::{Cell, Lookup, Node, NodeId, NodeKind};
pub use communication::{Cut, Use};
pub use dependence::{Dependence, Graph};
pub use enclose::Enclosure;
pub(crate) use linear::{Leaving, Piece};
pub use nest::{Axis, Carry, Nest, NestId, Write};
pub use ragged::RowLength;
pub use source::{Access, Pin, Source};
pub use split::Sides;

use crate::program::{FaultId, Program, Split, normalize};
use crate::{Arena, Formulas, SizeId, Verify};

/// Turns a verified program into as few nests as its dependences allow.
pub fn lower(program: &Program) -> Nests {
    type Pass = fn(&mut Nests);
    let passes: [(&str, Pass); 9] = [
        ("reshape", reshape::reshape),
        ("fuse", fuse::fuse),
        ("tabulate", tabulate::tabulate),
        ("distribute", distribute::distribute),
        ("roll", roll::roll),
        ("sink", sink::sink),
        ("simplify", simplify::simplify),
        ("hoist", hoist::hoist),
        ("peel", peel::peel),
    ];
    let finish = |nests, pass| prune::prune(nests).verified_after(pass);
    passes.into_iter().fold(
        finish(flatten::flatten(&normalize(program)), "flatten"),
        |mut nests, (name, pass)| {
            pass(&mut nests);
            finish(nests, name)
        },
    )
}

/// A graph of nests. Each tensor of a buffer is written once, so only true dependences order them.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Nests {
    /// The names of the run-time sizes.
    pub sizes: Arena<SizeId, String>,
    pub formulas: Formulas,
    /// The message of each fault.
    pub faults: Arena<FaultId, String>,
    pub buffers: Arena<BufferId, Buffer>,
    pub nests: Arena<NestId, Nest>,
    /// The axes of the [checkpointed](crate::program::Loop::is_checkpointed) loops.
    pub chunks: Vec<Axis>,
    /// Whether its program has a backward pass.
    pub is_gradient: bool,
    pub split: Option<Split>,
}

/// A read or a look-up that may address some buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Reader {
    pub nest: NestId,
    pub node: NodeId,
}

impl Nests {
    /// What must follow a pass: only what is needed, with producers first and the carries up to date.
    pub fn pruned(self) -> Self {
        prune::prune(self)
    }

    /// The nest and value that fill each temporary.
    pub fn writers(&self) -> Arena<BufferId, Option<(NestId, NodeId)>> {
        let mut writers = self.buffers.map(|_| None);
        for (id, nest) in self.nests.iter() {
            for write in nest.writes.iter().filter(|write| self.is_temporary(write.target.buffer)) {
                writers[write.target.buffer] = Some((id, write.value));
            }
        }
        writers
    }

    /// The readers of each buffer, in order.
    pub fn readers(&self) -> Arena<BufferId, Vec<Reader>> {
        let mut readers = self.buffers.map(|_| Vec::new());
        for (id, nest) in self.nests.iter() {
            for (node, value) in nest.cell.iter() {
                let accesses = value.memory().into_iter().flat_map(Source::accesses);
                accesses.for_each(|access| readers[access.buffer].push(Reader { nest: id, node }));
            }
        }
        readers.values_mut().for_each(Vec::dedup);
        readers
    }

    /// The checkpointed loop around a nest, which is then its first axis.
    pub fn chunks_of(&self, nest: NestId) -> Option<Axis> {
        self.nests[nest].axes.first().copied().filter(|axis| self.chunks.contains(axis))
    }

    /// Whether a buffer is a [`BufferKind::Temporary`].
    pub fn is_temporary(&self, buffer: BufferId) -> bool {
        self.buffers[buffer].kind == BufferKind::Temporary
    }

    /// Replaces every access that any nest reads.
    fn redirect(&mut self, mut replace: impl FnMut(&Access) -> Source) {
        self.nests.values_mut().for_each(|nest| nest.map_sources(|source| source.redirect(&mut replace)));
    }
}
