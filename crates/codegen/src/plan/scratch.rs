//! Memory that a plan adds to the schedule's buffers.

use super::formula::Formula;

#[derive(Clone, Debug)]
pub(crate) struct Scratch {
    pub name: String,
    /// The type of the parameter that kernels get it as.
    pub pointer: &'static str,
    pub bytes: Formula,
    pub holds_weights: bool,
    pub starts_as_zeros: bool,
}

impl Scratch {
    /// Memory that is filled once.
    pub fn weights(name: String, pointer: &'static str, bytes: usize) -> Self {
        Self { holds_weights: true, ..Self::overwritten(name, pointer, bytes) }
    }

    /// Memory of which each call reads only what it has written.
    pub fn overwritten(name: impl Into<String>, pointer: &'static str, bytes: impl Into<Formula>) -> Self {
        Self { starts_as_zeros: false, ..Self::workspace(name, pointer, bytes) }
    }

    /// Memory that each call fills. It starts as zeros, or as a call of the same sizes left it.
    pub fn workspace(name: impl Into<String>, pointer: &'static str, bytes: impl Into<Formula>) -> Self {
        Self { name: name.into(), pointer, bytes: bytes.into(), holds_weights: false, starts_as_zeros: true }
    }
}
