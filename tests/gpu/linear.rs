//! Scans that run parallel over time agree with the interpreter.

use super::harness::{Loaded, agrees, check_on_gpu};
use crate::common::linear;

#[test]
#[ignore = "needs a GPU"]
fn gpu_linear_random_cells_agree_with_the_interpreter() {
    check_on_gpu(linear::cells().take(21), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_linear_coupled_carries() {
    check_on_gpu(linear::coupled(150).into_iter().flat_map(|trial| [trial.gradient(), trial]), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_linear_coupled_carries_take_any_form_and_length() {
    check_on_gpu(linear::coupled_forms(333).map(|trial| trial.gradient()), agrees);
    let at = |length: usize| linear::coupled(length).swap_remove(1).gradient();
    check_on_gpu([at(5)], |trial| {
        let mut loaded = Loaded::new(trial)?;
        [1, 64, 65, 3001].into_iter().try_for_each(|it| loaded.agrees(&at(it).inputs).map(drop))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_linear_models_give_the_same_bits_each_time() {
    check_on_gpu(linear::models(), |trial| {
        let mut loaded = Loaded::new(trial)?;
        let calls = loaded.two_calls()?;
        loaded.repeats(&calls, |count| count < 6)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_linear_one_runner_takes_any_length() {
    check_on_gpu([linear::state_space(1, false)], |trial| {
        let mut loaded = Loaded::new(trial)?;
        let lengths = [1, 70_000, 2, 64, 65, 72, 73, 4099];
        lengths
            .into_iter()
            .try_for_each(|length| loaded.agrees(&linear::state_space(length, false).inputs).map(drop))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_linear_overflow_cancellation_and_nan_follow_the_plain_loop() {
    check_on_gpu([linear::extremes()], |trial| {
        Ok(linear::compare_each(trial, &Loaded::new(trial)?.run(&trial.inputs)?)?)
    });
}
