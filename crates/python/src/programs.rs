//! Programs from their descriptions.
//!
//! `torch.export` stores descriptions in users' files. So each kind must keep its meaning, and a new form gets a new kind.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use serde_json::{Value, from_str, from_value};
use wavefold::internal::{self, Interface, bad_argument};
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Device, Options, Result};

use crate::calls::Hosted;
use crate::tensors::Torch;
use crate::{Length, cells, detached, lengths};

/// The cell; the input's width, the hidden size, the depth and any projection; whether it is bidirectional, ragged,
/// with biases and batch first; its dropout; and the names of its weights.
type StackDescription = (String, [usize; 4], [bool; 4], f32, Vec<String>);

#[pyclass(frozen)]
pub struct Program {
    interface: Arc<Interface>,
    /// All but the precision, which each call decides.
    options: Options,
}

#[pymethods]
impl Program {
    #[new]
    fn new(py: Python, description: &str) -> PyResult<Self> {
        let unreadable = |error| bad_argument(format!("a program's description is damaged: {error}"));
        detached(py, || {
            let (kind, details): (String, Value) = from_str(description).map_err(unreadable)?;
            let options = Options::new().step_by_step(details["is_step_by_step"] == true);
            let interface = match &*kind {
                "stack" => stack(from_value(details).map_err(unreadable)?),
                "graphs" => cells::interface(&from_value(details).map_err(unreadable)?),
                "cells" => cells::first_interface(from_value(details).map_err(unreadable)?),
                _ => Err(bad_argument(format!("a program of the kind `{kind}` needs a later wavefold"))),
            };
            Ok(Self { interface: Arc::new(interface?), options })
        })
    }

    fn gradient(&self, py: Python, wanted: Vec<bool>, used: Vec<bool>, is_split: bool) -> PyResult<Self> {
        let gradient = detached(py, || self.interface.gradient(&wanted, &used, is_split))?;
        Ok(Self { interface: Arc::new(gradient), options: self.options.clone() })
    }

    fn dims(&self) -> [Vec<Vec<Length>>; 2] {
        self.interface.dims().map(|arrays| arrays.into_iter().map(lengths).collect())
    }

    fn output_dtypes(&self) -> Vec<Option<String>> {
        self.interface.output_dtypes().into_iter().map(|dtype| Some(dtype?.to_string())).collect()
    }

    fn are_weights(&self) -> Vec<bool> {
        self.interface.are_weights()
    }

    fn dependencies(&self) -> Vec<Vec<usize>> {
        self.interface.dependencies()
    }

    fn zeros_can_seed(&self, wanted: Vec<bool>, used: Vec<bool>) -> bool {
        self.interface.zeros_can_seed(&wanted, &used)
    }

    fn is_split(&self, py: Python) -> bool {
        py.detach(|| self.interface.is_split())
    }

    fn saved_arrays(
        &self,
        py: Python,
        precision: &str,
        is_on_gpu: bool,
    ) -> PyResult<Vec<(usize, Vec<String>)>> {
        let arrays = detached(py, || {
            Ok(self.interface.saved_arrays(&self.options.clone().precision(precision.parse()?), is_on_gpu))
        })?;
        Ok(arrays.into_iter().map(|array| (array.bytes, array.sizes)).collect())
    }

    /// The text of every stage, by its name, for a call with these tensors.
    fn inspect<'py>(
        &self,
        torch: Bound<'py, Torch>,
        inputs: Vec<Option<Bound<'py, PyAny>>>,
        dtype: Bound<'py, PyAny>,
        precision: &str,
    ) -> PyResult<BTreeMap<String, String>> {
        let (py, torch) = (torch.py(), torch.get());
        let inputs = inputs.into_iter().map(|it| it.map(|it| Ok(torch.input(it)?.described)).transpose());
        let (inputs, dtype, gpu) = (inputs.collect::<PyResult<Vec<_>>>()?, torch.dtype(&dtype)?, torch.gpu);
        let stages = detached(py, || {
            self.interface.inspect(
                &inputs,
                dtype,
                &opened(gpu)?,
                &self.options.clone().precision(precision.parse()?),
            )
        });
        Ok(stages?.into_iter().map(|(stage, text)| (stage.to_string(), text)).collect())
    }

    fn host(&self, py: Python, torch: Py<Torch>, precision: &str) -> PyResult<Hosted> {
        let (gpu, pool) = (torch.get().gpu, torch.get().pool.clone());
        let hosted = detached(py, || {
            internal::Hosted::new(
                &self.interface,
                &opened(gpu)?,
                &self.options.clone().precision(precision.parse()?),
                pool,
            )
        });
        Ok(Hosted::new(hosted?, torch))
    }
}

fn stack((kind, sizes, flags, dropout, weights): StackDescription) -> Result<Interface> {
    let ([input, hidden, depth, projection], [is_bidirectional, is_ragged, has_biases, is_batch_first]) =
        (sizes, flags);
    let mut stack = match projection {
        0 => Stack::new(kind.parse()?, hidden, depth),
        _ => Stack::new(Kind::LstmProjected, hidden, depth).projection(projection),
    };
    if is_bidirectional {
        stack = stack.direction(Direction::Bidirectional);
    }
    if is_ragged {
        stack = stack.ragged();
    }
    Interface::of_stack(stack.input_width(input).dropout(dropout), has_biases, is_batch_first, &weights)
}

/// The GPU of this number, or else the CPU. A GPU stays open, since closing it would wait for all its work.
fn opened(gpu: Option<usize>) -> Result<Device> {
    static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let Some(index) = gpu else { return Ok(Device::cpu()) };
    Ok(match OPEN.lock().unwrap_or_else(PoisonError::into_inner).entry(index) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(none) => none.insert(Device::cuda_at(index)?).clone(),
    })
}
