//! Which way the layers of a stack read their sequences.

/// Which way the layers of a [`Stack`](super::Stack) read their sequences. Outputs stay in the order of the input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Direction {
    /// From the first step to the last.
    #[default]
    Forward,
    /// From the last step to the first.
    Backward,
    /// Forward in layers 0, 2, 4 and so on, and backward in the others.
    Alternating,
    /// Both ways, as PyTorch's `bidirectional`. Each layer has a second set of weights, whose names end in
    /// `_reverse`, and its output is the forward one joined to the backward one. States are
    /// `[2 * depth, batch, hidden]`, with each layer's forward state first.
    Bidirectional,
}

/// One run of a cell over a sequence.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub is_backward: bool,
    /// What follows the layer's number in the names of its weights.
    pub suffix: &'static str,
}

impl Direction {
    pub(super) fn passes(self, layer: usize) -> Vec<Pass> {
        let only = |is_backward| Pass { is_backward, suffix: "" };
        match self {
            Self::Forward => vec![only(false)],
            Self::Backward => vec![only(true)],
            Self::Alternating => vec![only(layer % 2 == 1)],
            Self::Bidirectional => vec![only(false), Pass { is_backward: true, suffix: "_reverse" }],
        }
    }
}

impl Pass {
    /// PyTorch's name for one of its weights.
    pub fn name(self, stem: &str, layer: usize) -> String {
        format!("{stem}_l{layer}{}", self.suffix)
    }
}
