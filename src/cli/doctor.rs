//! `wavefold doctor`: what was found, whether it works, and the command for what is missing.

use std::error::Error;
use std::fmt::Display;
use std::thread::available_parallelism;

use wavefold::models::{Kind, Stack};
use wavefold::{Device, Options, Precision};
use wavefold_cpu::Vectors;
use wavefold_runtime::cuda::{Properties, Survey};

/// The report. A missing GPU is no failure, since the CPU runs every model.
pub fn examine() -> String {
    let (survey, best) = (Survey::take(), Device::best());
    let threads = available_parallelism().map_or(1, usize::from);
    let mut lines = vec![format!("wavefold {}\n", env!("CARGO_PKG_VERSION"))];
    let cpu = try_out(&Device::cpu()).and_then(|()| {
        Ok(format!("{}, {:?} kernels, {threads} threads", std::env::consts::ARCH, Vectors::chosen()?))
    });
    lines.push(line("CPU", "failed", cpu));

    let has_driver = survey.driver.is_ok();
    lines.push(library("driver", "any GPU", survey.driver.map(|version| format!("for CUDA {version}"))));
    if has_driver && survey.gpus.is_empty() {
        lines.push(line(
            "GPU",
            "missing",
            Err("the driver sees none; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"),
        ));
    }
    for (ordinal, gpu) in survey.gpus.into_iter().enumerate() {
        lines.push(line(&format!("GPU {ordinal}"), "failed", gpu.map(|gpu| describe(&gpu))));
    }
    lines.extend([
        library("NVRTC", "any GPU", survey.nvrtc),
        library("cuBLAS", "the cublas strategies and cuDNN", survey.cublas),
        library("cuDNN", "comparisons in profiles and benchmarks", survey.cudnn),
        library("NVTX", "named ranges in Nsight", survey.nvtx),
    ]);
    let cache = match survey.cache {
        Some((folder, Ok(()))) => Ok(folder.display().to_string()),
        Some((folder, Err(error))) => Err(format!("cannot write {}: {error}", folder.display())),
        None => Err("there is no home folder".into()),
    };
    let slower = |problem| {
        format!("{problem}\nNew kernels compile in every run; set WAVEFOLD_CACHE_DIR to keep them.")
    };
    lines.push(line("cache", "failed", cache.map_err(slower)));

    lines.push(match best.fallback_reason() {
        Some(_) if !has_driver => "\nModels run on the CPU.\n".into(),
        Some(reason) => format!("\nModels run on the CPU, because {reason}.\n"),
        None => match try_out(&best) {
            Ok(()) => format!("\nModels run on {best}, where a test model gave the right result.\n"),
            Err(error) => format!("\nA test model failed on {best}: {error}\nUse `--device cpu`.\n"),
        },
    });
    lines.join("\n")
}

/// Runs a small stack, and compares it with the interpreter.
fn try_out(device: &Device) -> Result<(), Box<dyn Error>> {
    let stack = Stack::new(Kind::Lstm, 16, 2);
    let (model, inputs) = (stack.model(&stack.random_weights(1)?)?, stack.random_inputs(2, 5, 2)?);
    let outputs = model.load(device, &Options::new())?.run(&inputs)?;
    match outputs.relative_error(&model.interpret(&inputs)?) {
        error if error <= Precision::F32.tolerance() => Ok(()),
        error => Err(format!("a test model is off by {error:.1e}").into()),
    }
}

fn describe(gpu: &Properties) -> String {
    let Properties { name, compute_capability: (major, minor), sm_count, memory_bytes, .. } = gpu;
    let gibibytes = *memory_bytes as f64 / f64::from(1 << 30);
    format!("{name}, compute capability {major}.{minor}, {sm_count} multiprocessors, {gibibytes:.1} GiB")
}

fn library(name: &str, purpose: &str, found: wavefold_runtime::Result<String>) -> String {
    match found {
        Err(wavefold_runtime::Error::Missing { reason, remedy, .. }) => {
            line(name, "missing", Err(format!("needed for {purpose}; {reason}\n{remedy}")))
        }
        found => line(name, "failed", found),
    }
}

fn line(name: &str, failure: &str, outcome: Result<String, impl Display>) -> String {
    let (state, detail) =
        outcome.map_or_else(|problem| (failure, problem.to_string()), |detail| ("ok", detail));
    format!("{name:<8}{state:<9}{}", detail.trim_end().replace('\n', &format!("\n{:17}", "")))
}
