//! The benchmark's page, where each workload has one row.

use std::path::Path;

use anyhow::Result;

use crate::common::page::Page;
use crate::common::plans::Variant;
use crate::common::results::Results;
use crate::common::tables;
use crate::row::{Outcome, Row};

const INTRODUCTION: &str = "\
# Real networks

`cargo bench --bench workloads -- --precision f16 --headline --out docs/tables` writes this page, and likewise for
other precisions. [Benchmarks](../benchmarks.md#real-networks) describes the networks and their peers.

Shapes are batch x hidden size x length x depth. Times are in ms, each the median of whole calls.
`wavefold` is the plan that the compiler chooses, and its speed-up is over the fastest form of the peer.
The error is relative to the f64 interpreter, in the L2 norm. Means are geometric.
";

const COLUMNS: [&str; 10] = [
    "Workload",
    "Shape",
    "wavefold",
    "Peer",
    "Speed-up",
    "cuDNN standard",
    "Error",
    "Plan",
    "The peer is",
    "Also timed",
];

pub fn inside(folder: &Path) -> Page {
    Page { path: folder.join("workloads.md"), introduction: INTRODUCTION }
}

/// Publishes the outcomes of one set.
pub fn publish(results: &Results, outcomes: &[Outcome]) -> Result<()> {
    let set = outcomes[0].workload.set;
    let speed_ups: Vec<_> = outcomes.iter().filter_map(Outcome::headline).collect();
    let remark = if set.has_mean() { tables::mean_and_worst(&speed_ups) } else { String::new() };
    let header = COLUMNS.map(String::from).to_vec();
    let rows: Vec<_> = [header].into_iter().chain(outcomes.iter().map(cells)).collect();
    results.publish(set.title(), &rows, &remark)?;
    Ok(())
}

fn cells(outcome: &Outcome) -> Vec<String> {
    let (chosen, peer) = (outcome.chosen(), outcome.fastest_peer());
    let standard = outcome.row(&Variant::CudnnStandard);
    let has_column = |row: &Row| [chosen, peer, standard].iter().flatten().any(|it| it.label == row.label);
    let others = outcome.rows.iter().filter(|row| !has_column(row));
    let others: Vec<_> = others.map(|row| format!("{}: {}", row.label, tables::ms(row.ms))).collect();

    let time = |row: Option<&Row>| row.map(|row| tables::ms(row.ms));
    let label = |row: Option<&Row>| row.map(|row| row.label.clone()).unwrap_or_default();
    vec![
        outcome.workload.name.into(),
        outcome.workload.shape(),
        time(chosen).unwrap_or("failed".into()),
        time(peer).unwrap_or_default(),
        tables::speed_up(chosen.and_then(|row| outcome.speed_up(row))),
        time(standard).unwrap_or_default(),
        tables::error(chosen.and_then(|row| row.error_against_f64)),
        label(chosen),
        label(peer),
        others.join("; "),
    ]
}
