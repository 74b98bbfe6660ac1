//! The command line, with no GPU in sight.

use std::fs;
use std::io::Write;
use std::process::{Command, Output};

use tempfile::TempDir;
use wavefold::models::{Kind, Stack};
use wavefold::{Array, Arrays, Precision, read_array, read_arrays, write_arrays};

/// A folder with the files `model` and `inputs`, and what the model should make of the inputs.
struct Project {
    folder: TempDir,
    expected: Arrays,
}

impl Project {
    fn new() -> Self {
        let (folder, stack) = (tempfile::tempdir().unwrap(), Stack::new(Kind::Lstm, 10, 2).input_width(3));
        let (weights, inputs) = (stack.random_weights(1).unwrap(), stack.random_inputs(2, 6, 2).unwrap());
        write_arrays(folder.path().join("model"), &weights).unwrap();
        write_arrays(folder.path().join("inputs"), &inputs).unwrap();
        Self { folder, expected: stack.model(&weights).unwrap().interpret(&inputs).unwrap() }
    }

    /// Saves these arrays as PyTorch would, without metadata.
    fn save_bare(&self, name: &str, arrays: &Arrays) {
        let bare = arrays.iter().map(|(name, array)| (name, array.clone())).collect();
        write_arrays(self.folder.path().join(name), &bare).unwrap();
    }

    fn read(&self, name: &str) -> Arrays {
        read_arrays(self.folder.path().join(name)).unwrap()
    }

    fn command(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_wavefold"));
        command.args(arguments.split(' ')).current_dir(&self.folder).env("CUDA_VISIBLE_DEVICES", "");
        command.output().unwrap()
    }

    /// The standard output and error of a command that must succeed.
    #[track_caller]
    fn succeed(&self, arguments: &str) -> (String, String) {
        let Output { status, stdout, stderr } = self.command(arguments);
        let (stdout, stderr) = (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
        assert!(status.success(), "{stderr}");
        (stdout, stderr)
    }

    /// Checks that a command fails, names the cause, and prints and leaves nothing else.
    #[track_caller]
    fn refuse(&self, arguments: &str, cause: &str) {
        let files = || fs::read_dir(&self.folder).unwrap().count();
        let before = files();
        let Output { status, stdout, stderr } = self.command(arguments);
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)) && stderr.contains(cause), "{status}: {stderr}");
        assert!(stdout.is_empty());
        assert_eq!(files(), before);
    }

    #[track_caller]
    fn assert_output_is_right(&self) {
        let outputs = read_arrays(self.folder.path().join("out")).unwrap();
        assert!(outputs.relative_error(&self.expected) <= Precision::F32.tolerance());
    }
}

#[test]
fn run_writes_the_outputs_and_prints_nothing() {
    let project = Project::new();
    assert_eq!(project.succeed("run model --inputs inputs --output out --device cpu"), Default::default());
    project.assert_output_is_right();
}

#[test]
fn run_takes_a_cards_number_and_has_nothing_to_tune_on_the_cpu() {
    let project = Project::new();
    project.refuse("run model --inputs inputs --output out --device cuda:first", "cuda:N");
    project.refuse("run model --inputs inputs --output out --device cuda:1", "driver");
    let (_, notes) = project.succeed("run model --inputs inputs --output out --device cpu --tune");
    assert!(notes.contains("only one way"), "{notes}");
    project.assert_output_is_right();
}

#[test]
fn run_takes_a_number_of_threads() {
    let project = Project::new();
    project.refuse("run model --inputs inputs --output out --threads many", "--threads");
    project.succeed("run model --inputs inputs --output out --device cpu --threads 3");
    project.assert_output_is_right();
}

#[test]
fn run_says_when_it_falls_back_to_the_cpu_and_f32() {
    let project = Project::new();
    let (_, notes) = project.succeed("run model --inputs inputs --output out --precision f16");
    assert!(notes.contains("running on the CPU, because") && notes.contains("in f32, not f16"), "{notes}");
    project.assert_output_is_right();
}

#[test]
fn run_names_the_cause_of_a_failure() {
    let project = Project::new();
    let wide = Arrays::from([("input", Array::zeros([6, 2, 4]))]);
    write_arrays(project.folder.path().join("wide"), &wide).unwrap();
    project.refuse("run model --inputs wide --output out", "the model takes [length, batch, 3]");
    project.refuse("run absent --inputs inputs --output out", "absent: cannot read it");
    project.refuse("run inputs --inputs inputs --output out", "found no recurrent module");
    project.refuse("run model --inputs inputs --output out --module rnn", "no recurrent module `rnn`");
    project.refuse("run model --inputs inputs --output absent/out", "cannot write it");
    project.refuse("run model --inputs inputs --output out --precision f8", "f32, tf32, f16, bf16");
    project.refuse("run model --inputs inputs --output out --device cuda", "driver");
}

#[test]
fn run_takes_and_gives_single_arrays() {
    let project = Project::new();
    let path = |name: &str| project.folder.path().join(name);
    let mut inputs = read_arrays(path("inputs")).unwrap();
    write_arrays(path("x.npy"), &Arrays::from([("x", inputs.remove("input").unwrap())])).unwrap();
    write_arrays(path("state.npz"), &inputs).unwrap();
    project.succeed("run model --input input=x.npy --inputs state.npz --output out --output h_n=lr=1.npy");
    project.assert_output_is_right();
    assert_eq!(read_array(path("lr=1.npy")).unwrap(), read_arrays(path("out")).unwrap()["h_n"]);
    project.succeed("run model --input input=x.npy --input h_0=state.npz --input c_0=inputs --output out");
    project.assert_output_is_right();

    project.refuse("run model --output new", "give it with `--input input=FILE`");
    project.refuse("run model --inputs x.npy --output new", "use `--input NAME=x.npy`");
    project.refuse("run model --input x.npy --output new", "expected a name");
    project.refuse("run model --inputs inputs --input input=x.npy --output new", "`input` is given twice");
    project.refuse("run model --input input=state.npz --output new", "or one named `input`, but it holds");
    project.refuse("run model --inputs inputs --output new.npy", "choose with `--output NAME=FILE`");
    project.refuse("run model --inputs inputs --output new --output h_n=absent/h.npy", "cannot write it");
    project.refuse("run model --inputs inputs --output ./model", "would be overwritten");
}

#[test]
fn run_says_how_to_leave_out_an_unrelated_array() {
    let project = Project::new();
    let path = |name: &str| project.folder.path().join(name);
    let mut inputs = project.read("inputs");
    inputs.insert("note", Array::zeros([1]));
    write_arrays(path("numbers.npz"), &inputs).unwrap();

    let mut archive = zip::ZipWriter::new(fs::File::create(path("text.npz")).unwrap());
    let header = b"{'descr': '<U1', 'fortran_order': False, 'shape': (), }\n";
    archive.start_file("note.npy", zip::write::SimpleFileOptions::default()).unwrap();
    archive
        .write_all(&[b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header, b"a\0\0\0"].concat())
        .unwrap();
    archive.finish().unwrap();
    let time = 1_800_000_000_i64.to_le_bytes();
    let time = safetensors::tensor::TensorView::new(safetensors::Dtype::I64, vec![], &time).unwrap();
    fs::write(path("time"), safetensors::serialize([("note", time)], None).unwrap()).unwrap();

    for file in ["numbers.npz", "text.npz", "time"] {
        for words in ["`note`", "give each input with `--input NAME=FILE`"] {
            project.refuse(&format!("run model --inputs {file} --output out"), words);
        }
    }
}

#[test]
fn run_says_when_it_does_what_was_probably_not_meant() {
    let project = Project::new();
    let notes = |flags: &str| project.succeed(&format!("run model --inputs inputs --device cpu {flags}")).1;
    assert!(notes("--output y=out.npz").contains("no output `y`, only `output`, `h_n`, `c_n`"));
    for mistyped in ["hn=e.npy", "hn=./e.npz"] {
        let command = format!("run model --inputs inputs --output output=d.npy --output {mistyped}");
        project.refuse(&command, "the model has no output `hn`, only `output`, `h_n`, `c_n`");
    }
    assert!(notes("--output out.bin").contains("written as safetensors"));
    project.refuse("run model --inputs inputs --output new --output out.CSV", "does not write .csv files");
    assert_eq!(notes("--output ./lr=1.NPZ --output h_n=lr=2.npy"), "");
    project.refuse("run model --inputs inputs --output h_n=", "names no file");
}

#[test]
fn run_leaves_out_tensors_only_if_the_module_is_named() {
    let project = Project::new();
    let mut weights = project.read("model");
    weights.insert("head.weight", Array::zeros([2, 10]));
    write_arrays(project.folder.path().join("model"), &weights).unwrap();
    project.refuse(
        "run model --inputs inputs --output out",
        "would not use `head.weight`; export the model to ONNX",
    );
    project.succeed("run model --inputs inputs --output out --module=");
    project.assert_output_is_right();
}

#[test]
fn run_asks_for_what_a_state_dict_does_not_record() {
    let project = Project::new();
    let run = |model: &str| format!("run {model} --inputs inputs --output out");
    project.save_bare("bare", &project.read("model"));
    project.refuse(&run("bare"), "`--batch-first` or `--length-first`");
    project.refuse(&run("bare --batch-first --length-first"), "cannot be used with");
    project.refuse(&run("model --batch-first"), "the file records length first");
    project.succeed(&run("bare --length-first"));
    project.assert_output_is_right();

    let rnn = Stack::new(Kind::RnnRelu, 4, 1);
    let (weights, inputs) = (rnn.random_weights(1).unwrap(), rnn.random_inputs(2, 3, 2).unwrap());
    project.save_bare("rnn", &weights);
    project.save_bare("inputs", &inputs);
    project.refuse(&run("rnn --length-first"), "--nonlinearity");
    project.succeed(&run("rnn --length-first --nonlinearity relu"));
    assert!(
        project.read("out").relative_error(&rnn.model(&weights).unwrap().interpret(&inputs).unwrap()) < 1e-5
    );

    let (listing, _) = project.succeed("inspect rnn");
    assert!(
        ["inputs\n", "--nonlinearity", "--length-first"].iter().all(|part| listing.contains(part)),
        "{listing}"
    );
    project.succeed("inspect bare --stage plan");
}

#[test]
#[cfg(unix)]
fn run_writes_each_format_through_a_pipe() {
    let project = Project::new();
    for name in ["pipe.npz", "pipe.safetensors"] {
        std::os::unix::fs::symlink("/dev/stdout", project.folder.path().join(name)).unwrap();
        let piped =
            project.command(&format!("run model --inputs inputs --device cpu --output {name}")).stdout;
        fs::write(project.folder.path().join("out"), piped).unwrap();
        project.assert_output_is_right();
    }
}

#[test]
fn run_replaces_only_a_file_that_it_may_write() {
    let project = Project::new();
    let path = project.folder.path().join("out");
    fs::write(&path, "kept").unwrap();
    let mut permissions = fs::metadata(&path).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&path, permissions).unwrap();
    // Root may write any file.
    let may_write = fs::File::options().write(true).open(&path).is_ok();
    assert_eq!(project.command("run model --inputs inputs --output out").status.success(), may_write);
    assert_eq!(fs::read(&path).unwrap() != b"kept", may_write);
}

#[test]
fn run_refuses_a_length_that_is_not_one() {
    let project = Project::new();
    let (wild, misfit) = ("a length is out of range", "input `lengths` takes i64");
    for (length, cause) in
        [(-1.0, wild), (7.0, wild), (2.5, misfit), (f32::NAN, misfit), (f32::INFINITY, misfit)]
    {
        let lengths = Arrays::from([("lengths", Array::new([2], [3.0, length]).unwrap())]);
        write_arrays(project.folder.path().join("lengths"), &lengths).unwrap();
        project.refuse("run model --inputs inputs --input lengths=lengths --output out", cause);
    }
}

#[test]
fn inspect_lists_the_ports_and_takes_sizes_from_inputs() {
    let project = Project::new();
    project.save_bare("bare", &project.read("model"));
    assert!(project.succeed("inspect bare --batch-first").0.contains("inputs\n  input [batch, length, 3]\n"));
    let (overview, _) = project.succeed("inspect gru --shape 8,128,30,2");
    assert!(overview.contains("length = 30, batch = 8:\nA call takes 1 launch.\n"), "{overview}");
    assert!(overview.contains(") runs resident"), "{overview}");
    assert!(project.succeed("inspect model --stage plan --inputs inputs").0.contains("batch = 2"));
    assert!(
        project.succeed("inspect model --stage plan --inputs inputs --size batch=9").0.contains("batch = 9")
    );
    project.refuse("inspect model --stage plan --size rows=9", "unknown size `rows`");
    project.refuse("inspect gru --batch-first", "apply only to state dicts");
}

#[test]
fn profile_writes_a_page() {
    let project = Project::new();
    project.succeed("profile model --inputs inputs --threads 3 --html page");
    let page = fs::read_to_string(project.folder.path().join("page")).unwrap();
    for part in
        ["<th>2 threads</th>", "3 threads (profiled)", "Of the roofline", "7 hyperplanes", "__global__"]
    {
        assert!(page.contains(part), "{part}");
    }
    project.refuse("profile model --inputs inputs --html absent/page", "cannot write it");
}

#[test]
fn the_doctor_reports_on_each_part() {
    let (report, _) = Project::new().succeed("doctor");
    for part in
        ["CPU     ok", "\ndriver  ", "\nNVRTC   ", "\ncuDNN   ", "\ncache   ", "Models run on the CPU"]
    {
        assert!(report.contains(part), "{report}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_is_found_by_the_doctor() {
    let (report, _) = Project::new().succeed("doctor");
    assert!(
        report.lines().any(|line| line.starts_with("NVRTC   ok") && line.contains("/libnvrtc.so")),
        "{report}"
    );
}

#[test]
fn inspect_prints_each_stage_of_a_file_or_a_library_cell() {
    let project = Project::new();
    let stages = [
        ("program", "scan"),
        ("nests", "matmul"),
        ("schedule", "wavefront"),
        ("plan", "sm_90a"),
        ("cuda", "__global__"),
    ];
    for model in ["model", "gru"] {
        for (stage, word) in stages {
            let (text, _) = project.succeed(&format!("inspect {model} --stage {stage}"));
            assert!(text.contains(word), "the {stage} of {model} lacks `{word}`:\n{text}");
        }
    }
}

#[test]
fn inspect_draws_the_stages_that_have_a_picture() {
    let project = Project::new();
    assert!(project.succeed("inspect model --stage schedule --format svg").0.starts_with("<svg"));
    assert!(project.succeed("inspect gru --stage nests --format dot").0.starts_with("digraph"));
    project.refuse("inspect gru --stage plan --format svg", "the stage `plan` cannot be drawn as svg");
    project.refuse("inspect gru --stage nests --format png", "text, svg, dot");
}

#[test]
fn inspect_follows_the_flags() {
    let project = Project::new();
    let plan =
        |flags: &str| project.succeed(&format!("inspect lstm --stage plan --shape 24,256,9,2 {flags}")).0;
    let text = plan("--arch sm_80 --precision bf16");
    assert!(text.contains("bf16 for sm_80") && text.contains("batch = 24"), "{text}");
    assert_ne!(plan("--strategy resident"), plan("--strategy stepped"));
    assert_ne!(plan("--strategy resident"), plan("--strategy resident --no-clusters"));
}

#[test]
fn inspect_names_the_cause_of_a_failure() {
    let project = Project::new();
    project.refuse("inspect lsmt --stage plan", "neither a file nor a library cell (lstm, ");
    project.refuse("inspect lstm --stage plan --arch sm_75", "unknown architecture `sm_75`");
    project.refuse("inspect lstm --stage plan --shape 1,2,3", "four numbers above 0");
    project.refuse("inspect lstm --stage plan --shape 1,1,1,5000", "the depth must be from 1 to 1024");
    project.refuse("inspect model --stage plan --shape 1,64,5,2", "the file's are 10 and 2");
}

#[test]
fn profile_prints_a_table_or_json() {
    let project = Project::new();
    let (table, _) = project.succeed("profile model --inputs inputs");
    assert!(table.starts_with("CPU, f32: ") && table.contains("memory: weights"), "{table}");

    let (json, _) = project.succeed("profile model --inputs inputs --json");
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    for key in ["median_ms", "compile_ms", "peak_bytes"] {
        assert!(json[key].as_f64().unwrap() > 0.0, "{key} in {json}");
    }
    assert_eq!(json["launches"], 0);
}
