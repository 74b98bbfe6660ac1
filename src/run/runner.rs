//! A model loaded on a device: checks each call and hands it to the engine that can run it.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use wavefold_codegen::Plan;
use wavefold_ir::Sizes;

use super::cpu::CpuEngine;
use super::gpu::GpuEngine;
use super::{Device, DeviceArray, DeviceArrays, Profile, Stream};
use crate::{Array, Arrays, Error, Model, Options, Precision, Result, Stage, pipeline};

/// A model with its weights on a device, ready to be called. [`Model::load`] makes one.
///
/// It can be moved to another thread. To call it from several at once, [share](Self::into_shared) it, or use [`Stream`]s.
pub struct Runner {
    /// On a GPU, with the weights that it was loaded with.
    model: Model,
    device: Device,
    engine: Engine,
    /// The sizes that the GPU was last prepared for.
    planned: Option<Sizes>,
    /// The engine for the latest call with a size of 0, and which of its sizes were.
    empty: Option<(Vec<bool>, Arc<CpuEngine>)>,
    pub(super) options: Options,
    pub(super) variants: Vec<Runner>,
    /// On the CPU, each variant that this runner or one with the same weights has loaded, for further runners and streams.
    pub(super) variant_patterns: Arc<Mutex<Vec<Runner>>>,
    /// Those of the model's probes, once they have been needed.
    pub(super) probes: Vec<Runner>,
    scheduling_ms: f64,
}

#[derive(Clone)]
enum Engine {
    Cpu(Arc<CpuEngine>),
    Gpu(Arc<GpuEngine>),
}

impl Model {
    /// Puts the weights on a device. Kernels are compiled by the first call, or by [`Runner::prepare`].
    ///
    /// ```
    /// use wavefold::models::{Kind, Stack};
    /// use wavefold::{Device, Options};
    ///
    /// let stack = Stack::new(Kind::Lstm, 16, 2);
    /// let model = stack.model(&stack.random_weights(1)?)?;
    /// let mut runner = model.load(&Device::best(), &Options::new())?;
    /// let outputs = runner.run(&stack.random_inputs(4, 10, 2)?)?;
    /// assert_eq!(outputs["output"].shape(), [10, 4, 16]);
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn load(&self, device: &Device, options: &Options) -> Result<Runner> {
        self.doubts().check_cell()?;
        let began = Instant::now();
        let schedule = self.schedule().clone();
        let scheduling_ms = began.elapsed().as_secs_f64() * 1e3;
        let engine = match device.as_cuda() {
            Some(cuda) => Engine::Gpu(GpuEngine::new(cuda, self, options)?),
            None => Engine::Cpu(Arc::new(CpuEngine::new(device, self, schedule, options.threads)?)),
        };
        Ok(Runner { scheduling_ms, ..Runner::new(self, device, engine, options) })
    }
}

impl Runner {
    fn new(model: &Model, device: &Device, engine: Engine, options: &Options) -> Self {
        Self {
            model: model.clone(),
            device: device.clone(),
            engine,
            planned: None,
            empty: None,
            options: options.clone(),
            variants: Vec::new(),
            variant_patterns: Arc::default(),
            probes: Vec::new(),
            scheduling_ms: 0.0,
        }
    }

    /// Computes the outputs: uploads the inputs, runs, waits and downloads.
    pub fn run(&mut self, inputs: &Arrays) -> Result<Arrays> {
        let mut outputs = DeviceArrays::new();
        let (runner, inputs) = self.for_call(inputs)?;
        let inputs = &*inputs;
        runner.run_on_device(&runner.upload(inputs)?, &mut outputs)?;
        outputs.download()
    }

    /// Starts a call on arrays that are already on the device, and puts its results in place of `outputs`.
    ///
    /// It reuses the memory of `outputs` when their shapes repeat. On a GPU it does not wait: later calls
    /// and downloads see the results, since the device works in order.
    pub fn run_on_device(&mut self, inputs: &DeviceArrays, outputs: &mut DeviceArrays) -> Result<()> {
        let runner = self.suiting(&shapes(inputs))?;
        let (sizes, converted) = (runner.bind(inputs)?, inputs.converted_for(&runner.model)?);
        let inputs = converted.as_ref().unwrap_or(inputs);
        match runner.engine_for(&sizes)? {
            Engine::Gpu(gpu) => gpu.enqueue(&sizes, inputs, outputs),
            Engine::Cpu(cpu) => cpu.run(&sizes, &inputs.download()?, outputs),
        }
    }

    /// Replaces some or all of the model's [`weights`](Model::weights) for the calls that follow, by copying them.
    ///
    /// On a GPU it does not wait, and the next call packs them there. Only the first change can cause a compilation:
    /// in f32 and tf32, the plan for weights that may be anything can be a slower one. A [`Stream`] keeps the weights
    /// that it was made with.
    pub fn set_weights(&mut self, weights: &DeviceArrays) -> Result<()> {
        self.model.refuse_probes("take other weights")?;
        self.check_device("weight", weights)?;
        let found = weights.iter().map(|(name, array)| {
            let id = self.model.find_weight(name, array.shape())?;
            Ok((id, array.converted_for(&self.model, id)?))
        });
        let found = found.collect::<Result<Vec<_>>>()?;
        self.model
            .check_transposed(&weights.metadata, weights.iter().map(|(name, array)| (name, array.shape())))?;
        self.empty = None;
        (self.variants, self.variant_patterns) = Default::default();
        self.model = self.model.clone().with_variants(None);
        match &mut self.engine {
            Engine::Gpu(gpu) => gpu.set_weights(&found)?,
            Engine::Cpu(cpu) => {
                let model = self.model.with_weights(&weights.download()?)?;
                (*cpu, self.model) = (Arc::new(cpu.with_weights_of(&model)?), model);
            }
        }
        Ok(())
    }

    /// A [`Stream`] of calls on the CPU, with inputs of these shapes and at first these values. After each step, the
    /// input named first in each of `carries` takes the value of the output named second.
    pub fn stream(&self, inputs: &Arrays, carries: &[(&str, &str)]) -> Result<Stream> {
        if let Some(variant) = self.load_variant(&Vec::from_iter(inputs.shapes()))? {
            return variant.stream(inputs, carries);
        }
        let Engine::Cpu(cpu) = &self.engine else {
            return Err(Error::argument(
                "a stream runs on the CPU; load the model on `Device::cpu()`, or use `run_on_device`".into(),
            ));
        };
        let sizes = self.sizes_of(inputs)?;
        if let Some((empty, _)) = sizes.iter().find(|(_, size)| **size == 0) {
            let name = &self.model.program().sizes[empty];
            return Err(Error::input(format!("a stream needs `{name}` to be at least 1")));
        }
        cpu.stream(&sizes, inputs, carries)
    }

    /// Waits for the calls that have been started, and reports one that failed on the device.
    pub fn finish(&self) -> Result<()> {
        self.variants.iter().try_for_each(Self::finish)?;
        match &self.engine {
            Engine::Gpu(gpu) => gpu.finish(),
            Engine::Cpu(_) => Ok(()),
        }
    }

    /// Compiles and loads the kernels for inputs of these shapes, so that the first call need not.
    /// On a GPU, the same kernels serve every length of a scanned list.
    pub fn prepare(&mut self, inputs: &Arrays) -> Result<()> {
        let (runner, inputs) = self.for_call(inputs)?;
        let inputs = &*inputs;
        let sizes = runner.sizes_of(inputs)?;
        match runner.engine_for(&sizes)? {
            Engine::Gpu(_) => Ok(()),
            Engine::Cpu(cpu) => cpu.prepare(&sizes),
        }
    }

    /// The median milliseconds of a whole warm call, on the device's own clock. It makes 3 to 41 timed calls.
    pub fn median_ms(&mut self, inputs: &DeviceArrays) -> Result<f64> {
        let runner = self.suiting(&shapes(inputs))?;
        let (sizes, converted) = (runner.bind(inputs)?, inputs.converted_for(&runner.model)?);
        let inputs = converted.as_ref().unwrap_or(inputs);
        match runner.engine_for(&sizes)? {
            Engine::Gpu(gpu) => gpu.median_ms(&sizes, inputs),
            Engine::Cpu(cpu) => cpu.median_ms(&sizes, &inputs.download()?),
        }
    }

    /// Measures where the time and memory of a call go.
    pub fn profile(&mut self, inputs: &Arrays) -> Result<Profile> {
        let (runner, inputs) = self.for_call(inputs)?;
        let inputs = &*inputs;
        let uploaded = runner.upload(inputs)?;
        let sizes = runner.bind(&uploaded)?;
        let mut profile = match runner.engine_for(&sizes)? {
            Engine::Gpu(gpu) => gpu.profile(&runner.device, &sizes, &uploaded)?,
            Engine::Cpu(cpu) => cpu.profile(&sizes, inputs)?,
        };
        profile.compile_ms += runner.scheduling_ms;
        Ok(profile)
    }

    /// One stage of the compiler as text. The plan and the CUDA are those of the latest call or `prepare`.
    pub fn inspect(&self, stage: Stage) -> Result<String> {
        stage.show(&self.model, || {
            self.with_plan(|plan| (plan.clone(), self.planned.as_ref().unwrap_or(&plan.sizes).clone()))
        })
    }

    /// Whether the plan of the latest call or `prepare` runs every recurrence resident.
    pub fn is_resident(&self) -> bool {
        self.with_plan(Plan::is_resident).unwrap_or(false)
    }

    /// The precision that it computes in: the one asked for on a GPU, and always f32 on the CPU.
    pub fn precision(&self) -> Precision {
        match &self.engine {
            Engine::Gpu(gpu) => gpu.precision,
            Engine::Cpu(_) => Precision::F32,
        }
    }

    /// A scalar for other calls on the device to read. It is not 0 from when a call of this runner fails there until
    /// that has been reported.
    pub(crate) fn error_flag(&self) -> Result<DeviceArray> {
        match &self.engine {
            Engine::Gpu(gpu) => Ok(gpu.error_flag()),
            Engine::Cpu(_) => DeviceArray::upload(&self.device, &Array::zeros([])),
        }
    }

    /// Copies a call's inputs to the device, in the model's dtypes.
    pub(crate) fn upload(&self, inputs: &Arrays) -> Result<DeviceArrays> {
        self.device.upload(&self.model.convert_inputs(inputs)?)
    }

    /// On the CPU, another runner on the same weights.
    pub(super) fn with_threads(&self, threads: usize) -> Option<Self> {
        let Engine::Cpu(cpu) = &self.engine else { return None };
        let engine = Engine::Cpu(Arc::new(cpu.with_threads(threads)));
        let runner = Self::new(&self.model, &self.device, engine, &self.options.clone().threads(threads));
        Some(Self { variant_patterns: self.variant_patterns.clone(), ..runner })
    }

    pub(super) fn model(&self) -> &Model {
        &self.model
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn sizes_of(&self, inputs: &Arrays) -> Result<Sizes> {
        self.model.bind(inputs.iter().map(|(name, array)| (name, array.shape())))
    }

    /// The GPU's engine, ready for a call with these sizes, unless the CPU would run that call.
    pub(super) fn gpu_for(&mut self, sizes: &Sizes) -> Result<Option<Arc<GpuEngine>>> {
        Ok(if let Engine::Gpu(gpu) = self.engine_for(sizes)? { Some(gpu) } else { None })
    }

    fn bind(&self, inputs: &DeviceArrays) -> Result<Sizes> {
        self.check_device("input", inputs)?;
        self.model.bind(inputs.iter().map(|(name, array)| (name, array.shape())))
    }

    fn check_device(&self, role: &str, arrays: &DeviceArrays) -> Result<()> {
        match arrays.iter().find(|(_, array)| !array.is_on(&self.device)) {
            Some((name, _)) => Err(Error::input(format!(
                "{role} `{name}` is on another device; upload it with the `Device` that the model was loaded on"
            ))),
            None => Ok(()),
        }
    }

    /// The engine for a call with these sizes, ready to run it.
    fn engine_for(&mut self, sizes: &Sizes) -> Result<Engine> {
        if sizes.values().any(|&size| size == 0) {
            return self.empty_engine(sizes).map(Engine::Cpu);
        }
        if let Engine::Gpu(gpu) = &self.engine
            && self.planned.as_ref() != Some(sizes)
        {
            gpu.with_plan(sizes, |_| ())?;
            self.planned = Some(sizes.clone());
        }
        Ok(self.engine.clone())
    }

    /// A schedule assumes that every size is at least 1, so an empty call gets one of its own.
    fn empty_engine(&mut self, sizes: &Sizes) -> Result<Arc<CpuEngine>> {
        let zeros: Vec<_> = sizes.values().map(|&size| size == 0).collect();
        if let Some((_, engine)) = self.empty.as_ref().filter(|(known, _)| *known == zeros) {
            return Ok(engine.clone());
        }
        let schedule = pipeline::schedule(&self.model.program().with_empty(sizes));
        let model = match &self.engine {
            Engine::Gpu(gpu) => gpu.download_model()?,
            Engine::Cpu(_) => self.model.clone(),
        };
        let engine = Arc::new(CpuEngine::new(&self.device, &model, schedule, self.options.threads)?);
        self.empty = Some((zeros, engine.clone()));
        Ok(engine)
    }

    pub(crate) fn with_plan<T>(&self, read: impl FnOnce(&Plan) -> T) -> Result<T> {
        let problem = match (&self.engine, &self.planned) {
            (Engine::Gpu(gpu), Some(sizes)) => return gpu.with_plan(sizes, read),
            (Engine::Gpu(_), None) => "there is no plan until the first call or `prepare` gives the sizes",
            (Engine::Cpu(_), _) => {
                "the CPU runs the schedule itself; `Model::inspect` shows a GPU's plan and CUDA"
            }
        };
        Err(Error::argument(problem.into()))
    }
}

fn shapes(arrays: &DeviceArrays) -> Vec<(&str, &[usize])> {
    arrays.iter().map(|(name, array)| (name, array.shape())).collect()
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.device.to_string();
        f.debug_struct("Runner").field("model", &self.model).field("device", &device).finish_non_exhaustive()
    }
}
