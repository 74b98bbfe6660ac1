//! How each stage of a schedule runs, and why not in another way.

use std::collections::BTreeSet;

use wavefold_ir::Extent;

use super::commands::Command;
use super::formula::{Bindings, VariableId};
use super::launches::{self, HostStatement};
use super::layout::{CellLayout, Layout};
use super::phases::Phases;
use super::protocol::Protocol;
use crate::cuda::KernelId;

/// A plan has one for each stage of its schedule.
#[derive(Clone, Debug)]
pub(crate) enum PlannedStage {
    Work(Box<Work>),
    /// The kernel of another stage does its work too.
    Enclosed,
    Loop {
        index: VariableId,
        extent: Extent,
        body: Vec<Self>,
    },
}

/// What one generator made of one wavefront.
#[derive(Clone, Debug, Default)]
pub struct Work {
    /// Which generator that is, and how it spreads the work.
    pub layout: Layout,
    /// Whether the wavefront takes steps, rather than being parallel work.
    pub is_recurrent: bool,
    /// The other ways that were considered.
    pub rejections: Vec<Rejection>,
    /// What runs instead in calls of few steps.
    pub short_calls: Option<Box<ShortCalls>>,
    /// For a resident kernel, what each of its cells multiplies and exchanges.
    pub cells: Vec<CellLayout>,
    /// Its waits and signals, if its warps have different roles.
    pub protocol: Option<Protocol>,
    /// The same of a persistent kernel.
    pub phases: Option<Phases>,
    pub(crate) launches: Vec<HostStatement>,
    /// How its generator runs a loop, in plain words.
    pub(crate) manner: &'static str,
    /// Its lines in the plan's report.
    pub(crate) notes: Vec<String>,
}

/// Why a stage does not run in some way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// The name of a generator or of a rewrite.
    pub way: &'static str,
    /// What follows "because".
    pub reason: String,
    /// Whether a generator cannot run the stage at all. Otherwise the way did not pay.
    pub is_refusal: bool,
}

impl Rejection {
    /// The way of a schedule's alternatives.
    pub(crate) const IN_CHUNKS: &str = "in chunks";
}

/// A second way to run a recurrence, which starts sooner.
#[derive(Clone, Debug)]
pub struct ShortCalls {
    pub(crate) length: Extent,
    /// The most steps that it is used for.
    pub longest: usize,
    /// How it runs.
    pub work: Work,
}

impl Work {
    /// Itself, or what runs instead if the call is short.
    pub(super) fn in_call(&self, bindings: &Bindings) -> &Self {
        let short = self.short_calls.as_ref();
        let short = short.filter(|short| bindings.count(&short.length.into()) <= short.longest);
        short.map_or(self, |short| &short.work)
    }

    /// The rejections that a user may wonder about. Nobody wonders why the fastest kind of kernel was chosen.
    pub(super) fn faster_ways(&self) -> impl Iterator<Item = &Rejection> {
        self.rejections.iter().filter(|_| !self.layout.is_resident)
    }

    /// Every kernel that it may launch, those for short calls aside.
    pub fn kernels(&self) -> BTreeSet<KernelId> {
        let launched = launches::flattened(&self.launches).into_iter().filter_map(|statement| {
            if let HostStatement::Launch { kernel, .. } = statement { Some(*kernel) } else { None }
        });
        launched.collect()
    }

    /// Whether it calls cuBLAS.
    pub fn uses_library(&self) -> bool {
        launches::flattened(&self.launches).into_iter().any(|it| matches!(it, HostStatement::Matmul { .. }))
    }
}

/// Appends the commands of some stages.
pub(super) fn expand(stages: &[PlannedStage], bindings: &mut Bindings, commands: &mut Vec<Command>) {
    for stage in stages {
        match stage {
            PlannedStage::Work(work) => {
                launches::expand(&work.in_call(bindings).launches, bindings, commands);
            }
            PlannedStage::Enclosed => {}
            PlannedStage::Loop { index, extent, body } => {
                for iteration in 0..bindings.value(&(*extent).into()) {
                    bindings.set(*index, iteration);
                    expand(body, bindings, commands);
                }
            }
        }
    }
}

/// The work of some stages, with what is inside their loops.
pub(super) fn work(stages: &[PlannedStage]) -> Vec<&Work> {
    let each = stages.iter().flat_map(|stage| match stage {
        PlannedStage::Work(work) => vec![&**work],
        PlannedStage::Enclosed => Vec::new(),
        PlannedStage::Loop { body, .. } => work(body),
    });
    each.collect()
}
