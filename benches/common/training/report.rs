//! The tables of training steps.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use wavefold::internal::Candidate;

use super::Step;
use crate::common::tables;

const COLUMNS: [&str; 10] = [
    "Step",
    "Plan",
    "wavefold ms",
    "cuDNN ms",
    "cuDNN's best",
    "Speed-up",
    "Workspace bytes",
    "cuDNN workspace and reserve",
    "Error against f64",
    "Error against cuDNN",
];

/// A step whose values are right.
pub struct Row<'s> {
    pub step: &'s Step,
    pub plan: String,
    pub ms: f64,
    /// The memory of a call beside its inputs, outputs and weights.
    pub bytes: usize,
    /// cuDNN's.
    pub best: Option<Candidate>,
    pub error_against_f64: f64,
    pub error_against_cudnn: Option<f64>,
}

impl Row<'_> {
    fn cells(&self) -> Vec<String> {
        let of_best = |show: fn(Candidate) -> String| self.best.map(show).unwrap_or_default();
        vec![
            self.step.name.clone(),
            self.plan.clone(),
            tables::ms(self.ms),
            of_best(|best| tables::ms(best.ms)),
            of_best(Candidate::name),
            tables::speed_up(self.best.map(|best| best.ms / self.ms)),
            self.bytes.to_string(),
            of_best(|best| best.bytes.to_string()),
            tables::error(Some(self.error_against_f64)),
            tables::error(self.error_against_cudnn),
        ]
    }
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, ms: {} {:.4}", self.step, self.plan, self.ms)?;
        self.best.map_or(Ok(()), |best| write!(f, ", cuDNN best ({}) {:.4}", best.name(), best.ms))
    }
}

/// Prints each table, and writes it as Markdown and CSV.
pub fn write(folder: &Path, conditions: &str, rows: &[Row]) -> Result<()> {
    for rows in rows.chunk_by(|a, b| a.step.table == b.step.table) {
        let (table, header) = (rows[0].step.table, COLUMNS.map(String::from).to_vec());
        let cells: Vec<_> = [header].into_iter().chain(rows.iter().map(Row::cells)).collect();
        let text = tables::section(table.title, conditions, &cells) + &summary(conditions, rows);
        println!("{text}");
        tables::write(folder, &format!("{}.md", table.file), &text)?;
        tables::write(folder, &format!("{}.csv", table.file), &tables::csv(&cells))?;
    }
    Ok(())
}

/// Empty without a peer.
fn summary(conditions: &str, rows: &[Row]) -> String {
    let ratios = |of: fn(&Row, Candidate) -> f64| -> Vec<_> {
        rows.iter().filter_map(|row| Some((row.step, of(row, row.best?)))).collect()
    };
    let speed_ups = ratios(|row, best| best.ms / row.ms);
    let memory = ratios(|row, best| row.bytes as f64 / best.bytes as f64);
    let Some((step, most)) = memory.iter().max_by(|(_, a), (_, b)| a.total_cmp(b)) else {
        return String::new();
    };
    let header = ["Mean speed-up", "Worst", "Most memory over cuDNN's"].map(String::from).to_vec();
    let worst = tables::worst(&speed_ups, |step| step.name.clone());
    let figures = vec![tables::mean(&speed_ups), worst, format!("{most:.2} at {}", step.name)];
    format!("\n{}", tables::summary("Summary", conditions, &[header, figures]))
}
