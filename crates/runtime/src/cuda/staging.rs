//! Copies through pinned host memory, which go on while the GPU computes and the host works.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUresult};

use super::driver::{Check, Raw};
use super::{Gpu, Memory};
use crate::{Error, Result};

/// Pinned memory with a stream of its own. Only that stream copies to or from it, and the host waits for the
/// stream before it touches the memory.
#[derive(Debug)]
pub struct Staging {
    gpu: Gpu,
    /// The memory, and how many numbers it holds. All are initialised.
    pinned: Option<(Raw<c_void>, usize)>,
}

impl Staging {
    /// It holds no memory until the first copy, and then as much as the largest has needed.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { gpu: gpu.with_new_stream()?, pinned: None })
    }

    /// Starts copying each array to the start of its memory, which no other work may use until the next wait.
    pub fn start_upload(&mut self, copies: &[(&Memory, &[f32])]) -> Result<()> {
        self.reserve(copies.iter().map(|&(memory, values)| (memory, values.len())))?;
        let (gpu, mut rest) = (self.gpu.clone(), self.wait()?);
        for (memory, values) in copies.iter().filter(|(_, values)| !values.is_empty()) {
            let part;
            (part, rest) = rest.split_at_mut(values.len());
            let bytes = size_of_val(part);
            part.copy_from_slice(values);
            gpu.on_stream(|stream| {
                // SAFETY: both ranges are in bounds, and `part` is untouched until the stream is waited for.
                unsafe { sys::cuMemcpyHtoDAsync_v2(memory.address(), part.as_ptr().cast(), bytes, stream) }
                    .check("copy to the GPU")
            })?;
        }
        Ok(())
    }

    /// Starts copying so many numbers from each memory, whose writers must have ended. They arrive end to end.
    pub fn start_download(&mut self, copies: &[(&Memory, usize)]) -> Result<()> {
        self.reserve(copies.iter().copied())?;
        let (gpu, mut rest) = (self.gpu.clone(), self.wait()?);
        for &(memory, count) in copies.iter().filter(|&&(_, count)| count > 0) {
            let part;
            (part, rest) = rest.split_at_mut(count);
            let (target, bytes) = (part.as_mut_ptr().cast(), count * size_of::<f32>());
            gpu.on_stream(|stream| {
                // SAFETY: both ranges are in bounds, and `part` is untouched until the stream is waited for.
                unsafe { sys::cuMemcpyDtoHAsync_v2(target, memory.address(), bytes, stream) }
                    .check("copy from the GPU")
            })?;
        }
        Ok(())
    }

    /// Waits for the copies, and gives all the pinned memory.
    pub fn wait(&mut self) -> Result<&mut [f32]> {
        self.gpu.synchronize()?;
        let Some((host, count)) = self.pinned else { return Ok(&mut []) };
        // SAFETY: the memory is aligned and initialised, no copy is in flight, and `self` stays borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(host.get().cast(), count) })
    }

    /// Makes room for copies of so many numbers, and checks that each fits its device memory.
    fn reserve<'m>(&mut self, copies: impl Iterator<Item = (&'m Memory, usize)>) -> Result<()> {
        let mut total = 0;
        for (memory, count) in copies {
            let room = memory.bytes() / size_of::<f32>();
            if count > room {
                return Err(Error::InvalidArgument(format!("{count} numbers do not fit in room for {room}")));
            }
            total += count;
        }
        if total <= self.pinned.map_or(0, |(_, count)| count) {
            return Ok(());
        }
        self.release();
        let _bound = self.gpu.context().bind()?;
        let bytes = total * size_of::<f32>();
        // SAFETY: the context is bound.
        let host = Raw::create(|out| match unsafe { sys::cuMemHostAlloc(out, bytes, 0) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfHostMemory { needed: bytes }),
            status => status.check("allocate pinned memory"),
        })?;
        // SAFETY: the allocation has this many bytes.
        unsafe { host.get().cast::<u8>().write_bytes(0, bytes) };
        self.pinned = Some((host, total));
        Ok(())
    }

    fn release(&mut self) {
        if let Some((host, _)) = self.pinned.take() {
            // SAFETY: this was the allocation's only owner, and the copies that used it have ended.
            self.gpu.context().release(move || _ = unsafe { sys::cuMemFreeHost(host.get()) });
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.release();
    }
}
