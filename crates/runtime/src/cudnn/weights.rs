//! cuDNN's weight space, whose layout the weights' gradient shares.

use std::ops::Range;
use std::ptr;

use super::api::Handle;
use super::descriptors::{Network, Tensor};
use super::{Data, Problem, buffers};
use crate::cuda::Memory;
use crate::{Error, Result};

/// Every layer's parameters on the GPU.
#[derive(Clone)]
pub(super) struct Weights {
    pub(super) space: Memory,
    places: Places,
}

/// For each layer and each of its [arrays](super::LayerWeights::arrays), the elements that hold each gate.
type Places = Vec<[Vec<Range<usize>>; 4]>;

impl Weights {
    /// Gathers the parameters on the host, so that one copy does.
    pub(super) fn upload(handle: &Handle, network: &Network, problem: &Problem, data: Data) -> Result<Self> {
        let space = handle.gpu.alloc(space_bytes(handle, network)?)?;
        let places = places(handle, network, &space, problem, data)?;
        let mut gathered = vec![0.0; space.bytes() / buffers::element_bytes(data)];
        for (layer, own) in problem.layers.iter().zip(&places) {
            for (values, gates) in layer.arrays().into_iter().zip(own) {
                for (values, place) in values.chunks(values.len() / gates.len()).zip(gates) {
                    gathered[place.clone()].copy_from_slice(values);
                }
            }
        }
        buffers::write(&handle.gpu, data, &space, &gathered)?;
        Ok(Self { space, places })
    }

    /// Whether another network of the same problem and data type lays its weights out in the same way.
    pub(super) fn suit(
        &self,
        handle: &Handle,
        network: &Network,
        problem: &Problem,
        data: Data,
    ) -> Result<bool> {
        Ok(space_bytes(handle, network)? == self.space.bytes()
            && places(handle, network, &self.space, problem, data)? == self.places)
    }

    /// Each layer's arrays, out of numbers that are laid out like the space.
    pub(super) fn scatter(&self, gathered: &[f32]) -> Vec<[Vec<f32>; 4]> {
        let array = |gates: &Vec<Range<usize>>| {
            gates.iter().map(|place| &gathered[place.clone()]).collect::<Vec<_>>().concat()
        };
        self.places.iter().map(|layer| layer.each_ref().map(array)).collect()
    }
}

fn space_bytes(handle: &Handle, network: &Network) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: the handle and the descriptor are alive.
    unsafe { handle.api.cudnnGetRNNWeightSpaceSize(handle.raw.get(), network.get(), &mut bytes) }?;
    Ok(bytes)
}

fn places(
    handle: &Handle,
    network: &Network,
    space: &Memory,
    problem: &Problem,
    data: Data,
) -> Result<Places> {
    let (gates, element_bytes) = (problem.cell.gates(), buffers::element_bytes(data));
    let place = |address: u64, count: usize| {
        let start = address.checked_sub(space.address())? as usize / element_bytes;
        (start + count <= space.bytes() / element_bytes).then_some(start..start + count)
    };
    let mut places = Vec::new();
    // cuDNN counts the two directions of a layer as two layers, forward first.
    for (index, layer) in problem.layers.iter().enumerate() {
        let misfit = || Error::InvalidArgument(format!("layer {index} does not fit in cuDNN's weight space"));
        let mut own: [Vec<_>; 4] = Default::default();
        // cuDNN numbers the input's gates and then the recurrent ones.
        for part in 0..2 * gates {
            let (matrix, bias) = locate(handle, network, space, index, part)?;
            for (array, address) in [(part / gates, matrix), (2 + part / gates, bias)] {
                own[array].push(place(address, layer.arrays()[array].len() / gates).ok_or_else(misfit)?);
            }
        }
        places.push(own);
    }
    Ok(places)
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
