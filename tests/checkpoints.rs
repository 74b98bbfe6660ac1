//! The files of `torch.save`. `checkpoints/make_checkpoints.py` makes them.

use std::fs;
use std::path::PathBuf;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Arrays, Import, Model, read_arrays};

fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoints").join(name)
}

#[test]
fn a_state_dict_is_found_among_what_training_saves() {
    let expected = read_arrays(path("expected.npz")).unwrap();
    for (name, module) in [
        ("parameters.pt", None),
        ("training.pt", None),
        ("legacy.pt", None),
        ("lightning.pt", Some("rnn")),
        ("two-models.pt", Some("average")),
        // These also hold a sparse and a complex tensor.
        ("mixed.pt", Some("rnn")),
        ("legacy-mixed.pt", None),
    ] {
        let import = module.into_iter().fold(Import::new().batch_first(false), Import::module);
        let inputs = Arrays::from([("input", expected["input"].clone())]);
        let outputs = import.open(path(name)).unwrap().interpret(&inputs).unwrap();
        assert!(outputs["output"].relative_error(&expected["output"]) < 1e-6, "{name}");
    }
}

#[test]
fn tensors_are_read_as_arrays_whatever_their_strides() {
    let (expected, views) =
        (read_arrays(path("expected.npz")).unwrap(), read_arrays(path("views.pt")).unwrap());
    assert_eq!(views.len(), 7);
    for (name, array) in views.iter() {
        assert_eq!(array, &expected[name], "{name}");
    }
    assert_eq!(read_arrays(path("training.pt")).unwrap()["optimizer.state.0.exp_avg"].shape(), [12, 2]);
}

#[test]
fn what_cannot_be_read_or_would_be_a_guess_is_refused() {
    for (name, words) in [
        ("two-models.pt", "several recurrent modules: `average`, `model`"),
        ("lightning.pt", "`head.bias`"),
        ("module.pt", "a whole `torch.nn.modules.rnn.LSTM`"),
        ("sparse.pt", "tensor `weight_hh_l0` is corrupt, or of a kind"),
        ("mixed.pt", "would not use `phases`, `table`"),
        ("circle.pt", "nested beyond the limit"),
        ("vast.pt", "beyond this file's limit"),
    ] {
        let problem = Model::open(path(name)).unwrap_err().to_string();
        assert!(problem.contains(words), "{problem}");
    }
    assert!(read_arrays(path("mixed.pt")).unwrap_err().to_string().contains("tensor `phases`"));
}

#[test]
fn a_damaged_checkpoint_gives_an_error_or_a_result() {
    let (file, mut rng) = (tempfile::NamedTempFile::new().unwrap(), SmallRng::seed_from_u64(0));
    for name in ["views.pt", "legacy.pt"] {
        let whole = fs::read(path(name)).unwrap();
        for _ in 0..300 {
            let (mut bytes, place) = (whole.clone(), rng.random_range(0..whole.len()));
            fs::write(&file, &bytes[..place]).unwrap();
            assert!(read_arrays(&file).is_err(), "{name} cut at {place}");
            bytes[place] = rng.random();
            fs::write(&file, bytes).unwrap();
            drop(read_arrays(&file));
        }
    }
}
