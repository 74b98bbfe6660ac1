//! A Scan whose cell owns its state gets a tile kernel.

use wavefold::{Array, Arrays, DType, Device, Model, Strategy};

use super::writer::{constant, input, int, ints, node, open, output, subgraph, typed_input};
use crate::common::failures::check_all;
use crate::common::suites::hopper;
use crate::common::trial::Trial;

/// A squashed matrix state for each of four rows. It is cleared where `reset` is set, and stays where `live` is not.
fn scan(direction: i64) -> Trial {
    let lines = [
        "start = Where is_reset zero state",
        "mixed = MatMul start w",
        "added = MatMul key value",
        "sum = Add mixed added",
        "squashed = Tanh sum",
        "next = Where is_live squashed state",
        "read = MatMul value next",
    ];
    let inputs = ["state", "key", "value", "is_reset", "is_live"].map(|name| input(name, ""));
    let body = [&inputs[..], &lines.map(|line| node(line, &[])), &["next", "read"].map(output)].concat();
    let attributes = [
        subgraph("body", &body),
        int("num_scan_inputs", 4),
        ints("scan_input_directions", &[direction; 4]),
        ints("scan_output_directions", &[direction]),
    ];
    let noise = |shape: &[usize], pace: f32| Array::from_fn(shape, |at| 0.3 * (at as f32 * pace).sin());
    let model: Model = open(&[
        input("first", "4 16 16"),
        input("keys", "time 4 16 1"),
        input("values", "time 4 1 16"),
        typed_input("reset", 9, "time 4 1 1"),
        typed_input("live", 9, "time 4 1 1"),
        constant("w", &noise(&[16, 16], 1.9)),
        constant("zero", &Array::zeros([])),
        node("last reads = Scan first keys values reset live", &attributes),
        output("last"),
        output("reads"),
    ])
    .unwrap();
    let mask = |is_set: fn(usize) -> bool| {
        Array::from_fn([21, 4, 1, 1], |at| f32::from(is_set(at))).cast(DType::Bool)
    };
    let inputs = Arrays::from([
        ("first", noise(&[4, 16, 16], 0.7)),
        ("keys", noise(&[21, 4, 16, 1], 1.3)),
        ("values", noise(&[21, 4, 1, 16], 2.3)),
        ("reset", mask(|at| at % 13 == 5)),
        ("live", mask(|at| at / 4 < 21 - 5 * (at % 4))),
    ]);
    Trial::new(format!("direction {direction}"), (model, inputs)).strategy(Strategy::Auto)
}

#[test]
fn a_scan_with_resets_and_ragged_rows_is_one_tile_kernel_in_either_direction() {
    check_all([0, 1].map(scan), |trial| match trial.recurrences(&hopper())?[..] {
        ["tile"] => Ok(()),
        ref others => Err(format!("{others:?}").into()),
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_scan_in_a_tile_kernel_agrees_with_the_interpreter() {
    check_all([0, 1].map(scan), |trial| {
        let mut runner = trial.model.load(&Device::cuda()?, &trial.options())?;
        Ok(trial.compare(&runner.run(&trial.inputs)?)?)
    });
}
