//! Loops whose state a thread, a warp or a block can own: neurons, filters, selective scans and matrix states.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, IntTensor, Keep, List, Model, Strategy, Tensor, dims};
use wavefold_codegen::Target;

use super::random::random_tiles;
use super::trial::{ANY, Trial, Way};

pub const TILE: Way = Way { generator: Some("tile"), ..ANY };

/// From states, inputs and weights, the next states and a result.
type Step = fn(&[Tensor], &[Tensor], &[Tensor]) -> (Vec<Tensor>, Tensor);

/// The shapes of a cell's tensors, and its step.
struct Cell {
    name: &'static str,
    states: Vec<Vec<usize>>,
    inputs: Vec<Vec<usize>>,
    weights: Vec<Vec<usize>>,
    step: Step,
}

impl Cell {
    fn trial(&self, batch: usize, length: usize) -> Trial {
        let rng = &mut SmallRng::seed_from_u64(1);
        let mut noise = |shape: &[usize]| Array::from_fn(shape, |_| rng.random_range(-0.5..0.5));
        let weights = Vec::from_iter(self.weights.iter().map(|shape| noise(shape)));
        let name = |index: usize| format!("input {index}");
        let model = Model::trace(|io| {
            let inputs = self.inputs.iter().enumerate().map(|(index, shape)| {
                let dims = dims!["batch", "length"].into_iter().chain(shape.iter().map(|&it| it.into()));
                io.input::<List<List<Tensor>>>(&name(index), Vec::from_iter(dims))
            });
            let inputs = List::zip_all(Vec::from_iter(inputs));
            let weights = weights.iter().enumerate().map(|(index, it)| io.weight(&format!("w{index}"), it));
            let weights: Vec<Tensor> = weights.collect();
            let results = inputs.map(|row| {
                let zeros = Vec::from_iter(self.states.iter().map(|shape| Tensor::zeros(shape.clone())));
                let (last, ys) =
                    List::zip_all(row).scan(zeros, |states, xs| (self.step)(&states, &xs, &weights));
                (last[0], ys)
            });
            let (last, output) = results.unzip();
            io.output("last", last);
            io.output("output", output);
        });
        let mut inputs = Arrays::new();
        for (index, shape) in self.inputs.iter().enumerate() {
            inputs.insert(name(index), noise(&[&[batch, length], &shape[..]].concat()));
        }
        Trial::new(self.name, (model.unwrap(), inputs)).strategy(Strategy::Auto)
    }
}

fn unit(key: Tensor) -> Tensor {
    key * (key.square().sum(Keep(-1)) + 1e-3).rsqrt()
}

fn small_cells() -> Vec<Cell> {
    vec![
        Cell {
            name: "buckets",
            states: vec![vec![16]; 2],
            inputs: vec![vec![3]],
            weights: vec![vec![16]; 2],
            step: |s, x, w| {
                let soil = s[0] + x[0].slice(0..1).softplus();
                let drained = soil * (soil * w[0] + x[0].slice(1..2)).sigmoid();
                let flow = (s[1] + drained) * w[1].sigmoid();
                (vec![soil - drained, s[1] + drained - flow], flow.mean(0))
            },
        },
        Cell {
            name: "all-pole filter",
            states: vec![vec![22]],
            inputs: vec![vec![1], vec![22]],
            weights: vec![],
            step: |s, x, _| {
                let y = x[0] - (0.1 * x[1] * s[0]).row_sum();
                (vec![Tensor::concat([y, s[0].slice(0..21)])], y)
            },
        },
        Cell {
            name: "chain of tags",
            states: vec![vec![37]],
            inputs: vec![vec![37]],
            weights: vec![vec![37, 37]],
            step: |s, x, w| {
                let alpha = (s[0].unsqueeze(1) + w[0]).logsumexp(0) + x[0] - 3.6;
                (vec![alpha], alpha)
            },
        },
        Cell {
            name: "liquid network",
            states: vec![vec![48]],
            inputs: vec![vec![48]],
            weights: vec![vec![48, 48]; 2],
            step: |s, x, w| {
                let v = (0..2).fold(s[0], |v, _| {
                    let open = (4.0 * (v.unsqueeze(1) - w[0])).sigmoid();
                    (v + x[0] + (open * w[1]).sum(0)) / (1.0 + open.sum(0))
                });
                (vec![v], v)
            },
        },
        Cell {
            name: "selective scan",
            states: vec![vec![96, 16]],
            inputs: vec![vec![96], vec![96], vec![16], vec![16]],
            weights: vec![vec![96, 16]],
            step: |s, x, w| {
                let dt = x[1].softplus();
                let h = (-dt.unsqueeze(1) * w[0].exp()).exp() * s[0]
                    + Tensor::einsum("d,n,d->dn", [dt, x[2], x[0]]);
                (vec![h], Tensor::einsum("dn,n->d", [h, x[3]]))
            },
        },
        Cell {
            name: "Kalman filter",
            states: vec![vec![4, 1], vec![4, 4]],
            inputs: vec![vec![2, 1]],
            weights: vec![vec![4, 4], vec![2, 4]],
            step: |s, x, w| {
                let (mean, p) = (w[0].matmul(s[0]), w[0].matmul(s[1]).matmul(w[0].t()) + Tensor::eye(4));
                let gain = (w[1].matmul(p).matmul(w[1].t()) + Tensor::eye(2)).solve(w[1].matmul(p)).t();
                let mean = mean + gain.matmul(x[0] - w[1].matmul(mean));
                (vec![mean, p - gain.matmul(w[1]).matmul(p)], mean)
            },
        },
        Cell {
            name: "pendulum",
            states: vec![vec![]; 2],
            inputs: vec![vec![]],
            weights: vec![vec![3, 64], vec![64]],
            step: |s, x, w| {
                let hidden = Tensor::stack(0, [s[0].cos(), s[0].sin(), s[1]]).matmul(w[0]).tanh();
                let speed = s[1] + 0.02 * ((hidden * w[1]).sum(0) - s[0].sin() + x[0]);
                (vec![s[0] + 0.02 * speed, speed], speed.square())
            },
        },
    ]
}

fn matrix_cells(heads: usize, size: usize) -> Vec<Cell> {
    let (matrix, vector) = (vec![heads, size, size], vec![heads, size]);
    vec![
        Cell {
            name: "gated linear attention",
            states: vec![matrix.clone()],
            inputs: vec![vector.clone(); 4],
            weights: vec![],
            step: |s, x, _| {
                let state = s[0] * x[3].sigmoid().unsqueeze(2) + x[1].unsqueeze(2) * x[2].unsqueeze(1);
                (vec![state], (x[0].unsqueeze(2) * state).sum(1))
            },
        },
        Cell {
            name: "delta rule",
            states: vec![matrix.clone()],
            inputs: vec![vector.clone(), vector.clone(), vector.clone(), vec![heads, 1]],
            weights: vec![],
            step: |s, x, _| {
                let (key, decayed) = (unit(x[1]), s[0] * x[3].sigmoid().unsqueeze(2));
                let error = x[2] - Tensor::einsum("hk,hkv->hv", [key, decayed]);
                let state = decayed + Tensor::einsum("hk,hv->hkv", [key, error]);
                (vec![state], Tensor::einsum("hk,hkv->hv", [x[0], state]))
            },
        },
        Cell {
            name: "low-rank transition",
            states: vec![matrix.clone()],
            inputs: vec![vector.clone(); 3],
            weights: vec![],
            step: |s, x, _| {
                let removal = unit(x[1]).unsqueeze(2) * unit(x[1]).unsqueeze(1);
                let state =
                    0.9 * s[0] - 0.5 * s[0].batch_matmul(removal) + x[2].unsqueeze(2) * x[1].unsqueeze(1);
                (vec![state], state.batch_matmul(x[0].unsqueeze(2)))
            },
        },
        Cell {
            name: "retention between norms",
            states: vec![matrix.clone()],
            inputs: vec![vector.clone(); 3],
            weights: vec![],
            step: |s, x, _| {
                let state = 0.9 * s[0] + x[1].unsqueeze(2) * unit(x[2]).unsqueeze(1);
                (vec![state], Tensor::einsum("hk,hkv->hv", [x[0], state]).layer_norm(0.1))
            },
        },
        Cell {
            name: "normalised memory",
            states: vec![matrix, vector.clone()],
            inputs: vec![vector.clone(), vector.clone(), vector, vec![heads, 1]],
            weights: vec![],
            step: |s, x, _| {
                let forget = (x[3] + 2.0).sigmoid();
                let memory = forget.unsqueeze(2) * s[0] + x[1].unsqueeze(2) * x[2].unsqueeze(1);
                let normaliser = forget * s[1] + x[1];
                let scale = (x[0] * normaliser).row_sum().square() + 1.0;
                (vec![memory, normaliser], Tensor::einsum("hk,hkv->hv", [x[0], memory]) / scale)
            },
        },
    ]
}

pub fn small(batch: usize, length: usize) -> Vec<Trial> {
    small_cells().iter().map(|cell| cell.trial(batch, length)).collect()
}

/// Each head has a square matrix of this size.
pub fn matrices([batch, length, heads, size]: [usize; 4]) -> Vec<Trial> {
    matrix_cells(heads, size).iter().map(|cell| cell.trial(batch, length)).collect()
}

/// A state of integers that looks up its next row, and sorts and checks on the way.
pub fn walk() -> Trial {
    let table = Array::from_fn([7, 40], |at| (at * at % 41) as f32 / 41.0);
    let model = Model::trace(|io| {
        let xs: List<List<Tensor>> = io.input("input", dims!["batch", "length", 40]);
        let table: List<Tensor> = io.weight("table", &table);
        let walks = xs.map(|xs| {
            let step = |(at, sum): (IntTensor, Tensor), x: Tensor| {
                x.less(2.0).assert("`input` is too large");
                let row = table.get(at) + x;
                let sum = 0.5 * sum + row.sort(0);
                ((row.argmax().remainder(7).reshape([]), sum), sum)
            };
            xs.scan((IntTensor::full([], 0), Tensor::zeros([40])), step).1
        });
        io.output("output", walks);
    });
    let input = Array::from_fn([3, 21, 40], |at| (at * 7919 % 1009) as f32 / 1009.0);
    Trial::new("walk", (model.unwrap(), Arrays::from([("input", input)]))).strategy(Strategy::Auto)
}

pub fn random() -> impl Iterator<Item = Trial> {
    (0..).map(|seed| Trial::new(format!("random_tiles({seed})"), random_tiles(seed)).strategy(Strategy::Auto))
}

/// Each trial and its gradient, with the tile generator for its last recurrence where that can be had.
pub fn both_ways(trials: impl IntoIterator<Item = Trial>, target: &Target) -> Vec<Trial> {
    let both = trials.into_iter().flat_map(|trial| [trial.gradient(), trial]);
    both.map(|trial| trial.run_so(target, TILE).unwrap_or(trial)).collect()
}
