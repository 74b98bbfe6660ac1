//! Many calls on one runner.

use wavefold::models::{Kind, Stack};
use wavefold::{Array, Arrays, DeviceArrays, Strategy};

use super::harness::{Loaded, check_on_gpu, target};
use crate::common::gallery::decoder;
use crate::common::suites::every_way;
use crate::common::trial::Trial;

#[test]
#[ignore = "needs a GPU"]
fn gpu_one_runner_takes_any_sizes_including_zero() {
    let stack = Stack::new(Kind::Lstm, 20, 3).input_width(5);
    let trial = Trial::of_stack(&stack, 2, 5);
    let strategies = [Strategy::Resident, Strategy::Stepped, Strategy::CublasFused];
    check_on_gpu(strategies.map(|strategy| trial.strategy(strategy)), |trial| {
        let mut loaded = Loaded::new(trial)?;
        let sizes = [(2, 5), (2, 300), (2, 1), (2, 0), (2, 5), (0, 4), (0, 0), (37, 9), (2, 40)];
        let problems = (0..).zip(sizes).filter_map(|(seed, (batch, length))| {
            let mut inputs = stack.random_inputs(batch, length, seed).unwrap();
            // An absent state is zeros, whatever the call before gave.
            if seed % 2 == 0 {
                inputs.remove("c_0");
            }
            loaded.agrees(&inputs).err().map(|problem| format!("batch {batch}, length {length}: {problem}"))
        });
        problems.reduce(|all, next| format!("{all}; {next}")).map_or(Ok(()), |all| Err(all.into()))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_thousand_repeats_give_the_same_bits() {
    check_on_gpu(every_way(&target()), |trial| {
        let mut loaded = Loaded::new(trial)?;
        let calls = loaded.two_calls()?;
        loaded.repeats(&calls, |count| count < 1000)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_state_fed_back_on_the_device_continues_the_sequence() {
    check_on_gpu(every_way(&target()), |trial| {
        let Loaded { device, mut runner, .. } = Loaded::new(trial)?;
        let whole = &trial.inputs["input"];
        let shape = [1, whole.shape()[1], whole.shape()[2]];
        let steps = whole.data().chunks(shape.iter().product());
        let steps = steps.map(|step| device.upload(&Arrays::from([("input", Array::new(shape, step)?)])));
        let mut steps = steps.collect::<Result<Vec<_>, _>>()?;

        // Nothing here waits for the device: each step's output takes the place of its input.
        let (mut state, mut outputs) = (device.upload(&trial.inputs)?, DeviceArrays::new());
        for step in &mut steps {
            state.feed("input", step, "input")?;
            runner.run_on_device(&state, &mut outputs)?;
            state.feed("h_0", &mut outputs, "h_n")?;
            state.feed("c_0", &mut outputs, "c_n")?;
            step.feed("output", &mut outputs, "output")?;
        }

        let (state, mut output) = (state.download()?, Vec::new());
        for step in &steps {
            output.extend(step.download()?["output"].data());
        }
        let output = Array::new(whole.shape(), output)?;
        let results = [("output", output), ("h_n", state["h_0"].clone()), ("c_n", state["c_0"].clone())];
        Ok(trial.compare(&results.into())?)
    });
}

/// Brief calls then write these outputs to the host, and the long ones after them take the memory back.
#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_small_outputs_that_are_downloaded_after_every_call_stay_right() {
    let stack = Stack::new(Kind::Lstm, 20, 3).input_width(5);
    let trial = Trial::of_stack(&stack, 2, 5);
    let strategies = [Strategy::Resident, Strategy::Stepped, Strategy::CublasFused];
    check_on_gpu(strategies.map(|strategy| trial.strategy(strategy)), |trial| {
        let Loaded { device, mut runner, .. } = Loaded::new(trial)?;
        let (mut inputs, mut outputs) = (device.upload(&trial.inputs)?, DeviceArrays::new());
        for (seed, length) in (0..).zip([1; 70].into_iter().chain([20, 20, 1, 1])) {
            inputs.feed("input", &mut device.upload(&stack.random_inputs(2, length, seed)?)?, "input")?;
            let given = inputs.download()?;
            runner.run_on_device(&inputs, &mut outputs)?;
            let error = outputs.download()?.relative_error(&runner.run(&given)?);
            if error != 0.0 {
                return Err(format!("call {seed} is off by {error:.1e}").into());
            }
            inputs.feed("h_0", &mut outputs, "h_n")?;
            inputs.feed("c_0", &mut outputs, "c_n")?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_an_index_or_length_out_of_range_is_an_error() {
    let ragged = Trial::of_stack(&Stack::new(Kind::Gru, 8, 2).ragged(), 3, 5);
    let decoder = Trial::new("decoder", decoder::example().unwrap()).strategy(Strategy::Stepped);
    check_on_gpu([ragged, decoder], |trial| {
        let mut loaded = Loaded::new(trial)?;
        let (name, cause) = if trial.name == "decoder" {
            ("symbol", "an index is out")
        } else {
            ("lengths", "a length is out")
        };
        let misfit = &*format!("input `{name}` takes i64");
        for (wrong, cause) in
            [(-1.0, cause), (11.0, cause), (1e18, cause), (0.5, misfit), (1e30, misfit), (f32::NAN, misfit)]
        {
            let mut inputs = trial.inputs.clone();
            inputs.insert(
                name,
                Array::from_fn(trial.inputs[name].shape(), |row| if row == 1 { wrong } else { 0.0 }),
            );
            if !loaded.run(&inputs).is_err_and(|error| error.to_string().contains(cause)) {
                return Err(format!("{wrong} is not refused").into());
            }
            loaded.agrees(&trial.inputs)?;
        }
        Ok(())
    });
}
