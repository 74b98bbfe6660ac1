//! The most that a device can compute and move in a second.

use std::hint::black_box;
use std::thread;
use std::time::Instant;

use wavefold_runtime::cuda::Properties;

use super::contest::{show_threads, threads};
use crate::{Array, Arrays, Device, List, Model, Options, Precision, Result, Tensor, dims};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Peaks {
    pub operations_per_second: f64,
    pub bytes_per_second: f64,
    /// Where the two figures come from.
    pub basis: String,
}

impl Peaks {
    /// None if the driver does not give the clocks, or the architecture is unknown.
    pub fn of_gpu(gpu: &Properties, precision: Precision) -> Option<Self> {
        // Operations per multiprocessor and clock: by FMA, and by dense f16 tensor cores with f32 sums.
        let (fma, tensor): (f64, f64) = match gpu.compute_capability {
            (8, 0) => (128.0, 2048.0),
            (8, 7) => (256.0, 2048.0),
            (8 | 12, _) => (256.0, 1024.0),
            (9, _) => (256.0, 4096.0),
            (10, _) => (256.0, 8192.0),
            _ => return None,
        };
        let (per_clock, how) = match precision {
            Precision::F32 => (fma.max(tensor / 3.0), "three f16 products on tensor cores for each f32 one"),
            Precision::Tf32 => (tensor, "tensor cores, with scaled f16 in place of TF32"),
            Precision::F16 | Precision::Bf16 => (tensor, "tensor cores"),
        };
        let [sms, clock, memory_clock, bus_bits] =
            [gpu.sm_count, gpu.clock_khz, gpu.memory_clock_khz, gpu.memory_bus_bits].map(f64::from);
        let peaks = Self {
            operations_per_second: sms * clock * 1e3 * per_clock,
            bytes_per_second: 2.0 * memory_clock * 1e3 * bus_bits / 8.0,
            basis: format!(
                "The peaks follow from the device's attributes: {sms} multiprocessors at {:.2} GHz, each doing \
                 {per_clock:.0} operations a clock ({how}), and a {bus_bits}-bit bus at twice {:.2} GHz.",
                clock / 1e6,
                memory_clock / 1e6
            ),
        };
        (peaks.operations_per_second > 0.0 && peaks.bytes_per_second > 0.0).then_some(peaks)
    }

    /// A processor does not tell its rates, so they are measured.
    pub fn of_cpu(options: &Options) -> Result<Self> {
        let threads = threads(options).min(threads(&Options::new()));
        Ok(Self {
            operations_per_second: product_rate(threads)?,
            bytes_per_second: copy_rate(threads),
            basis: format!(
                "The peaks were measured on {}: wavefold's own product with a matrix that stays in cache, and a \
                 copy of {} MiB.",
                show_threads(threads),
                COPY_BYTES >> 20
            ),
        })
    }
}

const TRIES: usize = 3;
const COPY_BYTES: usize = 128 << 20;

fn product_rate(threads: usize) -> Result<f64> {
    const WIDTH: usize = 256;
    let filled = |rows| Array::from_fn([rows, WIDTH], |_| 1.0);
    let model = Model::trace(|io| {
        let (rows, matrix): (List<Tensor>, _) =
            (io.input("x", dims!["rows", WIDTH]), io.weight("w", &filled(WIDTH)));
        io.output("y", rows.map(|row| row.matmul(matrix)));
    })?;
    let (device, rows) = (Device::cpu(), 768 * threads);
    let inputs = device.upload(&Arrays::from([("x", filled(rows))]))?;
    let mut runner = model.load(&device, &Options::new().threads(threads))?;
    // Other work on the machine can only lower a measurement, so the peak is the best one.
    let ms =
        (0..TRIES).try_fold(f64::INFINITY, |best, _| runner.median_ms(&inputs).map(|ms| best.min(ms)))?;
    Ok((2 * rows * WIDTH * WIDTH) as f64 / ms * 1e3)
}

fn copy_rate(threads: usize) -> f64 {
    let (source, mut target, share) =
        (vec![1_u8; COPY_BYTES], vec![2_u8; COPY_BYTES], COPY_BYTES.div_ceil(threads));
    let mut copy = || {
        let began = Instant::now();
        thread::scope(|scope| {
            for (to, from) in target.chunks_mut(share).zip(source.chunks(share)) {
                scope.spawn(move || black_box(to).copy_from_slice(from));
            }
        });
        2.0 * COPY_BYTES as f64 / began.elapsed().as_secs_f64()
    };
    (0..TRIES).map(|_| copy()).fold(0.0, f64::max)
}
