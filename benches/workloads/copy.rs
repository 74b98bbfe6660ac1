//! The peer of a scan that is bound by memory: a copy on the GPU.

use std::time::Duration;

use anyhow::{Result, ensure};
use wavefold_runtime::cuda::{Gpu, LaunchShape, compile_cached};

const THREADS: u32 = 256;
const BUDGET: Duration = Duration::from_secs(1);
const KERNEL: &str = r#"
extern "C" __global__ void copy(const float4* __restrict__ from, float4* __restrict__ to, long long count) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}
"#;

/// The median milliseconds of copying this many `f32`s from one array to another.
pub fn median_ms(gpu: &Gpu, elements: usize) -> Result<f64> {
    let (major, minor) = gpu.properties().compute_capability;
    let kernel = gpu.load(&compile_cached(KERNEL, &format!("sm_{major}{minor}"))?.code)?.function("copy")?;
    let vectors = elements.div_ceil(4);
    let (from, to) = (gpu.alloc(16 * vectors)?, gpu.alloc(16 * vectors)?);
    gpu.fill(&from, 1)?;
    gpu.fill(&to, 0)?;
    let shape = LaunchShape::new([u32::try_from(vectors)?.div_ceil(THREADS), 1, 1], THREADS);
    // SAFETY: the kernel takes these three arguments, and both arrays hold `vectors` aligned vectors.
    let launch = || unsafe { gpu.launch(&kernel, &shape, &[from.address(), to.address(), vectors as u64]) };
    let graph = gpu.capture(launch)?;
    let ms = gpu.median_ms(BUDGET, || gpu.replay(&graph))?;
    ensure!(gpu.download(&to)?.iter().all(|value| value.to_le_bytes() == [1; 4]), "the copy is incomplete");
    Ok(ms)
}
