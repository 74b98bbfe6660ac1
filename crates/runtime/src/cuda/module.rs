//! Compiled kernels loaded on a GPU, and what they need to run.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUresult};

use super::context::Context;
use super::driver::{Check, Raw};
use super::launch::cluster_attribute;
use super::{Gpu, LaunchShape};
use crate::error::narrow;
use crate::{Error, Result};

/// Loaded kernels. It is unloaded with its last clone or function, after the work in flight.
#[derive(Debug, Clone)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    context: Context,
    raw: Raw<sys::CUmod_st>,
}

/// A kernel, which keeps its module loaded.
#[derive(Debug, Clone)]
pub struct Function {
    module: Module,
    pub(super) raw: Raw<sys::CUfunc_st>,
}

/// What the compiler gave a kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resources {
    /// Registers per thread.
    pub registers: u32,
    /// Local memory per thread: its stack and spilled registers.
    pub local_bytes: u32,
    /// Shared memory per block, besides what a launch asks for.
    pub static_shared_bytes: u32,
}

impl Gpu {
    /// Loads a whole CUBIN or PTX, as [`compile`](super::compile) returned it.
    pub fn load(&self, code: &[u8]) -> Result<Module> {
        // The driver takes no length: an ELF file states its own, and it scans anything else as text up to a NUL.
        const ELF_HEADER_BYTES: usize = 64;
        let is_whole = match code.starts_with(b"\x7fELF") {
            true => code.len() >= ELF_HEADER_BYTES,
            false => code.starts_with(b"//") && code.ends_with(b"\0"),
        };
        if !is_whole {
            return Err(Error::InvalidArgument("the kernels' code is neither a CUBIN nor PTX".into()));
        }
        let _bound = self.context().bind()?;
        let raw = Raw::create(|out| {
            // SAFETY: the context is bound, and the code shows the driver where it ends.
            unsafe { sys::cuModuleLoadData(out, code.as_ptr().cast()) }.check("load a kernel")
        })?;
        Ok(Module(Arc::new(Loaded { context: self.context(), raw })))
    }
}

impl Module {
    /// Finds an `extern "C"` kernel.
    pub fn function(&self, name: &str) -> Result<Function> {
        let unknown = || Error::InvalidArgument(format!("the module has no kernel named {name:?}"));
        let c_name = CString::new(name).map_err(|_| unknown())?;
        let _bound = self.0.context.bind()?;
        let raw = Raw::create(|out| {
            // SAFETY: the module is loaded and the name ends in a NUL.
            match unsafe { sys::cuModuleGetFunction(out, self.0.raw.get(), c_name.as_ptr()) } {
                CUresult::CUDA_ERROR_NOT_FOUND => Err(unknown()),
                status => status.check("find a kernel"),
            }
        })?;
        Ok(Function { module: self.clone(), raw })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: no function of the module is left, and its launches have ended.
        self.context.release(move || _ = unsafe { sys::cuModuleUnload(raw.get()) });
    }
}

impl Function {
    /// Lets launches ask for this much dynamic shared memory; the default allows 48 KiB in all.
    pub fn allow_shared_bytes(&self, bytes: u32) -> Result<()> {
        let bytes = narrow("the shared memory", bytes)?;
        self.set(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes, "reserve shared memory")
    }

    /// Lets launches use clusters of more than 8 blocks.
    pub fn allow_large_clusters(&self) -> Result<()> {
        self.set(Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1, "allow large clusters")
    }

    /// The kernel's registers and fixed memory.
    pub fn resources(&self) -> Result<Resources> {
        let read = |attribute| {
            // SAFETY: the function's module is loaded.
            self.query(|out, function| unsafe { sys::cuFuncGetAttribute(out, attribute, function) })
        };
        Ok(Resources {
            registers: read(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            local_bytes: read(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?,
            static_shared_bytes: read(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?,
        })
    }

    /// How many such blocks fit on one multiprocessor. Allow the shared memory first.
    pub fn blocks_per_sm(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let threads = narrow("the block size", threads)?;
        // SAFETY: the function's module is loaded.
        self.query(|out, function| unsafe {
            sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, threads, shared_bytes as usize)
        })
    }

    /// How many clusters of `cluster` such blocks fit on the GPU at once. Allow their size and memory first.
    pub fn resident_clusters(&self, cluster: u32, threads: u32, shared_bytes: u32) -> Result<u32> {
        let shape = LaunchShape { shared_bytes, cluster, ..LaunchShape::new([cluster, 1, 1], threads) };
        let mut attributes = [cluster_attribute(cluster)];
        let config = shape.config(std::ptr::null_mut(), &mut attributes);
        // SAFETY: the function's module is loaded, and the attributes outlive the call.
        self.query(|out, function| unsafe { sys::cuOccupancyMaxActiveClusters(out, function, &config) })
    }

    fn set(&self, attribute: Attribute, value: i32, action: &'static str) -> Result<()> {
        let _bound = self.module.0.context.bind()?;
        // SAFETY: the function's module is loaded.
        unsafe { sys::cuFuncSetAttribute(self.raw.get(), attribute, value) }.check(action)
    }

    fn query(&self, ask: impl FnOnce(&mut i32, sys::CUfunction) -> CUresult) -> Result<u32> {
        let _bound = self.module.0.context.bind()?;
        let mut value = 0;
        ask(&mut value, self.raw.get()).check("describe a kernel")?;
        Ok(value as u32)
    }
}
