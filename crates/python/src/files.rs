//! Models from files, run on the bytes of NumPy arrays.

use std::path::PathBuf;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyDict};
use wavefold::internal::{
    ModelFile, Opened, Opening, array_from_bytes, bad_argument, check_stream, for_numpy, into_numbers,
    numpy_dtype, write_numbers,
};
use wavefold::{Array, Arrays, DType, Port};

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

    fn check_stream(&self, inputs: Vec<String>, carries: Vec<(String, String)>) -> PyResult<()> {
        check_stream(&self.0.model, &inputs, &carries).map_err(exception)
    }

    fn run<'py>(&self, py: Python<'py>, inputs: Named<PyBuffer<u8>>) -> PyResult<Named<Bound<'py, PyAny>>> {
        let inputs = arrays(py, inputs)?;
        // Once the arrays have no other owner, NumPy can take over their memory.
        let named = |all: Arrays| {
            Vec::from_iter(all.iter().map(|(name, array)| (name.to_string(), for_numpy(array))))
        };
        let outputs = named(detached(py, || self.0.runner.run(&inputs))?);
        let arrays = outputs.into_iter().map(|(name, (array, code))| {
            let shape = array.shape().to_vec();
            Ok((name, shape, code.into(), bytes_of(py, array)?))
        });
        arrays.collect()
    }
}

/// Numbers whose bytes NumPy uses where they lie. It keeps this alive meanwhile.
#[pyclass]
struct Numbers(Vec<f32>);

#[pymethods]
impl Numbers {
    #[getter]
    fn __array_interface__<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (size_of_val(&self.0[..]),))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (self.0.as_mut_ptr().expose_provenance(), false))?;
        Ok(interface)
    }
}

/// Something that NumPy sees as the little-endian bytes of an array.
fn bytes_of(py: Python, array: Array) -> PyResult<Bound<PyAny>> {
    if array.dtype() == DType::F32 && cfg!(target_endian = "little") {
        return Ok(Bound::new(py, Numbers(into_numbers(array)))?.into_any());
    }
    let size = array.shape().iter().product::<usize>() * array.dtype().bytes();
    Ok(PyByteArray::new_with(py, size, |mut bytes| Ok(write_numbers(&array, &mut bytes)?))?.into_any())
}

fn arrays(py: Python, given: Named<PyBuffer<u8>>) -> PyResult<Arrays> {
    let array = |(name, shape, code, buffer): (_, _, String, PyBuffer<u8>)| {
        let dtype = numpy_dtype(&code).map_err(bad_argument).map_err(exception)?;
        let array = if dtype == DType::F32 && cfg!(target_endian = "little") {
            let mut numbers = vec![0.0; buffer.len_bytes() / size_of::<f32>()];
            buffer.copy_to_slice(py, bytemuck::cast_slice_mut(&mut numbers))?;
            Array::new(shape, numbers)
        } else {
            array_from_bytes(shape, dtype, &buffer.to_vec(py)?)
        };
        Ok((name, array.map_err(exception)?))
    };
    given.into_iter().map(array).collect()
}
