//! Moving a problem's values to and from the GPU, in its precision.

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use crate::Result;
use crate::cuda::{Gpu, Memory, Operands};

pub(super) fn element_bytes(precision: Operands) -> usize {
    match precision {
        Operands::F32 | Operands::Tf32 => 4,
        Operands::F16 | Operands::Bf16 => 2,
    }
}

pub(super) fn allocate(gpu: &Gpu, precision: Operands, elements: usize) -> Result<Memory> {
    gpu.alloc(elements.saturating_mul(element_bytes(precision)))
}

pub(super) fn upload(gpu: &Gpu, precision: Operands, values: &[f32]) -> Result<Memory> {
    let memory = allocate(gpu, precision, values.len())?;
    write(gpu, precision, &memory, values)?;
    Ok(memory)
}

pub(super) fn download(gpu: &Gpu, precision: Operands, memory: &Memory) -> Result<Vec<f32>> {
    Ok(match precision {
        Operands::F32 | Operands::Tf32 => gpu.download(memory)?,
        Operands::F16 => gpu.download_plain::<f16>(memory)?.to_f32_vec(),
        Operands::Bf16 => gpu.download_plain::<bf16>(memory)?.to_f32_vec(),
    })
}

pub(super) fn write(gpu: &Gpu, precision: Operands, memory: &Memory, values: &[f32]) -> Result<()> {
    match precision {
        Operands::F32 | Operands::Tf32 => gpu.upload(memory, 0, values),
        Operands::F16 => gpu.upload_plain(memory, 0, &Vec::<f16>::from_f32_slice(values)),
        Operands::Bf16 => gpu.upload_plain(memory, 0, &Vec::<bf16>::from_f32_slice(values)),
    }
}
