//! The choices that a model is compiled under.

use std::str::FromStr;

use crate::Precision;
use crate::error::{Error, Result, choose};

/// How to compile a model. The CPU always computes in f32, and heeds only [`threads`](Self::threads).
///
/// ```
/// use wavefold::{Options, Precision, Strategy};
///
/// let options = Options::new().precision(Precision::F16).strategy(Strategy::Resident);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Options {
    pub(crate) precision: Precision,
    pub(crate) strategy: Strategy,
    pub(crate) clusters: bool,
    pub(crate) step_by_step: bool,
    pub(crate) threads: usize,
    pub(crate) layout_rank: usize,
}

impl Options {
    /// Full precision, and the planner's choice of everything else.
    pub fn new() -> Self {
        Self {
            precision: Precision::F32,
            strategy: Strategy::Auto,
            clusters: true,
            step_by_step: false,
            threads: 0,
            layout_rank: 0,
        }
    }

    /// Sets how exactly the operands of products are held.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets how recurrences run.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// Allows or forbids thread block clusters. Without them, blocks exchange values as they do before Hopper.
    pub fn clusters(self, clusters: bool) -> Self {
        Self { clusters, ..self }
    }

    /// Makes a GPU take every scan one step at a time, with the same kernels for any length and any number of rows.
    ///
    /// A row's results then have the same bits whether its sequence comes in one call or a step in each, and whatever
    /// else is in the batch. That can be several times slower than running in chunks.
    pub fn step_by_step(self, step_by_step: bool) -> Self {
        Self { step_by_step, ..self }
    }

    /// Sets the most threads that a call on the CPU uses, the caller's included. The default, 0, is as many as the
    /// process can run at once. The results are the same for any number.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// How recurrences run on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Strategy {
    /// Whichever the cost model expects to be fastest: resident, stepped or, for a linear scan, parallel over time.
    #[default]
    Auto,
    /// The whole wavefront in one launch, with the weights held on chip. An error if the model does not fit.
    Resident,
    /// One generated kernel per hyperplane: batched products with the rest of the cell as their epilogue.
    Stepped,
    /// Per hyperplane, cuBLAS's batched products and one elementwise kernel.
    CublasFused,
    /// Per hyperplane, cuBLAS's batched products and one kernel for each elementwise operation.
    CublasUnfused,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: &[Self] = strum::VariantArray::VARIANTS;

    pub(crate) fn to_codegen(self) -> wavefold_codegen::Strategy {
        match self {
            Self::Auto => wavefold_codegen::Strategy::Auto,
            Self::Resident => wavefold_codegen::Strategy::Resident,
            Self::Stepped => wavefold_codegen::Strategy::Stepped,
            Self::CublasFused => wavefold_codegen::Strategy::LibraryFused,
            Self::CublasUnfused => wavefold_codegen::Strategy::LibraryUnfused,
        }
    }
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("strategy", name, Self::ALL)
    }
}
