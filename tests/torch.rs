//! Safetensors files, and the PyTorch state dicts in them.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::{NamedTempFile, tempdir};
use wavefold::models::{Kind, Stack};
use wavefold::{Array, Arrays, Error, Import, Model, Result, read_arrays, write_arrays};

fn stack() -> Stack {
    Stack::new(Kind::Lstm, 5, 2).input_width(3)
}

/// Weights that every floating-point type holds exactly.
fn weights(stack: &Stack, seed: u64) -> Arrays {
    let coarse = |array: &Array| Array::from_fn(array.shape(), |i| (array.data()[i] * 16.0).round() / 16.0);
    stack.random_weights(seed).unwrap().iter().map(|(name, array)| (name, coarse(array))).collect()
}

/// A file of modules, each under its prefix, beside an integer tensor.
fn save(modules: &[(&str, &Arrays)], dtype: Dtype) -> NamedTempFile {
    let encode = |&x: &f32| match dtype {
        Dtype::F16 => f16::from_f32(x).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
        Dtype::F64 => f64::from(x).to_le_bytes().to_vec(),
        _ => x.to_le_bytes().to_vec(),
    };
    let mut tensors = vec![("steps".to_string(), Dtype::U64, vec![1], vec![0; 8])];
    for (prefix, arrays) in modules {
        for (name, array) in arrays.iter() {
            let bytes = array.data().iter().flat_map(encode).collect();
            tensors.push((format!("{prefix}{name}"), dtype, array.shape().to_vec(), bytes));
        }
    }
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, safetensors::serialize(views, None).unwrap()).unwrap();
    file
}

#[track_caller]
fn assert_loads(file: impl AsRef<Path>, module: Option<&str>, stack: &Stack, weights: &Arrays) {
    let inputs = stack.random_inputs(2, 4, 0).unwrap();
    let want = stack.model(weights).unwrap().interpret(&inputs).unwrap();
    assert_eq!(
        module
            .into_iter()
            .fold(Import::new(), Import::module)
            .open(file)
            .unwrap()
            .interpret(&inputs)
            .unwrap(),
        want
    );
}

#[track_caller]
fn problem<T>(result: Result<T>) -> String {
    let Err(Error::File { problem, .. }) = result else { panic!("not refused") };
    problem
}

#[test]
fn the_only_lstm_is_found_in_any_type_under_any_prefix() {
    for stack in [stack(), Stack::new(Kind::LstmProjected, 5, 2).projection(2)] {
        let weights = weights(&stack, 1);
        for (prefix, dtype) in [("", Dtype::F32), ("a.", Dtype::F16), ("a.b.", Dtype::BF16), ("", Dtype::F64)]
        {
            assert_loads(save(&[(prefix, &weights)], dtype), None, &stack, &weights);
        }
    }
}

#[test]
fn biases_may_all_be_absent() {
    let (mut stored, mut zeroed) = (weights(&stack(), 1), weights(&stack(), 1));
    for name in ["bias_ih_l0", "bias_hh_l0", "bias_ih_l1", "bias_hh_l1"] {
        stored.remove(name);
        zeroed.insert(name, Array::zeros([20]));
    }
    assert_loads(save(&[("", &stored)], Dtype::F32), None, &stack(), &zeroed);
}

#[test]
fn one_of_several_modules_is_chosen_by_its_whole_prefix() {
    let (first, second) = (weights(&stack(), 1), weights(&stack(), 2));
    let file = save(&[("rnn.", &first), ("rnn2.", &second)], Dtype::F32);
    assert_loads(&file, Some("rnn"), &stack(), &first);
    assert_loads(&file, Some("rnn2"), &stack(), &second);
    let several = "the file holds several recurrent modules: `rnn`, `rnn2`; choose one with `--module`";
    assert_eq!(problem(Model::open(&file)), several);
    let unknown = "found no recurrent module `rn`; the file holds `rnn`, `rnn2`";
    assert_eq!(problem(Import::new().module("rn").open(&file)), unknown);
}

#[test]
fn a_refusal_names_its_cause() {
    let refusal = |weights: &Arrays| problem(Model::open(save(&[("rnn.", weights)], Dtype::F32)));
    for name in ["weight_ih_l0", "weight_hh_l1", "bias_hh_l0"] {
        let mut weights = weights(&stack(), 1);
        weights.remove(name);
        assert_eq!(refusal(&weights), format!("tensor `rnn.{name}` is missing"));
    }
    let changes: [(_, &[usize], _); 5] = [
        ("weight_ih_l1", &[20, 3], "weight `rnn.weight_ih_l1` has shape [20, 3], but must be [20, 5]"),
        ("weight_hh_l0", &[20, 0], "tensor `rnn.weight_hh_l0` has shape [20, 0], but must be a matrix"),
        ("weight_hh_l0", &[15, 5], "has shape [20, 3], but must be [15, 3]"),
        ("weight_hh_l0_reverse", &[20, 5], "`rnn.weight_ih_l0_reverse` is missing"),
        ("weight_hh_l4000000000", &[20, 5], "the depth must be from 1 to 1024"),
    ];
    for (name, shape, cause) in changes {
        let mut weights = weights(&stack(), 1);
        weights.insert(name, Array::zeros(shape));
        let message = refusal(&weights);
        assert!(message.contains(cause), "{message}");
    }
    assert!(refusal(&Arrays::new()).starts_with("found no recurrent module"));
}

#[test]
fn an_unreadable_file_says_what_it_is() {
    let file = save(&[("", &weights(&stack(), 1))], Dtype::F32);
    let whole = fs::read(&file).unwrap();
    let contents: [(&[u8], _); 6] = [
        (b"", "is empty"),
        (&whole[..20], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "torch.save"),
        (b"some other text", "this is text"),
    ];
    for (bytes, cause) in contents {
        fs::write(&file, bytes).unwrap();
        let message = problem(read_arrays(&file));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn written_arrays_read_back_and_a_failed_write_leaves_nothing() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("out.safetensors");
    let arrays = Arrays::from([("empty", Array::zeros([0, 2])), ("y", Array::from_fn([2, 3], |i| i as f32))]);
    write_arrays(&path, &Arrays::new()).unwrap();
    write_arrays(&path, &arrays).unwrap();
    assert!(write_arrays(&path, &Arrays::from([("__metadata__", Array::zeros([1]))])).is_err());
    assert!(problem(write_arrays(folder.path().join("absent/out"), &arrays)).starts_with("cannot write it"));
    assert!(problem(write_arrays(folder.path(), &arrays)).starts_with("cannot write it"));
    assert_eq!(read_arrays(&path).unwrap(), arrays);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
