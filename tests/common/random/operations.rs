//! A recurrence whose step has a few of the language's operations, in any dtype.
//!
//! Whatever jumps, such as a sort or a cast, is applied to inputs. Those are the same on every device, so the results are
//! too.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use wavefold::{
    Array, Arrays, BoolTensor, DType, IntTensor, Keep, List, Model, Seed, Tensor, Triangle, Window, dims,
};

use super::{matrices, noise};

const SHAPE: [usize; 3] = [2, 3, 3];
const ELEMENTS: usize = 18;
const PER_MODEL: usize = 4;
const INTEGERS: [DType; 8] =
    [DType::I64, DType::U8, DType::I32, DType::U64, DType::I8, DType::U16, DType::I16, DType::U32];

/// So many consecutive seeds use every operation and every dtype.
pub const PERIOD: usize = FLOAT_STEPS.len().div_ceil(PER_MODEL);

/// What one step has to work with. The tensors have one shape.
#[derive(Clone, Copy)]
struct Operands {
    /// The state, within ±1.
    h: Tensor,
    /// An input, within ±1.
    x: Tensor,
    /// Integers from 0 to 2.
    index: IntTensor,
    mask: BoolTensor,
    seed: Seed,
}

impl Operands {
    /// Matrices that are far from singular, but need their rows swapped.
    fn regular(self) -> Tensor {
        self.h * 0.5 + Tensor::eye(3).roll(0, 1) * 2.0
    }

    fn positive_definite(self) -> Tensor {
        (self.h + self.h.t()) * 0.25 + Tensor::eye(3) * 2.0
    }

    fn images(self) -> Tensor {
        Tensor::concat([self.h, self.x])
    }
}

const FLOAT_STEPS: [fn(Operands) -> Tensor; 56] = [
    |it| it.h.sin() * it.x.cos() + it.h.tan() * it.h.cos(),
    |it| (it.h * 0.9).asin() - (it.h * it.x).acos() + it.h.atan(),
    |it| it.h.sinh() * it.h.cosh() + it.h.asinh(),
    |it| (it.h + 2.5).acosh() + (it.h * 0.9).atanh(),
    |it| it.h.erf() * it.h.erfc() + (it.h * 0.9).erfinv() + it.h.gelu(),
    |it| (it.h + 2.0).lgamma() + (it.h * 0.3 - 0.5).digamma() * 0.2,
    |it| it.h.exp() * it.x.sigmoid() - it.h.expm1() * (it.h * 0.5).log1p(),
    |it| (it.h + 2.0).log2() + (it.h + 2.0).log10() * it.h.exp2(),
    |it| (it.h + 2.0).sqrt() * (it.h + 3.0).rsqrt() + (it.h + 2.0).pow(it.x),
    |it| it.h * ((it.x * 4.0).round() + (it.x * 2.0).ceil() - (it.x * 4.0).trunc()) * it.x.sign(),
    |it| it.h.atan2(it.x + 2.0) + (it.h + 2.0).copysign(it.x) + it.h.logaddexp(it.x),
    |it| it.x.fmod(0.25) + it.x.remainder(-0.5) + it.h * it.x.div_floor(0.25),
    |it| Tensor::from(7.0).fmod(it.h * 0.1 + 2.0) + it.x.abs() * it.h,
    |it| it.x.maximum(it.x.t()) * it.h + it.x.minimum(0.25) + it.x.min(-it.x),
    |it| {
        let noise = it.seed.uniform(SHAPE).detach();
        it.h * (noise.cast(DType::F16) - noise.cast(DType::Bf16)) * 256.0
    },
    |it| it.h * (it.x * 4.0).to_int().to_float() + (it.mask ^ it.x.less(0.0)).select(it.h, it.x),
    |it| it.h.sum([0, 2]) + it.h.mean(0) + it.h.variance(Keep(1)),
    |it| (it.h * it.mask.to_float()).prod(1) + it.h.prod([0, -1]),
    |it| it.x.amax(0) * it.x.amin(Keep([0, 1])) * it.h,
    |it| it.h.logsumexp(..) + it.h.softmax_along(1) + it.h.log_softmax_along(0),
    |it| it.h * (it.mask.any(0) & !it.mask.all(Keep(1))).to_float() + it.mask.cumsum(-1).to_float(),
    |it| it.h.cumsum(-1) * it.h.cumsum(0),
    |it| it.h.flatten().cumprod(0) + it.h.logcumsumexp(1).flatten(),
    |it| it.x.cummax(1) * it.x.cummin(-1) * it.h,
    |it| it.h * (it.x.argmax_along(Keep(1)) - it.x.argmin()).to_float(),
    |it| it.x.sort(1) * it.x.sort_descending(-1) * it.h.gather(0, it.x.argsort(0)),
    |it| it.x.top_k(1, 2).0 * it.h.gather(1, it.x.top_k(1, 2).1),
    |it| it.x.flatten().top_k(0, 12).0 * it.h.flatten().slice(0..12),
    |it| it.h.permute([2, 0, 1]).at(1, -1) * it.h.move_axis(0, -1).at(-1, 0),
    |it| it.h.flatten().step_by(0, 5).square() + it.h.flatten().unfold(0, 4, 3),
    |it| it.h.flip([0, 2]) * it.h.roll(1, -1),
    |it| Tensor::concat_along(1, [it.h, it.x]).pad(0, 1, 0, 0.5) * it.h.pad(1, 1, 2, it.h.mean(..)).sum(0),
    |it| Tensor::stack(1, [it.h.tril(0), it.h.triu(1), it.h.diagonal(0).diag_embed()]),
    |it| it.h.gather(-1, it.index) * it.h.gather(1, it.index.narrow(0, 0..1)),
    |it| it.h.index_select(1, it.index.at(0, 0)).sum(1) * it.h.index_select(-1, it.index.at(0, 1).at(0, 0)),
    |it| it.h.scatter(1, it.index, it.h * it.x),
    |it| it.x.scatter_add(-1, it.index.narrow(1, 0..2), it.h),
    |it| it.x.scatter_max(-1, it.index, it.x.t() * 0.5) * it.h + it.x.scatter_min(1, it.index, 0.25),
    |it| Tensor::einsum("bij,bjk,bk->bi", [it.h, it.x, it.h.at(1, 0)]),
    |it| {
        Tensor::einsum("...ii,...j->j...", [it.h, it.x.at(1, 0)])
            + Tensor::einsum("bji,cj->ib", [it.h, it.h.at(2, 1)])
    },
    |it| it.h.batch_matmul(it.x) + it.x.at(0, 0).batch_matmul(it.h),
    |it| it.h.conv(it.x.slice(0..2), &Window::new().padding([1]).stride([2])),
    |it| it.images().conv(it.h.reshape([2, 1, 3, 3]), &Window::new().groups(2).padding([1]).dilation([1, 2])),
    |it| it.h.conv_transpose(it.x.reshape([3, 2, 3]), &Window::new().stride([2]).padding([1])),
    |it| {
        it.x.max_pool([2, 2], &Window::new().padding([1])) * it.h.avg_pool([2, 2], &Window::new().stride([1]))
    },
    |it| it.regular().solve(it.x) + it.regular().solve(it.x.at(0, 0).at(0, 0)).unsqueeze(1),
    |it| it.regular().inverse(),
    |it| it.positive_definite().solve_triangular(it.x, Triangle::Lower),
    |it| it.positive_definite().solve_triangular(it.x.at(0, 0), Triangle::Upper),
    |it| it.positive_definite().cholesky(),
    |it| it.h.det() + it.regular().slogdet().1 * it.regular().slogdet().0,
    |it| Tensor::with_gradient((it.h, it.x), |(a, b)| (a * b).exp(), |(a, b), y, d| (d * y * b, d * y * a)),
    |it| it.h * it.seed.uniform(SHAPE) + it.seed.at(1).normal(SHAPE),
    |it| it.seed.bernoulli(it.x.abs()).select(it.h, it.x),
    |it| it.h.gather(-1, it.seed.integers(SHAPE, 0..3)),
    |it| it.h * it.seed.categorical(it.x).one_hot(3).to_float() + it.h.rms_norm(1.0),
];

const INTEGER_STEPS: [fn(IntTensor, IntTensor) -> IntTensor; 6] = [
    |a, b| (a * b - a).abs() + (-b).max(a).min(b + 9) + a.pow(b & 3),
    |a, b| a / (b | 1) + a % (b | 1) + a.div_floor(b | 2) * a.remainder(b | 2),
    |a, b| (a << (b & 15)) ^ (a >> (b & 7)) ^ !b ^ a.less(b).select(a.sign(), b),
    |a, b| a.sum(Keep(0)) + a.cumsum(-1) + a.amax(Keep(1)) + b.amin(Keep(-1)) + a.prod(Keep(1)),
    |a, b| a.sort(-1) + b.argsort_descending(1) + a.argmax() + a.batch_matmul(b),
    |a, b| a.scatter_add(-1, b.remainder(3), b) ^ a.scatter_max(1, b.remainder(3), b).flip(0),
];

pub fn generate(seed: u64) -> (Model, Arrays) {
    let (mut rng, turn) = (SmallRng::seed_from_u64(seed), (seed % (1 << 20)) as usize);
    // Each round through the operations has the other float dtype than the round before.
    let float = if (turn + turn / PERIOD).is_multiple_of(2) { DType::F32 } else { DType::F64 };
    let integer = INTEGERS[turn % INTEGERS.len()];
    let mut steps =
        Vec::from_iter((0..PER_MODEL).map(|at| FLOAT_STEPS[(turn * PER_MODEL + at) % FLOAT_STEPS.len()]));
    steps.extend(FLOAT_STEPS.choose(&mut rng));
    let integer_steps = [INTEGER_STEPS[turn % INTEGER_STEPS.len()], *INTEGER_STEPS.choose(&mut rng).unwrap()];
    let [is_ragged, ends_early] = [(); 2].map(|()| rng.random_bool(0.3));
    let model = Model::trace(|io| {
        let shape = dims!["batch", "length", SHAPE[0], SHAPE[1], SHAPE[2]];
        let xs: List<List<Tensor>> = io.input_as("xs", &shape, float);
        let counts: List<List<IntTensor>> = io.input_as("counts", &shape, integer);
        let masks: List<List<BoolTensor>> = io.input("masks", &shape);
        let start = (
            io.weight_as("h_0", &noise(&mut rng, &SHAPE, 1.0), float),
            IntTensor::full_as(SHAPE, 77, integer),
        );
        let seed = io.seed();
        let rows = xs.zip(counts).zip(masks).enumerate().map(|(row, ((xs, counts), masks))| {
            let items = xs.zip(counts).zip(masks).enumerate();
            let mut step = |(h, n): (Tensor, IntTensor),
                            (time, ((x, count), mask)): (_, ((_, IntTensor), _))| {
                let operands =
                    Operands { h, x, index: count.remainder(3), mask, seed: seed.at(row).at(time) };
                let mut sum = x.flatten();
                for (number, step) in steps.iter().enumerate() {
                    let result = step(operands).flatten();
                    let matrix = matrices(&mut rng, &[result.width(), ELEMENTS]);
                    sum = sum + result.matmul(io.weight_as(&format!("w{number}"), &matrix, float)) * 0.2;
                }
                let n = integer_steps.iter().fold(n, |n, step| step(n, count).cast(integer) ^ count);
                // Large integers would hide a wrong low bit in a relative error.
                let residues = n.cast(DType::I64) % 251;
                let h = (sum.reshape(SHAPE) + residues.to_float() / 256.0).tanh();
                ((h, n), (h, residues), x.at(0, 0).at(0, 0).at(0, 0).greater(0.3))
            };
            let mut plain = |carry, item| {
                let (next, result, _) = step(carry, item);
                (next, result)
            };
            match (is_ragged, ends_early) {
                (false, false) => items.scan(start, plain).1,
                (true, false) => items.take(row + 1).scan(start, &mut plain).1.padded(),
                (false, true) => items.scan_until(start, step).1.padded(),
                (true, true) => items.take(row + 1).scan_until(start, step).1.padded(),
            }
        });
        let (hs, residues) = rows.map(List::unzip).unzip();
        io.output("hs", hs);
        io.output("residues", residues);
    });
    let shape = [&[3, 3][..], &SHAPE].concat();
    let inputs = [
        ("xs", noise(&mut rng, &shape, 1.0)),
        ("counts", Array::from_fn(&*shape, |_| rng.random_range(-100..100) as f32).cast(integer)),
        ("masks", Array::from_fn(&*shape, |_| rng.random_bool(0.7).into())),
        ("seed", Array::from_slice([], &[rng.random::<i64>()]).unwrap()),
    ];
    (model.unwrap(), inputs.into())
}
