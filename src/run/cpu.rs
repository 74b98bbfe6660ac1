//! A model loaded on the CPU.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use wavefold_cpu::{Call, Executor, StageProfile, Tuning, Vectors};
use wavefold_ir::program::{InputId, Place};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, Sizes};

use super::{Device, DeviceArrays, KernelProfile, Profile, Role, Stream};
use crate::{Array, Arrays, Model, Precision, Result};

const FEWEST_SAMPLES: usize = 3;
const MOST_SAMPLES: usize = 41;
/// Samples beyond the fewest are taken for this long.
const TIMING_BUDGET: Duration = Duration::from_millis(250);

pub(super) struct CpuEngine {
    model: Model,
    /// Where the outputs go. A GPU leaves its empty calls to the CPU.
    device: Device,
    executor: Arc<Executor>,
    threads: usize,
    /// The code and memory of the latest call, for the next one of its size.
    latest: Mutex<Option<Call>>,
}

impl CpuEngine {
    /// With 0 `threads`, it takes as many as the process can run at once.
    pub fn new(device: &Device, model: &Model, schedule: Arc<Schedule>, threads: usize) -> Result<Self> {
        Ok(Self {
            model: model.clone(),
            device: device.clone(),
            executor: Executor::compact(schedule, Vectors::chosen()?, &|input| model.weight_data(input))?
                .into(),
            threads: or_all_cores(threads),
            latest: Mutex::new(None),
        })
    }

    /// The engine of the same model with other weights. It takes over the latest call.
    pub fn with_weights_of(&self, model: &Model) -> Result<Self> {
        let executor = self.executor.with_weights(&|input| model.weight_data(input))?;
        let latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner).take();
        let latest = latest.filter(|call| call.suits(&executor));
        let latest = Mutex::new(latest.map(|call| call.with_weights_of(&executor)));
        Ok(Self {
            model: model.clone(),
            device: self.device.clone(),
            executor: executor.into(),
            threads: self.threads,
            latest,
        })
    }

    /// Another engine on the same packed weights.
    pub fn with_threads(&self, threads: usize) -> Self {
        let (model, device, executor) = (self.model.clone(), self.device.clone(), self.executor.clone());
        Self { model, device, executor, threads: or_all_cores(threads), latest: Mutex::new(None) }
    }

    pub fn stream(&self, sizes: &Sizes, inputs: &Arrays, carries: &[(&str, &str)]) -> Result<Stream> {
        Stream::new(&self.model, self.executor.call(sizes, Tuning::new(1))?, inputs, carries)
    }

    fn with_call<T>(&self, sizes: &Sizes, work: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let known = latest.take().filter(|call| call.sizes() == sizes);
        let mut call = known.map_or_else(|| self.executor.call(sizes, Tuning::new(self.threads)), Ok)?;
        let result = work(&mut call)?;
        *latest = Some(call);
        Ok(result)
    }

    pub fn prepare(&self, sizes: &Sizes) -> Result<()> {
        self.with_call(sizes, |_| Ok(()))
    }

    /// Puts the results in place of `outputs`, and in their memory where it can.
    pub fn run(&self, sizes: &Sizes, inputs: &Arrays, outputs: &mut DeviceArrays) -> Result<()> {
        // The executor has its own weights.
        let ids = self.model.program().inputs.ids();
        let arrays = ids
            .map(|id| self.model.weight(id).is_none().then(|| self.model.complete_input(id, sizes, inputs)));
        let arrays: Arena<InputId, _> = arrays.map(Option::transpose).collect::<Result<_>>()?;
        let specs = self.model.output_specs(sizes);
        let mut results = self.with_call(sizes, |call| {
            let mut results =
                call.outputs_reusing(|id| outputs.recycle(specs[id].name)?.into_host_memory())?;
            call.run(&|input| arrays[input].as_ref().map_or(&[], Array::words), &mut results)?;
            Ok(results)
        })?;
        let results =
            specs.iter().map(|(id, spec)| Ok((spec.name, spec.array(std::mem::take(&mut results[id]))?)));
        *outputs = self.device.upload(&results.collect::<Result<_>>()?)?;
        Ok(())
    }

    pub fn median_ms(&self, sizes: &Sizes, inputs: &Arrays) -> Result<f64> {
        let mut outputs = DeviceArrays::new();
        // The first call only warms the caches.
        self.run(sizes, inputs, &mut outputs)?;
        let (began, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < FEWEST_SAMPLES
            || (samples.len() < MOST_SAMPLES && began.elapsed() < TIMING_BUDGET)
        {
            let start = Instant::now();
            self.run(sizes, inputs, &mut outputs)?;
            samples.push(start.elapsed());
        }
        samples.sort();
        Ok(samples[samples.len() / 2].as_secs_f64() * 1e3)
    }

    /// The median call, divided as one more call in which each stage and product is timed.
    pub fn profile(&self, sizes: &Sizes, inputs: &Arrays) -> Result<Profile> {
        let (median_ms, arrays) = (self.median_ms(sizes, inputs)?, self.model.complete(sizes, inputs)?);
        let cost = self.with_call(sizes, |call| {
            let mut results = call.outputs()?;
            Ok(call.profile(&|input| arrays[input].words(), &mut results)?)
        })?;
        let given =
            arrays.iter().filter(|&(id, _)| inputs.get(&self.model.program().inputs[id].name).is_some());
        let input_bytes: usize = given.map(|(_, array)| size_of_val(array.words())).sum();
        Ok(Profile {
            device: Device::cpu().to_string(),
            precision: Precision::F32,
            median_ms,
            launches: 0,
            compile_ms: 0.0,
            weight_bytes: cost.weight_bytes,
            activation_bytes: input_bytes + cost.activation_bytes,
            kernels: parts(&cost.stages, median_ms),
        })
    }
}

fn or_all_cores(threads: usize) -> usize {
    if threads == 0 { available_parallelism().map_or(1, usize::from) } else { threads }
}

/// The products of each stage and the rest of it, slowest first, with times that add up to `whole_ms`. Parts that have
/// the same name are one, which then has several calls.
fn parts(stages: &[StageProfile], whole_ms: f64) -> Vec<KernelProfile> {
    let seconds: f64 = stages.iter().map(|stage| stage.product_seconds + stage.other_seconds).sum();
    let mut times_ms = HashMap::<_, Vec<f64>>::new();
    for StageProfile { origins, product_seconds, other_seconds } in stages {
        let products = (format!("products of {}", listed(&origins.products)), Role::Product);
        for (part, own) in
            [(products, product_seconds), ((listed(&origins.others), Role::Elementwise), other_seconds)]
        {
            if *own > 0.0 {
                times_ms.entry(part).or_default().push(own / seconds * whole_ms);
            }
        }
    }
    let mut parts = Vec::from_iter(
        times_ms.into_iter().map(|((name, role), ms)| KernelProfile::new(name, role, &ms, None)),
    );
    parts.sort_by(|a, b| b.total_ms.total_cmp(&a.total_ms));
    parts
}

/// The first and the last of some places, which a stage computes in that order.
fn listed(places: &[Place]) -> String {
    match places {
        [] => "copies".into(),
        [only] => only.to_string(),
        [first, second] => format!("{first}, {second}"),
        [first, between @ .., last] => format!("{first}, {} more, {last}", between.len()),
    }
}
