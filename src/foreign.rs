//! A model as another framework sees it: a list of arrays in, weights among them, and a list of arrays out.

use std::sync::{Arc, Mutex, PoisonError};

use wavefold_ir::program::{InputId, OutputId, ValueId, smooth_inputs};
use wavefold_ir::{DType, Extent, Sizes};
use wavefold_runtime::foreign::{CpuHost, Piece, Signature};
use wavefold_runtime::gpu::{GpuCall, GpuHost};

use crate::model::{GRADIENT_SUFFIX, extents};
use crate::models::{Layout, Stack};
use crate::{Array, Arrays, Device, Dim, Error, Gradient, Model, Options, Result, pipeline};

/// A foreign array, as the part that it is of one of a model's.
#[derive(Clone, Debug)]
pub struct Part {
    /// The name of the model's array.
    pub array: String,
    /// Its index in the first dimension there, unless it is the whole.
    pub layer: Option<usize>,
    /// Whether it is a matrix that the model holds transposed.
    pub is_transposed: bool,
    /// The dtype of an output that has its own, whatever the caller asks of the others.
    pub dtype: Option<DType>,
}

/// A model with the order of its foreign arrays. The values of its own weights are never used.
pub struct Interface {
    model: Model,
    inputs: Vec<(InputId, Part)>,
    outputs: Vec<(OutputId, Part)>,
}

/// An interface on a device.
pub struct Hosted {
    interface: Arc<Interface>,
    host: Host,
}

enum Host {
    Cpu(Arc<Mutex<CpuHost>>),
    Gpu(Arc<GpuHost>),
}

/// Makes any number of calls with the same shapes and dtypes.
pub struct Prepared(Work);

enum Work {
    Cpu { host: Arc<Mutex<CpuHost>>, signature: Signature, threads: usize },
    Gpu { host: Arc<GpuHost>, call: GpuCall },
}

impl Part {
    /// One of the model's arrays as it is.
    pub fn whole(array: &str) -> Self {
        Self { array: array.into(), layer: None, is_transposed: false, dtype: None }
    }

    fn gradient(&self) -> Self {
        Self { array: format!("{}{GRADIENT_SUFFIX}", self.array), dtype: None, ..self.clone() }
    }
}

impl Interface {
    /// No two parts may overlap.
    pub fn new(model: Model, inputs: Vec<Part>, outputs: Vec<Part>) -> Result<Self> {
        fn identify<'a, I>(
            part: Part,
            mut known: impl Iterator<Item = (I, &'a String)>,
        ) -> Result<(I, Part)> {
            let found = known.find(|(_, name)| **name == part.array);
            Ok((found.ok_or_else(|| Error::argument(format!("unknown array `{}`", part.array)))?.0, part))
        }
        let program = model.program();
        let inputs = inputs
            .into_iter()
            .map(|part| identify(part, program.inputs.iter().map(|(id, it)| (id, &it.name))));
        let outputs = outputs
            .into_iter()
            .map(|part| identify(part, program.outputs.iter().map(|(id, it)| (id, &it.name))));
        Ok(Self { inputs: inputs.collect::<Result<_>>()?, outputs: outputs.collect::<Result<_>>()?, model })
    }

    /// A stack that takes its [`inputs`](Model::inputs) and then these weights, as PyTorch names and holds them.
    pub fn of_stack(
        stack: Stack,
        has_biases: bool,
        is_batch_first: bool,
        weights: &[String],
    ) -> Result<Self> {
        let stack = stack.biases(has_biases).layout(if is_batch_first {
            Layout::BatchFirst
        } else {
            Layout::TimeFirst
        });
        let zeros = stack.parameters()?.into_iter().map(|(name, it)| Ok((name, Array::try_zeros(it.shape)?)));
        let model = stack.model(&zeros.collect::<Result<Arrays>>()?)?;
        let held = model.weights();
        let mut inputs = Vec::from_iter(model.inputs().iter().map(|port| Part::whole(&port.name)));
        for name in weights {
            let found =
                model.keys().iter().find_map(|it| Some((it, it.keys.iter().position(|key| key == name)?)));
            let (keys, layer) = found.ok_or_else(|| Error::weights(format!("unknown weight `{name}`")))?;
            inputs.push(Part {
                array: keys.weight.clone(),
                layer: keys.is_stacked.then_some(layer),
                is_transposed: held[&*keys.weight].shape().len() == 2 + usize::from(keys.is_stacked),
                dtype: None,
            });
        }
        let outputs = model.outputs().iter().map(|port| Part::whole(&port.name)).collect();
        Self::new(model, inputs, outputs)
    }

    /// What takes these inputs and then the gradients of the outputs `used`, and returns those of the inputs `wanted`.
    pub fn gradient(&self, wanted: &[bool], used: &[bool]) -> Result<Self> {
        let wanted =
            Vec::from_iter(self.inputs.iter().zip(wanted).filter_map(|(input, is)| is.then_some(input)));
        let names = |are_weights: bool| {
            let alike = wanted.iter().filter(move |(id, _)| self.model.weight(*id).is_some() == are_weights);
            alike.map(|(_, part)| &part.array)
        };
        let seeds = self.outputs.iter().zip(used).filter_map(|((_, part), is)| is.then_some(part));
        let gradient = Gradient::of_outputs(seeds.clone().map(|part| &part.array))
            .inputs(names(false))
            .weights(names(true));
        let inputs = self.inputs.iter().map(|(_, part)| part.clone()).chain(seeds.map(Part::gradient));
        Self::new(
            self.model.gradient(&gradient)?,
            inputs.collect(),
            wanted.iter().map(|(_, part)| part.gradient()).collect(),
        )
    }

    /// The dimensions of each foreign input, and then of each output.
    pub fn dims(&self) -> [Vec<Vec<Dim>>; 2] {
        let program = self.model.program();
        let dims = |value, part| {
            let dims = self.extents(value, part).into_iter().map(|extent| match extent {
                Extent::Fixed(length) => Dim::Fixed(length),
                Extent::Named(size) => Dim::Named(program.sizes[size].clone()),
            });
            dims.collect()
        };
        [
            self.inputs.iter().map(|(id, part)| dims(program.inputs[*id].value, part)).collect(),
            self.outputs.iter().map(|(id, part)| dims(program.outputs[*id].value, part)).collect(),
        ]
    }

    /// The dtype of each output that has its own.
    pub fn output_dtypes(&self) -> Vec<Option<DType>> {
        self.outputs.iter().map(|(_, part)| part.dtype).collect()
    }

    /// Whether each input is a weight.
    pub fn are_weights(&self) -> Vec<bool> {
        self.inputs.iter().map(|(id, _)| self.model.program().inputs[*id].is_weight).collect()
    }

    /// For each output, the positions of the inputs that it changes smoothly with.
    pub fn dependencies(&self) -> Vec<Vec<usize>> {
        let of_arrays = smooth_inputs(self.model.program());
        let of_output = |(output, part): &(OutputId, Part)| {
            let is_float = part.dtype.is_none_or(DType::is_float);
            let is_source = |&at: &usize| is_float && of_arrays[*output].contains(&self.inputs[at].0);
            (0..self.inputs.len()).filter(is_source).collect()
        };
        self.outputs.iter().map(of_output).collect()
    }

    /// Schedules the model. Kernels are compiled by [`Hosted::prepare`].
    pub fn host(self: &Arc<Self>, device: &Device, options: &Options) -> Result<Hosted> {
        let (model, schedule) = (&self.model, self.model.schedule().clone());
        let host = match device.gpu().zip(device.target()) {
            Some((gpu, target)) => {
                let request = pipeline::request(model, options, target.clone());
                Host::Gpu(Arc::new(GpuHost::new(gpu, schedule, &|input| model.weight_data(input), request)?))
            }
            None => {
                Host::Cpu(Arc::new(Mutex::new(CpuHost::new(Arc::new(model.program().clone()), schedule))))
            }
        };
        Ok(Hosted { interface: self.clone(), host })
    }

    /// Those of the foreign array.
    fn extents(&self, value: ValueId, part: &Part) -> Vec<Extent> {
        let mut extents =
            Vec::from_iter(extents(self.model.program().ty(value)).skip(part.layer.iter().len()));
        if part.is_transposed {
            extents.reverse();
        }
        extents
    }

    fn shape(&self, value: ValueId, part: &Part, sizes: &Sizes) -> Vec<usize> {
        self.extents(value, part).into_iter().map(|extent| extent.get(sizes)).collect()
    }

    fn signature(&self, inputs: &[Option<(Vec<usize>, DType)>], outputs: &[DType]) -> Result<Signature> {
        let program = self.model.program();
        if (inputs.len(), outputs.len()) != (self.inputs.len(), self.outputs.len()) {
            let (inputs, outputs) = (self.inputs.len(), self.outputs.len());
            return Err(Error::input(format!("the model takes {inputs} arrays and returns {outputs}")));
        }
        let mut sizes = program.sizes.map(|_| 0);
        for ((id, part), given) in self.inputs.iter().zip(inputs).rev() {
            let lengths = given.iter().flat_map(|(shape, _)| shape);
            for (extent, &length) in self.extents(program.inputs[*id].value, part).into_iter().zip(lengths) {
                if let Extent::Named(size) = extent {
                    sizes[size] = length;
                }
            }
        }
        let sizes = self.model.complete_sizes(sizes)?;
        let inputs = self.inputs.iter().zip(inputs).map(|((id, part), given)| {
            let Some((shape, dtype)) = given else { return Ok(None) };
            let wanted = self.shape(program.inputs[*id].value, part, &sizes);
            if *shape != wanted {
                let layer = part.layer.map(|layer| format!(" of layer {layer}")).unwrap_or_default();
                return Err(Error::input(format!(
                    "`{}`{layer} has shape {shape:?}, but must be {wanted:?}",
                    part.array
                )));
            }
            Ok(Some(piece(*id, part, shape, *dtype, program.ty(program.inputs[*id].value).dtype)))
        });
        let outputs = self.outputs.iter().zip(outputs).map(|((id, part), dtype)| {
            let value = program.outputs[*id].value;
            piece(*id, part, &self.shape(value, part, &sizes), *dtype, program.ty(value).dtype)
        });
        Ok(Signature { inputs: inputs.collect::<Result<_>>()?, outputs: outputs.collect(), sizes })
    }
}

fn piece<Id>(array: Id, part: &Part, shape: &[usize], dtype: DType, model_dtype: DType) -> Piece<Id> {
    let elements: usize = shape.iter().product();
    let shape = match *shape {
        [columns, rows] if part.is_transposed => [rows, columns],
        _ => [1, elements],
    };
    Piece {
        array,
        start: part.layer.unwrap_or(0) * elements,
        shape,
        is_transposed: part.is_transposed,
        dtype,
        model_dtype,
    }
}

impl Hosted {
    /// Checks the shape of each input, of which an absent one is zeros, and compiles if need be. No size may be 0.
    pub fn prepare(
        &self,
        inputs: &[Option<(Vec<usize>, DType)>],
        outputs: &[DType],
        threads: usize,
    ) -> Result<Prepared> {
        let signature = self.interface.signature(inputs, outputs)?;
        Ok(Prepared(match &self.host {
            Host::Cpu(host) => Work::Cpu { host: host.clone(), signature, threads: threads.max(1) },
            Host::Gpu(host) => Work::Gpu { host: host.clone(), call: host.prepare(signature)? },
        }))
    }
}

impl Prepared {
    /// The memory that each call borrows on a GPU.
    pub fn workspace_bytes(&self) -> usize {
        if let Work::Gpu { call, .. } = &self.0 { call.workspace_bytes() } else { 0 }
    }

    /// Runs a call on the CPU, or queues one on a GPU's `stream`.
    ///
    /// # Safety
    ///
    /// Each address must be a dense array on the device, as it was described, and `workspace` must be as large as this
    /// says. They must last, and no other code may write to them, until the call has run. Outputs overlap nothing.
    pub unsafe fn run(&self, inputs: &[u64], outputs: &[u64], workspace: u64, stream: u64) -> Result<()> {
        // SAFETY: the caller vouches for all that the hosts ask.
        Ok(unsafe {
            match &self.0 {
                Work::Cpu { host, signature, threads } => host
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .run(signature, inputs, outputs, *threads),
                Work::Gpu { host, call } => host.enqueue(call, inputs, outputs, workspace, stream),
            }
        }?)
    }
}
