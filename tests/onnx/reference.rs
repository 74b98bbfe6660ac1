//! Graphs of every operator against ONNX Runtime's results, at fixed sizes and at run-time ones.

use std::path::PathBuf;

use wavefold::{Arrays, DType, Device, Model, Options, read_arrays};
use wavefold_runtime::cuda::compile;

use crate::common::both;
use crate::common::suites::hopper;
use crate::common::trial::Trial;

const GRAPHS: [&str; 16] = [
    "recurrent",
    "scan",
    "opset-8",
    "shapes",
    "windows",
    "phases",
    "heads",
    "functions",
    "algebra",
    "doubles",
    "loops",
    "scripted",
    "resampling",
    "fused",
    "quantised",
    "dequantised",
];
/// ONNX Runtime rounds the activations of this graph to bytes, and wavefold leaves them exact.
const DEQUANTISED: &str = "dequantised";

pub struct Fixture {
    pub path: PathBuf,
    pub inputs: Arrays,
    outputs: Arrays,
    graph: &'static str,
}

pub fn fixtures() -> impl Iterator<Item = Fixture> {
    let path =
        |name: String| PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/onnx/fixtures").join(name);
    GRAPHS.into_iter().flat_map(move |graph| {
        let arrays = read_arrays(path(format!("{graph}.safetensors"))).unwrap();
        [("", 0), ("", 1), ("-fixed", 0)].map(|(suffix, call)| {
            let [inputs, outputs] = ["in", "out"].map(|side| {
                let prefix = format!("{call}/{side}/");
                arrays
                    .iter()
                    .filter_map(|(name, array)| Some((name.strip_prefix(&prefix)?, array.clone())))
                    .collect()
            });
            Fixture { path: path(format!("{graph}{suffix}.onnx")), inputs, outputs, graph }
        })
    })
}

fn assert_agree(run: impl Fn(&Model, &Arrays) -> Arrays) {
    for Fixture { path, inputs, outputs, graph } in fixtures() {
        let got = run(&Model::open(&path).unwrap(), &inputs);
        assert_eq!(got.len(), outputs.len());
        for (name, want) in outputs.iter() {
            let tolerance = match want.dtype() {
                DType::F32 if graph == DEQUANTISED => 2e-2,
                DType::F32 => 2e-5,
                DType::F64 => 1e-12,
                _ => f64::MIN_POSITIVE,
            };
            assert!(
                got[name].dtype() == want.dtype() && got[name].relative_error(want) < tolerance,
                "{path:?}: `{name}` is {:?}, not {want:?}",
                got[name]
            );
        }
    }
}

#[test]
fn graphs_agree_with_onnx_runtime() {
    assert_agree(|model, inputs| both::run(model, inputs).unwrap());
}

#[test]
fn graphs_have_the_right_slopes() {
    // What is rounded to bytes has no slope.
    for Fixture { path, inputs, .. } in fixtures().filter(|fixture| fixture.graph != "quantised") {
        let trial = Trial::new(path.display().to_string(), (Model::open(&path).unwrap(), inputs));
        // Masks, positions and initial zeros must not be trained.
        let weights = trial.model.weights();
        assert!(weights.iter().all(|(name, _)| name.starts_with("w_")), "{trial}: {weights:?}");
        assert!(trial.check_slopes().unwrap_or_else(|problem| panic!("{trial}: {problem}")) > 0, "{trial}");
        let Trial { model, inputs, .. } = trial.gradient();
        both::run(&model, &inputs).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_graphs_agree_with_onnx_runtime() {
    let device = Device::cuda().unwrap();
    assert_agree(|model, inputs| model.load(&device, &Options::new()).unwrap().run(inputs).unwrap());
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_imported_graphs() {
    for Fixture { path, inputs, .. } in fixtures().step_by(3) {
        let plan =
            wavefold::internal::plan(&Model::open(&path).unwrap(), &Options::new(), &hopper(), &inputs);
        assert_eq!(
            compile(&plan.unwrap().cuda(), "sm_90a").err().map(|error| error.to_string()),
            None,
            "{path:?}"
        );
    }
}
