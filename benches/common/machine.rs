//! The device that is timed, and its limits.

use anyhow::{Result, ensure};
use wavefold::internal::DeviceChoice;
use wavefold::{Device, Precision};
use wavefold_runtime::cuda::Gpu;
use wavefold_runtime::cudnn::Cudnn;

use super::flags::Flags;

#[derive(Clone)]
pub struct Machine {
    pub device: Device,
    /// The same GPU, for cuDNN.
    pub gpu: Option<Gpu>,
    pub precision: Precision,
    pub headline_only: bool,
    pub tunes: bool,
}

impl Machine {
    pub fn open(flags: &Flags) -> Result<Self> {
        let device = flags.device.open()?;
        let index = if let DeviceChoice::Cuda(index) = flags.device { index } else { 0 };
        let gpu = device.is_gpu().then(|| Gpu::open(index)).transpose()?;
        let precision = if device.is_gpu() { flags.precision } else { Precision::F32 };
        let (headline_only, tunes) = (flags.headline || !device.is_gpu(), flags.tune && device.is_gpu());
        Ok(Self { device, gpu, precision, headline_only, tunes })
    }

    /// Without a GPU, keeps only the entries that suit the CPU, which `limits` describes.
    pub fn restrict<T>(
        &self,
        entries: &mut Vec<T>,
        suits_the_cpu: fn(&T) -> bool,
        limits: &str,
    ) -> Result<()> {
        if let Some(reason) = self.device.fallback_reason() {
            eprintln!("No GPU: {reason}");
        }
        if !self.device.is_gpu() {
            eprintln!("Timing the CPU in f32, without cuDNN, at {limits}.");
            entries.retain(suits_the_cpu);
            ensure!(!entries.is_empty(), "the filter matches no shape that is timed on the CPU");
        }
        Ok(())
    }

    /// The conditions that every figure was taken under.
    pub fn describe(&self) -> Result<String> {
        let conditions = format!("{}, {}", self.device, self.precision);
        let Some(gpu) = &self.gpu else { return Ok(conditions) };
        let version = Cudnn::new(gpu)?.version();
        Ok(format!("{conditions}, cuDNN {}.{}.{}", version / 10000, version / 100 % 100, version % 100))
    }

    /// Refuses a time that the card cannot achieve, which means that the timer missed some of the work.
    pub fn check_rate(&self, label: &str, flops: f64, ms: f64) -> Result<()> {
        let Some(card) = self.gpu.as_ref().map(Gpu::properties) else { return Ok(()) };
        // Dense f16 on the tensor cores, which any precision may use, at the highest clock of the architecture.
        let (flops_per_clock, gigahertz) = match card.compute_capability {
            (8, 0) => (2048.0, 1.5),
            (9, _) => (4096.0, 2.0),
            (8 | 12, _) => (1024.0, 3.2),
            _ => (8192.0, 2.2),
        };
        let peak = f64::from(card.sm_count) * flops_per_clock * gigahertz / 1e3;
        let rate = flops / ms / 1e9;
        ensure!(rate <= peak, "{label} implies {rate:.0} TFLOP/s, above the card's {peak:.0}");
        Ok(())
    }
}
