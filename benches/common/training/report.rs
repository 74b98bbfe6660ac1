//! The tables of training steps.

use std::fmt;

use anyhow::Result;
use wavefold::internal::Candidate;

use super::Step;
use crate::common::results::Results;
use crate::common::tables;

const COLUMNS: [&str; 10] = [
    "Step",
    "Plan",
    "wavefold ms",
    "cuDNN ms",
    "cuDNN's best",
    "Speed-up",
    "Workspace MiB",
    "cuDNN MiB",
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
            mebibytes(self.bytes),
            of_best(|best| mebibytes(best.bytes)),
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

/// Prints each table, puts it on the page, and writes it as CSV.
pub fn write(results: &Results, rows: &[Row]) -> Result<()> {
    for rows in rows.chunk_by(|a, b| a.step.table == b.step.table) {
        let (table, header) = (rows[0].step.table, COLUMNS.map(String::from).to_vec());
        let cells: Vec<_> = [header].into_iter().chain(rows.iter().map(Row::cells)).collect();
        let summary = summary(rows);
        println!("{}\n{summary}\n", tables::section(table.title, &results.conditions, &cells));
        results.write_details(&format!("{}.csv", table.file), &tables::csv(&cells))?;
        results.publish(table.title, &cells, &summary)?;
    }
    Ok(())
}

fn mebibytes(bytes: usize) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

/// Empty without a peer.
fn summary(rows: &[Row]) -> String {
    let ratios = |of: fn(&Row, Candidate) -> f64| -> Vec<_> {
        rows.iter().filter_map(|row| Some((&row.step.name, of(row, row.best?)))).collect()
    };
    let speed_ups = ratios(|row, best| best.ms / row.ms);
    let memory = ratios(|row, best| row.bytes as f64 / best.bytes as f64);
    let Some((name, most)) = memory.iter().max_by(|(_, a), (_, b)| a.total_cmp(b)) else {
        return String::new();
    };
    let speed = tables::mean_and_worst(&speed_ups);
    format!("{speed} The memory is at most {most:.2} times cuDNN's, at {name}.")
}
