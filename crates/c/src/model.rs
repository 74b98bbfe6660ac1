//! Loading a model, describing it and calling it.

use std::ffi::{c_char, c_void};

use wavefold::internal::{ModelFile, Opening, bad_argument};
use wavefold::{Result, SharedRunner};

use crate::pointers::{create, destroy, optional_text, reference, slice, store, text};
use crate::ports::{Port, Ports};
use crate::status::{Status, guarded};
use crate::tensors::{Outputs, Tensor, arrays};

/// Where the batch lies in the input and the output of a state dict, which does not record that.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// Not said, as for an ONNX graph.
    Unknown = 0,
    /// `[length, batch, width]`.
    LengthFirst = 1,
    /// `[batch, length, width]`.
    BatchFirst = 2,
}

/// How to load a model. Each field that is 0 or NULL has its default.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// "cpu", which is the default, "cuda", "cuda:N", or "auto" for a GPU if there is one.
    pub device: *const c_char,
    /// On a GPU: "f32", which is the default, "tf32", "f16" or "bf16".
    pub precision: *const c_char,
    /// On the CPU, the most threads of a call. The default is one for each core.
    pub threads: usize,
    /// For a state dict that also holds other tensors, the prefix of the recurrent module.
    pub module: *const c_char,
    /// For a state dict, a `WavefoldOrder`.
    pub order: u32,
    /// For the state dict of a plain RNN, "tanh" or "relu".
    pub nonlinearity: *const c_char,
    /// One call's inputs, which settle what the file leaves open.
    pub inputs_like: *const Tensor,
    /// How many those are.
    pub inputs_like_count: usize,
}

/// A model on a device. Any number of threads may use it at once.
pub struct Model {
    pub(crate) runner: SharedRunner,
    inputs: Ports,
    outputs: Ports,
}

/// `options` and its pointers must be NULL or valid.
unsafe fn open(file: ModelFile, options: *const Options) -> Result<Model> {
    // SAFETY: the caller's promise.
    let options = unsafe { options.as_ref() }.copied().unwrap_or_default();
    let batch_first = match options.order {
        order if order == Order::Unknown as u32 => None,
        order if order == Order::LengthFirst as u32 => Some(false),
        order if order == Order::BatchFirst as u32 => Some(true),
        order => return Err(bad_argument(format!("{order} is no WavefoldOrder"))),
    };
    // SAFETY: the caller's promise.
    let opening = unsafe {
        Opening {
            // Streams need the CPU, and a host program should not open a GPU unasked.
            device: optional_text(options.device, "device")?.or(Some("cpu")),
            precision: optional_text(options.precision, "precision")?,
            threads: options.threads,
            module: optional_text(options.module, "module")?,
            batch_first,
            nonlinearity: optional_text(options.nonlinearity, "nonlinearity")?,
            inputs_like: arrays(options.inputs_like, options.inputs_like_count, "inputs_like")?,
        }
    };
    let opened = opening.open(file)?;
    let (inputs, outputs) = (Ports::new(opened.model.inputs()), Ports::new(opened.model.outputs()));
    Ok(Model { runner: opened.runner, inputs, outputs })
}

/// Loads an ONNX graph, or the state dict of an LSTM, GRU or RNN. `options` may be NULL.
///
/// It sets `*model`, to NULL if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_model_open(
    path: *const c_char,
    options: *const Options,
    model: *mut *mut Model,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe { create(model, "model", || open(ModelFile::Path(text(path, "path")?.as_ref()), options)) }
}

/// The same from the `size` bytes that such a file holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_model_from_bytes(
    bytes: *const c_void,
    size: usize,
    options: *const Options,
    model: *mut *mut Model,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe { create(model, "model", || open(ModelFile::Bytes(slice(bytes.cast(), size, "bytes")?), options)) }
}

/// Frees a model, which may be NULL. Its streams and outputs live on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_model_free(model: *mut Model) {
    // SAFETY: the header's rule for pointers.
    unsafe { destroy(model) }
}

/// Points `*ports` to the `*count` inputs of a model. They last until it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_model_inputs(
    model: *const Model,
    ports: *mut *const Port,
    count: *mut usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe { lend(&reference(model, "model")?.inputs, ports, count) })
}

/// The same for its outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_model_outputs(
    model: *const Model,
    ports: *mut *const Port,
    count: *mut usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe { lend(&reference(model, "model")?.outputs, ports, count) })
}

/// Both pointers must be NULL or valid to write.
unsafe fn lend(all: &Ports, ports: *mut *const Port, count: *mut usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { store(ports, "ports", all.ports.as_ptr()).and(store(count, "count", all.ports.len())) }
}

/// Computes every output from `count` inputs.
///
/// It sets `*outputs`, to NULL if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_model_run(
    model: *const Model,
    inputs: *const Tensor,
    count: usize,
    outputs: *mut *mut Outputs,
) -> Status {
    let run = || {
        // SAFETY: the header's rule for pointers.
        let (model, inputs) = unsafe { (reference(model, "model")?, arrays(inputs, count, "inputs")?) };
        Ok(Outputs::new(&model.runner.run(&inputs)?))
    };
    // SAFETY: the same.
    unsafe { create(outputs, "outputs", run) }
}
