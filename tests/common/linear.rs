//! Trials whose scans run parallel over time.

use wavefold::{Array, Arrays, BoolTensor, List, Model, Strategy, Tensor, dims};
use wavefold_codegen::Target;
use wavefold_ir::ensure;

use super::cell::{Cell, Form};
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

fn coupled_cells() -> Vec<Cell> {
    vec![
        Cell {
            name: "biquad",
            states: vec![vec![1]; 2],
            inputs: vec![vec![1]],
            weights: vec![vec![3]],
            step: |s, x, w| {
                let [b0, b1, b2] = w[0].split();
                let y = b0 * x[0] + s[0];
                (vec![b1 * x[0] + 1.9 * y + s[1], b2 * x[0] - 0.98 * y], y)
            },
        },
        Cell {
            name: "rotation",
            states: vec![vec![40]; 2],
            inputs: vec![vec![40]],
            weights: vec![vec![40]],
            step: |s, x, w| {
                let (cos, sin) = (0.995 * w[0].cos(), 0.995 * w[0].sin());
                let real = cos * s[0] - sin * s[1] + x[0];
                (vec![real, sin * s[0] + cos * s[1]], real)
            },
        },
        Cell {
            name: "state-space model",
            states: vec![vec![5]],
            inputs: vec![vec![2]],
            weights: vec![vec![5, 5], vec![2, 5], vec![5, 3]],
            step: |s, x, w| {
                let state = 0.9 * s[0] + 0.1 * s[0].matmul(w[0]) + x[0].matmul(w[1]);
                (vec![state], state.matmul(w[2]))
            },
        },
        Cell {
            name: "a filter for each channel",
            states: vec![vec![12, 3]],
            inputs: vec![vec![12, 1], vec![12, 3]],
            weights: vec![],
            step: |s, x, _| {
                let y = x[0] + 0.9 * s[0].slice(2..3) - (0.2 * x[1] * s[0]).row_sum();
                (vec![Tensor::concat([y, s[0].slice(0..2)])], y)
            },
        },
        Cell {
            name: "differences",
            states: vec![vec![4]; 3],
            inputs: vec![vec![4]],
            weights: vec![],
            step: |s, x, _| {
                let y = x[0] - s[2] + 1.2 * s[0] - 0.95 * s[1];
                (vec![y, s[0], x[0]], y)
            },
        },
    ]
}

/// Cells whose states affect each other.
pub fn coupled(length: usize) -> Vec<Trial> {
    coupled_cells().iter().map(|cell| cell.trial(3, length)).collect()
}

/// One of those in each form of loop.
pub fn coupled_forms(length: usize) -> [Trial; 5] {
    Form::ALL.map(|form| coupled_cells()[0].trial_as(form, 3, length))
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
