//! cuDNN on one workload, which may take it several calls: a dilated network goes layer by layer, and a sequence
//! beyond its limit goes in chunks.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use wavefold::{Array, Arrays};
use wavefold_runtime::cudnn::{Cudnn, Method, Mode, Problem, Rnn};

use crate::calls;
use crate::catalogue::{Network, Pace, Workload};
use crate::common::cudnn::{Job, Peer, Rules, Turn};

const RULES: Rules = Rules { calls: 1, budget: Duration::from_millis(300) };
/// Beyond this many steps of all layers, the standard algorithm takes seconds, so there are heats on a prefix.
const MOST_CELLS_WITHOUT_HEATS: usize = 20_000;
const HEAT_LENGTH: usize = 1024;
/// Time is proportional to length, so a method this far behind in the heats cannot win.
const HEAT_MARGIN: f64 = 2.0;

pub struct Timed {
    pub outputs: Arrays,
    /// `None` if it was out after the heats.
    pub standard_ms: Option<f64>,
    pub best_ms: f64,
    /// The methods and modes that gave `best_ms`.
    pub winner: String,
}

pub struct Chain {
    pub workload: Workload,
    /// The plain stack with the workload's numbers.
    pub whole: Job,
}

impl Chain {
    /// Only the first job is loaded before anything can be timed, so the kernels of later ones are compiled ahead.
    fn compile(&self, cudnn: &Cudnn) {
        if self.workload.network == Network::Dilated {
            (0..self.workload.depth).for_each(|layer| self.dilated_layer(layer, None).compile(cudnn));
        }
    }

    pub fn time(&self, cudnn: &Cudnn, turn: &Turn) -> Result<Timed> {
        self.compile(cudnn);
        let Workload { network, length, depth, pace, .. } = self.workload;
        let methods = self.finalists(cudnn, turn)?;
        let rules = Rules { calls: if pace == Pace::StepPerCall { length } else { 1 }, ..RULES };
        let count = if network == Network::Dilated { depth } else { length.div_ceil(Problem::LONGEST) };
        let (mut jobs, mut peers) = (Vec::new(), Vec::<Peer>::new());
        for index in 0..count {
            let previous = peers.last().map(|peer| &peer.outputs);
            let job = match network {
                Network::Dilated => self.dilated_layer(index, previous),
                _ if pace == Pace::StepPerCall => self.steps(0..1),
                _ => carrying(previous, self.steps(index * length / count..(index + 1) * length / count)),
            };
            peers.push(job.time_in_turn(cudnn, self.workload, &methods, rules, turn)?);
            jobs.push(job);
        }

        let mut names: Vec<_> = peers.iter().map(|peer| peer.ranking[0].name()).collect();
        names.dedup();
        let mut best_ms = peers.iter().map(|peer| peer.ranking[0].ms).sum();
        if count > 1 {
            best_ms = back_to_back_ms(cudnn, &jobs, &peers, turn)?.min(best_ms);
        }
        let standard_ms = peers.iter().map(|peer| Some(peer.usual(self.whole.precision)?.ms)).sum();
        let outputs: Vec<_> = peers.into_iter().map(|peer| peer.outputs).collect();
        let outputs = match network {
            Network::Dilated => {
                [("output", resized(&outputs[count - 1]["output"], self.whole.inputs["input"].shape()))]
                    .into()
            }
            _ => calls::joined(&outputs)?,
        };
        Ok(Timed { outputs, standard_ms, best_ms, winner: names.join(" + ") })
    }

    fn finalists(&self, cudnn: &Cudnn, turn: &Turn) -> Result<Vec<Method>> {
        let mut methods = self.whole.methods();
        if self.workload.length * self.workload.depth > MOST_CELLS_WITHOUT_HEATS {
            let heat = self.steps(0..HEAT_LENGTH.min(self.workload.length));
            let rules = Rules { budget: Duration::ZERO, ..RULES };
            let ranking = heat.time_in_turn(cudnn, self.workload, &methods, rules, turn)?.ranking;
            let cutoff = ranking[0].ms * HEAT_MARGIN;
            methods.retain(|&method| ranking.iter().any(|it| it.method == method && it.ms <= cutoff));
        }
        Ok(methods)
    }

    fn steps(&self, steps: Range<usize>) -> Job {
        Job {
            weights: self.whole.weights.clone(),
            inputs: calls::part(&self.whole.inputs, steps),
            ..self.whole
        }
    }

    /// One layer with its phases folded into the batch. That moves no number: step `t` of a dilation `k` is
    /// phase `t % k` of step `t / k`, and the phases that are a step shorter come last, as cuDNN packs them.
    fn dilated_layer(&self, layer: usize, below: Option<&Arrays>) -> Job {
        let (Workload { batch, hidden, length, .. }, Job { weights, inputs, precision }) =
            (self.workload, &self.whole);
        let (phases, state) = (1 << layer, batch * hidden);
        let input = below.map_or(&inputs["input"], |below| &below["output"]);
        let start = |name| {
            let own = &inputs[name].data()[layer * state..];
            (name, Array::from_fn([1, phases * batch, hidden], |index| own[index % state]))
        };
        let lengths = Array::from_fn([phases * batch], |row| (length - row / batch).div_ceil(phases) as f32);
        let input = resized(input, &[length.div_ceil(phases), phases * batch, hidden]);
        let weights = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
            .map(|stem| (format!("{stem}_l0"), weights[&format!("{stem}_l{layer}")].clone()));
        Job {
            weights: weights.into(),
            inputs: [("input", input), ("lengths", lengths), start("h_0"), start("c_0")].into(),
            precision: *precision,
        }
    }
}

/// `job`, from the state in which the previous one ended.
fn carrying(previous: Option<&Arrays>, mut job: Job) -> Job {
    for (name, state) in previous.into_iter().flat_map(Arrays::iter) {
        if let Some(stem) = name.strip_suffix("_n") {
            job.inputs.insert(format!("{stem}_0"), state.clone());
        }
    }
    job
}

/// The same numbers under another shape, cut short or followed by zeros.
fn resized(array: &Array, shape: &[usize]) -> Array {
    Array::from_fn(shape, |index| array.data().get(index).copied().unwrap_or(0.0))
}

/// The time of every job's best method in one go, which spares cuDNN the gaps of timing each alone.
fn back_to_back_ms(cudnn: &Cudnn, jobs: &[Job], peers: &[Peer], turn: &Turn) -> Result<f64> {
    let load = |(job, peer): (&Job, &Peer)| {
        job.load(cudnn, peer.ranking[0].method)?.context("it refused a method that it had accepted")
    };
    let rnns = jobs.iter().zip(peers).map(load).collect::<Result<Vec<_>>>()?;
    let parts: Vec<_> = rnns.iter().collect();
    let mut best = f64::INFINITY;
    for mode in [Mode::Eager, Mode::Graph] {
        best = turn.alone(|| Rnn::median_ms(&parts, 1, mode, RULES.budget))?.map_or(best, |ms| ms.min(best));
    }
    Ok(best)
}
