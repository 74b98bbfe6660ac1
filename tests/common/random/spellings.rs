//! Gated cells whose mathematics one seed chooses, and whose spelling another does.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, Io, List, Model, Tensor, dims};

use super::{matrices, noise};

const BATCH: usize = 2;
const LENGTH: usize = 3;

/// Each layer has two carries, `h` and `c`.
struct Mathematics {
    hidden: usize,
    gates: usize,
    layers: Vec<Layer>,
    has_reset: bool,
    head: Option<Array>,
}

struct Layer {
    /// The rows of the input, and then those of `h`.
    matrix: Array,
    bias: Array,
}

#[derive(Clone, Copy)]
enum Packing {
    Apart,
    Columns,
    Joined,
    Stacked,
    Interleaved,
}

pub(super) fn generate(mathematics: u64, spelling: u64) -> (Model, Arrays) {
    let mut rng = SmallRng::seed_from_u64(mathematics);
    let (hidden, gates) = (16 * rng.random_range(1..=2), rng.random_range(2..=4));
    let layers = Vec::from_iter((0..rng.random_range(1..=2)).map(|_| Layer {
        matrix: matrices(&mut rng, &[2 * hidden, gates * hidden]),
        bias: noise(&mut rng, &[gates * hidden], 0.5),
    }));
    let head = rng.random_bool(0.5).then(|| matrices(&mut rng, &[hidden, 24]));
    let cell = Mathematics { hidden, gates, layers, has_reset: rng.random_bool(0.5), head };
    let inputs = Arrays::from([
        ("xs", noise(&mut rng, &[BATCH, LENGTH, hidden], 1.0)),
        ("keep", Array::from_fn([BATCH, LENGTH], |at| f32::from(at % 4 != 2))),
        ("first", noise(&mut rng, &[BATCH, 2 * cell.layers.len(), hidden], 1.0)),
    ]);
    let model =
        Model::trace(|io| Speller { io, cell: &cell, rng: SmallRng::seed_from_u64(spelling) }.model());
    (model.unwrap(), inputs)
}

struct Speller<'a> {
    io: &'a Io,
    cell: &'a Mathematics,
    rng: SmallRng,
}

impl Speller<'_> {
    fn model(&mut self) {
        let (io, hidden, count) = (self.io, self.cell.hidden, 2 * self.cell.layers.len());
        let xs: List<List<Tensor>> = io.input("xs", dims!["batch", "length", hidden]);
        let keep: List<List<Tensor>> = io.input("keep", dims!["batch", "length"]);
        let first: List<Tensor> = io.input("first", dims!["batch", count, hidden]);
        use Packing::*;
        let packing = [Apart, Columns, Joined, Stacked, Interleaved][self.rng.random_range(0..5)];
        let results = xs.zip(keep).zip(first).map(|((xs, keep), first)| {
            let first = packing.pack(Vec::from_iter((0..count).map(|at| first.at(0, at))));
            let (last, ys) = xs.zip(keep).scan(first, |state, (x, keep)| {
                let state = Vec::from_iter(state.into_iter().map(|it| self.reset(it, keep)));
                let (next, y) = self.step(&packing.unpack(state, hidden), x);
                (packing.pack(next), y)
            });
            (Tensor::stack(0, packing.unpack(last, hidden)), ys)
        });
        let (last, ys) = results.unzip();
        io.output("last", last);
        io.output("ys", ys);
    }

    fn reset(&mut self, state: Tensor, keep: Tensor) -> Tensor {
        match (self.cell.has_reset, self.rng.random()) {
            (false, _) => state,
            (true, true) => state * keep,
            (true, false) => keep.greater(0.0).select(state, Tensor::from(0.0)),
        }
    }

    fn step(&mut self, state: &[Tensor], mut x: Tensor) -> (Vec<Tensor>, Tensor) {
        let mut next = Vec::new();
        for (at, layer) in self.cell.layers.iter().enumerate() {
            let matrix = self.io.weight(&format!("matrix {at}"), &layer.matrix);
            let bias = self.io.weight(&format!("bias {at}"), &layer.bias);
            let gates = self.gates([x, state[2 * at]], matrix, bias);
            let (forget, candidate) = (self.sigmoid(gates[0]), gates[1].tanh());
            let c = self.interpolate(candidate, state[2 * at + 1], forget);
            x = gates[2..].iter().fold(c.tanh(), |h, &gate| h * self.sigmoid(gate));
            next.extend([x, c]);
        }
        let head = self.cell.head.as_ref().map(|head| self.io.weight("head", head));
        (next, head.map_or(x, |head| self.times(x, head)))
    }

    fn gates(&mut self, operands: [Tensor; 2], matrix: Tensor, bias: Tensor) -> Vec<Tensor> {
        let Mathematics { hidden, gates, .. } = *self.cell;
        let own = |gate: usize| gate * hidden..(gate + 1) * hidden;
        let each = 0..gates;
        match self.rng.random_range(0..5) {
            0 => each.map(|it| self.linear(operands, matrix.slice(own(it)), bias.slice(own(it)))).collect(),
            1 => {
                let all = self.linear(operands, matrix, bias).reshape([gates, hidden]);
                each.map(|gate| all.at(0, gate)).collect()
            }
            2 => {
                let matrix =
                    matrix.reshape([2 * hidden, gates, hidden]).t().reshape([2 * hidden, gates * hidden]);
                let all = self.linear(operands, matrix, bias.reshape([gates, hidden]).t().flatten());
                each.map(|gate| all.reshape([hidden, gates]).at(1, gate)).collect()
            }
            3 => {
                let blocks = matrix.reshape([2 * hidden, gates, hidden]).transpose(0, 1);
                let all = Tensor::einsum("k,gkh->gh", [Tensor::concat(operands), blocks]);
                let all = all + bias.reshape([gates, hidden]);
                each.map(|gate| all.at(0, gate)).collect()
            }
            _ => {
                let all = self.linear(operands, matrix, bias);
                each.map(|gate| all.slice(own(gate))).collect()
            }
        }
    }

    fn linear(&mut self, [x, h]: [Tensor; 2], matrix: Tensor, bias: Tensor) -> Tensor {
        let width = x.width();
        if self.rng.random() {
            return self.times(Tensor::concat([x, h]), matrix) + bias;
        }
        self.times(x, matrix.narrow(0, 0..width)) + bias + self.times(h, matrix.narrow(0, width..2 * width))
    }

    fn times(&mut self, row: Tensor, matrix: Tensor) -> Tensor {
        match self.rng.random_range(0..5) {
            0 => matrix.t().matmul(row.unsqueeze(1)).flatten(),
            1 => (matrix.t() * row).sum(-1),
            2 => (row.unsqueeze(1) * matrix).sum(0),
            3 => row.unsqueeze(0).matmul(matrix).squeeze(0),
            _ => row.matmul(matrix),
        }
    }

    fn sigmoid(&mut self, x: Tensor) -> Tensor {
        match self.rng.random_range(0..3) {
            0 => Tensor::from(1.0) / ((-x).exp() + 1.0),
            1 => ((x * 0.5).tanh() + 1.0) * 0.5,
            _ => x.sigmoid(),
        }
    }

    fn interpolate(&mut self, from: Tensor, to: Tensor, weight: Tensor) -> Tensor {
        match self.rng.random_range(0..3) {
            0 => from + weight * (to - from),
            1 => from - (from - to) * weight,
            _ => to * weight + (-weight + 1.0) * from,
        }
    }
}

impl Packing {
    fn pack(self, parts: Vec<Tensor>) -> Vec<Tensor> {
        match self {
            Self::Apart => parts,
            Self::Columns => parts.into_iter().map(|part| part.unsqueeze(1)).collect(),
            Self::Joined => vec![Tensor::concat(parts)],
            Self::Stacked => vec![Tensor::stack(0, parts)],
            Self::Interleaved => vec![Tensor::stack(1, parts)],
        }
    }

    fn unpack(self, state: Vec<Tensor>, hidden: usize) -> Vec<Tensor> {
        let (whole, each) = (state[0], 0..state[0].flatten().width() / hidden);
        match self {
            Self::Apart | Self::Columns => state.into_iter().map(Tensor::flatten).collect(),
            Self::Joined => each.map(|at| whole.slice(at * hidden..(at + 1) * hidden)).collect(),
            Self::Stacked => each.map(|at| whole.at(0, at)).collect(),
            Self::Interleaved => each.map(|at| whole.at(1, at)).collect(),
        }
    }
}
