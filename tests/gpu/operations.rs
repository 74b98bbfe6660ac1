//! Every operation in every dtype gives the interpreter's numbers, element by element.

use wavefold::{Precision, Strategy};

use super::harness::{Loaded, agrees, agrees_repeatedly, check_on_gpu};
use crate::common::failures::Outcome;
use crate::common::operations;
use crate::common::trial::Trial;

fn agrees_in_each_element(trial: &Trial) -> Outcome {
    Ok(trial.compare_each(&Loaded::new(trial)?.run(&trial.inputs)?)?)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_operations_on_elements_agree_at_their_edges() {
    check_on_gpu(operations::elementwise().chain([operations::whole_quotients()]), agrees_in_each_element);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_operations_on_rows() {
    check_on_gpu(operations::rows(), agrees_in_each_element);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_operations_in_f64_and_on_integers_ignore_the_precision() {
    let trials = operations::elementwise().chain(operations::gradients());
    let in_f64 = trials.filter(|trial| trial.name.ends_with("f64") || trial.name.ends_with("i64"));
    check_on_gpu(in_f64.map(|trial| trial.precision(Precision::F16)), agrees_in_each_element);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_operations_have_gradients_that_repeat_their_bits() {
    check_on_gpu(operations::gradients(), |trial| {
        agrees_in_each_element(trial).and_then(|()| agrees_repeatedly(trial, 5))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_operations_of_other_dtypes_run_beside_a_recurrence() {
    check_on_gpu(operations::recurrences(), agrees_in_each_element);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_operations_that_check_fail_for_one_element() {
    let trials =
        [Strategy::Resident, Strategy::Stepped].map(|it| operations::side_computations().strategy(it));
    check_on_gpu(trials, |trial| {
        let (mut loaded, count) = (Loaded::new(trial)?, trial.inputs["x"].data().len());
        for at in [0, count / 2, count - 1] {
            let (mut inputs, mut x) = (trial.inputs.clone(), trial.inputs["x"].clone());
            x.data_mut()[at] = 2.0;
            inputs.insert("x", x);
            let error = loaded.run(&inputs).err().ok_or("the check passed")?;
            if !error.to_string().contains("`x` is too large") {
                return Err(error);
            }
        }
        loaded.agrees(&trial.inputs).map(drop)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_operations_of_unrolled_loops_span_several_kernels() {
    check_on_gpu([operations::unrolled(600, false), operations::unrolled(60, true)], agrees);
}
