//! How a Loop ends, and what becomes of it and of a loop that was unrolled. `graphs/loops.txt` checks more results.

use wavefold::{Array, Arrays, DType, Device, Model, Options, Scenario, Stage};

use super::writer::*;
use crate::common::both;
use crate::common::suites::hopper;

fn scalar(name: &str, dtype: DType, value: f32) -> Bytes {
    constant(name, &Array::from_fn([], |_| value).cast(dtype))
}

/// The attribute `body`, from the names of its inputs, its nodes, and the names of its outputs.
fn body(inputs: &str, nodes: &[Bytes], outputs: &str) -> Bytes {
    let inputs = inputs.split(' ').map(|name| input(name, ""));
    subgraph("body", &Vec::from_iter(inputs.chain(nodes.to_vec()).chain(outputs.split(' ').map(output))))
}

/// Adds up the elements of `x` while the sum is below 10. `line` calls the Loop.
fn summing(line: &str, result: &str) -> Result<Model, String> {
    let nodes = ["item = Gather x i", "next = Add sum item", "more = Less next ten"].map(|it| node(it, &[]));
    open(&[
        input("x", "time"),
        typed_input("n", 7, ""),
        scalar("zero", DType::F32, 0.0),
        scalar("ten", DType::F32, 10.0),
        scalar("five", DType::I64, 5.0),
        scalar("many", DType::I64, 1e9),
        scalar("yes", DType::Bool, 1.0),
        scalar("no", DType::Bool, 0.0),
        node(line, &[body("i go sum", &nodes, "more next next")]),
        output(result),
    ])
}

fn total(model: &Model, x: &[f32]) -> Result<f32, String> {
    let inputs = Arrays::from([("x", Array::new([x.len()], x).unwrap()), ("n", Array::zeros([]))]);
    Ok(both::run(model, &inputs)?["total"].data()[0])
}

#[test]
fn a_loop_ends_at_its_condition_or_its_trip_count() {
    let early = summing("total sums = Loop five yes zero", "total").unwrap();
    assert_eq!(total(&early, &[1.0; 7]), Ok(5.0));
    // The iterations that would read beyond the end never happen.
    assert_eq!(total(&early, &[6.0; 2]), Ok(12.0));
    assert!(total(&early, &[1.0; 2]).unwrap_err().contains("index is out of range"));
    assert_eq!(total(&summing("total sums = Loop five no zero", "total").unwrap(), &[6.0]), Ok(0.0));
    assert_eq!(total(&summing("total sums = Loop five _ zero", "total").unwrap(), &[6.0; 5]), Ok(30.0));
}

#[test]
fn a_loop_collects_until_it_ends_within_a_trip_count_that_is_data() {
    let model = summing("total sums = Loop n yes zero", "sums").unwrap();
    assert_eq!(Vec::from_iter(model.inputs().into_iter().map(|port| port.name)), ["x", "n"]);
    let x = Array::new([4], [4.0, 5.0, 6.0, 7.0]).unwrap();
    let inputs = |n: i64| Arrays::from([("x", x.clone()), ("n", Array::from_slice([], &[n]).unwrap())]);
    for (n, sums) in [(9, &[4.0, 9.0, 15.0][..]), (2, &[4.0, 9.0]), (0, &[]), (-1, &[])] {
        assert_eq!(both::run(&model, &inputs(n)).unwrap()["sums"].data(), sums);
    }
    assert!(model.interpret(&inputs(i64::MAX)).unwrap_err().to_string().contains("beyond the limit of 2^24"));
    let runner = model.load(&Device::cpu(), &Options::new()).unwrap();
    for problem in
        [runner.stream(&inputs(2), &[]).unwrap_err(), model.with_weights(&Arrays::new()).unwrap_err()]
    {
        assert!(problem.to_string().contains("depends on the values of its inputs"), "{problem}");
    }
}

#[test]
fn a_loop_without_a_fair_bound_is_refused() {
    for (line, result, words) in [
        ("total sums = Loop _ yes zero", "total", "needs a trip count"),
        ("total sums = Loop many yes zero", "total", "beyond the limit of 2^20"),
    ] {
        let problem = summing(line, result).unwrap_err();
        assert!(problem.contains(words), "{problem}");
    }
}

#[test]
fn a_first_condition_that_is_data_can_skip_a_counted_loop() {
    let nodes = ["item = Gather x i", "next = Add sum item", "later = Add i one", "more = Less later three"];
    let nodes = nodes.map(|it| node(it, &[]));
    let with = |result| {
        let counts = [scalar("one", DType::I64, 1.0), scalar("three", DType::I64, 3.0)].concat();
        let looped = node("total sums = Loop _ begins zero", &[body("i go sum", &nodes, "more next next")]);
        let inputs = [input("x", "time"), typed_input("begins", 9, "")].concat();
        open(&[inputs, counts, scalar("zero", DType::F32, 0.0), looped, output(result)]).unwrap()
    };
    let run = |result, x: &[f32], begins: f32| {
        let inputs = [("x", Array::new([x.len()], x).unwrap()), ("begins", Array::from_fn([], |_| begins))];
        both::run(&with(result), &Arrays::from(inputs)).unwrap()[result].data().to_vec()
    };
    assert_eq!([run("total", &[2.0; 3], 1.0), run("sums", &[2.0; 3], 1.0)], [&[6.0][..], &[2.0, 4.0, 6.0]]);
    // The loop would read beyond the end of this, if it ran.
    assert_eq!([run("total", &[2.0], 0.0), run("sums", &[2.0], 0.0)], [&[0.0][..], &[]]);
}

#[test]
fn a_first_condition_on_sizes_may_differ_from_the_later_ones() {
    // `t = 2; if least < time: do … while t < time`
    let with = |least: f32| {
        let nodes =
            ["item = Gather x t", "later = Add t one", "more = Less later time"].map(|it| node(it, &[]));
        let counts =
            [("one", 1.0), ("two", 2.0), ("least", least)].map(|(name, it)| scalar(name, DType::I64, it));
        let before = ["time = Size x", "begins = Less least time"].map(|it| node(it, &[]));
        let looped = node("end items = Loop _ begins two", &[body("i go t", &nodes, "more later item")]);
        open(&[input("x", "time"), counts.concat(), before.concat(), looped, output("items")]).unwrap()
    };
    let inputs = |time| Arrays::from([("x", Array::from_fn([time], |at| at as f32))]);
    let items = |least, time| both::run(&with(least), &inputs(time)).map(|it| it["items"].data().to_vec());
    assert_eq!([items(2.0, 4), items(2.0, 1)], [Ok(vec![2.0, 3.0]), Ok(vec![])]);
    assert_eq!([items(4.0, 5), items(4.0, 4)], [Ok(vec![2.0, 3.0, 4.0]), Ok(vec![])]);
    assert_eq!(items(0.0, 3), Ok(vec![2.0]));
    assert!(items(0.0, 2).is_err());
    // No size depends on data, so it has streams.
    assert!(with(4.0).load(&Device::cpu(), &Options::new()).unwrap().stream(&inputs(6), &[]).is_ok());
}

#[test]
fn a_loop_reads_the_end_of_the_sequence_that_it_appends_to() {
    let with = |start: &str, second: &str| {
        let lines = ["a = SequenceAt outs last", second, "sum = Add a b", "longer = SequenceInsert outs sum"];
        let counts = [("last", -1.0), ("before", -2.0), ("first", 0.0), ("five", 5.0)];
        open(&[
            input("x", ""),
            counts.map(|(name, it)| scalar(name, DType::I64, it)).concat(),
            node(start, &[]),
            node(
                "all = Loop five _ start",
                &[body("i go outs", &lines.map(|it| node(it, &[])), "go longer")],
            ),
            node("y = ConcatFromSequence all", &[int("axis", 0), int("new_axis", 1)]),
            output("y"),
        ])
    };
    let (one, two) = ("start = SequenceConstruct x", "start = SequenceConstruct x x");
    let run = |model: Model| both::run(&model, &Arrays::from([("x", Array::from_fn([], |_| 1.0))])).unwrap();
    assert_eq!(run(with(one, "b = Identity a").unwrap())["y"].data(), [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]);
    let fibonacci = with(two, "b = SequenceAt outs before").unwrap();
    assert_eq!(run(fibonacci)["y"].data(), [1.0, 1.0, 2.0, 3.0, 5.0, 8.0, 13.0]);
    for second in ["b = SequenceAt outs before", "b = SequenceAt outs first"] {
        assert!(with(one, second).unwrap_err().contains("at a fixed distance from its end"));
    }
}

/// `out = x; for t in range(time): sum += x[t]; out[t] = sum`, until the sum reaches `limit` if it `breaks`.
fn writing(breaks: bool, extra: &str) -> Model {
    let lines = [
        "item = Gather x i",
        "next = Add sum item",
        "old = Gather out i",
        "dims = Shape old",
        extra,
        "index = Unsqueeze i front",
        "written = ScatterND out index y",
        if breaks { "more = Less next limit" } else { "more = Identity go" },
    ];
    let looped = body("i go sum out", &lines.map(|it| node(it, &[])), "more next written");
    let constants =
        [scalar("zero", DType::F32, 0.0), scalar("yes", DType::Bool, 1.0), integers("front", &[0])];
    let nodes = [node("time = Size x", &[]), node("total result = Loop time yes zero x", &[looped])];
    open(&[input("x", "time"), input("limit", ""), constants.concat(), nodes.concat(), output("result")])
        .unwrap()
}

fn ones_up_to(time: usize, limit: f32) -> Arrays {
    Arrays::from([("x", Array::from_fn([time], |_| 1.0)), ("limit", Array::from_fn([], |_| limit))])
}

#[test]
fn a_loop_writes_into_a_tensor_until_it_ends() {
    let result =
        |breaks, extra| both::run(&writing(breaks, extra), &ones_up_to(5, 3.0)).unwrap()["result"].clone();
    assert_eq!(result(false, "y = Expand next dims").data(), [1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(result(true, "y = Expand next dims").data(), [1.0, 2.0, 3.0, 1.0, 1.0]);
    // This one reads what it overwrites.
    assert_eq!(result(true, "y = Add next old").data(), [2.0, 3.0, 4.0, 1.0, 1.0]);
}

#[test]
fn writing_into_a_tensor_takes_linear_time() {
    // Copying the tensor in each step would take most of an hour.
    const TIME: usize = 1 << 19;
    for breaks in [false, true] {
        let mut runner =
            writing(breaks, "y = Expand next dims").load(&Device::cpu(), &Options::new()).unwrap();
        let outputs = runner.run(&ones_up_to(TIME, f32::INFINITY)).unwrap();
        assert_eq!(outputs["result"], Array::from_fn([TIME], |at| at as f32 + 1.0));
    }
}

#[test]
fn stacked_while_loops_are_one_resident_wavefront() {
    let mut graph = vec![
        input("x0", "time batch 64"),
        input("start", "batch 64"),
        scalar("zero", DType::I64, 0.0),
        scalar("one", DType::I64, 1.0),
        scalar("yes", DType::Bool, 1.0),
        node("dims = Shape x0", &[]),
        node("time = Gather dims zero", &[]),
    ];
    for layer in 0..3 {
        let lines = [
            &format!("x = Gather x{layer} t"),
            "driven = MatMul x w",
            &format!("sum = Gemm h u{layer} driven"),
            "next = Tanh sum",
            "later = Add t one",
            "more = Less later time",
        ];
        let body = body("i go t h w", &lines.map(|line| node(line, &[])), "more later next w next");
        for name in ["w", "u"] {
            graph.push(constant(
                &format!("{name}{layer}"),
                &Array::from_fn([64, 64], |at| (at as f32).sin() / 8.0),
            ));
        }
        graph.push(node(&format!("_ _ _ x{} = Loop time yes zero start w{layer}", layer + 1), &[body]));
    }
    graph.push(output("x3"));
    let inputs = Arrays::from([("x0", Array::zeros([100, 32, 64])), ("start", Array::zeros([32, 64]))]);
    let plan = wavefold::internal::plan(&open(&graph).unwrap(), &Options::new(), &hopper(), &inputs).unwrap();
    assert!(plan.is_resident() && plan.to_string().contains("of 3 layers"), "{plan}");
}

#[test]
fn a_long_unrolled_loop_is_one_nest() {
    let step = [node("p = MatMul h w", &[]), node("s = Add p h", &[]), node("h = Tanh s", &[])].concat();
    let weight = constant("w", &Array::from_fn([4, 4], |at| at as f32));
    let model = open(&[input("h", "batch 4"), weight, step.repeat(1000), output("h")]).unwrap();
    let nests = model.inspect(Stage::Nests, &Scenario::new()).unwrap();
    assert_eq!(nests.lines().filter(|line| line.starts_with("nest")).count(), 1);
}
