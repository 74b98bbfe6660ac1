//! Gradients agree with the interpreter, and repeat their bits although the backward pass overwrites what it reads.

use wavefold::Precision;
use wavefold::models::{Direction, Kind, Stack};

use super::harness::{agrees, agrees_repeatedly, check_on_gpu, target};
use crate::common::{backward, suites};

use crate::common::trial::Trial;

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_gradients() {
    let trials = [(Kind::Lstm, Precision::F16), (Kind::Gru, Precision::F32)];
    check_on_gpu(
        trials.map(|(kind, precision)| {
            Trial::of_stack(&Stack::new(kind, 72, 3).input_width(5), 11, 3).precision(precision).gradient()
        }),
        agrees,
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_of_library_cells_run_resident() {
    check_on_gpu(backward::library_cells(), |trial| agrees_repeatedly(trial, 10));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_gradients_agree_in_every_layout() {
    check_on_gpu(backward::layouts(&target()), |trial| agrees_repeatedly(trial, 10));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_of_stacks_agree_with_the_interpreter() {
    check_on_gpu(backward::stacks(&target()), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_of_wide_layers_in_both_directions_agree_with_the_interpreter() {
    let trials = [(Kind::Lstm, 198), (Kind::Gru, 256)].into_iter().flat_map(|(kind, hidden)| {
        let stack = Stack::new(kind, hidden, 1).input_width(130).direction(Direction::Bidirectional);
        let trial = Trial::of_stack(&stack, 5, 3).gradient();
        [Precision::F16, Precision::Tf32].map(|precision| trial.precision(precision))
    });
    check_on_gpu(trials, agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_of_random_programs_agree_with_the_interpreter() {
    check_on_gpu(backward::programs(16), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_sum_many_terms_in_a_fixed_order() {
    check_on_gpu(backward::reductions(), |trial| agrees_repeatedly(trial, 10));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_agree_with_checkpoints() {
    check_on_gpu(backward::checkpointed(), |trial| agrees_repeatedly(trial, 3));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gradients_of_random_operations_agree_with_the_interpreter() {
    check_on_gpu(suites::operations().map(|trial| trial.gradient()), agrees);
}
