//! Numbers that f16 cannot hold, and NaN.

use wavefold::models::{Kind, Stack};
use wavefold::{Arrays, Precision, Strategy};

use super::harness::{Loaded, agrees, check_on_gpu, scaled, target};
use crate::common::suites::every_way;
use crate::common::trial::{Exchange, Trial};
use crate::common::wide;

/// Factors for the weights and inputs whose names start so.
type Scaling = &'static [(&'static str, f32)];

/// A weight makes up for its operand, since saturated gates would hide an error.
const SCALINGS: [(&str, Scaling); 6] = [
    ("huge input", &[("input", 1e20), ("weight_ih_l0", 1e-20)]),
    ("tiny input", &[("input", 1e-20), ("weight_ih_l0", 1e20)]),
    ("huge h", &[("h_0", 1e7), ("weight_hh", 1e-7), ("weight_ih_l1", 1e-7)]),
    ("huge c", &[("c_0", 1e30)]),
    ("tiny state", &[("h_0", 1e-20), ("c_0", 1e-20)]),
    ("tiny everything", &[("input", 1e-20), ("h_0", 1e-20), ("c_0", 1e-20), ("bias", 0.0)]),
];

fn rescaled(kind: Kind, name: &str, scaling: Scaling) -> Trial {
    let stack = Stack::new(kind, 24, 2);
    let scale =
        |arrays| scaling.iter().fold(arrays, |arrays, &(prefix, factor)| scaled(&arrays, prefix, factor));
    let model = stack.model(&scale(stack.random_weights(1).unwrap())).unwrap();
    Trial::new(format!("{kind} with {name}"), (model, scale(stack.random_inputs(8, 5, 2).unwrap())))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tiny_and_huge_values_keep_their_accuracy() {
    let (target, mut trials) = (target(), Vec::new());
    let of_lstm = SCALINGS.map(|(name, scaling)| rescaled(Kind::Lstm, name, scaling));
    let (huge_h, huge_input) = (SCALINGS[2].1, &[("input", 1e20)]);
    // These two pass a huge value on, where an LSTM would squash it.
    let others = [rescaled(Kind::Gru, "huge h", huge_h), rescaled(Kind::RnnRelu, "huge input", huge_input)];
    for trial in of_lstm.iter().chain(&others) {
        for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
            let trial = trial.precision(precision);
            trials.extend([
                trial.strategy(Strategy::Stepped),
                trial.laid_out(&target, Exchange::SharedMemory, true),
            ]);
        }
    }
    check_on_gpu(trials, agrees);
}

fn nans(arrays: &Arrays) -> impl Iterator<Item = bool> {
    arrays.iter().flat_map(|(_, array)| array.data()).map(|number| number.is_nan())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nan_spreads_as_in_the_interpreter_and_no_further() {
    // In a ragged batch the NaN could fall into the padding.
    let marked = wide::marked(&target()).into_iter().filter(|trial| trial.inputs.get("lengths").is_none());
    check_on_gpu(every_way(&target()).into_iter().chain(marked), |trial| {
        let (mut loaded, mut inputs) = (Loaded::new(trial)?, trial.inputs.clone());
        let mut input = inputs["input"].clone();
        let middle = input.data().len() / 2;
        // All ones is the likeliest pattern to be mistaken for a sentinel.
        input.data_mut()[middle] = f32::from_bits(u32::MAX);
        inputs.insert("input", input);

        let (outputs, exact) = (loaded.run(&inputs)?, trial.model.interpret(&inputs)?);
        if !nans(&outputs).any(|is_nan| is_nan) || !nans(&outputs).eq(nans(&exact)) {
            let [got, wanted] =
                [&outputs, &exact].map(|arrays| nans(arrays).filter(|&is_nan| is_nan).count());
            return Err(format!("{got} NaNs are not the interpreter's {wanted}").into());
        }
        loaded.agrees(&trial.inputs).map(drop)
    });
}
