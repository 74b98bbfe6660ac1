//! The tuner, and the choice of a card.

use std::time::SystemTime;

use wavefold::models::Kind;
use wavefold::{Device, Precision, Stage, Strategy};

use super::harness::{Loaded, alone};
use crate::common::failures::{Outcome, say};
use crate::common::trial::Trial;

#[test]
#[ignore = "needs a GPU"]
fn gpu_tuning_keeps_the_fastest_plan_gives_right_values_and_is_remembered() -> Outcome {
    let _alone = alone();
    let mut trial =
        Trial::of_kind(Kind::Lstm, [16, 64, 12, 2]).precision(Precision::F16).strategy(Strategy::Auto);
    // The name is part of the record's key, so nothing is remembered for this one.
    trial.model = trial.model.with_name(&format!("new {}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos()));
    let mut first = Loaded::new(&trial)?;
    let (untuned, mut steps) = (first.runner.inspect(Stage::Cuda)?, Vec::new());
    let tuning = first.runner.tune(&trial.inputs, |progress| {
        steps.push(progress.trials.len());
        say(progress);
    })?;
    assert!(!tuning.is_remembered && tuning.trials.len() > 1);
    assert!(steps.into_iter().eq(0..=tuning.trials.len()));
    let times = tuning.trials.iter().map(|tried| Ok((tried.median_ms.clone()?, &tried.plan)));
    let fastest = times.collect::<Outcome<Vec<_>>>()?.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
    assert_eq!(tuning.chosen.as_ref(), fastest.map(|(_, plan)| plan));
    let (outputs, tuned) = (first.agrees(&trial.inputs)?, first.runner.inspect(Stage::Cuda)?);
    assert_eq!(tuned == untuned, tuning.chosen.as_ref() == Some(&tuning.trials[0].plan));

    // The winner outlasts a call of other sizes, and serves another length.
    for shape in [[3, 64, 12, 2], [16, 64, 40, 2]] {
        first.agrees(&Trial::of_kind(Kind::Lstm, shape).inputs)?;
    }
    assert!(first.runner.inspect(Stage::Cuda)? == tuned);

    let mut second = Loaded::new(&trial)?;
    assert!(second.runner.inspect(Stage::Cuda)? == untuned, "an untuned runner heeds the record");
    let again = second.runner.tune(&trial.inputs, |progress| panic!("not remembered: {progress}"))?;
    assert!(again.is_remembered && again.trials.is_empty());
    assert_eq!(again.chosen, tuning.chosen);
    assert!(second.runner.inspect(Stage::Cuda)? == tuned);
    assert_eq!(second.run(&trial.inputs)?, outputs);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_card_that_is_not_there_is_an_error_that_lists_the_others() {
    let first = Device::cuda_at(0).unwrap().to_string();
    let (name, _) = first.rsplit_once(" (").unwrap();
    let message = Device::cuda_at(999).unwrap_err().to_string();
    assert!(message.contains("no GPU 999") && message.contains(&format!("cuda:0 ({name})")), "{message}");
}
