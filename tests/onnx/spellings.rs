//! However a Scan's body spells an LSTM, it gets one plan.

use wavefold::{Array, Arrays, Model, Options, internal};
use wavefold_codegen::Layout;

use super::writer::{Bytes, constant, input, int, integers, ints, node, open, output, subgraph};
use crate::common::failures::check_all;
use crate::common::suites::hopper;

const HIDDEN: usize = 64;
const GATES: [&str; 4] = ["i", "f", "g", "o"];

fn weight(name: &str, shape: &[usize]) -> Bytes {
    constant(name, &Array::from_fn(shape, |at| (at as f32).sin() / 8.0))
}

fn lines(lines: &[&str]) -> Vec<Bytes> {
    lines.iter().map(|line| node(line, &[])).collect()
}

/// The nodes from `x` and `h` to the four gates.
fn gates(spelling: &str) -> Vec<Bytes> {
    let (hidden, all) = (HIDDEN as i64, 4 * HIDDEN);
    let matrices = |shape| vec![weight("w", shape), weight("u", shape)];
    let sum = [matrices(&[HIDDEN, all][..]), lines(&["p = MatMul x w", "q = MatMul h u", "all = Add p q"])]
        .concat();
    let split = |axis| vec![node("i f g o = Split all", &[int("axis", axis), int("num_outputs", 4)])];
    let taken_along = |axis, shape: [i64; 3]| {
        let each = GATES.iter().zip(0..).flat_map(|(gate, at)| {
            [
                integers(&format!("at_{gate}"), &[at]),
                node(&format!("one_{gate} = Gather cube at_{gate}"), &[int("axis", axis)]),
                node(&format!("{gate} = Reshape one_{gate} rows"), &[]),
            ]
        });
        let cube =
            [integers("shape", &shape), integers("rows", &[0, -1]), node("cube = Reshape all shape", &[])];
        Vec::from_iter(cube.into_iter().chain(each))
    };
    let joined = node("xh = Concat x h", &[int("axis", 1)]);
    match spelling {
        "split" => [sum, split(1)].concat(),
        "viewed" => [sum, taken_along(1, [0, 4, hidden])].concat(),
        "interleaved" => [sum, taken_along(2, [0, hidden, 4])].concat(),
        "joined" => {
            let product = node("all = Gemm xh w", &[int("transB", 1)]);
            [vec![joined, weight("w", &[all, 2 * HIDDEN]), product], split(1)].concat()
        }
        "separate" => {
            let each = GATES.iter().flat_map(|gate| {
                [
                    weight(&format!("w_{gate}"), &[2 * HIDDEN, HIDDEN]),
                    node(&format!("{gate} = MatMul xh w_{gate}"), &[]),
                ]
            });
            [joined].into_iter().chain(each).collect()
        }
        "columns" => {
            let transposed = |line| node(line, &[ints("perm", &[1, 0])]);
            let product = [
                transposed("xht = Transpose xh"),
                node("allt = MatMul w xht", &[]),
                transposed("all = Transpose allt"),
            ];
            [vec![joined, weight("w", &[all, 2 * HIDDEN])], product.into(), split(1)].concat()
        }
        _ => unreachable!("there is no such spelling"),
    }
}

fn lstm(spelling: &str, is_packed: bool, batch: &str) -> Model {
    let update = lines(&[
        "input = Sigmoid i",
        "forget = Sigmoid f",
        "candidate = Tanh g",
        "out = Sigmoid o",
        "kept = Mul forget c",
        "added = Mul input candidate",
        "c1 = Add kept added",
        "squashed = Tanh c1",
        "h1 = Mul out squashed",
        "y = Identity h1",
    ]);
    let row = |name, width: usize| input(name, &format!("{batch} {width}"));
    let (unpack, pack, first, scan) = match is_packed {
        true => (
            vec![row("s", 2 * HIDDEN), node("h c = Split s", &[int("axis", 1), int("num_outputs", 2)])],
            vec![node("s1 = Concat h1 c1", &[int("axis", 1)]), output("s1")],
            vec![row("s0", 2 * HIDDEN)],
            "sn ys = Scan s0 xs",
        ),
        false => (
            vec![row("h", HIDDEN), row("c", HIDDEN)],
            vec![output("h1"), output("c1")],
            vec![row("h0", HIDDEN), row("c0", HIDDEN)],
            "hn cn ys = Scan h0 c0 xs",
        ),
    };
    let body = [unpack, vec![row("x", HIDDEN)], gates(spelling), update, pack, vec![output("y")]].concat();
    let scan = node(scan, &[subgraph("body", &body), int("num_scan_inputs", 1)]);
    open(&[first, vec![input("xs", &format!("time {batch} {HIDDEN}")), scan, output("ys")]].concat()).unwrap()
}

/// Each recurrence's layout, and the gates of each of its matmuls.
fn recurrences(model: &Model) -> Vec<(Layout, Vec<usize>)> {
    let inputs = Arrays::from_iter(model.inputs().into_iter().map(|port| {
        let shape = match &*port.name {
            "xs" => vec![50, 32, HIDDEN],
            "s0" => vec![32, 2 * HIDDEN],
            _ => vec![32, HIDDEN],
        };
        (port.name, Array::zeros(shape))
    }));
    let plan = internal::plan(model, &Options::new(), &hopper(), &inputs).unwrap();
    let recurrent = plan.work().into_iter().filter(|work| work.is_recurrent);
    recurrent
        .map(|it| (it.layout, it.cells.iter().flat_map(|cell| &cell.matmuls).map(|it| it.gates).collect()))
        .collect()
}

#[test]
fn spellings_of_a_scans_body_get_one_plan() {
    let wanted = recurrences(&lstm("split", false, "batch"));
    assert!(matches!(&wanted[..], [(layout, gates)] if layout.is_resident && *gates == [4, 4]));
    check_all(["split", "viewed", "interleaved", "joined", "separate", "columns"], |spelling| {
        for (is_packed, batch) in [(false, "32"), (true, "batch")] {
            let got = recurrences(&lstm(spelling, is_packed, batch));
            if got != wanted {
                return Err(format!("with a batch of {batch} it has {got:?}").into());
            }
        }
        Ok(())
    });
}
