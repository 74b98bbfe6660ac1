//! cuDNN's place in the contest, for a state dict that it can run.

use std::time::Duration;

use wavefold_runtime::cuda::Gpu;
use wavefold_runtime::cudnn::Cudnn;

use super::Subject;
use super::contest::{Entrant, Side, Timing};
use crate::import::StateDict;
use crate::models::{Kind, Layout};
use crate::peer::{Candidate, Job, Rules};
use crate::{Array, Arrays, Precision};

const RULES: Rules = Rules { calls: 1, budget: Duration::from_secs(1) };

/// Its fastest method and its usual one, or the reason why it has no time.
pub(super) fn entrants(
    gpu: &Gpu,
    subject: &Subject,
    dict: Option<StateDict>,
    outputs: &Arrays,
) -> Vec<Entrant> {
    let timed = dict
        .ok_or_else(|| "it is compared only on state dicts that PyTorch could run".to_owned())
        .and_then(|dict| {
            let wanted = time_first(outputs, dict.stack.layout);
            let job = job(dict, subject.inputs, &wanted, subject.options.precision)?;
            let cudnn = Cudnn::new(gpu).map_err(|error| error.to_string())?;
            let peer = job.time(&cudnn, subject.model.name(), RULES).map_err(|error| error.to_string())?;
            Ok((peer.outputs.relative_error(&wanted), peer))
        });
    let (difference, peer) = match timed {
        Ok(timed) => timed,
        Err(reason) => return vec![Entrant { name: "cuDNN".into(), side: Side::Peer, timing: Err(reason) }],
    };
    let enter = |it: Candidate, remark| Entrant {
        name: format!("cuDNN {}{remark}", it.name()),
        side: Side::Peer,
        timing: Ok(Timing { ms: it.ms, difference }),
    };
    let best = peer.ranking[0];
    let usual = peer.usual(subject.options.precision).filter(|usual| usual.name() != best.name());
    [enter(best, " (its best)")].into_iter().chain(usual.map(|usual| enter(usual, ""))).collect()
}

/// The call as cuDNN takes it. `outputs` are time first, and give the shapes of the states that are left out.
pub(super) fn job(
    dict: StateDict,
    inputs: &Arrays,
    outputs: &Arrays,
    precision: Precision,
) -> Result<Job, String> {
    if !matches!(dict.stack.kind, Kind::Lstm | Kind::Gru) {
        return Err("it is compared only on GRUs, and on LSTMs without a projection".into());
    }
    let mut inputs = time_first(inputs, dict.stack.layout);
    if inputs.get("lengths").is_some_and(|lengths| lengths.data().contains(&0.0)) {
        return Err("it cannot run a row of length 0".into());
    }
    for (first, last) in [("h_0", "h_n"), ("c_0", "c_n")] {
        if let (None, Some(state)) = (inputs.get(first), outputs.get(last)) {
            inputs.insert(first, Array::zeros(state.shape()));
        }
    }
    Ok(Job { weights: dict.weights, inputs, precision })
}

/// A stack's inputs or outputs with the batch as their second dimension.
pub(super) fn time_first(arrays: &Arrays, layout: Layout) -> Arrays {
    let arrange = |name, array: &Array| match (layout, array.shape()) {
        (Layout::Unbatched { .. }, _) if name == "lengths" => Array::from_fn([1], |_| array.data()[0]),
        (Layout::Unbatched { .. }, &[rows, width]) => Array::from_fn([rows, 1, width], |at| array.data()[at]),
        (Layout::BatchFirst, &[batch, length, width]) if name == "input" || name == "output" => {
            Array::from_fn([length, batch, width], |at| {
                let (step, row) = (at / width / batch, at / width % batch);
                array.data()[(row * length + step) * width + at % width]
            })
        }
        _ => array.clone(),
    };
    arrays.iter().map(|(name, array)| (name, arrange(name, array))).collect()
}
