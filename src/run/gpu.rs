//! A model loaded on a GPU.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use wavefold_codegen::Plan;
use wavefold_ir::Sizes;
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::Schedule;
use wavefold_runtime::gpu::{self, Call, Executor, Receipt};

use super::device::Cuda;
use super::{Device, DeviceArray, DeviceArrays, KernelProfile, KernelResources, Profile, Role};
use crate::{Array, Arrays, DType, Model, Options, Precision, Result, pipeline};

/// Long enough for a call of 25 ms to get every sample.
const TIMING_BUDGET: Duration = Duration::from_secs(1);
/// The hyperplanes of a call that takes about as long as a download: a step of a deep stack, or a few of a shallow one.
const MOST_BRIEF_STEPS: i64 = 16;

/// Its methods take sizes of at least 1, bound from inputs that are on its device and in the model's dtypes.
pub(super) struct GpuEngine {
    cuda: Arc<Cuda>,
    pub precision: Precision,
    /// With the weights that it was loaded with.
    model: Model,
    schedule: Arc<Schedule>,
    /// Those that have been replaced, each with the calls that must succeed for it to be right.
    replaced: Mutex<HashMap<InputId, Vec<Receipt>>>,
    executor: Mutex<Executor>,
}

impl GpuEngine {
    pub fn new(cuda: &Arc<Cuda>, model: &Model, options: &Options) -> Result<Arc<Self>> {
        let request = pipeline::request(model, options, cuda.target.clone());
        let schedule = model.schedule_for(&request).clone();
        let executor =
            Executor::new(&cuda.gpu, schedule.clone(), &|input| model.weight_data(input), request)?;
        Ok(Arc::new(Self {
            cuda: cuda.clone(),
            precision: options.precision,
            model: model.clone(),
            schedule,
            replaced: Mutex::default(),
            executor: Mutex::new(executor),
        }))
    }

    /// Compiles and loads the plan for these sizes if need be, and lets `read` see it.
    pub fn with_plan<T>(&self, sizes: &Sizes, read: impl FnOnce(&Plan) -> T) -> Result<T> {
        Ok(read(self.executor().prepare(sizes)?))
    }

    /// Queues a call. If that fails, `outputs` is left empty rather than stale.
    pub fn enqueue(&self, sizes: &Sizes, inputs: &DeviceArrays, outputs: &mut DeviceArrays) -> Result<()> {
        let mut fresh = self.outputs(sizes, std::mem::take(outputs))?;
        let receipt = self.executor().enqueue(&self.call(sizes, inputs, &fresh))?;
        let replaced = self.replaced();
        fresh.depend_on(&Receipt::in_doubt(
            inputs.receipts().chain(replaced.values().flatten()).chain([&receipt]),
        ));
        *outputs = fresh;
        Ok(())
    }

    /// Queues the copies of weights that have been checked.
    pub fn set_weights(&self, weights: &[(InputId, &DeviceArray)]) -> Result<()> {
        self.replaced().extend(weights.iter().map(|(id, array)| (*id, array.receipts().to_vec())));
        let memory = weights.iter().filter_map(|(id, array)| Some((*id, array.gpu_memory()?)));
        Ok(self.executor().set_weights(&memory.collect::<Vec<_>>())?)
    }

    /// The model with the weights that it has now.
    pub fn download_model(&self) -> Result<Model> {
        let mut weights = Arrays::new();
        for (&id, receipts) in self.replaced().iter() {
            receipts.iter().try_for_each(Receipt::wait)?;
            if let Some((old, data)) = self.model.weight(id).zip(self.executor().download_weight(id)?) {
                weights.insert(
                    &self.model.program().inputs[id].name,
                    Array::from_words(old.shape().into(), old.dtype(), data)?,
                );
            }
        }
        if weights.is_empty() { Ok(self.model.clone()) } else { self.model.with_weights(&weights) }
    }

    fn replaced(&self) -> MutexGuard<'_, HashMap<InputId, Vec<Receipt>>> {
        self.replaced.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn error_flag(&self) -> DeviceArray {
        DeviceArray::of_memory(&self.cuda, Vec::new(), DType::F32, self.executor().error_flag())
    }

    pub fn finish(&self) -> Result<()> {
        Ok(self.executor().finish()?)
    }

    pub fn median_ms(&self, sizes: &Sizes, inputs: &DeviceArrays) -> Result<f64> {
        let outputs = self.outputs(sizes, DeviceArrays::new())?;
        self.time(&self.call(sizes, inputs, &outputs), TIMING_BUDGET)
    }

    /// The outputs and the median milliseconds of the plan in use.
    pub fn try_out(&self, sizes: &Sizes, inputs: &DeviceArrays, budget: Duration) -> Result<(Arrays, f64)> {
        let outputs = self.outputs(sizes, DeviceArrays::new())?;
        let call = self.call(sizes, inputs, &outputs);
        // NaNs, since the memory may still hold another plan's right answers.
        call.outputs.values().try_for_each(|memory| self.cuda.gpu.fill(memory, 0xff))?;
        let median_ms = self.time(&call, budget)?;
        Ok((outputs.download()?, median_ms))
    }

    pub fn profile(&self, device: &Device, sizes: &Sizes, inputs: &DeviceArrays) -> Result<Profile> {
        let outputs = self.outputs(sizes, DeviceArrays::new())?;
        let call = self.call(sizes, inputs, &outputs);
        let median_ms = self.time(&call, TIMING_BUDGET)?;
        let mut executor = self.executor();
        let kernels = executor.profile(&call)?.into_iter().map(describe).collect();
        executor.finish()?;
        Ok(Profile {
            device: device.to_string(),
            precision: self.precision,
            median_ms,
            launches: executor.launches(),
            compile_ms: executor.compile_ms(),
            weight_bytes: executor.weight_bytes(),
            activation_bytes: inputs.bytes() + outputs.bytes() + executor.workspace_bytes(),
            kernels,
        })
    }

    fn time(&self, call: &Call, budget: Duration) -> Result<f64> {
        let mut executor = self.executor();
        // Compiles and allocates before the clock is involved.
        executor.enqueue(call)?;
        let median_ms = self.cuda.gpu.median_ms(budget, || executor.enqueue(call).map(drop))?;
        executor.finish()?;
        Ok(median_ms)
    }

    /// Room for a call's outputs, in the model's order, taken from `old` where it fits.
    fn outputs(&self, sizes: &Sizes, mut old: DeviceArrays) -> Result<DeviceArrays> {
        let mut outputs = DeviceArrays::new();
        let is_brief = || {
            let Schedule { nests, run, .. } = &*self.schedule;
            run.iter().map(|stage| stage.steps(nests, sizes)).fold(0, i64::saturating_add) <= MOST_BRIEF_STEPS
        };
        for spec in self.model.output_specs(sizes).values() {
            outputs
                .insert(spec.name, DeviceArray::output(&self.cuda, spec, old.recycle(spec.name), is_brief)?);
        }
        Ok(outputs)
    }

    fn call<'a>(&self, sizes: &'a Sizes, inputs: &'a DeviceArrays, outputs: &'a DeviceArrays) -> Call<'a> {
        Call {
            sizes,
            inputs: self.model.program().inputs.map(|input| inputs.get(&input.name)?.gpu_memory()),
            outputs: outputs.iter().filter_map(|(_, array)| array.gpu_memory()).collect(),
        }
    }

    pub fn executor(&self) -> MutexGuard<'_, Executor> {
        self.executor.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn describe(kernel: gpu::KernelProfile) -> KernelProfile {
    let role = match kernel.role {
        wavefold_codegen::Role::Gather => Role::Gather,
        wavefold_codegen::Role::Product => Role::Product,
        wavefold_codegen::Role::Elementwise => Role::Elementwise,
        wavefold_codegen::Role::Fused => Role::Fused,
    };
    let resources = kernel.resources.map(|used| KernelResources {
        registers: used.registers,
        spilled_bytes: used.spilled_bytes,
        shared_bytes: used.shared_bytes,
        occupancy: used.occupancy,
    });
    KernelProfile::new(kernel.name, role, &kernel.times_ms, resources)
}
