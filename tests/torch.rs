//! Safetensors files, and the PyTorch state dicts in them.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::{NamedTempFile, tempdir};
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{
    Array, Arrays, Device, Error, Gradient, Import, Model, Nonlinearity, Options, Result, Scenario, Stage,
    read_arrays, write_arrays,
};

fn stack() -> Stack {
    Stack::new(Kind::Lstm, 5, 2).input_width(3)
}

/// Weights that every floating-point type holds exactly.
fn weights(stack: &Stack, seed: u64) -> Arrays {
    let coarse = |array: &Array| Array::from_fn(array.shape(), |i| (array.data()[i] * 16.0).round() / 16.0);
    stack.random_weights(seed).unwrap().iter().map(|(name, array)| (name, coarse(array))).collect()
}

/// A file of modules, each under its prefix, as PyTorch saves it: without metadata.
fn save(modules: &[(&str, &Arrays)], dtype: Dtype) -> NamedTempFile {
    let encode = |&x: &f32| match dtype {
        Dtype::F16 => f16::from_f32(x).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
        Dtype::F64 => f64::from(x).to_le_bytes().to_vec(),
        _ => x.to_le_bytes().to_vec(),
    };
    let mut tensors = Vec::new();
    for (prefix, arrays) in modules {
        for (name, array) in arrays.iter() {
            let bytes: Vec<u8> = array.data().iter().flat_map(encode).collect();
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

fn length_first() -> Import {
    Import::new().batch_first(false)
}

#[track_caller]
fn assert_loads(file: impl AsRef<Path>, import: Import, stack: &Stack, weights: &Arrays) {
    let inputs = stack.random_inputs(2, 4, 0).unwrap();
    let want = stack.model(weights).unwrap().interpret(&inputs).unwrap();
    assert_eq!(import.open(file).unwrap().interpret(&inputs).unwrap(), want, "{stack:?}");
}

/// A file as wavefold saves it.
fn written(arrays: &Arrays) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    write_arrays(&file, arrays).unwrap();
    file
}

fn wave(shape: &[usize]) -> Arrays {
    Arrays::from([("input", Array::from_fn(shape, |at| (at as f32).sin()))])
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("not refused") };
    assert!(error.to_string().contains(cause), "{error}");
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
            assert_loads(save(&[(prefix, &weights)], dtype), length_first(), &stack, &weights);
        }
    }
}

#[test]
fn each_module_is_told_from_its_shapes() {
    // With these sizes the matrices of one kind have the rows of another.
    let alike = [(Kind::Lstm, 3), (Kind::Gru, 4), (Kind::RnnTanh, 12), (Kind::GruResetFirst, 6)];
    for (kind, hidden) in alike.into_iter().chain(Kind::ALL.iter().map(|&kind| (kind, 3))) {
        let import = match kind {
            Kind::RnnTanh => length_first().nonlinearity(Nonlinearity::Tanh),
            Kind::RnnRelu => length_first().nonlinearity(Nonlinearity::Relu),
            _ => length_first(),
        };
        for direction in [Direction::Forward, Direction::Bidirectional] {
            let stack = Stack::new(kind, hidden, 11).input_width(4).direction(direction);
            let weights = weights(&stack, 1);
            assert_loads(
                save(&[("_orig_mod.module.", &weights)], Dtype::F32),
                import.clone(),
                &stack,
                &weights,
            );
        }
    }
}

#[test]
fn every_stack_that_wavefold_saves_opens_as_itself() {
    let directions =
        [Direction::Forward, Direction::Backward, Direction::Alternating, Direction::Bidirectional];
    let stacks = Kind::ALL.iter().flat_map(|&kind| directions.map(|it| Stack::new(kind, 4, 2).direction(it)));
    let others = [Stack::new(Kind::Slstm, 6, 2).heads(3), stack().ragged(), stack().resets()];
    for stack in stacks.chain(others) {
        let (weights, inputs) = (stack.random_weights(1).unwrap(), stack.random_inputs(2, 4, 0).unwrap());
        let import = Import::new().inputs_like(&inputs);
        assert_loads(written(&weights), import.clone(), &stack, &weights);
        // Collecting the arrays anew drops what the random ones recorded.
        let bare = weights.iter().map(|(name, array)| (name, array.clone())).collect();
        let file = written(&stack.model(&bare).unwrap().state_dict().unwrap());
        assert_loads(&file, import.clone(), &stack, &weights);
        let copies = [read_arrays(&file).unwrap(), Model::open(&file).unwrap().state_dict().unwrap()];
        copies.iter().for_each(|copy| assert_loads(written(copy), import.clone(), &stack, &weights));
    }
}

#[test]
fn what_was_given_once_is_recorded_and_cannot_be_contradicted() {
    let file = save(&[("rnn.", &weights(&Stack::new(Kind::RnnRelu, 4, 2), 1))], Dtype::F32);
    let given = Import::new().batch_first(true).nonlinearity(Nonlinearity::Relu);
    let (model, inputs) = (given.open(&file).unwrap(), wave(&[2, 5, 4]));
    let saved = written(&model.state_dict().unwrap());
    for import in [Import::new(), given] {
        assert_eq!(
            import.open(&saved).unwrap().interpret(&inputs).unwrap(),
            model.interpret(&inputs).unwrap()
        );
    }
    assert_refused(
        length_first().open(&saved),
        "length first was asked for, but the file records batch first",
    );
    assert_refused(Import::new().nonlinearity(Nonlinearity::Tanh).open(&saved), "the file records rnn-relu");

    // What was never said does not become a fact by being saved.
    let unsettled = Model::open(written(&Model::open(&file).unwrap().state_dict().unwrap())).unwrap();
    assert_refused(unsettled.interpret(&inputs), "--nonlinearity");
}

#[test]
fn metadata_that_does_not_fit_the_tensors_is_refused() {
    for (metadata, cause) in [
        (r#"{"cell": "gru"}"#, "records the cell gru, but its tensors are those of rnn-tanh"),
        (r#"{"cell": "mamba"}"#, "gives `cell` as `mamba`"),
        (r#"{"direction": "bidirectional"}"#, "has no `_reverse` tensors"),
        (r#"{"batch_first": "yes"}"#, "gives `batch_first` as `yes`"),
        ("[", "`wavefold` metadata is corrupt"),
    ] {
        let one = || TensorView::new(Dtype::F32, vec![1, 1], &[0; 4]).unwrap();
        let tensors = [("weight_ih_l0", one()), ("weight_hh_l0", one())];
        let (file, entries) = (NamedTempFile::new().unwrap(), [("wavefold".into(), metadata.into())]);
        fs::write(&file, safetensors::serialize(tensors, Some(entries.into())).unwrap()).unwrap();
        assert_refused(Model::open(&file), cause);
    }
}

#[test]
fn an_rnn_lists_its_inputs_but_does_not_run_without_its_activation() {
    let file = save(&[("", &weights(&Stack::new(Kind::RnnRelu, 4, 2), 1))], Dtype::F32);
    let model = length_first().open(file).unwrap();
    assert_eq!((model.name(), model.inputs().len()), ("rnn", 2));
    assert_refused(model.interpret(&wave(&[5, 2, 4])), "--nonlinearity");
    assert_refused(model.load(&Device::cpu(), &Options::new()), "--nonlinearity");
    assert_refused(model.inspect(Stage::Cuda, &Scenario::new()), "--nonlinearity");
}

#[test]
fn no_call_guesses_which_dimension_is_time() {
    let (weights, choices) = (weights(&stack(), 1), "`--batch-first` or `--length-first`");
    let (file, known) = (save(&[("", &weights)], Dtype::F32), stack().model(&weights).unwrap());
    let model = Model::open(&file).unwrap();
    let mut runner = model.load(&Device::cpu(), &Options::new()).unwrap();
    let gradient = model.gradient(&Gradient::of_outputs(["output"])).unwrap();
    for inputs in [[1, 20, 3], [20, 1, 3], [2, 2, 3], [0, 2, 3]].map(|shape| wave(&shape)) {
        assert_refused(model.interpret(&inputs), choices);
        assert_refused(runner.run(&inputs), choices);
        assert_refused(runner.stream(&inputs, &[]), choices);
        assert_refused(gradient.interpret(&inputs), choices);
    }

    // Neither one step of one row nor a sequence without a batch can be read in two ways.
    assert_eq!(model.interpret(&wave(&[1, 1, 3])).unwrap(), known.interpret(&wave(&[1, 1, 3])).unwrap());
    let alone = Import::new().inputs_like(&wave(&[7, 3])).open(&file).unwrap().interpret(&wave(&[7, 3]));
    assert_eq!(alone.unwrap()["output"].data(), known.interpret(&wave(&[7, 1, 3])).unwrap()["output"].data());
}

#[test]
fn the_rows_given_to_a_cell_could_be_a_batch_or_steps() {
    let weights = weights(&Stack::new(Kind::Gru, 4, 1), 1);
    let cell: Arrays = weights.iter().map(|(name, array)| (name.replace("_l0", ""), array.clone())).collect();
    for import in [Import::new(), length_first(), Import::new().batch_first(true)] {
        let model = import.inputs_like(&wave(&[1, 4])).open(save(&[("", &cell)], Dtype::F32)).unwrap();
        assert_eq!(model.interpret(&wave(&[1, 4])).unwrap()["output"].shape(), [1, 4]);
        assert_refused(model.interpret(&wave(&[3, 4])), "ambiguous: the rows of a cell's");
    }
}

#[test]
fn tensors_around_a_module_are_left_out_only_if_it_is_named() {
    let (weights, linear) = (weights(&stack(), 1), Arrays::from([("weight", Array::zeros([5, 5]))]));
    let from_pytorch = save(&[("first.", &linear), ("rnn.", &weights), ("last.", &linear)], Dtype::F32);
    // Only the metadata can tell that these are no parts of a module without a prefix.
    let mut unnamed = stack().model(&weights).unwrap().state_dict().unwrap();
    for name in ["first.weight", "last.weight"] {
        unnamed.insert(name, linear["weight"].clone());
    }
    for (file, name) in [(from_pytorch, "rnn"), (written(&unnamed), "")] {
        assert_refused(Model::open(&file), "not use `first.weight`, `last.weight`; export the model to ONNX");
        assert_loads(&file, length_first().module(name), &stack(), &weights);
    }
}

#[test]
fn a_modules_own_tensors_are_never_left_out() {
    for (prefix, extra) in [
        ("rnn.", "layernorm_i.weight"),
        ("rnn.", "weight_hh_l0_raw"),
        ("rnn.", "weight_hh_l00"),
        ("", "weight_ch_l1"),
        ("", "bias_c_l0"),
        ("", "ln.weight"),
        ("", "norms.0.weight"),
        ("", "peep"),
        ("", "inner.bias_ih"),
        ("cell_", "gamma"),
    ] {
        let mut weights = weights(&stack(), 1);
        weights.insert(extra, Array::zeros([5]));
        let import = Import::new().module(prefix.trim_end_matches('.'));
        let cause = format!("is no plain lstm, which would not use `{prefix}{extra}`");
        let file = save(&[(prefix, &weights)], Dtype::F32);
        assert_refused(import.open(&file), &cause);
        assert_refused(Model::open(&file), &cause);
    }

    let (weights, norm) = (weights(&stack(), 1), Arrays::from([("ln.weight", Array::zeros([5]))]));
    let file = save(&[("a.forth_", &weights), ("a.back_", &weights), ("b.", &norm)], Dtype::F32);
    assert_loads(file, length_first().module("a.forth_"), &stack(), &weights);
    let file = save(&[("a.forth_", &weights), ("a.", &norm)], Dtype::F32);
    assert_refused(Import::new().module("a.forth_").open(file), "which would not use `a.ln.weight`");
}

#[test]
fn a_cell_is_one_layer() {
    let stack = Stack::new(Kind::Gru, 4, 1);
    let weights = weights(&stack, 1);
    let mut cell: Arrays =
        weights.iter().map(|(name, array)| (name.replace("_l0", ""), array.clone())).collect();
    assert_loads(save(&[("cell_", &cell)], Dtype::F32), length_first(), &stack, &weights);
    cell.remove("weight_hh");
    assert_eq!(problem(Model::open(save(&[("a.", &cell)], Dtype::F32))), "tensor `a.weight_hh` is missing");
    let mixed = problem(Model::open(save(&[("", &cell), ("", &weights)], Dtype::F32)));
    assert!(mixed.contains("both a cell's"), "{mixed}");
}

#[test]
fn only_a_plain_rnn_takes_a_nonlinearity() {
    let (rnn, import) = (Stack::new(Kind::RnnRelu, 4, 2), length_first().nonlinearity(Nonlinearity::Relu));
    let (stored, inputs) = (weights(&rnn, 1), rnn.random_inputs(2, 3, 0).unwrap());
    let got = import.open(save(&[("", &stored)], Dtype::F32)).unwrap().interpret(&inputs).unwrap();
    assert_eq!(got, rnn.model(&stored).unwrap().interpret(&inputs).unwrap());
    assert!(
        problem(import.open(save(&[("", &weights(&stack(), 1))], Dtype::F32))).ends_with("this cell is lstm")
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
        "input [batch, length, 3]; h_0 [2, batch, 5] (optional); lengths [batch] i64; output [batch, length, 5]; \
         h_n [2, batch, 5]"
    );
    let example = Arrays::from([("input", Array::zeros([7, 3])), ("lengths", Array::zeros([]))]);
    assert_eq!(
        ports(Import::new().batch_first(true).inputs_like(&example)),
        "input [length, 3]; h_0 [2, 5] (optional); lengths [] i64; output [length, 5]; h_n [2, 5]"
    );
}

#[test]
fn a_call_unlike_the_example_is_told_of_inputs_like() {
    let file = save(&[("", &weights(&stack(), 1))], Dtype::F32);
    let (batched, alone) = (wave(&[4, 2, 3]), wave(&[4, 3]));
    let [ragged, reset] = [stack().ragged(), stack().resets()].map(|it| it.random_inputs(2, 4, 0).unwrap());
    for (example, call) in
        [(&Arrays::new(), &alone), (&alone, &batched), (&batched, &ragged), (&batched, &reset)]
    {
        let run = |example| length_first().inputs_like(example).open(&file).unwrap().interpret(call);
        assert_refused(run(example), "open it with this call's inputs as `inputs_like`");
        run(call).unwrap();
    }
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
    assert_loads(save(&[("", &stored)], Dtype::F32), length_first(), &stack(), &zeroed);
}

#[test]
fn one_of_several_modules_is_chosen_by_its_whole_prefix() {
    let (first, second) = (weights(&stack(), 1), weights(&stack(), 2));
    let file = save(&[("rnn.", &first), ("rnn2.", &second)], Dtype::F32);
    assert_loads(&file, length_first().module("rnn"), &stack(), &first);
    assert_loads(&file, length_first().module("rnn2"), &stack(), &second);
    let several = "the file holds several recurrent modules: `rnn`, `rnn2`; choose one with `--module`";
    assert_refused(Model::open(&file), several);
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
    let contents: [(&[u8], _); 9] = [
        (b"", "is empty"),
        (&whole[..20], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "torch.save"),
        (b"\x80\x02\x8a\x0a and so on", "not a checkpoint of `torch.save`"),
        (b"\x14\0\0\0ORTM and so on", "`.ort` format"),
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
