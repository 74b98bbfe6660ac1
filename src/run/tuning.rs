//! Choosing among the cost model's best few plans by timing them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use wavefold_dsl::Numbers;
use wavefold_ir::{Data, Sizes};
use wavefold_runtime::gpu::Candidate;

use super::gpu::GpuEngine;
use super::{DeviceArrays, Runner};
use crate::{Array, Arrays, Error, Result};

/// A plan's samples beyond the fewest are taken for this long.
const TIMING_BUDGET: Duration = Duration::from_millis(30);

/// What [`Runner::tune`] found.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// The description of the winner. `None` if there was no choice to make, as on the CPU.
    pub chosen: Option<String>,
    /// Whether the winner is that of an earlier run, so that nothing was timed.
    pub is_remembered: bool,
    /// The plans that were tried, the planner's own choice first.
    pub trials: Vec<TuningTrial>,
}

/// One plan that the tuner tried.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TuningTrial {
    /// Its description, in one line whose wording may change.
    pub plan: String,
    /// The time of a whole warm call, or why the plan was rejected.
    pub median_ms: Result<f64, String>,
}

/// How far [`Runner::tune`] has come. `Display` gives it as a line of text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuningProgress<'a> {
    /// The number of plans to try.
    pub plans: usize,
    /// Those tried so far; none while they are being compiled.
    pub trials: &'a [TuningTrial],
}

impl Runner {
    /// Times the cost model's best few plans on these inputs, and keeps the fastest whose outputs are right for
    /// later calls of these sizes, at any length. On the CPU it only checks the inputs.
    ///
    /// The winner is remembered on disk, so that tuning the same model for like sizes on the same kind of GPU times
    /// nothing. A runner that is not tuned never looks there.
    pub fn tune(&mut self, inputs: &Arrays, mut progress: impl FnMut(TuningProgress<'_>)) -> Result<Tuning> {
        let Some((gpu, sizes, candidates)) = self.candidates(inputs)? else { return Ok(Tuning::default()) };
        // An earlier call's failure must not count against a plan.
        gpu.finish()?;
        let record = gpu.executor().record(&sizes, &candidates);
        let remembered = record.read().and_then(|about| candidates.iter().find(|it| it.about == about));
        if let Some(winner) = remembered
            && gpu.executor().choose(&sizes, winner.rank).is_ok()
        {
            return Ok(Tuning {
                chosen: Some(winner.about.clone()),
                is_remembered: true,
                trials: Vec::new(),
            });
        }

        let plans = candidates.len();
        progress(TuningProgress { plans, trials: &[] });
        gpu.executor().compile_ahead(&candidates);
        let inputs = self.upload(inputs)?;
        let mut contest = Contest { gpu: &gpu, sizes: &sizes, inputs, reference: None };
        let (mut trials, mut winner, mut best_ms) = (Vec::new(), &candidates[0], f64::INFINITY);
        for candidate in &candidates {
            let median_ms = match contest.time(candidate) {
                // Without the planner's own choice there is nothing to check the others against.
                Err(error) if trials.is_empty() => return Err(error),
                outcome => outcome.map_err(|error| error.to_string()),
            };
            match median_ms {
                Ok(ms) if ms < best_ms => (winner, best_ms) = (candidate, ms),
                Ok(_) => {}
                // What it left queued may fail too, which is not the next plan's fault.
                Err(_) => _ = gpu.finish(),
            }
            trials.push(TuningTrial { plan: candidate.about.clone(), median_ms });
            progress(TuningProgress { plans, trials: &trials });
        }
        gpu.executor().choose(&sizes, winner.rank)?;
        record.write(&winner.about);
        Ok(Tuning { chosen: Some(winner.about.clone()), is_remembered: false, trials })
    }

    /// The part of tuning that needs no quiet machine.
    pub(crate) fn compile_candidates(&mut self, inputs: &Arrays) -> Result<()> {
        if let Some((gpu, _, candidates)) = self.candidates(inputs)? {
            gpu.executor().compile_ahead(&candidates);
        }
        Ok(())
    }

    /// `None` unless there are at least two.
    fn candidates(&mut self, inputs: &Arrays) -> Result<Option<Choice>> {
        let sizes = self.sizes_of(inputs)?;
        let Some(gpu) = self.gpu_for(&sizes)? else { return Ok(None) };
        let candidates = gpu.executor().candidates(&sizes);
        Ok((candidates.len() > 1).then_some((gpu, sizes, candidates)))
    }
}

type Choice = (Arc<GpuEngine>, Sizes, Vec<Candidate>);

/// One call, made with each plan in turn.
struct Contest<'a> {
    gpu: &'a GpuEngine,
    sizes: &'a Sizes,
    inputs: DeviceArrays,
    /// The outputs of the first plan.
    reference: Option<Arrays>,
}

impl Contest<'_> {
    /// The plan's median milliseconds, if its outputs are right.
    fn time(&mut self, candidate: &Candidate) -> Result<f64> {
        let Self { gpu, sizes, inputs, reference } = self;
        gpu.executor().choose(sizes, candidate.rank)?;
        let (outputs, median_ms) = gpu.try_out(sizes, inputs, TIMING_BUDGET)?;
        let Some(reference) = reference else {
            *reference = Some(outputs);
            return Ok(median_ms);
        };
        let (error, tolerance) = (difference(&outputs, reference), gpu.precision.tolerance());
        if error > tolerance {
            return Err(Error::device(format!(
                "its outputs differ from the first plan's by {error:.1e}, beyond {tolerance:.0e}"
            )));
        }
        Ok(median_ms)
    }
}

/// The relative error, apart from the infinities and NaNs that both have. A mask gives those.
fn difference(outputs: &Arrays, reference: &Arrays) -> f64 {
    let is_shared = |a: f64, b: f64| (a.is_infinite() && a == b) || (a.is_nan() && b.is_nan());
    let masked = |own: &Array, other: &Array| {
        let pairs = own.numbers().zip(other.numbers());
        let scalars = pairs.map(|(a, b)| if is_shared(a.get(), b.get()) { 0.0.into() } else { a.scalar });
        let data = Arc::new(Data::from_scalars(own.dtype(), scalars));
        Array::from_numbers(&Numbers { data, ..own.to_numbers() })
    };
    let error = |(name, want): (&str, &Array)| match outputs[name].relative_error(want) {
        error if error.is_finite() => error,
        _ => masked(&outputs[name], want).relative_error(&masked(want, &outputs[name])),
    };
    reference.iter().map(error).fold(0.0, f64::max)
}

impl fmt::Display for TuningProgress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (done, plans) = (self.trials.len(), self.plans);
        let Some(TuningTrial { plan, median_ms }) = self.trials.last() else {
            return write!(f, "compiling {plans} plans");
        };
        match median_ms {
            Ok(ms) => write!(f, "[{done}/{plans}] {ms:.4} ms for {plan}"),
            Err(problem) => write!(f, "[{done}/{plans}] rejected {plan}: {problem}"),
        }
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.chosen {
            None => write!(f, "there is only one way to run this call"),
            Some(plan) if self.is_remembered => write!(f, "remembered {plan}"),
            Some(plan) => write!(f, "chose {plan}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_infinities_and_nans_that_both_plans_give_are_overlooked() {
        let arrays = |numbers: [f32; 3]| Arrays::from([("y", Array::new([3], numbers).unwrap())]);
        let reference = arrays([2.0, f32::NEG_INFINITY, f32::NAN]);
        assert_eq!(difference(&reference, &reference), 0.0);
        assert_eq!(difference(&arrays([3.0, f32::NEG_INFINITY, f32::NAN]), &reference), 0.5);
        for wrong in [[2.0, f32::INFINITY, f32::NAN], [2.0, f32::NEG_INFINITY, 0.0], [f32::NAN; 3]] {
            assert_eq!(difference(&arrays(wrong), &reference), f64::INFINITY);
        }
    }
}
