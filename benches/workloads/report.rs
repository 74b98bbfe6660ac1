//! Every variant of each workload, for the terminal and as CSV.

use anyhow::Result;

use crate::catalogue::Set;
use crate::common::results::Results;
use crate::common::tables::{self, csv};
use crate::page;
use crate::row::Outcome;

const COLUMNS: [&str; 7] =
    ["Workload", "Shape", "Variant", "Total", "Speed-up", "Error vs cuDNN", "Error vs f64"];

const NOTES: &str = "\
Shapes are batch x hidden size x length x depth, and times are in ms. Total is the median of whole calls.
Speed-up is over the fastest row of the peer. cuDNN runs policy without resets, basecall all forward, amp in two
chunks (it takes at most 65535 steps), a dilated network layer by layer, and a plain LSTM for the LSTM's variants.
With read-back, the host waits for each step's output. Errors are relative, in the L2 norm: against cuDNN on every
output, and against the f64 interpreter on one or two rows of the batch.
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
        for outcomes in sets(&outcomes) {
            // The prefix keeps these files apart from the other benchmark's.
            let file = format!("workloads-{}.csv", outcomes[0].workload.set.name());
            self.results.write_details(&file, &csv(&cells(outcomes)))?;
            page::publish(self.results, outcomes)?;
        }
        self.outcomes.extend(outcomes);
        Ok(())
    }

    pub fn print(&self) {
        for outcomes in sets(&self.outcomes) {
            let title = outcomes[0].workload.set.title();
            println!("\n{}", tables::section(title, &self.results.conditions, &cells(outcomes)));
        }
        println!("{NOTES}\n{}", self.summary().unwrap_or_default());
    }

    /// `None` if nothing was compared with a peer.
    fn summary(&self) -> Option<String> {
        let mut rows = vec![["Workloads", "Speed-up", "Worst", "Extra time"].map(String::from).to_vec()];
        for outcomes in sets(&self.outcomes) {
            let set = outcomes[0].workload.set;
            let speed_ups: Vec<_> = outcomes.iter().filter_map(Outcome::headline).collect();
            if set.has_mean() && !speed_ups.is_empty() {
                let worst = tables::worst(&speed_ups, |name| name.to_string());
                rows.push(vec![set.name().into(), tables::mean(&speed_ups), worst, String::new()]);
                continue;
            }
            rows.extend(speed_ups.into_iter().map(|(name, factor)| {
                let extra =
                    if set == Set::Cost { format!("{:+.1}%", 100.0 / factor - 100.0) } else { String::new() };
                vec![format!("{}/{name}", set.name()), tables::speed_up(Some(factor)), String::new(), extra]
            }));
        }
        let gains: Vec<_> = self.outcomes.iter().filter_map(Outcome::tuning_gain).collect();
        let conditions = &self.results.conditions;
        (rows.len() > 1).then(|| {
            tables::summary("The planner's choice against each peer", conditions, &rows)
                + &tables::tuning(conditions, &gains)
        })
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
