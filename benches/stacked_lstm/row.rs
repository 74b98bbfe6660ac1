//! What is measured for one shape.

use wavefold::{Profile, Role, Strategy};

use crate::common::plans::Variant;
use crate::shapes::Entry;

pub struct Outcome {
    pub entry: Entry,
    pub rows: Vec<Row>,
    /// Why each missing row is missing.
    pub failures: Vec<String>,
}

pub struct Row {
    pub variant: Variant,
    pub total_ms: f64,
    /// Unknown for cuDNN.
    pub parts: Option<Parts>,
    pub error_against_f64: Option<f64>,
    pub error_against_cudnn: Option<f64>,
}

/// A row's total, divided in proportion to the kernels' own times.
pub struct Parts {
    pub gather_ms: f64,
    /// With the elementwise work, where one kernel does both.
    pub product_ms: f64,
    /// `None` if it is all inside `product_ms`.
    pub elementwise_ms: Option<f64>,
}

/// A line of the plots and the summary: the same choice made at every shape.
#[derive(Clone, Copy)]
pub enum Series {
    Ours(Strategy),
    CudnnStandard,
    CudnnBest,
}

impl Outcome {
    pub fn row(&self, series: Series) -> Option<&Row> {
        self.rows.iter().find(|row| match (series, &row.variant) {
            (Series::Ours(Strategy::Auto), variant) => variant.is_headline(),
            (Series::Ours(wanted), Variant::Gpu { strategy, .. }) => wanted == *strategy,
            (Series::CudnnStandard, Variant::CudnnStandard) | (Series::CudnnBest, Variant::CudnnBest(_)) => {
                true
            }
            _ => false,
        })
    }

    pub fn tuned(&self) -> Option<&Row> {
        self.rows.iter().find(|row| row.variant == Variant::Tuned)
    }

    /// The shape's name, with the time of the planner's choice over that of the tuner's.
    pub fn tuning_gain(&self) -> Option<(String, f64)> {
        let chosen = self.row(Series::Ours(Strategy::Auto))?;
        Some((self.entry.to_string(), chosen.total_ms / self.tuned()?.total_ms))
    }

    /// The speed-up of the planner's choice.
    pub fn chosen_speed_up(&self) -> Option<f64> {
        self.speed_up(self.row(Series::Ours(Strategy::Auto))?)
    }

    /// How many times as fast as cuDNN's best a row is.
    pub fn speed_up(&self, row: &Row) -> Option<f64> {
        Some(self.row(Series::CudnnBest)?.total_ms / row.total_ms)
    }
}

impl Parts {
    pub fn of(profile: &Profile) -> Self {
        let ms = |role| profile.share(role) * profile.median_ms;
        let is_fused = ms(Role::Fused) > 0.0 && ms(Role::Elementwise) == 0.0;
        Self {
            gather_ms: ms(Role::Gather),
            product_ms: ms(Role::Product) + ms(Role::Fused),
            elementwise_ms: (!is_fused).then(|| ms(Role::Elementwise)),
        }
    }
}

impl Series {
    pub fn all() -> impl Iterator<Item = Self> {
        Strategy::ALL.iter().copied().map(Self::Ours).chain([Self::CudnnStandard, Self::CudnnBest])
    }

    pub fn label(self) -> String {
        match self {
            Self::Ours(strategy) => format!("wavefold {strategy}"),
            Self::CudnnStandard => "cuDNN standard".into(),
            Self::CudnnBest => "cuDNN best".into(),
        }
    }
}
