//! The names of the library's cells.

use std::str::FromStr;

use crate::error::{Error, Result, choose};

/// A cell of the library.
///
/// Layer `k` has the weights `{stem}_l{k}`. Matrices are `[outputs, inputs]`, as in PyTorch. Unless a cell says
/// otherwise, its stems are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`. `H` is the hidden size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// `torch.nn.LSTM`, with gates in the order input, forget, candidate, output.
    Lstm,
    /// An LSTM whose gates also see `c`, through `peephole_i`, `peephole_f` and `peephole_o`, each `[H]`.
    LstmPeepholes,
    /// `torch.nn.LSTM` with `proj_size`: `weight_hr` projects `h`.
    LstmProjected,
    /// `torch.nn.GRU`, with gates in the order reset, update, candidate.
    Gru,
    /// A GRU that resets `h` before the candidate's product. That product has `weight_hn` and `bias_hn`;
    /// `weight_hh` and `bias_hh` hold only the reset and update gates.
    GruResetFirst,
    /// `torch.nn.RNN` with tanh.
    RnnTanh,
    /// `torch.nn.RNN` with ReLU.
    RnnRelu,
    /// An LSTM that normalises both products, and `c` before its tanh. Adds `gain_ih`, `gain_hh`, `gain_c` and
    /// `bias_c`.
    LayerNormLstm,
    /// The sLSTM of xLSTM: exponential gates, with a normaliser `n` and a stabiliser `m` as further states.
    /// It has `weight_ih`, `bias_ih`, and for each gate a block-diagonal `[heads, H / heads, H / heads]`:
    /// `weight_hi`, `weight_hf`, `weight_hz` and `weight_ho`.
    Slstm,
}

impl Kind {
    /// Every cell.
    pub const ALL: &[Self] = strum::VariantArray::VARIANTS;

    /// The names of what the cell carries from step to step. The first is also its output.
    pub(super) fn states(self) -> &'static [&'static str] {
        match self {
            Self::Gru | Self::GruResetFirst | Self::RnnTanh | Self::RnnRelu => &["h"],
            Self::Lstm | Self::LstmPeepholes | Self::LstmProjected | Self::LayerNormLstm => &["h", "c"],
            Self::Slstm => &["h", "c", "n", "m"],
        }
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("cell", name, Self::ALL)
    }
}
