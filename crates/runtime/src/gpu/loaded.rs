//! A plan compiled and loaded on a GPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use wavefold_codegen::{KernelId, Launch, Plan};
use wavefold_ir::{Arena, Sizes};

use super::labels::Labels;
use crate::Result;
use crate::cuda::{Blas, Compiled, Function, Gpu, LaunchShape, spilled_bytes};
use crate::error::narrow;

/// Larger clusters have to be allowed.
const LARGEST_PORTABLE_CLUSTER: usize = 8;

pub(super) struct Loaded {
    pub plan: Plan,
    pub tuned_for: Sizes,
    pub kernels: Arc<Kernels>,
    pub labels: Option<Labels>,
}

/// What all plans with the same source share.
pub(super) struct Kernels {
    pub source: String,
    pub functions: Arena<KernelId, Function>,
    /// By the assembler's report, if that tells.
    pub spilled_bytes: Arena<KernelId, Option<usize>>,
    pub blas: Option<Blas>,
}

/// The machine code of a plan.
pub(super) struct Code {
    /// For each kernel, the one that was compiled for it.
    pub originals: Arena<KernelId, KernelId>,
    pub compiled: BTreeMap<KernelId, Compiled>,
}

impl Loaded {
    pub fn new(
        gpu: &Gpu,
        plan: Plan,
        tuned_for: Sizes,
        Code { originals, compiled }: Code,
        source: String,
    ) -> Result<Self> {
        let functions = plan.kernels.values().zip(originals.values()).map(|(kernel, &original)| {
            // Each gets a function of its own, since the limit of shared memory belongs to that.
            let function = gpu.load(&compiled[&original].code)?.function(&plan.kernels[original].name)?;
            function.allow_shared_bytes(kernel.blocks.shared_bytes as u32)?;
            if kernel.blocks.cluster > LARGEST_PORTABLE_CLUSTER {
                function.allow_large_clusters()?;
            }
            Ok(function)
        });
        let functions = functions.collect::<Result<_>>()?;
        let blas = plan.uses_library().then(|| Blas::new(gpu)).transpose()?;
        let spilled_bytes = originals.map(|&id| spilled_bytes(&compiled[&id].log, &plan.kernels[id].name));
        let kernels = Arc::new(Kernels { source, functions, spilled_bytes, blas });
        Ok(Self { labels: Labels::new(&plan), plan, tuned_for, kernels })
    }

    /// The same kernels for another plan that has this one's source.
    pub fn with_plan(&self, plan: Plan, tuned_for: Sizes) -> Self {
        Self { labels: Labels::new(&plan), plan, tuned_for, kernels: self.kernels.clone() }
    }
}

/// That of a launch which waits for the one before it to end.
pub(super) fn launch_shape(plan: &Plan, launch: &Launch) -> Result<LaunchShape> {
    let blocks = plan.kernels[launch.kernel].blocks;
    Ok(LaunchShape {
        grid: [narrow::<i32, _>("the number of blocks", launch.blocks)? as u32, 1, 1],
        threads: blocks.threads as u32,
        shared_bytes: blocks.shared_bytes as u32,
        cluster: blocks.cluster as u32,
        cooperative: blocks.cooperative,
        overlap_previous: false,
    })
}
