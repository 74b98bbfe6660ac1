//! Checks of changing weights, which the CPU and the GPU must both pass.

use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Device, List, Model, Options, Tensor, dims};

use super::failures::Outcome;

/// Fails unless `got` has each array of `wanted`, within this relative error.
pub fn compare(what: &str, got: &Arrays, wanted: &Arrays, tolerance: f64) -> Outcome {
    assert!(!wanted.is_empty());
    for (name, wanted) in wanted.iter() {
        let error = got.get(name).map_or(f64::INFINITY, |got| got.relative_error(wanted));
        if error > tolerance {
            return Err(format!("{what}: `{name}` is off by {error:.1e}").into());
        }
    }
    Ok(())
}

/// Weights that are stacked as given, stacked by the compiler, and computed from others.
pub fn stacks_to_change() -> [Stack; 4] {
    [
        Stack::new(Kind::Lstm, 32, 3),
        Stack::new(Kind::Lstm, 32, 4).input_width(5),
        Stack::new(Kind::Gru, 32, 2).direction(Direction::Bidirectional),
        Stack::new(Kind::LayerNormLstm, 32, 2),
    ]
}

/// Changes all the weights or one, between calls of two sizes.
pub fn follows_its_weights(stack: &Stack, device: &Device, options: &Options) -> Outcome {
    let mut model = stack.model(&stack.random_weights(0)?)?;
    let mut runner = model.load(device, options)?;
    // The same size again and again is what replays the packing as a graph.
    for (seed, batch) in (1..).zip([3, 3, 3, 3, 3, 70, 3, 70]) {
        let inputs = stack.random_inputs(batch, 4, seed)?;
        let (got, wanted) = (runner.run(&inputs)?, model.interpret(&inputs)?);
        compare(&format!("call {seed}"), &got, &wanted, runner.precision().tolerance())?;
        let all = stack.model(&stack.random_weights(seed)?)?.weights();
        let changed = all.iter().skip(if seed % 3 == 0 { all.len() - 1 } else { 0 });
        let changed: Arrays = changed.map(|(name, array)| (name, array.clone())).collect();
        runner.set_weights(&device.upload(&changed)?)?;
        model = model.with_weights(&changed)?;
    }
    let wrong = device.upload(&Arrays::from([("input", Array::zeros([1]))]))?;
    assert!(runner.set_weights(&wrong).is_err(), "an input passes for a weight");
    Ok(())
}

/// Only an empty call needs `first`.
pub fn empty_calls_follow_the_weights(device: &Device) {
    let filled = |number| Array::from_fn([2], |_| number);
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", 2]);
        let (first, gain): (Tensor, Tensor) =
            (io.weight("first", &filled(1.0)), io.weight("gain", &filled(1.0)));
        io.output("last", xs.fold(first, |_, x| x) * gain);
    });
    let mut runner = model.unwrap().load(device, &Options::new()).unwrap();
    for number in [2.0, 3.0] {
        let weights = Arrays::from([("first", filled(number)), ("gain", filled(10.0 * number))]);
        runner.set_weights(&device.upload(&weights).unwrap()).unwrap();
        for (length, last) in [(0, number), (1, 7.0)] {
            let outputs = runner.run(&Arrays::from([("xs", Array::from_fn([length, 2], |_| 7.0))])).unwrap();
            assert_eq!(outputs["last"], filled(last * 10.0 * number));
        }
    }
}
