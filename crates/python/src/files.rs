//! Models from files, run on the bytes of NumPy arrays.

use std::path::PathBuf;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use wavefold::internal::{
    ModelFile, Opened, Opening, array_from_bytes, bad_argument, for_numpy, numpy_dtype, write_numbers,
};
use wavefold::{Arrays, Port};

use crate::{Length, detached, exception, lengths};

/// The name, the shape, NumPy's code of the dtype, and the little-endian bytes of each array.
type Named<Bytes> = Vec<(String, Vec<usize>, String, Bytes)>;

/// The shape of a model's input or output, and whether a call may leave it out.
type Described = (String, Vec<Length>, bool);

#[derive(FromPyObject)]
enum File {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

#[pyclass(frozen)]
pub struct Runner(Opened);

#[pymethods]
impl Runner {
    #[new]
    fn new(
        py: Python,
        file: File,
        options: (String, String, usize),
        import: (Option<String>, Option<bool>, Option<String>),
        example: Named<PyBuffer<u8>>,
    ) -> PyResult<Self> {
        let ((device, precision, threads), (module, batch_first, nonlinearity)) = (options, import);
        let opening = Opening {
            device: Some(&device),
            precision: Some(&precision),
            threads,
            module: module.as_deref(),
            batch_first,
            nonlinearity: nonlinearity.as_deref(),
            inputs_like: arrays(py, example)?,
        };
        let file = match &file {
            File::Bytes(bytes) => ModelFile::Bytes(bytes),
            File::Path(path) => ModelFile::Path(path),
        };
        detached(py, || opening.open(file).map(Self))
    }

    #[getter]
    fn device(&self) -> String {
        self.0.device.to_string()
    }

    fn ports(&self) -> [Vec<Described>; 2] {
        let described = |port: Port| (port.name, lengths(port.dims), port.is_optional);
        [self.0.model.inputs(), self.0.model.outputs()]
            .map(|ports| ports.into_iter().map(described).collect())
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Named<PyBuffer<u8>>,
    ) -> PyResult<Named<Bound<'py, PyByteArray>>> {
        let inputs = arrays(py, inputs)?;
        let outputs = detached(py, || self.0.runner.run(&inputs))?;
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
