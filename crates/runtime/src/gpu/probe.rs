//! Asks a GPU what it can run, by way of a kernel that does nothing.

use wavefold_codegen::Target;

use crate::cuda::{Function, Gpu, LaunchShape, check_compiles_for, compile_cached};
use crate::{Error, Result};

const SOURCE: &str = r#"extern "C" __global__ void probe() {}"#;

/// The planner's description of a GPU. It also shows that NVRTC is there and knows this GPU.
pub fn target(gpu: &Gpu) -> Result<Target> {
    let about = gpu.properties();
    let (major, minor) = about.compute_capability;
    let too_old = || {
        let name = &about.name;
        Error::InvalidArgument(format!(
            "{name} has compute capability {major}.{minor}, and 8.0 or later is needed"
        ))
    };
    let shared_bytes = about.shared_bytes_per_block;
    let mut target =
        Target::new((major, minor), about.sm_count as usize, shared_bytes as usize).ok_or_else(too_old)?;
    check_compiles_for(&[(major, minor)])?;
    let Probe(probe) = Probe::load(gpu, &target)?;
    // Cards of one model differ in how many clusters they hold. All the shared memory makes a block fill its
    // multiprocessor, and a size that the driver refuses is one that the card lacks.
    for (size, count) in target.resident_clusters.iter_mut().enumerate().skip(2) {
        *count = probe.resident_clusters(size as u32, 32, shared_bytes).unwrap_or(0) as usize;
    }
    Ok(target)
}

/// What to compile for: the GPU's own machine code, or PTX if the plan was made for an older architecture.
pub(super) fn architecture(gpu: &Gpu, target: &Target) -> String {
    let (major, minor) = gpu.properties().compute_capability;
    match target.arch.trim_end_matches('a') == format!("sm_{major}{minor}") {
        true => target.arch.clone(),
        false => target.arch.replace("sm_", "compute_"),
    }
}

pub(super) struct Probe(Function);

impl Probe {
    pub fn load(gpu: &Gpu, target: &Target) -> Result<Self> {
        let probe = gpu.load(&compile_cached(SOURCE, &architecture(gpu, target))?.code)?.function("probe")?;
        probe.allow_shared_bytes(gpu.properties().shared_bytes_per_block)?;
        if !target.resident_clusters.is_empty() {
            probe.allow_large_clusters()?;
        }
        Ok(Self(probe))
    }

    /// Whether the GPU takes a launch of this shape, with a multiprocessor for each block. One that is shared
    /// between processes may hold fewer blocks than it has multiprocessors.
    pub fn admits(&self, gpu: &Gpu, shape: &LaunchShape) -> Result<bool> {
        let shape = LaunchShape { shared_bytes: gpu.properties().shared_bytes_per_block, ..*shape };
        // SAFETY: the kernel takes nothing and touches nothing.
        match unsafe { gpu.launch(&self.0, &shape, &[]) } {
            Err(Error::LaunchRefused) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}
