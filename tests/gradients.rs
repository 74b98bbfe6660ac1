//! Gradients against central differences in the interpreter, and the CPU against that.

mod common;
mod levels;

use common::failures::check_all;
use common::random::{random_linear, random_nests, random_stack, random_tangle};
use common::suites::{self, stack_options};
use common::trial::Trial;
use common::{both, fused, gallery};
use levels::{Case, order};
use rayon::prelude::*;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{
    Array, Arrays, Device, Gradient, IntTensor, List, Model, Options, PictureFormat, Scenario, Stage, Tensor,
    dims,
};

/// Fails if any gradient is wrong, or if too few could be compared.
fn check(trials: impl IntoIterator<Item = Trial>) {
    let trials = Vec::from_iter(trials);
    let check = |trial: &Trial| trial.check_slopes().unwrap_or_else(|problem| panic!("{trial}: {problem}"));
    let compared: usize = trials.par_iter().map(check).sum();
    assert!(compared >= trials.len(), "only {compared} gradients of {} models", trials.len());
}

fn check_on_cpu(trial: &Trial) {
    assert_eq!(Case::of_gradient(trial).compare(), Ok(()), "{trial}");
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
fn random_operations_have_the_right_slopes() {
    // The input, the first state, and the weight of each operation.
    check_all(suites::operations(), |trial| match trial.check_slopes()? {
        7 => Ok(()),
        compared => Err(format!("only {compared} gradients could be compared").into()),
    });
}

#[test]
fn library_cells_have_the_right_slopes() {
    check(Kind::ALL.iter().map(|&kind| Trial::of_kind(kind, [3, 6, 5, 2])));
    check(stack_options(4).iter().map(|stack| Trial::of_stack(stack, 4, 5)));
}

#[test]
fn every_function_has_the_right_slope() {
    let functions: [fn(Tensor, Tensor) -> Tensor; 13] = [
        |a, b| a.abs() - b.exp(),
        |a, b| (a * a + 0.5).log() * (b * b + 0.5).sqrt(),
        |a, b| (a * a + 0.5).rsqrt() / (b + 2.0),
        |a, b| a.expm1() * (b * 0.5).log1p(),
        |a, b| a.erf() + (-b).sigmoid() * (a * 3.0).floor(),
        |a, b| a.max(b) * a.min(b * 0.5),
        |a, b| (a + 2.0).pow(b),
        |a, b| a.row_max() * b.row_sum(),
        |a, b| a.less(b).select(a * b, b.tanh()),
        |a, b| a.narrow(0, 0..1).row_sum().less(9.0).select(a.row_sum() * b.row_sum(), b.row_max()),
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

fn padded_inputs() -> Arrays {
    let xs = Array::from_fn([2, 4, 3], |at| if (6..12).contains(&at) { f32::NAN } else { (at as f32).sin() });
    Arrays::from([("xs", xs), ("lengths", Array::new([2], [2.0, 4.0]).unwrap())])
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
    let trial = Trial::new("padded", (model.unwrap(), padded_inputs()));
    assert_eq!(trial.check_slopes(), Ok(3));
    check_on_cpu(&trial);
}

#[test]
fn work_on_padding_stays_behind_its_guard_in_loops_of_fixed_length() {
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("xs", dims![2, 4, 3]);
        let lengths: List<IntTensor> = io.input("lengths", dims![2]);
        let (layers, gain): (List<Tensor>, Tensor) =
            (io.weight("w", &wave([2, 3, 3])), io.weight("gain", &wave([3])));
        let layer = |xs: List<Tensor>, length, h, w| {
            xs.take(length).fold(h, |h: Tensor, x| (h.matmul(w) + x * gain).tanh())
        };
        io.output(
            "h",
            rows.zip(lengths).map(|(xs, length)| layers.fold(gain, |h, w| layer(xs, length, h, w))),
        );
    });
    let trial = Trial::new("padded", (model.unwrap(), padded_inputs()));
    assert_eq!(trial.check_slopes(), Ok(3));
    check_on_cpu(&trial);
}

#[test]
fn a_mask_may_also_be_a_factor() {
    let model = Model::trace(|io| {
        let (grid, x): (List<List<Tensor>>, Tensor) =
            (io.input("grid", dims!["rows", "columns", 2]), io.input("x", dims![1]));
        let (w, u): (Tensor, Tensor) = (io.weight("w", &wave([1, 2])), io.weight("u", &wave([2, 2])));
        let mask = x.greater(0.0);
        let row = |cells: List<Tensor>| {
            (cells.map(|cell| mask.select(cell.matmul(u), cell)), mask.to_float().matmul(w))
        };
        let (cells, rows) = grid.map(row).unzip();
        io.output("cells", cells);
        io.output("rows", rows);
    });
    let inputs = Arrays::from([("grid", wave([2, 3, 2])), ("x", wave([1]))]);
    assert_eq!(Trial::new("mask", (model.unwrap(), inputs)).check_slopes(), Ok(3));
}

#[test]
fn one_element_of_a_long_fixed_list_needs_no_nest_for_each_other() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims![20_000, 2]);
        io.output("y", xs.at(7) * xs.last() + xs.first());
    });
    let trial = Trial::new("long", (model.unwrap(), Arrays::from([("xs", wave([20_000, 2]))])));
    assert_eq!(trial.check_slopes(), Ok(1));
    assert!(Case::of_gradient(&trial).schedule.nests.nests.len() < 10);
    check_on_cpu(&trial);
}

#[test]
fn the_gradient_of_a_wide_layers_input_is_right_outside_its_recurrence() {
    let trial = |stack: Stack| Trial::of_stack(&stack.input_width(128), 2, 3);
    let trials = [
        trial(Stack::new(Kind::Lstm, 192, 1).ragged()).gradient(),
        trial(Stack::new(Kind::Gru, 256, 1).direction(Direction::Bidirectional)).gradient(),
        trial(Stack::new(Kind::Lstm, 192, 2)).gradient_with(|all| all.checkpoint_over("length")).unwrap(),
    ];
    trials.into_par_iter().for_each(|Trial { name, model, inputs, .. }| {
        assert_eq!(Case::new((model, inputs)).compare(), Ok(()), "{name}");
    });
}

#[test]
fn the_examples_have_the_right_slopes_on_the_cpu() {
    let examples = gallery::ALL.map(|(name, example)| Trial::new(name, example().unwrap()));
    let trials = Vec::from_iter(examples.into_iter().chain(fused::small_programs()));
    trials.par_iter().for_each(check_on_cpu);
    // A surrogate gradient is no slope. The gallery's own tests check it.
    check(trials.into_iter().filter(|trial| trial.name != "spiking"));
}

#[test]
fn empty_lists_give_gradients_of_zero() {
    for (batch, length) in [(0, 3), (2, 0), (0, 0)] {
        let Trial { model, inputs, .. } = Trial::of_kind(Kind::Lstm, [batch, 3, length, 2]).gradient();
        assert_eq!(both::run(&model, &inputs).unwrap()["weight_hh.grad"], Array::zeros([2, 3, 12]));
    }
}

#[test]
fn reductions_of_every_shape_agree_with_the_interpreter() {
    for [blocks, k, n, rows, terms] in
        [[1, 1, 1, 1, 1], [1, 200, 530, 1, 3], [3, 50, 7, 2, 70], [1, 9, 260, 5, 30]]
    {
        let model = Model::trace(|io| {
            let (w, bias): (Tensor, Tensor) =
                (io.weight("w", &wave([blocks, k, n])), io.weight("bias", &wave([blocks * n])));
            io.output(
                "ys",
                io.input::<List<Tensor>>("xs", dims!["terms", rows, blocks * k]).map(|x| x.matmul(w) + bias),
            );
        });
        let trial =
            Trial::new("product", (model.unwrap(), Arrays::from([("xs", wave([terms, rows, blocks * k]))])));
        let case = Case::of_gradient(&trial);
        assert_eq!(
            order::check(&case.schedule, &case.sizes).and_then(|()| case.compare()),
            Ok(()),
            "{trial}"
        );
    }
}

#[test]
fn long_reductions_stay_accurate() {
    const TERMS: usize = 200_000;
    let model = Model::trace(|io| {
        let (xs, symbols): (List<Tensor>, List<IntTensor>) =
            (io.input("xs", dims!["terms", 1]), io.input("symbols", dims!["terms"]));
        let (w, bias): (Tensor, Tensor) = (io.weight("w", &wave([1, 1])), io.weight("bias", &wave([1])));
        let table: List<Tensor> = io.weight("table", &wave([50_000, 1]));
        io.output("ys", xs.zip(symbols).map(|(x, symbol)| x.matmul(w) + bias + table.get(symbol)));
    });
    let tenths = Array::from_fn([TERMS, 1], |_| 0.1);
    let symbols = Array::from_fn([TERMS], |_| 49_999.0);
    let inputs = Arrays::from([("xs", tenths.clone()), ("symbols", symbols), ("ys.grad", tenths)]);
    let (outputs, _) =
        Case::new((model.unwrap().gradient(&Gradient::of_outputs(["ys"])).unwrap(), inputs)).execute();
    // One running sum in f32 would be off by a few thousandths.
    for (name, term) in [("w.grad", 0.01), ("bias.grad", 0.1), ("table.grad", 0.1)] {
        let sum = outputs[name].data().last().unwrap();
        assert!((sum / (term * TERMS as f32) - 1.0).abs() < 2e-6, "`{name}` is {sum}");
    }
}

#[test]
fn a_gradient_can_be_inspected_and_drawn() {
    let trial = Trial::of_kind(Kind::Lstm, [2, 8, 5, 2]);
    for Trial { model, .. } in
        [trial.gradient(), trial.gradient_with(|all| all.checkpoint_over("length")).unwrap()]
    {
        for stage in [Stage::Program, Stage::Nests, Stage::Schedule] {
            assert!(model.inspect(stage, &Scenario::new()).unwrap().contains("total of outer products"));
        }
        assert!(
            model
                .draw(Stage::Nests, PictureFormat::Dot, &Scenario::new())
                .unwrap()
                .contains("weight_hh.grad")
        );
        roxmltree::Document::parse(
            &model.draw(Stage::Schedule, PictureFormat::Svg, &Scenario::new()).unwrap(),
        )
        .unwrap();
    }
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

#[test]
fn smooth_functions_have_their_slope_at_zero() {
    let model = Model::trace(|io| {
        let x: Tensor = io.weight("x", &Array::zeros([1]));
        io.output("y", x.softplus() + x.elu(1.0) * 2.0);
    });
    let gradient = model.unwrap().gradient(&Gradient::of_loss("y")).unwrap();
    assert_eq!(gradient.interpret(&Arrays::new()).unwrap()["x.grad"].data(), [2.5]);
}

#[test]
fn a_detached_value_passes_no_gradient() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", 1]);
        let w: Tensor = io.weight("w", &Array::from_fn([1], |_| 2.0));
        io.output("y", xs.fold(Tensor::from(1.0).reshape([1]), |h, x| h.detach() * w + x.detach() * x));
    });
    let gradient = model.unwrap().gradient(&Gradient::of_loss("y").inputs(["xs"])).unwrap();
    let inputs = Arrays::from([("xs", Array::new([2, 1], [3.0, 4.0]).unwrap())]);
    let outputs = gradient.load(&Device::cpu(), &Options::new()).unwrap().run(&inputs).unwrap();
    assert_eq!(outputs, gradient.interpret(&inputs).unwrap());
    assert_eq!(
        ["y", "w.grad", "xs.grad"].map(|name| outputs[name].data()),
        [&[38.0][..], &[11.0], &[0.0, 4.0]]
    );
}
