//! What can go wrong between a compiled model and its device.

/// The result of anything that touches a device or one of its libraries.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to find, compile for or run on a device.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A library is absent, too old or cannot be loaded.
    #[error("{library} is missing or unusable ({reason}): {remedy}")]
    Missing {
        /// The library's name.
        library: &'static str,
        /// What was found instead.
        reason: String,
        /// What to install.
        remedy: String,
    },
    /// The driver works but has no such GPU.
    #[error("there is no GPU {ordinal}: the driver sees {} (check CUDA_VISIBLE_DEVICES)", show_gpus(names))]
    NoDevice {
        /// The GPU that was asked for.
        ordinal: usize,
        /// Those that there are.
        names: Vec<String>,
    },
    /// A call to the CUDA driver failed.
    #[error("the CUDA driver could not {action}: {message}")]
    Driver {
        /// What was being done.
        action: &'static str,
        /// The driver's name for the error, and its description.
        message: String,
    },
    /// A call to NVRTC, cuBLAS or cuDNN failed.
    #[error("{call} failed with status {status}")]
    Library {
        /// The function, whose prefix names the library.
        call: &'static str,
        /// The library's status code.
        status: u32,
    },
    /// An allocation did not fit on the GPU.
    #[error("the GPU has no room for {needed} more bytes ({}){}", mebibytes(*needed), show_room(*room))]
    OutOfMemory {
        /// The size of the allocation, in bytes.
        needed: usize,
        /// The free and the total bytes, if the driver tells them.
        room: Option<(usize, usize)>,
    },
    /// An allocation did not fit in main memory.
    #[error("main memory has no room for {needed} more bytes")]
    OutOfHostMemory {
        /// The size of the allocation, in bytes.
        needed: usize,
    },
    /// NVRTC rejected a kernel.
    #[error("a kernel did not compile:\n{log}")]
    Compile {
        /// The compiler's output.
        log: String,
    },
    /// The GPU cannot hold all the blocks of a launch that needs them together.
    #[error("the GPU refused to run a kernel's blocks together")]
    LaunchRefused,
    /// A block of a resident kernel gave up waiting for another.
    #[error("a kernel gave up waiting for another of its blocks, so its results are void")]
    TimedOut,
    /// A call that nothing waited for has failed since.
    #[error("an earlier call failed on the GPU, and its results are NaN: {0}")]
    Earlier(Box<Error>),
    /// The numbers given to a call were wrong: an index or a length was out of range.
    #[error("{0}")]
    InvalidInput(String),
    /// An argument was out of range or disagreed with another.
    #[error("{0}")]
    InvalidArgument(String),
}

impl From<wavefold_cpu::Error> for Error {
    fn from(error: wavefold_cpu::Error) -> Self {
        match error {
            wavefold_cpu::Error::OutOfHostMemory { needed } => Self::OutOfHostMemory { needed },
            wavefold_cpu::Error::InvalidInput(problem) => Self::InvalidInput(problem),
            wavefold_cpu::Error::InvalidArgument(problem) => Self::InvalidArgument(problem),
        }
    }
}

fn show_gpus(names: &[String]) -> String {
    let gpus = names.iter().enumerate().map(|(ordinal, name)| format!("cuda:{ordinal} ({name})"));
    if names.is_empty() { "none".into() } else { wavefold_ir::join(gpus, ", ") }
}

fn mebibytes(bytes: usize) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn show_room(room: Option<(usize, usize)>) -> String {
    room.map(|(free, total)| format!("; {} of its {} are free", mebibytes(free), mebibytes(total)))
        .unwrap_or_default()
}

/// Converts a size to the integer type of a C interface, naming it if it does not fit.
pub(crate) fn narrow<To: TryFrom<From>, From: Copy + std::fmt::Display>(
    what: &str,
    value: From,
) -> Result<To> {
    To::try_from(value).map_err(|_| Error::InvalidArgument(format!("{what} is too large: {value}")))
}
