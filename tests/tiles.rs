//! A cell that owns its state is one launch, forward and backward. Needs no GPU.

mod common;

use common::failures::{Outcome, check_all};
use common::owned::{self, TILE};
use common::suites::hopper;
use common::trial::Trial;
use wavefold::{Array, Arrays, internal};
use wavefold_codegen::{Command, Launch, Plan, Target};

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
    check_all(families(2048), |trial| has_tile_launches(&trial.gradient(), &hopper(), 2));
}

#[test]
fn random_cells_have_a_tile_kernel() {
    check_all(owned::random().take(18), |trial| {
        trial.run_so(&hopper(), TILE).ok_or("it has none")?.plan(&hopper())?;
        Ok(())
    });
}

/// The memory of a call with the same arrays, but this long.
fn bytes_at(trial: &Trial, plan: &Plan, length: usize) -> Outcome<usize> {
    let longer = trial.inputs.iter().map(|(name, array)| {
        let is_sequence = array.shape()[1] == trial.inputs["input 0"].shape()[1];
        let mut shape = array.shape().to_vec();
        shape[1] = if is_sequence { length } else { shape[1] };
        (name, Array::zeros(shape))
    });
    let sizes = internal::bind(&trial.model, &Arrays::from_iter(longer))?;
    Ok(plan.storage().into_iter().map(|storage| plan.bytes(storage, &sizes)).sum())
}

#[test]
fn a_backward_pass_keeps_only_some_of_the_large_states() {
    let (batch, heads, size, length) = (8, 4, 128, 256);
    let all_states = batch * heads * size * size * length * size_of::<f32>();
    check_all(owned::matrices([batch, 3, heads, size]), |trial| {
        let gradient = trial.gradient();
        let bytes = bytes_at(&gradient, &gradient.plan(&hopper())?, length)?;
        if bytes < all_states / 2 { Ok(()) } else { Err(format!("it takes {bytes} bytes").into()) }
    });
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
