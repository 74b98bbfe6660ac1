//! The command line, and how a run ends.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use regex::Regex;
use wavefold::Precision;
use wavefold::internal::DeviceChoice;

#[derive(clap::Args)]
pub struct Flags {
    /// f32, tf32, f16 or bf16
    #[arg(long, env = "WAVEFOLD_BENCH_PRECISION", default_value = "f16")]
    pub precision: Precision,
    /// The folder for the benchmark's page; each precision's CSV files and plots get a folder inside it
    #[arg(long, env = "WAVEFOLD_BENCH_OUT", default_value = "target/tables")]
    pub out: PathBuf,
    /// Time only the planner's choice and cuDNN
    #[arg(long, env = "WAVEFOLD_BENCH_HEADLINE", value_parser = clap::builder::FalseyValueParser::new())]
    pub headline: bool,
    /// Also tune the planner's choice, and time the winner
    #[arg(long, env = "WAVEFOLD_BENCH_TUNE", value_parser = clap::builder::FalseyValueParser::new())]
    pub tune: bool,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, env = "WAVEFOLD_BENCH_DEVICE", default_value = "auto")]
    pub device: DeviceChoice,
    /// List the shapes instead of timing them
    #[arg(long)]
    list: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Flags {
    /// The entries and training steps to time: those that the filter matches, or `None` if they were only to be listed.
    pub fn choose<Entry: Display, Step: Display>(
        &self,
        filter: Option<&Regex>,
        mut entries: Vec<Entry>,
        mut steps: Vec<Step>,
    ) -> Result<Option<(Vec<Entry>, Vec<Step>)>> {
        let is_chosen = |name: &dyn Display| filter.is_none_or(|filter| filter.is_match(&name.to_string()));
        entries.retain(|entry| is_chosen(entry));
        steps.retain(|step| is_chosen(step));
        ensure!(entries.len() + steps.len() > 0, "the filter matches no shape; `--list` shows them");
        if self.list {
            entries.iter().for_each(|entry| println!("{entry}"));
            steps.iter().for_each(|step| println!("{step}"));
        }
        Ok((!self.list).then_some((entries, steps)))
    }
}

/// Turns a panic into an error, so that even a bug in the compiler costs only its own row.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("it panicked, as printed above")))
}

/// Reports a run that stopped, or the failed rows of one that finished.
pub fn exit(failures: Result<Vec<String>>) -> ExitCode {
    match failures {
        Ok(failures) if failures.is_empty() => return ExitCode::SUCCESS,
        Ok(failures) => {
            eprintln!(
                "error: {} rows failed, and are not in the tables:\n{}",
                failures.len(),
                failures.join("\n")
            );
        }
        Err(error) => eprintln!("error: {error:#}"),
    }
    ExitCode::FAILURE
}
