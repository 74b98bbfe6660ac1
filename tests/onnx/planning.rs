//! Exported stacks get the plans of the library's, and nothing is unrolled over time.

use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Model, Options, Scenario, Stage};
use wavefold_codegen::Work;

use super::writer::{Bytes, constant, input, int, integers, ints, node, open, output, text, typed_input};
use crate::common::suites::hopper;

const HIDDEN: usize = 128;
const DEPTH: usize = 3;

/// A stack as PyTorch exports it, with the dimensions `time` and `batch`.
fn exported(
    stack: &Stack,
    kind: Kind,
    directions: usize,
    is_ragged: bool,
    [time, batch]: [&str; 2],
) -> Model {
    let weights = stack.random_weights(1).unwrap();
    let (operator, order, states) = match kind {
        Kind::Lstm => ("LSTM", &[0, 3, 1, 2][..], &["h", "c"][..]),
        _ => ("GRU", &[1, 0, 2][..], &["h"][..]),
    };
    let mut graph: Vec<Bytes> =
        vec![input("x0", &format!("{time} {batch} {HIDDEN}")), integers("rows", &[0, 0, -1])];
    graph.extend(is_ragged.then(|| typed_input("lengths", 6, batch)));
    graph.extend(
        states
            .iter()
            .map(|state| input(&format!("{state}_0"), &format!("{} {batch} {HIDDEN}", DEPTH * directions))),
    );
    for layer in 0..DEPTH {
        for (name, stems) in
            [("w", &["weight_ih"][..]), ("r", &["weight_hh"]), ("b", &["bias_ih", "bias_hh"])]
        {
            let suffixes = ["", "_reverse"][..directions].iter();
            let parts =
                suffixes.flat_map(|suffix| stems.iter().map(move |stem| format!("{stem}_l{layer}{suffix}")));
            let gates = |part: String| {
                let gates =
                    Vec::from_iter(weights[&part].data().chunks(weights[&part].data().len() / order.len()));
                order.iter().flat_map(|&gate| gates[gate].to_vec()).collect::<Vec<_>>()
            };
            let mut shape = [&[directions], weights[&format!("{}_l{layer}", stems[0])].shape()].concat();
            shape[1] *= stems.len();
            graph.push(constant(
                &format!("{name}{layer}"),
                &Array::new(shape, Vec::from_iter(parts.flat_map(gates))).unwrap(),
            ));
        }
        graph.extend(
            [("from", layer), ("to", layer + 1)]
                .map(|(name, at)| integers(&format!("{name}{layer}"), &[(at * directions) as i64])),
        );
        graph.extend(
            states
                .iter()
                .map(|state| node(&format!("{state}_0{layer} = Slice {state}_0 from{layer} to{layer}"), &[])),
        );
        let [starts, ends] = ["0", "n"]
            .map(|end| Vec::from_iter(states.iter().map(|state| format!("{state}_{end}{layer}"))).join(" "));
        let lengths = if is_ragged { "lengths" } else { "_" };
        let direction = text("direction", ["forward", "bidirectional"][directions - 1]);
        let line =
            format!("y{layer} {ends} = {operator} x{layer} w{layer} r{layer} b{layer} {lengths} {starts}");
        graph.push(node(&line, &[direction, int("linear_before_reset", 1)]));
        graph.push(node(&format!("t{layer} = Transpose y{layer}"), &[ints("perm", &[0, 2, 1, 3])]));
        graph.push(node(&format!("x{} = Reshape t{layer} rows", layer + 1), &[]));
    }
    graph.extend([node(&format!("output = Identity x{DEPTH}"), &[]), output("output")]);
    for state in states {
        let line = format!("{state}_n = Concat {state}_n0 {state}_n1 {state}_n2");
        graph.extend([node(&line, &[int("axis", 0)]), output(&format!("{state}_n"))]);
    }
    open(&graph).unwrap()
}

/// Each resident kernel's layout, protocol, formats and exchanges, and the number of stages in a call.
fn outline(model: &Model, inputs: &Arrays) -> (Vec<String>, usize) {
    let plan = wavefold::internal::plan(model, &Options::new(), &hopper(), inputs).unwrap();
    assert!(plan.is_resident(), "{plan}");
    let resident = plan.work().into_iter().filter(|work| work.layout.is_resident);
    let facts = resident.map(|Work { layout, protocol, cells, .. }| {
        // An imported model names its operands differently.
        let matmuls =
            cells.iter().flat_map(|cell| &cell.matmuls).map(|it| (it.is_input, it.gates, it.format));
        let exchanged = Vec::from_iter(cells.iter().map(|cell| &cell.exchanged));
        format!("{layout:?} {protocol:?} {:?} {exchanged:?}", Vec::from_iter(matmuls))
    });
    (facts.collect(), plan.work().len())
}

#[test]
fn an_exported_stack_has_the_results_and_the_resident_plan_of_the_librarys() {
    for (kind, directions, is_ragged) in
        [(Kind::Lstm, 1, false), (Kind::Gru, 1, false), (Kind::Lstm, 2, false), (Kind::Lstm, 1, true)]
    {
        let stack = Stack::new(kind, HIDDEN, DEPTH)
            .direction([Direction::Forward, Direction::Bidirectional][directions - 1]);
        let stack = if is_ragged { stack.ragged() } else { stack };
        let library = stack.model(&stack.random_weights(1).unwrap()).unwrap();
        let renamed = |inputs: &Arrays| {
            Arrays::from_iter(inputs.iter().map(|(name, array)| (name.replace("input", "x0"), array.clone())))
        };
        let (small, large) =
            (stack.random_inputs(2, 3, 2).unwrap(), stack.random_inputs(64, 100, 2).unwrap());
        let [dynamic, fixed] = [["time", "batch"], ["100", "64"]]
            .map(|dims| exported(&stack, kind, directions, is_ragged, dims));
        assert!(
            dynamic.interpret(&renamed(&small)).unwrap().relative_error(&library.interpret(&small).unwrap())
                < 1e-6
        );
        let (wanted, most_stages) = outline(&library, &large);
        for model in [dynamic, fixed] {
            let (facts, stages) = outline(&model, &renamed(&large));
            assert_eq!(facts, wanted, "{stack:?}");
            assert!(stages <= most_stages && !facts.is_empty(), "{stack:?} has {stages} stages");
        }
    }
}

#[test]
fn a_new_length_gives_the_same_cuda() {
    let model = exported(&Stack::new(Kind::Lstm, HIDDEN, DEPTH), Kind::Lstm, 1, false, ["time", "batch"]);
    let cuda = |time| model.inspect(Stage::Cuda, &Scenario::new().size("time", time)).unwrap();
    assert_eq!(cuda(1), cuda(100_000));
}

#[test]
fn a_fixed_length_is_not_unrolled_even_as_the_last_axis() {
    let graph = [
        input("x", "2 8 100000"),
        constant("w", &Array::from_fn([8, 8, 3], |at| at as f32)),
        node("y = Conv x w", &[ints("pads", &[1, 1])]),
        output("y"),
    ];
    let nests = open(&graph).unwrap().inspect(Stage::Nests, &Scenario::new()).unwrap();
    assert!(nests.lines().count() < 500, "{nests}");
}
