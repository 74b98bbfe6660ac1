//! cuDNN's weight space, whose layout the weights' gradient shares.

use std::ops::Range;
use std::ptr;

use super::api::Handle;
use super::descriptors::{Network, Tensor};
use super::{Data, Problem, buffers};
use crate::cuda::Memory;
use crate::{Error, Result};

/// Every layer's parameters on the GPU.
pub(super) struct Weights {
    pub(super) space: Memory,
    /// For each layer and each of its [arrays](super::LayerWeights::arrays), the elements that hold each gate.
    places: Vec<[Vec<Range<usize>>; 4]>,
}

impl Weights {
    /// Gathers the parameters on the host, so that one copy does.
    pub(super) fn upload(handle: &Handle, network: &Network, problem: &Problem, data: Data) -> Result<Self> {
        let mut bytes = 0;
        // SAFETY: the handle and the descriptor are alive.
        unsafe { handle.api.cudnnGetRNNWeightSpaceSize(handle.raw.get(), network.get(), &mut bytes) }?;
        let space = handle.gpu.alloc(bytes)?;
        let element_bytes = buffers::element_bytes(data);
        let mut gathered = vec![0.0; bytes / element_bytes];
        let mut place = |address: u64, values: &[f32]| {
            let start = address.checked_sub(space.address())? as usize / element_bytes;
            gathered.get_mut(start..)?.get_mut(..values.len())?.copy_from_slice(values);
            Some(start..start + values.len())
        };
        let (gates, mut places) = (problem.cell.gates(), Vec::new());
        // cuDNN counts the two directions of a layer as two layers, forward first.
        for (index, layer) in problem.layers.iter().enumerate() {
            let misfit =
                || Error::InvalidArgument(format!("layer {index} does not fit in cuDNN's weight space"));
            let mut own: [Vec<_>; 4] = Default::default();
            // cuDNN numbers the input's gates and then the recurrent ones.
            for part in 0..2 * gates {
                let (side, gate) = (part / gates, part % gates);
                let (matrix, bias) = locate(handle, network, &space, index, part)?;
                for (array, address) in [(side, matrix), (2 + side, bias)] {
                    let values = layer.arrays()[array];
                    let size = values.len() / gates;
                    own[array].push(place(address, &values[gate * size..][..size]).ok_or_else(misfit)?);
                }
            }
            places.push(own);
        }
        buffers::write(&handle.gpu, data, &space, &gathered)?;
        Ok(Self { space, places })
    }

    /// Each layer's arrays, out of numbers that are laid out like the space.
    pub(super) fn scatter(&self, gathered: &[f32]) -> Vec<[Vec<f32>; 4]> {
        let array = |gates: &Vec<Range<usize>>| {
            gates.iter().map(|place| &gathered[place.clone()]).collect::<Vec<_>>().concat()
        };
        self.places.iter().map(|layer| layer.each_ref().map(array)).collect()
    }
}

/// The addresses of one gate's matrix and bias in the weight space.
fn locate(
    handle: &Handle,
    network: &Network,
    space: &Memory,
    layer: usize,
    part: usize,
) -> Result<(u64, u64)> {
    let (matrix_shape, bias_shape) = (Tensor::blank(handle.api)?, Tensor::blank(handle.api)?);
    let (mut matrix, mut bias) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the handle and the descriptors are alive, and cuDNN only computes addresses in the space.
    unsafe {
        handle.api.cudnnGetRNNWeightParams(
            handle.raw.get(),
            network.get(),
            layer as i32,
            space.bytes(),
            space.address() as _,
            part as i32,
            matrix_shape.get(),
            &mut matrix,
            bias_shape.get(),
            &mut bias,
        )
    }?;
    Ok((matrix as u64, bias as u64))
}
