//! Small models beyond a plain stack, each with inputs for one call.

pub mod attention;
pub mod convolution;
pub mod decoder;
pub mod delta_rule;
pub mod dilated;
pub mod grid;
pub mod kalman;
pub mod min_gru;
mod noise;
pub mod sampler;
pub mod spiking;
pub mod viterbi;

pub use noise::noise;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Arrays, Dense, Io, List, Model, Result, Tensor};

pub const HIDDEN: usize = 16;

pub type Example = fn() -> Result<(Model, Arrays)>;
type Seq = List<Tensor>;

pub const ALL: [(&str, Example); 12] = [
    ("bidirectional", bidirectional),
    ("dilated", dilated::example),
    ("grid", grid::example),
    ("min-gru", min_gru::example),
    ("greedy decoder", decoder::example),
    ("attention", attention::example),
    ("convolution", convolution::example),
    ("delta rule", delta_rule::example),
    ("spiking", spiking::example),
    ("Kalman filter", kalman::example),
    ("Viterbi", viterbi::example),
    ("sampler", sampler::example),
];

/// A bidirectional LSTM over sequences of different lengths, from the library.
fn bidirectional() -> Result<(Model, Arrays)> {
    let stack = Stack::new(Kind::Lstm, HIDDEN, 2).direction(Direction::Bidirectional).ragged();
    Ok((stack.model(&stack.random_weights(1)?)?, stack.random_inputs(3, 10, 2)?))
}

fn weight<T: Dense>(io: &Io, name: &str, shape: &[usize]) -> T {
    io.weight(name, &noise(name, shape))
}

/// The step of a GRU, from a state and an input of this width to the next state.
fn gru(io: &Io, name: &str, width: usize) -> impl Fn(Tensor, Tensor) -> Tensor + use<> {
    let w = weight(io, &format!("{name} w"), &[width, 3 * HIDDEN]);
    let u = weight(io, &format!("{name} u"), &[HIDDEN, 3 * HIDDEN]);
    move |h, x| {
        let ([xr, xz, xn], [hr, hz, hn]) = (x.matmul(w).split(), h.matmul(u).split());
        let update = (xz + hz).sigmoid();
        (1.0 - update) * (xn + (xr + hr).sigmoid() * hn).tanh() + update * h
    }
}
