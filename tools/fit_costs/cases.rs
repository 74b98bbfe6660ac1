//! The stacks that are timed, and their resident layouts.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use wavefold::models::{Kind, Stack};
use wavefold::{Arrays, Model, Options, Precision, Strategy, internal};
use wavefold_codegen::{Ranked, Target};

/// Two lengths tell what a call costs from what a step does.
pub const LENGTHS: [usize; 2] = [8, 64];

/// It is written as `lstm f16 64 128 4`.
#[derive(Clone, Copy)]
pub struct Case {
    kind: Kind,
    precision: Precision,
    batch: usize,
    hidden: usize,
    depth: usize,
}

/// Small and large batches and layers, with and without reductions and several passes, in each format of operands.
pub fn all() -> Vec<Case> {
    let shapes = [
        (Kind::Lstm, [1, 32, 3]),
        (Kind::Lstm, [1, 128, 1]),
        (Kind::Gru, [1, 256, 2]),
        (Kind::Lstm, [64, 64, 10]),
        (Kind::Lstm, [32, 128, 6]),
        (Kind::Lstm, [64, 128, 12]),
        (Kind::Lstm, [64, 128, 20]),
        (Kind::Lstm, [128, 128, 13]),
        (Kind::LayerNormLstm, [64, 128, 4]),
        (Kind::Gru, [128, 256, 1]),
        (Kind::Lstm, [64, 256, 3]),
        (Kind::Lstm, [64, 256, 7]),
        (Kind::Lstm, [64, 256, 16]),
        (Kind::Lstm, [256, 256, 20]),
        (Kind::Lstm, [320, 448, 3]),
        (Kind::Lstm, [16, 768, 1]),
        (Kind::Lstm, [256, 512, 2]),
    ];
    let cases = shapes.into_iter().flat_map(|(kind, [batch, hidden, depth])| {
        [Precision::F16, Precision::F32].map(|precision| Case { kind, precision, batch, hidden, depth })
    });
    cases.collect()
}

impl Case {
    fn stack(&self) -> Stack {
        Stack::new(self.kind, self.hidden, self.depth)
    }

    pub fn model(&self) -> Result<Model> {
        Ok(self.stack().model(&self.stack().random_weights(1)?)?)
    }

    pub fn inputs(&self, length: usize) -> Result<Arrays> {
        Ok(self.stack().random_inputs(self.batch, length, 2)?)
    }

    pub fn options(&self) -> Options {
        Options::new().precision(self.precision).strategy(Strategy::Resident)
    }

    /// The ways to run it, in the order of their ranks. There are none if it cannot be resident on this target.
    pub fn ways(&self, target: &Target) -> Result<Vec<Ranked>> {
        let (model, inputs) = (self.model()?, self.inputs(1)?);
        internal::rankings(&model, &self.options(), target, &inputs)?
            .pop()
            .context("a stack has a recurrence")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, precision, batch, hidden, depth } = self;
        write!(f, "{kind} {precision} {batch} {hidden} {depth}")
    }
}

impl FromStr for Case {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let [kind, precision, batch, hidden, depth] = Vec::from_iter(text.split(' '))[..] else {
            bail!("`{text}` is not a cell, a precision, a batch size, a hidden size and a depth");
        };
        Ok(Self {
            kind: kind.parse()?,
            precision: precision.parse()?,
            batch: batch.parse()?,
            hidden: hidden.parse()?,
            depth: depth.parse()?,
        })
    }
}
