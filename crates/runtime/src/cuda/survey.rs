//! What this machine has of all that a GPU needs.

use std::io;
use std::path::PathBuf;

use super::libraries::{CUBLAS, CUDNN, NVRTC, NVTX, Package};
use super::{Gpu, Properties, cache, driver, nvrtc};
use crate::Result;

/// The state of the driver, the GPUs, the libraries and the kernel cache. Each error says what to install.
#[derive(Debug)]
pub struct Survey {
    /// The newest CUDA that the driver runs, such as `13.0`.
    pub driver: Result<String>,
    /// Each GPU that the driver shows.
    pub gpus: Vec<Result<Properties>>,
    /// NVRTC's version and file, once it has compiled something.
    pub nvrtc: Result<String>,
    /// The file of cuBLAS.
    pub cublas: Result<String>,
    /// The file of cuDNN.
    pub cudnn: Result<String>,
    /// The file of NVTX.
    pub nvtx: Result<String>,
    /// The cache's folder, and whether it can be written.
    pub cache: Option<(PathBuf, io::Result<()>)>,
}

impl Survey {
    /// Loads every library and opens every GPU.
    pub fn take() -> Self {
        let count = driver::device_count();
        let gpus =
            (0..*count.as_ref().unwrap_or(&0)).map(|ordinal| Ok(Gpu::open(ordinal)?.properties().clone()));
        let file = |package: &Package| package.load().map(|_| package.loaded_file());
        // Its built-ins are a second file, which only compiling opens.
        let nvrtc = nvrtc::compile("", "sm_80").and_then(|_| nvrtc::version());
        Self {
            gpus: gpus.collect(),
            driver: count.map(|_| driver::version().map(driver::show_version).unwrap_or_default()),
            nvrtc: nvrtc.map(|(major, minor)| format!("{major}.{minor}, {}", NVRTC.loaded_file())),
            cublas: file(&CUBLAS),
            cudnn: file(&CUDNN),
            nvtx: file(&NVTX),
            cache: cache::folder().map(|folder| (folder.clone(), cache::new_file(&folder).map(drop))),
        }
    }
}
