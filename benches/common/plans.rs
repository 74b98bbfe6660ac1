//! Our plans for one model, compiled and named.

use anyhow::{Context, Result};
use wavefold::{Arrays, Error, Model, Options, Runner, Strategy, internal};

use super::machine::Machine;

#[derive(Clone, PartialEq)]
pub enum Variant {
    /// One of our plans on a GPU, and whether it is the one that [`Strategy::Auto`] chose.
    Gpu {
        strategy: Strategy,
        is_chosen: bool,
    },
    /// The tuner's choice.
    Tuned,
    Cpu,
    /// The standard algorithm, called eagerly: what most frameworks run.
    CudnnStandard,
    /// The fastest method and mode, by name.
    CudnnBest(String),
}

impl Variant {
    pub fn is_headline(&self) -> bool {
        matches!(self, Self::Cpu | Self::Gpu { is_chosen: true, .. })
    }

    pub fn label(&self) -> String {
        match self {
            Self::Gpu { strategy: Strategy::Auto, .. } => "auto (linear)".into(),
            Self::Gpu { strategy, is_chosen: true } => format!("auto ({strategy})"),
            Self::Gpu { strategy, .. } => strategy.to_string(),
            Self::Tuned => "tuned".into(),
            Self::Cpu => "cpu".into(),
            Self::CudnnStandard => "cuDNN standard".into(),
            Self::CudnnBest(winner) => format!("cuDNN best ({winner})"),
        }
    }
}

/// A plan that is ready to run.
pub struct Loaded {
    pub variant: Variant,
    pub runner: Runner,
}

impl Loaded {
    /// Turns the planner's choice into the tuner's, if that was asked for. Nothing else may be using the GPU.
    pub fn tuned(mut self, machine: &Machine, inputs: &Arrays) -> Option<Result<Self>> {
        (machine.tunes && self.variant.is_headline()).then(|| {
            let tuning = self.runner.tune(inputs, |progress| eprintln!("  {progress}")).context("tuning")?;
            eprintln!("  {tuning}");
            Ok(Self { variant: Variant::Tuned, ..self })
        })
    }
}

/// Compiles a strategy and, after `Auto`, whichever of resident and stepped it did not choose.
pub fn load(machine: &Machine, model: &Model, inputs: &Arrays, strategy: Strategy) -> Vec<Result<Loaded>> {
    let &Machine { ref device, precision, headline_only, .. } = machine;
    let prepare = |strategy| -> wavefold::Result<Loaded> {
        let mut runner = model.load(device, &Options::new().precision(precision).strategy(strategy))?;
        runner.prepare(inputs)?;
        if machine.tunes && strategy == Strategy::Auto {
            internal::compile_candidates(&mut runner, inputs)?;
        }
        let variant = match strategy {
            _ if !device.is_gpu() => Variant::Cpu,
            Strategy::Auto if runner.is_resident() => {
                Variant::Gpu { strategy: Strategy::Resident, is_chosen: true }
            }
            // A linear scan is no strategy that could be asked for.
            Strategy::Auto if internal::generators(&runner)?.contains(&"linear") => {
                Variant::Gpu { strategy, is_chosen: true }
            }
            Strategy::Auto => Variant::Gpu { strategy: Strategy::Stepped, is_chosen: true },
            strategy => Variant::Gpu { strategy, is_chosen: false },
        };
        Ok(Loaded { variant, runner })
    };
    let first = prepare(strategy).context(strategy);
    let other = match &first {
        Ok(chosen) if strategy == Strategy::Auto && !headline_only => {
            if chosen.runner.is_resident() {
                Strategy::Stepped
            } else {
                Strategy::Resident
            }
        }
        _ => return vec![first],
    };
    match prepare(other) {
        // The shape does not fit on chip.
        Err(Error::Argument { .. }) if other == Strategy::Resident => vec![first],
        second => vec![first, second.context(other)],
    }
}
