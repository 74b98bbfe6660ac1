//! What a training step holds beyond a forward pass.

use super::packing::{Packing, pack};
use super::{Cotangents, Data, Problem, buffers};
use crate::Result;
use crate::cuda::{Gpu, Memory};

/// The gradient of each of an [`Rnn`](super::Rnn)'s arrays, under that array's name.
#[derive(Clone)]
pub(super) struct Backward {
    pub(super) output: Memory,
    pub(super) h_n: Memory,
    /// Like `c_0`, empty and so null for a GRU.
    pub(super) c_n: Memory,
    pub(super) input: Memory,
    pub(super) h_0: Memory,
    pub(super) c_0: Memory,
    pub(super) weights: Memory,
}

impl Backward {
    pub(super) fn new(
        gpu: &Gpu,
        problem: &Problem,
        data: Data,
        cotangents: Cotangents,
        packing: &Packing,
        weight_bytes: usize,
    ) -> Result<Self> {
        let upload = |values: Vec<f32>| buffers::upload(gpu, data, &values);
        let like = |values: &[f32]| buffers::allocate(gpu, data, values.len());
        Ok(Self {
            output: upload(pack(cotangents.output, problem.directions() * problem.hidden, packing.steps()))?,
            h_n: upload(pack(cotangents.h_n, problem.hidden, packing.states()))?,
            c_n: upload(pack(cotangents.c_n, problem.hidden, packing.states()))?,
            input: like(problem.input)?,
            h_0: like(problem.h_0)?,
            c_0: like(problem.c_0)?,
            weights: gpu.alloc(weight_bytes)?,
        })
    }

    /// The arrays that a step writes.
    pub(super) fn results(&self) -> [&Memory; 4] {
        [&self.input, &self.h_0, &self.c_0, &self.weights]
    }
}
