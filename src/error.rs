//! Everything that can go wrong.

use std::fmt::Display;
use std::panic::Location;
use std::path::{Path, PathBuf};

use wavefold_dsl::TraceError;
use wavefold_ir::join;

/// The result of anything in wavefold that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. `Display` gives the whole message.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's code broke a rule of the language.
    #[error("{problem}\n  at {location}\n  help: {remedy}")]
    #[non_exhaustive]
    Trace {
        /// The rule, and the types that broke it.
        problem: String,
        /// The line of the model's code.
        location: &'static Location<'static>,
        /// What to do about it.
        remedy: String,
    },
    /// The arrays given to a model are not the ones it takes.
    #[error("{problem}")]
    #[non_exhaustive]
    Input {
        /// The message.
        problem: String,
    },
    /// The weights given for a model are missing or mis-shaped.
    #[error("{problem}")]
    #[non_exhaustive]
    Weights {
        /// The message.
        problem: String,
    },
    /// A name, size or setting makes no sense.
    #[error("{problem}")]
    #[non_exhaustive]
    Argument {
        /// The message.
        problem: String,
    },
    /// A device or one of its libraries is missing, or failed.
    #[error("{problem}")]
    #[non_exhaustive]
    Device {
        /// The message.
        problem: String,
    },
    /// The device or the host has no room for the model or the call.
    #[error("{problem}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The message.
        problem: String,
    },
    /// A file could not be read, understood or written.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
}

impl Error {
    pub(crate) fn input(problem: String) -> Self {
        Self::Input { problem }
    }

    pub(crate) fn weights(problem: String) -> Self {
        Self::Weights { problem }
    }

    pub(crate) fn argument(problem: String) -> Self {
        Self::Argument { problem }
    }

    pub(crate) fn device(problem: String) -> Self {
        Self::Device { problem }
    }

    pub(crate) fn out_of_memory(problem: String) -> Self {
        Self::OutOfMemory { problem }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }
}

#[doc(hidden)]
impl From<TraceError> for Error {
    fn from(TraceError { problem, location, remedy }: TraceError) -> Self {
        Self::Trace { problem, location, remedy: remedy.into() }
    }
}

#[doc(hidden)]
impl From<wavefold_runtime::Error> for Error {
    fn from(error: wavefold_runtime::Error) -> Self {
        use wavefold_runtime::Error as Cause;
        let message = error.to_string();
        match error {
            Cause::InvalidArgument(_) => Self::argument(message),
            Cause::InvalidInput(_) => Self::input(message),
            Cause::OutOfMemory { .. } | Cause::OutOfHostMemory { .. } => Self::out_of_memory(message),
            _ => Self::device(message),
        }
    }
}

#[doc(hidden)]
impl From<wavefold_cpu::Error> for Error {
    fn from(error: wavefold_cpu::Error) -> Self {
        wavefold_runtime::Error::from(error).into()
    }
}

/// The choice that prints as `name`, or an error that lists the choices.
pub(crate) fn choose<T: Copy + Display>(what: &str, name: &str, choices: &[T]) -> Result<T> {
    let found = choices.iter().copied().find(|choice| choice.to_string() == name);
    found.ok_or_else(|| {
        Error::argument(format!("unknown {what} `{name}`; choose from {}", join(choices, ", ")))
    })
}

/// Names as they appear in messages.
pub(crate) fn quoted(names: impl IntoIterator<Item: Display>) -> String {
    join(names.into_iter().map(|name| format!("`{name}`")), ", ")
}

/// The same for the names in a file, of which there may be thousands.
pub(crate) fn quoted_briefly(names: impl ExactSizeIterator<Item: Display>) -> String {
    const MOST: usize = 20;
    match names.len().saturating_sub(MOST) {
        0 => quoted(names),
        rest => format!("{} and {rest} more", quoted(names.take(MOST))),
    }
}
