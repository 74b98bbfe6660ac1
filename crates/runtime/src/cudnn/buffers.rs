//! Moving a problem's values to and from the GPU, in a method's data type.

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use super::method::Data;
use crate::Result;
use crate::cuda::{Gpu, Memory};

pub(super) fn element_bytes(data: Data) -> usize {
    match data {
        Data::F32 => 4,
        Data::F16 | Data::Bf16 => 2,
    }
}

pub(super) fn allocate(gpu: &Gpu, data: Data, elements: usize) -> Result<Memory> {
    gpu.alloc(elements.saturating_mul(element_bytes(data)))
}

pub(super) fn upload(gpu: &Gpu, data: Data, values: &[f32]) -> Result<Memory> {
    let memory = allocate(gpu, data, values.len())?;
    write(gpu, data, &memory, values)?;
    Ok(memory)
}

pub(super) fn download(gpu: &Gpu, data: Data, memory: &Memory) -> Result<Vec<f32>> {
    Ok(match data {
        Data::F32 => gpu.download(memory)?,
        Data::F16 => gpu.download_plain::<f16>(memory)?.to_f32_vec(),
        Data::Bf16 => gpu.download_plain::<bf16>(memory)?.to_f32_vec(),
    })
}

pub(super) fn write(gpu: &Gpu, data: Data, memory: &Memory, values: &[f32]) -> Result<()> {
    match data {
        Data::F32 => gpu.upload(memory, 0, values),
        Data::F16 => gpu.upload_plain(memory, 0, &Vec::<f16>::from_f32_slice(values)),
        Data::Bf16 => gpu.upload_plain(memory, 0, &Vec::<bf16>::from_f32_slice(values)),
    }
}
