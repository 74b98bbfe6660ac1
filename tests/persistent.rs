//! A cell that mixes large matmuls with anything else is one launch, forward and backward. Needs no GPU.

mod common;

use common::failures::{Outcome, check_all};
use common::mixed::{self, PERSISTENT};
use common::suites::hopper;
use common::trial::Trial;
use wavefold::internal;
use wavefold_codegen::{Command, Plan, Target, Work};

fn recurrences(plan: &Plan) -> Vec<&Work> {
    plan.work().into_iter().filter(|work| work.is_recurrent).collect()
}

/// The launches of each recurrence. Fails unless all are persistent.
fn launches(trial: &Trial, target: &Target) -> Outcome<Vec<usize>> {
    let plan = trial.plan(target)?;
    let commands = plan.commands(&internal::bind(&trial.model, &trial.inputs)?);
    let each = recurrences(&plan).into_iter().map(|work| {
        let is_own =
            |it: &&Command| matches!(it, Command::Launch(launch) if work.kernels().contains(&launch.kernel));
        match work.layout.generator {
            "persistent" => Ok(commands.iter().filter(is_own).count()),
            other => Err(format!("it runs {other}").into()),
        }
    });
    each.collect()
}

fn phases(trial: &Trial) -> usize {
    let plan = trial.run_so(&hopper(), PERSISTENT).unwrap().plan(&hopper()).unwrap();
    recurrences(&plan)[0].phases.as_ref().expect("it is persistent").workers.len()
}

#[test]
fn each_family_is_one_launch_for_each_pass_on_any_architecture() {
    for (arch, batch) in [("sm_90a", 32), ("sm_86", 1)] {
        check_all(mixed::families([batch, 512, 2]), |trial| {
            let launches = launches(&trial.gradient(), &Target::named(arch).unwrap())?;
            if launches == [1, 1] { Ok(()) } else { Err(format!("{launches:?}").into()) }
        });
    }
}

#[test]
fn random_cells_have_a_persistent_kernel() {
    check_all(mixed::random().take(10), |trial| {
        let Some(trial) = trial.run_so(&hopper(), PERSISTENT) else {
            return Err(trial.plan(&hopper())?.to_string().into());
        };
        trial.plan(&hopper())?;
        Ok(())
    });
}

#[test]
fn more_rows_than_the_blocks_hold_take_several_launches() {
    let small = Target { sm_count: 6, ..hopper() };
    let trial = mixed::families([200, 64, 1]).remove(0).run_so(&small, PERSISTENT).unwrap();
    assert_eq!(launches(&trial, &small).unwrap(), [3]);
}

#[test]
fn a_step_has_two_phases_for_each_matmul_that_the_next_step_waits_for() {
    // The world model's head has two more, which overlap the next step.
    let counts = mixed::families([80, 512, 2]).iter().take(2).map(phases).collect::<Vec<_>>();
    assert_eq!(counts, [4, 6]);
    assert_eq!(phases(&mixed::sampler([80, 512, 9], 1)), 2);
}

#[test]
fn a_loop_that_ends_early_is_left() {
    let skips = |trial: Trial| recurrences(&trial.plan(&hopper()).unwrap())[0].layout.skips_idle_steps;
    assert!(skips(mixed::sampler([8, 512, 100], 1)));
    assert!(!skips(mixed::families([8, 512, 2]).remove(0)));
}

#[test]
fn the_gradients_of_attention_store_no_memory_for_each_step() {
    let at = |length: usize| mixed::families([8, 512, length]).remove(0).gradient();
    let plan = at(1).plan(&hopper()).unwrap();
    let bytes = |trial: Trial| {
        let sizes = internal::bind(&trial.model, &trial.inputs).unwrap();
        plan.storage().into_iter().map(|storage| plan.bytes(storage, &sizes)).sum::<usize>()
    };
    let memory_bytes = size_of_val(at(1).inputs["memory"].data());
    let step_bytes = (bytes(at(40)) - bytes(at(20))) / 20;
    assert!(
        step_bytes < memory_bytes * 3 / 4,
        "a step takes {step_bytes} bytes, and the memory {memory_bytes}"
    );
}
