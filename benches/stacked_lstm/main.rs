//! Times stacked LSTMs against cuDNN, after checking their values, and writes the tables and plots.
//!
//! Shapes are taken in rounds. A round first does all its host work on every core, and then times one thing at
//! a time on an otherwise idle machine.

mod case;
#[path = "../common/mod.rs"]
mod common;
mod page;
mod plot;
mod report;
mod round;
mod row;
mod shapes;
mod summary;
mod training;
mod variants;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use criterion::Criterion;
use regex::Regex;

use self::common::flags::{self, Flags};
use self::common::machine::Machine;
use self::common::results::Results;
use self::report::Report;
use self::shapes::{CPU_LIMITS, Entry};

/// Times stacked LSTMs against cuDNN, and writes the tables and plots.
#[derive(Parser)]
#[command(name = "stacked_lstm")]
struct Settings {
    /// A regular expression over TABLE/BxHxTxD, such as `cell`, `depth.*x20$` or `64x128x50x20`
    filter: Option<Regex>,
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    flags::exit(run(&Settings::parse()))
}

/// Returns the failed rows.
fn run(Settings { filter, flags }: &Settings) -> Result<Vec<String>> {
    let Some((entries, steps)) = flags.choose(filter.as_ref(), shapes::all(), training::steps())? else {
        return Ok(Vec::new());
    };
    let machine = Machine::open(flags)?;
    let results = Results::open(&machine, page::inside(&flags.out))?;
    let mut failures =
        if entries.is_empty() { Vec::new() } else { run_forward(&machine, entries, &results)? };
    failures.extend(common::training::run(&machine, steps, &results)?);
    results.print_paths();
    Ok(failures)
}

fn run_forward(machine: &Machine, mut entries: Vec<Entry>, results: &Results) -> Result<Vec<String>> {
    let began = Instant::now();
    machine.restrict(&mut entries, Entry::suits_the_cpu, CPU_LIMITS)?;
    let mut criterion =
        Criterion::default().without_plots().output_directory(&results.details.join("criterion"));
    let mut report = Report::new(results);

    // Each depth table is a round, and the small tables share one: that bounds the memory held on the GPU.
    for round in entries.chunk_by(|a, b| a.table == b.table || !(a.table.is_depth() || b.table.is_depth())) {
        report.add(machine.round(round, &mut criterion)?)?;
        let (done, seconds) = (report.outcomes().len(), began.elapsed().as_secs_f64());
        eprintln!("[{done} of {} shapes after {seconds:.1} s]", entries.len());
    }
    report.print();
    page::publish_summary(results, report.outcomes())?;
    Ok(report.outcomes().iter().flat_map(|outcome| &outcome.failures).cloned().collect())
}
