//! Dtypes at the edge of a model: in arrays, in each way to call one, and in training.

use wavefold::models::{Kind, Stack};
use wavefold::{
    Array, Arrays, BoolTensor, DType, Device, DeviceArrays, Element, Gradient, IntTensor, List, Model,
    Optimizer, Options, Precision, Result, Tensor, Trainer, dims, read_arrays, write_arrays,
};

/// No float has it.
const LARGE: i64 = (1 << 60) + 1;

fn row<T: Element>(numbers: &[T]) -> Array {
    Array::from_slice([numbers.len()], numbers).unwrap()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let problem = outcome.err().expect("it must fail").to_string();
    assert!(problem.contains(cause), "{problem}");
}

#[track_caller]
fn assert_same(got: &Arrays, wanted: &Arrays) {
    assert_eq!(got, wanted);
    wanted.iter().for_each(|(name, array)| assert_eq!(got[name].dtype(), array.dtype(), "{name}"));
}

#[test]
fn an_array_keeps_its_numbers_exactly_and_still_gives_f32() {
    let mut array = row(&[LARGE, -3]);
    assert_eq!((array.dtype(), array.data()), (DType::I64, &[LARGE as f32, -3.0][..]));
    assert_eq!(array.to_vec::<i64>().unwrap(), [LARGE, -3]);
    assert_eq!(format!("{array:?}"), "Array[2] i64 [1152921504606846977, -3]");
    array.data_mut()[0] = 0.5;
    assert_eq!((array.dtype(), array.into_data()), (DType::F32, vec![0.5, -3.0]));
    assert_eq!(row(&[true, false]).into_data(), [1.0, 0.0]);
    assert_eq!(row(&[0.1_f64, f64::INFINITY]).data(), [0.1, f32::INFINITY]);
    assert_eq!(row(&[2049.0]).cast(DType::F16).data(), [2048.0]);
    assert!(Array::from_slice([3], &[1_usize, 2]).is_err());
}

#[test]
fn numbers_leave_an_array_only_as_a_type_that_holds_them() {
    assert_eq!(row(&[-0.0, 1.0]).to_vec::<bool>().unwrap(), [false, true]);
    assert_eq!(row(&[-(2_f64.powi(63))]).to_vec::<i64>().unwrap(), [i64::MIN]);
    assert_refused(row(&[2_f64.powi(63)]).to_vec::<i64>(), "beyond the range of i64");
    assert_refused(row(&[2_f64.powi(64)]).to_vec::<u64>(), "beyond the range of u64");
    assert_refused(row(&[u64::MAX]).to_vec::<i64>(), "18446744073709551615 is beyond");
    assert_refused(row(&[-1]).to_vec::<u64>(), "-1 is beyond");
    assert_refused(row(&[f32::INFINITY]).to_vec::<u8>(), "inf is beyond");
    assert_refused(row(&[1e39]).to_vec::<f32>(), "1e39 is beyond the range of f32");
    assert_refused(row(&[f32::NAN]).to_vec::<bool>(), "NaN is neither 0 nor 1");
}

#[test]
fn arrays_compare_by_their_exact_values() {
    assert_eq!(row(&[1_u8, 0]), row(&[1.0_f32, 0.0]));
    assert_ne!(row(&[LARGE]), row(&[LARGE as f64]));
    assert_ne!(row(&[u64::MAX]), row(&[-1_i64]));
    assert_ne!(row(&[0.1_f32]), row(&[0.1_f64]));
    assert_eq!(row(&[LARGE]).relative_error(&row(&[LARGE - 1])), 0.5_f64.powi(60));
    assert_eq!(row(&[1.0 + f64::EPSILON]).relative_error(&row(&[1.0_f32])), f64::EPSILON);
}

/// Has inputs and outputs of each kind. Those named `next_*` can be carried.
fn counter() -> Model {
    let model = Model::trace(|io| {
        let step: IntTensor = io.weight("step", &row(&[1.0, 2.0]));
        io.output("next_count", io.input::<IntTensor>("count", dims![2]) + step);
        io.output("next_flag", !io.optional_input::<BoolTensor>("flag", dims![1]));
        io.output("next_exact", io.optional_input_as::<Tensor>("exact", dims![1], DType::F64) + 1.0);
        io.output("same_byte", io.optional_input_as::<IntTensor>("byte", dims![1], DType::U8));
        io.output("next_plain", io.optional_input::<Tensor>("plain", dims![1]) + 0.5);
    });
    model.unwrap()
}

fn counter_inputs() -> Arrays {
    let exact = [("count", row(&[LARGE, -7])), ("exact", row(&[1e-12]))];
    let converted = [("flag", row(&[1.0_f32])), ("byte", row(&[255])), ("plain", row(&[2_i8]))];
    exact.into_iter().chain(converted).collect()
}

fn counter_outputs() -> Arrays {
    Arrays::from([
        ("next_count", row(&[LARGE + 1, -5])),
        ("next_flag", row(&[false])),
        ("next_exact", row(&[1.0 + 1e-12])),
        ("same_byte", row(&[255_u8])),
        ("next_plain", row(&[2.5_f32])),
    ])
}

#[test]
fn ports_and_weights_have_the_declared_dtypes() {
    let inputs = Vec::from_iter(counter().inputs().iter().map(ToString::to_string));
    assert_eq!(inputs[..3], ["count [2] i64", "flag [1] bool (optional)", "exact [1] f64 (optional)"]);
    assert_same(&counter().interpret(&counter_inputs()).unwrap(), &counter_outputs());

    let model = Model::trace(|io| {
        io.output("a", io.weight::<Tensor>("plain", &row(&[0.1])));
        io.output("b", io.weight_as::<Tensor>("exact", &row(&[0.1]), DType::F64));
        io.output("c", io.weight::<IntTensor>("whole", &row(&[LARGE])));
    });
    let model = model.unwrap();
    let weights =
        Arrays::from([("plain", row(&[0.1_f32])), ("exact", row(&[0.1])), ("whole", row(&[LARGE]))]);
    assert_same(&model.with_state_dict(&model.state_dict().unwrap()).unwrap().weights(), &weights);
    assert_refused(
        model.with_weights(&[("whole", row(&[0.5]))].into()),
        "weight `whole` takes i64, but 0.5 is",
    );
    let mask = Model::trace(|io| io.output("y", io.constant::<BoolTensor>("mask", &row(&[2]))));
    assert_refused(mask, "`mask` is declared as bool, but 2 is neither 0 nor 1");
}

fn calls_keep_dtypes(device: &Device) {
    let mut runner = counter().load(device, &Options::new()).unwrap();
    assert_same(&runner.run(&counter_inputs()).unwrap(), &counter_outputs());
    for (name, array, cause) in [
        ("count", row(&[1.0, 0.5]), "input `count` takes i64, but 0.5 is not a whole number"),
        ("count", row(&[1.0, f32::NAN]), "input `count` takes i64, but NaN is not a whole number"),
        ("flag", row(&[2]), "input `flag` takes bool, but 2 is neither 0 nor 1"),
        ("byte", row(&[256]), "input `byte` takes u8, but 256 is beyond the range of u8"),
        ("plain", row(&[1e300]), "input `plain` takes f32, but 1e300 is beyond the range of f32"),
    ] {
        let mut wrong = counter_inputs();
        wrong.insert(name, array);
        assert_refused(counter().interpret(&wrong), cause);
        assert_refused(runner.run(&wrong), cause);
        assert_refused(
            runner.run_on_device(&device.upload(&wrong).unwrap(), &mut DeviceArrays::new()),
            cause,
        );
        let mut results = runner.run_batches([wrong, counter_inputs()]);
        assert_refused(results.next().unwrap(), cause);
        assert_same(&results.next().unwrap().unwrap(), &counter_outputs());
    }

    let (mut inputs, mut outputs) = (device.upload(&counter_inputs()).unwrap(), DeviceArrays::new());
    runner.set_weights(&device.upload(&[("step", row(&[10.0_f32, 0.0]))].into()).unwrap()).unwrap();
    for _ in 0..3 {
        runner.run_on_device(&inputs, &mut outputs).unwrap();
        inputs.feed("count", &mut outputs, "next_count").unwrap();
        inputs.feed("exact", &mut outputs, "next_plain").unwrap();
    }
    assert_eq!(inputs.download().unwrap()["count"], row(&[LARGE + 30, -7]));
    assert_eq!(outputs.download().unwrap()["next_exact"], row(&[3.5]));
    assert_eq!(inputs.get("plain").unwrap().dtype(), DType::I8);
}

#[test]
fn every_kind_of_call_converts_its_inputs_and_keeps_its_outputs() {
    calls_keep_dtypes(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_every_kind_of_call_converts_its_inputs_and_keeps_its_outputs() {
    calls_keep_dtypes(&Device::cuda().unwrap());
}

#[test]
fn a_stream_carries_exactly_and_converts_what_it_is_lent() {
    let runner = counter().load(&Device::cpu(), &Options::new()).unwrap();
    let mut stream =
        runner.stream(&counter_inputs(), &[("count", "next_count"), ("exact", "next_plain")]).unwrap();
    let mut counts = [0_i64; 2];
    (0..2).for_each(|_| stream.step().unwrap());
    stream.read_output("next_count", &mut counts).unwrap();
    assert_eq!((counts, stream.output("next_exact").unwrap()), ([LARGE + 2, -3], &[3.5][..]));
    assert_refused(stream.read_output("next_count", &mut [0_i32; 2]), "beyond the range of i32");

    stream.input_mut("count").unwrap()[0] = 0.5;
    assert_refused(stream.step(), "input `count` takes i64, but 0.5");
    stream.input_mut("count").unwrap()[0] = 4.0;
    stream.step().unwrap();
    assert_eq!(stream.output("next_count").unwrap(), [5.0, -1.0]);

    stream.set_input("count", &[0, LARGE]).unwrap();
    assert_refused(stream.set_input("count", &[7.0, 0.5]), "0.5 is not a whole number");
    assert_refused(stream.set_input("count", &[7]), "has 2 numbers, not 1");
    stream.step().unwrap();
    stream.read_output("next_count", &mut counts).unwrap();
    assert_eq!(counts, [1, LARGE + 2]);

    let mut stream = runner.stream(&counter_inputs(), &[("byte", "next_plain")]).unwrap();
    assert_refused(stream.step(), "input `byte` takes u8, but 2.5");
}

#[test]
fn only_indices_that_are_just_looked_up_may_be_padded_with_what_is_no_integer() {
    let ragged = |body: fn(List<Tensor>, IntTensor) -> Tensor| {
        let model = Model::trace(|io| {
            let (tokens, table) =
                (io.input::<List<IntTensor>>("tokens", dims!["n"]), io.weight("table", &row(&[5, 7])));
            let live = tokens.take(io.input("length", dims![]));
            io.output("sum", live.fold(Tensor::from(0.0), |sum, token| sum + body(table, token)));
        });
        model.unwrap()
    };
    let inputs = |tokens: [f32; 4], length: i64| {
        Arrays::from([("tokens", row(&tokens)), ("length", Array::from_slice([], &[length]).unwrap())])
    };
    let wild = |length| inputs([1.0, 0.5, f32::NAN, 1e30], length);

    let looks_up = ragged(|table, token| table.get(token));
    let gradient = looks_up.gradient(&Gradient::of_loss("sum").inputs(["tokens"])).unwrap();
    let mut runner = gradient.load(&Device::cpu(), &Options::new()).unwrap();
    let outputs = runner.run(&wild(1)).unwrap();
    assert_eq!((outputs["sum"].data(), outputs["table.grad"].data()), (&[7.0][..], &[0.0, 1.0][..]));
    assert_eq!(outputs["tokens.grad"], Array::zeros([4]));
    assert_refused(runner.run(&wild(2)), "it must be a whole number");
    let mut stream = runner.stream(&wild(1), &[]).unwrap();
    stream.input_mut("tokens").unwrap().copy_from_slice(&[0.0, f32::NAN, 0.0, 0.0]);
    stream.step().unwrap();
    assert_eq!(stream.output("sum").unwrap(), [5.0]);

    let computes = ragged(|table, token| table.get(token) + token.to_float());
    assert_refused(computes.interpret(&wild(1)), "input `tokens` takes i64, but 0.5");
    assert_eq!(computes.interpret(&inputs([1.0, -9.0, 1e9, 0.0], 1)).unwrap()["sum"].data(), [8.0]);
}

#[test]
fn a_stack_takes_a_state_dict_of_any_float_and_gives_typed_inputs() {
    let stack = Stack::new(Kind::Gru, 4, 2).ragged().resets();
    let inputs = stack.random_inputs(2, 3, 1).unwrap();
    assert_eq!([inputs["lengths"].dtype(), inputs["reset"].dtype()], [DType::I64, DType::Bool]);
    let (weights, file) = (stack.random_weights(1).unwrap(), tempfile::NamedTempFile::new().unwrap());
    for dtype in [DType::F16, DType::Bf16, DType::F64] {
        let dict: Arrays = weights.iter().map(|(name, array)| (name, array.cast(dtype))).collect();
        let wanted = dict.iter().map(|(name, array)| (name, array.cast(DType::F32))).collect();
        write_arrays(&file, &dict).unwrap();
        let reloaded = stack.model(&weights).unwrap().with_state_dict(&read_arrays(&file).unwrap());
        for model in [stack.model(&dict), Model::open(&file), reloaded] {
            assert_same(&model.unwrap().state_dict().unwrap(), &wanted);
        }
    }
}

#[test]
fn a_runner_refuses_a_square_state_dict_for_its_weights() {
    let (stack, device) = (Stack::new(Kind::RnnTanh, 4, 2).input_width(3), Device::cpu());
    let model = stack.model(&stack.random_weights(1).unwrap()).unwrap();
    let mut runner = model.load(&device, &Options::new()).unwrap();
    let mut dict = model.state_dict().unwrap();
    dict.remove("weight_ih_l0");
    assert_refused(runner.set_weights(&device.upload(&dict).unwrap()), "is of a state dict");
    runner.set_weights(&device.upload(&model.weights()).unwrap()).unwrap();
}

/// Learns row 1 of `table`, whose dtype is given.
fn learner(dtype: DType) -> Model {
    let model = Model::trace(|io| {
        let table: List<Tensor> = io.weight_as("table", &Array::zeros([2, 1]), dtype);
        let offset: IntTensor = io.weight("offset", &row(&[LARGE]));
        let miss = table.get(io.input::<IntTensor>("key", dims![1]) - offset)
            - io.input::<Tensor>("target", dims![1]);
        io.output("loss", miss * miss);
    });
    model.unwrap()
}

fn trainer(model: &Model, device: &Device) -> Result<Trainer> {
    Trainer::new(model, &Gradient::of_loss("loss"), &Optimizer::adamw(0.1), device, &Options::new())
}

fn floats_train_and_resume(device: &Device) {
    let batch = Arrays::from([("key", row(&[LARGE + 1])), ("target", row(&[1.0]))]);
    for dtype in [DType::F32, DType::Bf16, DType::F64] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [mut first, mut second] = [(); 2].map(|()| trainer(&learner(dtype), device).unwrap());
        first.set_seed(5).unwrap();
        let uploaded = device.upload(&batch).unwrap();
        (0..3).for_each(|_| first.step_on_device(&uploaded, &mut DeviceArrays::new()).unwrap());
        first.save(&file).unwrap();
        second.resume(&file).unwrap();
        let [first, second] = [first, second].map(|mut trainer| {
            (0..3).for_each(|_| _ = trainer.step(&batch).unwrap());
            trainer.save(&file).unwrap();
            (trainer.model().unwrap().weights(), read_arrays(&file).unwrap())
        });
        assert_eq!(first, second);
        let weights = first.0;
        assert_eq!((&weights["offset"], weights["table"].dtype()), (&row(&[LARGE]), dtype));
        assert!(
            weights["table"].relative_error(&Array::new([2, 1], [0.0, 0.6]).unwrap()) < 0.05,
            "{weights:?}"
        );
    }
}

#[test]
fn a_trainer_changes_only_floats() {
    floats_train_and_resume(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_a_trainer_changes_only_floats() {
    floats_train_and_resume(&Device::cuda().unwrap());
}

#[test]
fn a_loss_in_f16_takes_a_scale_beyond_its_range() {
    let model =
        Model::trace(|io| io.output("loss", io.weight_as::<Tensor>("w", &row(&[1.0]), DType::F16) * 0.25));
    let (loss, options) = (Gradient::of_loss("loss"), Options::new().precision(Precision::F16));
    let model = model.unwrap();
    assert_eq!(model.outputs()[0].dtype, DType::F16);
    let mut trainer = Trainer::new(&model, &loss, &Optimizer::sgd(1.0), &Device::cpu(), &options).unwrap();
    assert_eq!(trainer.step(&Arrays::new()).unwrap().loss_scale, 65536.0);
    assert_eq!(trainer.model().unwrap().weights()["w"], row(&[0.75]));
}

#[test]
fn an_output_of_integers_has_no_gradient() {
    let model = Model::trace(|io| io.output("y", io.input::<Tensor>("x", dims![1]).to_int())).unwrap();
    let loss = model.gradient(&Gradient::of_loss("y").inputs(["x"])).unwrap();
    assert_eq!(loss.interpret(&[("x", row(&[2.5]))].into()).unwrap()["x.grad"].data(), [0.0]);
    let product = model.gradient(&Gradient::of_outputs(["y"]).inputs(["x"])).unwrap();
    let inputs = [("x", row(&[2.5])), ("y.grad", row(&[1.0]))].into();
    assert_eq!(product.interpret(&inputs).unwrap()["x.grad"].data(), [0.0]);
}
