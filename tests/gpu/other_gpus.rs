//! The plans that other GPUs get, run on this one. Those for older architectures are built as PTX for them.

use wavefold::models::Kind;
use wavefold::{Precision, Strategy};
use wavefold_codegen::{Command, Target};

use super::harness::{Loaded, check_on_gpu, target};
use crate::common::suites::{self, rotate};
use crate::common::trial::Trial;
use crate::common::{backward, fused, linear};

/// A typical card of an architecture, as far as this GPU can stand in for it.
fn stand_in(arch: &str) -> Target {
    let (own, mut other) = (target(), Target::named(arch).unwrap());
    other.sm_count = other.sm_count.min(own.sm_count);
    other
        .resident_clusters
        .iter_mut()
        .zip(&own.resident_clusters)
        .for_each(|(count, &most)| *count = most.min(*count));
    if !other.resident_clusters.is_empty() {
        // Blackwell's PTX cannot run on Hopper. Plain `sm_90` gets the same source: clusters, but no warpgroups.
        other.arch = "sm_90".into();
    }
    other
}

/// Some of every kind of plan. Each architecture takes other ones, by its `turn`.
fn trials(target: &Target, turn: usize) -> Vec<Trial> {
    let large = [
        (Kind::Lstm, [64, 256, 5, 3]),
        (Kind::Gru, [9, 600, 4, 2]),
        (Kind::LayerNormLstm, [33, 256, 4, 2]),
        (Kind::Lstm, [130, 1024, 3, 1]),
    ];
    let large = large.into_iter().zip(turn..).flat_map(|((kind, shape), turn)| {
        let trial = Trial::of_kind(kind, shape).precision(rotate(Precision::ALL, turn));
        [trial.strategy(Strategy::Auto), trial.strategy(Strategy::Stepped)]
    });
    let mut trials = [suites::every_way(target), large.collect()].concat();
    trials.extend(suites::resident_cells().skip(turn).step_by(29));
    trials.extend(
        suites::library_cells().into_iter().skip(turn).step_by(13).map(|it| it.strategy(Strategy::Auto)),
    );
    trials.extend(suites::deep_stacks(target).into_iter().skip(turn % 2).step_by(3));
    trials.extend(suites::ragged_tiles(target).into_iter().skip(turn).step_by(5));
    trials.extend(backward::library_cells().skip(turn).step_by(7).map(|it| it.strategy(Strategy::Auto)));
    trials.extend(backward::reductions().skip(turn % 2).take(1));
    trials.extend([rotate(&[0, 1, 2], turn)].map(|model| linear::models()[model].clone()));
    trials.extend(fused::small_programs().into_iter().skip(turn % 3).take(1));
    trials
}

#[track_caller]
fn check_plans_of(arch: &str, turn: usize) {
    let target = stand_in(arch);
    check_on_gpu(trials(&target, turn), |trial| {
        let plan = trial.plan(&target)?;
        for blocks in plan.kernels.values().map(|kernel| kernel.blocks) {
            assert!(blocks.shared_bytes <= target.shared_bytes);
            assert!(blocks.cluster == 1 || blocks.cluster < target.resident_clusters.len());
        }
        Loaded::planned_for(&target, trial)?.agrees(&trial.inputs).map(drop)
    });
}

#[test]
#[ignore = "needs a GPU with 163 KiB of shared memory"]
fn gpu_the_plans_of_ampere_agree_with_the_interpreter() {
    check_plans_of("sm_80", 0);
}

#[test]
#[ignore = "needs a GPU of compute capability 8.9 or later"]
fn gpu_the_plans_of_ada_agree_with_the_interpreter() {
    check_plans_of("sm_89", 1);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_the_plans_of_a_large_blackwell_agree_with_the_interpreter() {
    check_plans_of("sm_100", 2);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_the_plans_of_a_small_blackwell_agree_with_the_interpreter() {
    check_plans_of("sm_120", 3);
}

/// A GPU that processes share may hold fewer blocks than it reports. Here the planner is told of too many.
#[test]
#[ignore = "needs a GPU"]
fn gpu_a_plan_whose_blocks_do_not_fit_together_is_made_smaller() {
    let own = target();
    let resident_clusters = own.resident_clusters.iter().map(|count| 4 * count).collect();
    let claimed = Target { sm_count: 4 * own.sm_count, resident_clusters, ..own.clone() };
    let trial = Trial::of_kind(Kind::Lstm, [128, 256, 4, 12]).precision(Precision::F16);
    let without_clusters = Trial { clusters: false, ..trial.clone() };
    check_on_gpu([trial.strategy(Strategy::Auto), trial, without_clusters], |trial| {
        let plan = trial.plan(&claimed)?;
        let is_too_large = |command: &Command| {
            matches!(command, Command::Launch(launch)
                if plan.kernels[launch.kernel].blocks.cooperative && launch.blocks > 2 * own.sm_count)
        };
        assert!(
            plan.commands(&wavefold::internal::bind(&trial.model, &trial.inputs)?).iter().any(is_too_large)
        );
        Loaded::planned_for(&claimed, trial)?.two_calls().map(drop)
    });
}
