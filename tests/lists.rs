//! Each operator on lists against its plain loop, at every small length, in the interpreter and on the CPU.

mod common;

use common::both::trace_and_run;
use wavefold::{Array, Dense, Dim, IntTensor, List, Model, Tensor, dims};

type Seq = List<Tensor>;

const FILL: f32 = -1.0;
const LONGEST: usize = 8;

fn numbers(length: usize) -> Vec<f32> {
    (0..length).map(|index| (index * 5 % 7 + 1) as f32).collect()
}

fn apply<Y: Dense>(dim: Dim, length: usize, operator: impl FnOnce(Seq) -> Y) -> Result<Vec<f32>, String> {
    let inputs = [("xs", Array::new([length], numbers(length)).unwrap())];
    let outputs = trace_and_run(inputs, |io| io.output("ys", operator(io.input("xs", [dim]))))?;
    Ok(outputs["ys"].data().into())
}

/// Compares the two at each length that `takes` allows, and expects an error at the others.
#[track_caller]
fn check_where<Y: Dense>(
    takes: impl Fn(usize) -> bool,
    operator: impl Fn(Seq) -> Y,
    plain: impl Fn(&[f32]) -> Vec<f32>,
) {
    for length in 0..=LONGEST {
        let want = takes(length).then(|| plain(&numbers(length)));
        assert_eq!(apply("length".into(), length, &operator).ok(), want, "at length {length}");
        if length > 0 && want.as_ref().is_some_and(|want| !want.is_empty()) {
            assert_eq!(apply(length.into(), length, &operator).ok(), want, "at the fixed length {length}");
        }
    }
}

#[track_caller]
fn check<Y: Dense>(operator: impl Fn(Seq) -> Y, plain: impl Fn(&[f32]) -> Vec<f32>) {
    check_where(|_| true, operator, plain);
}

fn step(carry: Tensor, x: Tensor) -> (Tensor, Tensor) {
    (carry * 2.0 + x, carry - x)
}

/// The results of scanning with `step` from 1, visiting positions in this order, and then the last carry.
fn scanned(xs: &[f32], order: impl Iterator<Item = usize>) -> Vec<f32> {
    let (mut carry, mut ys) = (1.0, vec![0.0; xs.len()]);
    order.for_each(|at| (carry, ys[at]) = (carry * 2.0 + xs[at], carry - xs[at]));
    [ys, vec![carry]].concat()
}

fn with_last((last, ys): (Tensor, Seq)) -> Seq {
    ys.pad(0, 1, last)
}

#[test]
fn right_scans_and_folds_start_at_the_end() {
    check(|xs| with_last(xs.scan_right(1.0.into(), step)), |xs| scanned(xs, (0..xs.len()).rev()));
    check(
        |xs| xs.fold_right(Tensor::from(1.0), |carry, x| step(carry, x).0),
        |xs| scanned(xs, (0..xs.len()).rev())[xs.len()..].into(),
    );
}

#[test]
fn a_dilated_scan_runs_each_phase_on_its_own() {
    for dilation in [1, 3] {
        check(
            |xs| xs.dilated_scan(dilation, 1.0.into(), step),
            |xs| {
                (0..xs.len()).map(|at| scanned(xs, (at % dilation..xs.len()).step_by(dilation))[at]).collect()
            },
        );
    }
}

#[test]
fn reduce_and_forall_reach_every_element() {
    check(|xs| xs.reduce(10.0.into(), |a, b| a + b), |xs| vec![10.0 + xs.iter().sum::<f32>()]);
    check(|xs| xs.windows(2).forall(|x| x * x), |xs| xs.windows(2).flatten().map(|x| x * x).collect());
}

#[test]
fn ends_and_slices() {
    check_where(
        |length| length > 0,
        |xs| List::stack([xs.first(), xs.last()]),
        |xs| vec![xs[0], xs[xs.len() - 1]],
    );
    check(Seq::reverse, |xs| xs.iter().rev().copied().collect());
    check_where(|length| length >= 5, |xs| xs.slice(2..=4), |xs| xs[2..=4].into());
    check(|xs| xs.slice(1..).step_by(3), |xs| xs.iter().skip(1).step_by(3).copied().collect());
    check(
        |xs| xs.step_by(2).slice(1..).step_by(2).reverse(),
        |xs| xs.iter().step_by(2).skip(1).step_by(2).rev().copied().collect(),
    );
    check(
        |xs| xs.slice(1..).zip(xs.skip_last(1)).map(|(b, a)| b - a),
        |xs| xs.windows(2).map(|w| w[1] - w[0]).collect(),
    );
}

#[test]
fn joins_pads_and_shifts() {
    check(|xs| xs.join(xs.reverse()), |xs| xs.iter().chain(xs.iter().rev()).copied().collect());
    check(|xs| xs.pad(2, 1, FILL.into()), |xs| [&[FILL; 2], xs, &[FILL]].concat());
    check(
        |xs| xs.pad(1, 0, FILL.into()).last().tanh().floor(),
        |xs| vec![if xs.is_empty() { -1.0 } else { 0.0 }],
    );
    check(|xs| List::repeat(xs, 3), |xs| xs.repeat(3));
    for by in [-3, -1, 0, 2] {
        let at = |xs: &[f32], at: usize| at.checked_add_signed(-by).and_then(|at| xs.get(at).copied());
        check(
            |xs| xs.shift(by, FILL.into()),
            |xs| (0..xs.len()).map(|i| at(xs, i).unwrap_or(FILL)).collect(),
        );
    }
}

#[test]
fn windows_slide() {
    check(|xs| xs.windows(3).step_by(2), |xs| xs.windows(3).step_by(2).flatten().copied().collect());
    check(|xs| xs.dilated_windows(2, 3), |xs| xs.windows(4).flat_map(|w| [w[0], w[3]]).collect());
    check(
        |xs| xs.pad(1, 1, FILL.into()).windows(3).zip(xs).map(|(w, x)| w.at(1) + x),
        |xs| xs.iter().map(|x| x + x).collect(),
    );
    for size in [1, 3, 4] {
        let start = |xs: &[f32], at: usize| at.saturating_sub(size / 2).min(xs.len() - size);
        check_where(
            |length| length >= size,
            |xs| xs.shifted_windows(size),
            |xs| (0..xs.len()).flat_map(|at| &xs[start(xs, at)..][..size]).copied().collect(),
        );
    }
}

#[test]
fn lists_are_cut_and_put_together() {
    let is_even = |length: usize| length.is_multiple_of(2);
    check_where(
        is_even,
        |xs| xs.chunks(2).map(Seq::reverse),
        |xs| xs.chunks(2).flat_map(|c| [c[1], c[0]]).collect(),
    );
    check_where(
        is_even,
        |xs| xs.deinterleave(2),
        |xs| (0..2).flat_map(|p| xs.iter().skip(p).step_by(2)).copied().collect(),
    );
    check_where(
        is_even,
        |xs| xs.deinterleave(2).interleave().zip(xs.chunks(2).flatten()).zip(xs).map(|((a, b), c)| a + b - c),
        <[f32]>::to_vec,
    );
    check(
        |xs| List::stack([xs, xs.map(|x| -x)]).interleave(),
        |xs| xs.iter().flat_map(|&x| [x, -x]).collect(),
    );
    check(
        |xs| xs.product(xs.step_by(2)).flatten().map(|(a, b)| a * 10.0 + b),
        |xs| xs.iter().flat_map(|a| xs.iter().step_by(2).map(move |b| a * 10.0 + b)).collect(),
    );
}

#[test]
fn views_of_views_do_not_grow_without_bound() {
    let twist = |xs: &[f32]| xs.iter().chain(xs.iter().rev()).step_by(2).copied().collect::<Vec<_>>();
    check(
        |xs| (0..60).fold(xs, |xs, _| xs.join(xs.reverse()).step_by(2)),
        |xs| (0..60).fold(xs.to_vec(), |xs, _| twist(&xs)),
    );
}

#[test]
fn positions_are_integers() {
    check(|xs| xs.length(), |xs| vec![xs.len() as f32]);
    check(
        |xs| xs.enumerate().map(|(at, x)| at.to_float() * x),
        |xs| xs.iter().zip(0u8..).map(|(x, at)| f32::from(at) * x).collect(),
    );
    check_where(
        |length| !(2..7).contains(&length),
        |xs| xs.gather(xs.map(|x| x.to_int() - 1)),
        |xs| xs.iter().map(|&x| xs[x as usize - 1]).collect(),
    );
    check_where(
        |length| length >= 4,
        |xs| xs.pad(0, 1, FILL.into()).windows(2).get(3.into()),
        |xs| vec![xs[3], *xs.get(4).unwrap_or(&FILL)],
    );
}

#[test]
fn filter_keeps_the_order() {
    let kept = |xs: &[f32]| xs.iter().copied().filter(|&x| x > 3.0).collect::<Vec<_>>();
    check(
        |xs| xs.filter(|x| x.greater(3.0)).padded(),
        |xs| [kept(xs), vec![0.0; LONGEST]].concat()[..xs.len()].into(),
    );
    check(|xs| xs.filter(|x| x.greater(3.0)).length(), |xs| vec![kept(xs).len() as f32]);
}

#[test]
fn a_ragged_list_ends_at_its_own_length() {
    for end in [0, 1, 4] {
        let (take, reaches) = (|xs: Seq| xs.take((end as i32).into()), |length| length >= end);
        let padded = |(last, ys): (_, wavefold::Ragged<_>)| with_last((last, ys.padded()));
        check_where(reaches, |xs| padded(take(xs).scan(1.0.into(), step)), |xs| scanned(xs, 0..end));
        check_where(
            reaches,
            |xs| padded(take(xs).scan_right(1.0.into(), step)),
            |xs| scanned(xs, (0..end).rev()),
        );
        check_where(
            |length| length >= end,
            |xs| {
                take(xs.pad(0, 1, FILL.into()).skip_last(1)).reverse().padded().pad(
                    0,
                    1,
                    take(xs).length().to_float(),
                )
            },
            |xs| {
                (0..xs.len())
                    .map(|at| if at < end { xs[end - 1 - at] } else { 0.0 })
                    .chain([end as f32])
                    .collect()
            },
        );
    }
}

#[test]
fn padding_may_hold_any_index() {
    let inputs = [
        ("tokens", Array::new([2, 3], [1.0, -100.0, f32::NAN, 0.0, 1.0, 1e9]).unwrap()),
        ("lengths", Array::new([2], [1.0, 2.0]).unwrap()),
    ];
    let outputs = trace_and_run(inputs, |io| {
        let tokens: List<List<IntTensor>> = io.input("tokens", dims!["batch", "length"]);
        let table: Seq = io.weight("table", &Array::new([2], [5.0, 7.0]).unwrap());
        let rows = tokens.zip(io.input("lengths", dims!["batch"])).map(|(row, length)| row.take(length));
        io.output("ys", rows.map(|row| row.map(|token| table.get(token)).padded()));
    });
    assert_eq!(outputs.unwrap()["ys"].data(), [7.0, 0.0, 0.0, 5.0, 7.0, 0.0]);
}

#[test]
fn a_call_that_breaks_a_rule_says_which() {
    let problem = |operator: fn(Seq) -> Seq, length| apply("length".into(), length, operator).unwrap_err();
    assert_eq!(
        problem(|xs| xs.chunks(4).flatten(), 6),
        "`chunks` needs a length that is a multiple of 4, but `length` is 6"
    );
    assert_eq!(
        problem(|xs| xs.windows(3).last(), 2),
        "`last` needs a length that is at least 1, but `length - 2` is 0"
    );
    assert_eq!(
        problem(|xs| xs.gather(xs.map(Tensor::to_int)), 2),
        "an index is out of range: it must be a whole number, at least 0 and below the size `length`"
    );
    assert_eq!(
        problem(|xs| xs.take(3.into()).padded(), 2),
        "a length is out of range: it must be a whole number from 0 to the size `length`"
    );
}

#[test]
fn a_fault_points_at_its_line() {
    let line = line!() + 1;
    let model =
        Model::trace(|io| io.output("y", io.input::<Seq>("xs", dims![2]).get(io.input("at", dims![1]))));
    for wrong in [-1.0, 2.0, 1e18] {
        let inputs = [("xs", Array::zeros([2])), ("at", Array::from_fn([1], |_| wrong))].into();
        let model = model.as_ref().unwrap();
        assert!(common::both::run(model, &inputs).is_err(), "{wrong}");
        let message = model.interpret(&inputs).unwrap_err().to_string();
        assert!(
            [line, line + 1]
                .iter()
                .any(|line| message.contains(&format!("below 2\n  at {}:{line}:", file!()))),
            "{message}"
        );
    }
}
