//! How much accuracy a run may trade for speed.

use std::str::FromStr;

use crate::error::{Error, Result, choose};

/// How exactly the operands of matrix products are held. Sums and carried state are f32 in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Precision {
    /// As accurate as single precision.
    #[default]
    F32,
    /// The range of f32 with 11 significant bits.
    Tf32,
    /// 11 significant bits, and magnitudes up to 65504.
    F16,
    /// The range of f32 with 8 significant bits.
    Bf16,
}

impl Precision {
    /// Every precision.
    pub const ALL: &[Self] = strum::VariantArray::VARIANTS;

    /// The promised bound on [`Array::relative_error`](crate::Array::relative_error) against the interpreter,
    /// for a model that does not amplify rounding.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::F32 => 2e-5,
            Self::Tf32 => 3e-3,
            Self::F16 => 1e-2,
            Self::Bf16 => 5e-2,
        }
    }

    pub(crate) fn to_ir(self) -> wavefold_ir::Precision {
        match self {
            Self::F32 => wavefold_ir::Precision::F32,
            Self::Tf32 => wavefold_ir::Precision::Tf32,
            Self::F16 => wavefold_ir::Precision::F16,
            Self::Bf16 => wavefold_ir::Precision::Bf16,
        }
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("precision", name, Self::ALL)
    }
}
