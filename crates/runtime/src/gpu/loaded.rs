//! A plan compiled and loaded on a GPU.

use std::collections::HashMap;

use wavefold_codegen::{KernelId, Plan, Storage};
use wavefold_ir::{Arena, Sizes};

use super::labels::Labels;
use crate::Result;
use crate::cuda::{Blas, Function, Gpu, Memory, compile_cached};

/// Larger clusters have to be allowed.
const LARGEST_PORTABLE_CLUSTER: usize = 8;

pub(super) struct Loaded {
    pub plan: Plan,
    pub tuned_for: Sizes,
    pub source: String,
    pub functions: Arena<KernelId, Function>,
    /// The assembler's report.
    pub log: String,
    pub blas: Option<Blas>,
    pub labels: Option<Labels>,
    /// What the plan makes of the weights.
    pub weights: HashMap<Storage, Memory>,
    /// Whether the weights have changed since.
    pub is_stale: bool,
}

impl Loaded {
    pub fn new(gpu: &Gpu, plan: Plan, source: String, arch: &str, tuned_for: Sizes) -> Result<Self> {
        let compiled = compile_cached(&source, arch)?;
        let module = gpu.load(&compiled.cubin)?;
        let functions = plan.kernels.values().map(|kernel| {
            let function = module.function(&kernel.name)?;
            function.allow_shared_bytes(kernel.blocks.shared_bytes as u32)?;
            if kernel.blocks.cluster > LARGEST_PORTABLE_CLUSTER {
                function.allow_large_clusters()?;
            }
            Ok(function)
        });
        let functions = functions.collect::<Result<_>>()?;
        let blas = plan.uses_library().then(|| Blas::new(gpu)).transpose()?;
        let labels = Labels::new(&plan);
        Ok(Self {
            plan,
            tuned_for,
            source,
            functions,
            log: compiled.log,
            blas,
            labels,
            weights: HashMap::new(),
            is_stale: false,
        })
    }

    /// The same kernels for another plan that has this one's source, and needs neither cuBLAS nor weights of its own.
    pub fn with_plan(&self, plan: Plan, tuned_for: Sizes) -> Self {
        Self {
            labels: Labels::new(&plan),
            plan,
            tuned_for,
            source: self.source.clone(),
            functions: self.functions.clone(),
            log: self.log.clone(),
            blas: None,
            weights: HashMap::new(),
            is_stale: false,
        }
    }
}
