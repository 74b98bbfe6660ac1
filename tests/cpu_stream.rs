//! Streams: their results, their refusals, and that a step never calls the allocator.

#[path = "common/allocator.rs"]
mod allocator;
mod common;

use allocator::allocator_calls;
use common::random::{random_nests, random_tangle};
use wavefold::models::{Kind, Stack};
use wavefold::{Array, Arrays, Device, IntTensor, Model, Options, Runner, Tensor, dims};

fn load(model: &Model) -> Runner {
    model.load(&Device::cpu(), &Options::new()).unwrap()
}

fn load_stack(stack: &Stack) -> Runner {
    load(&stack.model(&stack.random_weights(1).unwrap()).unwrap())
}

#[test]
fn no_step_of_a_library_cell_allocates() {
    assert_eq!(allocator_calls(|| drop(std::hint::black_box(Box::new(1)))), 2);
    for &kind in Kind::ALL {
        // The second is large enough for a runner to start threads.
        for (hidden, batch, length) in [(18, 1, 1), (64, 8, 30)] {
            let stack = Stack::new(kind, hidden, 3).input_width(5);
            let inputs = stack.random_inputs(batch, length, 2).unwrap();
            let mut stream = load_stack(&stack).stream(&inputs, &[("h_0", "h_n")]).unwrap();
            let steps = || {
                for _ in 0..3 {
                    stream.input_mut("input").unwrap().fill(0.5);
                    stream.step().unwrap();
                    assert!(stream.output("output").unwrap().iter().any(|&value| value != 0.0));
                }
            };
            assert_eq!(allocator_calls(steps), 0, "{stack:?}");
        }
    }
}

#[test]
fn converting_allocates_nothing() {
    let model = Model::trace(|io| io.output("next", io.input::<IntTensor>("count", dims![1]) + 1));
    let inputs = Arrays::from([("count", Array::zeros([1]))]);
    let mut stream = load(&model.unwrap()).stream(&inputs, &[("count", "next")]).unwrap();
    let mut next = [0_u8];
    let steps = || {
        stream.input_mut("count").unwrap()[0] = 3.0;
        stream.step().unwrap();
        assert_eq!(stream.output("next").unwrap(), [4.0]);
        stream.set_input("count", &[7_i32]).unwrap();
        (0..2).for_each(|_| stream.step().unwrap());
        stream.read_output("next", &mut next).unwrap();
    };
    assert_eq!((allocator_calls(steps), next), (0, [9]));
}

#[test]
fn no_step_of_a_random_model_allocates() {
    let mut streamed = 0;
    for (model, inputs) in (0..24).flat_map(|seed| [random_nests(seed), random_tangle(seed)]) {
        let mut runner = load(&model);
        // Some have an empty list.
        let Ok(mut stream) = runner.stream(&inputs, &[]) else { continue };
        assert_eq!(allocator_calls(|| (0..2).for_each(|_| stream.step().unwrap())), 0);
        for (name, array) in runner.run(&inputs).unwrap().iter() {
            assert_eq!(stream.output(name).unwrap(), array.data());
        }
        streamed += 1;
    }
    assert!(streamed >= 24, "only {streamed} models were streamed");
}

#[test]
fn streams_on_many_threads_each_give_what_one_long_call_does() {
    let (stack, width) = (Stack::new(Kind::Lstm, 20, 2), 20);
    let mut runner = load_stack(&stack);
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let mut inputs = stack.random_inputs(1, 50, seed).unwrap();
            let whole = runner.run(&inputs).unwrap();
            let signal = inputs.insert("input", Array::zeros([1, 1, width])).unwrap();
            let mut stream = runner.stream(&inputs, &[("h_0", "h_n"), ("c_0", "c_n")]).unwrap();
            scope.spawn(move || {
                for (frame, expected) in signal.data().chunks(width).zip(whole["output"].data().chunks(width))
                {
                    stream.input_mut("input").unwrap().copy_from_slice(frame);
                    stream.step().unwrap();
                    assert_eq!(stream.output("output").unwrap(), expected);
                }
            });
        }
    });
}

#[test]
fn a_reset_starts_again_from_the_first_state() {
    let stack = Stack::new(Kind::Gru, 8, 2);
    let inputs = stack.random_inputs(2, 3, 2).unwrap();
    let mut stream = load_stack(&stack).stream(&inputs, &[("h_0", "h_n")]).unwrap();
    stream.step().unwrap();
    let first = stream.output("output").unwrap().to_vec();
    stream.step().unwrap();
    assert_ne!(stream.output("output").unwrap(), first);
    assert_eq!(allocator_calls(|| stream.reset()), 0);
    stream.step().unwrap();
    assert_eq!(stream.output("output").unwrap(), first);
}

#[test]
fn calls_of_a_shared_runner_from_many_threads_give_the_bits_of_lone_calls() {
    let stack = Stack::new(Kind::Lstm, 48, 2);
    let mut runner = load_stack(&stack);
    let calls = Vec::from_iter((1..5).map(|rows| {
        let inputs = stack.random_inputs(rows, 40, rows as u64).unwrap();
        (runner.run(&inputs).unwrap(), inputs)
    }));
    let shared = runner.into_shared();
    std::thread::scope(|scope| {
        for (wanted, inputs) in &calls {
            scope.spawn(|| (0..20).for_each(|_| assert_eq!(shared.run(inputs).unwrap(), *wanted)));
        }
    });
}

#[test]
fn in_silence_a_state_decays_to_zero_and_is_never_subnormal() {
    for kind in [Kind::Lstm, Kind::LstmProjected, Kind::Gru, Kind::RnnTanh] {
        let stack = Stack::new(kind, 20, 2);
        let weights = stack.random_weights(1).unwrap();
        let weights = weights.iter().map(|(name, array)| {
            let scale = if name.starts_with("bias") { 0.0 } else { 0.5 };
            (name, Array::from_fn(array.shape(), |at| scale * array.data()[at]))
        });
        let runner = load(&stack.model(&weights.collect()).unwrap());
        let mut inputs = stack.random_inputs(1, 1, 2).unwrap();
        inputs.insert("input", Array::zeros(inputs["input"].shape()));
        let has_c = inputs.get("c_0").is_some();
        let carries = &[("h_0", "h_n"), ("c_0", "c_n")][..1 + usize::from(has_c)];
        let mut stream = runner.stream(&inputs, carries).unwrap();
        for step in 0..1000 {
            stream.step().unwrap();
            let mut state = carries.iter().flat_map(|(_, name)| stream.output(name).unwrap());
            assert!(!state.any(|number| number.is_subnormal()), "{kind} at step {step}");
        }
        assert!(stream.output("h_n").unwrap().iter().all(|&number| number == 0.0), "{kind}");
    }
}

#[test]
fn a_state_that_only_the_stream_carries_decays_to_zero_too() {
    let model = Model::trace(|io| io.output("next", io.input::<Tensor>("state", dims![2]) * 0.75));
    let inputs = Arrays::from([("state", Array::new([2], [1.0, -1.0]).unwrap())]);
    let mut stream = load(&model.unwrap()).stream(&inputs, &[("state", "next")]).unwrap();
    stream.step().unwrap();
    assert_eq!(stream.input_mut("state").unwrap(), [0.75, -0.75]);
    for step in 0..400 {
        stream.step().unwrap();
        assert!(
            !stream.input_mut("state").unwrap().iter().any(|number| number.is_subnormal()),
            "step {step}"
        );
    }
    assert_eq!(stream.output("next").unwrap(), [0.0, 0.0]);
}

#[test]
fn a_stream_refuses_unknown_names_unlike_shapes_and_empty_lists() {
    let stack = Stack::new(Kind::Gru, 4, 2);
    let (runner, inputs) = (load_stack(&stack), stack.random_inputs(1, 1, 2).unwrap());
    let refusal = |inputs: &Arrays, carry| runner.stream(inputs, &[carry]).unwrap_err().to_string();
    assert_eq!(
        refusal(&inputs, ("weight_hh", "h_n")),
        "there is no input `weight_hh` among [`input`, `h_0`]"
    );
    assert_eq!(refusal(&inputs, ("h_0", "c_n")), "there is no output `c_n` among [`output`, `h_n`]");
    assert_eq!(
        refusal(&inputs, ("h_0", "output")),
        "output `output` of shape [1, 1, 4] cannot be carried to input `h_0` of shape [2, 1, 4]"
    );
    let empty = stack.random_inputs(1, 0, 2).unwrap();
    assert_eq!(refusal(&empty, ("h_0", "h_n")), "a stream needs `length` to be at least 1");
}
