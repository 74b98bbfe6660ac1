//! What is refused, and in which words; and the ways in which a file may store its numbers.

use half::f16;
use wavefold::{Array, Arrays, Device, Import, Options};

use super::writer::*;
use crate::allocator::watched;
use crate::common::both;

#[track_caller]
fn assert_refused<T>(outcome: Result<T, String>, words: &str) {
    let problem = outcome.err().expect("it must be refused");
    assert!(problem.contains(words), "`{problem}` does not say `{words}`");
}

fn ones(shapes: &[(&str, &[usize])]) -> Arrays {
    shapes.iter().map(|&(name, shape)| (name, Array::from_fn(shape, |_| 1.0))).collect()
}

#[test]
fn unsupported_operators_are_all_listed_with_those_of_subgraphs() {
    let body = subgraph("body", &[node("b = Unique a", &[]), node("c = Tanh b", &[])]);
    let foreign = node("v = Attention x", &[field(7, "com.example")]);
    let graph = [
        input("x", "2"),
        node("y = NonZero x", &[]),
        node("z = Scan x", &[body]),
        foreign,
        node("w = NonZero x", &[]),
    ];
    assert_eq!(
        open(&graph).unwrap_err(),
        "unsupported ONNX operators: NonZero, Unique, com.example.Attention"
    );
}

#[test]
fn a_faulty_node_is_named() {
    let with = |line, attributes: &[Bytes]| {
        let named = [attributes, &[field(3, "odd")]].concat();
        open(&[
            input("x", "batch 4"),
            constant("w", &Array::zeros([3, 2])),
            integers("far", &[4]),
            node(line, &named),
            output("y"),
        ])
    };
    assert_eq!(
        with("y = MatMul x w", &[]).unwrap_err(),
        "MatMul node `odd`: [batch, 4] cannot be multiplied by [3, 2]"
    );
    assert_refused(with("y = Add x w", &[]), "[batch, 4] and [3, 2] do not broadcast");
    assert_refused(with("y = Gather x far", &[int("axis", 1)]), "index 4 is out of range");
    assert_refused(with("y = Softmax x", &[int("axis", 2)]), "axis 2 is out of range");
    assert_refused(with("y = Softmax x", &[text("axis", "last")]), "`axis` must be of type Int");
    assert_refused(with("y = Reshape w x", &[]), "depends on the values of the inputs");
    assert_refused(with("y = Tanh later", &[]), "`later` is neither");
    assert_refused(with("y = LSTM x w w", &[]), "`X` has shape [batch, 4]");
    assert_refused(with("y = Cast x", &[int("to", 8)]), "string");
    assert_refused(with("y = Add x far", &[]), "needs one element type, but has f32 and i64");
    assert_refused(with("y = BitwiseAnd x x", &[]), "`and` cannot take f32");
    assert_refused(with("y = BitwiseNot w", &[]), "`xor` cannot take f32");
    assert_refused(
        with("y = Einsum x", &[text("equation", "i->i")]),
        "does not name each axis of [batch, 4]",
    );
    assert_refused(with("y = Einsum x", &[text("equation", "ij->ik")]), "letters that its inputs have");
    assert_refused(with("y = Det w", &[]), "a dimension of 3 must be 2");
    assert_refused(with("y extra = Tanh x", &[]), "output `extra` is not supported");
}

#[test]
fn dimensions_that_the_graph_ties_together_are_checked_in_each_call() {
    let sum = open(&[input("a", "? 2"), input("b", "? ?"), node("y = Add a b", &[]), output("y")]).unwrap();
    assert_eq!(both::run(&sum, &ones(&[("a", &[3, 2]), ("b", &[3, 2])])).unwrap()["y"].data(), [2.0; 6]);
    assert_refused(both::run(&sum, &ones(&[("a", &[3, 2]), ("b", &[4, 2])])), "input `b` has shape [4, 2]");

    let halves = open(&[input("x", "time"), node("y _ = Split x", &[]), output("y")]).unwrap();
    assert_eq!(both::run(&halves, &ones(&[("x", &[6])])).unwrap()["y"].shape(), [3]);
    assert_refused(both::run(&halves, &ones(&[("x", &[5])])), "the Split node that makes `y` needs");
}

#[test]
fn a_squeeze_without_axes_removes_what_is_1_in_each_call() {
    let folder = tempfile::tempdir().unwrap();
    let graph = [input("x", "batch 1 time"), node("y = Squeeze x", &[]), output("y")];
    let general = open_in(folder.path(), &file(18, &graph)).unwrap();
    let single = ones(&[("x", &[1, 1, 3])]);
    let particular = Import::new().inputs_like(&single).open(folder.path().join("model.onnx")).unwrap();
    assert_eq!(particular.outputs()[0].to_string(), "y [time]");
    for model in [&general, &particular] {
        let mut runner = model.load(&Device::cpu(), &Options::new()).unwrap();
        for shape in [[1, 1, 3], [2, 1, 3], [1, 1, 5], [1, 1, 1], [4, 1, 1]] {
            let inputs = ones(&[("x", &shape)]);
            let outputs = runner.run(&inputs).unwrap();
            assert_eq!(outputs["y"].shape(), Vec::from_iter(shape.into_iter().filter(|&length| length > 1)));
            assert_eq!(outputs, model.interpret(&inputs).unwrap());
        }
        assert_eq!(runner.stream(&single, &[]).unwrap().output("y").unwrap().len(), 3);
    }
    // Translating the file again would bring back its own weights.
    let changed = general.with_weights(&Arrays::new()).unwrap();
    assert_refused(both::run(&changed, &single), "needs `batch` (1 here) to be at least 2");
}

#[test]
fn the_streams_of_a_squeezed_graph_share_its_weights() {
    let weight = Array::from_fn([300, 300], |at| (at as f32).sin());
    let nodes = [node("product = MatMul x w", &[]), node("y = Squeeze product", &[])].concat();
    let model = open(&[input("x", "batch 300"), constant("w", &weight), nodes, output("y")]).unwrap();
    let (runner, single) =
        (model.load(&Device::cpu(), &Options::new()).unwrap().into_shared(), ones(&[("x", &[1, 300])]));
    let largest_allocation = || watched(|| runner.stream(&single, &[]).unwrap()).1;
    assert!(largest_allocation() >= size_of_val(weight.data()));
    assert!(largest_allocation() < size_of_val(weight.data()) / 10);
}

#[test]
fn a_graph_that_needs_its_batch_squeezed_away_opens_with_a_batch_of_1() {
    let nodes = [node("rows = Squeeze x", &[]), node("y = Transpose rows", &[ints("perm", &[1, 0])])];
    let model = open(&[input("x", "batch time 3"), nodes.concat(), output("y")]).unwrap();
    assert_eq!(model.inputs()[0].to_string(), "x [1, time, 3]");
    for shape in [[1, 5, 3], [5, 1, 3]] {
        assert_eq!(both::run(&model, &ones(&[("x", &shape)])).unwrap()["y"].shape(), [3, 5]);
    }
}

#[test]
fn a_graph_that_needs_known_sizes_takes_those_of_an_example_call() {
    let folder = tempfile::tempdir().unwrap();
    let graph = [input("a", "?"), input("b", "?"), node("y = Add a b", &[]), output("y")];
    let (general, given) =
        (open_in(folder.path(), &file(18, &graph)).unwrap(), ones(&[("a", &[3]), ("b", &[1])]));
    assert_refused(both::run(&general, &given), "input `b` has shape [1]");
    let particular = Import::new().inputs_like(&given).open(folder.path().join("model.onnx")).unwrap();
    assert_eq!(both::run(&particular, &given).unwrap()["y"].data(), [2.0; 3]);
}

#[test]
fn a_wild_index_or_length_fails_the_call() {
    let weight = |name| constant(name, &Array::from_fn([1, 1, 1], |_| 0.5));
    let inputs =
        [input("x", "time batch 1"), typed_input("n", 6, "batch"), weight("w"), output("y")].concat();
    for (line, words) in [
        ("y = RNN x w w _ n", "sequence length is out of range"),
        ("y = Gather x n", "index is out of range"),
    ] {
        let model = open(&[inputs.clone(), node(line, &[])]).unwrap();
        let mut given = ones(&[("x", &[2, 1, 1]), ("n", &[1])]);
        assert!(both::run(&model, &given).is_ok());
        given.insert("n", Array::from_fn([1], |_| 3.0));
        assert_refused(both::run(&model, &given), words);
    }
}

#[test]
fn no_steps_keep_the_initial_state() {
    let weight = constant("w", &Array::from_fn([1, 1, 1], |_| 0.5));
    let graph = [
        input("x", "time 1 1"),
        input("h", "1 1 1"),
        weight,
        node("y end = RNN x w w _ _ h", &[]),
        output("y"),
        output("end"),
    ];
    let outputs = both::run(&open(&graph).unwrap(), &ones(&[("x", &[0, 1, 1]), ("h", &[1, 1, 1])])).unwrap();
    assert_eq!((outputs["y"].shape(), outputs["end"].data()), (&[0, 1, 1, 1][..], &[1.0][..]));
}

#[test]
fn every_way_to_store_a_number_reads_alike() {
    let half = f16::from_f32(-3.0);
    for (element, numbers) in [
        (1, field(4, (-3.0_f32).to_le_bytes())),
        (10, field(9, half.to_le_bytes())),
        (10, number(5, half.to_bits().into())),
        (16, field(9, half::bf16::from_f32(-3.0).to_le_bytes())),
        (11, field(9, (-3.0_f64).to_le_bytes())),
        (11, field(10, (-3.0_f64).to_le_bytes())),
        (3, field(9, (-3_i8).to_le_bytes())),
        (6, number(5, -3)),
        (7, field(9, (-3_i64).to_le_bytes())),
    ] {
        let graph = [
            typed_input("x", element, "1"),
            tensor("w", element, &[1], numbers),
            node("y = Add x w", &[]),
            output("y"),
        ];
        assert_eq!(both::run(&open(&graph).unwrap(), &ones(&[("x", &[1])])).unwrap()["y"].data(), [-2.0]);
    }
}

/// A file whose output `w` is two external floats.
fn external_pair(location: &str, offset: &str, length: &str) -> Bytes {
    let entries = [("location", location), ("offset", offset), ("length", length)];
    let entries = entries.map(|(key, value)| field(13, [field(1, key), field(2, value)].concat())).concat();
    file(18, &[tensor("w", 1, &[2], [entries, number(14, 1)].concat()), output("w")])
}

#[test]
fn external_data_comes_only_from_inside_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside.bin"));
    std::fs::create_dir_all(folder.join("weights")).unwrap();
    for path in [&folder.join("weights/all.bin"), &outside] {
        std::fs::write(path, [1.0_f32, 2.0, 3.0].map(f32::to_le_bytes).concat()).unwrap();
    }
    let with = |location: &str, offset: &str, length: &str| {
        open_in(&folder, &external_pair(location, offset, length))
    };
    assert_eq!(
        both::run(&with("./weights/all.bin", "4", "8").unwrap(), &Arrays::new()).unwrap()["w"].data(),
        [2.0, 3.0]
    );
    assert_refused(with("../outside.bin", "0", "8"), "outside the model's folder");
    assert_refused(with(outside.to_str().unwrap(), "0", "8"), "outside the model's folder");
    assert_refused(with("weights/all.bin", "8", "8"), "truncated");
    assert_refused(with("weights/all.bin", &u64::MAX.to_string(), "8"), "truncated");
    assert_refused(with("weights/all.bin", "-4", "8"), "offset is `-4`");
    assert_refused(with("weights/all.bin", "0", "12"), "needs 8 bytes");
    assert_refused(with("weights", "0", "8"), "not a plain file");
    assert_refused(with("absent.bin", "0", "8"), "cannot read its external data `absent.bin`");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link.bin")).unwrap();
        assert_refused(with("link.bin", "0", "8"), "outside the model's folder");
    }
}

#[test]
#[cfg(unix)]
fn a_linked_model_finds_its_data_in_the_folder_that_it_leads_to() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    let link = |name, target| std::os::unix::fs::symlink(path(target), path(name)).unwrap();
    let open = || Import::new().open(path("snapshot/model.onnx")).map_err(|error| error.to_string());
    let numbers = || both::run(&open().unwrap(), &Arrays::new()).unwrap()["w"].data().to_vec();
    for folder in ["blobs", "snapshot"] {
        std::fs::create_dir(path(folder)).unwrap();
    }
    std::fs::write(path("blobs/graph"), external_pair("data", "0", "8")).unwrap();
    for (name, value) in [("blobs/data", 1.0_f32), ("blobs/other", 2.0), ("outside", 3.0)] {
        std::fs::write(path(name), value.to_le_bytes().repeat(2)).unwrap();
    }
    link("snapshot/model.onnx", "blobs/graph");
    assert_eq!(numbers(), [1.0; 2]);
    link("snapshot/data", "blobs/other");
    assert_eq!(numbers(), [2.0; 2]);
    std::fs::remove_file(path("snapshot/data")).unwrap();
    link("snapshot/data", "outside");
    assert_refused(open(), "outside the model's folder");
}

#[test]
fn the_command_line_does_not_write_over_external_data() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("model"), external_pair("data", "0", "8")).unwrap();
    std::fs::write(path("data"), [0; 8]).unwrap();
    wavefold::write_arrays(path("inputs"), &Arrays::new()).unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_wavefold"));
    command.args("run model --inputs inputs --output data --device cpu".split(' ')).current_dir(&folder);
    assert!(String::from_utf8(command.output().unwrap().stderr).unwrap().contains("would be overwritten"));
    assert_eq!(std::fs::read(path("data")).unwrap(), [0; 8]);
}

#[test]
fn the_command_line_runs_a_graph_without_inputs() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("model"), external_pair("data", "0", "8")).unwrap();
    std::fs::write(path("data"), [1_f32, 2.0].map(f32::to_le_bytes).as_flattened()).unwrap();
    let run = |flags: &str| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_wavefold"));
        command.args(format!("run model --output y.npy {flags}").split(' ')).current_dir(&folder);
        String::from_utf8(command.output().unwrap().stderr).unwrap()
    };
    assert!(run("--length-first").contains("applies only to state dicts"));
    assert_eq!(run("--device cpu"), "");
    assert_eq!(wavefold::read_array(path("y.npy")).unwrap().data(), [1.0, 2.0]);
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let (folder, whole) =
        (tempfile::tempdir().unwrap(), file(18, &[input("x", "2"), node("y = Tanh x", &[]), output("y")]));
    assert!(open_in(folder.path(), &whole).is_ok());
    assert!((0..whole.len()).all(|length| open_in(folder.path(), &whole[..length]).is_err()));
    assert_refused(open_in(folder.path(), &whole[..whole.len() / 2]), "truncated");
    assert_refused(open_in(folder.path(), &file(6, &[output("y")])), "opset 6 is too old");
}

#[test]
fn what_is_beyond_a_limit_is_refused_before_it_is_made() {
    assert_refused(open(&[tensor("w", 1, &[1 << 20, 1 << 20], Vec::new())]), "limit of 2^30 numbers");
    assert_refused(open(&[tensor("w", 1, &[1 << 29], Vec::new())]), "but it holds 0");
    assert_refused(open(&[input("x", &"1 ".repeat(17)), output("x")]), "beyond the limit");
    assert_refused(
        open(&[integers("n", &[1 << 40]), node("y = ConstantOfShape n", &[])]),
        "limit of 2^32 numbers",
    );
    assert_refused(open(&vec![node("x = Identity x", &[]); 10_001]), "limit of 10000 nodes");
    assert_refused(open(&vec![field(1, []); (1 << 21) + 1]), "fields");
    let doubling = [
        vec![constant("w", &Array::from_fn([2], |at| at as f32))],
        vec![node("w = Concat w w", &[int("axis", 0)]); 60],
    ];
    assert_refused(open(&doubling.concat()), "folding its constants is beyond");
    let nested = (0..50).fold(Vec::new(), |inner, _| node("y = If x", &[subgraph("then_branch", &[inner])]));
    assert_refused(open(&[nested]), "nested beyond the limit of 8");
}

#[test]
fn an_input_shorter_than_a_window_is_refused() {
    let pool = node("y = MaxPool x", &[ints("kernel_shape", &[4]), ints("strides", &[4])]);
    for windows in [node("y = Conv x w", &[]), pool] {
        let graph = [input("x", "1 2 time"), constant("w", &Array::zeros([3, 2, 4])), windows, output("y")];
        let mut runner = open(&graph).unwrap().load(&Device::cpu(), &Options::new()).unwrap();
        let mut run = |time| runner.run(&ones(&[("x", &[1, 2, time])])).map_err(|error| error.to_string());
        assert_eq!(run(4).unwrap()["y"].shape()[2], 1);
        assert_refused(run(3), "time");
    }
}

#[test]
fn the_cpus_profile_names_the_nodes() {
    let model = open(&[
        input("x", "1 2 time"),
        constant("w", &Array::zeros([3, 2, 4])),
        node("h = Conv x w", &[field(3, "stem")]),
        node("y = MaxPool h", &[field(3, "shrink"), ints("kernel_shape", &[2])]),
        output("y"),
    ]);
    let mut runner = model.unwrap().load(&Device::cpu(), &Options::new()).unwrap();
    let parts = runner.profile(&ones(&[("x", &[1, 2, 500])])).unwrap().kernels;
    let is_listed =
        |words: [&str; 2]| parts.iter().any(|part| words.iter().all(|word| part.name.contains(word)));
    assert!(is_listed(["products of", "stem"]) && is_listed(["MaxPool", "shrink"]), "{parts:?}");
}

#[test]
fn space_to_depth_follows_its_mode() {
    let with = |mode| {
        let moved = node("y = SpaceToDepth x", &[int("blocksize", 2), text("mode", mode)]);
        open(&[input("x", "1 2 2 2"), moved, output("y")])
    };
    let inputs = Arrays::from([("x", Array::from_fn([1, 2, 2, 2], |at| at as f32))]);
    for (mode, order) in [("DCR", [0_u8, 4, 1, 5, 2, 6, 3, 7]), ("CRD", [0, 1, 2, 3, 4, 5, 6, 7])] {
        let mut runner = with(mode).unwrap().load(&Device::cpu(), &Options::new()).unwrap();
        assert_eq!(runner.run(&inputs).unwrap()["y"].data(), order.map(f32::from));
    }
    assert_refused(with("RDC"), "its `mode` of `RDC` is unknown");
}
