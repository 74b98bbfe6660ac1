//! Reads and allocates PyTorch's tensors, by way of their Python attributes, so that no version of it is linked.

use std::mem::transmute;
use std::num::NonZeroUsize;
use std::ptr::with_exposed_provenance;

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use wavefold::DType;
use wavefold::internal::{Described, FOREIGN_ALIGNMENT, OpenMp, Parallel, Strided, ThreadPool};

/// PyTorch, for one device.
#[pyclass(frozen)]
pub struct Torch {
    pub gpu: Option<usize>,
    pub pool: ThreadPool,
    device: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
    empty: Py<PyAny>,
    threads: Py<PyAny>,
    /// From a GPU's index to the handle of its current stream.
    stream: Py<PyAny>,
}

/// An input of a call.
pub struct Input<'py> {
    pub described: Described,
    pub address: u64,
    /// It owns the memory, which is a copy if the tensor could not be read where it lay.
    _tensor: Bound<'py, PyAny>,
}

/// The arguments with which `torch.empty` makes one tensor.
pub struct Allocation {
    shape: Py<PyTuple>,
    options: Py<PyDict>,
}

#[pymethods]
impl Torch {
    /// `parallel` is the address of `GOMP_parallel` in PyTorch's OpenMP, if calls are to run on its threads.
    #[new]
    fn new(
        device: Bound<PyAny>,
        dtypes: Bound<PyDict>,
        stream: Py<PyAny>,
        parallel: Option<NonZeroUsize>,
    ) -> PyResult<Self> {
        // SAFETY: the package gives only that function, of a library that is never unloaded.
        let openmp = parallel.map(|address| unsafe {
            OpenMp::new(transmute::<*const (), Parallel>(with_exposed_provenance(address.get())))
        });
        let torch = device.py().import("torch")?;
        let parse =
            |name: String| name.parse().map_err(|_| PyValueError::new_err(format!("unknown dtype `{name}`")));
        let dtypes = dtypes.iter().map(|(dtype, name)| Ok((dtype.unbind(), parse(name.extract()?)?)));
        let is_gpu = device.getattr("type")?.eq("cuda")?;
        Ok(Self {
            gpu: if is_gpu { Some(device.getattr("index")?.extract()?) } else { None },
            pool: openmp.map(ThreadPool::borrowing).unwrap_or_default(),
            device: device.unbind(),
            dtypes: dtypes.collect::<PyResult<_>>()?,
            empty: torch.getattr("empty")?.unbind(),
            threads: torch.getattr("get_num_threads")?.unbind(),
            stream,
        })
    }
}

impl Torch {
    pub fn dtype(&self, dtype: &Bound<PyAny>) -> PyResult<DType> {
        let known = self.dtypes.iter().find(|(other, _)| dtype.is(other)).map(|&(_, dtype)| dtype);
        known.ok_or_else(|| PyTypeError::new_err(format!("wavefold cannot take a tensor of {dtype}")))
    }

    /// Those that a call may use on the CPU, and 0 for a GPU.
    pub fn threads(&self, py: Python) -> PyResult<usize> {
        if self.gpu.is_some() { Ok(0) } else { self.threads.bind(py).call0()?.extract() }
    }

    /// The current one of a GPU, and 0 for the CPU.
    pub fn stream(&self, py: Python) -> PyResult<u64> {
        self.gpu.map_or(Ok(0), |index| self.stream.bind(py).call1((index,))?.extract())
    }

    pub fn input<'py>(&self, mut tensor: Bound<'py, PyAny>) -> PyResult<Input<'py>> {
        let py = tensor.py();
        let (own, device) = (self.device.bind(py), tensor.getattr(intern!(py, "device"))?);
        if device.ne(own)? {
            let problem = format!("the input is on {own}, but a state or weight is on {device}");
            return Err(PyRuntimeError::new_err(problem));
        }
        let dtype = self.dtype(&tensor.getattr(intern!(py, "dtype"))?)?;
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            tensor = tensor.call_method0(intern!(py, "resolve_neg"))?;
        }
        let (shape, mut strides) = (numbers(tensor.getattr(intern!(py, "shape"))?)?, None);
        if !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            let own = numbers(tensor.call_method0(intern!(py, "stride"))?)?;
            if self.gpu.is_some() && Strided::new(shape.iter().copied().zip(own.iter().copied())).is_some() {
                strides = Some(own);
            } else {
                tensor = tensor.call_method0(intern!(py, "contiguous"))?;
            }
        }
        let address = address(&tensor)?;
        if address == 0 && !shape.contains(&0) {
            return Err(PyValueError::new_err(
                "a tensor has no memory of its own; give wavefold plain tensors",
            ));
        }
        let is_aligned = self.gpu.is_none() || address.is_multiple_of(FOREIGN_ALIGNMENT as u64);
        Ok(Input { described: Described { dtype, shape, strides, is_aligned }, address, _tensor: tensor })
    }

    pub fn allocation(&self, py: Python, shape: &[usize], dtype: DType) -> PyResult<Allocation> {
        let options = PyDict::new(py);
        let known = self.dtypes.iter().find(|&&(_, other)| other == dtype).map(|(dtype, _)| dtype);
        options.set_item(intern!(py, "dtype"), known.expect("PyTorch has every dtype"))?;
        options.set_item(intern!(py, "device"), &self.device)?;
        let shape = PyTuple::new(py, [PyTuple::new(py, shape)?])?.unbind();
        Ok(Allocation { shape, options: options.unbind() })
    }

    pub fn allocate<'py>(&self, py: Python<'py>, allocation: &Allocation) -> PyResult<Bound<'py, PyAny>> {
        self.empty.bind(py).call(allocation.shape.bind(py), Some(allocation.options.bind(py)))
    }
}

pub fn address(tensor: &Bound<PyAny>) -> PyResult<u64> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

fn numbers(tuple: Bound<PyAny>) -> PyResult<Vec<usize>> {
    tuple.cast::<PyTuple>()?.iter().map(|number| number.extract()).collect()
}
