//! Refits the constants of the resident generator's cost model to measured times.
//!
//! ```text
//! cargo run --release --example fit_costs -- measure times.json    # needs a GPU
//! cargo run --release --example fit_costs -- fit times.json
//! ```
//!
//! `fit` prints the new values for `crates/codegen/src/hardware/resident_costs.rs`. It evaluates the planner's own
//! model, so a change to that model needs no change here.

mod cases;
mod least_squares;
mod refit;
mod timings;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use rayon::prelude::*;
use wavefold::{Device, internal};
use wavefold_runtime::cuda::Gpu;

use self::cases::{Case, LENGTHS};
use self::timings::Timings;

#[derive(Parser)]
enum Task {
    /// Times resident layouts of many stacks on the first GPU
    Measure {
        times: PathBuf,
        /// How many layouts of each stack
        #[arg(long, default_value_t = 16)]
        layouts: usize,
    },
    /// Prints the constants that explain such times best
    Fit { times: PathBuf },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Measure { times, layouts } => {
            let (device, target) = (Device::cuda()?, wavefold_runtime::gpu::target(&Gpu::open(0)?)?);
            let mut timings = Timings { target, cases: Vec::new() };
            for case in cases::all() {
                eprintln!("{case}");
                timings.add(case, layouts, |ranks| time_on(&device, &case, ranks))?;
                // It takes minutes, so a run that is cut short keeps what it has.
                fs::write(&times, timings.to_json())
                    .with_context(|| format!("cannot write {}", times.display()))?;
            }
            Ok(())
        }
        Task::Fit { times } => {
            let text =
                fs::read_to_string(&times).with_context(|| format!("cannot read {}", times.display()))?;
            print!("{}", refit::refit(&Timings::from_json(&text)?)?);
            Ok(())
        }
    }
}

/// The microseconds of a call at each of the `LENGTHS`, for each rank. All are compiled before any is timed.
fn time_on(device: &Device, case: &Case, ranks: &[usize]) -> Result<Vec<Vec<f64>>> {
    let (model, inputs) = (case.model()?, LENGTHS.iter().map(|&length| case.inputs(length)));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let runners = ranks.par_iter().map(|&rank| {
        let mut runner = model.load(device, &internal::with_rank(case.options(), rank))?;
        runner.prepare(&inputs[0])?;
        Ok(runner)
    });
    let time = |mut runner: wavefold::Runner| {
        inputs.iter().map(|inputs| Ok(1e3 * runner.median_ms(&device.upload(inputs)?)?)).collect()
    };
    runners.collect::<Result<Vec<_>>>()?.into_iter().map(time).collect()
}
