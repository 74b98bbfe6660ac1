//! Cells of large tensors and their views: convolutions, stencils and graphs.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{IntTensor, Keep, Strategy, Tensor, Window};
use wavefold_codegen::Target;

use super::cell::{Cell, Form};
use super::trial::{ANY, Trial, Way};

pub const MAPPED: Way = Way { follows_index_maps: true, ..ANY };

/// Weights are small enough for their sums to stay near 1.
fn conv(x: Tensor, weight: Tensor, window: &Window) -> Tensor {
    x.conv(weight * 0.25, window)
}

fn same(x: Tensor, weight: Tensor) -> Tensor {
    conv(x, weight, &Window::new().padding([weight.shape()[2] / 2]))
}

fn chunks<const N: usize>(x: Tensor) -> [Tensor; N] {
    let each = x.shape()[0] / N;
    std::array::from_fn(|at| x.narrow(0, at * each..(at + 1) * each))
}

fn lstm(gates: Tensor, c: Tensor) -> (Vec<Tensor>, Tensor) {
    let [i, f, o, g] = chunks(gates);
    let c = f.sigmoid() * c + i.sigmoid() * g.tanh();
    let h = o.sigmoid() * c.tanh();
    (vec![h, c], h)
}

fn only(h: Tensor) -> (Vec<Tensor>, Tensor) {
    (vec![h], h)
}

/// On square images, with so many channels of input and of state.
pub fn conv_lstm([channels, hidden, side]: [usize; 3], batch: usize, length: usize) -> Trial {
    let cell: Cell = Cell {
        name: "convolutional LSTM",
        states: vec![vec![hidden, side, side]; 2],
        inputs: vec![vec![channels, side, side]],
        weights: vec![vec![4 * hidden, channels + hidden, 3, 3], vec![4 * hidden, 1, 1]],
        step: |s, x, w| lstm(same(Tensor::concat_along(0, [x[0], s[0]]), w[0]) + w[1], s[1]),
    };
    cell.trial(batch, length)
}

/// A GRU whose products follow two hops along a dense graph.
pub fn diffusion([nodes, hidden]: [usize; 2], batch: usize, length: usize) -> Trial {
    let cell: Cell = Cell {
        name: "diffusion GRU",
        states: vec![vec![nodes, hidden]],
        inputs: vec![vec![nodes, 2]],
        weights: vec![vec![nodes, nodes], vec![3 * (hidden + 2), 2 * hidden], vec![3 * (hidden + 2), hidden]],
        step: |s, x, w| {
            let hop = |v: Tensor| v.t().matmul(w[0] * 0.25).t();
            let spread = |h: Tensor| {
                let own = Tensor::concat([x[0], h]);
                Tensor::concat([own, hop(own), hop(hop(own)) * 2.0 - own])
            };
            let [reset, update] = spread(s[0]).matmul(w[1]).sigmoid().split();
            only(update * s[0] + (1.0 - update) * spread(reset * s[0]).matmul(w[2]).tanh())
        },
    };
    cell.trial(batch, length)
}

/// The convolutional GRU in each form, of which some give its sums guards.
pub fn forms(batch: usize, length: usize) -> [Trial; 5] {
    Form::ALL.map(|form| convolutional_cells()[0].trial_as(form, batch, length))
}

fn convolutional_cells() -> Vec<Cell> {
    vec![
        Cell {
            name: "convolutional GRU",
            states: vec![vec![10, 9, 13]],
            inputs: vec![vec![3, 9, 13]],
            weights: vec![vec![20, 13, 3, 3], vec![10, 13, 3, 3]],
            step: |s, x, w| {
                let [reset, update] = chunks(same(Tensor::concat_along(0, [x[0], s[0]]), w[0]).sigmoid());
                let candidate = same(Tensor::concat_along(0, [x[0], reset * s[0]]), w[1]).tanh();
                only(update * s[0] + (1.0 - update) * candidate)
            },
        },
        Cell {
            name: "two convolutions of sequences",
            states: vec![vec![8, 130]; 2],
            inputs: vec![vec![5, 130]],
            weights: vec![vec![32, 5, 3], vec![32, 8, 5]],
            step: |s, x, w| {
                lstm(same(x[0], w[0]) + conv(s[0], w[1], &Window::new().dilation([2]).padding([4])), s[1])
            },
        },
        Cell {
            name: "normalised convolution",
            states: vec![vec![8, 36, 32]],
            inputs: vec![vec![1, 36, 32]],
            weights: vec![vec![8, 8, 3, 3]],
            step: |s, x, w| {
                let h = (same(s[0], w[0]) + x[0]).flatten().layer_norm(1e-3).reshape([8, 36, 32]).tanh();
                (vec![h], h.mean(0))
            },
        },
        Cell {
            name: "cellular automaton",
            states: vec![vec![8, 12, 12]],
            inputs: vec![vec![8, 12, 12]],
            weights: vec![vec![24, 1, 3, 3], vec![16, 24, 1, 1], vec![8, 16, 1, 1]],
            step: |s, x, w| {
                let seen = conv(s[0] + x[0], w[0], &Window::new().groups(8).padding([1]));
                let next = s[0] + same(same(seen, w[1]).tanh(), w[2]) + x[0];
                only(
                    next * next
                        .narrow(0, 3..4)
                        .max_pool([3, 3], &Window::new().stride([1]).padding([1]))
                        .sigmoid(),
                )
            },
        },
        Cell {
            name: "filters from the input",
            states: vec![vec![8, 12, 12]],
            inputs: vec![vec![8, 12, 12], vec![8, 8, 3, 3]],
            weights: Vec::new(),
            step: |s, x, _| only(same(s[0] + x[0], x[1]).tanh()),
        },
    ]
}

fn other_cells() -> Vec<Cell> {
    vec![
        Cell {
            name: "waves",
            states: vec![vec![33, 40]; 2],
            inputs: vec![vec![33, 40]],
            weights: vec![vec![33, 40]],
            step: |s, x, w| {
                let around = s[0].roll(0, 1) + s[0].roll(0, -1) + s[0].roll(1, 1) + s[0].roll(1, -1);
                let next = s[0] * 2.0 - s[1] + w[0].square() * (around - s[0] * 4.0) + x[0];
                (vec![next, s[0]], next.square().sum(Keep(0)))
            },
        },
        Cell {
            name: "messages along edges",
            states: vec![vec![70, 16]],
            inputs: vec![vec![70, 16]],
            weights: vec![vec![16, 16], vec![32, 16], vec![300, 1]],
            step: |s, x, w| {
                let edges = IntTensor::arange(300);
                let (from, to) = ((edges * 13 + 5) % 70, (edges * edges) % 67);
                let messages = s[0].matmul(w[0]).index_select(0, from) * w[2];
                let arrived =
                    Tensor::zeros([16, 70]).scatter_add(1, to.broadcast_to([16, 300]), messages.t()).t();
                only(Tensor::concat([arrived, x[0]]).matmul(w[1]).tanh())
            },
        },
        Cell {
            name: "a graph from the input",
            states: vec![vec![70, 20]],
            inputs: vec![vec![70, 70], vec![70, 20]],
            weights: vec![vec![20, 20]],
            step: |s, x, w| only((x[0].softmax().matmul(s[0]).matmul(w[0]) + x[1]).tanh()),
        },
    ]
}

/// Each kind of cell, at sizes that leave parts of every tile empty.
pub fn cells(batch: usize, length: usize) -> Vec<Trial> {
    let others = convolutional_cells().into_iter().chain(other_cells()).map(|cell| cell.trial(batch, length));
    [conv_lstm([4, 8, 12], batch, length), diffusion([75, 14], batch, length)]
        .into_iter()
        .chain(others)
        .collect()
}

/// A convolution with any settings in one to three dimensions, and its transpose back to the state's size.
pub fn random_convolution(seed: u64) -> Trial {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let (rank, groups) = (rng.random_range(1..=3), [1, 1, 2, 3][rng.random_range(0..4)]);
    let mut each = |most: usize| Vec::from_iter((0..rank).map(|_| rng.random_range(1..=most)));
    let (sizes, strides, dilations, extra) = (each([5, 3, 2][rank - 1] + 1), each(2), each(2), each(4));
    let paddings = Vec::from_iter(each(3).iter().map(|it| it - 1));
    let reach = |at: usize| (sizes[at] - 1) * dilations[at];
    let lengths = Vec::from_iter((0..rank).map(|at| [150, 10, 2][rank - 1] + extra[at] + reach(at)));
    let left_over =
        Vec::from_iter((0..rank).map(|at| (lengths[at] + 2 * paddings[at] - reach(at) - 1) % strides[at]));
    let [channels, outputs] = [9, 12].map(|most| rng.random_range(3..=most));
    let window = Window::new().stride(strides).dilation(dilations).padding(paddings).groups(groups);
    let (state, weight) =
        ([vec![groups * channels], lengths].concat(), [vec![groups * outputs, channels], sizes].concat());
    let cell = Cell {
        name: "random convolution",
        states: vec![state.clone()],
        inputs: vec![state],
        weights: vec![weight; 2],
        step: |s: &[Tensor], x: &[Tensor], w: &[Tensor]| {
            let inner = conv(s[0] + x[0], w[0], &window).tanh();
            only(inner.conv_transpose(w[1] * 0.25, &window.clone().output_padding(left_over.clone())).tanh())
        },
    };
    Trial { name: format!("random_convolution({seed})"), ..cell.trial(2, 2) }
}

/// With its last recurrence, and any earlier one that ranks alike, going through index maps. None if that cannot.
pub fn through_index_maps(trial: &Trial, target: &Target) -> Option<Trial> {
    trial.strategy(Strategy::Stepped).run_so(target, MAPPED)
}
