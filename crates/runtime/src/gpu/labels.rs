//! What a plan's work is called on a profiler's timeline.

use std::collections::BTreeSet;
use std::ffi::CString;

use wavefold_codegen::{KernelId, Plan};
use wavefold_ir::{Arena, join};

use crate::cuda::{Nvtx, OpenRange};

pub(super) struct Labels {
    nvtx: Nvtx,
    call: CString,
    kernels: Arena<KernelId, CString>,
}

impl Labels {
    /// None unless a tool is listening.
    pub fn new(plan: &Plan) -> Option<Self> {
        let (nvtx, stages) = (Nvtx::attached()?, plan.stage_kernels());
        let c_string = |text: String| CString::new(text.replace('\0', " ")).unwrap_or_default();
        let of_kernel = |id| {
            let stage = stages.iter().find(|(_, kernels): &&(_, BTreeSet<_>)| kernels.contains(&id));
            c_string(stage.map_or(&plan.kernels[id].name, |(nests, _)| nests).clone())
        };
        Some(Self {
            nvtx,
            call: c_string(format!("wavefold call: {}", join(stages.iter().map(|(nests, _)| nests), "; "))),
            kernels: plan.kernels.ids().map(of_kernel).collect(),
        })
    }

    /// The range of a whole call, which is all that the replay of a graph shows.
    pub fn open_call(&self) -> OpenRange {
        self.nvtx.open(&self.call)
    }

    pub fn open_launch(&self, kernel: KernelId) -> OpenRange {
        self.nvtx.open(&self.kernels[kernel])
    }
}
