//! The running API, on the CPU.

use wavefold::models::{Kind, Stack};
use wavefold::{
    Array, Arrays, Device, DeviceArrays, Error, List, Model, Options, Precision, Role, Runner, Scenario,
    Stage, Strategy, Tensor, dims,
};

fn stack(kind: Kind) -> Stack {
    Stack::new(kind, 12, 3).input_width(5)
}

fn model(kind: Kind) -> Model {
    stack(kind).model(&stack(kind).random_weights(1).unwrap()).unwrap()
}

fn inputs(batch: usize, length: usize) -> Arrays {
    stack(Kind::Lstm).random_inputs(batch, length, 2).unwrap()
}

fn load(model: &Model) -> Runner {
    model.load(&Device::cpu(), &Options::new()).unwrap()
}

#[track_caller]
fn assert_agrees(model: &Model, runner: &mut Runner, inputs: &Arrays) {
    let error = runner.run(inputs).unwrap().relative_error(&model.interpret(inputs).unwrap());
    assert!(error <= Precision::F32.tolerance(), "{} is off by {error:e}", model.name());
}

#[test]
fn every_library_cell_agrees_with_the_interpreter() {
    for &kind in Kind::ALL {
        let model = model(kind);
        assert_agrees(&model, &mut load(&model), &stack(kind).random_inputs(3, 7, 2).unwrap());
    }
}

#[test]
fn one_runner_takes_any_sizes_including_zero() {
    let model = model(Kind::Lstm);
    let mut runner = load(&model);
    for (batch, length) in [(2, 5), (2, 0), (3, 0), (0, 4), (0, 0), (1, 1), (4, 9)] {
        assert_agrees(&model, &mut runner, &inputs(batch, length));
    }
    let empty = inputs(2, 0);
    assert_eq!(runner.run(&empty).unwrap()["c_n"], empty["c_0"]);
}

#[test]
fn an_absent_state_is_zeros() {
    let (model, mut inputs) = (model(Kind::Lstm), inputs(2, 4));
    inputs.remove("c_0");
    assert_agrees(&model, &mut load(&model), &inputs);
}

#[test]
fn state_fed_back_on_the_device_continues_the_sequence() {
    let (model, device, whole) = (model(Kind::Lstm), Device::cpu(), inputs(2, 6));
    let mut runner = load(&model);
    let (mut state, mut outputs) = (device.upload(&whole).unwrap(), DeviceArrays::new());
    for chunk in whole["input"].data().chunks(2 * 2 * 5) {
        let chunk = Arrays::from([("input", Array::new([2, 2, 5], chunk).unwrap())]);
        state.feed("input", &mut device.upload(&chunk).unwrap(), "input").unwrap();
        runner.run_on_device(&state, &mut outputs).unwrap();
        state.feed("h_0", &mut outputs, "h_n").unwrap();
        state.feed("c_0", &mut outputs, "c_n").unwrap();
    }
    let (state, expected) = (state.download().unwrap(), model.interpret(&whole).unwrap());
    assert!(state["h_0"].relative_error(&expected["h_n"]) < 2e-5);
    assert!(state["c_0"].relative_error(&expected["c_n"]) < 2e-5);

    let message = DeviceArrays::new().feed("h_0", &mut outputs, "h").unwrap_err().to_string();
    assert!(message.starts_with("there is no array `h` among [`output`"), "{message}");
}

#[test]
fn a_bad_call_is_refused_and_the_runner_still_works() {
    let model = model(Kind::Lstm);
    let mut runner = load(&model);
    let bad = Arrays::from([("input", Array::zeros([4, 2, 6]))]);
    let expected = "input `input` has shape [4, 2, 6], but the model takes [length, batch, 5]";
    assert_eq!(runner.run(&bad).unwrap_err().to_string(), expected);
    assert_eq!(runner.prepare(&bad).unwrap_err().to_string(), expected);
    assert_agrees(&model, &mut runner, &inputs(2, 4));
}

#[test]
fn a_call_too_large_for_memory_is_an_error() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["n", 1]);
        io.output("pairs", xs.map(|x| xs.map(|y| x * y)));
    });
    let mut runner = load(&model.unwrap());
    let mut call = |n: usize| runner.run(&Arrays::from([("xs", Array::zeros([n, 1]))])).unwrap_err();
    assert!(matches!(call(1 << 20), Error::OutOfMemory { .. }));
    assert!(call(1 << 21).to_string().contains("beyond the limit"));
}

#[test]
fn the_cpu_computes_in_f32_and_says_so() {
    let model = model(Kind::Lstm);
    let options = Options::new().precision(Precision::Bf16).strategy(Strategy::Resident);
    let mut runner = model.load(&Device::cpu(), &options).unwrap();
    assert_agrees(&model, &mut runner, &inputs(2, 4));
    assert_eq!(runner.precision(), Precision::F32);
    assert!(!runner.is_resident());
    assert!(runner.inspect(Stage::Cuda).unwrap_err().to_string().contains("Model::inspect"));
}

#[test]
fn the_best_device_is_a_gpu_or_says_why_not() {
    let device = Device::best();
    assert_eq!(
        device.fallback_reason().map(String::from),
        Device::cuda().err().map(|error| error.to_string())
    );
    assert_eq!(device.is_gpu(), device.fallback_reason().is_none());
    assert_eq!(Device::cpu().to_string(), "CPU");
}

#[test]
fn runners_work_on_their_own_threads() {
    let model = &model(Kind::Lstm);
    std::thread::scope(|scope| {
        for length in [3, 8] {
            let mut runner = load(model);
            scope.spawn(move || assert_agrees(model, &mut runner, &inputs(2, length)));
        }
    });
}

#[test]
fn a_profile_accounts_for_time_and_memory() {
    let (mut runner, inputs) = (load(&model(Kind::Lstm)), inputs(4, 20));
    let profile = runner.profile(&inputs).unwrap();
    let total: f64 = profile.kernels.iter().map(|kernel| kernel.total_ms).sum();
    assert!((total / profile.median_ms - 1.0).abs() < 1e-9);
    assert!(profile.share(Role::Product) > 0.0 && profile.share(Role::Product) < 1.0);
    assert!(profile.weight_bytes >= 4 * 48 * (5 + 5 * 12));
    assert!(profile.activation_bytes >= 4 * 20 * 4 * (5 + 12));
    assert!(runner.median_ms(&Device::cpu().upload(&inputs).unwrap()).unwrap() > 0.0);
}

#[test]
fn inspecting_names_a_bad_architecture_or_size() {
    let model = model(Kind::Lstm);
    let problem = |arch, (name, size)| {
        model.inspect(Stage::Plan, &Scenario::new().arch(arch).size(name, size)).unwrap_err().to_string()
    };
    assert!(problem("sm_70", ("batch", 1)).starts_with("unknown architecture `sm_70`; choose from sm_80"));
    assert_eq!(problem("sm_80", ("rows", 1)), "unknown size `rows`; the model has `length`, `batch`");
    assert_eq!(problem("sm_80", ("batch", 0)), "`batch` must be at least 1 to plan for it");
    assert!(problem("sm_80", ("batch", usize::MAX)).contains("beyond the limit"));
}

#[test]
fn choices_parse_as_they_print() {
    Strategy::ALL.iter().for_each(|&it| assert_eq!(it.to_string().parse::<Strategy>().unwrap(), it));
    Stage::ALL.iter().for_each(|&it| assert_eq!(it.to_string().parse::<Stage>().unwrap(), it));
    assert!("fast".parse::<Strategy>().unwrap_err().to_string().contains("auto, resident, stepped"));
}

#[test]
fn tuning_on_the_cpu_only_checks_the_inputs() {
    let model = model(Kind::Lstm);
    let mut runner = load(&model);
    let tuning = runner.tune(&inputs(2, 3), |progress| panic!("{progress}")).unwrap();
    assert!(tuning.chosen.is_none() && tuning.trials.is_empty());
    assert!(matches!(runner.tune(&Arrays::new(), |_| ()), Err(Error::Input { .. })));
    assert_agrees(&model, &mut runner, &inputs(2, 3));
}

#[test]
fn batches_give_their_results_and_errors_in_order() {
    let mut runner = load(&model(Kind::Lstm));
    let batches = [inputs(2, 3), Arrays::new(), inputs(5, 0), inputs(1, 7)];
    let results: Vec<_> = runner.run_batches(batches.clone()).map(Result::ok).collect();
    assert!(results.iter().map(Option::is_some).eq([true, false, true, true]));
    assert_eq!(results, batches.map(|batch| runner.run(&batch).ok()));
}
