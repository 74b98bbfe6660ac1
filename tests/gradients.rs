//! Gradients against central differences, in the interpreter.

mod common;

use common::random::{random_linear, random_nests, random_stack, random_tangle};
use common::suites::stack_options;
use common::trial::Trial;
use rayon::prelude::*;
use wavefold::models::Kind;
use wavefold::{Array, Arrays, Gradient, IntTensor, List, Model, Tensor, dims};

/// Fails if any gradient is wrong, or if too few could be compared.
fn check(trials: impl IntoIterator<Item = Trial>) {
    let trials = Vec::from_iter(trials);
    let check = |trial: &Trial| trial.check_slopes().unwrap_or_else(|problem| panic!("{trial}: {problem}"));
    let compared: usize = trials.par_iter().map(check).sum();
    assert!(compared >= trials.len(), "only {compared} gradients of {} models", trials.len());
}

fn seeded(name: &str, generate: fn(u64) -> (Model, Arrays), count: u64) -> impl Iterator<Item = Trial> {
    (0..count).map(move |seed| Trial::new(format!("{name}({seed})"), generate(seed)))
}

fn wave(shape: impl Into<Vec<usize>>) -> Array {
    Array::from_fn(shape.into(), |at| (1.7 * at as f32 + 0.3).sin())
}

#[test]
fn random_nests_have_the_right_slopes() {
    check(seeded("random_nests", random_nests, 400));
}

#[test]
fn random_tangles_have_the_right_slopes() {
    check(seeded("random_tangle", random_tangle, 100));
}

#[test]
fn random_cells_have_the_right_slopes() {
    check(seeded("random_stack", random_stack, 30));
    check(seeded("random_linear", |seed| random_linear(seed, [3, 5, 6]), 30));
}

#[test]
fn library_cells_have_the_right_slopes() {
    check(Kind::ALL.iter().map(|&kind| Trial::of_kind(kind, [3, 6, 5, 2])));
    check(stack_options(4).iter().map(|stack| Trial::of_stack(stack, 4, 5)));
}

#[test]
fn every_function_has_the_right_slope() {
    let functions: [fn(Tensor, Tensor) -> Tensor; 12] = [
        |a, b| a.abs() - b.exp(),
        |a, b| (a * a + 0.5).log() * (b * b + 0.5).sqrt(),
        |a, b| (a * a + 0.5).rsqrt() / (b + 2.0),
        |a, b| a.expm1() * (b * 0.5).log1p(),
        |a, b| a.erf() + (-b).sigmoid() * (a * 3.0).floor(),
        |a, b| a.max(b) * a.min(b * 0.5),
        |a, b| (a + 2.0).pow(b),
        |a, b| a.row_max() * b.row_sum(),
        |a, b| a.less(b).select(a * b, b.tanh()),
        |a, b| a.transpose(0, 1).matmul(b),
        |a, b| Tensor::concat([a, b]).slice(2..7) * a.slice(1..2),
        |a, b| a.reshape([12]).slice(0..4) * b + a.reshape([12]).row_sum().reshape([]),
    ];
    check(functions.map(|function| {
        let model = Model::trace(|io| {
            io.output("y", function(io.input("a", dims![3, 4]), io.weight("b", &wave([3, 4]))))
        });
        let a = Array::from_fn([3, 4], |at| (2.3 * at as f32 + 1.0).cos());
        Trial::new("function", (model.unwrap(), Arrays::from([("a", a)])))
    }));
}

#[test]
fn padding_of_nan_reaches_no_gradient() {
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("xs", dims!["batch", "length", 3]);
        let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
        let (w, gain): (Tensor, Tensor) = (io.weight("w", &wave([3, 3])), io.weight("gain", &wave([3])));
        let step = |h: Tensor, x: Tensor| ((x * gain).matmul(w) + h.matmul(w.transpose(0, 1)) + x).tanh();
        io.output("h", rows.zip(lengths).map(|(xs, length)| xs.take(length).fold(Tensor::zeros([3]), step)));
    });
    let xs = Array::from_fn([2, 4, 3], |at| if (6..12).contains(&at) { f32::NAN } else { (at as f32).sin() });
    let inputs = Arrays::from([("xs", xs), ("lengths", Array::new([2], [2.0, 4.0]).unwrap())]);
    assert_eq!(Trial::new("padded", (model.unwrap(), inputs)).check_slopes(), Ok(3));
}

#[test]
fn mistakes_are_named() {
    let Trial { model, inputs, .. } = Trial::of_kind(Kind::Gru, [2, 3, 4, 1]);
    let refusal = |gradient: Gradient| model.gradient(&gradient).unwrap_err().to_string();
    let all = || Gradient::of_outputs(["output"]);
    assert_eq!(refusal(Gradient::of_loss("loss")), "unknown output `loss`; the model has `output`, `h_n`");
    assert!(refusal(Gradient::of_loss("h_n")).starts_with("a loss must be one number, but `h_n` is List<"));
    assert_eq!(refusal(all().inputs(["x"])), "unknown input `x`; the model has `input`, `h_0`");
    assert!(refusal(all().weights(["input"])).starts_with("unknown weight `input`"));
    assert!(refusal(all().weights([""; 0])).starts_with("no gradient is asked for"));

    let gradient = model.gradient(&all()).unwrap();
    assert!(gradient.interpret(&inputs).unwrap_err().to_string().starts_with("missing input `output.grad`"));
    assert!(gradient.gradient(&all()).unwrap_err().to_string().contains("second derivatives"));
}

#[test]
fn the_gradient_of_an_output_must_have_its_derived_length() {
    let model =
        Model::trace(|io| io.output("rest", io.input::<List<Tensor>>("xs", dims!["length"]).slice(1..)));
    let gradient = model.unwrap().gradient(&Gradient::of_outputs(["rest"]).inputs(["xs"])).unwrap();
    let call = |length| gradient.interpret(&Arrays::from([("xs", wave([3])), ("rest.grad", wave([length]))]));
    assert_eq!(call(2).unwrap()["xs.grad"].data(), [&[0.0], wave([2]).data()].concat());
    assert_eq!(
        call(3).unwrap_err().to_string(),
        "input `rest.grad` has a dimension of 3, but `length - 1` is 2"
    );
}
