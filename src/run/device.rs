//! Where a model runs.

use std::fmt;
use std::sync::Arc;

use wavefold_codegen::Target;
use wavefold_runtime::cuda::Gpu;
use wavefold_runtime::gpu;

use super::{DeviceArray, DeviceArrays};
use crate::{Arrays, Result};

/// The CPU, or an NVIDIA GPU with one queue of work. Clones share the queue, and any thread may use them.
///
/// Open a GPU twice for two queues that run side by side. Each has its own [`DeviceArrays`].
#[derive(Clone, Debug)]
pub struct Device(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Cpu { fallback_reason: Option<Arc<str>> },
    Cuda(Arc<Cuda>),
}

/// An open GPU. Uploads, calls and downloads all go to its one stream, which keeps them in order.
#[derive(Debug)]
pub(super) struct Cuda {
    pub gpu: Gpu,
    pub target: Target,
}

impl Device {
    /// The GPU if one is usable, and otherwise the CPU with a [`fallback_reason`](Self::fallback_reason).
    pub fn best() -> Self {
        Self::cuda()
            .unwrap_or_else(|error| Self(Kind::Cpu { fallback_reason: Some(error.to_string().into()) }))
    }

    /// The CPU, which computes in f32 whatever precision is asked for.
    pub fn cpu() -> Self {
        Self(Kind::Cpu { fallback_reason: None })
    }

    /// The first GPU that `CUDA_VISIBLE_DEVICES` allows. If the driver or NVRTC is missing, the error says what
    /// to install.
    pub fn cuda() -> Result<Self> {
        Self::cuda_at(0)
    }

    /// The GPU of this number, from 0, among those that `CUDA_VISIBLE_DEVICES` allows. If there is no such GPU, the
    /// error lists those that there are.
    pub fn cuda_at(index: usize) -> Result<Self> {
        let gpu = Gpu::open(index)?;
        let target = gpu::target(&gpu)?;
        Ok(Self(Kind::Cuda(Arc::new(Cuda { gpu, target }))))
    }

    /// Whether this is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.as_cuda().is_some()
    }

    /// Why [`best`](Self::best) gave the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&str> {
        match &self.0 {
            Kind::Cpu { fallback_reason } => fallback_reason.as_deref(),
            Kind::Cuda(_) => None,
        }
    }

    /// Copies arrays to this device, each in its own dtype.
    pub fn upload(&self, arrays: &Arrays) -> Result<DeviceArrays> {
        let mut uploaded = DeviceArrays::new();
        uploaded.metadata.clone_from(&arrays.metadata);
        for (name, array) in arrays.iter() {
            uploaded.insert(name, DeviceArray::upload(self, array)?);
        }
        Ok(uploaded)
    }

    pub(crate) fn planning_for(&self, target: Target) -> Self {
        let gpu = self.gpu().cloned();
        gpu.map_or_else(|| self.clone(), |gpu| Self(Kind::Cuda(Arc::new(Cuda { gpu, target }))))
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.as_cuda().map(|cuda| &cuda.gpu)
    }

    pub(crate) fn target(&self) -> Option<&Target> {
        self.as_cuda().map(|cuda| &cuda.target)
    }

    pub(super) fn as_cuda(&self) -> Option<&Arc<Cuda>> {
        match &self.0 {
            Kind::Cpu { .. } => None,
            Kind::Cuda(cuda) => Some(cuda),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_cuda() {
            Some(cuda) => f.pad(&format!("{} ({})", cuda.gpu.properties().name, cuda.target.arch)),
            None => f.pad("CPU"),
        }
    }
}
