//! Times the recurrent networks that people run against their peers, after checking their values.

mod calls;
mod case;
mod catalogue;
#[path = "../common/mod.rs"]
mod common;
mod copy;
mod cudnn;
mod models;
mod page;
mod report;
mod round;
mod row;
mod training;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use regex::Regex;

use self::catalogue::{CPU_LIMITS, Workload};
use self::common::flags::{self, Flags};
use self::common::machine::Machine;
use self::common::results::Results;
use self::report::Report;

/// Times real recurrent networks against their peers, and writes the tables.
#[derive(Parser)]
#[command(name = "workloads")]
struct Settings {
    /// A regular expression over SET/NAME, such as `narrow`, `wide/codec` or `beyond/grid`
    filter: Option<Regex>,
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    flags::exit(run(&Settings::parse()))
}

/// Returns the failed rows.
fn run(Settings { filter, flags }: &Settings) -> Result<Vec<String>> {
    let Some((workloads, steps)) = flags.choose(filter.as_ref(), catalogue::all(), training::steps())? else {
        return Ok(Vec::new());
    };
    let machine = Machine::open(flags)?;
    let results = Results::open(&machine, page::inside(&flags.out))?;
    let mut failures =
        if workloads.is_empty() { Vec::new() } else { run_forward(&machine, workloads, &results)? };
    failures.extend(common::training::run(&machine, steps, &results)?);
    results.print_paths();
    Ok(failures)
}

fn run_forward(machine: &Machine, mut workloads: Vec<Workload>, results: &Results) -> Result<Vec<String>> {
    let began = Instant::now();
    machine.restrict(&mut workloads, Workload::suits_the_cpu, CPU_LIMITS)?;
    let mut report = Report::new(results);

    // The small sets share a round, and each large one has its own: that bounds the memory held on the GPU.
    for workloads_of_round in
        workloads.chunk_by(|a, b| a.set == b.set || (a.set.is_small() && b.set.is_small()))
    {
        report.add(round::run(machine, workloads_of_round))?;
        let (done, seconds) = (report.outcomes().len(), began.elapsed().as_secs_f64());
        eprintln!("[{done} of {} workloads after {seconds:.1} s]", workloads.len());
    }
    report.print();
    Ok(report.outcomes().iter().flat_map(|outcome| &outcome.failures).cloned().collect())
}
