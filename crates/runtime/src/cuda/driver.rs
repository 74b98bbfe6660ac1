//! Starting the CUDA driver and reading its results.

use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::error::narrow;
use crate::{Error, Result};

/// CUDA 12.8, the first with every driver function used here. cudarc panics on a missing one.
const OLDEST_VERSION: i32 = 12_080;

/// An opaque handle of the driver or of a library, which may cross threads.
#[derive(Debug)]
pub(crate) struct Raw<T>(*mut T);

// SAFETY: the pointer is never dereferenced here, and its owner locks it where the library requires that.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Copy for Raw<T> {}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Raw<T> {
    pub(super) fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    /// Takes the handle that `create` writes to its argument.
    pub(crate) fn create(create: impl FnOnce(&mut *mut T) -> Result<()>) -> Result<Self> {
        let mut pointer = std::ptr::null_mut();
        create(&mut pointer)?;
        Ok(Self(pointer))
    }

    pub(crate) fn get(self) -> *mut T {
        self.0
    }
}

/// Turns a driver status into a result.
pub(super) trait Check {
    /// `action` completes the sentence "the CUDA driver could not ...".
    fn check(self, action: &'static str) -> Result<()>;
}

impl Check for CUresult {
    fn check(self, action: &'static str) -> Result<()> {
        self.result().map_err(|error: DriverError| {
            let description = error.error_string().unwrap_or(c"no description").to_string_lossy();
            Error::Driver { action, message: format!("{self:?} ({description})") }
        })
    }
}

/// The CUDA version that the installed driver supports, as 1000 * major + 10 * minor.
pub(super) fn version() -> Option<i32> {
    static VERSION: OnceLock<Option<i32>> = OnceLock::new();
    *VERSION.get_or_init(|| {
        let mut version = 0;
        // SAFETY: the driver is called only once it is known to load, and every driver has this function.
        let found =
            unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut version).result().is_ok() };
        found.then_some(version)
    })
}

/// Starts the driver and counts its GPUs. No other driver call may come before this one succeeds.
pub(super) fn device_count() -> Result<usize> {
    require_recent(version())?;
    // SAFETY: the driver is present, and the call may be repeated.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
        status => status.check("start")?,
    }
    let mut count = 0;
    // SAFETY: the driver has started.
    unsafe { sys::cuDeviceGetCount(&mut count) }.check("count the GPUs")?;
    Ok(count as usize)
}

/// The compute capability of each GPU, without opening any. Empty without a driver.
pub(super) fn capabilities() -> Vec<(u32, u32)> {
    let of = |ordinal| capability(device(ordinal)?);
    (0..device_count().unwrap_or(0)).flat_map(of).collect()
}

/// The GPU of this number, which must be below [`device_count`].
pub(super) fn device(ordinal: usize) -> Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: the driver has started, since it has counted its GPUs.
    unsafe { sys::cuDeviceGet(&mut device, narrow("the GPU's number", ordinal)?) }.check("find the GPU")?;
    Ok(device)
}

pub(super) fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the device came from the started driver.
    unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }.check("describe the GPU")?;
    Ok(value as u32)
}

/// The major and minor version of a GPU's architecture.
pub(super) fn capability(device: sys::CUdevice) -> Result<(u32, u32)> {
    Ok((
        attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    ))
}

pub(super) fn show_version(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn require_recent(version: Option<i32>) -> Result<()> {
    let reason = match version {
        Some(OLDEST_VERSION..) => return Ok(()),
        Some(old) => format!("the installed one supports CUDA {}", show_version(old)),
        None => "no working libcuda.so.1 was found".to_owned(),
    };
    let remedy = "install version 570 or newer (on Ubuntu, `sudo ubuntu-drivers install`), or start a container with \
                  `--gpus all`";
    Err(Error::Missing { library: "the NVIDIA driver", reason, remedy: remedy.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_or_old_driver_is_an_error_that_says_what_to_install() {
        assert!(require_recent(None).unwrap_err().to_string().contains("install version 570"));
        assert!(require_recent(Some(12_040)).unwrap_err().to_string().contains("CUDA 12.4"));
        assert!(require_recent(Some(13_000)).is_ok());
    }
}
