//! Memory that a plan adds to the schedule's buffers.

use super::formula::Formula;

/// It starts as zeros.
#[derive(Clone, Debug)]
pub(crate) struct Scratch {
    pub name: String,
    /// The type of the parameter that kernels get it as.
    pub pointer: &'static str,
    pub bytes: Formula,
    pub holds_weights: bool,
}

impl Scratch {
    /// Memory that is filled once.
    pub fn weights(name: String, pointer: &'static str, bytes: usize) -> Self {
        Self { holds_weights: true, ..Self::workspace(name, pointer, bytes) }
    }

    /// Memory that each call fills.
    pub fn workspace(name: impl Into<String>, pointer: &'static str, bytes: impl Into<Formula>) -> Self {
        Self { name: name.into(), pointer, bytes: bytes.into(), holds_weights: false }
    }
}
