//! Gradients on the GPU against cuDNN's.

use wavefold::internal::Job;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Gradient, Strategy};
use wavefold_runtime::cuda::Gpu;
use wavefold_runtime::cudnn::Cudnn;

use super::harness::{Loaded, check_on_gpu, scaled};
use crate::common::failures::Outcome;
use crate::common::trial::Trial;

const BATCH: usize = 11;
const HIDDEN: usize = 48;
const LENGTH: usize = 19;
const TOLERANCE: f64 = 1e-4;

/// The gradient of all outputs with respect to the weights, the input and the initial state.
fn training(name: &str, stack: &Stack) -> Trial {
    let Trial { model, mut inputs, .. } = Trial::of_stack(stack, BATCH, LENGTH);
    if inputs.get("lengths").is_some() {
        // cuDNN takes no empty rows.
        inputs.insert("lengths", Array::from_fn([BATCH], |row| (LENGTH - row * 7 % LENGTH) as f32));
    }
    let outputs = model.interpret(&inputs).unwrap();
    let starts = ["input", "h_0", "c_0"].into_iter().filter(|name| inputs.get(name).is_some());
    let gradient = Gradient::of_outputs(outputs.iter().map(|(name, _)| name)).inputs(starts);
    for (seed, (name, output)) in outputs.iter().enumerate() {
        let cotangent = Array::from_fn(output.shape(), |index| ((index * index + seed) as f64).sin() as f32);
        inputs.insert(format!("{name}.grad"), cotangent);
    }
    Trial::new(format!("{name} {}", model.name()), (model.gradient(&gradient).unwrap(), inputs))
}

fn matches_cudnn_and_repeats(trial: &Trial) -> Outcome {
    let Trial { model, inputs, precision, .. } = trial;
    let job = Job { weights: model.state_dict()?, inputs: inputs.clone(), precision: *precision };
    let rnn = job.load(&Cudnn::new(&Gpu::open(0)?)?, job.methods()[0])?.ok_or("cuDNN refused it")?;
    let theirs = job.download(&rnn)?;

    let mut loaded = Loaded::new(trial)?;
    let ours = loaded.run(inputs)?;
    let of_weights = model.to_state_dict(&ours)?;
    let errors = theirs.iter().map(|(name, wanted)| {
        (
            name,
            of_weights.get(name).or(ours.get(name)).map_or(f64::INFINITY, |got| got.relative_error(wanted)),
        )
    });
    let wrong: Vec<_> = errors
        .filter(|&(_, error)| error > TOLERANCE)
        .map(|(name, error)| format!("`{name}` {error:.1e}"))
        .collect();
    if !wrong.is_empty() {
        return Err(format!("the errors against cuDNN are {}", wrong.join(", ")).into());
    }
    assert_eq!(theirs.len(), ours.len() - model.weights().len() + of_weights.len());

    // Alternating two calls exposes a sum that goes on from the call before.
    let other = scaled(inputs, "output.grad", -0.5);
    let calls = [(loaded.device.upload(inputs)?, ours), (loaded.device.upload(&other)?, loaded.run(&other)?)];
    loaded.repeats(&calls, |count| count < 10)
}

#[test]
#[ignore = "needs a GPU, cuBLAS and cuDNN"]
fn gpu_training_gradients_match_cudnn_and_repeat_exactly() {
    let trials = [Kind::Lstm, Kind::Gru].into_iter().flat_map(|kind| {
        let stack = Stack::new(kind, HIDDEN, 2);
        let bidirectional = stack.clone().direction(Direction::Bidirectional);
        [
            training("uniform", &stack),
            training("narrow-input", &stack.input_width(20)),
            training("bidirectional", &bidirectional),
            training("ragged bidirectional", &bidirectional.ragged()),
        ]
    });
    let trials =
        trials.flat_map(|trial| [Strategy::Auto, Strategy::Stepped].map(|strategy| trial.strategy(strategy)));
    check_on_gpu(trials, matches_cudnn_and_repeats);
}
