//! Runs trials on the GPU.

use std::fmt::Display;
use std::sync::{Mutex, PoisonError, RwLock, RwLockWriteGuard};

use wavefold::{Arrays, Device, DeviceArrays, Runner, Strategy, internal};
use wavefold_codegen::Target;
use wavefold_runtime::cuda::Gpu;

use crate::common::failures::{Outcome, check_all};
use crate::common::trial::Trial;

static MACHINE: RwLock<()> = RwLock::new(());

/// Keeps the other tests off the GPU and the cores.
pub fn alone() -> RwLockWriteGuard<'static, ()> {
    MACHINE.write().unwrap_or_else(PoisonError::into_inner)
}

/// Checks all cases, beside other tests that do not mind company.
#[track_caller]
pub fn check_on_gpu<T: Display + Send>(
    cases: impl IntoIterator<Item = T>,
    check: impl Fn(&T) -> Outcome + Sync,
) {
    let _shared = MACHINE.read().unwrap_or_else(PoisonError::into_inner);
    check_all(cases, check);
}

pub fn target() -> Target {
    wavefold_runtime::gpu::target(&Gpu::open(0).unwrap()).unwrap()
}

pub fn agrees(trial: &Trial) -> Outcome {
    Loaded::new(trial)?.agrees(&trial.inputs).map(drop)
}

/// Two confirmed calls, which must then keep their bits over this many more.
pub fn agrees_repeatedly(trial: &Trial, repeats: usize) -> Outcome {
    let mut loaded = Loaded::new(trial)?;
    let calls = loaded.two_calls()?;
    loaded.repeats(&calls, |count| count < repeats)
}

/// A trial's kernels, on a queue of their own.
pub struct Loaded<'t> {
    pub trial: &'t Trial,
    pub device: Device,
    pub runner: Runner,
}

impl<'t> Loaded<'t> {
    pub fn new(trial: &'t Trial) -> Outcome<Self> {
        Self::on(Device::cuda()?, trial)
    }

    /// With plans that are made for another GPU than the one that runs them.
    pub fn planned_for(target: &Target, trial: &'t Trial) -> Outcome<Self> {
        Self::on(internal::planning_for(&Device::cuda()?, target.clone()), trial)
    }

    fn on(device: Device, trial: &'t Trial) -> Outcome<Self> {
        let mut runner = trial.model.load(&device, &trial.options())?;
        runner.prepare(&trial.inputs).map_err(|error| format!("preparing: {error}"))?;
        if trial.strategy == Strategy::Resident && !runner.is_resident() {
            return Err("it is not resident".into());
        }
        Ok(Self { trial, device, runner })
    }

    /// Such calls take turns, so that the first to report a fault is the one that caused it.
    pub fn run(&mut self, inputs: &Arrays) -> Outcome<Arrays> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(self.runner.run(inputs).map_err(|error| format!("running: {error}"))?)
    }

    /// The outputs, if the interpreter confirms them.
    pub fn agrees(&mut self, inputs: &Arrays) -> Outcome<Arrays> {
        let outputs = self.run(inputs)?;
        Trial { inputs: inputs.clone(), ..self.trial.clone() }.compare(&outputs)?;
        Ok(outputs)
    }

    /// Two confirmed calls. Alternating them exposes a value left over from the call before.
    pub fn two_calls(&mut self) -> Outcome<[(DeviceArrays, Arrays); 2]> {
        let [first, second] = [1.0, -0.5].map(|factor| -> Outcome<_> {
            let inputs = scaled(&self.trial.inputs, "input", factor);
            Ok((self.device.upload(&inputs)?, self.agrees(&inputs)?))
        });
        Ok([first?, second?])
    }

    /// Fails unless the calls, made in turn for as long as `goes_on` says, give the same bits as before.
    pub fn repeats(&mut self, calls: &[(DeviceArrays, Arrays)], goes_on: impl Fn(usize) -> bool) -> Outcome {
        let mut outputs = DeviceArrays::new();
        for (count, (inputs, first)) in
            calls.iter().cycle().enumerate().take_while(|(count, _)| goes_on(*count))
        {
            self.runner.run_on_device(inputs, &mut outputs)?;
            let again = outputs.download()?;
            if !bits(&again).eq(bits(first)) {
                return Err(format!("repeat {count} differs by {:.1e}", again.relative_error(first)).into());
            }
        }
        Ok(())
    }
}

pub fn bits(arrays: &Arrays) -> impl Iterator<Item = u32> {
    arrays.iter().flat_map(|(_, array)| array.data()).map(|number| number.to_bits())
}

/// The arrays, with those whose names start with `prefix` multiplied.
pub fn scaled(arrays: &Arrays, prefix: &str, factor: f32) -> Arrays {
    let arrays = arrays.iter().map(|(name, array)| {
        let mut array = array.clone();
        if name.starts_with(prefix) {
            array.data_mut().iter_mut().for_each(|number| *number *= factor);
        }
        (name, array)
    });
    arrays.collect()
}
