//! The memory that nests read and write.

use crate::program::{InputId, OutputId};
use crate::{Type, id};

id!(
    /// A buffer.
    BufferId, "m"
);

/// Nested lists of tensors in memory.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Buffer {
    /// Derived from the user's text; not unique.
    pub name: String,
    /// Unless it is a temporary, a nest may see each of its tensors as one row instead.
    pub ty: Type,
    pub kind: BufferKind,
    /// Whether it holds one of [`Program::may_round`](crate::program::Program::may_round).
    pub may_round: bool,
}

/// Who fills a buffer and who reads it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BufferKind {
    /// Given with each call.
    Input(InputId),
    /// These weights, one after another.
    Weights(Vec<InputId>),
    /// Returned by each call, and never read.
    Output(OutputId),
    /// Written by one nest, one tensor at each point of its [levels](super::Nest::levels).
    Temporary,
    /// The part of a temporary that later stages of a schedule read.
    Export,
}
