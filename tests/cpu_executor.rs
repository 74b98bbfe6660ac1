//! The CPU executor on the library's cells, at the edges of its tiles, and on calls that it must refuse.

mod common;
mod layouts;
mod levels;

use levels::{Case, held};
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Device, DeviceArrays, IntTensor, List, Model, Options, Tensor, dims};
use wavefold_cpu::Error;
use wavefold_cpu::{Executor, Tuning, Vectors};
use wavefold_ir::{DType, Sizes};

fn wave(shape: &[usize]) -> Array {
    Array::from_fn(shape, |index| (index as f32 * 0.37).sin())
}

/// The error of a call whose every input is `input`.
fn failure(case: &Case, sizes: &Sizes, input: &[f32]) -> Error {
    let call = case.executor(Vectors::best()).call(sizes, Tuning::new(1));
    call.and_then(|mut call| call.run(&|_| input, &mut call.outputs()?)).unwrap_err()
}

#[test]
fn every_library_cell_agrees_with_the_interpreter() {
    for &kind in Kind::ALL {
        let heads = if kind == Kind::Slstm { 2 } else { 1 };
        for (depth, input_width) in [(1, 6), (2, 5), (5, 6), (5, 5)] {
            let stack = Stack::new(kind, 6, depth).heads(heads).input_width(input_width);
            for (batch, length) in [(3, 7), (1, 1), (0, 2), (2, 0)] {
                assert_eq!(Case::of_stack(&stack, batch, length).compare(), Ok(()), "{stack:?}");
            }
        }
    }
}

#[test]
fn a_batch_may_span_several_tiles() {
    assert_eq!(Case::of_stack(&Stack::new(Kind::Lstm, 3, 2), 601, 3).compare(), Ok(()));
}

#[test]
fn products_of_every_height_and_width_agree_with_the_interpreter() {
    for (terms, columns) in [(1, 1), (7, 16), (33, 40), (5, 64), (256, 72), (257, 150), (600, 97), (2100, 20)]
    {
        // One matrix is packed, and the other is used where it lies.
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("xs", dims!["rows", terms]);
            let given: Tensor = io.input("given", dims![terms, columns]);
            let packed: Tensor = io.weight("packed", &wave(&[terms, columns]));
            let bias: Tensor = io.weight("bias", &wave(&[columns]));
            io.output("ys", xs.map(|x| x.matmul(packed) + x.abs().matmul(given) + bias));
        });
        for rows in [1, 2, 3, 4, 5, 6, 7, 13, 31] {
            let inputs = Arrays::from([("xs", wave(&[rows, terms])), ("given", wave(&[terms, columns]))]);
            let outcome = Case::new((model.as_ref().unwrap().clone(), inputs)).compare();
            assert_eq!(outcome, Ok(()), "{rows} x {terms} x {columns}");
        }
    }
}

#[test]
fn threads_take_slices_blocks_and_directions() {
    let lstm = |hidden, depth| Stack::new(Kind::Lstm, hidden, depth);
    let stacks = [
        (lstm(32, 2), 21),
        (lstm(32, 2), 1),
        (lstm(32, 3).input_width(9), 2),
        (lstm(16, 2).direction(Direction::Bidirectional), 1),
        (lstm(16, 2).direction(Direction::Bidirectional).ragged(), 9),
        (Stack::new(Kind::Gru, 32, 2).resets(), 3),
        (Stack::new(Kind::LayerNormLstm, 32, 2), 3),
        (Stack::new(Kind::Slstm, 64, 2).heads(2), 3),
    ];
    for (stack, batch) in stacks {
        let case = Case::of_stack(&stack, batch, 101);
        assert_eq!(case.compare(), Ok(()), "{stack:?}");
        let threads = |tuning| case.execute_with(&case.executor(Vectors::best()), tuning).1.threads;
        assert_eq!(threads(Tuning { thread_work: 1, ..Tuning::new(2) }), 2, "{stack:?}");
    }
    let small = Case::of_stack(&lstm(8, 2), 16, 5);
    assert_eq!(small.execute_with(&small.executor(Vectors::best()), Tuning::new(8)).1.threads, 1);
}

#[test]
fn threads_split_the_matmuls_of_a_single_row() {
    let case = Case::of_stack(&Stack::new(Kind::Lstm, 128, 1), 1, 20);
    let executor = case.executor(Vectors::best());
    let [alone, shared] = [1, 2].map(|threads| case.execute_with(&executor, Tuning::new(threads)));
    assert_eq!((alone.0, shared.1.threads), (shared.0, 2));
}

#[test]
fn a_fault_in_one_thread_stops_those_that_wait_for_it() {
    let model = Model::trace(|io| {
        let tokens: List<IntTensor> = io.input("tokens", dims!["length"]);
        let table: List<Tensor> = io.weight("table", &wave(&[3, 128]));
        let u: Tensor = io.weight("u", &wave(&[128, 128]));
        // Two recurrences, so that a second thread has one to follow.
        let (_, hs) =
            tokens.scan(Tensor::zeros([128]), |h, token| ((table.get(token) + h.matmul(u)).tanh(), h));
        io.output("h", hs.fold(Tensor::zeros([128]), |h, x| (x + h.matmul(u)).sigmoid()));
    });
    let tokens = |bad| Array::from_fn([2000], |at| if at == bad { 3.0 } else { 1.0 });
    let case = Case::new((model.unwrap(), Arrays::from([("tokens", tokens(2000))])));
    let mut call = case.executor(Vectors::best()).call(&case.sizes, Tuning::new(2)).unwrap();
    let mut threads = |tokens: Array| {
        let tokens = held(&tokens, DType::I64);
        Ok(call.profile(&|_| tokens.words(), &mut call.outputs()?)?.threads)
    };
    for bad in [0, 30, 60, 1999] {
        assert!(matches!(threads(tokens(bad)), Err(Error::InvalidInput(_))));
    }
    assert_eq!(threads(tokens(2000)).unwrap(), 2);
}

#[test]
fn a_decaying_state_skips_the_subnormals_and_the_caller_keeps_them() {
    // The processor may flush the first cell as a whole. The second needs an instruction.
    let decays: [fn(Tensor) -> Tensor; 2] = [|h| h * 0.5, |h| h * 0.25 / 0.5];
    for decay in decays {
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("xs", dims!["length", 1]);
            io.output("hs", xs.scan(Tensor::zeros([1]), |h, x| (decay(h) + x, h)).1);
        });
        let impulse = Arrays::from([("xs", Array::from_fn([160, 1], |step| f32::from(step == 0)))]);
        let outputs = Case::new((model.unwrap(), impulse)).execute().0;
        assert_eq!(outputs["hs"].data()[127..129], [f32::MIN_POSITIVE, 0.0]);
        assert!((std::hint::black_box(f32::MIN_POSITIVE) * 0.5).is_subnormal());
    }
}

#[test]
fn subnormals_count_wherever_they_are_not_carried() {
    let functions: [fn(Tensor) -> Tensor; 9] = [
        |x| -(x * (x + 1e-45).log()),
        |x| (x * 1e-30 + 1e-45).sqrt(),
        |x| (x.abs() + 1e-40).rsqrt(),
        |x| (x - 90.0).exp() * 1e38,
        |x| (x * 1e-40).tanh() * 1e38,
        |x| (x - 90.0).sigmoid().log(),
        |x| (x * 1e-40).expm1().log1p() / 1e-40,
        |x| (x * 1e-20).matmul(Tensor::full([2, 2], 1e-20)) * 1e38,
        |x| (x * 1e-40).row_sum().equals(0.0).select(x, -x),
    ];
    for (index, function) in functions.into_iter().enumerate() {
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("xs", dims!["length", 2]);
            io.output("mapped", xs.map(function));
            io.output("summed", xs.fold(Tensor::zeros([2]), |sum, x| sum + function(x)));
        });
        let inputs = Arrays::from([("xs", Array::new([2, 2], [1.0, 0.0, 0.5, 0.5]).unwrap())]);
        assert_eq!(Case::new((model.unwrap(), inputs)).compare(), Ok(()), "function {index}");
    }
}

#[test]
fn subnormal_weights_and_inputs_count() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", 2]);
        let w: Tensor = io.weight("w", &Array::new([2, 1], [1e-40, 1e30]).unwrap());
        io.output("mapped", xs.map(|x| x.matmul(w)));
        io.output("summed", xs.fold(Tensor::zeros([1]), |sum, x| sum + x.matmul(w)));
    });
    let inputs = Arrays::from([("xs", Array::new([1, 2], [1e30, 1e-40]).unwrap())]);
    let outputs = Case::new((model.unwrap(), inputs)).execute().0;
    assert_eq!([outputs["mapped"].data(), outputs["summed"].data()], [[2.0 * (1e-40 * 1e30_f32)]; 2]);
}

#[test]
fn a_call_reuses_the_memory_of_outputs_that_nothing_else_holds() {
    let (stack, device) = (Stack::new(Kind::Gru, 8, 2).ragged(), Device::cpu());
    let mut runner =
        stack.model(&stack.random_weights(1).unwrap()).unwrap().load(&device, &Options::new()).unwrap();
    let inputs = [2, 3].map(|seed| stack.random_inputs(3, 5, seed).unwrap());
    let expected = inputs.each_ref().map(|inputs| runner.run(inputs).unwrap());
    let mut outputs = DeviceArrays::new();
    let mut call = |which: usize| {
        runner.run_on_device(&device.upload(&inputs[which]).unwrap(), &mut outputs).unwrap();
        outputs.download().unwrap()
    };
    let address = call(0)["output"].data().as_ptr();
    let held = call(1);
    assert_eq!(held["output"].data().as_ptr(), address);
    assert_eq!([call(0), held], expected);
}

#[test]
fn tensors_of_several_rows_broadcast() {
    let model = Model::trace(|io| {
        let xs: List<List<Tensor>> = io.input("xs", dims!["rows", "columns", 2, 3, 4]);
        let vs: List<Tensor> = io.input("vs", dims!["rows", 4]);
        let shared: Tensor = io.weight("shared", &wave(&[3, 1]));
        let blocks: Tensor = io.weight("blocks", &wave(&[2, 2, 5]));
        let row = |(xs, v): (List<Tensor>, Tensor)| {
            xs.map(|x| (shared - (x * v).max(v.row_mean())).matmul(blocks).min(x.row_mean()))
        };
        io.output("ys", xs.zip(vs).map(row));
    });
    let inputs = Arrays::from([("xs", wave(&[19, 17, 2, 3, 4])), ("vs", wave(&[19, 4]))]);
    assert_eq!(Case::new((model.unwrap(), inputs)).compare(), Ok(()));
}

#[test]
fn only_the_output_grows_with_the_length() {
    let (batch, hidden, depth) = (2, 8, 4);
    let stack = Stack::new(Kind::Lstm, hidden, depth);
    let [short, long] = [50, 150].map(|length| Case::of_stack(&stack, batch, length).execute().1);
    assert_eq!(long.activation_bytes - short.activation_bytes, 100 * batch * hidden * size_of::<f32>());
    let threaded = |length| {
        let case = Case::of_stack(&stack, batch, length);
        let tuning = Tuning { thread_work: 1, ..Tuning::new(2) };
        case.execute_with(&case.executor(Vectors::best()), tuning).1.activation_bytes
    };
    assert_eq!(threaded(1000) - threaded(100), 900 * batch * hidden * size_of::<f32>());
    // Two matrices, and one bias where the model has two.
    assert_eq!(long.weight_bytes, depth * (2 * hidden + 1) * 4 * hidden * size_of::<f32>());
    assert!(long.stages.iter().any(|stage| stage.product_seconds > 0.0 && stage.other_seconds > 0.0));
}

/// What a call holds beyond its outputs at ten times the length, for each further step of each row, in numbers.
fn growth(stack: &Stack, batch: usize, threads: usize) -> usize {
    let [short, long] = [100, 1000].map(|length| {
        let case = Case::of_stack(stack, batch, length);
        let tuning = Tuning { thread_work: 1, ..Tuning::new(threads) };
        let (outputs, profile) = case.execute_with(&case.executor(Vectors::best()), tuning);
        profile.activation_bytes / size_of::<f32>()
            - outputs.iter().map(|(_, array)| array.data().len()).sum::<usize>()
    });
    (long - short).div_ceil(900 * batch)
}

#[test]
fn only_layers_that_run_against_each_other_keep_a_sequence() {
    let lstm = |depth| Stack::new(Kind::Lstm, 16, depth);
    let both_ways = |depth| lstm(depth).direction(Direction::Bidirectional);
    for (batch, threads) in [(1, 1), (1, 2), (30, 2)] {
        for stack in
            [lstm(3).input_width(5), lstm(2).input_width(520), both_ways(1), both_ways(1).input_width(520)]
        {
            assert_eq!(growth(&stack, batch, threads), 0, "{stack:?}");
        }
        // One layer's output, however many layers there are.
        for depth in [2, 5] {
            assert_eq!(growth(&both_ways(depth), batch, threads), 2 * 16, "{depth} layers");
        }
    }
}

#[test]
fn wide_inputs_and_deep_bidirectional_stacks_agree_with_the_interpreter() {
    let both_ways = |depth| Stack::new(Kind::Gru, 5, depth).direction(Direction::Bidirectional);
    for stack in [Stack::new(Kind::Lstm, 4, 2).input_width(520), both_ways(1).input_width(520), both_ways(5)]
    {
        assert_eq!(Case::of_stack(&stack, 3, 9).compare(), Ok(()), "{stack:?}");
    }
}

#[test]
fn a_call_that_does_not_fit_its_schedule_is_an_error() {
    let case = Case::of_stack(&Stack::new(Kind::RnnTanh, 2, 1), 1, 3);
    let refusal = |sizes| failure(&case, sizes, &[0.0]).to_string();
    let (zeros, none) = (case.sizes.map(|_| 0), Default::default());
    assert_eq!(refusal(&case.sizes), "`input` needs 6 numbers, not 1");
    assert_eq!(refusal(&zeros), "this schedule needs `batch` to be at least 1");
    assert_eq!(refusal(&none), "the model has 2 sizes, not 0");
    let without_weights = Executor::new(case.schedule.clone(), Vectors::best(), &|_| &[]);
    assert!(matches!(without_weights, Err(Error::InvalidArgument(_))));
}

#[test]
fn an_output_too_large_for_memory_is_an_error() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", 1]);
        io.output("products", xs.map(|a| xs.map(|b| xs.map(|c| a * b * c))));
    });
    let case = Case::new((model.unwrap(), Arrays::from([("xs", wave(&[1, 1]))])));
    // The first needs more than any address space, and the second more than a `usize` can count.
    for length in [1 << 20, 1 << 22] {
        let xs = vec![0.0; length];
        assert!(matches!(failure(&case, &case.sizes.map(|_| length), &xs), Error::OutOfHostMemory { .. }));
    }
}
