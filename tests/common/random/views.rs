//! A recurrence that is mostly views and joins, among matmuls, reductions and masks.

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, BoolTensor, IntTensor, Io, Keep, List, Model, Tensor, dims};

use super::{matrices, noise};

const SIZES: [usize; 6] = [1, 4, 16, 32, 48, 64];
const LARGEST: usize = 256;
const INPUT: usize = 32;
const LENGTHS: [usize; 2] = [3, 1];

pub(super) fn generate(seed: u64) -> (Model, Arrays) {
    let mut rng = SmallRng::seed_from_u64(seed);
    let is_ragged = rng.random_bool(0.4);
    let mut xs = noise(&mut rng, &[LENGTHS.len(), LENGTHS[0], INPUT], 1.0).into_data();
    if is_ragged {
        xs[(LENGTHS[0] + LENGTHS[1]) * INPUT..].fill(f32::NAN);
    }
    let xs = Array::new([LENGTHS.len(), LENGTHS[0], INPUT], xs).unwrap();
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("xs", dims!["batch", "length", INPUT]);
        let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
        let mut maker = Maker { io, rng, pool: Vec::new(), memory: None, weights: 0 };
        let results = rows.zip(lengths).map(|(xs, length)| {
            maker.memory =
                Some((xs.first().slice(0..16).unsqueeze(1) + xs.first().slice(16..32)).tanh() * 0.25);
            let count = maker.rng.random_range(1..=3);
            let first = Vec::from_iter((0..count).map(|_| {
                let shape = maker.any_shape();
                maker.weight(&shape)
            }));
            let step = |state, x| maker.step(state, x);
            match is_ragged {
                true => {
                    let (last, ys) = xs.take(length).scan(first, step);
                    (last, ys.padded())
                }
                false => xs.scan(first, step),
            }
        });
        let (lasts, ys) = results.unzip();
        for (at, last) in lasts.unzip_all().into_iter().enumerate() {
            io.output(&format!("last {at}"), last);
        }
        io.output("ys", ys);
    });
    let lengths = Array::from_fn([LENGTHS.len()], |at| LENGTHS[at] as f32);
    (model.unwrap(), Arrays::from([("xs", xs), ("lengths", lengths)]))
}

struct Maker<'a> {
    io: &'a Io,
    rng: SmallRng,
    pool: Vec<Tensor>,
    /// A matrix of the row's own.
    memory: Option<Tensor>,
    weights: usize,
}

fn elements(tensor: Tensor) -> usize {
    tensor.shape().iter().product()
}

impl Maker<'_> {
    /// Each carry ends a stretch of work, so that later ones can follow earlier ones as layers do.
    fn step(&mut self, state: Vec<Tensor>, x: Tensor) -> (Vec<Tensor>, Tensor) {
        self.pool.push(x);
        let next = Vec::from_iter(state.into_iter().map(|old| {
            self.pool.push(old);
            let made = self.some_work();
            let next = match old.shape().iter().position(|length| length % 2 == 0) {
                Some(axis) if self.rng.random_bool(0.5) => {
                    let mut half = old.shape();
                    half[axis] /= 2;
                    let parts = [made, self.pick()].map(|part| self.fit(part, &half).tanh());
                    Tensor::concat_along(axis, parts)
                }
                _ => self.fit(made, &old.shape()).tanh(),
            };
            let next = if self.rng.random_bool(0.5) { next * 0.5 + old * 0.5 } else { next };
            self.pool = vec![x, next];
            next
        }));
        (next, self.some_work())
    }

    fn some_work(&mut self) -> Tensor {
        for _ in 0..self.rng.random_range(1..8) {
            let x = self.pick();
            let made = if self.rng.random_bool(0.45) { self.view(x) } else { self.operation(x) };
            self.pool.extend((elements(made) <= LARGEST).then_some(made));
        }
        self.pool[self.pool.len() - 1]
    }

    fn pick(&mut self) -> Tensor {
        let recent = if self.rng.random_bool(0.6) { self.pool.len() - 1 } else { 0 };
        *self.pool[recent..].choose(&mut self.rng).unwrap()
    }

    fn view(&mut self, x: Tensor) -> Tensor {
        let shape = self.shape_of(elements(x));
        let (x, axis) = (x.reshape(shape.clone()), self.rng.random_range(0..shape.len()));
        let (length, index) = (shape[axis], self.rng.random_range(0..shape[axis]));
        match self.rng.random_range(0..8) {
            0 | 1 => {
                let mut order = Vec::from_iter(0..shape.len());
                order.shuffle(&mut self.rng);
                x.permute(order)
            }
            2 => x.at(axis, index) * x.at(axis, length - 1 - index).sigmoid(),
            3 => x.narrow(axis, index..length),
            4 => x.step_by(axis, 2),
            5 => x.unsqueeze(axis).broadcast_to([&shape[..axis], &[2], &shape[axis..]].concat()),
            6 => x.roll(axis, 1),
            _ => x,
        }
    }

    fn operation(&mut self, x: Tensor) -> Tensor {
        let (other, x) = (self.pick(), if x.shape().is_empty() { x.flatten() } else { x });
        let (shape, columns) = (x.shape(), *SIZES.choose(&mut self.rng).unwrap());
        let (axis, row) = (self.rng.random_range(0..shape.len()), x.flatten());
        match self.rng.random_range(0..18) {
            0 => x * self.fit(other, &shape),
            1 => x + self.fit(other, &shape[axis..]),
            2 => x * self.weight(&shape[axis..]),
            3 => Tensor::stack(axis, [x, self.fit(other, &shape)]),
            4 => Tensor::concat([row, other.flatten()])
                .matmul(self.matrix(&[elements(x) + elements(other), 32])),
            5 => x.matmul(self.matrix(&[x.width(), columns])),
            6 => {
                let [a, b] =
                    [(); 2].map(|()| row.matmul(self.matrix(&[row.width(), 16])) + self.weight(&[16]));
                a.sigmoid() * (b + self.fit(other, &[16]).matmul(self.matrix(&[16, 16])))
            }
            7 => self.matrix(&[columns, row.width()]).matmul(row.unsqueeze(1)),
            8 => (row.unsqueeze(1) * self.matrix(&[row.width(), columns])).sum(0),
            9 => self.fit(x, &[32]).matmul(self.matrix(&[2, 16, columns])),
            10 => x - x.mean(Keep(axis)),
            11 => self.mask(other).select(x, x * 0.5),
            12 => {
                let (matrix, along) =
                    (self.matrix(&[16, 16]), [[16, 1], [1, 16]].choose(&mut self.rng).unwrap());
                self.fit(x, &[16]).matmul(matrix * self.fit(other, along))
            }
            13 => self.fit(x, &[2, 16]).softmax_along(0).sum(0).matmul(self.matrix(&[16, 16])),
            14 => {
                let (row, matrix) = (self.fit(x, &[32]), self.matrix(&[48, 16]));
                let heads = row.split::<2>().map(|head| head.matmul(self.matrix(&[16, 16])));
                (Tensor::concat([Tensor::concat(heads), row.slice(0..16)]) * 0.5).tanh().matmul(matrix)
            }
            15 => (self.memory.unwrap() * self.fit(x, &[16])).sum(-1),
            16 => {
                let half = self.fit(other, &[16, 8]);
                let matrix = [Tensor::concat([half, half]), half.matmul(self.matrix(&[8, 16]))];
                self.fit(x, &[16]).matmul(*matrix.choose(&mut self.rng).unwrap()) * 0.25
            }
            _ => (x.exp() + 1.0).pow(-1.0) + x.exp() / (x.exp() + 1.0) + (x.tanh() + 1.0) * 0.5,
        }
    }

    fn mask(&mut self, x: Tensor) -> BoolTensor {
        self.fit(x, &[]).greater(0.1)
    }

    /// Its first elements, or its elements again and again.
    fn fit(&mut self, x: Tensor, shape: &[usize]) -> Tensor {
        let wanted: usize = shape.iter().product();
        let copies = vec![x.flatten(); wanted.div_ceil(elements(x))];
        Tensor::concat_along(0, copies).narrow(0, 0..wanted).reshape(shape)
    }

    fn any_shape(&mut self) -> Vec<usize> {
        let elements = *SIZES.choose(&mut self.rng).unwrap();
        self.shape_of(elements)
    }

    fn shape_of(&mut self, mut elements: usize) -> Vec<usize> {
        let mut shape = Vec::new();
        for _ in 0..self.rng.random_range(0..3) {
            let length =
                Some(self.rng.random_range(1..=4)).filter(|it| elements.is_multiple_of(*it)).unwrap_or(1);
            shape.push(length);
            elements /= length;
        }
        shape.insert(self.rng.random_range(0..=shape.len()), elements);
        shape
    }

    fn weight(&mut self, shape: &[usize]) -> Tensor {
        let numbers = noise(&mut self.rng, shape, 1.0);
        self.declare(&numbers)
    }

    fn matrix(&mut self, shape: &[usize]) -> Tensor {
        let numbers = matrices(&mut self.rng, shape);
        self.declare(&numbers)
    }

    fn declare(&mut self, numbers: &Array) -> Tensor {
        self.weights += 1;
        self.io.weight(&format!("w{}", self.weights), numbers)
    }
}
