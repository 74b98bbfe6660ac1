//! What is measured for one workload.

use crate::catalogue::Workload;
use crate::common::plans::Variant;

pub struct Outcome {
    pub workload: Workload,
    pub rows: Vec<Row>,
    /// Why each missing row is missing.
    pub failures: Vec<String>,
}

#[derive(Default)]
pub struct Row {
    pub label: String,
    pub ms: f64,
    /// Whether it is the planner's choice, which the summary reports.
    pub is_chosen: bool,
    pub is_peer: bool,
    pub error_against_f64: Option<f64>,
    pub error_against_cudnn: Option<f64>,
}

impl Outcome {
    pub fn row(&self, variant: &Variant) -> Option<&Row> {
        self.rows.iter().find(|row| row.label == variant.label())
    }

    pub fn chosen(&self) -> Option<&Row> {
        self.rows.iter().find(|row| row.is_chosen)
    }

    pub fn fastest_peer(&self) -> Option<&Row> {
        self.rows.iter().filter(|row| row.is_peer).min_by(|a, b| a.ms.total_cmp(&b.ms))
    }

    pub fn speed_up(&self, row: &Row) -> Option<f64> {
        Some(self.fastest_peer()?.ms / row.ms)
    }

    /// The workload's name, with the time of the planner's choice over that of the tuner's.
    pub fn tuning_gain(&self) -> Option<(String, f64)> {
        Some((self.workload.to_string(), self.chosen()?.ms / self.row(&Variant::Tuned)?.ms))
    }

    /// The workload's name, with the speed-up of the planner's choice.
    pub fn headline(&self) -> Option<(&'static str, f64)> {
        Some((self.workload.name, self.speed_up(self.chosen()?)?))
    }
}
