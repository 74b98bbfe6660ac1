//! What a training step's results should be.
//!
//! The f64 interpreter has time for only a few rows of the batch, but a weight's gradient is a sum over all of
//! them. So the plan that is timed is given whole batches whose results follow from those rows'.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use wavefold::{Array, Arrays};
use wavefold_runtime::cuda::Gpu;
use wavefold_runtime::cudnn::Cudnn;

use super::Case;
use crate::common::cudnn::Job;
use crate::common::reference::select;

/// The batch's dimension in every array that has one.
const BATCH: usize = 1;
/// Where an equal peer checks every step, a row is interpreted only up to this much forward arithmetic.
const MOST_INTERPRETED_FLOPS: f64 = 7e8;
const MOST_NAMED_ARRAYS: usize = 8;

/// The interpreter's results for some rows.
pub struct Sample {
    batch: usize,
    rows: Vec<usize>,
    /// Of the whole batch, for the steps that were interpreted.
    inputs: Arrays,
    results: Arrays,
    /// The precision's promise, or more where the model amplifies rounding.
    pub tolerance: f64,
}

impl Sample {
    pub(super) fn new(case: &Case) -> Result<Self> {
        let ([batch, _, length, _], precision) = (case.step.shape, case.job.precision);
        // The last row lies in the tile that may be partial.
        let rows = if case.has_equal_peer || batch % 2 == 1 { vec![batch - 1] } else { vec![0, batch - 1] };
        let mut inputs = case.job.inputs.clone();
        let affordable = (MOST_INTERPRETED_FLOPS / case.step.flops * (batch * length) as f64).ceil() as usize;
        if case.has_equal_peer && affordable < length {
            for name in ["input", "output.grad"] {
                let (data, width) = (inputs[name].data(), inputs[name].shape()[2]);
                inputs.insert(
                    name,
                    Array::new([affordable, batch, width], &data[..affordable * batch * width])?,
                );
            }
        }
        let few = select(&inputs, BATCH, &rows);
        let (results, rounded) =
            rayon::join(|| case.model.interpret(&few), || case.model.interpret_rounded(&few, precision));
        let (results, rounded) = (case.under_pytorch_names(results?)?, case.under_pytorch_names(rounded?)?);
        let tolerance = precision.tolerance().max(3.0 * rounded.relative_error(&results));
        ensure!(tolerance < 0.5, "rounding alone changes the results by {:.1e}", tolerance / 3.0);
        Ok(Self { batch, rows, inputs, results, tolerance })
    }

    /// The error when the other rows' cotangents are zero, so that they add nothing to the weights' gradients.
    pub fn check_alone(&self, run: impl FnOnce(&Arrays) -> Result<Arrays>) -> Result<f64> {
        self.alone(run, self.tolerance)
    }

    /// cuDNN also rounds its state, so it is held only to a bound that shows it was given the same model.
    pub fn check_cudnn(&self, gpu: &Gpu, job: &Job) -> Result<f64> {
        let cudnn = Cudnn::new(&gpu.with_new_stream()?)?;
        let run = |inputs: &Arrays| {
            let job = Job { weights: job.weights.clone(), inputs: inputs.clone(), ..*job };
            let rnn = job.load(&cudnn, job.methods()[0])?.context("it refused the standard algorithm")?;
            Ok(job.download(&rnn)?)
        };
        self.alone(run, (10.0 * self.tolerance).min(0.5))
    }

    /// The error when the batch is filled with copies of the rows, so that each of its rows counts.
    pub fn check_repeated(&self, run: impl FnOnce(&Arrays) -> Result<Arrays>) -> Result<f64> {
        let sources: Vec<_> = (0..self.batch).map(|row| row % self.rows.len()).collect();
        let got = run(&select(&select(&self.inputs, BATCH, &self.rows), BATCH, &sources))?;
        let wanted = self.gather(&self.results, &sources, (self.batch / self.rows.len()) as f32);
        compare("f64 on a batch of repeated rows", &got, &wanted, self.tolerance)
    }

    fn alone(&self, run: impl FnOnce(&Arrays) -> Result<Arrays>, allowed: f64) -> Result<f64> {
        let masked = self.inputs.iter().map(|(name, array)| {
            let mut array = array.clone();
            if name.ends_with(".grad") {
                let width = array.shape()[2];
                let rows = array.data_mut().chunks_mut(width).zip((0..self.batch).cycle());
                rows.filter(|(_, row)| !self.rows.contains(row)).for_each(|(numbers, _)| numbers.fill(0.0));
            }
            (name, array)
        });
        compare("f64", &self.gather(&run(&masked.collect())?, &self.rows, 1.0), &self.results, allowed)
    }

    /// These rows of each result that has rows, and each weight's gradient times `factor`.
    fn gather(&self, results: &Arrays, rows: &[usize], factor: f32) -> Arrays {
        let has_rows = |name: &str| name.strip_suffix(".grad").is_none_or(|of| self.inputs.get(of).is_some());
        let with_rows = results.iter().filter(|(name, _)| has_rows(name));
        let mut gathered =
            select(&with_rows.map(|(name, array)| (name, array.clone())).collect(), BATCH, rows);
        for (name, sum) in results.iter().filter(|(name, _)| !has_rows(name)) {
            gathered.insert(name, Array::from_fn(sum.shape(), |index| factor * sum.data()[index]));
        }
        gathered
    }
}

/// The largest error of any array, if it is tolerable. Otherwise it names the wrong ones, in `wanted`'s order.
pub fn compare(standard: &str, got: &Arrays, wanted: &Arrays, allowed: f64) -> Result<f64> {
    ensure!(got.len() == wanted.len(), "there are {} arrays, but {standard} has {}", got.len(), wanted.len());
    let wanted: Vec<_> = wanted.iter().collect();
    let errors: Vec<_> = wanted
        .par_iter()
        .map(|&(name, array)| (name, got.get(name).map_or(f64::INFINITY, |got| got.relative_error(array))))
        .collect();
    let largest = errors.iter().map(|&(_, error)| error).fold(0.0, f64::max);
    let wrong = errors.iter().filter(|&&(_, error)| error > allowed);
    let wrong: Vec<_> = wrong.map(|(name, error)| format!("`{name}` {error:.1e}")).collect();
    ensure!(
        wrong.is_empty(),
        "against {standard}, {} of {} arrays have errors above {allowed:.1e} and up to {largest:.1e}, first {}",
        wrong.len(),
        errors.len(),
        wrong[..wrong.len().min(MOST_NAMED_ARRAYS)].join(", ")
    );
    Ok(largest)
}
