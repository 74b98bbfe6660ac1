//! Checks of gradients and of training, which the CPU and the GPU must both pass.
//! `tests/trainer/record_pytorch.py` makes PyTorch's side of them.

use std::sync::LazyLock;

use tempfile::NamedTempFile;
use wavefold::models::{Kind, Stack};
use wavefold::{
    Array, Arrays, Device, DeviceArrays, Gradient, Import, IntTensor, List, Model, Optimizer, Options,
    Precision, Tensor, Trainer, dims, read_arrays, write_arrays,
};

use super::changes::compare;
use super::failures::Outcome;

pub const TOLERANCE: f64 = 1e-4;
pub const OPTIMIZERS: [&str; 5] = ["sgd", "momentum", "adam", "adamw", "frozen"];
const STEPS: usize = 6;

fn fixture(name: &str) -> Arrays {
    read_arrays(format!("{}/tests/trainer/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn under(arrays: &Arrays, prefix: &str) -> Arrays {
    let found = arrays
        .iter()
        .filter_map(|(name, array)| Some((name.strip_prefix(prefix)?.strip_prefix('/')?, array.clone())));
    found.collect()
}

pub fn modules() -> impl Iterator<Item = String> {
    let options = ["", " bidirectional", " packed", " bidirectional packed"];
    ["LSTM", "GRU"].into_iter().flat_map(move |kind| options.map(|options| format!("{kind}{options}")))
}

/// One of [`modules`], with the gradients of its weights, its input and its initial state.
pub fn gradients_are_pytorchs(
    module: &str,
    run: impl Fn(&Model, &Arrays) -> wavefold::Result<Arrays>,
) -> Outcome {
    let (case, file) = (under(&fixture("gradients"), module), NamedTempFile::new()?);
    let inputs = under(&case, "in");
    write_arrays(&file, &under(&case, "weights"))?;
    let model = Import::new().batch_first(false).inputs_like(&inputs).open(&file)?;
    let outputs = model.outputs().into_iter().map(|port| port.name);
    let given = model.inputs().into_iter().map(|port| port.name).filter(|name| name != "lengths");
    let model = model.gradient(&Gradient::of_outputs(outputs).inputs(given))?;
    let mut results = run(&model, &inputs)?;
    model.to_state_dict(&results)?.iter().for_each(|(name, array)| _ = results.insert(name, array.clone()));
    compare(module, &results, &under(&case, "out"), TOLERANCE)
}

fn of_run(run: &str, part: &str) -> Arrays {
    static RUNS: LazyLock<Arrays> = LazyLock::new(|| fixture("optimizers"));
    under(&RUNS, &format!("{run}/{part}"))
}

pub fn batch(step: usize) -> Arrays {
    of_run("sgd", &format!("{}/in", step % STEPS))
}

/// The script's LSTM, with its head and loss.
pub fn regression(dropout: f32) -> Model {
    let (stack, weights) =
        (Stack::new(Kind::Lstm, 4, 2).input_width(3).dropout(dropout), of_run("sgd", "before"));
    let model = Model::trace(|io| {
        let batch = io.input::<List<List<Tensor>>>("input", dims!["length", "batch", 3]).transpose();
        let targets: List<Tensor> = io.input("target", dims!["batch", 1]);
        let (_, outputs) = stack.layers(io, "rnn", &weights).run(batch);
        let head = io.weight("head", &weights["head"]);
        let misses = outputs.zip(targets).map(|(hs, target)| hs.last().matmul(head) - target);
        let total = misses.fold(Tensor::zeros([1]), |total, miss| total + miss * miss);
        io.output("loss", total / misses.length().to_float());
    });
    model.unwrap()
}

pub fn trainer(model: &Model, optimizer: &Optimizer, device: &Device, precision: Precision) -> Trainer {
    Trainer::new(model, &Gradient::of_loss("loss"), optimizer, device, &Options::new().precision(precision))
        .unwrap()
}

pub fn weights(trainer: &Trainer) -> Arrays {
    trainer.model().unwrap().weights()
}

/// One of [`OPTIMIZERS`].
pub fn steps_are_pytorchs(run: &str, device: &Device, precision: Precision, tolerance: f64) -> Outcome {
    let (model, mut gradient) = (regression(0.0), Gradient::of_loss("loss"));
    let rate = if matches!(run, "sgd" | "momentum") { 0.2 } else { 0.05 };
    let optimizer = match run {
        "sgd" => Optimizer::sgd(rate),
        "momentum" => Optimizer::sgd(rate).momentum(0.9).weight_decay(0.1).clip_norm(1.0),
        "adam" => Optimizer::adam(rate),
        "adamw" => Optimizer::adamw(rate).betas(0.8, 0.9).epsilon(1e-3).weight_decay(0.5).clip_norm(1.0),
        _ => {
            gradient =
                gradient.weights(model.weights().iter().map(|it| it.0).filter(|name| !name.contains("_l0")));
            Optimizer::adamw(rate).weight_decay(0.5)
        }
    };
    let mut trainer =
        Trainer::new(&model, &gradient, &optimizer, device, &Options::new().precision(precision))?;
    for step in 0..STEPS {
        if step == STEPS / 2 {
            trainer.set_learning_rate(rate / 2.0)?;
        }
        // In f16, a step is skipped until the scale suits.
        let attempts = (0..16).map(|_| trainer.step(&batch(step)));
        let mut taken = attempts.filter(|it| it.as_ref().map_or(true, |it| it.gradient_norm.is_finite()));
        let progress = taken.next().ok_or("every attempt was skipped")??;
        let got = [("loss", progress.loss), ("norm", progress.gradient_norm)];
        let got = got.map(|(name, number)| (name, Array::from_fn([], |_| number)));
        compare(&format!("step {step}"), &got.into(), &of_run(run, &format!("{step}/out")), tolerance)?;
    }
    compare("the end", &model.to_state_dict(&weights(&trainer))?, &of_run(run, "after"), tolerance)
}

/// Also shows that steps which are only queued give the same bits as those that are waited for.
pub fn resuming_changes_nothing(device: &Device, precision: Precision) {
    let (model, file) = (regression(0.3), NamedTempFile::new().unwrap());
    let fresh = || trainer(&model, &Optimizer::adam(0.05).clip_norm(1.0), device, precision);
    let (mut whole, mut resumed) = (fresh(), fresh());
    whole.set_seed(7).unwrap();
    for step in 0..12 {
        if step == 5 {
            whole.set_learning_rate(0.01).unwrap();
            whole.save(&file).unwrap();
        }
        whole.step(&batch(step)).unwrap();
    }
    resumed.step(&batch(0)).unwrap();
    resumed.resume(&file).unwrap();
    assert!(resumed.progress().unwrap().loss.is_nan());
    let batches = Vec::from_iter((5..12).map(|step| device.upload(&batch(step)).unwrap()));
    let mut outputs = DeviceArrays::new();
    batches.iter().for_each(|batch| resumed.step_on_device(batch, &mut outputs).unwrap());
    let progress = resumed.progress().unwrap();
    assert_eq!((&progress, progress.steps), (&whole.progress().unwrap(), 12));
    assert_eq!(
        outputs.download().unwrap(),
        Arrays::from([("loss", Array::new([1], [progress.loss]).unwrap())])
    );
    assert_eq!(weights(&resumed), weights(&whole));
    assert_ne!(weights(&resumed), model.weights());
}

pub fn a_gradient_that_is_not_finite_is_skipped(device: &Device, precision: Precision) {
    let fresh = || trainer(&regression(0.0), &Optimizer::adam(0.05).weight_decay(0.1), device, precision);
    let (mut disturbed, mut calm) = (fresh(), fresh());
    let before = disturbed.step(&batch(0)).unwrap();
    let kept = weights(&disturbed);
    for (count, poison) in (1..).zip([f32::NAN, f32::INFINITY]) {
        let mut bad = batch(1);
        bad.insert("target", Array::from_fn([3, 1], |_| poison));
        let progress = disturbed.step(&bad).unwrap();
        assert!(!progress.gradient_norm.is_finite());
        assert_eq!(progress.skipped_steps, before.skipped_steps + count);
        assert_eq!((progress.loss_scale, weights(&disturbed)), (before.loss_scale, kept.clone()));
    }
    calm.step(&batch(0)).unwrap();
    [&mut calm, &mut disturbed].into_iter().for_each(|trainer| _ = trainer.step(&batch(1)).unwrap());
    assert_eq!(weights(&disturbed), weights(&calm));
}

pub fn a_step_that_fails_leaves_the_weights(device: &Device) {
    let model = Model::trace(|io| {
        let table: List<Tensor> = io.weight("table", &Array::from_fn([3, 1], |_| 1.0));
        io.output("loss", table.get(io.input::<IntTensor>("token", dims![])));
    });
    let mut trainer = trainer(&model.unwrap(), &Optimizer::sgd(0.25), device, Precision::F32);
    for (token, table) in [(1.0, [1.0, 0.75, 1.0]), (3.0, [1.0, 0.75, 1.0]), (2.0, [1.0, 0.75, 0.75])] {
        match trainer.step(&Arrays::from([("token", Array::from_fn([], |_| token))])) {
            Ok(progress) => assert!(progress.loss == 1.0 && token < 3.0),
            Err(error) => assert!(error.to_string().contains("out of range") && token == 3.0, "{error}"),
        }
        assert_eq!(weights(&trainer)["table"].data(), table);
    }
}
