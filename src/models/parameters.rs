//! The shape of each cell's weights, and the distribution that random ones are drawn from.

use std::ops::Range;

use super::{Kind, Stack};
use crate::model::check_shape;
use crate::{Array, Result};

/// One weight of one layer, as PyTorch would store it.
pub(crate) struct Parameter {
    pub shape: Vec<usize>,
    /// Random values are uniform in this range.
    pub(super) range: Range<f32>,
}

impl Parameter {
    fn vector(width: usize, range: Range<f32>) -> Self {
        Self { shape: vec![width], range }
    }

    fn bias(width: usize) -> Self {
        Self::vector(width, -0.1..0.1)
    }

    /// A matrix whose random values multiply the typical size of an element by `gain`.
    fn matrix<const RANK: usize>(shape: [usize; RANK], gain: f32) -> Self {
        let bound = gain * (3.0 / shape[RANK - 1] as f32).sqrt();
        Self { shape: shape.into(), range: -bound..bound }
    }

    /// Refuses an array of another shape.
    pub fn check(&self, name: &str, array: &Array) -> Result<()> {
        check_shape(name, array.shape(), &self.shape)
    }
}

/// The stem and description of each weight of a layer.
pub(super) fn of_layer(stack: &Stack, layer: usize) -> Vec<(&'static str, Parameter)> {
    let (hidden, input, state) = (stack.hidden, stack.layer_input_width(layer), stack.state_width("h"));
    // The input's gain makes up for what the gates take away, so that a signal neither fades nor turns chaotic
    // over twenty layers. With the usual small weights, the top layer's output would be all bias.
    let (gates, input_gain, state_gain) = match stack.kind {
        Kind::Lstm | Kind::LstmPeepholes | Kind::LstmProjected => (4, 2.4, 0.5),
        Kind::Gru | Kind::GruResetFirst => (3, 1.6, 0.5),
        Kind::RnnTanh => (1, 1.1, 0.3),
        Kind::RnnRelu => (1, 1.35, 0.3),
        Kind::LayerNormLstm => (4, 1.0, 1.0),
        Kind::Slstm => (4, 2.9, 0.5),
    };
    let width = gates * hidden;
    let recurrent = |rows| {
        [("weight_hh", Parameter::matrix([rows, state], state_gain)), ("bias_hh", Parameter::bias(rows))]
    };
    let mut all = vec![
        ("weight_ih", Parameter::matrix([width, input], input_gain)),
        ("bias_ih", Parameter::bias(width)),
    ];
    match stack.kind {
        Kind::Lstm | Kind::Gru | Kind::RnnTanh | Kind::RnnRelu => all.extend(recurrent(width)),
        Kind::LstmPeepholes => {
            all.extend(recurrent(width));
            let stems = ["peephole_i", "peephole_f", "peephole_o"];
            all.extend(stems.map(|stem| (stem, Parameter::vector(hidden, -0.5..0.5))));
        }
        Kind::LstmProjected => {
            all.extend(recurrent(width));
            all.push(("weight_hr", Parameter::matrix([state, hidden], 1.0)));
        }
        Kind::GruResetFirst => {
            all.extend(recurrent(2 * hidden));
            all.push(("weight_hn", Parameter::matrix([hidden, hidden], state_gain)));
            all.push(("bias_hn", Parameter::bias(hidden)));
        }
        Kind::LayerNormLstm => {
            all.extend(recurrent(width));
            all.push(("gain_ih", Parameter::vector(width, 0.3..0.5)));
            all.push(("gain_hh", Parameter::vector(width, 0.05..0.15)));
            all.push(("gain_c", Parameter::vector(hidden, 0.4..0.6)));
            all.push(("bias_c", Parameter::bias(hidden)));
        }
        Kind::Slstm => {
            let blocks = [stack.heads, hidden / stack.heads, hidden / stack.heads];
            let stems = ["weight_hi", "weight_hf", "weight_hz", "weight_ho"];
            all.extend(stems.map(|stem| (stem, Parameter::matrix(blocks, state_gain))));
        }
    }
    all
}
