//! The time and resources of each kernel of a call.

use std::collections::BTreeMap;

use wavefold_codegen::{KernelId, Role};

use super::loaded::Loaded;
use super::queue::Step;
use super::replay::Replay;
use crate::Result;
use crate::cuda::Gpu;

/// Launches are timed in batches, so that a long call needs no more events.
const LAUNCHES_AT_ONCE: usize = 512;

/// One kernel's launches in a call.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct KernelProfile {
    pub name: String,
    pub role: Role,
    pub times_ms: Vec<f64>,
    /// None for cuBLAS, which chooses its own kernels.
    pub resources: Option<KernelResources>,
}

/// What a kernel takes of a multiprocessor.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct KernelResources {
    pub registers: u32,
    pub spilled_bytes: usize,
    pub shared_bytes: usize,
    /// The fraction of a multiprocessor's threads that its blocks can fill.
    pub occupancy: f64,
}

pub(super) fn measure(gpu: &Gpu, loaded: &Loaded, replay: &Replay) -> Result<Vec<KernelProfile>> {
    let steps: Vec<_> = replay.queue.steps().collect();
    let events = (0..=steps.len().min(LAUNCHES_AT_ONCE)).map(|_| gpu.event()).collect::<Result<Vec<_>>>()?;
    let mut times: BTreeMap<Option<KernelId>, Vec<f64>> = BTreeMap::new();
    for batch in steps.chunks(LAUNCHES_AT_ONCE) {
        gpu.record(&events[0])?;
        for (step, end) in batch.iter().zip(&events[1..]) {
            step.run(gpu, loaded, &replay.addresses)?;
            gpu.record(end)?;
        }
        for (step, around) in batch.iter().zip(events.windows(2)) {
            let kernel = if let Step::Launch { kernel, .. } = step { Some(*kernel) } else { None };
            times.entry(kernel).or_default().push(around[1].ms_since(&around[0])?);
        }
    }
    let profile = |(id, times_ms): (Option<KernelId>, _)| {
        let Some(id) = id else {
            return Ok(KernelProfile {
                name: "cuBLAS".into(),
                role: Role::Product,
                times_ms,
                resources: None,
            });
        };
        let (kernel, function) = (&loaded.plan.kernels[id], &loaded.kernels.functions[id]);
        let (given, threads) = (function.resources()?, kernel.blocks.threads as u32);
        let blocks = function.blocks_per_sm(threads, kernel.blocks.shared_bytes as u32)?;
        let resources = KernelResources {
            registers: given.registers,
            spilled_bytes: loaded.kernels.spilled_bytes[id].unwrap_or(given.local_bytes as usize),
            shared_bytes: kernel.blocks.shared_bytes + given.static_shared_bytes as usize,
            occupancy: f64::from(blocks * threads) / f64::from(gpu.properties().max_threads_per_sm),
        };
        Ok(KernelProfile {
            name: kernel.name.clone(),
            role: kernel.role,
            times_ms,
            resources: Some(resources),
        })
    };
    times.into_iter().map(profile).collect()
}
