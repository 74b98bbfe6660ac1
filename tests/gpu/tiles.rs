//! Kernels whose threads own the state agree with the interpreter, in values and gradients.

use wavefold::Precision;
use wavefold_codegen::Target;

use super::harness::{Loaded, agrees, agrees_repeatedly, check_on_gpu, target};
use crate::common::failures::Outcome;
use crate::common::linear::compare_each;
use crate::common::multiplied::{self, on_tensor_cores};
use crate::common::owned::{self, TILE, both_ways};
use crate::common::trial::Trial;

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_tiles() {
    let trials = [owned::small(3, 11), owned::matrices([2, 11, 2, 32]), vec![owned::walk()]].concat();
    check_on_gpu(both_ways(trials, &target()), agrees);
}

fn agrees_on_tensor_cores(trial: &Trial) -> Outcome {
    on_tensor_cores(trial, &target()).ok_or("it cannot use them")?.iter().try_for_each(agrees)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_tiles_on_tensor_cores() {
    check_on_gpu(multiplied::trials(2, 7, [2, 16, 32]), agrees_on_tensor_cores);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_tiles_in_layers_and_with_streamed_inputs() {
    check_on_gpu([owned::layers(2, 11).gradient(), multiplied::memory(2, 5).gradient()], agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_on_tensor_cores_take_odd_sizes_in_every_precision() {
    let ways = [
        (Precision::F32, 0, [3, 17, 24]),
        (Precision::Tf32, 1, [1, 20, 21]),
        (Precision::F16, 2, [2, 9, 24]),
        (Precision::Bf16, 0, [2, 8, 16]),
    ];
    let trials =
        ways.map(|(precision, cell, shape)| multiplied::cells(shape)[cell].trial(3, 5).precision(precision));
    check_on_gpu(trials, agrees_on_tensor_cores);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_take_resets_ragged_rows_reversal_and_single_steps() {
    check_on_gpu(both_ways(owned::forms(5, 37), &target()), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_give_the_infinities_of_the_plain_loop() {
    check_on_gpu([owned::infinite_factors().run_so(&target(), TILE).unwrap()], |trial| {
        Ok(compare_each(trial, &Loaded::new(trial)?.run(&trial.inputs)?)?)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_of_random_cells_agree_with_the_interpreter() {
    check_on_gpu(owned::random().take(45), |trial| {
        both_ways([trial.clone()], &target()).iter().try_for_each(agrees)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_give_the_same_bits_each_time_in_every_layout() {
    let trials = [owned::small(33, 70), owned::matrices([2, 19, 2, 48])].concat();
    let ranked = trials.iter().flat_map(|trial| (0..3).map(|rank| Trial { rank, ..trial.gradient() }));
    check_on_gpu(ranked, |trial| agrees_repeatedly(trial, 4));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_take_any_length_with_one_runner() {
    let at = |length: usize| owned::matrices([2, length, 2, 32]).swap_remove(1).gradient();
    check_on_gpu([at(5)], |trial| {
        let mut loaded = Loaded::new(trial)?;
        [1, 2, 7, 8, 9, 16, 17, 64, 65, 131]
            .into_iter()
            .try_for_each(|it| loaded.agrees(&at(it).inputs).map(drop))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_run_in_half_precision_and_as_planned_for_older_gpus() {
    let ampere = Target::named("sm_86").unwrap();
    check_on_gpu([owned::small(5, 20), owned::matrices([2, 20, 2, 32])].concat(), |trial| {
        agrees(&trial.precision(Precision::F16).gradient())?;
        Loaded::planned_for(&Target { arch: target().arch, ..ampere.clone() }, trial)?
            .agrees(&trial.inputs)
            .map(drop)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_run_within_the_users_checkpoints() {
    check_on_gpu(owned::matrices([2, 30, 2, 16]), |trial| {
        agrees(&trial.gradient_with(|it| it.checkpoint_over("length"))?)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiles_report_a_check_that_fails() {
    check_on_gpu([owned::walk()], |trial| {
        let (mut inputs, mut input) = (trial.inputs.clone(), trial.inputs["input"].clone());
        input.data_mut()[1239] = 3.0;
        inputs.insert("input", input);
        let error = Loaded::new(trial)?.run(&inputs).err().ok_or("the check passed")?;
        if error.to_string().contains("`input` is too large") { Ok(()) } else { Err(error) }
    });
}
