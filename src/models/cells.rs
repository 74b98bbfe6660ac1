//! One step of each cell: from its weights, its state and an input to the next state.

use std::array::from_fn;

use super::Kind;
use crate::Tensor;

/// From a layer's weights, in the order of their stems, its state and an input to the next state.
type Step = dyn Fn(&[Tensor], &[Tensor], Tensor) -> Vec<Tensor>;

/// A cell of any kind.
pub(super) struct Cell {
    pub stems: Vec<&'static str>,
    pub step: Box<Step>,
}

impl Cell {
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Lstm => Self::new(lstm),
            Kind::LstmPeepholes => Self::new(lstm_peepholes),
            Kind::LstmProjected => Self::new(lstm_projected),
            Kind::Gru => Self::new(gru),
            Kind::GruResetFirst => Self::new(gru_reset_first),
            Kind::RnnTanh => Self::new(rnn_tanh),
            Kind::RnnRelu => Self::new(rnn_relu),
            Kind::LayerNormLstm => Self::new(layer_norm_lstm),
            Kind::Slstm => Self::new(slstm),
        }
    }

    fn new<W: Weights, const N: usize>(step: fn(W, [Tensor; N], Tensor) -> [Tensor; N]) -> Self {
        let step = move |mut weights: &[Tensor], state: &[Tensor], x| {
            step(W::take(&mut weights), from_fn(|index| state[index]), x).to_vec()
        };
        Self { stems: W::stems(), step: Box::new(step) }
    }
}

/// The weights of one layer.
trait Weights: 'static {
    fn stems() -> Vec<&'static str>;
    /// Takes one tensor for each stem off the front.
    fn take(weights: &mut &[Tensor]) -> Self;
}

impl<A: Weights, B: Weights> Weights for (A, B) {
    fn stems() -> Vec<&'static str> {
        [A::stems(), B::stems()].concat()
    }

    fn take(weights: &mut &[Tensor]) -> Self {
        (A::take(weights), B::take(weights))
    }
}

/// Declares structs whose fields are named after the weights' stems.
macro_rules! weights {
    ($($name:ident { $($stem:ident),+ })+) => {$(
        #[derive(Clone, Copy)]
        struct $name { $($stem: Tensor),+ }

        impl Weights for $name {
            fn stems() -> Vec<&'static str> {
                vec![$(stringify!($stem)),+]
            }

            fn take(weights: &mut &[Tensor]) -> Self {
                Self { $($stem: *weights.split_off_first().expect("each stem has a weight")),+ }
            }
        }
    )+};
}

weights! {
    Gates { weight_ih, weight_hh, bias_ih, bias_hh }
    Peepholes { peephole_i, peephole_f, peephole_o }
    Projection { weight_hr }
    Candidate { weight_hn, bias_hn }
    Norms { gain_ih, gain_hh, gain_c, bias_c }
    Heads { weight_ih, bias_ih, weight_hi, weight_hf, weight_hz, weight_ho }
}

impl Gates {
    fn sum(self, x: Tensor, h: Tensor) -> Tensor {
        (x.matmul(self.weight_ih) + h.matmul(self.weight_hh) + (self.bias_ih + self.bias_hh)).named("gates")
    }
}

/// The next `c` of every LSTM, from its gates before their activations.
fn remember(c: Tensor, [i, f, g]: [Tensor; 3]) -> Tensor {
    (f.sigmoid().named("forget") * c + i.sigmoid().named("input") * g.tanh().named("candidate")).named("c")
}

/// The next `h` of every LSTM.
fn reveal(c: Tensor, o: Tensor) -> Tensor {
    (o.sigmoid().named("output") * c.tanh()).named("h")
}

fn lstm(w: Gates, [h, c]: [Tensor; 2], x: Tensor) -> [Tensor; 2] {
    let [i, f, g, o] = w.sum(x, h).split();
    let c = remember(c, [i, f, g]);
    [reveal(c, o), c]
}

fn lstm_peepholes((w, p): (Gates, Peepholes), [h, c]: [Tensor; 2], x: Tensor) -> [Tensor; 2] {
    let [i, f, g, o] = w.sum(x, h).split();
    let c = remember(c, [i + p.peephole_i * c, f + p.peephole_f * c, g]);
    [reveal(c, o + p.peephole_o * c), c]
}

fn lstm_projected((w, p): (Gates, Projection), state: [Tensor; 2], x: Tensor) -> [Tensor; 2] {
    let [h, c] = lstm(w, state, x);
    [h.named("unprojected").matmul(p.weight_hr).named("h"), c]
}

fn layer_norm_lstm((w, n): (Gates, Norms), [h, c]: [Tensor; 2], x: Tensor) -> [Tensor; 2] {
    let from_x = normalise(x.matmul(w.weight_ih)) * n.gain_ih;
    let from_h = normalise(h.matmul(w.weight_hh)) * n.gain_hh;
    let [i, f, g, o] = (from_x + from_h + (w.bias_ih + w.bias_hh)).named("gates").split();
    let c = remember(c, [i, f, g]);
    [reveal(normalise(c) * n.gain_c + n.bias_c, o), c]
}

fn normalise(x: Tensor) -> Tensor {
    let centred = (x - x.row_mean().named("mean")).named("centred");
    centred * ((centred * centred).row_mean().named("variance") + 1e-5).rsqrt()
}

fn gru(w: Gates, [h]: [Tensor; 1], x: Tensor) -> [Tensor; 1] {
    let [xr, xz, xn] = (x.matmul(w.weight_ih) + w.bias_ih).split();
    let [hr, hz, hn] = (h.matmul(w.weight_hh) + w.bias_hh).split();
    let reset = (xr + hr).sigmoid().named("reset");
    [blend(h, xz + hz, xn + reset * hn)]
}

fn gru_reset_first((w, n): (Gates, Candidate), [h]: [Tensor; 1], x: Tensor) -> [Tensor; 1] {
    let [xr, xz, xn] = (x.matmul(w.weight_ih) + w.bias_ih).split();
    let [hr, hz] = (h.matmul(w.weight_hh) + w.bias_hh).split();
    let reset = (xr + hr).sigmoid().named("reset");
    [blend(h, xz + hz, xn + (reset * h).matmul(n.weight_hn) + n.bias_hn)]
}

/// The next `h` of every GRU, from its update gate and candidate before their activations.
fn blend(h: Tensor, z: Tensor, n: Tensor) -> Tensor {
    let update = z.sigmoid().named("update");
    ((1.0 - update) * n.tanh().named("candidate") + update * h).named("h")
}

fn rnn_tanh(w: Gates, [h]: [Tensor; 1], x: Tensor) -> [Tensor; 1] {
    [w.sum(x, h).tanh().named("h")]
}

fn rnn_relu(w: Gates, [h]: [Tensor; 1], x: Tensor) -> [Tensor; 1] {
    [w.sum(x, h).relu().named("h")]
}

fn slstm(w: Heads, [h, c, n, m]: [Tensor; 4], x: Tensor) -> [Tensor; 4] {
    let [i, f, z, o] = (x.matmul(w.weight_ih) + w.bias_ih).split();
    let (i, f) = (i + h.matmul(w.weight_hi), f + h.matmul(w.weight_hf) + m);
    let m = f.max(i).named("m");
    let (input, forget) = ((i - m).exp().named("input"), (f - m).exp().named("forget"));
    let c = (forget * c + input * (z + h.matmul(w.weight_hz)).tanh().named("candidate")).named("c");
    let n = (forget * n + input).named("n");
    // From a zero state, the input gate can underflow and leave 0 / 0.
    let h = (o + h.matmul(w.weight_ho)).sigmoid().named("output") * c / n.max(1e-30);
    [h.named("h"), c, n, m]
}
