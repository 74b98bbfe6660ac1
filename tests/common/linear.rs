//! Trials whose scans run parallel over time.

use wavefold::{Array, Arrays, BoolTensor, List, Model, Strategy, Tensor, dims};
use wavefold_codegen::Target;
use wavefold_ir::ensure;

use super::failures::Outcome;
use super::gallery;
use super::random::random_linear;
use super::suites::rotate;
use super::trial::Trial;

type Seq = List<Tensor>;

fn auto(name: impl Into<String>, case: (Model, Arrays)) -> Trial {
    Trial::new(name, case).strategy(Strategy::Auto)
}

/// Whether the plan has a linear scan, and no recurrence that runs in another way.
pub fn is_linear(trial: &Trial, target: &Target) -> Outcome<bool> {
    let generators = trial.recurrences(target)?;
    Ok(!generators.is_empty() && generators.iter().all(|&generator| generator == "linear"))
}

/// Random cells at odd sizes, with lengths on both sides of those at which the chunks change.
pub fn cells() -> impl Iterator<Item = Trial> {
    (0..).map(|seed| {
        let shape = [
            rotate(&[3, 1, 5], seed),
            rotate(&[33, 1, 7, 70], seed),
            rotate(&[65, 1, 200, 7, 64, 81, 333], seed / 2),
        ];
        auto(format!("random_linear({seed})"), random_linear(seed as u64, shape))
    })
}

/// A state of `[3, 5]` that decays so slowly that every chunk's start matters, and is read out by a reduction or whole.
pub fn state_space(length: usize, is_reduced: bool) -> Trial {
    let model = Model::trace(|io| {
        let batch: List<Seq> = io.input("input", dims!["batch", "length", 3, 1]);
        let decay: Tensor = io.weight("decay", &Array::from_fn([3, 5], |at| 0.999 - 0.003 * at as f32));
        let gain: Tensor = io.weight("gain", &Array::from_fn([5], |at| 1.0 + at as f32));
        let step = |h: Tensor, x: Tensor| {
            let h = decay * h + gain * x;
            (h, if is_reduced { (h * gain).row_sum() } else { h })
        };
        let (ends, outputs) = batch.map(|xs| xs.scan(Tensor::full([3, 5], 1.0), step)).unzip();
        io.output("output", outputs);
        io.output("ends", ends);
    });
    let input = Array::from_fn([2, length, 3, 1], |at| (at as f32 * 0.37).sin() + 0.1);
    auto("state space", (model.unwrap(), Arrays::from([("input", input)])))
}

/// The models that are not random, at a short length.
pub fn models() -> [Trial; 3] {
    [auto("minGRU", gallery::min_gru::example().unwrap()), state_space(300, false), state_space(131, true)]
}

/// `h = a·h + b` with resets, where each column would defeat a naive composition of steps in its own way.
pub fn extremes() -> Trial {
    const LENGTH: usize = 1000;
    /// The initial state, the step that is reset, and `[a, b]` at each step.
    type Column = (f32, usize, fn(usize) -> [f32; 2]);
    let columns: [Column; 8] = [
        (0.0, LENGTH, |_| [1e30, 0.0]),
        (1.0, LENGTH, |_| [4.0, -3.0]),
        (1.0, LENGTH, |_| [1.01, 0.01]),
        (f32::NAN, 300, |_| [0.5, 1.0]),
        (1.0, 700, |t| [0.01, if t == 100 { f32::INFINITY } else { 1.0 }]),
        (1.0, 11, |t| [if t == 10 { f32::NAN } else { 0.99 }, 1.0]),
        (f32::INFINITY, LENGTH, |t| [f32::from(t != 200), 1.0]),
        (1e30, LENGTH, |t| match t {
            50..55 => [1e-10, 0.0],
            500..503 => [1e10, 0.0],
            _ => [1.0, 0.0],
        }),
    ];
    let model = Model::trace(|io| {
        let rows: List<Seq> = io.input("input", dims!["batch", "length", 2]);
        let resets: List<List<BoolTensor>> = io.input("reset", dims!["batch", "length"]);
        let starts: Seq = io.input("start", dims!["batch", 1]);
        let step = |h, (x, reset): (Tensor, BoolTensor)| {
            let [a, b] = x.split();
            let h = a * reset.select(Tensor::zeros([1]), h) + b;
            (h, h)
        };
        io.output(
            "output",
            rows.zip(resets).zip(starts).map(|((xs, resets), h)| xs.zip(resets).scan(h, step).1),
        );
    });
    let count = columns.len();
    let inputs = Arrays::from([
        (
            "input",
            Array::from_fn([count, LENGTH, 2], |at| columns[at / 2 / LENGTH].2(at / 2 % LENGTH)[at % 2]),
        ),
        ("reset", Array::from_fn([count, LENGTH], |at| f32::from(columns[at / LENGTH].1 == at % LENGTH))),
        ("start", Array::from_fn([count, 1], |at| columns[at].0)),
    ]);
    auto("extremes", (model.unwrap(), inputs))
}

/// Compares each number on its own, so that tiny ones count and those that are not finite must match.
pub fn compare_each(trial: &Trial, outputs: &Arrays) -> Result<(), String> {
    let exact = trial.model.interpret(&trial.inputs).unwrap();
    for (at, (&got, &want)) in outputs["output"].data().iter().zip(exact["output"].data()).enumerate() {
        let is_close = want.is_finite() && (got - want).abs() <= 1e-4 * want.abs();
        ensure!(
            is_close || got == want || got.is_nan() && want.is_nan(),
            "element {at} is {got}, not {want}"
        );
    }
    Ok(())
}
