//! Safetensors files, and the PyTorch state dicts in them.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::{NamedTempFile, tempdir};
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Error, Import, Model, Nonlinearity, Result, read_arrays, write_arrays};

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
fn each_module_is_told_from_its_shapes() {
    // With these sizes the matrices of one kind have the rows of another.
    let kinds = [(Kind::Lstm, 3), (Kind::Gru, 4), (Kind::RnnTanh, 12), (Kind::LstmProjected, 3)];
    for (kind, hidden) in kinds {
        for direction in [Direction::Forward, Direction::Bidirectional] {
            let stack = Stack::new(kind, hidden, 11).input_width(4).direction(direction);
            let weights = weights(&stack, 1);
            assert_loads(save(&[("_orig_mod.module.", &weights)], Dtype::F32), None, &stack, &weights);
        }
    }
}

#[test]
fn a_cell_is_one_layer() {
    let stack = Stack::new(Kind::Gru, 4, 1);
    let weights = weights(&stack, 1);
    let mut cell: Arrays =
        weights.iter().map(|(name, array)| (name.replace("_l0", ""), array.clone())).collect();
    assert_loads(save(&[("cell_", &cell)], Dtype::F32), None, &stack, &weights);
    cell.remove("weight_hh");
    assert_eq!(problem(Model::open(save(&[("a.", &cell)], Dtype::F32))), "tensor `a.weight_hh` is missing");
    let mixed = problem(Model::open(save(&[("", &cell), ("", &weights)], Dtype::F32)));
    assert!(mixed.contains("both a cell's"), "{mixed}");
}

#[test]
fn only_a_plain_rnn_takes_a_nonlinearity() {
    let (rnn, import) = (Stack::new(Kind::RnnRelu, 4, 2), Import::new().nonlinearity(Nonlinearity::Relu));
    let (stored, inputs) = (weights(&rnn, 1), rnn.random_inputs(2, 3, 0).unwrap());
    let got = import.open(save(&[("", &stored)], Dtype::F32)).unwrap().interpret(&inputs).unwrap();
    assert_eq!(got, rnn.model(&stored).unwrap().interpret(&inputs).unwrap());
    assert!(
        problem(import.open(save(&[("", &weights(&stack(), 1))], Dtype::F32))).ends_with("this is an LSTM")
    );
}

#[test]
fn options_and_example_inputs_arrange_the_ports() {
    let file = save(&[("", &weights(&stack(), 1))], Dtype::F32);
    let ports = |import: Import| {
        let model = import.open(&file).unwrap();
        let ports =
            model.inputs().into_iter().chain(model.outputs()).filter(|port| !port.name.starts_with('c'));
        ports.map(|port| port.to_string()).collect::<Vec<_>>().join("; ")
    };
    assert_eq!(
        ports(Import::new().batch_first(true).ragged(true)),
        "input [batch, length, 3]; h_0 [2, batch, 5] (optional); lengths [batch]; output [batch, length, 5]; \
         h_n [2, batch, 5]"
    );
    let example = Arrays::from([("input", Array::zeros([7, 3])), ("lengths", Array::zeros([]))]);
    assert_eq!(
        ports(Import::new().batch_first(true).inputs_like(&example)),
        "input [length, 3]; h_0 [2, 5] (optional); lengths []; output [length, 5]; h_n [2, 5]"
    );
}

#[test]
fn weights_that_would_give_a_wrong_result_are_refused() {
    let refusal = |weights: &Arrays, dtype| problem(Model::open(save(&[("", weights)], dtype)));
    let mut stored = weights(&stack(), 1);
    assert!(refusal(&stored, Dtype::I32).contains("stored as I32; a weight must be"));
    let pruned = stored.remove("weight_hh_l1").unwrap();
    stored.insert("weight_hh_l1_orig", pruned);
    assert!(refusal(&stored, Dtype::F32).contains("`weight_hh_l1_orig` is only what it is computed from"));
    stored.insert("weight_hh_l1", Array::from_fn([20, 5], |_| f32::NAN));
    assert!(refusal(&stored, Dtype::F32).contains("`weight_hh_l1` holds NaN"));

    let mut projected = weights(&Stack::new(Kind::LstmProjected, 6, 1).projection(2), 1);
    projected.remove("weight_hr_l0");
    assert!(
        refusal(&projected, Dtype::F32).ends_with("with a projection, but tensor `weight_hr_l0` is missing")
    );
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
    let several = "the file holds several recurrent modules: `rnn`, `rnn2`; choose one with `--module` or `Import::module`";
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
    let changes: [(_, &[usize], _); 6] = [
        ("weight_ih_l1", &[20, 3], "weight `rnn.weight_ih_l1` has shape [20, 3], but must be [20, 5]"),
        ("weight_hh_l0", &[20, 0], "tensor `rnn.weight_hh_l0` has shape [20, 0], but must be a matrix"),
        ("weight_hh_l0", &[15, 5], "has shape [20, 3], but must be [15, 3]"),
        ("weight_hh_l0_reverse", &[20, 5], "`rnn.weight_ih_l0_reverse` is missing"),
        ("weight_hh_l64_reverse", &[20, 5], "65 bidirectional layers are beyond the limit"),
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
    let contents: [(&[u8], _); 8] = [
        (b"", "is empty"),
        (&whole[..20], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "torch.save"),
        (b"\x80\x02\x8a\x0a and so on", "st.save_file("),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html>", "an HTML page"),
        (b"some other text", "this is text"),
    ];
    for (bytes, cause) in contents {
        fs::write(&file, bytes).unwrap();
        for message in [problem(read_arrays(&file)), problem(Model::open(&file))] {
            assert!(message.contains(cause), "{message}");
        }
    }
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("model.onnx"), "").unwrap();
    let message = problem(Model::open(&folder));
    assert!(message.starts_with("this is a folder") && message.ends_with("model.onnx`"), "{message}");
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
