//! Random cells whose state is a few small matrices, which they reduce, move and multiply along any axis.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, BoolTensor, IntTensor, Keep, List, Model, Tensor, dims};

use super::noise;

/// Heads, rows and columns. Some fit in a thread, some need warps, and some divide by nothing.
const SHAPES: [[usize; 3]; 9] = [
    [1, 1, 5],
    [2, 4, 4],
    [3, 6, 10],
    [1, 37, 37],
    [2, 16, 24],
    [5, 1, 70],
    [1, 32, 32],
    [2, 12, 12],
    [1, 9, 66],
];

/// Every value has three dimensions, each of which is whole or 1.
struct Pool<'r> {
    rng: &'r mut SmallRng,
    values: Vec<Tensor>,
    shape: [usize; 3],
}

impl Pool<'_> {
    /// Mostly a recent one.
    fn any(&mut self) -> Tensor {
        let first = if self.rng.random_bool(0.6) { self.values.len().saturating_sub(3) } else { 0 };
        *self.values[first..].choose(self.rng).unwrap()
    }

    fn grow(&mut self) {
        let (x, y, axis) = (self.any(), self.any(), self.rng.random_range(0..3usize));
        let (shape, length) = (x.shape(), x.shape()[axis]);
        let value = match self.rng.random_range(0..19) {
            0..=2 => x * y,
            3 => 0.5 * (x + y),
            4 => (x - y).tanh(),
            5 => x * (-y.square()).exp(),
            6..=8 => (x * y).mean(Keep(axis)),
            9 => x.softmax_along(axis),
            10 => (x + y).logsumexp(Keep(axis)).sin(),
            11 => x.roll(axis, self.rng.random_range(-2..3i32) as isize),
            12 if self.shape[1] == self.shape[2] => x.transpose(1, 2),
            12 => x.transpose(1, 2).reshape(shape),
            13 => x.cumsum(axis) / length as f32,
            14 if length > 1 => {
                let kept = self.rng.random_range(1..length);
                Tensor::concat_along(
                    axis,
                    [x.narrow(axis, kept..length).tanh(), x.narrow(axis, 0..kept).flip(axis)],
                )
            }
            15 => {
                let (matrix, other) = (x.broadcast_to(self.shape), y.broadcast_to(self.shape));
                let square = Tensor::einsum("hij,hik->hjk", [other, matrix]) / self.shape[1] as f32;
                Tensor::einsum("hij,hjk->hik", [matrix, square]) / self.shape[2] as f32
            }
            // Only an input is compared, so that no rounding can change a choice.
            16 => {
                let (order, whole) = (self.values[0].argsort(1), x.broadcast_to(self.shape));
                whole.gather(1, order.broadcast_to(self.shape))
            }
            17 => self.values[1].less(0.3).select(x, y),
            _ => x.narrow(axis, length / 2..length / 2 + 1) + y,
        };
        self.values.push(value);
    }
}

pub fn generate(seed: u64) -> (Model, Arrays) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let shape @ [heads, rows, columns] = SHAPES[seed as usize % SHAPES.len()];
    let (batch, length) = (*[1, 3, 5].choose(rng).unwrap(), *[1, 6, 19, 70].choose(rng).unwrap());
    let [has_resets, is_ragged, is_reversed, is_linear] = [0.3, 0.25, 0.3, 0.5].map(|it| rng.random_bool(it));
    let weights = [noise(rng, &shape, 1.0), noise(rng, &[heads, 1, columns], 1.0)];
    let model = Model::trace(|io| {
        let keys: List<List<Tensor>> = io.input("keys", dims!["batch", "length", heads, rows, 1]);
        let values: List<List<Tensor>> = io.input("values", dims!["batch", "length", heads, 1, columns]);
        let resets: List<List<BoolTensor>> = io.input("resets", dims!["batch", "length"]);
        let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
        let starts: List<Tensor> = io.input("start", dims!["batch", heads, rows, columns]);
        let [w, b]: [Tensor; 2] = [io.weight("w", &weights[0]), io.weight("b", &weights[1])];
        let results = keys.zip(values).zip(resets).zip(starts.zip(lengths)).map(
            |(((ks, vs), resets), (start, length))| {
                let step = |[matrix, vector]: [Tensor; 2],
                            ((k, v), reset): ((Tensor, Tensor), BoolTensor)| {
                    let matrix = if has_resets { reset.select(start, matrix) } else { matrix };
                    let mut pool = Pool { rng, values: vec![k, v, w, b, vector, matrix], shape };
                    (0..pool.rng.random_range(2..7)).for_each(|_| pool.grow());
                    let mut update = || {
                        if is_linear { 0.3 * pool.any().clamp(-40.0, 40.0) * k } else { pool.any().tanh() }
                    };
                    let next = [
                        0.6 * matrix * k.sigmoid() + update() * v,
                        0.5 * vector + 0.2 * update().mean(Keep(2)),
                    ];
                    pool.values.extend(next);
                    pool.grow();
                    (next, (pool.any() * next[0]).sum(pool.rng.random_range(0..3usize)))
                };
                let (steps, initial) = (ks.zip(vs).zip(resets), [start, Tensor::zeros([heads, rows, 1])]);
                let padded = |(ends, ys): (_, wavefold::Ragged<Tensor>)| (ends, ys.padded());
                let ([matrix, _], ys) = match (is_ragged, is_reversed) {
                    (false, false) => steps.scan(initial, step),
                    (false, true) => steps.scan_right(initial, step),
                    (true, false) => padded(steps.take(length).scan(initial, step)),
                    (true, true) => padded(steps.take(length).scan_right(initial, step)),
                };
                (matrix, ys)
            },
        );
        let (ends, outputs) = results.unzip();
        io.output("ends", ends);
        io.output("output", outputs);
    });
    let inputs = [
        ("keys", noise(rng, &[batch, length, heads, rows, 1], 0.8)),
        ("values", noise(rng, &[batch, length, heads, 1, columns], 0.8)),
        ("resets", Array::from_fn([batch, length], |_| f32::from(rng.random_bool(0.1)))),
        ("lengths", Array::from_fn([batch], |row| rng.random_range(usize::from(row == 0)..=length) as f32)),
        ("start", noise(rng, &[batch, heads, rows, columns], 0.5)),
    ];
    (model.unwrap(), Arrays::from(inputs))
}
