//! Dropout: its statistics, its place in a stack, and its plan.

mod common;

use common::both::run;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Gradient, List, Model, Options, Precision, Tensor, dims, internal};
use wavefold_codegen::Target;

const SHAPE: [usize; 3] = [32, 32, 64];

fn seeded(mut inputs: Arrays, seed: f32) -> Arrays {
    inputs.insert("seed", Array::new([], [seed]).unwrap());
    inputs
}

/// Two independent dropouts of ones, by row and step.
fn masks(probability: f32, seed: f32) -> Arrays {
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("xs", dims!["batch", "length", SHAPE[2]]);
        for name in ["first", "second"] {
            let seed = io.seed();
            let drop = |(row, xs): (_, List<Tensor>)| {
                xs.enumerate().map(|(step, x)| x.dropout(probability, seed.at(row).at(step)))
            };
            io.output(name, batch.enumerate().map(drop));
        }
    });
    run(&model.unwrap(), &seeded(Arrays::from([("xs", Array::from_fn(SHAPE, |_| 1.0))]), seed)).unwrap()
}

/// Asserts that the share of true events is within 4.5 standard deviations of `chance`.
#[track_caller]
fn assert_chance(events: impl Iterator<Item = bool>, chance: f32) {
    let events = Vec::from_iter(events);
    let (count, share) = (events.len() as f32, events.iter().filter(|&&it| it).count() as f32);
    assert!(
        (share / count - chance).abs() <= 4.5 * (chance * (1.0 - chance) / count).sqrt(),
        "{share} of {count}"
    );
}

#[test]
fn elements_are_dropped_independently_with_the_probability_given() {
    for p in [0.1, 0.5, 0.9] {
        let (now, next) = (masks(p, 1.0), masks(p, 2.0));
        let mask = now["first"].data();
        assert!(mask.iter().all(|&x| x == 0.0 || x == 1.0 / (1.0 - p)));
        assert_chance(mask.iter().map(|&x| x == 0.0), p);
        for column in 0..SHAPE[2] {
            assert_chance(mask[column..].iter().step_by(SHAPE[2]).map(|&x| x == 0.0), p);
        }
        let (step, row) = (SHAPE[2], SHAPE[1] * SHAPE[2]);
        let neighbours = [1, 2, step, step + 1, row, row - step].map(|distance| &mask[distance..]);
        for other in neighbours.into_iter().chain([now["second"].data(), next["first"].data()]) {
            assert_chance(mask.iter().zip(other).map(|(&a, &b)| a == 0.0 && b == 0.0), p * p);
        }
    }
}

#[test]
fn nothing_is_dropped_without_a_seed_and_everything_with_certainty() {
    for (p, seed, value) in [(0.5, 0.0, 1.0), (1.0, 0.0, 1.0), (0.0, 3.0, 1.0), (1.0, 3.0, 0.0)] {
        assert!(masks(p, seed)["first"].data().iter().all(|&x| x == value));
    }
}

#[test]
fn tensors_of_any_rank_have_a_mask_for_each_element() {
    let model = Model::trace(|io| {
        io.output("matrix", Tensor::full([2, 64], 1.0).dropout(0.5, io.seed()));
        io.output("scalar", Tensor::from(1.0).dropout(0.5, io.seed()));
    });
    let outputs = run(&model.unwrap(), &seeded(Arrays::new(), 1.0)).unwrap();
    assert_ne!(outputs["matrix"].data()[..64], outputs["matrix"].data()[64..]);
    assert!(outputs["scalar"].shape().is_empty());
    let refused = Model::trace(|io| io.output("x", Tensor::from(1.0).dropout(f32::NAN, io.seed())));
    assert!(refused.unwrap_err().to_string().starts_with("the probability of dropout must be from 0 to 1"));
}

fn stacks(hidden: usize, depth: usize) -> [Stack; 5] {
    let stack = Stack::new(Kind::Lstm, hidden, depth);
    [
        stack.clone(),
        stack.clone().input_width(3),
        stack.clone().ragged(),
        stack.clone().direction(Direction::Backward),
        stack.direction(Direction::Bidirectional),
    ]
}

#[test]
fn a_stack_drops_between_its_layers_only() {
    for stack in stacks(8, 3) {
        let (weights, inputs) = (stack.random_weights(1).unwrap(), stack.random_inputs(4, 5, 2).unwrap());
        let plain = run(&stack.model(&weights).unwrap(), &inputs).unwrap();
        let model = stack.dropout(0.5).model(&weights).unwrap();
        assert!(run(&model, &inputs).unwrap().relative_error(&plain) < 1e-6);

        let dropped = run(&model, &seeded(inputs, 5.0)).unwrap();
        let zeros = |outputs: &Arrays| outputs["output"].data().iter().filter(|&&x| x == 0.0).count();
        assert_eq!(zeros(&dropped), zeros(&plain));
        let layer = |outputs: &Arrays, layer| {
            Array::from_fn([32], |at| outputs["h_n"].data()[layer * outputs["h_n"].data().len() / 3 + at])
        };
        let errors = [0, 1, 2].map(|index| layer(&dropped, index).relative_error(&layer(&plain, index)));
        assert!(errors[0] < 1e-6 && errors[1] > 0.05 && errors[2] > 0.05, "{errors:?}");
    }
}

#[test]
fn the_backward_pass_has_the_masks_of_the_forward_one() {
    for stack in stacks(4, 3).map(|stack| stack.dropout(0.4)) {
        let (model, inputs) =
            (stack.model(&stack.random_weights(1).unwrap()).unwrap(), stack.random_inputs(3, 4, 2));
        let mut inputs = seeded(inputs.unwrap(), 9.0);
        let direction = |at: usize| (at as f32).cos();
        let along = |array: &Array| (0..).zip(array.data()).map(|(at, x)| direction(at) * x).sum::<f32>();
        let [below, above] = [-0.002, 0.002].map(|step| {
            let (mut moved, input) = (inputs.clone(), &inputs["input"]);
            moved
                .insert("input", Array::from_fn(input.shape(), |at| input.data()[at] + step * direction(at)));
            model.interpret(&moved).unwrap()["output"].clone()
        });
        inputs.insert("output.grad", Array::from_fn(above.shape(), direction));
        let gradient = model.gradient(&Gradient::of_outputs(["output"]).inputs(["input"])).unwrap();
        let (got, wanted) =
            (along(&run(&gradient, &inputs).unwrap()["input.grad"]), (along(&above) - along(&below)) / 0.004);
        assert!((got - wanted).abs() < 0.01 * wanted.abs(), "{got} against {wanted} for {stack:?}");
    }
}

#[test]
fn a_stack_with_dropout_is_as_resident_as_one_without() {
    let (options, target) = (Options::new().precision(Precision::F16), Target::named("sm_90a").unwrap());
    for stack in stacks(64, 5) {
        let (weights, inputs) = (stack.random_weights(1).unwrap(), stack.random_inputs(32, 4, 2).unwrap());
        let [plain, dropping] = [0.0, 0.2].map(|p| {
            let plan = internal::plan(
                &stack.clone().dropout(p).model(&weights).unwrap(),
                &options,
                &target,
                &inputs,
            );
            let plan = plan.unwrap();

            assert!(plan.is_resident(), "{stack:?}\n{plan}");
            plan.work().into_iter().filter(|work| work.layout.is_resident).count()
        });
        assert!(plain > 0 && dropping == plain, "{stack:?}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_dropout() {
    let (stack, target) =
        (Stack::new(Kind::Gru, 16, 2).ragged().dropout(0.2), Target::named("sm_90a").unwrap());
    let (model, inputs) = (stack.model(&stack.random_weights(1).unwrap()), stack.random_inputs(8, 4, 2));
    let plan = internal::plan(&model.unwrap(), &Options::new(), &target, &inputs.unwrap()).unwrap();
    let log = wavefold_runtime::cuda::compile(&plan.cuda(), &target.arch).unwrap().log;
    assert!(!log.contains("warning"), "{log}");
}
