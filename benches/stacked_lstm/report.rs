//! The tables as Markdown and CSV.

use std::path::PathBuf;

use anyhow::Result;

use crate::common::tables::{self, csv, error, ms};
use crate::row::{Outcome, Row};
use crate::{plot, summary};

const COLUMNS: [&str; 10] = [
    "Shape",
    "Variant",
    "Gather",
    "Cell-GEMM",
    "Cell-Elementwise",
    "Scatter",
    "Total",
    "Speed-up",
    "Error vs cuDNN",
    "Error vs f64",
];

const NOTES: &str = "\
Shapes are batch x hidden size x length x depth, and times are in ms. Total is the median of whole calls.
Timing each kernel inflates the short ones, so the four parts are their shares of kernel time, scaled to Total.
\"fused\" means that the work is inside Cell-GEMM. Results are written in place, so nothing scatters.
Speed-up is over cuDNN's best. Errors are relative, in the L2 norm: against cuDNN's standard algorithm on
every output, and against the f64 interpreter on one or two rows of the batch.
";

/// The results so far, and the folder that they are written to.
pub struct Report {
    conditions: String,
    folder: PathBuf,
    outcomes: Vec<Outcome>,
}

impl Report {
    pub fn new(conditions: String, folder: PathBuf) -> Self {
        Self { conditions, folder, outcomes: Vec::new() }
    }

    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// Writes whole tables at once, so that an interrupted run keeps them.
    pub fn add(&mut self, outcomes: Vec<Outcome>) -> Result<()> {
        for outcomes in tables(&outcomes) {
            let table = outcomes[0].entry.table;
            self.write(&format!("{}.md", table.name()), &format!("{}\n{NOTES}", self.table(outcomes)))?;
            self.write(&format!("{}.csv", table.name()), &csv(&cells(outcomes)))?;
            if table.is_depth() {
                let title = format!("{} ({})", table.title(), self.conditions);
                self.write(&format!("{}.svg", table.name()), &plot::time_against_depth(&title, outcomes)?)?;
            }
        }
        self.outcomes.extend(outcomes);
        self.summary().map_or(Ok(()), |summary| self.write("summary.md", &summary))
    }

    pub fn print(&self) {
        tables(&self.outcomes).for_each(|outcomes| println!("\n{}", self.table(outcomes)));
        println!("{NOTES}\n{}", self.summary().unwrap_or_default());
        println!("The tables and plots are in {}", self.folder.display());
    }

    fn table(&self, outcomes: &[Outcome]) -> String {
        let title = outcomes[0].entry.table.title();
        tables::section(&title, &self.conditions, &cells(outcomes))
    }

    fn summary(&self) -> Option<String> {
        let cells = summary::cells(&self.outcomes)?;
        let gains: Vec<_> = self.outcomes.iter().filter_map(Outcome::tuning_gain).collect();
        let speed_ups = tables::summary("Speed-up over cuDNN's best", &self.conditions, &cells);
        Some(speed_ups + &tables::tuning(&self.conditions, &gains))
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        tables::write(&self.folder, name, text)
    }
}

fn tables(outcomes: &[Outcome]) -> impl Iterator<Item = &[Outcome]> {
    outcomes.chunk_by(|a, b| a.entry.table == b.entry.table)
}

/// The header and the rows of one table.
fn cells(outcomes: &[Outcome]) -> Vec<Vec<String>> {
    let rows =
        outcomes.iter().flat_map(|outcome| outcome.rows.iter().map(move |row| row_cells(outcome, row)));
    [COLUMNS.map(String::from).to_vec()].into_iter().chain(rows).collect()
}

fn row_cells(outcome: &Outcome, row: &Row) -> Vec<String> {
    let parts = row.parts.as_ref().map(|parts| {
        [ms(parts.gather_ms), ms(parts.product_ms), parts.elementwise_ms.map_or("fused".into(), ms), ms(0.0)]
    });
    let speed_up = tables::speed_up(outcome.speed_up(row));

    let mut cells = vec![outcome.entry.shape.to_string(), row.variant.label()];
    cells.extend(parts.unwrap_or_default());
    cells.extend([ms(row.total_ms), speed_up, error(row.error_against_cudnn), error(row.error_against_f64)]);
    cells
}
