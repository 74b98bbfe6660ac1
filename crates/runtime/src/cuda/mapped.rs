//! Pinned host memory that kernels can address, so that the host sees what they write without a copy.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys;

use super::Gpu;
use super::context::Context;
use super::driver::{Check, Raw};
use crate::Result;

/// Some words, initially 0.
#[derive(Debug)]
pub(super) struct Mapped {
    context: Context,
    host: Raw<c_void>,
    words: usize,
    /// Where kernels see it.
    pub address: u64,
}

impl Mapped {
    pub fn new(gpu: &Gpu, words: usize) -> Result<Self> {
        let (_bound, bytes) = (gpu.context().bind()?, words * size_of::<u32>());
        let host = Raw::create(|out| {
            // SAFETY: the context is bound.
            unsafe { sys::cuMemHostAlloc(out, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP) }
                .check("allocate pinned memory")
        })?;
        let mut mapped = Self { context: gpu.context(), host, words, address: 0 };
        // SAFETY: the allocation has this many bytes, and is mapped.
        unsafe {
            host.get().cast::<u8>().write_bytes(0, bytes);
            sys::cuMemHostGetDevicePointer_v2(&mut mapped.address, host.get(), 0)
                .check("map pinned memory")?;
        }
        Ok(mapped)
    }

    /// They are atomic since a kernel may write them at any time.
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the words are aligned and initialised, live as long as `self`, and the host accesses them only here.
        unsafe { std::slice::from_raw_parts(self.host.get().cast(), self.words) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let host = self.host;
        // SAFETY: this was the allocation's only owner, and the work that used it has ended.
        self.context.release(move || _ = unsafe { sys::cuMemFreeHost(host.get()) });
    }
}

/// One `u32` in host memory, initially 0, through which a kernel can report.
#[derive(Debug)]
pub struct HostFlag(Mapped);

impl HostFlag {
    /// The address at which kernels see the flag.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Reads the flag, without waiting for the GPU.
    pub fn get(&self) -> u32 {
        self.0.words()[0].load(Ordering::Acquire)
    }

    /// Reads the flag and clears it.
    pub fn take(&self) -> u32 {
        // Only a flag that was seen is written, so that a report on its way cannot be lost.
        if self.get() == 0 { 0 } else { self.0.words()[0].swap(0, Ordering::AcqRel) }
    }
}

impl Gpu {
    /// Allocates a flag in pinned host memory that this GPU can write.
    pub fn host_flag(&self) -> Result<HostFlag> {
        Mapped::new(self, 1).map(HostFlag)
    }
}
