//! What users stored with a release must open in every later one. `tests/stored/` has such files, which never change.
//! `cargo test --test stored -- --ignored` writes those that are missing.

use std::path::{Path, PathBuf};

use wavefold::models::{Direction, Kind, Stack};
use wavefold::{
    Array, Arrays, Device, Gradient, Import, List, Model, Optimizer, Options, Precision, Tensor, Trainer,
    dims, read_arrays, write_arrays,
};

const GRAPHS: [&str; 4] = ["heads", "recurrent", "scan", "windows"];

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/stored/{name}.safetensors"))
}

fn graph(name: &str) -> Model {
    Model::open(format!("{}/tests/onnx/fixtures/{name}.onnx", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The layers of the lower stack share their arrays, and those of the upper one do not.
fn model(seed: u64) -> Model {
    let lower = Stack::new(Kind::Gru, 2, 2);
    let upper = Stack::new(Kind::Lstm, 2, 1).direction(Direction::Bidirectional);
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", 2]);
        let (_, hs) = lower.layers(io, "lower", &lower.random_weights(seed).unwrap()).run(batch);
        let (_, hs) = upper.layers(io, "upper", &upper.random_weights(seed).unwrap()).run(hs);
        let head = io.weight("head", &Array::from_fn([4, 1], |at| (at as u64 + seed) as f32 / 4.0));
        io.output("loss", hs.fold(Tensor::zeros([1]), |total, hs| total + hs.last().matmul(head)));
    });
    model.unwrap()
}

/// In f16 it also has a loss scale.
fn trainer(model: &Model) -> Trainer {
    let (loss, options) = (Gradient::of_loss("loss"), Options::new().precision(Precision::F16));
    Trainer::new(model, &loss, &Optimizer::adam(0.05), &Device::cpu(), &options).unwrap()
}

fn take_steps(trainer: &mut Trainer) -> Model {
    let batch = Arrays::from([("input", Array::from_fn([2, 3, 2], |at| (at as f32).sin()))]);
    (0..3).for_each(|_| _ = trainer.step(&batch).unwrap());
    trainer.model().unwrap()
}

#[test]
fn a_trainer_of_any_version_goes_on_as_it_did() {
    for file in ["trainer-1", "trainer-2"] {
        let mut trainer = trainer(&model(2));
        trainer.resume(stored(file)).unwrap();
        let dict = take_steps(&mut trainer).state_dict().unwrap();
        assert!(dict.relative_error(&read_arrays(stored("state-dict")).unwrap()) < 1e-4, "{file}");
        assert_eq!(trainer.progress().unwrap().steps, 6, "{file}");
    }
}

#[test]
fn weights_keep_their_names_and_layouts() {
    let [weights, dict] = ["weights", "state-dict"].map(|name| read_arrays(stored(name)).unwrap());
    assert_eq!(model(2).with_weights(&weights).unwrap().state_dict().unwrap(), dict);
    assert_eq!(model(2).with_state_dict(&dict).unwrap().weights(), weights);
    for name in GRAPHS {
        assert_eq!(graph(name).weights(), read_arrays(stored(&format!("onnx-{name}"))).unwrap(), "{name}");
    }
}

#[test]
fn a_stack_opens_from_a_state_dict_without_metadata() {
    let dict = read_arrays(stored("state-dict")).unwrap();
    for module in ["lower", "upper"] {
        let own =
            dict.iter().filter(|(key, _)| key.starts_with(module)).map(|(key, array)| (key, array.clone()));
        let opened = Import::new().module(module).open(stored("state-dict")).unwrap();
        assert_eq!(opened.state_dict().unwrap(), own.collect());
    }
}

#[test]
#[ignore = "writes fixtures"]
fn write_the_missing_files() {
    let missing = |name: &str| Some(stored(name)).filter(|path| !path.exists());
    let mut trainer = trainer(&model(1));
    take_steps(&mut trainer);
    missing("trainer-2").inspect(|path| trainer.save(path).unwrap());
    let trained = take_steps(&mut trainer);
    let mut files = Vec::from(GRAPHS.map(|name| (format!("onnx-{name}"), graph(name).weights())));
    files.extend([
        ("weights".into(), trained.weights()),
        ("state-dict".into(), trained.state_dict().unwrap()),
    ]);
    for (name, arrays) in files {
        missing(&name).inspect(|path| write_arrays(path, &arrays).unwrap());
    }
}
