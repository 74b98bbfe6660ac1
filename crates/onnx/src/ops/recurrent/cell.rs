//! One step of an LSTM, GRU or RNN node, written as the library's cells are so that it compiles as they do.

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::Outcome;

use crate::call::Call;
use crate::ops::activations::{self, Function};
use crate::size::Size;
use crate::term::Term;
use crate::value::Value;

const ACTIVATIONS: [&str; 11] = [
    "Relu",
    "Tanh",
    "Sigmoid",
    "Affine",
    "LeakyRelu",
    "ThresholdedRelu",
    "ScaledTanh",
    "HardSigmoid",
    "Elu",
    "Softsign",
    "Softplus",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Lstm,
    Gru,
    Rnn,
}

impl Family {
    pub fn of(call: &Call) -> Self {
        match &*call.node.op_type {
            "LSTM" | "DynamicQuantizeLSTM" => Self::Lstm,
            "GRU" => Self::Gru,
            _ => Self::Rnn,
        }
    }

    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
            Self::Rnn => 1,
        }
    }

    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Self::Lstm => &["Sigmoid", "Tanh", "Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Rnn => &["Tanh"],
        }
    }
}

#[derive(Clone)]
pub(super) struct Activation(Function, Vec<f64>);

/// The activations of each direction.
pub(super) fn activations(call: &Call, directions: usize) -> Outcome<Vec<Vec<Activation>>> {
    let (family, mut names) = (Family::of(call), call.texts("activations")?);
    let each = family.default_activations().len();
    if names.is_empty() {
        names = family.default_activations().repeat(directions);
    }
    // The specification's default for an RNN names two, whatever its direction.
    if names.len() != each * directions && (family, names.len()) != (Family::Rnn, 2) {
        return Err(format!("it needs {} activations, but has {}", each * directions, names.len()));
    }
    // An activation takes the next alpha or beta only if it has a use for one.
    let mut unused = [call.floats("activation_alpha")?.iter(), call.floats("activation_beta")?.iter()];
    let all = names.iter().map(|name| {
        let known = ACTIVATIONS.iter().find(|known| known.eq_ignore_ascii_case(name));
        let function = known
            .and_then(|name| activations::find(name))
            .ok_or_else(|| format!("its activation `{name}` is unknown"))?;
        let parameters = function.parameters.iter().zip(&mut unused);
        let parameters = parameters.map(|((_, default), given)| f64::from(*given.next().unwrap_or(default)));
        Ok(Activation(function, parameters.collect()))
    });
    Ok(all.collect::<Outcome<Vec<_>>>()?.chunks(each).take(directions).map(<[_]>::to_vec).collect())
}

/// A product and its bias.
#[derive(Clone, Copy)]
struct Linear {
    matrix: Tensor,
    bias: Tensor,
}

impl Linear {
    fn of(self, row: Tensor) -> Tensor {
        row.matmul(self.matrix) + self.bias
    }
}

/// The weights and settings of one direction.
pub(super) struct Cell {
    family: Family,
    input: Linear,
    state: Linear,
    /// Of a GRU that resets its state before the candidate's product.
    candidate: Option<Linear>,
    /// Of the gates i, o and f.
    peepholes: Option<[Tensor; 3]>,
    activations: Vec<Activation>,
    clip: f64,
    is_coupled: bool,
}

impl Cell {
    /// The shapes of the node's inputs must have been checked.
    pub fn new(call: &Call, direction: usize, hidden: usize, activations: Vec<Activation>) -> Outcome<Self> {
        let family = Family::of(call);
        let gates = family.gates();
        // Some gates of this direction, from an input that holds them along its second axis.
        let part = |value: &Value, first: usize, count: usize| {
            let [first, count] = [first, count].map(|gates| Size::from((gates * hidden) as i64));
            call.range(&call.squeezed(&call.at(value, 0, direction)?, 0)?, 0, &first, &count, 1)
        };
        let linear = |index: usize, first: usize, count: usize| -> Outcome<Linear> {
            let bias = match call.optional(3) {
                Some(bias) => part(bias, (index - 1) * gates + first, count)?,
                None => Value::filled(&[((count * hidden) as i64).into()], call.input(1)?.dtype(), 0.0),
            };
            let matrix = call.transposed(&part(call.input(index)?, first, count)?, &[1, 0])?;
            Ok(Linear { matrix: call.whole(&matrix)?, bias: call.whole(&bias)? })
        };
        let resets_first = family == Family::Gru && !call.flag("linear_before_reset")?;
        let peepholes = call.optional(7).filter(|peepholes| !peepholes.is_zero()).map(|peepholes| {
            let [i, o, f] = [0, 1, 2].map(|gate| call.whole(&part(peepholes, gate, 1)?));
            Ok::<_, String>([i?, o?, f?])
        });
        let clip = call.float_or("clip", f32::INFINITY)?;
        if clip.is_nan() || clip <= 0.0 {
            return Err(format!("its `clip` must be above 0, but is {clip}"));
        }
        Ok(Self {
            family,
            input: linear(1, 0, gates)?,
            state: linear(2, 0, gates - usize::from(resets_first))?,
            candidate: resets_first.then(|| linear(2, 2, 1)).transpose()?,
            peepholes: peepholes.transpose()?,
            activations,
            clip,
            is_coupled: call.flag("input_forget")?,
        })
    }

    fn activate(&self, which: usize, x: Term) -> Tensor {
        let Activation(function, parameters) = &self.activations[which];
        (function.formula)(x, parameters).tensor()
    }

    fn gate(&self, which: usize, x: Tensor) -> Tensor {
        self.activate(which, Term::from(x).max(-self.clip).min(self.clip))
    }

    fn sum(&self, x: Tensor, h: Tensor) -> Tensor {
        let Self { input, state, .. } = self;
        (x.matmul(input.matrix) + h.matmul(state.matrix) + (input.bias + state.bias)).named("gates")
    }

    /// The next state, whose first part is also the output.
    pub fn step(&self, state: &[Tensor], x: Tensor) -> Vec<Tensor> {
        match self.family {
            Family::Lstm => self.lstm(x, state[0], state[1]).into(),
            Family::Gru => vec![self.gru(x, state[0])],
            Family::Rnn => vec![self.gate(0, self.sum(x, state[0])).named("h")],
        }
    }

    fn lstm(&self, x: Tensor, h: Tensor, c: Tensor) -> [Tensor; 2] {
        let peek = |which: usize, sum: Tensor, c: Tensor| {
            self.peepholes.map_or(sum, |weights| sum + weights[which] * c)
        };
        let [i, o, f, g] = self.sum(x, h).split();
        let input = self.gate(0, peek(0, i, c)).named("input");
        let forget = if self.is_coupled { 1.0 - input } else { self.gate(0, peek(2, f, c)) }.named("forget");
        let c = (forget * c + input * self.gate(1, g).named("candidate")).named("c");
        [(self.gate(0, peek(1, o, c)).named("output") * self.activate(2, c.into())).named("h"), c]
    }

    fn gru(&self, x: Tensor, h: Tensor) -> Tensor {
        let ([xz, xr, xn], from_state, hidden) = (self.input.of(x).split(), self.state.of(h), h.width());
        let part = |gate: usize| from_state.slice(gate * hidden..(gate + 1) * hidden);
        let reset = self.gate(0, xr + part(1)).named("reset");
        let recalled = self.candidate.map_or_else(|| reset * part(2), |candidate| candidate.of(reset * h));
        let update = self.gate(0, xz + part(0)).named("update");
        ((1.0 - update) * self.gate(1, xn + recalled).named("candidate") + update * h).named("h")
    }
}
