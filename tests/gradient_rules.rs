//! Gradients that central differences cannot check: the user's own, those at kinks, and those past the end of a loop.

mod common;

use common::both::run;
use wavefold::{Array, Arrays, DType, Dim, Gradient, IntTensor, Io, List, Model, Tensor, dims};

fn array(shape: &[usize], numbers: &[f32]) -> Array {
    Array::new(shape, numbers).unwrap()
}

/// Checks the gradient of the sum of a function.
#[track_caller]
fn check(x: Array, function: impl FnOnce(Tensor) -> Tensor, want: &[f32]) {
    let dims = Vec::from_iter(x.shape().iter().copied().map(Dim::Fixed));
    let model = Model::trace(|io| io.output("y", function(io.input("x", dims)).sum(..))).unwrap();
    let want = array(x.shape(), want);
    let outputs =
        run(&model.gradient(&Gradient::of_loss("y").inputs(["x"])).unwrap(), &[("x", x)].into()).unwrap();
    assert!(outputs["x.grad"].relative_error(&want) < 1e-5, "got {:?}", outputs["x.grad"]);
}

/// The results with gradients of the output `y`, which must not depend on checkpoints over `length`.
#[track_caller]
fn gradients(inputs: impl Into<Arrays>, define: impl FnOnce(&Io)) -> Arrays {
    let (model, inputs, wanted) =
        (Model::trace(define).unwrap(), inputs.into(), Gradient::of_loss("y").inputs(["xs"]));
    let [plain, checkpointed] = [wanted.clone(), wanted.checkpoint_over("length")]
        .map(|wanted| run(&model.gradient(&wanted).unwrap(), &inputs).unwrap());
    assert!(checkpointed.relative_error(&plain) < 1e-6, "{checkpointed:?} with checkpoints, but {plain:?}");
    plain
}

/// `x`, whose gradient is held within ±1.
fn clipped(x: Tensor) -> Tensor {
    Tensor::with_gradient(x, |x| x, |_, _, d| d.clamp(-1.0, 1.0))
}

#[test]
fn kinks_and_zeros_have_the_slopes_that_pytorch_gives_them() {
    check(array(&[3], &[2.0, 0.0, 3.0]), |x| x.prod(0), &[0.0, 6.0, 0.0]);
    check(array(&[3], &[2.0, 0.0, 3.0]), |x| x.cumprod(0), &[1.0, 8.0, 0.0]);
    check(array(&[2], &[1.0, 2.0]), |x| x.maximum(1.0) + x.minimum(2.0) * 10.0, &[10.5, 6.0]);
    check(array(&[2], &[1.0, 1.0]), |x| x.logaddexp(x.flip(0).detach()), &[0.5, 0.5]);
    check(array(&[3], &[1.0, 1.0, 0.0]), |x| x.cummax(0), &[1.0, 2.0, 0.0]);
    check(array(&[2], &[1.0, 1.0]), |x| x.max_pool([2], &wavefold::Window::new()), &[1.0, 0.0]);
    check(array(&[2], &[1.0, 1.0]), |x| x.scatter_max(0, IntTensor::full([1], 0), 1.0), &[0.5, 1.0]);
    check(array(&[1], &[0.3]), |x| x.cast(DType::F16).cast(DType::F64).cast(DType::F32) * 2.0, &[2.0]);
    check(array(&[1], &[8.0]), Tensor::log2, &[std::f32::consts::LOG2_E / 8.0]);
}

#[test]
fn the_slope_of_a_determinant_is_right_at_singular_matrices() {
    check(array(&[2, 2], &[1.0, 2.0, 3.0, 6.0]), Tensor::det, &[6.0, -3.0, -2.0, 1.0]);
    check(array(&[2, 2], &[0.0, 1.0, 0.0, 0.0]), Tensor::det, &[0.0, 0.0, -1.0, 0.0]);
    check(array(&[1, 1], &[0.0]), Tensor::det, &[1.0]);
}

#[test]
fn the_gradient_of_a_cholesky_factor_is_symmetric() {
    // The sum is half the logarithm of the determinant, whose slope is the inverse.
    let half_inverse = [5.0 / 32.0, -1.0 / 16.0, -1.0 / 16.0, 1.0 / 8.0];
    check(array(&[2, 2], &[4.0, 2.0, 2.0, 5.0]), |a| a.cholesky().diagonal(0).log(), &half_inverse);
}

#[test]
fn a_rule_replaces_the_gradient_of_its_body() {
    let x = || array(&[2], &[2.0, 3.0]);
    check(x(), |x| Tensor::with_gradient(x, Tensor::round, |_, _, d| d) * 5.0, &[5.0, 5.0]);
    check(x(), |x| Tensor::with_gradient(x, |x| x * x, |x, y, _| x + y), &[6.0, 12.0]);
    check(x(), |x| Tensor::with_gradient(x, |x| x, |_, _, _| 7.0.into()), &[7.0, 7.0]);
    check(x(), |x| Tensor::with_gradient([x, x], |[a, _]| a, |_, _, d| [d, d * 2.0]), &[3.0, 3.0]);
    // What the body only closes over gets no gradient from it.
    check(x(), |x| Tensor::with_gradient(x * 2.0, |a| a * x, |_, _, d| d * x), &[4.0, 6.0]);
    let by_count = |(x, n): (Tensor, IntTensor), _, d: Tensor| (d * n.to_float() * x, n);
    check(x(), |x| Tensor::with_gradient((x, x.to_int()), |(x, _)| x, by_count), &[4.0, 9.0]);
    let by_loop = |x: Tensor, _, d| List::range(3).fold(d, |d, _| d * x);
    check(x(), |x| Tensor::with_gradient(x, |x| x, by_loop), &[8.0, 27.0]);
    let nested = |x: Tensor, _, d: Tensor| Tensor::with_gradient(d, |d| d * x, |_, _, d| d);
    check(x(), |x| Tensor::with_gradient(x, |x| x, nested), &[2.0, 3.0]);
}

#[test]
fn a_rule_can_fail_the_call() {
    let model = Model::trace(|io| {
        let x = io.weight("x", &array(&[1], &[1.0]));
        io.output("y", Tensor::with_gradient(x, |x| x, |x, _, d| d.gather(0, x.to_int())));
    });
    let gradient = model.unwrap().gradient(&Gradient::of_loss("y")).unwrap();
    assert!(run(&gradient, &Arrays::new()).unwrap_err().starts_with("an index is out of range"));
}

#[test]
fn a_rule_on_a_weight_sees_the_gradient_of_each_step() {
    let xs = [5.0, -0.5, 0.25, 3.0, -4.0, 0.5];
    let outputs = gradients([("xs", array(&[6], &xs))], |io| {
        let (xs, w): (List<Tensor>, Tensor) =
            (io.input("xs", dims!["length"]), io.weight("w", &array(&[], &[2.0])));
        let doubled = |w| Tensor::with_gradient(w, |w| w, |_, _, d| d * 2.0);
        let v = io.weight("v", &array(&[], &[0.0]));
        io.output("y", xs.fold(0.0.into(), |sum: Tensor, x| sum + (clipped(w) + doubled(v)) * x));
    });
    assert_eq!([outputs["w.grad"].data(), outputs["v.grad"].data()], [[1.25], [8.5]]);
}

#[test]
fn rules_work_in_a_stack_over_ragged_rows() {
    let xs = Array::from_fn([2, 7], |at| if (3..7).contains(&at) { f32::NAN } else { (at as f32).sin() });
    let inputs = Arrays::from([("xs", xs), ("lengths", array(&[2], &[3.0, 7.0]))]);
    let with = |activation: fn(Tensor) -> Tensor| {
        gradients(inputs.clone(), |io| {
            let rows: List<List<Tensor>> = io.input("xs", dims!["batch", "length"]);
            let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
            let gains: List<Tensor> = io.weight("gains", &array(&[3], &[0.5, -0.7, 0.9]));
            let sums = rows.zip(lengths).map(|(xs, length)| {
                let top = gains.fold(xs, |xs, gain| {
                    let step = |h: Tensor, x| [activation(h * gain + x); 2].into();
                    xs.take(length).scan::<_, Tensor>(0.0.into(), step).1.padded()
                });
                top.fold(0.0.into(), |sum: Tensor, h| sum + h)
            });
            io.output("y", sums.fold(0.0.into(), |total: Tensor, sum| total + sum));
        })
    };
    let own = with(|x| Tensor::with_gradient(x, Tensor::sin, |x, _, d| d * x.cos()));
    assert!(own.relative_error(&with(Tensor::sin)) < 1e-6);
}

#[test]
fn steps_after_the_end_reach_no_result_gradient_or_fault() {
    // The third step is the last. Those after it divide by 0, index out of range, and multiply by NaN.
    let xs = array(&[7, 1], &[1.0, 1.0, 2.0, 0.0, f32::NAN, 9.0, f32::INFINITY]);
    let outputs = gradients([("xs", xs)], |io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", 1]);
        let (w, gain): (Tensor, Tensor) =
            (io.weight("w", &array(&[1, 1], &[2.0])), io.weight("gain", &array(&[1], &[1.0])));
        let (last, hs) = xs.scan_until(Tensor::full([1], 1.0), |h, x| {
            let index = IntTensor::from(2) / x.to_int() - x.to_int() + 1;
            let h =
                List::range(1).fold(h, |h, _| (h * x).matmul(w) * gain) + Tensor::zeros([3]).gather(0, index);
            (h, h, x.greater(1.5))
        });
        io.output("length", hs.length());
        io.output("y", last + hs.padded().fold(Tensor::zeros([1]), |sum, h| sum + h));
    });
    let got = ["length", "y", "w.grad", "gain.grad", "xs.grad"].map(|name| outputs[name].data());
    assert_eq!(got, [&[3.0][..], &[38.0], &[53.0], &[106.0], &[38.0, 36.0, 16.0, 0.0, 0.0, 0.0, 0.0]]);
}

#[test]
fn a_loop_ends_at_its_bound_its_length_or_its_own_word() {
    let inputs = Arrays::from([("xs", array(&[4], &[1.0, 2.0, 3.0, 4.0]))]);
    let sums = |length: i32, limit: f32, is_reversed: bool| {
        let model = Model::trace(|io| {
            let xs = io.input::<List<Tensor>>("xs", dims!["length"]).take(length.into());
            let step = |sum: Tensor, x: Tensor| (sum + x, sum + x, (sum + x).at_least(limit));
            let (last, sums) = if is_reversed { xs.reverse() } else { xs }.scan_until(0.0.into(), step);
            io.output("all", sums.padded().join(List::stack([last, sums.length().to_float()])));
        });
        run(&model.unwrap(), &inputs).unwrap()["all"].data().to_vec()
    };
    assert_eq!(sums(4, 3.0, false), [1.0, 3.0, 0.0, 0.0, 3.0, 2.0]);
    assert_eq!(sums(4, 99.0, false), [1.0, 3.0, 6.0, 10.0, 10.0, 4.0]);
    assert_eq!(sums(3, 99.0, false), [1.0, 3.0, 6.0, 0.0, 6.0, 3.0]);
    assert_eq!(sums(3, 4.0, true), [3.0, 5.0, 0.0, 0.0, 5.0, 2.0]);
    assert_eq!(sums(0, 0.0, false), [0.0; 6]);
}
