//! Which scans run parallel over time, and that taking them apart keeps their meaning. Needs no GPU.

mod common;
mod levels;

use std::sync::Arc;

use common::failures::{Outcome, check_all};
use common::linear::{self, is_linear};
use common::suites::{self, STEPPED, hopper};
use common::trial::{ANY, Trial, Way};
use levels::{Case, order};
use wavefold::models::Kind;
use wavefold::{Array, Arrays, List, Model, Strategy, Tensor, dims, internal};
use wavefold_codegen::{Command, Storage};

fn is_detected(trial: &Trial) -> Outcome {
    if is_linear(trial, &hopper())? { Ok(()) } else { Err("it is not linear".into()) }
}

#[test]
fn linear_cells_are_detected_in_every_spelling() {
    check_all(linear::cells().take(60).chain(linear::models()).chain([linear::extremes()]), is_detected);
}

#[test]
fn coupled_carries_are_detected_with_their_gradients() {
    check_all(linear::coupled(200).into_iter().chain(linear::coupled_forms(200)), |trial| {
        is_detected(trial)?;
        is_detected(&trial.gradient())
    });
}

#[test]
fn the_gradients_of_a_filters_weights_need_no_scan_of_their_own() {
    check_all(linear::coupled(200).into_iter().take(2), |trial| {
        match trial.gradient().recurrences(&hopper())?[..] {
            [_, _] => Ok(()),
            ref others => Err(format!("{others:?}").into()),
        }
    });
}

#[test]
fn other_cells_are_not() {
    type Step = fn([Tensor; 2], Tensor) -> [Tensor; 2];
    let steps: [(&str, Step); 8] = [
        ("squashed", |[g, h], x| [(g + x).tanh(), h + x]),
        ("squared", |[g, h], x| [g * g + x, h + x]),
        ("divisor", |[g, h], x| [x / g, h + x]),
        ("maximum", |[g, h], x| [g.max(x), h + x]),
        ("own mask", |[g, h], x| [g.less(x).select(g + x, x), h + x]),
        ("largest", |[g, h], x| [g.row_max() * x, h + x]),
        ("product of two", |[g, h], x| [g - x * h, h * g]),
        ("fed by a linear one", |[g, h], x| [(g + h).tanh(), h + x]),
    ];
    let trials = steps.map(|(name, step)| {
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("input", dims!["length", 4]);
            let [g, h] = xs.fold([Tensor::full([4], 1.0), Tensor::zeros([4])], step);
            io.output("output", g + h);
        });
        Trial::new(name, (model.unwrap(), Arrays::from([("input", Array::zeros([9, 4]))])))
    });
    let library = Kind::ALL.iter().map(|&kind| Trial::of_kind(kind, [2, 8, 9, 2]));
    check_all(trials.into_iter().chain(library), |trial| {
        let generators = trial.strategy(Strategy::Auto).recurrences(&hopper())?;
        if let ["persistent" | "resident" | "stepped" | "tile"] = generators[..] {
            Ok(())
        } else {
            Err(format!("{generators:?}").into())
        }
    });
}

/// The trial's schedule with every stage taken apart that can be, if one can.
fn separated(trial: &Trial) -> Option<Case> {
    let mut case = Case::new((trial.model.clone(), trial.inputs.clone()));
    let whole = case.schedule.clone();
    for stage in (0..whole.run.len()).rev() {
        if let Some(after) = case.schedule.separate(stage, 32) {
            case.schedule = after.schedule.into();
        }
    }
    (!Arc::ptr_eq(&whole, &case.schedule)).then_some(case)
}

#[test]
fn a_separated_schedule_means_the_same() {
    let others = suites::nests().take(150).chain(suites::tangles().take(150));
    let others = others.filter(|trial| separated(trial).is_some());
    let coupled = linear::coupled(9).into_iter().flat_map(|trial| [trial.gradient(), trial]);
    check_all(linear::cells().take(28).chain(linear::models()).chain(coupled).chain(others), |trial| {
        let case = separated(trial).ok_or("nothing is linear")?;
        order::check(&case.schedule, &case.sizes)?;
        Ok(case.compare()?)
    });
}

#[test]
fn the_extremes_are_within_reach_of_a_plain_loop_in_f32() {
    let trial = linear::extremes();
    assert_eq!(linear::compare_each(&trial, &separated(&trial).unwrap().execute().0), Ok(()));
}

#[test]
fn another_strategy_can_be_forced() {
    let [min_gru, ..] = linear::models();
    check_all(STEPPED.map(|strategy| min_gru.strategy(strategy)), |trial| {
        if trial.recurrences(&hopper())? == ["stepped"] { Ok(()) } else { Err("it is not stepped".into()) }
    });
}

#[test]
fn a_longer_scan_takes_more_chunks_but_the_same_cuda_and_workspace() {
    let [short, long] = [64, 70_000].map(|length| {
        let trial = linear::state_space(length, false);
        let (plan, sizes) =
            (trial.plan(&hopper()).unwrap(), internal::bind(&trial.model, &trial.inputs).unwrap());
        let own = plan.storage().into_iter().filter(|storage| matches!(storage, Storage::Scratch(_)));
        let workspace: usize = own.map(|storage| plan.bytes(storage, &sizes)).sum();
        (plan.cuda(), workspace, plan.commands(&sizes))
    });
    assert!(short.0 == long.0 && short.1 == long.1);
    assert_eq!(long.2.len(), short.2.len() + 2);
    assert!(long.2.iter().any(|command| matches!(command, Command::Launch(launch) if launch.blocks > 50)));
}

#[test]
fn a_state_too_large_to_store_for_every_step_stays_in_its_wavefront() {
    let is_linear_at = |width: usize| {
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("input", dims!["length", 1]);
            let step = |h: Tensor, x: Tensor| (0.5 * h + x, h.row_max());
            io.output("output", xs.scan(Tensor::zeros([width]), step).1);
        });
        let trial = Trial::new("wide", (model.unwrap(), Arrays::from([("input", Array::zeros([9, 1]))])));
        is_linear(&trial.strategy(Strategy::Auto), &hopper()).unwrap()
    };
    assert_eq!([8, 4096].map(is_linear_at), [true, false]);
}

#[test]
fn the_ranking_of_a_linear_scan_lists_what_runs() {
    let trial = linear::state_space(300, false);
    assert!(trial.run_so(&hopper(), Way { generator: Some("linear"), is_rewritten: true, ..ANY }).is_some());
    for generator in ["linear", "stepped"] {
        let ranked = trial.run_so(&hopper(), Way { generator: Some(generator), ..ANY }).unwrap();
        assert_eq!(ranked.recurrences(&hopper()).unwrap(), [generator]);
    }
}
