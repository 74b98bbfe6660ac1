//! Running and timing one problem with one method.

use std::rc::Rc;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use cudarc::cudnn::sys::cudnnForwardMode_t as ForwardMode;
use cudarc::cudnn::sys::cudnnWgradMode_t::CUDNN_WGRAD_MODE_ADD;

use super::api::Handle;
use super::backward::Backward;
use super::descriptors::{Network, Sequence, Tensor};
use super::packing::{Packing, unpack};
use super::uploaded::{Arrays, Uploaded};
use super::{Data, Gradients, Mode, Outputs, Problem, buffers};
use crate::cuda::{Gpu, Graph, Memory};
use crate::{Error, Result};

/// Two persistent kernels that each hold part of the GPU could wait for the rest for ever.
static FIRST_RUN: Mutex<()> = Mutex::new(());

/// A problem on the GPU that cuDNN has accepted and run.
pub struct Rnn {
    // Memory comes first: dropping it waits for the work that may be using the network's kernel.
    arrays: Arrays,
    workspace: Memory,
    /// What the forward pass of a training step leaves for the backward pass; otherwise empty.
    reserve: Memory,
    input_shape: Sequence,
    output_shape: Sequence,
    state_shape: Tensor,
    packing: Packing,
    hidden: usize,
    input_width: usize,
    output_width: usize,
    network: Rc<Network>,
    handle: Rc<Handle>,
}

impl Rnn {
    /// Sets up a validated problem and runs it, since some refusals come only then.
    pub(super) fn new(
        handle: &Rc<Handle>,
        network: Rc<Network>,
        problem: &Problem,
        data: Data,
        uploaded: &mut Uploaded,
    ) -> Result<Self> {
        let (api, gpu) = (handle.api, &handle.gpu);
        let (hidden, output_width) = (problem.hidden, problem.directions() * problem.hidden);
        let packing = Packing::of(problem);
        let input_shape = Sequence::packed(api, data, &packing.lengths, problem.input_width)?;
        let (mut work_bytes, mut reserve_bytes) = (0, 0);
        // SAFETY: the handle and the descriptors are alive.
        unsafe {
            api.cudnnGetRNNTempSpaceSizes(
                handle.raw.get(),
                network.get(),
                forward_mode(problem.cotangents.is_some()),
                input_shape.get(),
                &mut work_bytes,
                &mut reserve_bytes,
            )
        }?;
        let rnn = Self {
            arrays: uploaded.suiting(handle, &network, problem, data)?,
            // Never empty, so that its address is not null.
            workspace: gpu.alloc(work_bytes.max(16))?,
            reserve: gpu.alloc(if problem.cotangents.is_some() { reserve_bytes } else { 0 })?,
            input_shape,
            output_shape: Sequence::packed(api, data, &packing.lengths, output_width)?,
            state_shape: Tensor::state(api, problem, data)?,
            packing,
            hidden,
            input_width: problem.input_width,
            output_width,
            network,
            handle: handle.clone(),
        };
        rnn.poison_outputs()?;
        let _alone = FIRST_RUN.lock().unwrap_or_else(PoisonError::into_inner);
        rnn.run()?;
        gpu.synchronize()?;
        Ok(rnn)
    }

    /// The results of the latest run, in whichever mode that was.
    pub fn outputs(&self) -> Result<Outputs> {
        Ok(Outputs {
            output: unpack(&self.read(&self.arrays.output)?, self.output_width, self.packing.steps()),
            h_n: unpack(&self.read(&self.arrays.h_n)?, self.hidden, self.packing.states()),
            c_n: unpack(&self.read(&self.arrays.c_n)?, self.hidden, self.packing.states()),
        })
    }

    /// The gradients of the latest run, if the problem is a training step.
    pub fn gradients(&self) -> Result<Option<Gradients>> {
        let Some(gradient) = &self.arrays.backward else { return Ok(None) };
        Ok(Some(Gradients {
            input: unpack(&self.read(&gradient.input)?, self.input_width, self.packing.steps()),
            h_0: unpack(&self.read(&gradient.h_0)?, self.hidden, self.packing.states()),
            c_0: unpack(&self.read(&gradient.c_0)?, self.hidden, self.packing.states()),
            layers: self.arrays.weights.scatter(&self.read(&gradient.weights)?),
        }))
    }

    /// The memory that cuDNN asked for to work in.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    /// The memory that it asked for to keep values from the forward pass for the backward pass.
    pub fn reserve_bytes(&self) -> usize {
        self.reserve.bytes()
    }

    /// The median milliseconds of `calls` calls, each of which runs all `parts` in turn.
    /// A graph holds one call; `None` means that it cannot be captured. The parts must share one [`Cudnn`](super::Cudnn).
    pub fn median_ms(parts: &[&Self], calls: usize, mode: Mode, budget: Duration) -> Result<Option<f64>> {
        let gpu = match parts {
            [first, rest @ ..] if rest.iter().all(|part| Rc::ptr_eq(&part.handle, &first.handle)) => {
                &first.handle.gpu
            }
            _ => return Err(Error::InvalidArgument("timing needs one or more parts on one stream".into())),
        };
        let call = || parts.iter().try_for_each(|part| part.run());
        match mode {
            Mode::Eager => gpu.median_ms(budget, || (0..calls).try_for_each(|_| call())).map(Some),
            Mode::Graph => {
                let Some(graph) = capture(gpu, call)? else { return Ok(None) };
                parts.iter().try_for_each(|part| part.poison_outputs())?;
                gpu.median_ms(budget, || (0..calls).try_for_each(|_| gpu.replay(&graph))).map(Some)
            }
        }
    }

    /// Whether a call takes more than `ms` even as a graph, which spares it the cost of its launches.
    pub fn is_slower_than(&self, ms: f64) -> Result<bool> {
        let gpu = &self.handle.gpu;
        let Some(graph) = capture(gpu, || self.run())? else { return Ok(false) };
        let (start, end) = (gpu.event()?, gpu.event()?);
        let is_slower = || -> Result<bool> {
            gpu.record(&start)?;
            gpu.replay(&graph)?;
            gpu.record(&end)?;
            Ok(end.ms_since(&start)? > ms)
        };
        // The first replay may be slow only because it loads the graph.
        Ok(is_slower()? && is_slower()?)
    }

    /// Fills the results with NaN, so that an earlier run's cannot pass for the next one's.
    fn poison_outputs(&self) -> Result<()> {
        [&self.arrays.output, &self.arrays.h_n, &self.arrays.c_n]
            .into_iter()
            .chain(self.arrays.backward.iter().flat_map(Backward::results))
            .try_for_each(|memory| self.handle.gpu.fill(memory, 0xff))
    }

    fn read(&self, memory: &Memory) -> Result<Vec<f32>> {
        buffers::download(&self.handle.gpu, self.arrays.data, memory)
    }

    fn run(&self) -> Result<()> {
        self.forward()?;
        let Some(gradient) = &self.arrays.backward else { return Ok(()) };
        // The weights' pass reads what this one writes to the reserve.
        self.backward_data(gradient)?;
        // cuDNN can only add to the weights' gradient.
        self.handle.gpu.fill(&gradient.weights, 0)?;
        self.backward_weights(gradient)
    }

    fn forward(&self) -> Result<()> {
        // SAFETY: `self` owns every descriptor and buffer, each of the size that its descriptor states.
        self.handle.gpu.on_stream(|_| unsafe {
            self.handle.api.cudnnRNNForward(
                self.handle.raw.get(),
                self.network.get(),
                forward_mode(self.arrays.backward.is_some()),
                self.arrays.lengths.address() as _,
                self.input_shape.get(),
                self.arrays.input.address() as _,
                self.output_shape.get(),
                self.arrays.output.address() as _,
                self.state_shape.get(),
                self.arrays.h_0.address() as _,
                self.arrays.h_n.address() as _,
                self.state_shape.get(),
                self.arrays.c_0.address() as _,
                self.arrays.c_n.address() as _,
                self.arrays.weights.space.bytes(),
                self.arrays.weights.space.address() as _,
                self.workspace.bytes(),
                self.workspace.address() as _,
                self.reserve.bytes(),
                self.reserve.address() as _,
            )
        })
    }

    fn backward_data(&self, gradient: &Backward) -> Result<()> {
        // SAFETY: as in `forward`, and each gradient has the size of its array.
        self.handle.gpu.on_stream(|_| unsafe {
            self.handle.api.cudnnRNNBackwardData_v8(
                self.handle.raw.get(),
                self.network.get(),
                self.arrays.lengths.address() as _,
                self.output_shape.get(),
                self.arrays.output.address() as _,
                gradient.output.address() as _,
                self.input_shape.get(),
                gradient.input.address() as _,
                self.state_shape.get(),
                self.arrays.h_0.address() as _,
                gradient.h_n.address() as _,
                gradient.h_0.address() as _,
                self.state_shape.get(),
                self.arrays.c_0.address() as _,
                gradient.c_n.address() as _,
                gradient.c_0.address() as _,
                self.arrays.weights.space.bytes(),
                self.arrays.weights.space.address() as _,
                self.workspace.bytes(),
                self.workspace.address() as _,
                self.reserve.bytes(),
                self.reserve.address() as _,
            )
        })
    }

    fn backward_weights(&self, gradient: &Backward) -> Result<()> {
        // SAFETY: as in `backward_data`.
        self.handle.gpu.on_stream(|_| unsafe {
            self.handle.api.cudnnRNNBackwardWeights_v8(
                self.handle.raw.get(),
                self.network.get(),
                CUDNN_WGRAD_MODE_ADD,
                self.arrays.lengths.address() as _,
                self.input_shape.get(),
                self.arrays.input.address() as _,
                self.state_shape.get(),
                self.arrays.h_0.address() as _,
                self.output_shape.get(),
                self.arrays.output.address() as _,
                gradient.weights.bytes(),
                gradient.weights.address() as _,
                self.workspace.bytes(),
                self.workspace.address() as _,
                self.reserve.bytes(),
                self.reserve.address() as _,
            )
        })
    }
}

/// `None` if cuDNN's calls cannot be captured.
fn capture(gpu: &Gpu, call: impl FnOnce() -> Result<()>) -> Result<Option<Graph>> {
    match gpu.capture(call) {
        Err(Error::Library { .. } | Error::Driver { .. }) => gpu.synchronize().map(|()| None),
        other => other.map(Some),
    }
}

fn forward_mode(is_training: bool) -> ForwardMode {
    if is_training { ForwardMode::CUDNN_FWD_MODE_TRAINING } else { ForwardMode::CUDNN_FWD_MODE_INFERENCE }
}
