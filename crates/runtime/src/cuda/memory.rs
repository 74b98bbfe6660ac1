//! Memory that kernels can address, and copies to and from it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys::{self, CUresult};

use super::context::Context;
use super::driver::Check;
use super::mapped::Mapped;
use super::{Gpu, HostFlag};
use crate::{Error, Result};

/// An allocation on a GPU, or part of one. Clones are the same memory.
/// Dropping the last that refers to an allocation waits for the work in flight on every stream.
#[derive(Clone, Debug)]
pub struct Memory {
    address: u64,
    bytes: usize,
    /// What keeps it allocated.
    owner: Arc<dyn Any + Send + Sync>,
}

struct Allocation {
    context: Context,
    address: u64,
}

impl Memory {
    /// The device address. An allocation's is aligned to 256 bytes, or 0 if it is empty.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Some of its bytes.
    pub fn part(&self, offset: usize, bytes: usize) -> Result<Self> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            let room = self.bytes;
            return Err(Error::InvalidArgument(format!(
                "{bytes} bytes at offset {offset} do not fit in an allocation of {room}"
            )));
        }
        Ok(Self { address: self.address + offset as u64, bytes, owner: self.owner.clone() })
    }

    /// Whether it is from [`Gpu::alloc_on_host`].
    pub fn is_on_host(&self) -> bool {
        self.owner.is::<Mapped>()
    }

    fn on_host(&self) -> Option<&[AtomicU32]> {
        let mapped = self.owner.downcast_ref::<Mapped>()?;
        let first = (self.address - mapped.address) as usize / size_of::<u32>();
        Some(&mapped.words()[first..][..self.bytes / size_of::<u32>()])
    }

    /// Both as one, if `next` follows it in the same allocation.
    pub(crate) fn join(&self, next: &Self) -> Option<Self> {
        let follows =
            Arc::ptr_eq(&self.owner, &next.owner) && self.address + self.bytes as u64 == next.address;
        follows.then(|| Self { bytes: self.bytes + next.bytes, ..self.clone() })
    }

    /// The word of a flag, for kernels to read.
    pub(crate) fn of_flag(flag: &Arc<HostFlag>) -> Self {
        Self { address: flag.address(), bytes: size_of::<u32>(), owner: flag.clone() }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let address = self.address;
        if address != 0 {
            // SAFETY: this was the allocation's only owner, and the work that used it has ended.
            self.context.release(move || _ = unsafe { sys::cuMemFree_v2(address) });
        }
    }
}

/// A number type without padding, for which every bit pattern is a value.
pub(crate) trait Plain: Copy + Default {}

impl Plain for f32 {}
impl Plain for i32 {}
impl Plain for half::f16 {}
impl Plain for half::bf16 {}

impl Gpu {
    /// Allocates uninitialised memory; 0 bytes are allowed.
    pub fn alloc(&self, bytes: usize) -> Result<Memory> {
        let mut address = 0;
        if bytes > 0 {
            let _bound = self.context().bind()?;
            // SAFETY: the context is bound.
            match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    return Err(Error::OutOfMemory { needed: bytes, room: self.room().ok() });
                }
                status => status.check("allocate memory")?,
            }
        }
        Ok(Memory { address, bytes, owner: Arc::new(Allocation { context: self.context(), address }) })
    }

    /// Allocates one or more words of the host's memory. Kernels reach them slowly, but a download needs no copy.
    pub fn alloc_on_host(&self, words: usize) -> Result<Memory> {
        let mapped = Mapped::new(self, words)?;
        Ok(Memory { address: mapped.address, bytes: words * size_of::<u32>(), owner: Arc::new(mapped) })
    }

    /// Allocates memory, and queues its zeroing.
    pub fn zeros(&self, bytes: usize) -> Result<Memory> {
        let memory = self.alloc(bytes)?;
        self.fill(&memory, 0).map(|()| memory)
    }

    /// The free and the total bytes of the GPU's memory.
    pub fn room(&self) -> Result<(usize, usize)> {
        let _bound = self.context().bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is bound.
        unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }.check("measure the free memory")?;
        Ok((free, total))
    }

    /// Queues the setting of every byte of `memory`.
    pub fn fill(&self, memory: &Memory, byte: u8) -> Result<()> {
        if memory.bytes == 0 {
            return Ok(());
        }
        self.on_stream(|stream| {
            // SAFETY: the range is the allocation, which is not freed before queued work ends.
            unsafe { sys::cuMemsetD8Async(memory.address, byte, memory.bytes, stream) }.check("fill memory")
        })
    }

    /// Queues the setting of every `f32` in `memory`, which is not empty.
    pub fn fill_with(&self, memory: &Memory, number: f32) -> Result<()> {
        let count = memory.bytes / size_of::<f32>();
        self.on_stream(|stream| {
            // SAFETY: the range is within the allocation, which is not freed before queued work ends.
            unsafe { sys::cuMemsetD32Async(memory.address, number.to_bits(), count, stream) }
                .check("fill memory")
        })
    }

    /// Queues a copy of all of `source` to the start of `target`, which it must not overlap.
    pub fn copy(&self, target: &Memory, source: &Memory) -> Result<()> {
        let target = target.part(0, source.bytes)?;
        self.on_stream(|stream| {
            // SAFETY: both ranges are within their allocations, which are not freed before queued work ends.
            unsafe { sys::cuMemcpyDtoDAsync_v2(target.address, source.address, source.bytes, stream) }
                .check("copy within the GPU")
        })
    }

    /// Copies `values` into `memory` after the work queued on this stream, and waits for the copy.
    pub fn upload(&self, memory: &Memory, offset_bytes: usize, values: &[f32]) -> Result<()> {
        self.upload_plain(memory, offset_bytes, values)
    }

    /// Reads every whole `f32` in `memory` after the work queued on this stream.
    pub fn download(&self, memory: &Memory) -> Result<Vec<f32>> {
        let Some(words) = memory.on_host() else { return self.download_plain(memory) };
        self.synchronize()?;
        Ok(words.iter().map(|word| f32::from_bits(word.load(Ordering::Relaxed))).collect())
    }

    pub(crate) fn upload_plain<T: Plain>(
        &self,
        memory: &Memory,
        offset_bytes: usize,
        values: &[T],
    ) -> Result<()> {
        let bytes = size_of_val(values);
        let target = memory.part(offset_bytes, bytes)?.address;
        if bytes > 0 {
            self.on_stream(|stream| {
                // SAFETY: both ranges are in bounds, and `values` is borrowed until the wait below ends.
                unsafe { sys::cuMemcpyHtoDAsync_v2(target, values.as_ptr().cast(), bytes, stream) }
                    .check("copy to the GPU")
            })?;
        }
        self.synchronize()
    }

    pub(crate) fn download_plain<T: Plain>(&self, memory: &Memory) -> Result<Vec<T>> {
        let (mut values, count) = (Vec::new(), memory.bytes / size_of::<T>());
        values.try_reserve_exact(count).map_err(|_| Error::OutOfHostMemory { needed: memory.bytes })?;
        values.resize(count, T::default());
        let bytes = size_of_val(values.as_slice());
        if bytes > 0 {
            self.on_stream(|stream| {
                // SAFETY: both ranges are in bounds, and `values` is untouched until the wait below ends.
                unsafe {
                    sys::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), memory.address, bytes, stream)
                }
                .check("copy from the GPU")
            })?;
        }
        self.synchronize()?;
        Ok(values)
    }
}
