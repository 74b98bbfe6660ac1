//! Persistent kernels agree with the interpreter, in values and gradients.

use std::time::Instant;

use wavefold::{DeviceArrays, Precision, Strategy};
use wavefold_codegen::Target;

use super::harness::{Loaded, agrees, agrees_repeatedly, alone, check_on_gpu, target};
use crate::common::failures::Outcome;
use crate::common::mixed::{self, PERSISTENT, SYMBOLS};
use crate::common::owned;
use crate::common::random::{ALL_OPERATIONS, random_operations};
use crate::common::trial::Trial;

/// Whatever the cost model thinks of that.
fn persistent_on(target: &Target, trial: &Trial) -> Outcome<Trial> {
    Ok(mixed::layouts(trial, target).into_iter().next().ok_or("it has no persistent kernel")?)
}

fn persistent(trial: &Trial) -> Outcome<Trial> {
    persistent_on(&target(), trial)
}

/// In one of its layouts, and its gradient in another.
fn agrees_both_ways(trial: &Trial) -> Outcome {
    [trial.clone(), trial.gradient()].iter().enumerate().try_for_each(|(turn, trial)| {
        let layouts = mixed::layouts(trial, &target());
        let turn = turn + trial.name.bytes().map(usize::from).sum::<usize>();
        agrees(layouts.get(turn % layouts.len().max(1)).ok_or("it has no persistent kernel")?)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_persistent() {
    let attention = mixed::families([3, 64, 3]).remove(0);
    check_on_gpu([attention.gradient(), attention, mixed::sampler([3, 96, 9], 20)], |it| {
        agrees(&persistent(it)?)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_persistent_kernels_of_random_cells_agree_with_the_interpreter() {
    check_on_gpu(mixed::random().take(6).chain(owned::random().take(3)), agrees_both_ways);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_persistent_kernels_have_every_operation() {
    let trials = (0..ALL_OPERATIONS as u64).map(|seed| {
        Trial::new(format!("random_operations({seed})"), random_operations(seed)).strategy(Strategy::Auto)
    });
    check_on_gpu(trials, |trial| trial.run_so(&target(), PERSISTENT).as_ref().map_or(Ok(()), agrees));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_persistent_kernels_give_the_same_bits_each_time_in_every_layout() {
    let families = mixed::families([5, 132, 3]);
    let trials = families[..2].iter().flat_map(|trial| mixed::layouts(trial, &target()));
    check_on_gpu(trials, |trial| agrees_repeatedly(trial, 6));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_persistent_kernels_stream_weights_and_take_many_rows_on_a_small_gpu() {
    let small = Target { arch: target().arch, sm_count: 6, ..Target::named("sm_86").unwrap() };
    let shapes = [[2, 260, 3], [110, 48, 2], [13, 200, 2], [1, 400, 3]];
    let trials = shapes.into_iter().enumerate().flat_map(|(turn, shape)| {
        let trial = mixed::families(shape).swap_remove(turn);
        let precisions = Precision::ALL.iter().map(|&precision| trial.clone().precision(precision));
        Vec::from_iter(precisions.chain([trial.gradient()]))
    });
    check_on_gpu(trials, |trial| {
        let trial = persistent_on(&small, trial)?;
        Loaded::planned_for(&small, &trial)?.agrees(&trial.inputs).map(drop)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_persistent_kernels_take_any_length_and_the_users_checkpoints() {
    let at = |length: usize| mixed::families([4, 96, length]).swap_remove(1);
    check_on_gpu([at(3)], |trial| {
        agrees(&persistent(&at(11).gradient_with(|it| it.checkpoint_over("length"))?)?)?;
        let trial = persistent(trial)?;
        let mut loaded = Loaded::new(&trial)?;
        [1, 2, 3, 4, 5, 30, 1].into_iter().try_for_each(|it| loaded.agrees(&at(it).inputs).map(drop))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_token_loop_stores_zeros_after_its_end() {
    let ends = [SYMBOLS as i64, 12, 1, 0];
    let trials = [1, 9, 40].map(|batch| mixed::sampler([batch, 128, 12], 0));
    check_on_gpu(trials, |trial| {
        let (batch, trial) = (trial.inputs["input"].shape()[0], persistent(trial)?);
        let mut loaded = Loaded::new(&trial)?;
        ends.into_iter()
            .try_for_each(|end| loaded.agrees(&mixed::sampler([batch, 128, 12], end).inputs).map(drop))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_timing_a_token_loop_ends_with_its_last_row() -> Outcome {
    let _alone = alone();
    let sampler = |end: i64| mixed::sampler([8, 512, 2000], end);
    let trial = sampler(0);
    let mut loaded = Loaded::new(&trial)?;
    let mut seconds = |end: i64| -> Outcome<f64> {
        let (inputs, mut outputs) = (loaded.device.upload(&sampler(end).inputs)?, DeviceArrays::new());
        let mut least = f64::INFINITY;
        for _ in 0..4 {
            let began = Instant::now();
            loaded.runner.run_on_device(&inputs, &mut outputs)?;
            outputs.download()?;
            least = least.min(began.elapsed().as_secs_f64());
        }
        Ok(least)
    };
    let (early, never) = (seconds(20)?, seconds(0)?);
    assert!(3.0 * early < never, "{early} s against {never} s");
    Ok(())
}
