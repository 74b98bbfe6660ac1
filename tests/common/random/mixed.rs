//! Random cells in which matmuls by weights take turns with norms, attention, look-ups and scans.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, IntTensor, Keep, List, Model, Tensor, dims};

use super::{matrices, noise};

const INPUT: usize = 7;
const SYMBOLS: usize = 5;

/// Every value is a row, of any width.
struct Pool<'a> {
    rng: &'a mut SmallRng,
    weight: &'a mut dyn FnMut(&Array) -> Tensor,
    values: Vec<Tensor>,
    /// A matrix of the row's that is given, and one that is a state.
    matrices: [Tensor; 2],
    /// An order of their rows.
    order: IntTensor,
}

impl Pool<'_> {
    /// Mostly a recent one.
    fn any(&mut self) -> Tensor {
        let first = if self.rng.random_bool(0.7) { self.values.len() - 2 } else { 0 };
        *self.values[first..].choose(self.rng).unwrap()
    }

    fn times(&mut self, x: Tensor, shape: &[usize]) -> Tensor {
        x.matmul((self.weight)(&matrices(self.rng, shape)))
    }

    /// Any value, as a row of this width.
    fn of_width(&mut self, width: usize) -> Tensor {
        let x = self.any();
        if x.width() == width { x } else { self.times(x, &[x.width(), width]) }
    }

    fn grow(&mut self) {
        let (x, matrix) = (self.any(), *self.matrices.choose(self.rng).unwrap());
        let (width, places, columns) = (x.width(), matrix.shape()[0], matrix.width());
        let wide = *[48, 72, 100, 131, 600].choose(self.rng).unwrap();
        let value = match self.rng.random_range(0..12) {
            0 | 1 => (self.of_width(wide) + self.of_width(wide)).tanh(),
            2 => {
                let joined = Tensor::concat([x, self.any()]);
                let [gate, value] = self.times(joined, &[joined.width(), 2 * wide.min(100)]).split();
                gate.sigmoid() * value
            }
            3 => x.layer_norm(0.1),
            4 => x.softmax().cumsum(0),
            5 => (matrix * self.of_width(columns)).mean(1).softmax().matmul(matrix),
            6 => {
                let features = (self.times(matrix, &[columns, 24]) + self.of_width(24)).tanh();
                self.times(features, &[24, 1]).flatten()
            }
            7 => {
                let heads = self.of_width(96);
                self.times(heads, &[3, 32, 44]).sin()
            }
            8 => self.of_width(96).reshape([8, 12]).transpose(0, 1).softmax().flatten(),
            9 => self.of_width(places).gather(0, self.order),
            10 => {
                let own = self.of_width(12 * 20).reshape([12, 20]).tanh();
                self.of_width(12).matmul(own) / 4.0
            }
            _ => x.roll(0, 3).slice(0..width.div_ceil(2)) * x.mean(Keep(0)).cos(),
        };
        self.values.push(value);
    }
}

pub fn generate(seed: u64) -> (Model, Arrays) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let pick = |choices: &[usize]| choices[seed as usize % choices.len()];
    let (batch, hidden) = (pick(&[3, 1, 17, 140, 6]), pick(&[64, 90, 37]));
    let (places, columns) = (pick(&[9, 50, 20, 33]), pick(&[40, 8, 19, 64, 32, 100, 5]));
    let length = if batch > 6 { 3 } else { *[1, 4, 9].choose(rng).unwrap() };
    let [is_ragged, is_reversed] = [0.2, 0.3].map(|chance| rng.random_bool(chance));
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("input", dims!["batch", "length", INPUT]);
        let symbols: List<List<IntTensor>> = io.input("symbols", dims!["batch", "length"]);
        let memories: List<Tensor> = io.input("memory", dims!["batch", places, columns]);
        let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
        let embeddings: List<Tensor> = io.weight("embeddings", &noise(rng, &[SYMBOLS, hidden], 1.0));
        let mut names = 0..;
        let weight = &mut |array: &Array| io.weight(&format!("w{}", names.next().unwrap()), array);
        let results =
            rows.zip(symbols).zip(memories.zip(lengths)).map(|((xs, symbols), (memory, length))| {
                let step = |[h, notes]: [Tensor; 2], (x, symbol): (Tensor, IntTensor)| {
                    // Only inputs are compared, so that no rounding can change a choice.
                    let order = (memory.slice(0..1).flatten() * x.slice(0..1)).argsort(0);
                    let values = vec![x, embeddings.get(symbol), h];
                    let mut pool = Pool { rng, weight, values, matrices: [memory, notes], order };
                    (0..pool.rng.random_range(2..7)).for_each(|_| pool.grow());
                    let written = pool.of_width(places).sigmoid().unsqueeze(1);
                    let next = [
                        0.5 * h + pool.of_width(hidden).tanh(),
                        notes + written * (pool.of_width(columns).tanh() - notes),
                    ];
                    pool.values.push(next[0]);
                    pool.grow();
                    (next, pool.any())
                };
                let (steps, initial) = (xs.zip(symbols), [Tensor::full([hidden], 0.1), memory]);
                let padded = |(ends, ys): (_, wavefold::Ragged<Tensor>)| (ends, ys.padded());
                match (is_ragged, is_reversed) {
                    (false, false) => steps.scan(initial, step),
                    (false, true) => steps.scan_right(initial, step),
                    (true, _) => padded(steps.take(length).scan(initial, step)),
                }
            });
        let (ends, output) = results.unzip();
        io.output("last", ends.map(|[h, _]| h));
        io.output("notes", ends.map(|[_, notes]| notes));
        io.output("output", output);
    });
    let inputs = [
        ("input", noise(rng, &[batch, length, INPUT], 1.0)),
        ("symbols", Array::from_fn([batch, length], |_| rng.random_range(0..SYMBOLS) as f32)),
        ("memory", noise(rng, &[batch, places, columns], 1.0)),
        ("lengths", Array::from_fn([batch], |row| rng.random_range(usize::from(row == 0)..=length) as f32)),
    ];
    (model.unwrap(), Arrays::from(inputs))
}
