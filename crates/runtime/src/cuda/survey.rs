//! What this machine has of all that a GPU needs.

use std::io;
use std::path::PathBuf;

use super::libraries::{CUBLAS, CUDNN, NVRTC, NVTX};
use super::{Gpu, Properties, cache, driver, nvrtc};
use crate::Result;

/// The state of the driver, the GPUs, the libraries and the kernel cache. Each error says what to install.
#[derive(Debug)]
pub struct Survey {
    /// The newest CUDA that the driver runs, such as `13.0`.
    pub driver: Result<String>,
    /// Each GPU that the driver shows.
    pub gpus: Vec<Result<Properties>>,
    /// NVRTC's version and file, if it compiles, and knows every GPU.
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
        let nvrtc = || {
            nvrtc::check_compiles_for(&driver::capabilities())?;
            // Its built-ins are a second file, which only compiling opens.
            nvrtc::compile("", "sm_80")?;
            let (major, minor) = nvrtc::version()?;
            Ok(format!("{major}.{minor}, {}", NVRTC.file()?))
        };
        Self {
            gpus: gpus.collect(),
            driver: count.map(|_| driver::version().map(driver::show_version).unwrap_or_default()),
            nvrtc: nvrtc(),
            cublas: CUBLAS.file(),
            cudnn: CUDNN.file(),
            nvtx: NVTX.file(),
            cache: cache::folder().map(|folder| (folder.clone(), cache::new_file(&folder).map(drop))),
        }
    }
}
