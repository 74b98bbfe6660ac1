//! Generated CUDA compiles, which needs NVRTC but no GPU: `cargo test --test nvrtc -- --ignored`.
//!
//! Compiling is slow, so the architectures take turns.

mod common;

use std::fmt;

use common::failures::check_all;
use common::suites::{self, STEPPED, rotate};
use common::trial::Trial;
use common::{backward, linear, matrices, mixed, operations};
use wavefold::models::Kind;
use wavefold::{Precision, Strategy};
use wavefold_codegen::Target;
use wavefold_runtime::cuda::compile;

const ARCHITECTURES: [&str; 5] = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"];

struct Job(Trial, Target);

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.0, self.1.arch)
    }
}

fn targets() -> impl Iterator<Item = Target> + Clone {
    ARCHITECTURES.into_iter().map(|arch| Target::named(arch).unwrap())
}

fn in_turn(trials: impl IntoIterator<Item = Trial>) -> impl Iterator<Item = Job> {
    trials.into_iter().zip(targets().cycle()).map(|(trial, target)| Job(trial, target))
}

#[track_caller]
fn assert_compile(jobs: impl Iterator<Item = Job>) {
    check_all(jobs, |Job(trial, target)| {
        let plan = trial.plan(target)?;
        let log = compile(&plan.cuda(), &target.arch)?.log;
        if let Some(warning) = log.lines().find(|line| line.contains("warning")) {
            return Err(warning.into());
        }
        let missing = plan.kernels.values().find(|kernel| !log.contains(&format!("'{}'", kernel.name)));
        missing.map_or(Ok(()), |kernel| Err(format!("there is no kernel {}", kernel.name).into()))
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_strategy_and_exchange_for_every_architecture() {
    assert_compile(targets().flat_map(|target| {
        suites::every_way(&target).into_iter().map(move |trial| Job(trial, target.clone()))
    }));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_stepped_variant_in_every_precision() {
    let trial = Trial::of_kind(Kind::Gru, [9, 20, 1, 2]);
    let trials = STEPPED.map(|strategy| trial.strategy(strategy));
    assert_compile(in_turn(
        trials.iter().flat_map(|trial| Precision::ALL.iter().map(|&it| trial.precision(it))),
    ));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_library_cell() {
    let trials = Kind::ALL.iter().enumerate().flat_map(|(turn, &kind)| {
        let trial = Trial::of_kind(kind, [256, rotate(&[30, 64, 100], turn), 1, 2]);
        let stepped = trial.strategy(Strategy::Stepped).precision(rotate(Precision::ALL, turn + 1));
        [trial.precision(rotate(Precision::ALL, turn)), stepped]
    });
    assert_compile(in_turn(trials));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_persistent_kernels() {
    let trials = mixed::families([8, 512, 2]).into_iter().chain([mixed::sampler([8, 512, 9], 1)]);
    assert_compile(in_turn(
        trials.enumerate().map(|(turn, trial)| trial.precision(rotate(Precision::ALL, turn))),
    ));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_deep_and_ragged_stacks() {
    let trials = [suites::deep_stacks, suites::ragged_tiles].map(|suite| suite(&suites::hopper())).concat();
    assert_compile(trials.into_iter().map(|trial| Job(trial, suites::hopper())));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_wide_layers_and_fused_reductions() {
    let trials = common::wide::stacks(&suites::hopper(), common::wide::WAYS.len());
    assert_compile(
        trials.into_iter().chain(common::fused::programs()).map(|trial| Job(trial, suites::hopper())),
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_random_models() {
    let others = suites::nests().take(6).chain(suites::tangles().take(3)).chain(suites::stacks().take(3));
    assert_compile(in_turn(
        suites::resident_cells().take(20).chain(others.flat_map(suites::stepped_and_auto)),
    ));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_gallery_and_stacks_with_options() {
    let gallery = suites::gallery().map(|trial| trial.strategy(Strategy::Stepped));
    assert_compile(in_turn(gallery.chain(suites::stacks_with_options().step_by(2))));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_models_with_awkward_names() {
    assert_compile(in_turn(suites::awkwardly_named()));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_linear_scans() {
    assert_compile(in_turn(linear::cells().take(7).chain(linear::models()).chain([linear::extremes()])));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_gradients() {
    let anywhere = backward::library_cells()
        .step_by(7)
        .chain(backward::reductions())
        .chain(backward::programs(1).take(2))
        .chain(backward::checkpointed().take(1));
    let layouts = backward::layouts(&suites::hopper()).into_iter().step_by(8);
    assert_compile(in_turn(anywhere).chain(layouts.map(|trial| Job(trial, suites::hopper()))));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_operation_in_every_dtype() {
    let parallel = operations::elementwise().chain(operations::rows()).chain(operations::gradients());
    assert_compile(in_turn(
        parallel.chain(operations::recurrences().step_by(3)).chain([operations::whole_quotients()]),
    ));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_convolutions_and_graphs() {
    let trials = common::mapped::cells(2, 2).into_iter().enumerate();
    assert_compile(in_turn(trials.map(|(turn, trial)| {
        trial.gradient().strategy(Strategy::Stepped).precision(rotate(Precision::ALL, turn))
    })));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_random_operations() {
    assert_compile(in_turn(suites::operations().step_by(5)));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_chunks_for_every_architecture() {
    let sizes = matrices::Sizes { batch: 2, length: 16, heads: 2, keys: 64, values: 48 };
    assert_compile(in_turn(matrices::RULES[..5].iter().map(|rule| rule.trial(sizes).gradient())));
}
