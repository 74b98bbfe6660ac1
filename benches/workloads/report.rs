//! What is measured for each workload, as Markdown and CSV.

use std::path::PathBuf;

use anyhow::Result;

use crate::catalogue::{Set, Workload};
use crate::common::plans::Variant;
use crate::common::tables::{self, csv};

const COLUMNS: [&str; 7] =
    ["Workload", "Shape", "Variant", "Total", "Speed-up", "Error vs cuDNN", "Error vs f64"];

const NOTES: &str = "\
Shapes are batch x hidden size x length x depth, and times are in ms. Total is the median of whole calls.
Speed-up is over the fastest row of the peer. cuDNN runs policy without resets, basecall all forward, amp in two
chunks (it takes at most 65535 steps), a dilated network layer by layer, and a plain LSTM for the LSTM's variants.
With read-back, the host waits for each step's output. Errors are relative, in the L2 norm: against cuDNN on every
output, and against the f64 interpreter on one or two rows of the batch.
";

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

/// The results so far, and the folder that they are written to.
pub struct Report {
    conditions: String,
    folder: PathBuf,
    outcomes: Vec<Outcome>,
}

impl Outcome {
    fn speed_up(&self, row: &Row) -> Option<f64> {
        Some(self.rows.iter().filter(|row| row.is_peer).map(|peer| peer.ms).reduce(f64::min)? / row.ms)
    }

    /// The workload's name, with the time of the planner's choice over that of the tuner's.
    fn tuning_gain(&self) -> Option<(String, f64)> {
        let tuned = self.rows.iter().find(|row| row.label == Variant::Tuned.label())?;
        Some((self.workload.to_string(), self.rows.iter().find(|row| row.is_chosen)?.ms / tuned.ms))
    }

    /// The workload's name, with the speed-up of the planner's choice.
    fn headline(&self) -> Option<(&'static str, f64)> {
        Some((self.workload.name, self.speed_up(self.rows.iter().find(|row| row.is_chosen)?)?))
    }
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
        for outcomes in sets(&outcomes) {
            let name = outcomes[0].workload.set.name();
            self.write(&format!("{name}.md"), &format!("{}\n{NOTES}", self.table(outcomes)))?;
            self.write(&format!("{name}.csv"), &csv(&cells(outcomes)))?;
        }
        self.outcomes.extend(outcomes);
        self.summary().map_or(Ok(()), |summary| self.write("summary.md", &summary))
    }

    pub fn print(&self) {
        sets(&self.outcomes).for_each(|outcomes| println!("\n{}", self.table(outcomes)));
        println!("{NOTES}\n{}", self.summary().unwrap_or_default());
        println!("The tables are in {}", self.folder.display());
    }

    fn table(&self, outcomes: &[Outcome]) -> String {
        let title = outcomes[0].workload.set.title();
        tables::section(title, &self.conditions, &cells(outcomes))
    }

    /// `None` if nothing was compared with a peer.
    fn summary(&self) -> Option<String> {
        let mut rows = vec![["Workloads", "Speed-up", "Worst", "Extra time"].map(String::from).to_vec()];
        for outcomes in sets(&self.outcomes) {
            let set = outcomes[0].workload.set;
            let speed_ups: Vec<_> = outcomes.iter().filter_map(Outcome::headline).collect();
            if matches!(set, Set::Narrow | Set::Wide) && !speed_ups.is_empty() {
                let worst = tables::worst(&speed_ups, |name| name.to_string());
                rows.push(vec![set.name().into(), tables::mean(&speed_ups), worst, String::new()]);
                continue;
            }
            // These have different peers, so a mean would say nothing.
            rows.extend(speed_ups.into_iter().map(|(name, factor)| {
                let extra =
                    if set == Set::Cost { format!("{:+.1}%", 100.0 / factor - 100.0) } else { String::new() };
                vec![format!("{}/{name}", set.name()), tables::speed_up(Some(factor)), String::new(), extra]
            }));
        }
        let gains: Vec<_> = self.outcomes.iter().filter_map(Outcome::tuning_gain).collect();
        (rows.len() > 1).then(|| {
            tables::summary("The planner's choice against each peer", &self.conditions, &rows)
                + &tables::tuning(&self.conditions, &gains)
        })
    }

    /// The prefix keeps these files apart from the other benchmark's.
    fn write(&self, name: &str, text: &str) -> Result<()> {
        tables::write(&self.folder, &format!("workloads-{name}"), text)
    }
}

fn sets(outcomes: &[Outcome]) -> impl Iterator<Item = &[Outcome]> {
    outcomes.chunk_by(|a, b| a.workload.set == b.workload.set)
}

/// The header and the rows of one table.
fn cells(outcomes: &[Outcome]) -> Vec<Vec<String>> {
    let rows = outcomes.iter().flat_map(|outcome| {
        outcome.rows.iter().map(|row| {
            vec![
                outcome.workload.name.into(),
                outcome.workload.shape(),
                row.label.clone(),
                tables::ms(row.ms),
                tables::speed_up(outcome.speed_up(row)),
                tables::error(row.error_against_cudnn),
                tables::error(row.error_against_f64),
            ]
        })
    });
    [COLUMNS.map(String::from).to_vec()].into_iter().chain(rows).collect()
}
