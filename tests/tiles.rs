//! A cell that owns its state is one launch, forward and backward. Needs no GPU.

mod common;

use common::failures::{Outcome, check_all};
use common::multiplied;
use common::owned::{self, TILE};
use common::suites::hopper;
use common::trial::Trial;
use wavefold::{Array, Arrays, Precision, internal};
use wavefold_codegen::{Command, Engine, Launch, Plan, Target};

fn recurrent_launches<'c>(plan: &Plan, commands: &'c [Command]) -> Vec<&'c Launch> {
    let recurrences = plan.work().into_iter().filter(|work| work.is_recurrent);
    let kernels = Vec::from_iter(recurrences.flat_map(|work| work.kernels()));
    let launches =
        commands.iter().filter_map(|it| if let Command::Launch(it) = it { Some(it) } else { None });
    launches
        .filter(|it| kernels.contains(&it.kernel) && !plan.kernels[it.kernel].name.contains("add_parts"))
        .collect()
}

/// Fails unless tile kernels run this many recurrences, each in one launch.
fn has_tile_launches(trial: &Trial, target: &Target, count: usize) -> Outcome {
    let (plan, generators) = (trial.plan(target)?, trial.recurrences(target)?);
    let commands = plan.commands(&internal::bind(&trial.model, &trial.inputs)?);
    let launches = recurrent_launches(&plan, &commands).len();
    if generators == vec!["tile"; count] && launches == count {
        Ok(())
    } else {
        Err(format!("{generators:?} in {launches} launches").into())
    }
}

fn families(small_batch: usize) -> Vec<Trial> {
    [owned::small(small_batch, 200), owned::matrices([4, 200, 4, 64])].concat()
}

#[test]
fn each_family_is_one_launch_on_any_architecture() {
    for arch in ["sm_90a", "sm_86"] {
        let target = Target::named(arch).unwrap();
        check_all(families(32).into_iter().chain([owned::walk()]), |trial| {
            has_tile_launches(trial, &target, 1)
        });
    }
}

#[test]
fn each_backward_pass_is_one_more() {
    // A backward pass is linear, so that of an elementwise cell with few rows runs parallel over time instead.
    let (warping, others): (Vec<_>, Vec<_>) =
        families(2048).into_iter().partition(|it| it.name == "warping row");
    check_all(others, |trial| has_tile_launches(&trial.gradient(), &hopper(), 2));
    // With this many rows, persistent kernels are expected to take its running sums sooner.
    assert_eq!(warping[0].gradient().recurrences(&hopper()).unwrap(), ["persistent"; 2]);
}

#[test]
fn random_cells_have_a_tile_kernel() {
    check_all(owned::random().take(18), |trial| {
        trial.run_so(&hopper(), TILE).ok_or("it has none")?.plan(&hopper())?;
        Ok(())
    });
}

/// The checkpoints of a call with the same arrays but this long, and all its memory.
fn bytes_at(trial: &Trial, plan: &Plan, length: usize) -> Outcome<[usize; 2]> {
    let longer = trial.inputs.iter().map(|(name, array)| {
        let is_sequence = array.shape()[1] == trial.inputs["input 0"].shape()[1];
        let mut shape = array.shape().to_vec();
        shape[1] = if is_sequence { length } else { shape[1] };
        (name, Array::zeros(shape))
    });
    let (sizes, all) = (internal::bind(&trial.model, &Arrays::from_iter(longer))?, plan.storage());
    let checkpoints = Vec::from_iter(all.iter().copied().filter(|&it| plan.name(it) == "checkpoints"));
    Ok([checkpoints, all].map(|storage| storage.into_iter().map(|it| plan.bytes(it, &sizes)).sum()))
}

/// Fails unless a further step takes at most a quarter of its states for checkpoints, and this many vectors beside.
fn keeps_few_states(gradient: &Trial, [matrices, size]: [usize; 2], most_vectors: usize) -> Outcome {
    let plan = gradient.plan(&hopper())?;
    let (short, long) = (bytes_at(gradient, &plan, 128)?, bytes_at(gradient, &plan, 256)?);
    let [checkpoints, all] =
        [0, 1].map(|at| (long[at] - short[at]) / (128 * matrices * size * size_of::<f32>()));
    if (1..=size / 4 + 1).contains(&checkpoints) && all - checkpoints <= most_vectors {
        Ok(())
    } else {
        Err(format!("a step takes {checkpoints} vectors for checkpoints, and {all} in all").into())
    }
}

#[test]
fn a_backward_pass_keeps_only_some_of_the_large_states() {
    check_all(owned::matrices([8, 3, 4, 128]), |trial| keeps_few_states(&trial.gradient(), [8 * 4, 128], 28));
}

#[test]
fn so_does_each_layer_of_a_stack() {
    keeps_few_states(&owned::layers(128, 3).gradient(), [128 * 3, 64], 16).unwrap();
}

#[test]
fn resets_ragged_rows_reversal_and_single_steps_keep_a_tile_kernel() {
    check_all(owned::forms(256, 20), |trial| {
        has_tile_launches(trial, &hopper(), 1)?;
        has_tile_launches(&trial.gradient(), &hopper(), 2)
    });
}

#[test]
fn large_matmuls_of_a_state_use_the_tensor_cores_in_both_passes() {
    let ampere = Target::named("sm_80").unwrap();
    check_all(multiplied::trials(16, 3, [8, 16, 64]), |trial| {
        for (target, precision) in [(&hopper(), Precision::F32), (&ampere, Precision::Bf16)] {
            let plan = trial.gradient().precision(precision).plan(target)?;
            let layouts = plan.work().into_iter().filter(|work| work.is_recurrent).map(|work| work.layout);
            if !layouts.map(|it| TILE.by(Engine::Warp).holds_for(&it)).eq([true; 2]) {
                return Err(plan.to_string().into());
            }
        }
        Ok(())
    });
}

#[test]
fn inputs_that_overfill_shared_memory_are_streamed() {
    let gradient = multiplied::memory(128, 3).gradient();
    has_tile_launches(&gradient, &hopper(), 2).unwrap();
    assert!(gradient.plan(&hopper()).unwrap().cuda().contains("wf::fetch_into_l2"));
}

#[test]
fn a_sum_is_finished_before_it_meets_a_factor_that_may_be_infinite() {
    let cuda = owned::infinite_factors().run_so(&hopper(), TILE).unwrap().plan(&hopper()).unwrap().cuda();
    assert!(cuda.contains("wf::among_lanes") && !cuda.contains("parts_tile"), "{cuda}");
}

#[test]
fn independent_columns_fill_the_gpu_when_heads_are_few() {
    check_all(owned::matrices([4, 3, 8, 128]), |trial| {
        let gradient = trial.gradient();
        let plan = gradient.plan(&hopper())?;
        let commands = plan.commands(&internal::bind(&gradient.model, &gradient.inputs)?);
        match recurrent_launches(&plan, &commands)[..] {
            [forward, backward] if forward.blocks.min(backward.blocks) >= 128 => Ok(()),
            _ => Err(format!("{commands:?}").into()),
        }
    });
}

#[test]
fn checkpoints_of_the_users_own_leave_every_recurrence_a_tile_kernel() {
    check_all(owned::matrices([2, 30, 2, 16]).into_iter().take(2), |trial| {
        let generators = trial.gradient_with(|it| it.checkpoint_over("length"))?.recurrences(&hopper())?;
        if generators.iter().all(|&it| it == "tile") { Ok(()) } else { Err(format!("{generators:?}").into()) }
    });
}
