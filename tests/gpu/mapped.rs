//! Kernels that go through index maps agree with the interpreter, in values and gradients.

use wavefold::{Precision, Strategy};
use wavefold_codegen::Target;

use super::harness::{Loaded, agrees, agrees_repeatedly, check_on_gpu, target};
use crate::common::mapped::{self, conv_lstm, diffusion, through_index_maps};
use crate::common::owned;
use crate::common::suites::{self, rotate};
use crate::common::trial::Trial;

/// Its gradient also has its values.
fn trained(trial: Trial) -> Trial {
    trial.gradient().strategy(Strategy::Stepped)
}

fn in_turn(trials: impl IntoIterator<Item = Trial>, first: usize) -> Vec<Trial> {
    trials
        .into_iter()
        .zip(first..)
        .map(|(trial, turn)| trial.precision(rotate(Precision::ALL, turn)))
        .collect()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_index_maps() {
    check_on_gpu([conv_lstm([4, 8, 12], 2, 2), diffusion([75, 14], 2, 2)].map(trained), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_index_maps_of_every_kind_agree_with_the_interpreter() {
    check_on_gpu(mapped::cells(3, 2).into_iter().map(trained), |trial| agrees_repeatedly(trial, 3));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_index_maps_run_reversed_ragged_and_with_resets() {
    check_on_gpu(mapped::forms(2, 3).map(trained), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_index_maps_keep_the_promise_of_every_precision() {
    let trials = mapped::cells(2, 2).into_iter().map(|trial| trial.strategy(Strategy::Stepped));
    check_on_gpu(in_turn(trials, 1), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_index_maps_of_random_convolutions_agree_with_the_interpreter() {
    check_on_gpu(in_turn((0..16).map(mapped::random_convolution).map(trained), 0), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_index_maps_of_random_cells_agree_with_the_interpreter() {
    let trials =
        suites::operations().step_by(3).chain(owned::random().take(24).map(|trial| trial.gradient()));
    let trials = Vec::from_iter(trials.filter_map(|trial| through_index_maps(&trial, &target())));
    assert!(trials.len() >= 24, "only {} go through index maps", trials.len());
    check_on_gpu(trials, agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_index_maps_run_as_planned_for_older_gpus() {
    let ampere = Target::named("sm_86").unwrap();
    check_on_gpu(in_turn(mapped::cells(2, 2).into_iter().take(4).map(trained), 0), |trial| {
        Loaded::planned_for(&ampere, trial)?.agrees(&trial.inputs).map(drop)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_index_maps_run_long_calls_and_within_checkpoints() {
    let long = conv_lstm([1, 4, 8], 1, 259).strategy(Strategy::Stepped);
    let in_chunks = conv_lstm([4, 8, 8], 2, 7).gradient_with(|it| it.checkpoint_over("length")).unwrap();
    check_on_gpu([long, in_chunks.strategy(Strategy::Stepped)], agrees);
}
