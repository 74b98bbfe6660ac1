//! Stacks of random cells.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Arrays, Dense, Io, List, Model, Tensor, dims};

use super::{matrices, noise};

type Seq = List<Tensor>;

/// A random cell. Each layer replays the choices in `seed`, and so has the same cell.
struct Cell {
    seed: u64,
    hidden: usize,
    carries: usize,
    /// Each product's width in multiples of `hidden`. They multiply the input, the state and a late value.
    products: Vec<usize>,
}

/// `hidden` overrides the drawn size.
pub fn generate(seed: u64, hidden: Option<usize>) -> (Model, Arrays) {
    let mut rng = SmallRng::seed_from_u64(seed);
    let largest = [12, 40, 40, 40, 80, 200][rng.random_range(0..6)];
    let (drawn, carries) = (rng.random_range(1..=largest), rng.random_range(1..=3));
    // The interpreter is slow on wide layers.
    let (hidden, deepest, longest) = hidden.map_or((drawn, 5, 12), |hidden| (hidden, 2, 5));
    let count = [1, 2, 2, 2, 3, 3][rng.random_range(0..6)];
    let mut products: Vec<_> = (0..count).map(|_| rng.random_range(1..=4)).collect();
    if count > 1 && rng.random_bool(0.5) {
        products[1] = products[0];
    }
    let cell = Cell { seed: rng.random(), hidden, carries, products };
    let width = if rng.random_bool(0.6) { hidden } else { rng.random_range(1..=70) };
    let (depth, batch, length) =
        (rng.random_range(1..=deepest), rng.random_range(1..=40), rng.random_range(1..=longest));

    let mut inputs = Arrays::from([("input", noise(&mut rng, &[length, batch, width], 1.0))]);
    for carry in 0..carries {
        inputs.insert(format!("start{carry}"), noise(&mut rng, &[depth, batch, hidden], 0.5));
    }
    let model = Model::trace(|io| define(io, &mut rng, &cell, depth, width));
    (model.unwrap_or_else(|error| panic!("seed {seed}: {error}")), inputs)
}

fn define(io: &Io, rng: &mut SmallRng, cell: &Cell, depth: usize, width: usize) {
    let input: List<Seq> = io.input("input", dims!["length", "batch", width]);
    let start = |carry| io.optional_input(&format!("start{carry}"), dims![depth, "batch", cell.hidden]);
    let starts = List::zip_all((0..cell.carries).map(start).map(List::<Seq>::transpose));
    let batch = input.transpose().zip(starts);
    let results = if width == cell.hidden && rng.random_bool(0.75) {
        let layers = List::zip_all(cell.weights::<Seq>(io, rng, "", &[depth], width));
        batch.map(|(xs, starts)| {
            let step = |xs, (weights, start): (Vec<_>, _)| cell.layer(xs, &weights, start);
            let (hs, ends) = layers.zip(List::zip_all(starts)).scan(xs, step);
            (hs, ends.unzip_all())
        })
    } else {
        batch.map(|(mut xs, starts)| {
            let mut ends = Vec::new();
            for layer in 0..depth {
                let weights =
                    cell.weights(io, rng, &format!("_l{layer}"), &[], [width, cell.hidden][layer.min(1)]);
                let (hs, end) =
                    cell.layer(xs, &weights, starts.iter().map(|start| start.at(layer)).collect());
                xs = hs;
                ends.push(end);
            }
            (xs, (0..cell.carries).map(|carry| List::stack(ends.iter().map(|end| end[carry]))).collect())
        })
    };
    let (output, ends) = results.unzip();
    io.output("output", output.transpose());
    for (carry, end) in ends.unzip_all().into_iter().enumerate() {
        io.output(&format!("end{carry}"), end.transpose());
    }
}

impl Cell {
    /// The matrix of each product, then the bias of the first.
    fn weights<T: Dense>(
        &self,
        io: &Io,
        rng: &mut SmallRng,
        suffix: &str,
        layers: &[usize],
        width: usize,
    ) -> Vec<T> {
        let mut weights = Vec::new();
        for (index, multiple) in self.products.iter().enumerate() {
            let shape =
                [layers, &[if index == 0 { width } else { self.hidden }, multiple * self.hidden]].concat();
            weights.push(io.weight(&format!("w{index}{suffix}"), &matrices(rng, &shape)));
        }
        let bias = noise(rng, &[layers, &[self.products[0] * self.hidden]].concat(), 0.3);
        weights.push(io.weight(&format!("b{suffix}"), &bias));
        weights
    }

    fn layer(&self, xs: Seq, weights: &[Tensor], start: Vec<Tensor>) -> (Seq, Vec<Tensor>) {
        let (end, hs) = xs.scan(start, |state, x| {
            let next = self.step(weights, &state, x);
            let h = next[0];
            (next, h)
        });
        (hs, end)
    }

    fn step(&self, weights: &[Tensor], state: &[Tensor], x: Tensor) -> Vec<Tensor> {
        let rng = &mut SmallRng::seed_from_u64(self.seed);
        let gates = self.gates(rng, weights, state[0], x);
        let mut unused = gates.iter().copied().cycle();
        let mut gate = || unused.next().unwrap();

        // Each carry feeds the one before it, so that all of them reach the output.
        let mut next: Vec<Tensor> = Vec::new();
        for &old in state.iter().rev() {
            let new = next.last().map_or_else(&mut gate, |&later| later);
            let new = sometimes_reduced(rng, new).tanh();
            next.push(match rng.random_range(0..4) {
                0 => gate().sigmoid() * old * 0.9 + gate().sigmoid() * new,
                1 => (gate() + old * 0.5).sigmoid() * new,
                2 => (old * 0.5).max(new) + gate().tanh() * 0.25,
                _ => {
                    let keep = gate().sigmoid();
                    keep * old + (1.0 - keep) * new
                }
            });
        }
        next.reverse();
        if self.products.len() == 3 {
            let parts = self.split(next[0].matmul(weights[2]));
            next[0] = parts[1..].iter().fold(parts[0].tanh(), |h, part| h * (part.sigmoid() + 0.5));
        }
        next
    }

    fn gates(&self, rng: &mut SmallRng, weights: &[Tensor], h: Tensor, x: Tensor) -> Vec<Tensor> {
        let from_x = sometimes_reduced(rng, x.matmul(weights[0])) + weights[self.products.len()];
        if self.products.len() == 1 {
            return self.split(from_x);
        }
        let operand = if rng.random_bool(0.25) { self.split(from_x)[0].sigmoid() * h } else { h };
        let from_h = sometimes_reduced(rng, operand.matmul(weights[1]));
        if from_x.width() == from_h.width() && rng.random_bool(0.7) {
            return self.split(from_x + from_h);
        }
        let (a, b) = (self.split(from_x), self.split(from_h));
        (0..a.len().max(b.len())).map(|index| a[index % a.len()] + b[index % b.len()]).collect()
    }

    fn split(&self, x: Tensor) -> Vec<Tensor> {
        match x.width() / self.hidden {
            1 => vec![x],
            2 => x.split::<2>().into(),
            3 => x.split::<3>().into(),
            _ => x.split::<4>().into(),
        }
    }
}

/// No choice divides by a small number or cancels a whole row, even at width 1.
fn sometimes_reduced(rng: &mut SmallRng, x: Tensor) -> Tensor {
    match rng.random_range(0..16) {
        0 => x * ((x * x).row_mean() + 0.5).rsqrt(),
        1 => {
            let centred = x - x.row_mean() * 0.5;
            centred / ((centred * centred).row_mean() + 1.0).sqrt()
        }
        2 => x * (x - x.row_max()).exp(),
        3 => x.leaky_relu(0.5).elu(1.0) + x.gelu() * 0.25,
        4 => x * (x.softmax() + 0.5).pow(0.5) - x.softplus() * 0.25,
        _ => x,
    }
}
