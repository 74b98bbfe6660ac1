//! Directions, lengths, resets and streaming, each against plain forward stacks run on pieces of the input.

mod common;

use common::both::run;
use common::failures::check_all;
use common::suites;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Device, DeviceArrays, Options};

const HIDDEN: usize = 4;

/// The entries with these indices along one of the first two dimensions.
fn pick(array: &Array, dimension: usize, indices: impl IntoIterator<Item = usize>) -> Array {
    let (indices, mut shape) = (Vec::from_iter(indices), array.shape().to_vec());
    let (length, item) = (shape[dimension], shape[dimension + 1..].iter().product::<usize>());
    shape[dimension] = indices.len();
    Array::from_fn(shape, |at| {
        let (outer, index) = (at / item / indices.len(), indices[at / item % indices.len()]);
        array.data()[(outer * length + index) * item + at % item]
    })
}

#[track_caller]
fn assert_close(got: &Array, want: &Array) {
    assert!(got.relative_error(want) < 1e-6, "got {got:?}, wanted {want:?}");
}

#[test]
fn the_cpu_agrees_with_the_interpreter_whatever_the_padding() {
    check_all(suites::stacks_with_options(), |trial| Ok(run(&trial.model, &trial.inputs).map(drop)?));
    for stack in suites::stack_options(HIDDEN) {
        let model = stack.model(&stack.random_weights(1).unwrap()).unwrap();
        for (batch, length) in [(0, 2), (2, 0), (1, 1)] {
            assert!(run(&model, &stack.random_inputs(batch, length, 2).unwrap()).is_ok());
        }
    }
}

#[test]
fn each_direction_is_a_forward_layer_on_a_reversed_sequence() {
    /// The suffix of each pass's weights, and whether it runs backward.
    type Layer = &'static [(&'static str, bool)];
    let layers: [(_, [Layer; 2]); 3] = [
        (Direction::Backward, [&[("", true)]; 2]),
        (Direction::Alternating, [&[("", false)], &[("", true)]]),
        (Direction::Bidirectional, [&[("", false), ("_reverse", true)]; 2]),
    ];
    for (direction, layers) in layers {
        let stack = Stack::new(Kind::Gru, HIDDEN, 2).direction(direction);
        let (weights, inputs) = (stack.random_weights(1).unwrap(), stack.random_inputs(2, 5, 2).unwrap());
        let got = run(&stack.model(&weights).unwrap(), &inputs).unwrap();
        let (mut xs, mut state) = (inputs["input"].clone(), 0);
        for (layer, passes) in layers.into_iter().enumerate() {
            let single = Stack::new(Kind::Gru, HIDDEN, 1).input_width(xs.shape()[2]);
            let outputs = passes.iter().map(|&(suffix, is_backward)| {
                let ordered = |xs: &Array| pick(xs, 0, (0..5).map(|t| if is_backward { 4 - t } else { t }));
                let own = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
                    .map(|stem| (format!("{stem}_l0"), weights[&format!("{stem}_l{layer}{suffix}")].clone()));
                let given = [("input", ordered(&xs)), ("h_0", pick(&inputs["h_0"], 0, [state]))];
                let want = single.model(&own.into()).unwrap().interpret(&given.into()).unwrap();
                assert_close(&pick(&got["h_n"], 0, [state]), &want["h_n"]);
                state += 1;
                ordered(&want["output"])
            });
            let outputs: Vec<_> = outputs.collect();
            xs = Array::from_fn([5, 2, outputs.len() * HIDDEN], |at| {
                outputs[at / HIDDEN % outputs.len()].data()
                    [at / HIDDEN / outputs.len() * HIDDEN + at % HIDDEN]
            });
        }
        assert_close(&got["output"], &xs);
    }
}

#[test]
fn a_ragged_row_gives_what_it_gives_alone() {
    for direction in [Direction::Forward, Direction::Bidirectional] {
        let plain = Stack::new(Kind::Lstm, HIDDEN, 2).direction(direction);
        let (weights, dense) = (plain.random_weights(1).unwrap(), plain.random_inputs(4, 6, 2).unwrap());
        let (mut inputs, lengths) = (dense.clone(), [3, 0, 6, 1]);
        inputs.insert("lengths", Array::from_fn([4], |row| lengths[row] as f32));
        let got = run(&plain.clone().ragged().model(&weights).unwrap(), &inputs).unwrap();
        for (row, length) in lengths.into_iter().enumerate() {
            let mut alone: Arrays = dense.iter().map(|(name, array)| (name, pick(array, 1, [row]))).collect();
            alone.insert("input", pick(&alone["input"], 0, 0..length));
            let want = plain.model(&weights).unwrap().interpret(&alone).unwrap();
            let output = pick(&got["output"], 1, [row]);
            assert_close(&pick(&output, 0, 0..length), &want["output"]);
            assert!(pick(&output, 0, length..6).data().iter().all(|&x| x == 0.0));
            ["h_n", "c_n"].iter().for_each(|state| assert_close(&pick(&got[state], 1, [row]), &want[state]));
        }
    }
}

#[test]
fn a_length_beyond_the_data_is_an_error() {
    let stack = Stack::new(Kind::Gru, HIDDEN, 2).ragged();
    let model = stack.model(&stack.random_weights(1).unwrap()).unwrap();
    let wild = "a length is out of range";
    for (wrong, cause) in [(-1.0, wild), (6.0, wild), (2.5, "input `lengths` takes i64")] {
        let mut inputs = stack.random_inputs(2, 5, 2).unwrap();
        inputs.insert("lengths", Array::new([2], [5.0, wrong]).unwrap());
        assert!(run(&model, &inputs).unwrap_err().starts_with(cause));
    }
}

#[test]
fn a_reset_starts_a_new_sequence() {
    let plain = Stack::new(Kind::Lstm, HIDDEN, 3);
    let (weights, dense) = (plain.random_weights(1).unwrap(), plain.random_inputs(2, 6, 2).unwrap());
    let (model, mut inputs) = (plain.model(&weights).unwrap(), dense.clone());
    // Only row 1, before step 2.
    inputs.insert("reset", Array::from_fn([6, 2], |at| f32::from(at == 5)));
    let got = &run(&plain.clone().resets().model(&weights).unwrap(), &inputs).unwrap()["output"];
    let unbroken = &model.interpret(&dense).unwrap()["output"];
    let fresh = &model.interpret(&[("input", pick(&dense["input"], 0, 2..6))].into()).unwrap()["output"];
    assert_close(&pick(got, 1, [0]), &pick(unbroken, 1, [0]));
    assert_close(&pick(got, 0, 0..2), &pick(unbroken, 0, 0..2));
    assert_close(&pick(&pick(got, 0, 2..6), 1, [1]), &pick(fresh, 1, [1]));

    let refusal = plain.resets().direction(Direction::Backward).random_weights(1).unwrap_err();
    assert_eq!(refusal.to_string(), "only a forward stack can have resets");
}

/// On a GPU, where there is one.
#[test]
fn chunks_give_what_one_long_call_gives() {
    let (stack, device) = (Stack::new(Kind::Lstm, HIDDEN, 2).ragged().resets(), Device::best());
    let (model, whole) =
        (stack.model(&stack.random_weights(1).unwrap()).unwrap(), stack.random_inputs(5, 12, 2).unwrap());
    let (want, mut runner) =
        (model.interpret(&whole).unwrap(), model.load(&device, &Options::new()).unwrap());
    let (mut inputs, mut outputs) = (device.upload(&whole).unwrap(), DeviceArrays::new());
    for steps in [0..5, 5..6, 6..6, 6..12] {
        let left =
            |row: usize| (whole["lengths"].data()[row] - steps.start as f32).clamp(0.0, steps.len() as f32);
        let mut chunk =
            Arrays::from(["input", "reset"].map(|name| (name, pick(&whole[name], 0, steps.clone()))));
        chunk.insert("lengths", Array::from_fn([5], left));
        let mut uploaded = device.upload(&chunk).unwrap();
        chunk.iter().for_each(|(name, _)| inputs.feed(name, &mut uploaded, name).unwrap());
        runner.run_on_device(&inputs, &mut outputs).unwrap();
        let output = outputs.get("output").unwrap().download().unwrap();
        assert!(output.relative_error(&pick(&want["output"], 0, steps)) < 2e-5);
        inputs.feed("h_0", &mut outputs, "h_n").unwrap();
        inputs.feed("c_0", &mut outputs, "c_n").unwrap();
    }
    assert!(inputs.download().unwrap()["c_0"].relative_error(&want["c_n"]) < 2e-5);
}
