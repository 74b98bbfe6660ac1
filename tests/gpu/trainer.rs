//! Weights that change on the device, dropout, and training.

use wavefold::models::{Kind, Stack};
use wavefold::{Array, Arrays, Device, Model, Options, Precision, Strategy};

use super::harness::{check_on_gpu, scaled};
use crate::common::changes::{self, compare};
use crate::common::training;

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_runner_follows_its_weights() {
    let stacks = changes::stacks_to_change();
    let ways = [
        (Precision::F32, Strategy::Auto),
        (Precision::F16, Strategy::Auto),
        (Precision::F32, Strategy::Stepped),
    ];
    check_on_gpu(0..stacks.len() * ways.len(), |case| {
        let (precision, strategy) = ways[case % ways.len()];
        let options = Options::new().precision(precision).strategy(strategy);
        changes::follows_its_weights(&stacks[case / ways.len()], &Device::cuda()?, &options)
    });
    changes::empty_calls_follow_the_weights(&Device::cuda().unwrap());
}

/// With the biases that it was loaded with, tiny states would be multiplied with an absolute error.
#[test]
#[ignore = "needs a GPU"]
fn gpu_new_weights_do_not_rely_on_the_old_biases() {
    check_on_gpu([Kind::Lstm, Kind::RnnTanh], |&kind| {
        let (stack, device) = (Stack::new(kind, 32, 2), Device::cuda()?);
        let (model, inputs) = (stack.model(&stack.random_weights(1)?)?, stack.random_inputs(8, 6, 2)?);
        let mut runner = model.load(&device, &Options::new().strategy(Strategy::Resident))?;
        runner.run(&inputs)?;
        let (weights, inputs) = (scaled(&model.weights(), "bias", 0.0), scaled(&inputs, "", 1e-12));
        runner.set_weights(&device.upload(&weights)?)?;
        let wanted = model.with_weights(&weights)?.interpret(&inputs)?;
        compare("without biases", &runner.run(&inputs)?, &wanted, Precision::F32.tolerance())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_dropout_has_the_interpreters_masks() {
    let stack = Stack::new(Kind::Lstm, 32, 3).dropout(0.3);
    let stacks = [stack.clone(), stack.clone().ragged(), stack.input_width(5)];
    let ways = [Strategy::Resident, Strategy::Stepped];
    check_on_gpu(0..stacks.len() * ways.len(), |case| {
        let (stack, options) = (&stacks[case / ways.len()], Options::new().strategy(ways[case % ways.len()]));
        let (model, mut inputs) = (stack.model(&stack.random_weights(1)?)?, stack.random_inputs(11, 9, 2)?);
        let mut runner = model.load(&Device::cuda()?, &options)?;
        for seed in [0.0, 12345.0] {
            inputs.insert("seed", Array::new([], [seed])?);
            let (got, wanted) = (runner.run(&inputs)?, model.interpret(&inputs)?);
            compare(&format!("seed {seed}"), &got, &wanted, Precision::F32.tolerance())?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_are_pytorchs() {
    let run = |model: &Model, inputs: &Arrays| model.load(&Device::cuda()?, &Options::new())?.run(inputs);
    check_on_gpu(training::modules(), |module| training::gradients_are_pytorchs(module, run));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_steps_are_pytorchs() {
    let check = |run: &str, precision, tolerance| {
        training::steps_are_pytorchs(run, &Device::cuda()?, precision, tolerance)
    };
    check_on_gpu(training::OPTIMIZERS, |run| check(run, Precision::F32, training::TOLERANCE));
    // Adam would magnify the rounding of the smallest gradients.
    check_on_gpu([Precision::F16, Precision::Bf16], |&precision| {
        check("momentum", precision, precision.tolerance())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_resuming_and_bad_steps_lose_nothing() {
    check_on_gpu([Precision::F32, Precision::F16], |&precision| {
        training::resuming_changes_nothing(&Device::cuda()?, precision);
        training::a_gradient_that_is_not_finite_is_skipped(&Device::cuda()?, precision);
        Ok(())
    });
    training::a_step_that_fails_leaves_the_weights(&Device::cuda().unwrap());
}
