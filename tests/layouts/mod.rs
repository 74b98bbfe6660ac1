//! What the CPU computes where it lies: views of large tensors, windows, and folds.

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, List, Model, Tensor, Window, dims};

use crate::common::owned::matrices;
use crate::common::trial::Trial;
use crate::levels::Case;

fn noise(shape: &[usize], rng: &mut SmallRng) -> Array {
    let numbers = Vec::from_iter((0..shape.iter().product()).map(|_| rng.random_range(-1.0..1.0_f32)));
    Array::new(shape, numbers).unwrap()
}

fn assert_both_ways(trial: &Trial) {
    assert_eq!(Case::new((trial.model.clone(), trial.inputs.clone())).compare(), Ok(()), "{}", trial.name);
    assert_eq!(Case::of_gradient(trial).compare(), Ok(()), "the gradient of {}", trial.name);
}

#[test]
fn matrix_states_and_their_gradients_agree_with_the_interpreter() {
    for sizes in [[3, 3, 2, 16], [2, 2, 3, 19]] {
        matrices(sizes).iter().for_each(assert_both_ways);
    }
}

/// `x` through one view or operation. It keeps its three dimensions.
fn changed(x: Tensor, rng: &mut SmallRng) -> Tensor {
    let (shape, axis) = (x.shape(), rng.random_range(0..3_usize));
    match rng.random_range(0..10) {
        0 | 1 => {
            let mut order = [0_usize, 1, 2];
            order.shuffle(rng);
            x.permute(order)
        }
        2 => x.reshape([shape[1], shape[2], shape[0]]),
        3 => x.narrow(axis, shape[axis] / 4..shape[axis]),
        4 => x.pad(axis, 1, 2, 0.5).step_by(axis, rng.random_range(1..3)),
        5 => x.pad(axis, 1, 1, 0.0).unfold(axis, 3, 1).mean(3),
        6 => x - x.amax(axis).unsqueeze(axis),
        7 => x.mean(axis).unsqueeze(axis) + x.flip(axis).tanh(),
        8 => x.batch_matmul(x.transpose(1, 2)) / shape[2] as f32,
        _ => x * x.sigmoid() + 0.5,
    }
}

#[test]
fn random_views_of_large_tensors_agree_with_the_interpreter() {
    for seed in 0..40 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let [a, b, c] = *[[2, 16, 32], [3, 11, 21], [40, 5, 3], [1, 33, 17]].choose(rng).unwrap();
        let inputs = Arrays::from([("xs", noise(&[3, a, b, c], rng))]);
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("xs", dims!["rows", a, b, c]);
            io.output("ys", xs.map(|x| (0..5).fold(x, |x, _| changed(x, rng))));
        });
        assert_both_ways(&Trial::new(format!("seed {seed}"), (model.unwrap(), inputs)));
    }
}

#[test]
fn convolutional_cells_agree_with_the_interpreter() {
    let rng = &mut SmallRng::seed_from_u64(1);
    for (groups, dilation) in [(1, 1), (2, 2), (8, 1)] {
        let (inputs, w) = (noise(&[2, 2, 8, 9, 8], rng), noise(&[8, 8 / groups, 3, 3], rng));
        let window = Window::new().groups(groups).dilation([dilation; 2]).padding([dilation; 2]);
        let model = Model::trace(|io| {
            let xs: List<List<Tensor>> = io.input("xs", dims!["batch", "length", 8, 9, 8]);
            let w: Tensor = io.weight("w", &w);
            let step = |h: Tensor, x: Tensor| {
                let h = (0.2 * h.conv(w, &window) + x).tanh();
                (h, h.max_pool([2, 2], &Window::new().stride([2, 2])))
            };
            io.output("ys", xs.map(|xs| xs.scan(Tensor::zeros([8, 9, 8]), step).1));
        });
        let inputs = Arrays::from([("xs", inputs)]);
        assert_both_ways(&Trial::new(format!("{groups} groups"), (model.unwrap(), inputs)));
    }
}

#[test]
fn products_of_padded_views_of_lists_agree_with_the_interpreter() {
    let rng = &mut SmallRng::seed_from_u64(2);
    for (channels, length, stride) in [(1, 50, 1), (3, 9, 2), (20, 61, 1), (20, 1, 3)] {
        let model = Model::trace(|io| {
            let xs: List<List<Tensor>> = io.input("xs", dims!["batch", "length", channels]);
            let dense: List<Tensor> = io.weight("dense", &noise(&[3, channels, 18], rng));
            let depthwise: List<Tensor> = io.weight("depthwise", &noise(&[3, channels], rng));
            let taps = |xs: List<Tensor>| {
                let margin = List::repeat(Tensor::zeros([channels]), 1);
                let padded = margin.join(xs).join(margin);
                let [a, b, c] = [0, 1, 2].map(|tap| padded.slice(tap..).skip_last(2 - tap).step_by(stride));
                a.zip(b).zip(c)
            };
            let through = |weights: List<Tensor>, product: fn(Tensor, Tensor) -> Tensor| {
                let [u, v, w] = [0, 1, 2].map(|tap| weights.at(tap));
                xs.map(|xs| taps(xs).map(|((a, b), c)| product(a, u) + product(b, v) + product(c, w)))
            };
            io.output("by_matrices", through(dense, |x, w| x.matmul(w)));
            let pooled = |ys: List<Tensor>| {
                ys.skip_last(1).step_by(2).zip(ys.slice(1..).step_by(2)).map(|(a, b)| a.max(b))
            };
            io.output("pooled", through(dense, |x, w| x.matmul(w).tanh()).map(pooled));
            io.output("by_rows", through(depthwise, |x, w| x * w));
        });
        let inputs = Arrays::from([("xs", noise(&[2, length, channels], rng))]);
        assert_eq!(Case::new((model.unwrap(), inputs)).compare(), Ok(()), "{channels} x {length}");
    }
}

#[test]
fn folds_of_every_shape_agree_with_the_interpreter() {
    let rng = &mut SmallRng::seed_from_u64(3);
    for [batch, length, width] in [[1, 300, 1], [5, 70, 3], [2, 33, 40], [60, 2, 17], [2, 0, 4]] {
        let model = Model::trace(|io| {
            let xs: List<List<Tensor>> = io.input("xs", dims!["batch", "length", width]);
            let from = |start, step: fn(Tensor, Tensor) -> Tensor| {
                xs.map(|xs| xs.fold(Tensor::full([width], start), step))
            };
            io.output("sums", from(1.0, |sum, x| sum + x.square()));
            io.output("most", from(-9.0, |most, x| most.max(x)));
            io.output("least", from(0.5, |least, x| x.tanh().min(least)));
        });
        let inputs = Arrays::from([("xs", noise(&[batch, length, width], rng))]);
        assert_eq!(Case::new((model.unwrap(), inputs)).compare(), Ok(()), "{batch} x {length} x {width}");
    }
}
