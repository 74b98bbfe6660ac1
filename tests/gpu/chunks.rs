//! Matrix states that run in chunks agree with the interpreter, in values and gradients.

use wavefold::{Array, Arrays, Device, Precision, internal};
use wavefold_codegen::Target;

use super::harness::{Loaded, agrees_repeatedly, bits, check_on_gpu, target};
use crate::common::failures::Outcome;
use crate::common::matrices::{self, GATED_DELTA, LOW_RANK, Sizes};
use crate::common::trial::Trial;

const SMALL: Sizes = Sizes { batch: 2, length: 70, heads: 2, keys: 32, values: 32 };

fn agrees_in_chunks(mut loaded: Loaded) -> Outcome {
    loaded.agrees(&loaded.trial.inputs)?;
    let generators = internal::generators(&loaded.runner)?;
    if generators.contains(&"chunked") { Ok(()) } else { Err(format!("it ran as {generators:?}").into()) }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_chunks() {
    let trials = [GATED_DELTA, LOW_RANK].map(|rule| rule.trial(SMALL).gradient());
    check_on_gpu(trials, |trial| agrees_in_chunks(Loaded::new(trial)?));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_chunks_agree_for_every_rule() {
    // Simple rules are faster step by step while they leave most of the GPU idle, so each grows until it runs in chunks.
    let sizes = [(2, 2, 32), (2, 4, 64), (4, 8, 64), (8, 16, 64)].map(|(batch, heads, size)| Sizes {
        batch,
        heads,
        keys: size,
        values: size,
        ..SMALL
    });
    let trials = sizes.map(matrices::all);
    check_on_gpu(0..trials[0].len(), |&case| {
        let precision = if case % 2 == 0 { Precision::Bf16 } else { Precision::F16 };
        let mut growing = trials.iter().map(|trials| trials[case].precision(precision).gradient());
        let is_chunked = |trial: &Trial| trial.recurrences(&target()).is_ok_and(|it| it.contains(&"chunked"));
        let trial = growing.find(is_chunked).ok_or("it never runs in chunks")?;
        agrees_in_chunks(Loaded::new(&trial)?)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_chunks_take_heads_of_any_size_as_planned_for_any_gpu() {
    let small_gpu = Target { arch: target().arch, ..Target::named("sm_86").unwrap() };
    let sizes = |keys, values| Sizes { batch: 1, length: 20, heads: 1, keys, values };
    let trials =
        [GATED_DELTA.trial(sizes(256, 64)), GATED_DELTA.trial(sizes(41, 72)), LOW_RANK.trial(sizes(96, 48))];
    check_on_gpu(trials.map(|trial| trial.gradient()), |trial| {
        agrees_in_chunks(Loaded::planned_for(&small_gpu, trial)?)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_chunks_take_any_length_with_one_runner_and_repeat_their_bits() {
    let at = |length| GATED_DELTA.trial(Sizes { batch: 1, heads: 1, length, ..SMALL }).gradient();
    check_on_gpu([at(40)], |trial| {
        let mut loaded = Loaded::new(trial)?;
        [1, 15, 16, 17, 64, 65, 193]
            .into_iter()
            .try_for_each(|it| loaded.agrees(&at(it).inputs).map(drop))?;
        agrees_repeatedly(trial, 4)
    });
}

/// Some rows and steps of each sequence.
fn part_of(trial: &Trial, row: usize, step: usize) -> Arrays {
    let part = |(name, array): (&str, &Array)| {
        let (shape, is_sequence) = (array.shape(), name != "first");
        let (inner, steps) = if is_sequence { (&shape[2..], shape[1]) } else { (&shape[1..], 1) };
        let size: usize = inner.iter().product();
        let data = &array.data()[(row * steps + step % steps) * size..][..size];
        let outer = if is_sequence { &[1, 1][..] } else { &[1] };
        (name.to_owned(), Array::new([outer, inner].concat(), data).unwrap())
    };
    trial.inputs.iter().map(part).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pinned_steps_give_the_same_bits_in_one_call_or_many_at_any_batch_size() {
    let sizes = Sizes { batch: 37, length: 21, heads: 2, keys: 64, values: 64 };
    check_on_gpu([GATED_DELTA.trial(sizes), LOW_RANK.trial(sizes)], |trial| {
        let mut runner = trial.model.load(&Device::cuda()?, &trial.options().step_by_step(true))?;
        let (whole, row) = (runner.run(&trial.inputs)?, sizes.batch - 2);
        let (mut state, mut results) = (part_of(trial, row, 0)["first"].clone(), Vec::new());
        for step in 0..sizes.length {
            let mut inputs = part_of(trial, row, step);
            inputs.insert("first", state);
            let outputs = runner.run(&inputs)?;
            state = outputs["last"].clone();
            results.extend(bits(&Arrays::from([("output", outputs["output"].clone())])));
        }
        let wanted = whole["output"].data().chunks(results.len()).nth(row).ok_or("there is no such row")?;
        if wanted.iter().map(|it| it.to_bits()).eq(results) { Ok(()) } else { Err("the bits differ".into()) }
    });
}
