//! A model as another framework sees it: a list of arrays in, weights among them, and a list of arrays out.

mod checkpoints;
mod hosted;
mod inspect;
mod saved;

use wavefold_ir::program::{InputId, OutputId, Program, Split, ValueId, smooth_inputs, zeros_can_seed};
use wavefold_ir::{DType, Extent};

use self::checkpoints::Checkpoints;
pub use self::hosted::{Described, Hosted, Prepared};
pub use self::saved::SavedArray;
use crate::model::{GRADIENT_SUFFIX, extents};
use crate::models::{Layout, Stack};
use crate::{Array, Arrays, Dim, Error, Gradient, Model, Result};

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
    backward: Backward,
    /// For a gradient that saves a large state.
    checkpoints: Option<Checkpoints>,
}

/// The last inputs and outputs of a gradient, each as the position of the array that it is the gradient of.
#[derive(Clone, Default)]
struct Backward {
    seeded: Vec<usize>,
    wanted: Vec<usize>,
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
        let (inputs, outputs) = (inputs.collect::<Result<_>>()?, outputs.collect::<Result<_>>()?);
        Ok(Self { inputs, outputs, model, backward: Backward::default(), checkpoints: None })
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

    /// Adds a backward pass, which takes the gradients of the outputs `used` and returns those of the inputs `wanted`.
    ///
    /// Unless it `is_split`, it has only that pass, which runs the forward one again.
    pub fn gradient(&self, wanted: &[bool], used: &[bool], is_split: bool) -> Result<Self> {
        let backward = Backward {
            seeded: positions(used, self.outputs.len()),
            wanted: positions(wanted, self.inputs.len()),
        };
        let wanted = || backward.wanted.iter().map(|&at| &self.inputs[at]);
        let seeded = || backward.seeded.iter().map(|&at| &self.outputs[at].1);
        let names = |are_weights: bool| {
            let alike = wanted().filter(move |(id, _)| self.model.weight(*id).is_some() == are_weights);
            alike.map(|(_, part)| &part.array)
        };
        let gradient = Gradient::of_outputs(seeded().map(|part| &part.array));
        let gradient = gradient.inputs(names(false)).weights(names(true));
        let mut model = self.model.gradient(&gradient)?;
        if is_split {
            let Program { inputs, outputs, .. } = self.model.program();
            let split = Some(Split { inputs: inputs.len(), outputs: outputs.len() });
            model = model.with_program(Program { split, ..model.program().clone() });
        }
        let inputs = self.inputs.iter().map(|(_, part)| part.clone()).chain(seeded().map(Part::gradient));
        let outputs = self.outputs.iter().map(|(_, part)| part.clone());
        let outputs = outputs.chain(wanted().map(|(_, part)| part.gradient()));
        let whole = Self::new(model, inputs.collect(), outputs.collect())?;
        Ok(Self { backward, checkpoints: Checkpoints::new(&self.model, gradient), ..whole })
    }

    /// Whether a gradient of all outputs serves when only those `used` have any, and zeros are given for the others.
    pub fn zeros_can_seed(&self, wanted: &[bool], used: &[bool]) -> bool {
        let wanted = positions(wanted, self.inputs.len()).into_iter().map(|at| self.inputs[at].0);
        let used = positions(used, self.outputs.len()).into_iter().map(|at| self.outputs[at].0);
        zeros_can_seed(self.model.program(), &Vec::from_iter(wanted), &Vec::from_iter(used))
    }

    /// Whether it is a gradient whose forward pass can run on its own.
    pub fn is_split(&self) -> bool {
        self.model.schedule().forward_stages().is_some()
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

    /// How many of its inputs and outputs are those of the forward pass.
    fn forward_arrays(&self) -> (usize, usize) {
        (self.inputs.len() - self.backward.seeded.len(), self.outputs.len() - self.backward.wanted.len())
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
}

/// Those of the first `count` that are true.
fn positions(flags: &[bool], count: usize) -> Vec<usize> {
    (0..count.min(flags.len())).filter(|&at| flags[at]).collect()
}
