//! Each level of the compiler as text.

use std::str::FromStr;

use wavefold_codegen::{Plan, Target};
use wavefold_ir::Sizes;

use crate::error::{Error, Result, choose, quoted};
use crate::{Model, Options, pipeline};

/// The architecture that is planned for when none is given.
pub(crate) const DEFAULT_ARCH: &str = "sm_90a";
/// What a run-time size is taken to be when it is not given.
const DEFAULT_SIZE: usize = 64;

/// A level of the compiler. Its text is for people to read, and may change in any release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Stage {
    /// The loops as they were traced.
    Program,
    /// Flat loop nests, fused and simplified.
    Nests,
    /// The nests with their dependences, hyperplanes and rings.
    Schedule,
    /// Kernels, tiles and memory for one GPU, and the reasons for them.
    Plan,
    /// The source of those kernels.
    Cuda,
    /// The plan in a few plain lines: how each loop runs, and why not in a faster way.
    Summary,
}

impl Stage {
    /// Every stage, in the order that the compiler passes through them.
    pub const ALL: &[Self] = strum::VariantArray::VARIANTS;

    /// This stage of a model. Only the stages that depend on a GPU call `plan`, which also gives the call's sizes.
    pub(crate) fn show(self, model: &Model, plan: impl FnOnce() -> Result<(Plan, Sizes)>) -> Result<String> {
        Ok(match self {
            Self::Program => model.program().to_string(),
            Self::Nests => model.schedule().nests.to_string(),
            // A schedule refers to its nests and buffers by number.
            Self::Schedule => format!("{}\n{}", model.schedule().nests, model.schedule()),
            Self::Plan => plan()?.0.to_string(),
            Self::Cuda => plan()?.0.cuda(),
            Self::Summary => {
                let (plan, sizes) = plan()?;
                plan.summary(&sizes)
            }
        })
    }
}

/// The GPU, options and run-time sizes that [`Model::inspect`] and [`Model::draw`] assume.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Scenario {
    arch: String,
    options: Options,
    sizes: Vec<(String, usize)>,
}

impl Scenario {
    /// A typical `sm_90a` card, the default options, and 64 for every run-time size.
    pub fn new() -> Self {
        Self { arch: DEFAULT_ARCH.into(), options: Options::new(), sizes: Vec::new() }
    }

    /// Plans for a typical card of this architecture, such as `sm_80`.
    pub fn arch(self, arch: impl Into<String>) -> Self {
        Self { arch: arch.into(), ..self }
    }

    /// Plans under these options.
    pub fn options(self, options: &Options) -> Self {
        Self { options: options.clone(), ..self }
    }

    /// Sets the run-time size of this name, such as `batch`.
    pub fn size(mut self, name: impl Into<String>, size: usize) -> Self {
        self.sizes.push((name.into(), size));
        self
    }
}

impl Default for Scenario {
    fn default() -> Self {
        Self::new()
    }
}

impl Model {
    /// One stage of compiling the model, as text. Needs no GPU.
    ///
    /// ```
    /// use wavefold::models::{Kind, Stack};
    /// use wavefold::{Scenario, Stage};
    ///
    /// let stack = Stack::new(Kind::Gru, 32, 3);
    /// let model = stack.model(&stack.random_weights(1)?)?;
    /// let source = model.inspect(Stage::Cuda, &Scenario::new().arch("sm_80").size("batch", 16))?;
    /// assert!(source.contains("__global__"));
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn inspect(&self, stage: Stage, scenario: &Scenario) -> Result<String> {
        self.doubts().check_cell()?;
        let arch = choose("architecture", &scenario.arch, &Target::ARCHITECTURES)?;
        let target = Target::named(arch).expect("every listed architecture has a typical card");
        let (request, sizes) = (pipeline::request(self, &scenario.options, target), self.sizes_in(scenario)?);
        stage.show(self, || Ok((pipeline::plan(self, &request, &sizes)?, sizes)))
    }

    pub(crate) fn sizes_in(&self, scenario: &Scenario) -> Result<Sizes> {
        let names = &self.program().sizes;
        let given_sizes = || names.iter().filter(|&(size, _)| !self.program().formulas.derives(size));
        let mut sizes = names.map(|_| DEFAULT_SIZE);
        for &(ref name, value) in &scenario.sizes {
            let Some((size, _)) = given_sizes().find(|(_, other)| *other == name) else {
                let known = if names.is_empty() {
                    "none".into()
                } else {
                    quoted(given_sizes().map(|(_, name)| name))
                };
                return Err(Error::argument(format!("unknown size `{name}`; the model has {known}")));
            };
            if value == 0 {
                return Err(Error::argument(format!("`{name}` must be at least 1 to plan for it")));
            }
            sizes[size] = value;
        }
        self.complete_sizes(sizes)
    }
}

impl FromStr for Stage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("stage", name, Self::ALL)
    }
}
