//! Gated cells whose heads need nothing of each other.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Arrays, Io, List, Model, Tensor, dims};

use super::{matrices, noise};

#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    /// One long row that holds gate after gate, and a block-diagonal matrix for each gate.
    Flat,
    /// A row for each head, and one block-diagonal matrix.
    Rows,
    /// The same, but all heads share a matrix.
    Shared,
}

struct Cell {
    spelling: Spelling,
    heads: usize,
    units: usize,
    /// The shape of the state.
    shape: Vec<usize>,
    /// The input's width, if it meets a matrix. Otherwise it has a number for each gate of each unit.
    projected: Option<usize>,
}

const GATES: usize = 3;

pub fn generate(seed: u64, units: usize) -> (Model, Arrays) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let (spelling, heads) =
        ([Spelling::Flat, Spelling::Rows, Spelling::Shared][seed as usize % 3], rng.random_range(2..=3));
    let shape = if spelling == Spelling::Flat { vec![heads * units] } else { vec![heads, units] };
    let cell = Cell {
        spelling,
        heads,
        units,
        shape,
        projected: rng.random_bool(0.5).then(|| rng.random_range(1..=20)),
    };
    let (batch, length) = (rng.random_range(17..=20), rng.random_range(3..=4));
    let inputs = Arrays::from([
        ("input", noise(rng, &[batch, length, cell.input_width()], 1.0)),
        ("start", noise(rng, &[batch, heads * units], 0.5)),
        ("rates", noise(rng, &[batch, length], 1.0)),
    ]);
    let model = Model::trace(|io| cell.define(io, rng));
    (model.unwrap_or_else(|error| panic!("seed {seed}: {error}")), inputs)
}

impl Cell {
    fn input_width(&self) -> usize {
        self.projected.unwrap_or(GATES * self.heads * self.units)
    }

    fn define(&self, io: &Io, rng: &mut SmallRng) {
        let &Self { spelling, heads, units, .. } = self;
        let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", self.input_width()]);
        let starts: List<Tensor> = io.input("start", dims!["batch", heads * units]);
        let rates: List<List<Tensor>> = io.input("rates", dims!["batch", "length"]);
        let bias: Tensor = io.weight("bias", &noise(rng, &self.shape, 0.3));
        let is_normalised = spelling != Spelling::Flat && rng.random_bool(0.5);
        let mut matrix = |name: &str, shape: &[usize]| -> Tensor { io.weight(name, &matrices(rng, shape)) };
        let w = self.projected.map(|width| matrix("w", &[width, GATES * heads * units]));
        let u = match spelling {
            Spelling::Flat => {
                (0..GATES).map(|gate| matrix(&format!("u{gate}"), &[heads, units, units])).collect()
            }
            Spelling::Rows => vec![matrix("u", &[heads, units, GATES * units])],
            Spelling::Shared => vec![matrix("u", &[units, GATES * units])],
        };
        let results = batch.zip(rates).zip(starts).map(|((xs, rates), start)| {
            let start = start.reshape(self.shape.clone());
            xs.zip(rates).scan((start, start), |(h, c): (Tensor, Tensor), (x, rate)| {
                let [keep, new, show] = self.gates(w.map_or(x, |w| x.matmul(w)), h, &u);
                let c = (keep + bias).sigmoid() * c + new.tanh() * rate;
                let shown = if is_normalised { c * ((c * c).row_mean() + 0.5).rsqrt() } else { c };
                let h = show.sigmoid() * shown;
                ((h, c), h.flatten())
            })
        });
        let (ends, outputs) = results.unzip();
        io.output("output", outputs);
        io.output("end", ends.unzip().1);
    }

    fn gates(&self, x: Tensor, h: Tensor, u: &[Tensor]) -> [Tensor; GATES] {
        let rows = [self.heads, GATES * self.units];
        match self.spelling {
            Spelling::Flat => std::array::from_fn(|gate| x.split::<GATES>()[gate] + h.matmul(u[gate])),
            Spelling::Rows => (x.reshape(rows) + h.flatten().matmul(u[0]).reshape(rows)).split(),
            Spelling::Shared => (x.reshape(rows) + h.matmul(u[0])).split(),
        }
    }
}
