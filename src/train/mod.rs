//! Training: a model's gradient and an optimiser's update, run in turn on one device.

mod flat;
mod optimizer;
mod saving;
mod update;

use std::fmt;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold_dsl::SEED_INPUT;

use self::flat::Flat;
pub use self::optimizer::Optimizer;
use self::update::{
    ALL_GRADIENTS, ERROR_FLAG, FIRST_SCALE, GRADIENTS, LEARNING_RATE, LOSS, LOSS_SCALE, NORM, SEED, SKIPPED,
    STREAK, UPDATES, WEIGHTS,
};
use crate::model::GRADIENT_SUFFIX;
use crate::{
    Array, Arrays, DType, Device, DeviceArray, DeviceArrays, Dim, Error, Gradient, Model, Options, Port,
    Precision, Result, Runner,
};

/// A model being trained on a device, where its weights and the optimiser's state stay, in f32.
///
/// A step whose gradient is not finite is skipped and [counted](TrainingProgress::skipped_steps). In
/// [`Precision::F16`] the loss is scaled, by a factor that such a step halves, so a few of them are to be expected.
///
/// ```
/// use wavefold::{Array, Arrays, DType, Device, Gradient, Model, Optimizer, Options, Tensor, Trainer, dims};
///
/// let model = Model::trace(|io| {
///     let miss = io.weight::<Tensor>("w", &Array::zeros([2])) - io.input::<Tensor>("target", dims![2]);
///     io.output("loss", (miss * miss).row_sum());
/// })?;
/// let (loss, sgd) = (Gradient::of_loss("loss"), Optimizer::sgd(0.5));
/// let mut trainer = Trainer::new(&model, &loss, &sgd, &Device::best(), &Options::new())?;
/// let batch = Arrays::from([("target", Array::new([2], [3.0, 4.0])?)]);
/// assert_eq!(trainer.step(&batch)?.loss, 25.0);
/// assert_eq!(trainer.model()?.weights()["w"], batch["target"]);
/// # Ok::<(), wavefold::Error>(())
/// ```
pub struct Trainer {
    /// Its trained weights are out of date.
    model: Model,
    device: Device,
    loss: Port,
    takes_seed: bool,
    is_scaled: bool,
    moments: &'static [&'static str],
    flat: Flat,
    /// Of the gradient.
    runner: Runner,
    updater: Runner,
    /// The updater's inputs, the names of those that it also returns, and its outputs.
    state: DeviceArrays,
    carried: Vec<String>,
    report: DeviceArrays,
    /// Memory for the outputs that `step` does not return.
    outputs: DeviceArrays,
    steps: u64,
    /// Whether the report is of this run.
    has_stepped: bool,
}

/// Where training stands after a step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TrainingProgress {
    /// The latest step's loss, before its update. NaN until there has been one, as is the norm.
    pub loss: f32,
    /// The L2 norm of that step's gradients, before clipping. If it is not finite, the step was skipped.
    pub gradient_norm: f32,
    /// The steps so far, including those before a [`resume`](Trainer::resume).
    pub steps: u64,
    /// How many of them left the weights as they were.
    pub skipped_steps: u64,
    /// What the next step multiplies the loss by, to keep gradients in range. It is 1 except in f16.
    pub loss_scale: f32,
}

impl Trainer {
    /// Starts from the model's weights. `gradient` is [`of_loss`](Gradient::of_loss), and only the
    /// [`weights`](Gradient::weights) that it names are trained. Integers and booleans never are.
    pub fn new(
        model: &Model,
        gradient: &Gradient,
        optimizer: &Optimizer,
        device: &Device,
        options: &Options,
    ) -> Result<Self> {
        optimizer.check()?;
        if gradient.is_seeded || !gradient.inputs.is_empty() {
            let problem = "a trainer needs `Gradient::of_loss`, and no gradients of inputs; `Model::gradient` gives others";
            return Err(Error::argument(problem.into()));
        }
        // What could not be saved is refused now, rather than after the training.
        model.state_dict_shapes(&model.weights())?;
        let trained = trained_weights(model, gradient);
        let derived = model.gradient(&Gradient { is_seeded: true, ..gradient.clone() }.weights(&trained))?;
        let loss = model.outputs().into_iter().find(|port| port.name == gradient.outputs[0]);
        let loss = loss.expect("the gradient has found it");
        if loss.dims.iter().any(|dim| *dim != Dim::Fixed(1)) {
            return Err(Error::argument(format!("a loss must be one number, but it is `{loss}`; sum it")));
        }
        let (flat, is_scaled) = (Flat::new(&derived, Some(&trained))?, options.precision == Precision::F16);
        let update = update::model(optimizer, flat.shape, is_scaled)?;

        let mut state = Arrays::from([
            (WEIGHTS, flat.join(&model.weights())?),
            (LEARNING_RATE, number(optimizer.learning_rate)),
            (LOSS_SCALE, number(if is_scaled { FIRST_SCALE } else { 1.0 })),
            (SEED, count(first_seed(0))),
        ]);
        for name in [UPDATES, SKIPPED, STREAK] {
            state.insert(name, count(0));
        }
        for name in [&[GRADIENTS], optimizer.moments()].concat() {
            state.insert(name, Array::try_zeros(flat.shape.into())?);
        }
        let returned = update.outputs().into_iter().map(|port| port.name);
        let is_seed = |port: &Port| {
            port.name == SEED_INPUT && port.is_optional && port.dims.is_empty() && port.dtype == DType::I64
        };
        let mut trainer = Self {
            model: model.clone(),
            device: device.clone(),
            loss,
            takes_seed: model.inputs().iter().any(is_seed),
            is_scaled,
            moments: optimizer.moments(),
            flat,
            runner: derived.load(device, options)?,
            updater: update.load(device, &Options::new().threads(options.threads))?,
            carried: returned.filter(|name| state.get(name).is_some()).collect(),
            state: device.upload(&state)?,
            report: DeviceArrays::new(),
            outputs: DeviceArrays::new(),
            steps: 0,
            has_stepped: false,
        };
        // Tells the runner that they will change, before it compiles anything.
        trainer.publish_weights()?;
        Ok(trainer)
    }

    /// Trains on one batch: uploads it, takes a step, and waits for the result.
    pub fn step(&mut self, inputs: &Arrays) -> Result<TrainingProgress> {
        let (inputs, mut outputs) = (self.runner.upload(inputs)?, std::mem::take(&mut self.outputs));
        self.step_on_device(&inputs, &mut outputs)?;
        self.outputs = outputs;
        self.progress()
    }

    /// Starts a step on arrays that are already on the device, and puts the model's outputs in place of `outputs`.
    /// Like [`Runner::run_on_device`], it does not wait for a GPU.
    ///
    /// If a step fails there, as with an index out of range, a later call reports it. That step and those started in
    /// between are skipped.
    pub fn step_on_device(&mut self, inputs: &DeviceArrays, outputs: &mut DeviceArrays) -> Result<()> {
        self.differentiate(inputs, outputs)?;
        let loss = outputs.get(&self.loss.name).expect("the gradient returns the model's outputs");
        let lent = [
            (LOSS, loss.part(0, &[1])?),
            (ERROR_FLAG, self.runner.error_flag()?.part(0, &[1])?),
            (ALL_GRADIENTS, self.array(GRADIENTS).alias()),
        ];
        let names = lent.map(|(name, array)| {
            self.state.insert(name, array);
            name
        });
        let outcome = self.updater.run_on_device(&self.state, &mut self.report);
        names.into_iter().for_each(|name| _ = self.state.remove(name));
        self.has_stepped = outcome.is_ok();
        outcome?;
        self.carried.iter().try_for_each(|name| self.state.feed(name, &mut self.report, name))?;
        self.steps += 1;
        self.publish_weights()
    }

    /// Waits for the steps that have been started, and says how the last went.
    pub fn progress(&self) -> Result<TrainingProgress> {
        self.runner.finish()?;
        let read = |array: &DeviceArray| array.peek().map(|array| array.data()[0]);
        let reported = |name| self.report.get(name).filter(|_| self.has_stepped).map_or(Ok(f32::NAN), read);
        Ok(TrainingProgress {
            loss: reported(LOSS)?,
            gradient_norm: reported(NORM)?,
            steps: self.steps,
            skipped_steps: self.array(SKIPPED).peek()?.to_vec()?[0],
            loss_scale: read(self.array(LOSS_SCALE))?,
        })
    }

    /// Sets the learning rate of the steps that follow. It neither compiles nor waits.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        optimizer::check_learning_rate(learning_rate)?;
        self.array_mut(LEARNING_RATE).set(number(learning_rate))
    }

    /// Starts another sequence of dropout masks. A new trainer has that of seed 0.
    pub fn set_seed(&mut self, seed: u64) -> Result<()> {
        self.array_mut(SEED).set(count(first_seed(seed)))
    }

    /// Waits for the steps that have been started, and gives the model with the weights that they have left.
    pub fn model(&self) -> Result<Model> {
        self.runner.finish()?;
        self.model.with_weights(&self.flat.split(self.array(WEIGHTS))?.download()?)
    }

    /// Leaves the model's outputs in `outputs`, and the gradients in their flat array.
    fn differentiate(&mut self, inputs: &DeviceArrays, outputs: &mut DeviceArrays) -> Result<()> {
        let mut all = DeviceArrays::new();
        if self.takes_seed {
            all.insert(SEED_INPUT, self.array(SEED).part(0, &[])?);
        }
        // An alias would not keep its converted copy for the next step.
        let converted = inputs.converted_for(&self.model)?;
        converted
            .as_ref()
            .unwrap_or(inputs)
            .iter()
            .for_each(|(name, array)| _ = all.insert(name, array.alias()));
        let scale_name = format!("{}{GRADIENT_SUFFIX}", self.loss.name);
        let scale = self.array(LOSS_SCALE).part(0, &vec![1; self.loss.dims.len()])?;
        if all.insert(&scale_name, scale.unrounded_as(self.loss.dtype)?).is_some() {
            return Err(Error::input(format!("unknown input `{scale_name}`; the trainer sets that itself")));
        }
        // A GPU then writes the gradients in their places, and nothing is left to copy.
        for slot in &self.flat.slots {
            outputs.insert(&slot.gradient_name, self.array(GRADIENTS).part(slot.start, &slot.shape)?);
        }
        let outcome = self.runner.run_on_device(&all, outputs);
        let found = self
            .flat
            .slots
            .iter()
            .filter_map(|slot| Some((slot.start, outputs.remove(&slot.gradient_name)?)));
        let found: Vec<_> = found.collect();
        outcome?;
        for (start, mut gradient) in found {
            if gradient.dtype() == DType::F64 {
                gradient = DeviceArray::upload(&self.device, &gradient.download()?.cast(DType::F32))?;
            }
            self.array_mut(GRADIENTS).write(start, &gradient)?;
        }
        Ok(())
    }

    fn publish_weights(&mut self) -> Result<()> {
        let mut weights = DeviceArrays::new();
        for slot in &self.flat.slots {
            weights.insert(
                &slot.name,
                self.array(WEIGHTS).part(slot.start, &slot.shape)?.unrounded_as(slot.dtype)?,
            );
        }
        self.runner.set_weights(&weights)
    }

    fn array(&self, name: &str) -> &DeviceArray {
        self.state.get(name).expect("the state is whole")
    }

    fn array_mut(&mut self, name: &str) -> &mut DeviceArray {
        self.state.get_mut(name).expect("the state is whole")
    }
}

fn number(value: f32) -> Array {
    Array::from_fn([1], |_| value)
}

fn count(value: i64) -> Array {
    Array::from_slice([1], &[value]).expect("it is one number")
}

/// Far apart for neighbouring seeds, since each step adds 1. No run is long enough to come round to 0.
fn first_seed(seed: u64) -> i64 {
    SmallRng::seed_from_u64(seed).random_range(1..=i64::MAX / 2)
}

/// The weights that the gradient names, or else all, without those that have no gradient.
fn trained_weights(model: &Model, gradient: &Gradient) -> Vec<String> {
    let weights = model.weights();
    let all = || weights.iter().map(|(name, _)| name.to_owned()).collect();
    let mut names = gradient.weights.clone().unwrap_or_else(all);
    // An unknown name stays, for the gradient to refuse.
    names.retain(|name| weights.get(name).is_none_or(|weight| weight.dtype().is_float()));
    names
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("runner", &self.runner)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
