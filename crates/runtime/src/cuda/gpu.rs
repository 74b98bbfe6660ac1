//! A GPU and one queue of work on it.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::{Arc, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::context::Context;
use super::driver::{self, Check, Raw};
use crate::{Error, Result};

/// What plans and profiles need to know about a GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Properties {
    /// The product name.
    pub name: String,
    /// The major and minor version of the architecture.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub sm_count: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes_per_block: u32,
    /// The size of the L2 cache.
    pub l2_bytes: u32,
    /// The most threads resident on one multiprocessor.
    pub max_threads_per_sm: u32,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// The peak clock of the multiprocessors, or 0 if the driver does not tell.
    pub clock_khz: u32,
    /// The same for the memory.
    pub memory_clock_khz: u32,
    /// The width of the memory's bus, or 0.
    pub memory_bus_bits: u32,
}

/// A GPU's primary context and one non-blocking stream, which clones share. Any thread may use it.
#[derive(Debug, Clone)]
pub struct Gpu {
    properties: Arc<Properties>,
    stream: Arc<Stream>,
}

#[derive(Debug)]
struct Stream {
    context: Context,
    raw: Raw<sys::CUstream_st>,
    /// Written during a capture, so that other threads' work waits instead of joining the graph.
    access: RwLock<()>,
    is_foreign: bool,
}

thread_local! {
    /// The stream that this thread has reserved, or null.
    static RESERVED: Cell<sys::CUstream> = const { Cell::new(std::ptr::null_mut()) };
}

impl Gpu {
    /// Opens the GPU with this number, counting from 0.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = driver::device_count()?;
        if ordinal >= count {
            let names = (0..count).map(|other| Ok(Properties::of(driver::device(other)?)?.name));
            return Err(Error::NoDevice { ordinal, names: names.collect::<Result<_>>()? });
        }
        let device = driver::device(ordinal)?;
        let properties = Arc::new(Properties::of(device)?);
        Ok(Self { properties, stream: Stream::new(Context::retain(device)?)? })
    }

    /// The same GPU with an independent stream. Memory and functions can be used on both.
    pub fn with_new_stream(&self) -> Result<Self> {
        Ok(Self { properties: self.properties.clone(), stream: Stream::new(self.context())? })
    }

    /// The same GPU with a stream that other code owns, where 0 is the default stream.
    ///
    /// # Safety
    ///
    /// The stream must belong to this GPU's primary context, and outlive the result.
    pub(crate) unsafe fn on_foreign_stream(&self, stream: u64) -> Self {
        let (context, raw) = (self.context(), Raw::new(stream as sys::CUstream));
        let stream = Arc::new(Stream { context, raw, access: RwLock::new(()), is_foreign: true });
        Self { properties: self.properties.clone(), stream }
    }

    /// The GPU's name and limits.
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// Waits for all work queued on this stream.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.on_stream(|stream| unsafe { sys::cuStreamSynchronize(stream) }.check("finish the queued work"))
    }

    pub(crate) fn context(&self) -> Context {
        self.stream.context
    }

    /// Runs `enqueue` with the context bound and no other thread capturing the stream. Calls must not nest.
    pub(crate) fn on_stream<T>(&self, enqueue: impl FnOnce(sys::CUstream) -> Result<T>) -> Result<T> {
        let stream = self.stream.raw.get();
        let _shared = (RESERVED.get() != stream)
            .then(|| self.stream.access.read().unwrap_or_else(PoisonError::into_inner));
        let _bound = self.context().bind()?;
        enqueue(stream)
    }

    /// Runs `capture` while only this thread may use the stream.
    pub(super) fn reserve_stream<T>(&self, capture: impl FnOnce(sys::CUstream) -> Result<T>) -> Result<T> {
        struct Reservation;
        impl Drop for Reservation {
            fn drop(&mut self) {
                RESERVED.set(std::ptr::null_mut());
            }
        }

        if !RESERVED.get().is_null() {
            return Err(Error::InvalidArgument("a graph cannot be captured inside another capture".into()));
        }
        let _exclusive = self.stream.access.write().unwrap_or_else(PoisonError::into_inner);
        let _reservation = Reservation;
        RESERVED.set(self.stream.raw.get());
        self.on_stream(capture)
    }
}

impl Stream {
    fn new(context: Context) -> Result<Arc<Self>> {
        let _bound = context.bind()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is bound.
        let raw = Raw::create(|out| unsafe { sys::cuStreamCreate(out, flags) }.check("create a stream"))?;
        Ok(Arc::new(Self { context, raw, access: RwLock::new(()), is_foreign: false }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let raw = self.raw;
        if !self.is_foreign {
            // SAFETY: this was the stream's only owner.
            self.context.release(move || _ = unsafe { sys::cuStreamDestroy_v2(raw.get()) });
        }
    }
}

impl Properties {
    fn of(device: sys::CUdevice) -> Result<Self> {
        let read = |attribute| driver::attribute(device, attribute);
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) }.check("name the GPU")?;
        let mut memory_bytes = 0;
        // SAFETY: the device came from the started driver.
        unsafe { sys::cuDeviceTotalMem_v2(&mut memory_bytes, device) }.check("describe the GPU")?;
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            compute_capability: driver::capability(device)?,
            sm_count: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_block: read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            max_threads_per_sm: read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            memory_bytes,
            clock_khz: read(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE).unwrap_or(0),
            memory_clock_khz: read(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0),
            memory_bus_bits: read(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0),
        })
    }
}
