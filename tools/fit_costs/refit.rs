//! Finds the constants with which the estimates are closest to some timings, in ratio.
//!
//! Each constant is also drawn towards its present value, so one that the timings say nothing about keeps that.

use std::fmt;

use anyhow::{Result, ensure};
use wavefold_codegen::{Ranked, ResidentCosts};

use crate::least_squares::minimise;
use crate::timings::{Timing, Timings};

/// How far the present constants may well be off, as the logarithm of a factor.
const DOUBT: f64 = 0.5;
/// Each round weighs that doubt against the error that the one before left, which is the noise of the timings.
const ROUNDS: usize = 3;

pub struct Refit {
    pub costs: ResidentCosts,
    used: usize,
    /// The timings of layouts that the planner no longer offers.
    unknown: usize,
    /// The root mean square of the logarithms of estimate over time.
    error_before: f64,
    error_after: f64,
    /// How much slower the favourite of a stack's timed layouts is than the fastest, as a mean logarithm.
    regret_before: f64,
    regret_after: f64,
}

/// A timing, with the layout that it is of.
struct Sample<'a> {
    case: usize,
    way: &'a Ranked,
    timing: &'a Timing,
}

impl Sample<'_> {
    fn estimate_us(&self, costs: &ResidentCosts) -> f64 {
        self.way.estimate_us_with(costs, self.timing.length).expect("it is resident as it stands")
    }
}

/// A closer fit is worth having only if it also lowers this.
fn regret(samples: &[Sample], costs: &ResidentCosts) -> f64 {
    let each = Vec::from_iter(samples.chunk_by(|a, b| a.case == b.case).filter_map(|of_case| {
        let longest = of_case.iter().map(|it| it.timing.length).max()?;
        let layouts = of_case.iter().filter(|it| it.timing.length == longest);
        let favourite =
            layouts.clone().min_by(|a, b| a.estimate_us(costs).total_cmp(&b.estimate_us(costs)))?;
        let fastest = layouts.map(|it| it.timing.us).fold(f64::INFINITY, f64::min);
        Some((favourite.timing.us / fastest).ln())
    }));
    each.iter().sum::<f64>() / each.len().max(1) as f64
}

pub fn refit(timings: &Timings) -> Result<Refit> {
    let ways =
        timings.cases.iter().map(|(case, _)| case.ways(&timings.target)).collect::<Result<Vec<_>>>()?;
    let mut samples = Vec::new();
    for (case, (ways, (_, timings))) in ways.iter().zip(&timings.cases).enumerate() {
        let layouts = Vec::from_iter(ways.iter().map(Ranked::to_string));
        let position = |timing: &Timing| layouts.iter().position(|layout| *layout == timing.layout);
        samples.extend(
            timings.iter().filter_map(|timing| Some(Sample { case, way: &ways[position(timing)?], timing })),
        );
    }
    samples.retain(|sample| !sample.way.layout().is_rewritten);
    ensure!(!samples.is_empty(), "none of the timings is of a layout that the planner offers");

    let mut present = timings.target.resident_costs;
    let dimensions = present.named_mut().len();
    // The unknowns are the logarithms of the constants' factors, which keeps the constants positive.
    let scaled = |logarithms: &[f64]| {
        let mut costs = present;
        costs.named_mut().into_iter().zip(logarithms).for_each(|((_, value), by)| *value *= by.exp());
        costs
    };
    let misses = |costs: &ResidentCosts| {
        Vec::from_iter(samples.iter().map(|sample| (sample.estimate_us(costs) / sample.timing.us).ln()))
    };
    let error = |costs: &ResidentCosts| {
        (misses(costs).iter().map(|miss| miss * miss).sum::<f64>() / samples.len() as f64).sqrt()
    };
    let mut logarithms = vec![0.0; dimensions];
    for _ in 0..ROUNDS {
        let inertia = error(&scaled(&logarithms)) / DOUBT;
        logarithms = minimise(logarithms, |trial| {
            misses(&scaled(trial)).into_iter().chain(trial.iter().map(|by| inertia * by)).collect()
        });
    }
    let costs = scaled(&logarithms);
    let all = timings.cases.iter().map(|(_, timings)| timings.len()).sum::<usize>();
    Ok(Refit {
        costs,
        used: samples.len(),
        unknown: all - samples.len(),
        error_before: error(&present),
        error_after: error(&costs),
        regret_before: regret(&samples, &present),
        regret_after: regret(&samples, &costs),
    })
}

impl fmt::Display for Refit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [before, after] = [self.error_before, self.error_after].map(|error| 100.0 * error.exp_m1());
        writeln!(
            f,
            "{} timings are missed by about {before:.1}% now, and by {after:.1}% with these:",
            self.used
        )?;
        let [mut present, mut fitted] = [ResidentCosts::FITTED, self.costs];
        for ((name, value), (_, was)) in fitted.named_mut().into_iter().zip(present.named_mut()) {
            let decimals = (2.0 - value.log10().floor()).max(1.0) as usize;
            writeln!(f, "    {name} = {value:.decimals$};  // was {was}")?;
        }
        let [before, after] = [self.regret_before, self.regret_after].map(|regret| 100.0 * regret.exp_m1());
        writeln!(
            f,
            "The favourite layouts take {before:.1}% longer than the fastest now, and {after:.1}% with those."
        )?;
        if self.unknown > 0 {
            writeln!(f, "{} more are of layouts that the planner no longer offers.", self.unknown)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use wavefold_codegen::Target;

    use super::*;
    use crate::cases::{Case, LENGTHS};

    /// The file that a GPU with these constants would give, if the model were exact.
    fn synthetic(truth: ResidentCosts) -> String {
        let target = Target::named("sm_90a").unwrap();
        let cases =
            ["lstm f16 1 32 3", "lstm f32 64 64 70", "gru f16 32 128 1", "layer-norm-lstm f16 64 128 4"];
        let mut timings = Timings { target: target.clone(), cases: Vec::new() };
        for case in cases.map(|case| case.parse::<Case>().unwrap()) {
            let ways = case.ways(&target).unwrap();
            let times = |&rank: &usize| {
                LENGTHS.map(|length| ways[rank].estimate_us_with(&truth, length).unwrap()).into()
            };
            timings.add(case, 24, |ranks| Ok(ranks.iter().map(times).collect())).unwrap();
        }
        timings.to_json()
    }

    #[test]
    fn known_constants_are_recovered_and_the_others_kept() {
        let mut truth = ResidentCosts {
            iteration_clocks: 500.0,
            reduction_clocks: 170.0,
            weight_fragment_clocks: 25.0,
            cluster_store_clocks: 14.0,
            l2_clocks: 800.0,
            ..ResidentCosts::FITTED
        };
        let mut found = refit(&Timings::from_json(&synthetic(truth)).unwrap()).unwrap();
        assert!(found.unknown == 0 && found.error_before > 0.1 && found.error_after < 0.005, "{found}");
        assert!(found.regret_after < 0.005, "{found}");
        let report = found.to_string();
        for ((name, value), (_, wanted)) in found.costs.named_mut().into_iter().zip(truth.named_mut()) {
            assert!((*value / *wanted - 1.0).abs() < 0.05, "{name} should be {wanted}: {report}");
        }
    }

    #[test]
    fn files_that_say_nothing_are_refused() {
        let problem =
            |text: &str| Timings::from_json(text).and_then(|it| refit(&it)).err().unwrap().to_string();
        assert!(problem("{}").contains("not a file that `measure` wrote"));
        let outdated = synthetic(ResidentCosts::FITTED).replace("resident:", "retired:");
        assert!(problem(&outdated).contains("none of the timings"));
    }
}
