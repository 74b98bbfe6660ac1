//! Activations, comparisons and rearrangements against known values, in the interpreter and on the CPU.

mod common;

use common::both::trace_and_run;
use wavefold::{Array, BoolTensor, Dense, Dim, IntTensor, Tensor};

#[track_caller]
fn check<X: Dense, Y: Dense>(x: (&[usize], &[f32]), function: impl FnOnce(X) -> Y, want: (&[usize], &[f32])) {
    let dims: Vec<_> = x.0.iter().copied().map(Dim::Fixed).collect();
    let inputs = [("x", Array::new(x.0, x.1).unwrap())];
    let got = &trace_and_run(inputs, |io| io.output("y", function(io.input("x", dims)))).unwrap()["y"];
    assert!(got.relative_error(&Array::new(want.0, want.1).unwrap()) < 1e-6, "got {got:?}, wanted {want:?}");
}

#[track_caller]
fn check_row<Y: Dense>(x: &[f32], function: impl FnOnce(Tensor) -> Y, want: &[f32]) {
    check((&[x.len()], x), function, (&[want.len()], want));
}

#[test]
fn activations() {
    check_row(&[-2.0, 3.0], |x| x.leaky_relu(0.25), &[-0.5, 3.0]);
    check_row(&[-1.0, 200.0], |x| x.elu(2.0), &[-1.264_241_1, 200.0]);
    check_row(&[-200.0, 0.0, 200.0], Tensor::softplus, &[0.0, 2f32.ln(), 200.0]);
    check_row(&[-1.0, 1.0], Tensor::silu, &[-0.268_941_43, 0.731_058_6]);
    check_row(&[-1.0, 1.0], Tensor::gelu, &[-0.158_655_26, 0.841_344_8]);
    check_row(&[-3.0, 0.5, 3.0], |x| x.clamp(0.0, 1.0), &[0.0, 0.5, 1.0]);
    check_row(&[-2.0, 3.0], |x| x.pow(3.0), &[-8.0, 27.0]);
    check_row(&[1e-20], |x| x.expm1() + x.log1p(), &[2e-20]);
    check_row(&[-1.5, 1.5], Tensor::floor, &[-2.0, 1.0]);
}

#[test]
fn rows_are_normalised() {
    check_row(&[1000.0, 1000.0, -1000.0], Tensor::softmax, &[0.5, 0.5, 0.0]);
    check_row(&[1000.0, 800.0], Tensor::log_softmax, &[0.0, -200.0]);
    check_row(&[1.0, -7.0], |x| x.rms_norm(0.0), &[0.2, -1.4]);
    check_row(&[1.0, 7.0], |x| x.layer_norm(7.0), &[-0.75, 0.75]);
}

#[test]
fn argmax_takes_the_first_best() {
    let rows = [1.0, 5.0, 5.0, 2.0, 0.0, f32::NAN, f32::NEG_INFINITY, f32::NEG_INFINITY, f32::NEG_INFINITY];
    check((&[3, 3], &rows), Tensor::argmax, (&[3, 1], &[1.0, 2.0, 0.0]));
}

#[test]
fn nan_compares_false_and_is_not_selected() {
    let x = [0.0, 1.0, 2.0, f32::NAN];
    check_row(&x, |x| x.less(1.0), &[1.0, 0.0, 0.0, 0.0]);
    check_row(&x, |x| x.at_most(1.0), &[1.0, 1.0, 0.0, 0.0]);
    check_row(&x, |x| x.greater(1.0), &[0.0, 0.0, 1.0, 0.0]);
    check_row(&x, |x| x.at_least(1.0), &[0.0, 1.0, 1.0, 0.0]);
    check_row(&x, |x| !x.equals(1.0), &[1.0, 0.0, 1.0, 1.0]);
    check_row(&x, |x| (x.greater(0.0) & x.less(2.0)) | x.equals(0.0), &[1.0, 1.0, 0.0, 0.0]);
    check_row(&x, |x| x.at_least(1.0).select(x, 9.0.into()), &[9.0, 1.0, 2.0, 9.0]);
}

#[test]
fn integers_and_booleans_convert() {
    check_row(&[-2.7, -0.2, 2.7], Tensor::to_int, &[-2.0, 0.0, 2.0]);
    check((&[2], &[3.0, -4.0]), |n: IntTensor| (n * n - n + 1).to_float() / 2.0, (&[2], &[3.5, 10.5]));
    check((&[2], &[0.0, 1.0]), BoolTensor::to_int, (&[2], &[0.0, 1.0]));
    let inputs = [("x", Array::new([], [255.0]).unwrap())];
    let refusal = trace_and_run(inputs, |io| io.output("y", io.input::<BoolTensor>("x", [])));
    assert_eq!(refusal.unwrap_err(), "input `x` takes bool, but 255.0 is neither 0 nor 1");
}

#[test]
fn elements_are_rearranged() {
    let x: (&[usize], &[f32]) = (&[2, 3], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    check(x, |x: Tensor| x.reshape([3, 1, 2]), (&[3, 1, 2], x.1));
    check(x, |x: Tensor| x.transpose(0, 1), (&[3, 2], &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0]));
    check(x, |x: Tensor| x.narrow(0, 1..2).narrow(1, 1..3), (&[1, 2], &[4.0, 5.0]));
    check(x, |x: Tensor| x.slice(2..3).broadcast_to([1, 2, 2]), (&[1, 2, 2], &[2.0, 2.0, 5.0, 5.0]));
    check(x, |x: Tensor| Tensor::concat([x.row_sum(), x.slice(0..1)]), (&[2, 2], &[3.0, 0.0, 12.0, 3.0]));
    check(x, |x: Tensor| x.matmul(x.transpose(0, 1)), (&[2, 2], &[5.0, 14.0, 14.0, 50.0]));
}

#[test]
fn a_dimension_of_one_broadcasts_anywhere() {
    let sums = |x: Tensor| x.reshape([2, 1, 1]) * 10.0 + x.reshape([2, 1]);
    check((&[2], &[1.0, 2.0]), sums, (&[2, 2, 1], &[11.0, 12.0, 21.0, 22.0]));
}

#[test]
fn an_integer_constant_can_have_a_shape() {
    let model = wavefold::Model::trace(|io| io.output("y", wavefold::IntTensor::full([2], 7))).unwrap();
    let outputs = model.interpret(&wavefold::Arrays::new()).unwrap();
    assert_eq!((outputs["y"].shape(), outputs["y"].data()), (&[2][..], &[7.0, 7.0][..]));
}
