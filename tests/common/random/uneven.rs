//! Cells whose values have unrelated widths.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Arrays, Io, List, Model, Tensor, dims};

use super::{matrices, noise};

/// One carry is joined from `front` and `back`, and the other is `side`. The `hidden` layers lie between two steps.
struct Widths {
    input: usize,
    front: usize,
    back: usize,
    side: usize,
    hidden: Vec<usize>,
}

pub fn generate(seed: u64, widest: usize) -> (Model, Arrays) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let mut width =
        || if rng.random_bool(0.2) { rng.random_range(1..=3) } else { rng.random_range(widest / 4..=widest) };
    let hidden = (0..=seed % 2).map(|_| width()).collect();
    let widths = Widths { input: width(), front: width(), back: width(), side: widest, hidden };
    let (batch, length) = (rng.random_range(17..=36), rng.random_range(3..=5));
    let inputs = Arrays::from([
        ("input", noise(rng, &[batch, length, widths.input], 1.0)),
        ("joined", noise(rng, &[batch, widths.front + widths.back], 0.5)),
        ("side", noise(rng, &[batch, widths.side], 0.5)),
        ("gain", noise(rng, &[batch, widths.side], 1.0)),
    ]);
    let model = Model::trace(|io| define(io, rng, &widths));
    (model.unwrap_or_else(|error| panic!("seed {seed}: {error}")), inputs)
}

fn define(io: &Io, rng: &mut SmallRng, widths: &Widths) {
    let &Widths { input, front, back, side, ref hidden } = widths;
    let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", input]);
    let [joined, sides, gains]: [List<Tensor>; 3] =
        [("joined", front + back), ("side", side), ("gain", side)]
            .map(|(name, width)| io.input(name, dims!["batch", width]));
    let [is_masked, has_gain, is_normalised, has_readout] = [(); 4].map(|()| rng.random_bool(0.5));
    let mut matrix = |name: &str, shape: [usize; 2]| -> Tensor { io.weight(name, &matrices(rng, &shape)) };
    let all = front + back + side;
    let (w, u) = (matrix("w", [input, hidden[0]]), matrix("u", [front + back, all]));
    let through = [&[front + side], &hidden[..], &[all]].concat();
    let layers =
        through.windows(2).enumerate().map(|(at, ends)| matrix(&format!("v{at}"), [ends[0], ends[1]]));
    let layers = Vec::from_iter(layers);
    let readout = matrix("readout", [side, 5]);

    let results = batch.zip(joined.zip(sides)).zip(gains).map(|((xs, start), gain)| {
        xs.scan(start, |(joined, old): (Tensor, Tensor), x| {
            let old = if is_masked { old * x.slice(0..1).sigmoid() } else { old };
            let both =
                Tensor::concat([joined.slice(0..front), if has_gain { old * gain } else { old }]).tanh();
            let both = if is_normalised { both * ((both * both).row_mean() + 0.5).rsqrt() } else { both };
            let first = both.matmul(layers[0]) + x.matmul(w);
            let d = layers[1..].iter().fold(first, |z, &layer| z.softplus().matmul(layer)) + joined.matmul(u);
            let leaky = joined.slice(front..front + back) * 0.5 + d.slice(front..front + back) * 0.25;
            let joined = Tensor::concat([d.slice(0..front).tanh(), leaky]);
            let new = old * 0.5 + d.slice(front + back..all).sigmoid();
            let shown = if has_readout { new.matmul(readout).softmax() } else { new };
            ((joined, new), Tensor::concat([shown, joined.slice(1..front + back)]))
        })
    });
    let (ends, outputs) = results.unzip();
    let (joined, sides) = ends.unzip();
    io.output("output", outputs);
    io.output("last joined", joined);
    io.output("last side", sides);
}
