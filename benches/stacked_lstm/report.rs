//! Every variant's breakdown, for the terminal and as CSV.

use anyhow::Result;

use crate::common::results::Results;
use crate::common::tables::{self, csv, error, ms};
use crate::row::{Outcome, Row};
use crate::{page, plot, summary};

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

/// The outcomes so far, and where they are written.
pub struct Report<'r> {
    results: &'r Results,
    outcomes: Vec<Outcome>,
}

impl<'r> Report<'r> {
    pub fn new(results: &'r Results) -> Self {
        Self { results, outcomes: Vec::new() }
    }

    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// Writes whole tables at once, so that an interrupted run keeps them.
    pub fn add(&mut self, outcomes: Vec<Outcome>) -> Result<()> {
        for outcomes in tables(&outcomes) {
            let table = outcomes[0].entry.table;
            self.results.write_details(&format!("{}.csv", table.name()), &csv(&cells(outcomes)))?;
            let title = format!("{} ({})", table.title(), self.results.conditions);
            let plot = table.is_depth().then(|| plot::time_against_depth(&title, outcomes)).transpose()?;
            if let Some(plot) = &plot {
                self.results.write_details(&format!("{}.svg", table.name()), plot)?;
            }
            page::publish_table(self.results, outcomes, plot.as_deref())?;
        }
        self.outcomes.extend(outcomes);
        Ok(())
    }

    pub fn print(&self) {
        let conditions = &self.results.conditions;
        for outcomes in tables(&self.outcomes) {
            let title = outcomes[0].entry.table.title();
            println!("\n{}", tables::section(&title, conditions, &cells(outcomes)));
        }
        println!("{NOTES}");
        if self.outcomes.iter().any(|outcome| outcome.chosen_speed_up().is_some()) {
            let cells = summary::cells(self.outcomes.iter());
            let gains: Vec<_> = self.outcomes.iter().filter_map(Outcome::tuning_gain).collect();
            let speed_ups = tables::summary("Speed-up over cuDNN's best", conditions, &cells);
            println!("{speed_ups}{}", tables::tuning(conditions, &gains));
        }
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
