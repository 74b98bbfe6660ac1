//! cuDNN at its best: every algorithm that it accepts in every setting that is precise enough,
//! called eagerly and replayed as a graph.

#![allow(missing_docs)]

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use wavefold_runtime::cuda::Operands;
use wavefold_runtime::cudnn::{
    Algorithm, Cell, Cotangents, Cudnn, LayerWeights, Method, Mode, Problem, Rnn, Uploaded,
};

use crate::{Array, Arrays, Error, Precision, Result};

/// A candidate within this factor of the fastest so far, after 3 samples, gets up to 41 more.
const CONTENDER_MARGIN: f64 = 1.5;
/// A method whose graph takes this many times the fastest call so far is not sampled further.
const HOPELESS_MARGIN: f64 = 2.0;
/// A method this far from the first one is not rounding differently but computing something else.
const GROSS_ERROR: f64 = 0.5;

/// A stack's weights and inputs, of which cuDNN takes those that PyTorch's LSTM or GRU has, and any `lengths`.
///
/// With the inputs `output.grad`, `h_n.grad` and for an LSTM `c_n.grad`, it is a training step. That also gives
/// `NAME.grad` for the input, the initial state and those weights.
pub struct Job {
    pub weights: Arrays,
    pub inputs: Arrays,
    pub precision: Precision,
}

/// How candidates are timed.
#[derive(Clone, Copy)]
pub struct Rules {
    /// How many calls make one sample.
    pub calls: usize,
    /// For the further samples of each contender.
    pub budget: Duration,
}

pub struct Peer {
    /// Those of the first method.
    pub outputs: Arrays,
    /// Fastest first, and never empty.
    pub ranking: Vec<Candidate>,
}

#[derive(Clone, Copy)]
pub struct Candidate {
    pub method: Method,
    pub mode: Mode,
    pub ms: f64,
    /// Its workspace and its reserve space.
    pub bytes: usize,
}

/// A thread's share of a machine on which several work at once, but only one at a time measures.
pub struct Turn<'m> {
    machine: &'m RwLock<()>,
    share: RefCell<Option<RwLockReadGuard<'m, ()>>>,
}

impl<'m> Turn<'m> {
    pub fn take(machine: &'m RwLock<()>) -> Self {
        Self { machine, share: Some(machine.read().unwrap_or_else(PoisonError::into_inner)).into() }
    }

    /// Does some work while every other thread with a turn waits for its own.
    pub fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(share) = self.share.take() else { return work() };
        drop(share);
        let result = {
            let _alone = self.machine.write().unwrap_or_else(PoisonError::into_inner);
            work()
        };
        self.share.swap(&Self::take(self.machine).share);
        result
    }
}

impl Peer {
    /// The usual method at a precision called eagerly, if it took part.
    pub fn usual(&self, precision: Precision) -> Option<Candidate> {
        let usual = (Method::usual(operands(precision)), Mode::Eager);
        self.ranking.iter().copied().find(|it| (it.method, it.mode) == usual)
    }
}

impl Candidate {
    pub fn name(self) -> String {
        format!("{} {}", self.method, self.mode)
    }
}

impl Job {
    /// Every method that is at least as precise as the job, starting with the usual one.
    pub fn methods(&self) -> Vec<Method> {
        Method::all(operands(self.precision))
    }

    /// Compiles the dynamic algorithm's kernels, which serve every length and depth.
    pub fn compile(&self, cudnn: &Cudnn) {
        for method in self.methods().into_iter().filter(|method| method.algorithm == Algorithm::Dynamic) {
            // A failure here recurs, and is reported, when the job is timed.
            _ = self.load(cudnn, method);
        }
    }

    /// Ranks all its [`methods`](Self::methods).
    pub fn time(&self, cudnn: &Cudnn, name: impl Display, rules: Rules) -> Result<Peer> {
        self.time_in_turn(cudnn, name, &self.methods(), rules, &Turn::take(&RwLock::new(())))
    }

    /// The first method must be accepted, and the others must agree with it. Only one is on the GPU at a time.
    /// Loading and checking take far longer than timing, and go on beside the other threads' work.
    pub fn time_in_turn(
        &self,
        cudnn: &Cudnn,
        name: impl Display,
        methods: &[Method],
        Rules { calls, budget }: Rules,
        turn: &Turn,
    ) -> Result<Peer> {
        let (mut first_outputs, mut ranking, mut fastest) = (None, Vec::<Candidate>::new(), f64::INFINITY);
        let mut uploaded = Uploaded::default();
        for &method in methods {
            let Some(rnn) = self.load_after(cudnn, method, &mut uploaded)? else { continue };
            if first_outputs.is_some() && turn.alone(|| rnn.is_slower_than(fastest * HOPELESS_MARGIN))? {
                continue;
            }
            let outputs = match &first_outputs {
                Some(outputs) => outputs,
                None => first_outputs.insert(self.download(&rnn)?),
            };
            // The graph first, since it is usually the faster and then spares the other its further samples.
            for mode in [Mode::Graph, Mode::Eager] {
                let sample = |budget| turn.alone(|| Rnn::median_ms(&[&rnn], calls, mode, budget));
                let Some(mut ms) = sample(Duration::ZERO)? else { continue };
                let is_contender = ms <= fastest * CONTENDER_MARGIN;
                if is_contender {
                    ms = sample(budget)?.unwrap_or(ms);
                }
                // Only a time that is ever reported needs its values checked.
                let error = match ms < fastest || method == methods[0] {
                    true => self.download(&rnn)?.relative_error(outputs),
                    false => 0.0,
                };
                if error < GROSS_ERROR {
                    fastest = fastest.min(ms);
                    ranking.push(Candidate {
                        method,
                        mode,
                        ms,
                        bytes: rnn.workspace_bytes() + rnn.reserve_bytes(),
                    });
                } else {
                    eprintln!("{name}: cuDNN's {method} {mode} is left out: its error is {error:.1e}");
                }
            }
        }
        let has_first = ranking.iter().any(|it| (it.method, it.mode) == (methods[0], Mode::Eager));
        let outputs = first_outputs.filter(|_| has_first);
        let outputs =
            outputs.ok_or_else(|| Error::device(format!("its {} gives no usable values", methods[0])))?;
        ranking.sort_by(|a, b| a.ms.total_cmp(&b.ms));
        Ok(Peer { outputs, ranking })
    }

    /// The job on the GPU, or `None` if cuDNN refuses the method.
    pub fn load(&self, cudnn: &Cudnn, method: Method) -> Result<Option<Rnn>> {
        self.load_after(cudnn, method, &mut Uploaded::default())
    }

    fn load_after(&self, cudnn: &Cudnn, method: Method, uploaded: &mut Uploaded) -> Result<Option<Rnn>> {
        let Self { weights, inputs, .. } = self;
        let (&[length, batch, input_width], &[passes, _, hidden]) =
            (inputs["input"].shape(), inputs["h_0"].shape())
        else {
            return Err(Error::argument("a stack's input and state have three dimensions".into()));
        };
        let directions = self.directions();
        let layers = (0..passes).map(|pass| {
            let [weight_ih, weight_hh, bias_ih, bias_hh] = self.names(pass).map(|name| weights[&name].data());
            LayerWeights { weight_ih, weight_hh, bias_ih, bias_hh }
        });
        let lengths: Option<Vec<_>> =
            inputs.get("lengths").map(|lengths| lengths.data().iter().map(|&own| own as usize).collect());
        let given = |name| inputs.get(name).map_or(&[][..], Array::data);
        let problem = Problem {
            cell: if inputs.get("c_0").is_some() { Cell::Lstm } else { Cell::Gru },
            is_bidirectional: directions == 2,
            batch,
            hidden,
            length,
            lengths: lengths.as_deref(),
            depth: passes / directions,
            input_width,
            layers: &layers.collect::<Vec<_>>(),
            input: inputs["input"].data(),
            h_0: inputs["h_0"].data(),
            c_0: given("c_0"),
            cotangents: inputs.get("output.grad").map(|output| Cotangents {
                output: output.data(),
                h_n: given("h_n.grad"),
                c_n: given("c_n.grad"),
            }),
        };
        Ok(cudnn.rnn(&problem, method, uploaded)?)
    }

    fn directions(&self) -> usize {
        1 + usize::from(self.weights.get("weight_ih_l0_reverse").is_some())
    }

    /// The names of the weights of one direction of one layer, in the order of [`LayerWeights`].
    fn names(&self, pass: usize) -> [String; 4] {
        let (layer, suffix) = (pass / self.directions(), ["", "_reverse"][pass % self.directions()]);
        ["weight_ih", "weight_hh", "bias_ih", "bias_hh"].map(|stem| format!("{stem}_l{layer}{suffix}"))
    }

    /// The results of the latest run of what [`load`](Self::load) gave.
    pub fn download(&self, rnn: &Rnn) -> Result<Arrays> {
        let (outputs, input, state) =
            (rnn.outputs()?, self.inputs["input"].shape(), self.inputs["h_0"].shape());
        let mut arrays = Arrays::from([
            ("output", Array::new([input[0], input[1], self.directions() * state[2]], outputs.output)?),
            ("h_n", Array::new(state, outputs.h_n)?),
        ]);
        if !outputs.c_n.is_empty() {
            arrays.insert("c_n", Array::new(state, outputs.c_n)?);
        }
        let Some(gradients) = rnn.gradients()? else { return Ok(arrays) };
        for (name, data) in [("input", gradients.input), ("h_0", gradients.h_0), ("c_0", gradients.c_0)] {
            if let Some(array) = self.inputs.get(name) {
                arrays.insert(format!("{name}.grad"), Array::new(array.shape(), data)?);
            }
        }
        for (pass, layer) in gradients.layers.into_iter().enumerate() {
            for (name, data) in self.names(pass).into_iter().zip(layer) {
                arrays.insert(format!("{name}.grad"), Array::new(self.weights[&name].shape(), data)?);
            }
        }
        Ok(arrays)
    }
}

fn operands(precision: Precision) -> Operands {
    match precision {
        Precision::F32 => Operands::F32,
        Precision::Tf32 => Operands::Tf32,
        Precision::F16 => Operands::F16,
        Precision::Bf16 => Operands::Bf16,
    }
}
