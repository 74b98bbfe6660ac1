//! Models from files, run on the bytes of NumPy arrays.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use wavefold::internal::{
    DeviceChoice, array_from_bytes, bad_argument, for_numpy, numpy_dtype, write_numbers,
};
use wavefold::{Arrays, Import, Model, Options, Port};

use crate::{Length, detached, exception, lengths};

/// The name, the shape, NumPy's code of the dtype, and the little-endian bytes of each array.
type Named<Bytes> = Vec<(String, Vec<usize>, String, Bytes)>;

#[pyclass(frozen)]
pub struct Runner {
    model: Model,
    runner: Mutex<wavefold::Runner>,
    #[pyo3(get)]
    device: String,
}

#[pymethods]
impl Runner {
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        options: (String, String, usize),
        import: (Option<String>, Option<bool>, Option<String>),
        example: Named<PyBuffer<u8>>,
    ) -> PyResult<Self> {
        let ((device, precision, threads), (module, batch_first, nonlinearity)) = (options, import);
        let example = arrays(py, example)?;
        detached(py, || {
            let choice = device.parse::<DeviceChoice>();
            let device =
                choice.map_err(|hint| bad_argument(format!("unknown device `{device}`; {hint}")))?.open()?;
            let options = Options::new().precision(precision.parse()?).threads(threads);
            let import = module.into_iter().fold(Import::new(), Import::module);
            let import = batch_first.into_iter().fold(import, Import::batch_first);
            let import = nonlinearity
                .map(|name| name.parse())
                .transpose()?
                .into_iter()
                .fold(import, Import::nonlinearity);
            let model = import.inputs_like(&example).open(path)?;
            Ok(Self { runner: Mutex::new(model.load(&device, &options)?), model, device: device.to_string() })
        })
    }

    fn ports(&self) -> [Vec<(String, Vec<Length>)>; 2] {
        let described = |port: Port| (port.name, lengths(port.dims));
        [self.model.inputs(), self.model.outputs()].map(|ports| ports.into_iter().map(described).collect())
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Named<PyBuffer<u8>>,
    ) -> PyResult<Named<Bound<'py, PyByteArray>>> {
        let inputs = arrays(py, inputs)?;
        let outputs =
            detached(py, || self.runner.lock().unwrap_or_else(PoisonError::into_inner).run(&inputs))?;
        let copies = outputs.iter().map(|(name, array)| {
            let (array, code) = for_numpy(array);
            let size = array.shape().iter().product::<usize>() * array.dtype().bytes();
            let bytes = PyByteArray::new_with(py, size, |mut bytes| Ok(write_numbers(&array, &mut bytes)?))?;
            Ok((name.into(), array.shape().into(), code.into(), bytes))
        });
        copies.collect()
    }
}

fn arrays(py: Python, given: Named<PyBuffer<u8>>) -> PyResult<Arrays> {
    let array = |(name, shape, code, buffer): (_, _, String, PyBuffer<u8>)| {
        let dtype = numpy_dtype(&code).map_err(bad_argument).map_err(exception)?;
        Ok((name, array_from_bytes(shape, dtype, &buffer.to_vec(py)?).map_err(exception)?))
    };
    given.into_iter().map(array).collect()
}
