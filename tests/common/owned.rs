//! Loops whose state a thread, a warp or a block can own: neurons, filters, selective scans and matrix states.

use wavefold::{Array, Arrays, IntTensor, Keep, List, Model, Strategy, Tensor, dims};
use wavefold_codegen::Target;

use super::cell::{Cell, Form};
use super::random::random_tiles;
use super::trial::{ANY, Trial, Way};

pub const TILE: Way = Way { generator: Some("tile"), ..ANY };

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
            name: "alignment",
            states: vec![vec![41]],
            inputs: vec![vec![300]],
            weights: vec![],
            step: |s, x, _| {
                let labels = IntTensor::arange(41) * 37 % 300;
                let paths = Tensor::stack(0, [s[0], s[0].pad(0, 1, 0, -9.0).slice(0..41)]);
                let alpha = paths.logsumexp(0) + x[0].gather(0, labels) - 0.7;
                (vec![alpha], alpha)
            },
        },
        Cell {
            name: "warping row",
            states: vec![vec![128]],
            inputs: vec![vec![128]],
            weights: vec![],
            step: |s, x, _| {
                let total = 0.1 * x[0].cumsum(0);
                let row = total + (s[0].tanh() + x[0] - total).cummin(0);
                (vec![row], row)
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

/// A filter and a matrix state in each form of loop.
pub fn forms(batch: usize, length: usize) -> Vec<Trial> {
    let cells = [small_cells().swap_remove(2), super::multiplied::cells([2, 16, 16]).swap_remove(0)];
    let each = cells.iter().flat_map(|cell| {
        Form::ALL.map(|form| cell.trial_as(form, batch, if form == Form::Continued { 1 } else { length }))
    });
    each.collect()
}

/// Three layers of a squashed matrix state, each of which projects its own keys and values.
pub fn layers(batch: usize, length: usize) -> Trial {
    const SIZE: usize = 64;
    let noise = |shape: &[usize]| Array::from_fn(shape, |at| (at * at % 103) as f32 / 400.0 - 0.125);
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("input 0", dims!["batch", "length", SIZE]);
        let weights: List<Tensor> = io.weight("w", &noise(&[3, SIZE, 3 * SIZE]));
        let layer = |xs: List<Tensor>, w: Tensor| {
            let step = |state: Tensor, x: Tensor| {
                let [q, k, v] = x.matmul(w).split();
                let state = (0.9 * state + k.unsqueeze(1) * v).tanh();
                (state, x + (q.unsqueeze(1) * state).sum(0))
            };
            xs.scan(Tensor::zeros([SIZE, SIZE]), step).1
        };
        io.output("output", rows.map(|xs| weights.fold(xs, layer)));
    });
    let inputs = Arrays::from([("input 0", noise(&[batch, length, SIZE]))]);
    Trial::new("layers", (model.unwrap(), inputs)).strategy(Strategy::Auto)
}

/// Sums of both signs that are divided by zero, and multiplied by infinity.
pub fn infinite_factors() -> Trial {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("input", dims!["length", 2048]);
        let factors: List<Tensor> = io.input("factors", dims!["length", 2]);
        let step = |h: Tensor, (x, factors): (Tensor, Tensor)| {
            let (h, [divisor, factor]) = ((h + x).tanh(), factors.split());
            (h, Tensor::concat([h.row_sum() / divisor, (h * x).row_sum() * factor]))
        };
        io.output("output", xs.zip(factors).scan(Tensor::zeros([2048]), step).1);
    });
    let inputs = Arrays::from([
        ("input", Array::from_fn([6, 2048], |at| (at as f32 * 0.01).sin() + 0.2)),
        ("factors", Array::from_fn([6, 2], |at| [0.0, f32::INFINITY, 2.0, 3.0][at % 4])),
    ]);
    Trial::new("infinite factors", (model.unwrap(), inputs)).strategy(Strategy::Auto)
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
