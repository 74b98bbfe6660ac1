//! What the CPU leaves out or holds in less room: quantised matrices, branches that are not taken, and pooled activations.

mod common;
mod levels;

use levels::Case;
use wavefold::{Array, Arrays, BoolTensor, Device, List, Model, Options, Tensor, dims};

/// Integers within 255 of each other, around a centre.
fn bytes(shape: [usize; 2], centre: f32) -> Array {
    Array::from_fn(shape, |at| (at * 97 % 251) as f32 - 125.0 + centre)
}

fn wave(shape: &[usize]) -> Array {
    Array::from_fn(shape, |index| (index as f32 * 0.37).sin())
}

fn products(first: &Array, second: &Array) -> Model {
    let [k, n] = [0, 1].map(|axis| first.shape()[axis]);
    let model = Model::trace(|io| {
        let (xs, others): (List<Tensor>, List<Tensor>) =
            (io.input("xs", dims!["rows", k]), io.input("others", dims!["rows", k]));
        let [first, second, bias]: [Tensor; 3] =
            [("first", first), ("second", second), ("bias", &wave(&[n]))]
                .map(|(name, it)| io.weight(name, it));
        io.output("ys", xs.zip(others).map(|(x, other)| x.matmul(first) + other.matmul(second) + bias));
    });
    model.unwrap()
}

#[test]
fn matrices_of_small_integers_multiply_any_rows() {
    for (k, n, rows) in [(8, 16, 1), (9, 24, 7), (50, 100, 2), (27, 48, 53), (1100, 70, 11)] {
        let model = products(&bytes([k, n], 0.0), &bytes([k, n], -120.0));
        // Bytes, integers that are too far apart for those, and fractions.
        for xs in [bytes([rows, k], 100.0), bytes([rows, k], -900.0), wave(&[rows, k])] {
            let others = Array::from_fn([rows, k], |at| (at % 5) as f32);
            let outcome =
                Case::new((model.clone(), Arrays::from([("xs", xs), ("others", others)]))).compare();
            assert_eq!(outcome, Ok(()), "{rows} x {k} x {n}");
        }
    }
}

#[test]
fn a_recurrence_on_dequantised_matrices_agrees_with_the_interpreter() {
    const WIDTH: usize = 514;
    let dequantised = |centre| {
        let steps = bytes([WIDTH, WIDTH], centre);
        Array::from_fn([WIDTH, WIDTH], |at| steps.data()[at] * (1e-4 + (at % WIDTH) as f32 * 1e-7))
    };
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", WIDTH]);
        let (w, u): (Tensor, Tensor) = (io.weight("w", &dequantised(0.0)), io.weight("u", &dequantised(9.0)));
        io.output("h", xs.fold(Tensor::zeros([WIDTH]), |h, x| (x.matmul(w) + h.matmul(u)).tanh()));
    });
    assert_eq!(Case::new((model.unwrap(), Arrays::from([("xs", wave(&[5, WIDTH]))]))).compare(), Ok(()));
}

#[test]
fn floats_can_replace_weights_that_were_bytes() {
    let (floats, device) = (wave(&[20, 32]), Device::cpu());
    let mut runner = products(&bytes([20, 32], 0.0), &floats).load(&device, &Options::new()).unwrap();
    let inputs = Arrays::from([("xs", wave(&[3, 20])), ("others", wave(&[3, 20]))]);
    runner.run(&inputs).unwrap();
    runner.set_weights(&device.upload(&Arrays::from([("first", floats.clone())])).unwrap()).unwrap();
    let expected = products(&floats, &floats).interpret(&inputs).unwrap();
    assert!(runner.run(&inputs).unwrap().relative_error(&expected) < 1e-6);
}

#[test]
fn a_call_skips_the_stages_that_only_the_other_side_of_a_choice_needs() {
    let model = Model::trace(|io| {
        let choice: BoolTensor = io.input("choice", dims![]);
        let side = |name: &str| {
            let xs: List<Tensor> = io.input(name, dims![name, 24]);
            let u: Tensor = io.weight(&format!("{name} weight"), &wave(&[24, 24]));
            xs.fold(Tensor::zeros([24]), |h, x| (x + h.matmul(u) * 0.1).tanh())
        };
        let (yes, no, shared) = (side("yes"), side("no"), side("shared"));
        io.output("y", choice.select(yes + shared, no * shared));
    });
    for choice in [0.0, 1.0] {
        let mut inputs =
            Arrays::from([("yes", wave(&[5, 24])), ("no", wave(&[6, 24])), ("shared", wave(&[7, 24]))]);
        inputs.insert("choice", Array::from_fn([], |_| choice));
        let case = Case::new((model.as_ref().unwrap().clone(), inputs));
        assert_eq!(case.compare(), Ok(()));
        assert_eq!(case.execute().1.stages.iter().filter(|stage| stage.product_seconds > 0.0).count(), 2);
    }
}

#[test]
fn a_maximum_of_activations_is_right_whether_or_not_they_rise() {
    fn leaky(x: Tensor, slope: f32) -> Tensor {
        x.less(0.0).select(x * slope, x)
    }
    type Activation = fn(Tensor) -> Tensor;
    let pairs: [[Activation; 2]; 5] = [
        [|x| x.max(0.0); 2],
        [|x| leaky(x, 0.1); 2],
        [|x| leaky(x, -0.5); 2],
        [|x| leaky(x, 0.1), |x| leaky(x, 0.2)],
        [|x| x.max(0.0), |x| x.max(0.5)],
    ];
    for (index, [first, second]) in pairs.into_iter().enumerate() {
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("xs", dims!["rows", 12]);
            io.output(
                "ys",
                xs.map(|x| first(x.slice(0..4)).max(second(x.slice(4..8))).max(first(x.slice(8..12)))),
            );
        });
        let outcome = Case::new((model.unwrap(), Arrays::from([("xs", wave(&[20, 12]))]))).compare();
        assert_eq!(outcome, Ok(()), "pair {index}");
    }
}
