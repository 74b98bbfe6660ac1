//! A program on one device, called on PyTorch's tensors. A warm call only reads them, allocates and launches.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use wavefold::DType;
use wavefold::internal::{self, Described, Lent, Pass, Prepared};

use crate::detached;
use crate::tensors::{Allocation, Input, Torch, address};

const MOST_CALLS: usize = 1024;
/// A wait from which on a user may wonder whether something hangs.
const LONG_WAIT: Duration = Duration::from_secs(3);

type Tensors<'py> = Vec<Bound<'py, PyAny>>;

#[pyclass(frozen)]
pub struct Hosted {
    hosted: internal::Hosted,
    torch: Py<Torch>,
    calls: Mutex<HashMap<Key, Arc<Call>>>,
}

/// All that calls must have in common to share their preparation.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    pass: Pass,
    inputs: Vec<Option<Described>>,
    dtype: DType,
    threads: usize,
}

struct Call {
    prepared: Prepared,
    outputs: Vec<Allocation>,
    workspace: Option<Allocation>,
    /// For a forward pass that has room to save.
    saved: Option<Allocation>,
}

#[pymethods]
impl Hosted {
    fn was_captured(&self) -> bool {
        self.hosted.was_captured()
    }

    /// The outputs, and unless `room` is 0, the bytes that are saved: so many, or else as many as it takes.
    fn forward<'py>(
        &self,
        inputs: Vec<Option<Bound<'py, PyAny>>>,
        dtype: Bound<'py, PyAny>,
        room: Option<usize>,
    ) -> PyResult<Tensors<'py>> {
        self.run(Pass::Forward { room: room.unwrap_or(usize::MAX) }, inputs, dtype, None)
    }

    /// The gradients. `inputs` are those of the forward pass, and then the gradients of its outputs.
    fn backward<'py>(
        &self,
        inputs: Vec<Option<Bound<'py, PyAny>>>,
        dtype: Bound<'py, PyAny>,
        saved: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Tensors<'py>> {
        // A hook may have put it anywhere. What cannot be read in place is computed again.
        let saved = saved.map(|saved| self.torch.get().input(saved)).transpose()?;
        let saved = saved.filter(|saved| saved.address.is_multiple_of(size_of::<u64>() as u64));
        let room = match saved.as_ref().map(|saved| &saved.described) {
            Some(Described { dtype: DType::U8, shape, strides: None, is_aligned: true }) => {
                shape.iter().product()
            }
            _ => 0,
        };
        self.run(Pass::Backward { room }, inputs, dtype, saved.as_ref())
    }
}

impl Hosted {
    pub fn new(hosted: internal::Hosted, torch: Py<Torch>) -> Self {
        Self { hosted, torch, calls: Mutex::default() }
    }

    fn run<'py>(
        &self,
        pass: Pass,
        inputs: Vec<Option<Bound<'py, PyAny>>>,
        dtype: Bound<'py, PyAny>,
        found_saved: Option<&Input>,
    ) -> PyResult<Tensors<'py>> {
        let (py, torch) = (dtype.py(), self.torch.get());
        let inputs = inputs.into_iter().map(|input| input.map(|input| torch.input(input)).transpose());
        let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
        let described = inputs.iter().map(|input| Some(input.as_ref()?.described.clone())).collect();
        let key = Key { pass, inputs: described, dtype: torch.dtype(&dtype)?, threads: torch.threads(py)? };
        let known = self.calls().get(&key).cloned();
        let call = known.map_or_else(|| self.prepare(py, key), Ok)?;

        let allocate = |allocation| torch.allocate(py, allocation);
        let mut results = call.outputs.iter().map(allocate).collect::<PyResult<Vec<_>>>()?;
        let saved = call.saved.as_ref().map(allocate).transpose()?;
        if call.prepared.is_empty() {
            results.iter().try_for_each(|result| result.call_method0(intern!(py, "zero_")).map(drop))?;
        } else {
            // The allocator lends this memory again only to later work on the same stream.
            let workspace = call.workspace.as_ref().map(allocate).transpose()?;
            let lent = Lent {
                inputs: &Vec::from_iter(inputs.iter().map(|input| input.as_ref().map_or(0, |it| it.address))),
                outputs: &results.iter().map(address).collect::<PyResult<Vec<_>>>()?,
                workspace: workspace.as_ref().map_or(Ok(0), address)?,
                saved: saved.as_ref().map_or(Ok(found_saved.map_or(0, |it| it.address)), address)?,
            };
            let (prepared, stream) = (&call.prepared, torch.stream(py)?);
            // SAFETY: the call was prepared for tensors like these, which are held meanwhile. The package hands a backward
            // pass only what its own forward pass has saved.
            detached(py, || unsafe { prepared.run(&lent, stream) })?;
        }
        results.extend(saved);
        Ok(results)
    }

    fn prepare(&self, py: Python, key: Key) -> PyResult<Arc<Call>> {
        let (torch, began) = (self.torch.get(), Instant::now());
        let prepared = detached(py, || self.hosted.prepare(key.pass, &key.inputs, key.dtype, key.threads))?;
        explain_wait(py, began.elapsed())?;
        let bytes = |count| torch.allocation(py, &[count], DType::U8);
        let saved = match key.pass {
            Pass::Forward { room: usize::MAX } => Some(prepared.saved_bytes()),
            Pass::Forward { room: room @ 1.. } => Some(room),
            _ => None,
        };
        let outputs = prepared.outputs.iter().map(|output| torch.allocation(py, &output.shape, output.dtype));
        let call = Arc::new(Call {
            outputs: outputs.collect::<PyResult<_>>()?,
            workspace: Some(prepared.workspace_bytes()).filter(|&count| count > 0).map(bytes).transpose()?,
            saved: saved.map(bytes).transpose()?,
            prepared,
        });
        let mut calls = self.calls();
        if calls.len() >= MOST_CALLS {
            calls.clear();
        }
        calls.insert(key, call.clone());
        Ok(call)
    }

    fn calls(&self) -> MutexGuard<'_, HashMap<Key, Arc<Call>>> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Says why a call was slow, the first time that one is.
fn explain_wait(py: Python, wait: Duration) -> PyResult<()> {
    static HAS_EXPLAINED: AtomicBool = AtomicBool::new(false);
    if wait >= LONG_WAIT && !HAS_EXPLAINED.swap(true, Ordering::Relaxed) {
        let message = "wavefold took %.1f s to compile kernels for a new model or batch size. \
                       They are cached on disk, so later calls and runs are quick.";
        let logger = py.import("logging")?.call_method1("getLogger", ("wavefold",))?;
        logger.call_method1("warning", (message, wait.as_secs_f64()))?;
    }
    Ok(())
}
