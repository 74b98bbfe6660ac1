//! Convolutional and graph cells multiply on tensor cores, in few launches, and store no views. Needs no GPU.

mod common;

use common::failures::{Outcome, check_all};
use common::mapped::{self, conv_lstm, diffusion};
use common::suites::hopper;
use common::trial::Trial;
use wavefold::{Precision, Strategy, internal};
use wavefold_codegen::{Engine, Target};

/// The launches that one more step adds.
fn launches_per_step(at: impl Fn(usize) -> Trial) -> usize {
    at(3).launches(&hopper()).unwrap() - at(2).launches(&hopper()).unwrap()
}

fn follows_index_maps(trial: &Trial, target: &Target) -> Outcome {
    let plan = trial.plan(target)?;
    let follows =
        plan.work().iter().filter(|work| work.is_recurrent).all(|work| work.layout.follows_index_maps);
    if follows { Ok(()) } else { Err(plan.to_string().into()) }
}

#[test]
fn a_convolutional_lstm_is_one_launch_for_each_step_and_its_gradient_three_more() {
    let at = |length| conv_lstm([16, 64, 32], 2, length);
    assert_eq!((launches_per_step(at), launches_per_step(|length| at(length).gradient())), (1, 4));
}

#[test]
fn a_graph_cell_has_a_launch_only_for_each_product_that_waits_for_another() {
    // With so few rows, a persistent kernel is expected to be faster.
    let at = |length| diffusion([207, 64], 4, length).run_so(&hopper(), mapped::MAPPED).unwrap();
    assert_eq!(launches_per_step(at), 6);
}

#[test]
fn training_a_convolution_stores_no_windows() {
    let (batch, length) = (2, 8);
    let trial = conv_lstm([16, 64, 32], batch, length).gradient();
    let (plan, sizes) =
        (trial.plan(&hopper()).unwrap(), internal::bind(&trial.model, &trial.inputs).unwrap());
    let largest = plan.storage().into_iter().map(|storage| plan.bytes(storage, &sizes)).max().unwrap();
    let windows = batch * length * 32 * 32 * (16 + 64) * 9 * size_of::<f32>();
    assert!(largest < windows * 3 / 4, "{plan}");
}

#[test]
fn convolutions_use_the_tensor_cores_of_any_architecture_in_any_precision() {
    let architectures = [
        ("sm_90a", Engine::Warpgroup),
        ("sm_80", Engine::Warp),
        ("sm_86", Engine::Warp),
        ("sm_120", Engine::Warp),
    ];
    for ((arch, engine), &precision) in architectures.into_iter().zip(Precision::ALL) {
        let plan =
            conv_lstm([16, 64, 32], 2, 2).precision(precision).plan(&Target::named(arch).unwrap()).unwrap();
        let layout = plan.work().into_iter().find(|work| work.is_recurrent).unwrap().layout;
        assert_eq!((layout.follows_index_maps, layout.engine), (true, Some(engine)), "{plan}");
    }
}

#[test]
fn every_kind_of_cell_follows_its_index_maps_in_both_passes() {
    let trials = mapped::cells(16, 2).into_iter().chain((0..12).map(mapped::random_convolution));
    check_all(trials, |trial| follows_index_maps(&trial.gradient().strategy(Strategy::Stepped), &hopper()));
}
