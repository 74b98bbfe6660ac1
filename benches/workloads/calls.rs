//! Running a model one step per call. Each output `STATE_n` is the next call's `STATE_0`, and stays on the device.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result};
use wavefold::{Array, Arrays, Device, DeviceArrays, Runner};

const WARM_UPS: usize = 2;
const SAMPLES: usize = 11;

/// The inputs of a call that takes only these steps of any `input`.
pub fn part(inputs: &Arrays, steps: Range<usize>) -> Arrays {
    let mut part = inputs.clone();
    if let Some(input) = inputs.get("input").filter(|input| steps != (0..input.shape()[0])) {
        let (step, count) = (input.data().len() / input.shape()[0], steps.len());
        let numbers = &input.data()[steps.start * step..];
        part.insert(
            "input",
            Array::from_fn([&[count], &input.shape()[1..]].concat(), |index| numbers[index]),
        );
    }
    part
}

/// The outputs of consecutive calls as those of one: every `output`, and the last state.
pub fn joined(calls: &[Arrays]) -> Result<Arrays> {
    let mut whole = calls.last().context("there were no calls")?.clone();
    if calls.len() == 1 {
        return Ok(whole);
    }
    let mut shape = whole["output"].shape().to_vec();
    shape[0] = calls.iter().map(|call| call["output"].shape()[0]).sum();
    let parts: Vec<_> = calls.iter().map(|call| call["output"].data()).collect();
    whole.insert("output", Array::new(shape, parts.concat())?);
    Ok(whole)
}

pub struct Calls<'a> {
    pub device: &'a Device,
    pub runner: &'a mut Runner,
    /// Those of the whole sequence.
    pub inputs: &'a Arrays,
    pub steps: usize,
}

impl Calls<'_> {
    pub fn outputs(&mut self) -> Result<Arrays> {
        let (mut inputs, mut outputs) = (self.device.upload(self.inputs)?, DeviceArrays::new());
        let (states, mut calls) = (self.states(), Vec::new());
        for step in 0..self.steps {
            if let Some(frame) = self.device.upload(&part(self.inputs, step..step + 1))?.remove("input") {
                inputs.insert("input", frame);
            }
            self.runner.run_on_device(&inputs, &mut outputs)?;
            calls.push(outputs.download()?);
            states.iter().try_for_each(|(start, end)| inputs.feed(start, &mut outputs, end))?;
        }
        joined(&calls)
    }

    /// The median milliseconds of all the calls, on the host's clock. Every call takes the same `input`, which is
    /// thus on the device. With `reads_back`, the host waits for each `output`; otherwise only for the last.
    pub fn median_ms(&mut self, reads_back: bool) -> Result<f64> {
        let (mut inputs, mut outputs) = (self.device.upload(&part(self.inputs, 0..1))?, DeviceArrays::new());
        let (states, mut samples) = (self.states(), Vec::new());
        for _ in 0..WARM_UPS + SAMPLES {
            let began = Instant::now();
            for _ in 0..self.steps {
                self.runner.run_on_device(&inputs, &mut outputs)?;
                if reads_back {
                    outputs.get("output").context("the model has no `output`")?.download()?;
                }
                states.iter().try_for_each(|(start, end)| inputs.feed(start, &mut outputs, end))?;
            }
            self.runner.finish()?;
            samples.push(began.elapsed().as_secs_f64() * 1e3);
        }
        samples[WARM_UPS..].sort_by(f64::total_cmp);
        Ok(samples[WARM_UPS + SAMPLES / 2])
    }

    /// The name of each state as an input and as an output.
    fn states(&self) -> Vec<(String, String)> {
        let stems = self.inputs.iter().filter_map(|(name, _)| name.strip_suffix("_0"));
        stems.map(|stem| (format!("{stem}_0"), format!("{stem}_n"))).collect()
    }
}
