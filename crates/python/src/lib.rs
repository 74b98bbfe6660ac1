//! `wavefold._native`: what the Python package needs of the compiler. `_native.pyi` describes it.

mod calls;
mod cells;
mod files;
mod programs;
mod tensors;

use std::path::PathBuf;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use wavefold::{Dim, Error, internal};

fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Device { .. } => PyRuntimeError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        // The line that it names is one of this crate's.
        Error::Trace { problem, .. } => PyValueError::new_err(problem),
        _ => PyValueError::new_err(message),
    }
}

/// Does some work while other Python threads run.
fn detached<T: Send>(py: Python, work: impl FnOnce() -> wavefold::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(exception)
}

#[derive(IntoPyObject)]
enum Length {
    Fixed(usize),
    Named(String),
}

fn lengths(dims: Vec<Dim>) -> Vec<Length> {
    let length = |dim| match dim {
        Dim::Fixed(length) => Length::Fixed(length),
        named => Length::Named(named.to_string()),
    };
    dims.into_iter().map(length).collect()
}

#[pyfunction]
fn prefer_packages(folders: Vec<PathBuf>) {
    internal::prefer_packages(folders);
}

/// Whether the environment keeps cuBLAS and cuDNN from using tf32. Python takes far longer to find that it does not.
#[pyfunction]
fn forbids_tf32() -> bool {
    std::env::var_os("NVIDIA_TF32_OVERRIDE").is_some_and(|value| value == "0")
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("IMPORTING_PROCESS", std::process::id())?;
    module.add("ALIGNMENT", internal::FOREIGN_ALIGNMENT)?;
    module.add_function(wrap_pyfunction!(prefer_packages, module)?)?;
    module.add_function(wrap_pyfunction!(forbids_tf32, module)?)?;
    module.add_class::<files::Runner>()?;
    module.add_class::<programs::Program>()?;
    module.add_class::<calls::Hosted>()?;
    module.add_class::<tensors::Torch>()
}
