//! A problem's arrays on the GPU. Uploading them takes far longer than a run, so its methods share them.

use super::api::Handle;
use super::backward::Backward;
use super::descriptors::Network;
use super::packing::{Packing, pack};
use super::weights::Weights;
use super::{Data, Problem, buffers};
use crate::Result;
use crate::cuda::Memory;

/// What the latest method of one problem left on the GPU for the next.
#[derive(Default)]
pub struct Uploaded(Option<Arrays>);

/// Clones are the same memory.
#[derive(Clone)]
pub(super) struct Arrays {
    pub data: Data,
    pub weights: Weights,
    pub lengths: Memory,
    pub input: Memory,
    pub h_0: Memory,
    /// Like `c_n`, empty and so null for a GRU.
    pub c_0: Memory,
    pub output: Memory,
    pub h_n: Memory,
    pub c_n: Memory,
    pub backward: Option<Backward>,
}

impl Uploaded {
    /// The arrays as this network takes them.
    pub(super) fn suiting(
        &mut self,
        handle: &Handle,
        network: &Network,
        problem: &Problem,
        data: Data,
    ) -> Result<Arrays> {
        let arrays = match self.0.take().filter(|arrays| arrays.data == data) {
            Some(arrays) if arrays.weights.suit(handle, network, problem, data)? => arrays,
            _ => Arrays::upload(handle, network, problem, data)?,
        };
        Ok(self.0.insert(arrays).clone())
    }
}

impl Arrays {
    fn upload(handle: &Handle, network: &Network, problem: &Problem, data: Data) -> Result<Self> {
        let (gpu, hidden, packing) = (&handle.gpu, problem.hidden, Packing::of(problem));
        let lengths = gpu.alloc(problem.batch * size_of::<i32>())?;
        gpu.upload_plain(&lengths, 0, &packing.lengths)?;
        let weights = Weights::upload(handle, network, problem, data)?;
        let backward = |given| Backward::new(gpu, problem, data, given, &packing, weights.space.bytes());
        let outputs = problem.length * problem.batch * problem.directions() * hidden;
        Ok(Self {
            data,
            backward: problem.cotangents.map(backward).transpose()?,
            weights,
            lengths,
            input: buffers::upload(gpu, data, &pack(problem.input, problem.input_width, packing.steps()))?,
            h_0: buffers::upload(gpu, data, &pack(problem.h_0, hidden, packing.states()))?,
            c_0: buffers::upload(gpu, data, &pack(problem.c_0, hidden, packing.states()))?,
            output: buffers::allocate(gpu, data, outputs)?,
            h_n: buffers::allocate(gpu, data, problem.h_0.len())?,
            c_n: buffers::allocate(gpu, data, problem.c_0.len())?,
        })
    }
}
