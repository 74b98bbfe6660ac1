//! Trains a cell of its own on the adding problem, on the best device, and saves the weights.
//!
//! Each step of a sequence has a number from 0 to 1, and two steps are marked. The answer is the sum of those two,
//! so the cell must remember them across the rest. Always guessing the mean gives a squared error of 1/6.

use std::f32::consts::PI;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{
    Array, Arrays, Device, Gradient, List, Model, Optimizer, Options, Precision, Tensor, Trainer, dims,
    write_arrays,
};

const HIDDEN: usize = 32;
const BATCH: usize = 32;
const LEARNING_RATE: f32 = 0.02;

fn model(rng: &mut SmallRng) -> wavefold::Result<Model> {
    let mut random = |shape: [usize; 2]| {
        let bound = (shape[0] as f32).sqrt().recip();
        Array::from_fn(shape, |_| rng.random_range(-bound..bound))
    };
    // Each unit starts with a memory of another length.
    let bias =
        Array::from_fn([2 * HIDDEN], |at| if at < HIDDEN { (1.0 + 3.0 * at as f32).ln() } else { 0.0 });
    Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", 2]);
        let sums: List<Tensor> = io.input("sum", dims!["batch", 1]);
        let [w, u, head]: [Tensor; 3] =
            [("w", [2, 2 * HIDDEN]), ("u", [HIDDEN, 2 * HIDDEN]), ("head", [HIDDEN, 1])]
                .map(|(name, shape)| io.weight(name, &random(shape)));
        let b: Tensor = io.weight("b", &bias);

        // One gate blends the state with a candidate.
        let cell = |h: Tensor, x: Tensor| {
            let [keep, candidate] = (x.matmul(w) + h.matmul(u) + b).split();
            keep.sigmoid() * h + (1.0 - keep.sigmoid()) * candidate.tanh()
        };
        let guesses = batch.map(|xs| xs.fold(Tensor::zeros([HIDDEN]), cell).matmul(head));
        let misses = guesses.zip(sums).map(|(guess, sum)| guess - sum);
        let total = misses.fold(Tensor::zeros([1]), |total, miss| total + miss * miss);
        io.output("loss", total / misses.length().to_float());
        io.output("guess", guesses);
    })
}

fn problems(rng: &mut SmallRng, count: usize, length: usize) -> Arrays {
    let mut input = Array::from_fn([count, length, 2], |at| if at % 2 == 0 { rng.random() } else { 0.0 });
    let sums = Array::from_fn([count, 1], |row| {
        let mark = |half| {
            let at = 2 * (row * length + rng.random_range(half));
            input.data_mut()[at + 1] = 1.0;
            input.data()[at]
        };
        [0..length / 2, length / 2..length].map(mark).iter().sum()
    });
    Arrays::from([("input", input), ("sum", sums)])
}

/// The trained model, and its mean squared error on new problems. It takes as many steps as the bar is long.
fn train(device: &Device, length: usize, bar: &ProgressBar) -> wavefold::Result<(Model, f32)> {
    let (mut rng, steps) = (SmallRng::seed_from_u64(1), bar.length().unwrap_or(0));
    let (optimizer, options) =
        (Optimizer::adam(LEARNING_RATE).clip_norm(1.0), Options::new().precision(Precision::F16));
    let mut trainer =
        Trainer::new(&model(&mut rng)?, &Gradient::of_loss("loss"), &optimizer, device, &options)?;
    for step in 0..steps {
        trainer.set_learning_rate(LEARNING_RATE * (0.5 * PI * step as f32 / steps as f32).cos())?;
        let progress = trainer.step(&problems(&mut rng, BATCH, length))?;
        bar.set_message(format!("loss {:.4}", progress.loss));
        bar.inc(1);
    }
    bar.finish();
    let trained = trainer.model()?;
    let error = trained.load(device, &options)?.run(&problems(&mut rng, 1000, length))?["loss"].data()[0];
    Ok((trained, error))
}

fn main() -> anyhow::Result<()> {
    let (device, length) = (Device::best(), 100);
    println!("Learning to add two of {length} numbers: {device}");
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} steps, {elapsed}, {msg}")?;
    let (trained, error) = train(&device, length, &ProgressBar::new(1000).with_style(style))?;
    println!("Squared error on new problems: {error:.5}; guessing the mean gives {:.5}", 1.0 / 6.0);

    let path = Path::new("target").join("adding.safetensors");
    std::fs::create_dir_all("target")?;
    write_arrays(&path, &trained.weights())?;
    println!("The weights are in {}", path.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use indicatif::ProgressDrawTarget;

    use super::*;

    fn assert_learns(device: &Device) {
        let bar = ProgressBar::with_draw_target(Some(400), ProgressDrawTarget::hidden());
        let (_, error) = train(device, 30, &bar).unwrap();
        assert!(error < 0.01, "{error}");
    }

    #[test]
    fn it_learns_on_the_cpu() {
        assert_learns(&Device::cpu());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_it_learns() {
        assert_learns(&Device::cuda().unwrap());
    }
}
