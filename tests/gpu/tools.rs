//! The command line on a GPU, and what happens when the GPU's memory or the kernel cache fails.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Device, Error, Options, Precision, Strategy, read_arrays, write_arrays};
use wavefold_runtime::cuda::Gpu;

use super::harness::alone;

/// Saves a stack as `model` and a call as `inputs`, and gives what it should return.
fn save(folder: &Path, stack: &Stack) -> Arrays {
    let (weights, inputs) = (stack.random_weights(1).unwrap(), stack.random_inputs(8, 20, 2).unwrap());
    write_arrays(folder.join("model"), &weights).unwrap();
    write_arrays(folder.join("inputs"), &inputs).unwrap();
    stack.model(&weights).unwrap().interpret(&inputs).unwrap()
}

fn start(folder: &Path, arguments: &str, cache: &str) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wavefold"));
    command.args(arguments.split(' ')).current_dir(folder).env("WAVEFOLD_CACHE_DIR", cache);
    command.stdout(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tools_running_out_of_memory_says_how_much_and_leaves_the_device_usable() {
    let _alone = alone();
    let stack = Stack::new(Kind::Lstm, 64, 2).input_width(1);
    let (model, device) = (stack.model(&stack.random_weights(1).unwrap()).unwrap(), Device::cuda().unwrap());
    let small = stack.random_inputs(8, 10, 2).unwrap();
    // The output takes 64 times as much as the input, and more than the GPU has.
    let (_, total) = Gpu::open(0).unwrap().room().unwrap();
    let length = total / (8 * 64 * 4) + 1;
    let huge = Arrays::from([("input", Array::zeros([length, 8, 1]))]);
    for strategy in [Strategy::Resident, Strategy::Stepped] {
        let mut runner = model.load(&device, &Options::new().strategy(strategy)).unwrap();
        let before = runner.run(&small).unwrap();
        let Err(Error::OutOfMemory { problem: message, .. }) = runner.run(&huge) else {
            panic!("it is not out of memory")
        };
        let needed = format!("no room for {} more bytes", length * 8 * 64 * 4);
        assert!(message.contains(&needed) && message.contains("are free"), "{message}");
        assert_eq!(runner.run(&small).unwrap(), before);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tools_a_raced_damaged_or_unwritable_cache_changes_no_result() {
    let _alone = alone();
    let folder = tempfile::tempdir().unwrap();
    let (folder, wanted) = (folder.path(), save(folder.path(), &Stack::new(Kind::Gru, 32, 2)));
    let run = |output: &str, cache| {
        start(folder, &format!("run model --inputs inputs --output {output} --device cuda"), cache)
    };
    ["a", "b", "c"].map(|output| run(output, "cache")).into_iter().for_each(|child| _ = finish(child));
    let entries: Vec<_> = fs::read_dir(folder.join("cache/kernels")).unwrap().flatten().collect();
    assert!(!entries.is_empty());
    for entry in entries {
        let mut bytes = fs::read(entry.path()).unwrap();
        bytes.iter_mut().skip(100).for_each(|byte| *byte ^= 1);
        fs::write(entry.path(), bytes).unwrap();
    }
    // Not even root can make a folder inside a file.
    [run("d", "cache"), run("e", "model")].into_iter().for_each(|child| _ = finish(child));
    let first = read_arrays(folder.join("a")).unwrap();
    assert!(first.relative_error(&wanted) <= Precision::F32.tolerance());
    for output in ["b", "c", "d", "e"] {
        assert_eq!(read_arrays(folder.join(output)).unwrap(), first, "{output}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tools_the_doctor_runs_a_model() {
    let _alone = alone();
    let report = finish(start(Path::new("."), "doctor", ""));
    assert!(report.contains("GPU 0   ok") && report.contains("gave the right result"), "{report}");
}

#[test]
#[ignore = "needs a GPU, cuBLAS and cuDNN"]
fn gpu_tools_the_page_times_every_strategy_and_cudnn() {
    let _alone = alone();
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), &Stack::new(Kind::Gru, 32, 1).direction(Direction::Bidirectional));
    finish(start(folder.path(), "profile model --inputs inputs --device cuda --html page", ""));
    let page = fs::read_to_string(folder.path().join("page")).unwrap();
    let rows: Vec<_> = page.lines().filter(|line| line.contains("<tr class=")).collect();
    assert!(rows.len() > Strategy::ALL.len() && page.contains("Of the roofline"), "{rows:#?}");
    for row in rows {
        let difference =
            row.split("<td>").last().and_then(|cell| cell.split('<').next()?.parse::<f64>().ok());
        assert!(difference.is_some_and(|difference| difference < 1e-4), "{row}");
    }
}
