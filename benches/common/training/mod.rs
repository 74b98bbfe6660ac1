//! Training steps against cuDNN's: the forward and the backward pass in one call, with every gradient.

mod check;
mod report;

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use wavefold::{Array, Arrays, Gradient, Model, Strategy};
use wavefold_runtime::cudnn::Cudnn;

use self::check::{Sample, compare};
use self::report::Row;
use super::cudnn::{Job, Peer, Rules, beside};
use super::flags::guarded;
use super::machine::Machine;
use super::plans::{self, Loaded};
use super::results::Results;

const SEED: u64 = 2;
const RULES: Rules = Rules { calls: 1, budget: Duration::from_millis(200) };
/// Each product of the forward pass has two in the backward pass.
const PRODUCTS: f64 = 3.0;
const MOST_FLOPS_ON_THE_CPU: f64 = 15e9;

/// One row of a table. It prints as the name that the filter sees.
pub struct Step {
    pub table: Table,
    pub name: String,
    /// Batch, hidden size, length and depth.
    pub shape: [usize; 4],
    /// The arithmetic of the forward pass.
    pub flops: f64,
    /// Whether cuDNN computes the same function.
    pub has_equal_peer: bool,
    pub build: Box<dyn Fn() -> Result<Forward> + Sync>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Table {
    /// Its name in filters.
    pub name: &'static str,
    /// The name of its CSV file.
    pub file: &'static str,
    pub title: &'static str,
}

/// A forward stack of library cells, with the weights that it was made from.
pub struct Forward {
    pub model: Model,
    pub weights: Arrays,
    pub inputs: Arrays,
}

/// A step's numbers.
struct Case<'s> {
    step: &'s Step,
    has_equal_peer: bool,
    /// The gradient of the forward model.
    model: Model,
    /// Its inputs are those of both sides.
    job: Job,
}

/// A case with all its host work done.
struct Prepared {
    sample: Sample,
    plan: Loaded,
    /// The error of an equal peer on the sample.
    equal_peer_error: Option<f64>,
}

/// Checks and times the steps, writes their tables, and returns the failed rows.
pub fn run(machine: &Machine, mut steps: Vec<Step>, results: &Results) -> Result<Vec<String>> {
    let began = Instant::now();
    let progress = |stage: &str| eprintln!("  {:5.1} s: {stage}", began.elapsed().as_secs_f64());
    let is_too_large =
        |step: &mut Step| machine.gpu.is_none() && PRODUCTS * step.flops > MOST_FLOPS_ON_THE_CPU;
    steps.extract_if(.., is_too_large).for_each(|step| eprintln!("{step} is too large for the CPU"));
    let Some(first) = steps.first() else { return Ok(Vec::new()) };
    eprintln!("Preparing {} training steps, from {first} on", steps.len());

    let (mut cases, mut rows, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    let mut fail = |step: &Step, error: anyhow::Error| {
        eprintln!("FAILED {step}: {error:#}");
        failures.push(format!("{step}: {error:#}"));
    };
    let built: Vec<_> =
        steps.par_iter().with_max_len(1).map(|step| guarded(|| Case::new(machine, step))).collect();
    for (step, case) in steps.iter().zip(built) {
        case.map_or_else(|error| fail(step, error), |case| cases.push(case));
    }
    let family = |case: &Case| [case.step.shape[0], case.step.shape[1]];
    let compile = |cudnn: &Cudnn, case: &Case| case.job.compile(cudnn);
    let time = |cudnn: &Cudnn, case: &Case| guarded(|| Ok(case.job.time(cudnn, case.step, RULES)?));
    let (prepared, peers) = beside(machine.gpu.as_ref(), &cases, family, compile, time, || {
        let prepared: Vec<_> =
            cases.par_iter().with_max_len(1).map(|case| guarded(|| case.prepare(machine))).collect();
        progress("interpreted and compiled");
        prepared
    })?;
    progress("timed any peers");
    for ((case, prepared), peer) in cases.iter().zip(prepared).zip(peers) {
        match guarded(|| case.measure(machine, prepared?, peer.transpose().context("cuDNN")?)) {
            Ok(row) => {
                eprintln!("{row}");
                rows.push(row);
            }
            Err(error) => fail(case.step, error),
        }
    }
    progress("checked and timed");
    report::write(results, &rows)?;
    Ok(failures)
}

impl<'s> Case<'s> {
    fn new(machine: &Machine, step: &'s Step) -> Result<Self> {
        let Forward { model, weights, mut inputs } = (step.build)()?;
        let [batch, hidden, length, depth] = step.shape;
        let ends = [("input", "output"), ("h_0", "h_n"), ("c_0", "c_n")];
        let (starts, ends): (Vec<_>, Vec<_>) =
            ends.into_iter().filter(|(start, _)| inputs.get(start).is_some()).unzip();
        let mut rng = SmallRng::seed_from_u64(SEED);
        for &end in &ends {
            let shape = [if end == "output" { length } else { depth }, batch, hidden];
            inputs.insert(format!("{end}.grad"), Array::from_fn(shape, |_| rng.random_range(-1.0..1.0)));
        }
        Ok(Self {
            step,
            has_equal_peer: step.has_equal_peer && machine.gpu.is_some(),
            model: model.gradient(&Gradient::of_outputs(ends).inputs(starts))?,
            job: Job { weights, inputs, precision: machine.precision },
        })
    }

    fn prepare(&self, machine: &Machine) -> Result<Prepared> {
        let headline = Machine { headline_only: true, tunes: false, ..machine.clone() };
        let (sample, mut plans) = rayon::join(
            || Sample::new(self).context("interpreting"),
            || plans::load(&headline, &self.model, &self.job.inputs, Strategy::Auto),
        );
        let sample = sample?;
        let equal_peer = machine.gpu.as_ref().filter(|_| self.has_equal_peer);
        let equal_peer_error =
            equal_peer.map(|gpu| sample.check_cudnn(gpu, &self.job)).transpose().context("cuDNN")?;
        Ok(Prepared { sample, plan: plans.remove(0)?, equal_peer_error })
    }

    fn measure(&self, machine: &Machine, prepared: Prepared, peer: Option<Peer>) -> Result<Row<'s>> {
        let Prepared { sample, plan: Loaded { variant, mut runner }, equal_peer_error } = prepared;
        let (step, inputs) = (self.step, &self.job.inputs);
        let mut run = |inputs: &Arrays| self.under_pytorch_names(runner.run(inputs)?);
        let mut error_against_f64 = sample.check_alone(&mut run)?;
        let results = run(inputs)?;
        let mut error_against_cudnn = None;
        if let Some((equal_peer, error)) = peer.as_ref().zip(equal_peer_error) {
            // Both sides round, and rows that were not interpreted may amplify that more.
            let allowed = 2.0 * sample.tolerance + 3.0 * error;
            error_against_cudnn = Some(compare("cuDNN", &results, &equal_peer.outputs, allowed)?);
        } else {
            error_against_f64 = error_against_f64.max(sample.check_repeated(&mut run)?);
        }

        let profile = runner.profile(inputs)?;
        let arrays = inputs.iter().chain(results.iter()).map(|(_, array)| size_of_val(array.data()));
        let (plan, best) = (variant.label(), peer.map(|peer| peer.ranking[0]));
        machine.check_rate(&plan, PRODUCTS * step.flops, profile.median_ms)?;
        best.map(|best| machine.check_rate("cuDNN", PRODUCTS * step.flops, best.ms)).transpose()?;
        let bytes = profile.activation_bytes.saturating_sub(arrays.sum());
        Ok(Row { step, plan, ms: profile.median_ms, bytes, best, error_against_f64, error_against_cudnn })
    }

    /// The results of a call, with the weights' gradients named and laid out as cuDNN's are.
    fn under_pytorch_names(&self, mut results: Arrays) -> Result<Arrays> {
        let gradients = self.model.to_state_dict(&results)?;
        self.model.weights().iter().for_each(|(name, _)| _ = results.remove(&format!("{name}.grad")));
        gradients.iter().for_each(|(name, array)| _ = results.insert(name, array.clone()));
        Ok(results)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.table.name, self.name)
    }
}
