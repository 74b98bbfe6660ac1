//! What cuDNN is asked to compute.

use crate::error::narrow;
use crate::{Error, Result};

/// A cell, with its gates in the order of both PyTorch and cuDNN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cell {
    /// Input, forget, candidate and output gates.
    Lstm,
    /// Reset, update and candidate gates. The reset applies after the recurrent product and its bias.
    Gru,
}

/// One layer's parameters, in PyTorch's layout and gate order.
#[derive(Debug, Clone, Copy)]
pub struct LayerWeights<'a> {
    /// `[gates * hidden, input_width]` in the first layer and `[gates * hidden, directions * hidden]` above it.
    pub weight_ih: &'a [f32],
    /// `[gates * hidden, hidden]`.
    pub weight_hh: &'a [f32],
    /// `[gates * hidden]`.
    pub bias_ih: &'a [f32],
    /// `[gates * hidden]`.
    pub bias_hh: &'a [f32],
}

/// The forward pass of a stacked recurrent network, or a training step: that and the backward pass.
#[derive(Debug, Clone, Copy)]
pub struct Problem<'a> {
    /// What each layer computes.
    pub cell: Cell,
    /// Whether each layer also runs backward, with its own weights and state, and joins the two outputs.
    pub is_bidirectional: bool,
    /// The number of sequences.
    pub batch: usize,
    /// The width of each layer's state.
    pub hidden: usize,
    /// The number of steps.
    pub length: usize,
    /// Each sequence's own number of steps, from 1 to `length` and in any order, if they differ.
    pub lengths: Option<&'a [usize]>,
    /// The number of layers.
    pub depth: usize,
    /// The width of the first layer's input.
    pub input_width: usize,
    /// The layers, lowest first, each forward and then backward if it is bidirectional.
    pub layers: &'a [LayerWeights<'a>],
    /// `[length, batch, input_width]`.
    pub input: &'a [f32],
    /// The initial hidden state, `[depth * directions, batch, hidden]`.
    pub h_0: &'a [f32],
    /// The initial cell state, of the same shape; empty for a GRU.
    pub c_0: &'a [f32],
    /// What makes it a training step.
    pub cotangents: Option<Cotangents<'a>>,
}

/// The gradient of a loss with respect to each of the [`Outputs`], in its shape.
#[derive(Debug, Clone, Copy)]
pub struct Cotangents<'a> {
    /// Ignored beyond a sequence's end.
    pub output: &'a [f32],
    /// Of the final hidden state.
    pub h_n: &'a [f32],
    /// Empty for a GRU.
    pub c_n: &'a [f32],
}

/// The results of a forward pass.
#[derive(Debug, Clone, PartialEq)]
pub struct Outputs {
    /// The top layer's hidden states, `[length, batch, directions * hidden]`; zero beyond a sequence's end.
    pub output: Vec<f32>,
    /// The final hidden state, `[depth * directions, batch, hidden]`.
    pub h_n: Vec<f32>,
    /// The final cell state, of the same shape; empty for a GRU.
    pub c_n: Vec<f32>,
}

/// The results of a backward pass: the gradient of each of the [`Problem`]'s arrays, in its shape.
#[derive(Debug, Clone, PartialEq)]
pub struct Gradients {
    /// Zero beyond a sequence's end.
    pub input: Vec<f32>,
    /// Of the initial hidden state.
    pub h_0: Vec<f32>,
    /// Empty for a GRU.
    pub c_0: Vec<f32>,
    /// Of each layer's [arrays](LayerWeights::arrays).
    pub layers: Vec<[Vec<f32>; 4]>,
}

impl Cell {
    /// How many gates it has.
    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }
}

impl<'a> LayerWeights<'a> {
    /// The fields, in their order.
    pub fn arrays(&self) -> [&'a [f32]; 4] {
        [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]
    }
}

impl Problem<'_> {
    /// The most steps that cuDNN takes in one call. It refuses a longer problem.
    pub const LONGEST: usize = 0xffff;

    /// 2 if it is bidirectional, or else 1.
    pub fn directions(&self) -> usize {
        1 + usize::from(self.is_bidirectional)
    }

    /// Checks that each slice has its stated shape, and that every size is positive and fits cuDNN's `int`.
    pub(super) fn validate(&self) -> Result<()> {
        let &Self { batch, hidden, length, depth, input_width, .. } = self;
        if [batch, hidden, length, depth, input_width].contains(&0) {
            return Err(Error::InvalidArgument("every size of a network must be at least 1".into()));
        }
        for size in
            [batch, hidden, length, depth, input_width, batch.saturating_mul(hidden).saturating_mul(2)]
        {
            narrow::<i32, _>("a size of the network", size)?;
        }
        if let Some(lengths) = self.lengths {
            require_shape("lengths", lengths, &[batch])?;
            if let Some(wrong) = lengths.iter().find(|own| !(1..=length).contains(own)) {
                return Err(Error::InvalidArgument(format!("a length is {wrong}, not from 1 to {length}")));
            }
        }
        let (passes, rows) = (depth * self.directions(), self.cell.gates() * hidden);
        require_shape("layers", self.layers, &[passes])?;
        require_shape("input", self.input, &[length, batch, input_width])?;
        require_shape("h_0", self.h_0, &[passes, batch, hidden])?;
        require_shape("c_0", self.c_0, &[if self.cell == Cell::Lstm { passes } else { 0 }, batch, hidden])?;
        if let Some(Cotangents { output, h_n, c_n }) = self.cotangents {
            require_shape("the cotangent of output", output, &[length, batch, self.directions() * hidden])?;
            require_shape("the cotangent of h_n", h_n, &[self.h_0.len()])?;
            require_shape("the cotangent of c_n", c_n, &[self.c_0.len()])?;
        }
        for (pass, layer) in self.layers.iter().enumerate() {
            let width = if pass < self.directions() { input_width } else { self.directions() * hidden };
            require_shape(&format!("layers[{pass}].weight_ih"), layer.weight_ih, &[rows, width])?;
            require_shape(&format!("layers[{pass}].weight_hh"), layer.weight_hh, &[rows, hidden])?;
            require_shape(&format!("layers[{pass}].bias_ih"), layer.bias_ih, &[rows])?;
            require_shape(&format!("layers[{pass}].bias_hh"), layer.bias_hh, &[rows])?;
        }
        Ok(())
    }
}

fn require_shape<T>(name: &str, values: &[T], shape: &[usize]) -> Result<()> {
    if shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size)) == Some(values.len()) {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("{name} has {} elements, but its shape is {shape:?}", values.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_of_the_wrong_size_is_named() {
        let zeros = [0.0; 24];
        let layer = LayerWeights {
            weight_ih: &zeros,
            weight_hh: &zeros[..16],
            bias_ih: &zeros[..8],
            bias_hh: &zeros[..8],
        };
        let problem = Problem {
            cell: Cell::Lstm,
            is_bidirectional: false,
            lengths: None,
            batch: 1,
            hidden: 2,
            length: 5,
            depth: 1,
            input_width: 3,
            layers: &[layer],
            input: &zeros[..15],
            h_0: &zeros[..2],
            c_0: &zeros[..2],
            cotangents: None,
        };
        problem.validate().unwrap();
        assert!(
            Problem { c_0: &zeros, ..problem }.validate().unwrap_err().to_string().starts_with("c_0 has 24")
        );
        let cotangents = Cotangents { output: &zeros[..10], h_n: &zeros[..2], c_n: &zeros[..2] };
        Problem { cotangents: Some(cotangents), ..problem }.validate().unwrap();
        assert!(
            Problem { cotangents: Some(Cotangents { c_n: &[], ..cotangents }), ..problem }
                .validate()
                .is_err()
        );
        assert!(Problem { lengths: Some(&[6]), ..problem }.validate().is_err());
        assert!(Problem { length: 0, input: &[], ..problem }.validate().is_err());
        assert!(Problem { hidden: usize::MAX, ..problem }.validate().is_err());
    }
}
