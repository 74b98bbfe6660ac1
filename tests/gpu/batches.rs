//! Batches streamed from the host.

use std::hint::black_box;
use std::time::Instant;

use wavefold::models::{Kind, Stack};
use wavefold::{Array, Arrays, Error, Strategy};
use wavefold_runtime::cuda::Gpu;

use super::harness::{Loaded, alone, bits, check_on_gpu};
use crate::common::failures::{Outcome, say};
use crate::common::trial::Trial;

/// Fails unless streaming gives each batch the bits or the error of a plain call. Returns the positions that failed.
fn streams_like_plain_calls(loaded: &mut Loaded, batches: &[Arrays]) -> Outcome<Vec<usize>> {
    let streamed: Vec<_> = loaded.runner.run_batches(batches.to_vec()).collect();
    assert_eq!(streamed.len(), batches.len());
    let mut failed = Vec::new();
    for (position, (inputs, streamed)) in batches.iter().zip(streamed).enumerate() {
        match (streamed, loaded.runner.run(inputs)) {
            (Ok(streamed), Ok(plain)) if streamed == plain && bits(&streamed).eq(bits(&plain)) => {}
            (Err(Error::OutOfMemory { .. }), Err(Error::OutOfMemory { .. })) => failed.push(position),
            (Err(streamed), Err(plain)) if streamed.to_string() == plain.to_string() => failed.push(position),
            (streamed, plain) => return Err(format!("batch {position}: {streamed:?}, not {plain:?}").into()),
        }
    }
    Ok(failed)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_batches_of_any_sizes_give_the_bits_of_plain_calls() {
    let stack = Stack::new(Kind::Lstm, 20, 3).input_width(5);
    let trial = Trial::of_stack(&stack, 2, 5);
    let sizes = [[(2, 5); 7], [(2, 300), (2, 1), (2, 0), (37, 9), (0, 4), (2, 5), (2, 40)]].concat();
    let batches = (0..).zip(sizes).map(|(seed, (batch, length))| {
        let mut inputs = stack.random_inputs(batch, length, seed).unwrap();
        // An absent state is zeros, whatever an earlier batch left in the buffers.
        if seed % 3 == 2 {
            inputs.remove("c_0");
        }
        inputs
    });
    let batches: Vec<_> = batches.collect();
    check_on_gpu([Strategy::Resident, Strategy::Stepped].map(|strategy| trial.strategy(strategy)), |trial| {
        let mut loaded = Loaded::new(trial)?;
        for count in [0, 1, 2, batches.len()] {
            assert!(streams_like_plain_calls(&mut loaded, &batches[..count])?.is_empty());
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_batches_that_fail_spoil_neither_their_neighbours_nor_the_runner() -> Outcome {
    let _alone = alone();
    let trial = Trial::of_stack(&Stack::new(Kind::Gru, 64, 2).input_width(1).ragged(), 8, 5);
    let mut loaded = Loaded::new(&trial)?;
    let with = |name: &str, array| {
        let mut inputs = trial.inputs.clone();
        inputs.insert(name, array);
        inputs
    };
    let (good, unknown) = (trial.inputs.clone(), with("other", Array::zeros([1])));
    let faulty = with("lengths", Array::from_fn([8], |_| 11.0));
    // The output takes 64 times as much as the input, and more than the GPU has.
    let huge = with("input", Array::zeros([Gpu::open(0)?.room()?.1 / (8 * 64 * 4) + 1, 8, 1]));
    let batches = [&good, &faulty, &good, &unknown, &faulty, &faulty, &good, &huge, &good].map(Arrays::clone);
    assert_eq!(streams_like_plain_calls(&mut loaded, &batches)?, [1, 3, 4, 5, 7]);

    // The faulty batch is computing when the results are abandoned.
    loaded.runner.run_batches(batches).next().ok_or("there is no result")??;
    loaded.agrees(&good).map(drop)
}

#[test]
#[ignore = "needs a GPU to itself"]
fn gpu_timing_batches_are_faster_streamed_than_one_after_another() -> Outcome {
    const BATCHES: usize = 64;
    let _alone = alone();
    // 16 MiB go each way.
    let trial = Trial::of_kind(Kind::Lstm, [64, 256, 256, 8]).strategy(Strategy::Auto);
    let Loaded { device, mut runner, .. } = Loaded::new(&trial)?;
    let computing = runner.median_ms(&device.upload(&trial.inputs)?)?;
    let batches = || std::iter::repeat_n(trial.inputs.clone(), BATCHES);
    let each_ms = |results: &mut dyn Iterator<Item = wavefold::Result<Arrays>>| -> Outcome<f64> {
        let began = Instant::now();
        for outputs in results {
            black_box(outputs?);
        }
        Ok(began.elapsed().as_secs_f64() * 1e3 / BATCHES as f64)
    };
    let plain = each_ms(&mut batches().map(|inputs| runner.run(&inputs)))?;
    let streamed = each_ms(&mut runner.run_batches(batches()))?;
    say(format!(
        "ms a batch: {plain:.2} one after another, {streamed:.2} streamed, {computing:.2} computing alone"
    ));
    assert!(streamed < plain);
    Ok(())
}
