//! A linear matrix state is recognised in any spelling, means the same afterwards, and runs in chunks. Needs no GPU.

mod common;

use common::failures::{Outcome, check_all};
use common::matrices::{self, GATED_DELTA, LOW_RANK, NEAR_MISSES, RULES, Sizes};
use common::suites::hopper;
use common::trial::Trial;
use wavefold::{Precision, Scenario, Stage, internal};
use wavefold_codegen::{PRELUDE_START, Target};

const TINY: Sizes = Sizes { batch: 2, length: 4, heads: 2, keys: 16, values: 16 };
/// Plans do not depend on the length, once it fills a chunk.
const LARGE: Sizes = Sizes { batch: 8, length: 16, heads: 16, keys: 64, values: 64 };

fn means_the_same(trial: &Trial) -> Outcome {
    let rewritten = internal::with_matrix_steps(&trial.model).ok_or("it is not recognised")?;
    let error = rewritten.interpret(&trial.inputs)?.relative_error(&trial.model.interpret(&trial.inputs)?);
    if error < 1e-6 { Ok(()) } else { Err(format!("the rewrite is off by {error:.1e}").into()) }
}

fn chunked_stages(trial: &Trial, target: &Target) -> Outcome<usize> {
    Ok(trial.recurrences(target)?.into_iter().filter(|&it| it == "chunked").count())
}

#[test]
fn the_rewrite_keeps_values_and_gradients() {
    check_all(matrices::all(TINY), |trial| means_the_same(&trial.gradient()));
}

#[test]
fn sides_that_are_no_multiple_of_eight_are_padded() {
    let sizes = Sizes { keys: 19, values: 17, ..TINY };
    check_all([GATED_DELTA, LOW_RANK].map(|rule| rule.trial(sizes).gradient()), means_the_same);
}

#[test]
fn what_is_not_linear_is_left_alone() {
    for rule in NEAR_MISSES {
        assert!(internal::with_matrix_steps(&rule.trial(TINY).model).is_none(), "{}", rule.name);
    }
}

#[test]
fn each_rule_gets_the_narrowest_form() {
    for rule in RULES {
        let plan = rule.trial(LARGE).plan(&hopper()).unwrap().to_string();
        let heading = format!("chunked: 16 heads of 64 keys by 64 values, {}\n", rule.form);
        assert!(plan.contains(&heading), "{}: {plan}", rule.name);
    }
}

#[test]
fn both_passes_run_in_chunks_in_any_setting() {
    check_all(matrices::all(LARGE), |trial| match chunked_stages(&trial.gradient(), &hopper())? {
        2 => Ok(()),
        count => Err(format!("{count} stages run in chunks").into()),
    });
}

#[test]
fn heads_of_any_size_run_in_chunks_on_any_architecture() {
    for (arch, size) in [("sm_80", 128), ("sm_86", 128), ("sm_120", 64), ("sm_90a", 256), ("sm_90a", 96)] {
        let trial = GATED_DELTA.trial(Sizes { batch: 2, keys: size, values: size, ..LARGE });
        let trial = trial.precision(Precision::F16).gradient();
        assert_eq!(chunked_stages(&trial, &Target::named(arch).unwrap()).unwrap(), 2, "{size} on {arch}");
    }
}

#[test]
fn norms_and_gates_take_no_launches_of_their_own() {
    let trial = GATED_DELTA.trial(LARGE);
    assert_eq!(trial.launches(&hopper()).unwrap(), 1);
    let inputs = ["input q", "input k", "input v", "input a", "input b", "first"];
    let gradient = trial.gradient_with(|it| it.inputs(inputs).weights([""; 0])).unwrap();
    assert_eq!(gradient.launches(&hopper()).unwrap(), 3);
}

#[test]
fn short_calls_exact_precisions_and_pinned_calls_run_step_by_step() {
    let trial = GATED_DELTA.trial(LARGE);
    let one_step = GATED_DELTA.trial(Sizes { length: 1, ..LARGE });
    for trial in [one_step, trial.precision(Precision::F32), trial.precision(Precision::Tf32)] {
        assert_eq!(chunked_stages(&trial, &hopper()).unwrap(), 0, "{trial}");
    }
    let pinned = |batch, length| {
        let scenario = Scenario::new().options(&trial.options().step_by_step(true));
        trial.model.inspect(Stage::Cuda, &scenario.size("batch", batch).size("length", length)).unwrap()
    };
    assert!(!pinned(8, 2048).contains("wf::Chunk"));
    assert!(pinned(8, 2048) == pinned(1, 1) && pinned(1, 1) == pinned(300, 20));
}

#[test]
fn few_long_sequences_are_cut_into_pieces() {
    let trial = GATED_DELTA.trial(Sizes { batch: 1, heads: 2, keys: 128, values: 128, ..LARGE });
    let (plan, mut sizes) =
        (trial.plan(&hopper()).unwrap(), internal::bind(&trial.model, &trial.inputs).unwrap());
    assert_eq!(plan.commands(&sizes).len(), 1);
    sizes.values_mut().filter(|size| **size == LARGE.length).for_each(|size| *size = 32768);
    assert_eq!(plan.commands(&sizes).len(), 2);
}

#[test]
fn training_keeps_one_state_for_many_steps() {
    let trial = GATED_DELTA.trial(Sizes { length: 256, batch: 1, ..LARGE }).gradient();
    let (plan, sizes) =
        (trial.plan(&hopper()).unwrap(), internal::bind(&trial.model, &trial.inputs).unwrap());
    let used = plan.addressed_by(&plan.commands(&sizes));
    let all_states = 256 * LARGE.heads * LARGE.keys * LARGE.values * size_of::<f32>();
    assert!(used.into_iter().all(|storage| plan.bytes(storage, &sizes) <= all_states / 16));
}

#[test]
fn the_kernel_reads_well() {
    let cuda = GATED_DELTA.trial(LARGE).plan(&hopper()).unwrap().cuda();
    insta::assert_snapshot!(cuda.split_once(PRELUDE_START).unwrap().0);
}
