//! Operations along any dimension, indices, contractions and linear algebra, against known values and plain loops.

mod common;

use common::both::trace_and_run;
use common::gallery::noise;
use wavefold::{
    Array, Arrays, DType, Dense, Dim, IntTensor, Io, Keep, List, Model, Tensor, Triangle, Window, dims,
    internal,
};
use wavefold_ir::Op;
use wavefold_ir::nests::{NodeKind, lower};

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

fn array(shape: &[usize], numbers: &[f32]) -> Array {
    Array::new(shape, numbers).unwrap()
}

fn row(numbers: &[f32]) -> Array {
    array(&[numbers.len()], numbers)
}

/// Runs a function of some inputs, in the interpreter and on the CPU.
#[track_caller]
fn result<const N: usize, Y: Dense>(
    arrays: [&Array; N],
    function: impl FnOnce([Tensor; N]) -> Y,
) -> Result<Array, String> {
    let inputs: Arrays =
        arrays.iter().enumerate().map(|(at, &array)| (at.to_string(), array.clone())).collect();
    let input = |io: &Io, at: usize| {
        io.input(&at.to_string(), Vec::from_iter(arrays[at].shape().iter().copied().map(Dim::Fixed)))
    };
    let outputs =
        trace_and_run(inputs, |io| io.output("y", function(std::array::from_fn(|at| input(io, at)))));
    outputs.map(|outputs| outputs["y"].clone())
}

#[track_caller]
fn assert_close(got: &Array, want: &Array) {
    assert!(got.relative_error(want) < 1e-5, "got {got:?}, wanted {want:?}");
}

#[track_caller]
fn check<Y: Dense>(x: &Array, function: impl FnOnce(Tensor) -> Y, shape: &[usize], want: &[f32]) {
    assert_close(&result([x], |[x]| function(x)).unwrap(), &array(shape, want));
}

#[track_caller]
fn check_row<Y: Dense>(x: &[f32], function: impl FnOnce(Tensor) -> Y, want: &[f32]) {
    check(&row(x), function, &[want.len()], want);
}

#[track_caller]
fn integers(
    x: &[i64],
    dtype: DType,
    function: impl FnOnce(IntTensor) -> IntTensor,
) -> Result<Vec<i64>, String> {
    let inputs = [("x", Array::from_slice([x.len()], x).unwrap())];
    let outputs =
        trace_and_run(inputs, |io| io.output("y", function(io.input_as("x", dims![x.len()], dtype))));
    outputs.map(|outputs| outputs["y"].to_vec().unwrap())
}

fn matrix() -> Array {
    array(&[2, 3], &[3.0, 1.0, 2.0, 0.0, 5.0, -4.0])
}

#[test]
fn integers_are_exact() {
    let of = |x: &[i64], function: fn(IntTensor) -> IntTensor| integers(x, DType::I64, function).unwrap();
    assert_eq!(of(&[12345], |x| (x * 20000 + 7) % 5003), [1957]);
    assert_eq!(of(&[1 << 60], |x| (x + 1 + (1i64 << 61)) & 0xff), [1]);
    assert_eq!(of(&[251], |x| x.pow(3)), [15_813_251]);
    assert_eq!(of(&[7, -7, 6], |x| IntTensor::concat([x / 2, x % 2])), [3, -3, 3, 1, -1, 0]);
    assert_eq!(
        of(&[7, -7, 6], |x| IntTensor::concat([x.div_floor(2), x.div_floor(-2)])),
        [3, -4, 3, -4, 3, -3]
    );
    assert_eq!(
        of(&[7, -7, 6], |x| IntTensor::concat([x.remainder(3), x.remainder(-3)])),
        [1, 2, 0, -2, -1, 0]
    );
    assert_eq!(
        of(&[-5, 6], |x| IntTensor::concat([x << 2, x >> 1, !x, x ^ 3])),
        [-20, 24, -3, 3, 4, -7, -8, 5]
    );
    assert_eq!(of(&[i64::MIN, 0], |x| x.argmin()), [0]);
    assert_eq!(of(&[(1 << 40) + 1, 1 << 40], |x| x.amin(Keep(0)) & 1), [0]);
    assert_eq!(integers(&[0, 200], DType::U8, |x| x - 10), Ok(vec![246, 190]));
    assert_eq!(integers(&[200, 0, 200], DType::U8, |x| x.cumsum(0)), Ok(vec![200, 200, 400]));
    assert_eq!(integers(&[200, 0, 7], DType::U8, |x| x.cummin(0) + x.sign()), Ok(vec![201, 0, 1]));
    assert_eq!(integers(&[1, 0], DType::I64, |x| x / x), Err("an integer is divided by 0".into()));
}

#[test]
fn f64_loses_no_digits_to_constants() {
    let inputs = [("x", Array::from_slice([3], &[1.0, 0.1, 0.2]).unwrap())];
    let outputs = trace_and_run(inputs, |io| {
        let x: Tensor = io.input_as("x", dims![3], DType::F64);
        io.output(
            "y",
            Tensor::concat([x.gelu().slice(0..1), x.row_mean(), x.slice(0..1) * Tensor::number(0.1)]),
        );
    });
    let got = outputs.unwrap()["y"].to_vec::<f64>().unwrap();
    for (got, want) in got.into_iter().zip([0.841_344_746_068_542_9, 1.3 / 3.0, 0.1]) {
        assert!((got - want).abs() < 1e-15, "{got} for {want}");
    }
}

#[test]
fn floats_are_rounded_and_classified() {
    let x = [-2.5, -0.5, 1.5, 2.5];
    check_row(&x, Tensor::round, &[-2.0, 0.0, 2.0, 2.0]);
    check_row(&x, Tensor::ceil, &[-2.0, 0.0, 2.0, 3.0]);
    check_row(&x, Tensor::trunc, &[-2.0, 0.0, 1.0, 2.0]);
    check_row(&x, |x| x.div_floor(2.0), &[-2.0, -1.0, 0.0, 1.0]);
    check_row(&x, |x| x.remainder(-2.0), &[-0.5, -0.5, -0.5, -1.5]);
    check_row(&[1.0], |x| x.div_floor(0.1), &[9.0]);
    check_row(&[1e8], |x| x.fmod(3.0), &[1.0]);
    check_row(&[1.0 + 1.0 / 4096.0], |x| (x.cast(DType::F16) - x) * 4096.0, &[-1.0]);
    check_row(&[8.0, 8192.0, 32768.0, 3.0], |x| x.log2().floor(), &[3.0, 13.0, 15.0, 1.0]);
    check_row(&[1000.0, 1e7], |x| x.log10().floor(), &[3.0, 7.0]);
    let odd = [0.0, -INFINITY, NAN, 2.0];
    check_row(&odd, Tensor::is_nan, &[0.0, 0.0, 1.0, 0.0]);
    check_row(&odd, Tensor::is_infinite, &[0.0, 1.0, 0.0, 0.0]);
    check_row(&odd, |x| x.is_finite() ^ x.greater(1.0), &[1.0, 0.0, 0.0, 0.0]);
    check_row(&odd, Tensor::sign, &[0.0, -1.0, 0.0, 1.0]);
    check_row(&odd, |x| x.log2().equals(-INFINITY), &[1.0, 0.0, 0.0, 0.0]);
    check_row(&[INFINITY, -INFINITY], |x| x.logaddexp(x).equals(x), &[1.0, 1.0]);
    check_row(&[-INFINITY, -INFINITY], |x| x.logsumexp(Keep(0)).equals(-INFINITY), &[1.0]);
}

#[test]
fn a_norm_that_overflows_is_nan_and_not_zero() {
    let model = Model::trace(|io| {
        let x: Tensor = io.input("x", dims![2]);
        io.output("y", Tensor::concat([x.rms_norm(1e-5), x.layer_norm(1e-5)]));
    });
    let mut runner = model.unwrap().load(&wavefold::Device::cpu(), &wavefold::Options::new()).unwrap();
    let mut normed =
        |size: f32| runner.run(&Arrays::from([("x", row(&[size, -size]))])).unwrap()["y"].clone();
    assert_close(&normed(1e18), &row(&[1.0, -1.0, 1.0, -1.0]));
    assert!(normed(1e20).data().iter().all(|y| y.is_nan()));
}

#[test]
fn reductions_work_along_any_dimensions() {
    let x = &matrix();
    check(x, |x| x.sum(0), &[3], &[3.0, 6.0, -2.0]);
    check(x, |x| x.mean(Keep(..)), &[1, 1], &[7.0 / 6.0]);
    check(x, |x| x.variance(0), &[3], &[2.25, 4.0, 9.0]);
    check(x, |x| x.prod(Keep(-1)), &[2, 1], &[6.0, 0.0]);
    check(x, |x| x.amax(0) - x.amin([0, 1]), &[3], &[7.0, 9.0, 6.0]);
    check(x, |x| x.all(1), &[2], &[1.0, 0.0]);
    check(x, |x| x.less(0.0).any(0), &[3], &[0.0, 0.0, 1.0]);
    check(x, |x| x.greater(0.0).sum(..), &[], &[4.0]);
    check(x, |x| x.argmax_along(0) + x.argmin_along(..), &[3], &[5.0, 6.0, 5.0]);
    check(x, |x| (x * 500.0).logsumexp(0), &[3], &[1500.0, 2500.0, 1000.0]);
    check(x, |x| (x * 500.0).softmax_along(0), &[2, 3], &[1.0, 0.0, 1.0, 0.0, 1.0, 0.0]);
    check(x, |x| x.cumsum(0), &[2, 3], &[3.0, 1.0, 2.0, 3.0, 6.0, -2.0]);
    check(x, |x| (x.flatten() + 1.0).cumprod(0), &[6], &[4.0, 8.0, 24.0, 24.0, 144.0, -432.0]);
    check(x, |x| x.flatten().cummax(-1), &[6], &[3.0, 3.0, 3.0, 3.0, 5.0, 5.0]);
    check(x, |x| x.sum(..).sum(0).cumsum(-1), &[], &[7.0]);
}

#[test]
fn sorts_are_stable_and_take_nan_for_the_largest() {
    let x = [2.0, NAN, -INFINITY, 2.0, -INFINITY, 7.0, 0.0, 1.0, 3.0, 4.0];
    let descending = [1.0, 5.0, 9.0, 8.0, 0.0, 3.0, 7.0, 6.0, 2.0, 4.0];
    check_row(&x, |x| x.argsort(0), &[2.0, 4.0, 6.0, 7.0, 0.0, 3.0, 8.0, 9.0, 5.0, 1.0]);
    check_row(&x, |x| x.argsort_descending(0), &descending);
    for count in 1..=x.len() {
        check_row(&x, |x| x.top_k(0, count).1, &descending[..count]);
    }
    check_row(&x[..5], |x| x.top_k(0, 5).1, &[1.0, 0.0, 3.0, 2.0, 4.0]);
    check(&matrix(), |x| x.sort(0), &[2, 3], &[0.0, 1.0, -4.0, 3.0, 5.0, 2.0]);
    check(&matrix(), |x| x.top_k(0, 1).0, &[1, 3], &[3.0, 5.0, 2.0]);
}

#[test]
fn elements_are_moved_along_any_dimension() {
    let x = &matrix();
    check(x, |x| x.unsqueeze(1).permute([2, 1, 0]).squeeze(-2), &[3, 2], &[3.0, 0.0, 1.0, 5.0, 2.0, -4.0]);
    check(x, |x| x.at(-1, -2), &[2], &[1.0, 5.0]);
    check(x, |x| x.step_by(1, 2), &[2, 2], &[3.0, 2.0, 0.0, -4.0]);
    check(x, |x| x.flatten().unfold(0, 3, 2), &[2, 3], &[3.0, 1.0, 2.0, 2.0, 0.0, 5.0]);
    check(x, |x| x.flip(..), &[2, 3], &[-4.0, 5.0, 0.0, 2.0, 1.0, 3.0]);
    check(x, |x| x.roll(1, -4), &[2, 3], &[1.0, 2.0, 3.0, 5.0, -4.0, 0.0]);
    check(x, |x| x.slice(0..1).pad(0, 1, 2, 9.0), &[5, 1], &[9.0, 3.0, 0.0, 9.0, 9.0]);
    check(x, |x| Tensor::stack(-1, [x.at(0, 1), x.at(0, 0)]), &[3, 2], &[0.0, 3.0, 5.0, 1.0, -4.0, 2.0]);
    check(x, |x| x.tril(0) - x.triu(2), &[2, 3], &[3.0, 0.0, -2.0, 0.0, 5.0, 0.0]);
    check(x, |x| x.diagonal(1).diag_embed() + Tensor::eye(2), &[2, 2], &[2.0, 0.0, 0.0, -3.0]);
    check(x, |x| x.t().diagonal(-1) + Tensor::arange(2), &[2], &[1.0, -3.0]);
}

#[test]
fn work_on_the_last_dimension_rearranges_nothing() {
    let model = Model::trace(|io| {
        let (xs, w): (List<Tensor>, Tensor) = (io.input("xs", dims!["n", 2, 4]), io.input("w", dims![4, 4]));
        let ys = xs.map(|x| {
            let y = Tensor::einsum("...k,kn->...n", [x, w]).softmax_along(-1).cumsum(1).roll(-1, 1).flip(-1);
            let z = y.sum(-1).unsqueeze(-1) * y.prod(Keep(-1)) + y.gather(-1, y.argmax_along(Keep(-1)));
            Tensor::concat_along(-1, [z, y.sort(-1).pad(-1, 1, 0, 0.0), y.top_k(-1, 2).0, x.batch_matmul(w)])
        });
        io.output("ys", ys);
    });
    let nests = lower(internal::program(&model.unwrap()));
    let mut nodes = nests.nests.values().flat_map(|nest| nest.cell.values());
    assert!(!nodes.any(|node| matches!(node.kind, NodeKind::Op(Op::Rearrange(_), _))), "{nests}");
}

#[test]
fn computed_indices_read_and_write() {
    let (x, index) = (&matrix(), &array(&[2, 2], &[1.0, 1.0, 1.0, 0.0]));
    let with_index = |function: fn(Tensor, IntTensor) -> Tensor, shape: &[usize], want: &[f32]| {
        assert_close(
            &result([x, index], |[x, index]| function(x, index.to_int())).unwrap(),
            &array(shape, want),
        );
    };
    with_index(|x, index| x.gather(0, index), &[2, 2], &[0.0, 5.0, 0.0, 1.0]);
    with_index(|x, index| x.gather(1, index), &[2, 2], &[1.0, 1.0, 5.0, 0.0]);
    with_index(|x, index| x.index_select(0, index.at(0, 1)), &[2, 3], &[0.0, 5.0, -4.0, 3.0, 1.0, 2.0]);
    with_index(|x, index| x.index_select(1, index), &[2, 2, 2], &[1.0, 1.0, 1.0, 3.0, 5.0, 5.0, 5.0, 0.0]);
    with_index(|x, index| x.scatter(1, index, x * 10.0), &[2, 3], &[3.0, 10.0, 2.0, 50.0, 0.0, -4.0]);
    with_index(|x, index| x.scatter_add(0, index, x), &[2, 3], &[3.0, 6.0, 2.0, 3.0, 6.0, -4.0]);
    with_index(|x, index| x.scatter_max(1, index, 2.0), &[2, 3], &[3.0, 2.0, 2.0, 2.0, 5.0, -4.0]);
    with_index(|x, index| x.scatter_min(1, index, 2.0), &[2, 3], &[3.0, 1.0, 2.0, 0.0, 2.0, -4.0]);
}

#[test]
fn an_index_out_of_range_fails_the_call_unless_it_is_padding() {
    let functions: [fn(Tensor, IntTensor) -> Tensor; 4] = [
        |x, index| x.gather(0, index),
        |x, index| x.index_select(0, index),
        |x, index| x.scatter(0, index, 1.0),
        |x, index| x.scatter_add(0, index, 1.0),
    ];
    for (function, wild) in functions.into_iter().zip([2.0, -1.0, 1e18, -1e18]) {
        let call = |length: i32| {
            trace_and_run([("indices", array(&[2, 1], &[1.0, wild]))], |io| {
                let indices: List<IntTensor> = io.input("indices", dims!["length", 1]);
                io.output(
                    "ys",
                    indices.take(length.into()).map(|at| function(Tensor::arange(2), at)).padded(),
                );
            })
        };
        assert!(call(1).is_ok());
        assert_eq!(call(2).unwrap_err(), "an index is out of range: it must be at least 0 and below 2");
    }
}

/// Every index into a shape, in row-major order.
fn points(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![Vec::new()], |points, &length| {
        points.iter().flat_map(|point| (0..length).map(move |at| [&point[..], &[at]].concat())).collect()
    })
}

/// A dimension of 1 repeats.
fn offset(shape: &[usize], point: impl IntoIterator<Item = usize>) -> usize {
    shape.iter().zip(point).fold(0, |offset, (length, at)| offset * length + at % length)
}

#[test]
fn einsum_is_a_sum_of_products() {
    // The lengths of `a` to `e`. A capital stands for a dimension of 1 that is broadcast.
    let lengths = [2, 3, 4, 2, 1];
    let cases = [
        ("ab,bc->ac", "ab,bc->ac"),
        ("ba,cb", "ba,cb->ac"),
        ("abc,acd->dba", "abc,acd->dba"),
        ("a,b,c->cab", "a,b,c->cab"),
        ("aba->b", "aba->b"),
        ("aa", "aa->"),
        ("ab,ab,b->", "ab,ab,b->"),
        ("ab,cd->a", "ab,cd->a"),
        ("ab, bc, cd, de -> ea", "ab,bc,cd,de->ea"),
        ("...c,...cd->...d", "aBc,bcd->abd"),
        ("b...,...b", "bac,cb->ac"),
        ("ab,bc->ca", "aB,bc->ca"),
        (",a->a", ",a->a"),
    ];
    for (equation, spelled) in cases {
        let (terms, output) = spelled.split_once("->").unwrap();
        let axes =
            |term: &str| Vec::from_iter(term.to_lowercase().bytes().map(|letter| usize::from(letter - b'a')));
        let shape = |term: &str| {
            let length =
                |(letter, axis): (char, usize)| if letter.is_uppercase() { 1 } else { lengths[axis] };
            Vec::from_iter(term.chars().zip(axes(term)).map(length))
        };
        let operands = Vec::from_iter(terms.split(',').map(|term| (term, noise(term, &shape(term)))));
        let mut want = Array::zeros(shape(output));
        let used = |axis: usize| if terms.contains((b'a' + axis as u8) as char) { lengths[axis] } else { 1 };
        for point in points(&Vec::from_iter((0..lengths.len()).map(used))) {
            let place = |term: &str| offset(&shape(term), axes(term).into_iter().map(|axis| point[axis]));
            want.data_mut()[place(output)] +=
                operands.iter().map(|(term, x)| x.data()[place(term)]).product::<f32>();
        }
        let got = trace_and_run(Arrays::new(), |io| {
            let operands = operands.iter().enumerate().map(|(at, (_, x))| io.weight(&at.to_string(), x));
            io.output("y", Tensor::einsum(equation, operands));
        });
        assert!(got.unwrap()["y"].relative_error(&want) < 1e-5, "{equation}");
    }
}

#[test]
fn batch_matmul_broadcasts_as_pytorch_does() {
    let cases: [(&[usize], &[usize], &str); 5] = [
        (&[3], &[3], "k,k->"),
        (&[2, 4, 3], &[3], "amk,k->am"),
        (&[3], &[2, 3, 4], "k,akn->an"),
        (&[2, 4, 3], &[3, 5], "amk,kn->amn"),
        (&[2, 1, 4, 3], &[5, 3, 2], "abmk,bkn->abmn"),
    ];
    for (left, right, equation) in cases {
        let arrays = [&noise("a", left), &noise("b", right)];
        let want = result(arrays, |operands| Tensor::einsum(equation, operands)).unwrap();
        assert_close(&result(arrays, |[a, b]| a.batch_matmul(b)).unwrap(), &want);
    }
}

#[test]
fn convolutions_and_their_transposes_match_plain_loops() {
    // For each dimension: the input's length, the size, stride, dilation, and padding before and after.
    let cases: [(usize, &[[usize; 6]]); 4] = [
        (1, &[[7, 3, 1, 1, 2, 0]]),
        (2, &[[8, 2, 3, 2, 4, 4]]),
        (2, &[[5, 3, 2, 1, 1, 1], [6, 2, 2, 2, 0, 1]]),
        (4, &[[3, 2, 1, 1, 0, 0], [1, 1, 1, 1, 0, 0], [4, 2, 2, 1, 1, 1]]),
    ];
    for (groups, sweeps) in cases {
        let [lengths, sizes, strides, dilations, before, after] =
            std::array::from_fn(|setting| Vec::from_iter(sweeps.iter().map(|sweep| sweep[setting])));
        let room = |at: usize| lengths[at] + before[at] + after[at] - (sizes[at] - 1) * dilations[at] - 1;
        let counts = Vec::from_iter((0..sweeps.len()).map(|at| room(at) / strides[at] + 1));
        let [x, w, y] = [("x", [2, 4], &lengths), ("w", [8, 4 / groups], &sizes), ("y", [2, 8], &counts)]
            .map(|(name, leading, rest)| noise(name, &[&leading[..], rest].concat()));
        let (mut forward, mut backward) = (Array::zeros(y.shape()), Array::zeros(x.shape()));
        for (to, point) in points(y.shape()).into_iter().enumerate() {
            for (by, tap) in points(w.shape()).into_iter().enumerate().filter(|(_, tap)| tap[0] == point[1]) {
                let place = |at: usize| {
                    let padded = point[2 + at] * strides[at] + tap[2 + at] * dilations[at];
                    padded.checked_sub(before[at]).filter(|&place| place < lengths[at])
                };
                let Some(place) = (0..sweeps.len()).map(place).collect::<Option<Vec<_>>>() else { continue };
                let channel = point[1] / (8 / groups) * (4 / groups) + tap[1];
                let from = offset(x.shape(), [point[0], channel].into_iter().chain(place));
                forward.data_mut()[to] += x.data()[from] * w.data()[by];
                backward.data_mut()[from] += y.data()[to] * w.data()[by];
            }
        }
        let window = Window::new().groups(groups).stride(&*strides).dilation(&*dilations);
        let window = window.uneven_padding(&*before, &*after);
        assert_close(&result([&x, &w], |[x, w]| x.conv(w, &window)).unwrap(), &forward);
        let window =
            window.output_padding(Vec::from_iter((0..sweeps.len()).map(|at| room(at) % strides[at])));
        assert_close(&result([&y, &w], |[y, w]| y.conv_transpose(w, &window)).unwrap(), &backward);
    }
}

#[test]
fn padding_counts_in_a_mean_but_never_as_a_maximum() {
    let window = Window::new().padding([1]);
    check(&matrix(), |x| (x - 9.0).max_pool([2], &window), &[2, 2], &[-6.0, -7.0, -9.0, -4.0]);
    check(&matrix(), |x| x.avg_pool([2, 2], &window), &[2, 2], &[0.75, 0.75, 0.0, 0.25]);
}

#[test]
fn solutions_solve_their_systems() {
    for size in [1, 2, 5] {
        let (a, b) = (noise("a", &[2, size, size]), noise("b", &[size, 3]));
        let is_small = |residual: fn(Tensor, Tensor) -> Tensor| {
            let residuals = result([&a, &b], |[a, b]| {
                residual(a.cast(DType::F64), b.cast(DType::F64)).abs().less(1e-10).all(..)
            });
            residuals.unwrap().data() == [1.0]
        };
        assert!(is_small(|a, b| a.batch_matmul(a.solve(b)) - b));
        assert!(is_small(|a, b| a.solve(b.at(1, 0)) - a.solve(b).at(-1, 0)));
        assert!(is_small(|a, _| a.batch_matmul(a.inverse()) - Tensor::eye(a.width())));
        assert!(is_small(|a, b| a.tril(0).batch_matmul(a.solve_triangular(b, Triangle::Lower)) - b));
        assert!(is_small(|a, b| a.triu(0).batch_matmul(a.solve_triangular(b, Triangle::Upper)) - b));
        assert!(is_small(|a, _| {
            let lower = a.tril(-1) + (a.diagonal(0).abs() + 0.5).diag_embed();
            lower.batch_matmul(lower.t()).tril(0).cholesky() - lower
        }));
        assert!(is_small(|a, _| a.batch_matmul(a.t().roll(0, 1)).det() - a.det() * a.det().roll(0, 1)));
        assert!(is_small(|a, _| a.slogdet().0 * a.slogdet().1.exp() - a.det()));
    }
}

#[test]
fn pivots_are_chosen_and_checked() {
    let tiny_corner = array(&[2, 2], &[1e-20, 1.0, 1.0, 1.0]);
    check(&tiny_corner, |a| a.solve(Tensor::arange(2) + 1.0), &[2], &[1.0, 1.0]);
    check(&array(&[3, 3], &[0.0, 0.0, 2.0, 0.0, 3.0, 1.0, 4.0, 1.0, 1.0]), Tensor::det, &[], &[-24.0]);
    let singular = array(&[3, 3], &[0.0, 1.0, 2.0, 0.0, 2.0, 4.0, 0.0, 1.0, 1.0]);
    check(&singular, |a| a.det() + a.slogdet().0 + a.slogdet().1.equals(-INFINITY).to_float(), &[], &[1.0]);
    let failure = |function: fn(Tensor) -> Tensor| result([&singular], |[a]| function(a)).unwrap_err();
    assert_eq!(failure(Tensor::inverse), "the matrix of `inverse` is singular");
    assert_eq!(failure(|a| a.solve(a)), "the matrix of `solve` is singular");
    assert_eq!(failure(Tensor::cholesky), "the matrix of `cholesky` is not positive definite");
    assert!(failure(|a| a.solve_triangular(a, Triangle::Upper)).ends_with("has a 0 on its diagonal"));
    let indefinite = array(&[2, 2, 2], &[1.0, 0.0, 0.0, 1.0, 1.0, 2.0, 2.0, 1.0]);
    check(&indefinite, |a| wavefold_dsl::raw::cholesky(a).info(), &[2], &[0.0, 2.0]);
}

#[test]
fn random_numbers_have_their_distributions() {
    const COUNT: usize = 4000;
    // Without the input `seed` it is 0, which only dropout takes for "off".
    let outputs = trace_and_run(Arrays::new(), |io| {
        let (uniform, normal) = (io.seed().uniform([COUNT]), io.seed().normal([COUNT]));
        let coarse = io.seed().open_uniform_as([COUNT], DType::Bf16);
        let logits = (Tensor::arange(3) * 0.5).log().broadcast_to([COUNT, 3]);
        let facts = [
            uniform.mean(0) - 0.5,
            uniform.variance(0) * 12.0 - 1.0,
            normal.mean(0),
            normal.variance(0) - 1.0,
            normal.abs().less(1.0).to_float().mean(0) - 0.683,
            (uniform * normal).mean(0),
            io.seed().bernoulli(Tensor::full([COUNT], 0.2)).to_float().mean(0) - 0.2,
        ];
        let shares = [
            io.seed().categorical(logits).one_hot(3).to_float().mean(0) - Tensor::arange(3) / 3.0,
            (io.seed().integers([COUNT, 1], -2..2) + 2).one_hot(4).to_float().mean(0) - 0.25,
        ];
        io.output("misses", Tensor::concat([Tensor::stack(0, facts), Tensor::concat(shares)]) + 1.0);
        io.output("ends", Tensor::stack(0, [coarse.amin(0), coarse.amax(0)]));
    });
    let outputs = outputs.unwrap();
    assert!(outputs["misses"].data().iter().all(|miss| (miss - 1.0).abs() < 0.05), "{outputs:?}");
    assert_eq!(outputs["ends"].data(), [1.0 / 256.0, 255.0 / 256.0]);
}
