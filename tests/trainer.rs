//! Gradients and training on the CPU, against PyTorch, and what a trainer refuses.

mod common;

use common::failures::check_all;
use common::training::{self, OPTIMIZERS, TOLERANCE, batch, regression, trainer, weights};
use wavefold::{
    Array, Arrays, Device, Gradient, Model, Optimizer, Options, Precision, Tensor, Trainer, read_arrays,
    write_arrays,
};

#[test]
fn the_interpreters_gradients_are_pytorchs() {
    check_all(training::modules(), |module| training::gradients_are_pytorchs(module, Model::interpret));
}

#[test]
fn the_cpus_gradients_are_pytorchs() {
    let run = |model: &Model, inputs: &Arrays| model.load(&Device::cpu(), &Options::new())?.run(inputs);
    check_all(training::modules(), |module| training::gradients_are_pytorchs(module, run));
}

#[test]
fn steps_are_pytorchs_with_or_without_a_loss_scale() {
    for precision in [Precision::F32, Precision::F16] {
        check_all(OPTIMIZERS, |run| training::steps_are_pytorchs(run, &Device::cpu(), precision, TOLERANCE));
    }
}

#[test]
fn resuming_and_bad_steps_lose_nothing() {
    for precision in [Precision::F32, Precision::F16] {
        training::resuming_changes_nothing(&Device::cpu(), precision);
        training::a_gradient_that_is_not_finite_is_skipped(&Device::cpu(), precision);
    }
    training::a_step_that_fails_leaves_the_weights(&Device::cpu());
}

#[test]
fn each_step_has_its_own_masks_unless_it_is_given_a_seed() {
    let model = regression(0.5);
    let losses = |seed, inputs: &Arrays| {
        let mut trainer = trainer(&model, &Optimizer::sgd(0.0), &Device::cpu(), Precision::F32);
        trainer.set_seed(seed).unwrap();
        [(); 3].map(|()| trainer.step(inputs).unwrap().loss)
    };
    let mut inputs = batch(0);
    let mut all = [losses(1, &inputs), losses(2, &inputs)].concat();
    assert_eq!(losses(1, &inputs), all[..3]);
    all.sort_by(f32::total_cmp);
    assert!(all.windows(2).all(|pair| pair[0] < pair[1]), "{all:?}");

    let plain = model.interpret(&inputs).unwrap()["loss"].data()[0];
    inputs.insert("seed", Array::zeros([]));
    assert!(losses(1, &inputs).iter().all(|loss| (loss - plain).abs() < 1e-5));
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    let model = Model::trace(|io| {
        let w: Tensor = io.weight("w", &Array::zeros([2]));
        io.output("loss", (w * io.input::<Tensor>("x", [])).row_sum());
        io.output("pair", w);
    });
    let (model, loss, sgd) = (model.unwrap(), Gradient::of_loss("loss"), Optimizer::sgd(0.1));
    for (gradient, optimizer, cause) in [
        (&loss, Optimizer::sgd(-1.0), "the learning rate must be finite and at least 0, but is -1"),
        (&loss, Optimizer::sgd(0.1).momentum(1.0), "the momentum must be at least 0 and below 1"),
        (&loss, Optimizer::sgd(0.1).epsilon(1.0), "only Adam has"),
        (&loss, Optimizer::adam(0.1).momentum(0.9), "only SGD has"),
        (&loss, Optimizer::adam(0.1).betas(0.9, f32::NAN), "a beta must be"),
        (&loss, Optimizer::adam(0.1).epsilon(0.0), "epsilon must be finite and above 0"),
        (&loss, Optimizer::adam(0.1).clip_norm(0.0), "the norm to clip at must be"),
        (&loss, Optimizer::adam(0.1).weight_decay(f32::INFINITY), "the weight decay must be"),
        (&Gradient::of_loss("pair"), sgd.clone(), "a loss must be one number, but it is `pair [2]`"),
        (&Gradient::of_loss("cost"), sgd.clone(), "unknown output `cost`"),
        (&Gradient::of_outputs(["loss"]), sgd.clone(), "a trainer needs `Gradient::of_loss`"),
        (&loss.clone().inputs(["x"]), sgd.clone(), "a trainer needs `Gradient::of_loss`"),
        (&loss.clone().weights(["v"]), sgd.clone(), "unknown weight `v`"),
    ] {
        let error = Trainer::new(&model, gradient, &optimizer, &Device::cpu(), &Options::new()).unwrap_err();
        assert!(error.to_string().starts_with(cause), "{error}");
    }
    let mut trainer = trainer(&model, &sgd, &Device::cpu(), Precision::F32);
    assert!(trainer.set_learning_rate(f32::NAN).is_err());
    assert!(trainer.step(&Arrays::new()).unwrap_err().to_string().starts_with("missing input `x`"));
    assert_eq!(trainer.step(&Arrays::from([("x", Array::zeros([]))])).unwrap().steps, 1);
}

#[test]
fn a_file_that_does_not_suit_is_refused_and_changes_nothing() {
    let (model, file) = (regression(0.0), tempfile::NamedTempFile::new().unwrap());
    let mut adam = trainer(&model, &Optimizer::adam(0.1), &Device::cpu(), Precision::F32);
    adam.save(&file).unwrap();
    let saved = read_arrays(&file).unwrap();
    let mut sgd = trainer(&model, &Optimizer::sgd(0.1), &Device::cpu(), Precision::F32);
    assert!(sgd.resume(&file).unwrap_err().to_string().contains("another model or optimiser"));
    let mut scaled = trainer(&model, &Optimizer::adam(0.1), &Device::cpu(), Precision::F16);
    scaled.resume(&file).unwrap();
    assert_eq!(scaled.progress().unwrap().loss_scale, 65536.0);

    let before = (adam.step(&batch(0)).unwrap(), weights(&adam));
    let filled = |shape: &[usize], number| Some(Array::from_fn(shape, |_| number));
    for (name, array, cause) in [
        ("wavefold_trainer_version", None, "not written by `Trainer::save`"),
        ("wavefold_trainer_version", filled(&[1], 3.0), "its format is version 3"),
        ("head.exp_avg", None, "tensor `head.exp_avg` is missing"),
        ("head.value", filled(&[4], 0.0), "has shape [4], but must be [4, 1]"),
        ("head.value", filled(&[4, 1], f32::NAN), "holds NaN"),
        ("head.exp_avg_sq", filled(&[4, 1], -1.0), "holds -1"),
        ("learning_rate", filled(&[1], f32::INFINITY), "holds inf"),
        ("steps", filled(&[1], 1e30), "the file is damaged"),
        ("seed", filled(&[1], 0.5), "holds 0.5"),
    ] {
        let mut damaged = saved.clone();
        damaged.remove(name);
        array.map(|array| damaged.insert(name, array));
        write_arrays(&file, &damaged).unwrap();
        let error = adam.resume(&file).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!((adam.progress().unwrap(), weights(&adam)), before);
    }
}
