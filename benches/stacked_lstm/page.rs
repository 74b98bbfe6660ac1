//! The benchmark's page, where each shape has one row and each variant a column.

use std::path::Path;

use anyhow::Result;
use wavefold::Strategy;

use crate::common::page::Page;
use crate::common::plans::Variant;
use crate::common::results::Results;
use crate::common::tables;
use crate::row::{Outcome, Series};
use crate::{shapes, summary};

const INTRODUCTION: &str = "\
# Stacked LSTM

`cargo bench --bench stacked_lstm -- --precision f16 --out docs/tables` writes this page, and likewise for `tf32` and `f32`.
[Benchmarks](../benchmarks.md#stacked-lstm) explains the method.

Shapes are batch x hidden size x length x depth. Times are in ms, each the median of whole calls.
`wavefold` is the plan that the compiler chooses, and its speed-up is over the best that cuDNN can do.
The columns after the speed-up have one [strategy](../running.md#strategies) each. A run with `--headline` times only the chosen one.
The error is relative to the f64 interpreter, in the L2 norm. Means are geometric.
";

/// The page shows the plots of this precision only, since the others look much the same.
const PLOTTED: &str = "f16";

pub fn inside(folder: &Path) -> Page {
    Page { path: folder.join("stacked-lstm.md"), introduction: INTRODUCTION }
}

/// Publishes the outcomes of one table, with its plot if it has one.
pub fn publish_table(results: &Results, outcomes: &[Outcome], plot: Option<&str>) -> Result<()> {
    let table = outcomes[0].entry.table;
    let (plot, file) = (plot.filter(|_| results.label == PLOTTED), format!("{}.svg", table.name()));
    let speed_up = |outcome: &Outcome| Some((outcome.entry.shape.to_string(), outcome.chosen_speed_up()?));
    let mut remark = tables::mean_and_worst(&outcomes.iter().filter_map(speed_up).collect::<Vec<_>>());
    if plot.is_some() {
        remark += &format!("\n\n![Time against depth]({file})");
    }
    let rows: Vec<_> = [header()].into_iter().chain(outcomes.iter().map(cells)).collect();
    match (results.publish(&table.title(), &rows, &remark)?, plot) {
        (true, Some(plot)) => tables::write(&results.page.path.with_file_name(file), plot),
        _ => Ok(()),
    }
}

/// Does nothing unless every shape of the depth tables was compared with cuDNN.
pub fn publish_summary(results: &Results, outcomes: &[Outcome]) -> Result<()> {
    let is_compared =
        |outcome: &&Outcome| outcome.entry.table.is_depth() && outcome.chosen_speed_up().is_some();
    let wanted = shapes::all().iter().filter(|entry| entry.table.is_depth()).count();
    if outcomes.iter().filter(is_compared).count() == wanted {
        let cells = summary::cells(outcomes.iter().filter(is_compared));
        results.publish("Speed-up over cuDNN's best in the four depth tables", &cells, "")?;
    }
    Ok(())
}

fn forced() -> impl Iterator<Item = Strategy> {
    Strategy::ALL.iter().copied().filter(|&strategy| strategy != Strategy::Auto)
}

fn header() -> Vec<String> {
    let mut header = ["Shape", "wavefold", "cuDNN best", "Speed-up"].map(String::from).to_vec();
    header.extend(forced().map(|strategy| strategy.to_string()));
    header.extend(["tuned", "cuDNN standard", "Error", "Plan", "cuDNN's best is"].map(String::from));
    header
}

fn cells(outcome: &Outcome) -> Vec<String> {
    let time = |series| outcome.row(series).map(|row| tables::ms(row.total_ms)).unwrap_or_default();
    let chosen = outcome.row(Series::Ours(Strategy::Auto));
    let winner = match outcome.row(Series::CudnnBest).map(|row| &row.variant) {
        Some(Variant::CudnnBest(winner)) => winner.clone(),
        _ => String::new(),
    };

    let mut cells = vec![
        outcome.entry.shape.to_string(),
        chosen.map_or("failed".into(), |row| tables::ms(row.total_ms)),
        time(Series::CudnnBest),
        tables::speed_up(outcome.chosen_speed_up()),
    ];
    cells.extend(forced().map(|strategy| time(Series::Ours(strategy))));
    cells.extend([
        outcome.tuned().map(|row| tables::ms(row.total_ms)).unwrap_or_default(),
        time(Series::CudnnStandard),
        tables::error(chosen.and_then(|row| row.error_against_f64)),
        chosen.map(|row| row.variant.label()).unwrap_or_default(),
        winner,
    ]);
    cells
}
