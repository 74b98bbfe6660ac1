//! Named ranges for Nsight's timelines. Unless a tool is attached, nothing is loaded and nothing is called.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::libraries::NVTX;
use crate::Result;

/// NVIDIA's tools set this in the processes that they launch.
const TOOL_VARIABLE: &str = "NVTX_INJECTION64_PATH";

/// The way to a tool that is listening.
#[derive(Clone, Copy, Debug)]
pub struct Nvtx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
}

/// Ends its range when dropped. Ranges belong to a thread, so it cannot be sent to another.
#[must_use]
pub struct OpenRange(Nvtx, PhantomData<*const ()>);

impl Nvtx {
    /// None without a tool, or without the library.
    pub fn attached() -> Option<Self> {
        static ATTACHED: OnceLock<Option<Nvtx>> = OnceLock::new();
        *ATTACHED.get_or_init(|| std::env::var_os(TOOL_VARIABLE).and_then(|_| Self::load().ok()))
    }

    fn load() -> Result<Self> {
        // SAFETY: these are the signatures in nvToolsExt.h.
        unsafe { Ok(Self { push: NVTX.function("nvtxRangePushA")?, pop: NVTX.function("nvtxRangePop")? }) }
    }

    /// Starts a range on this thread.
    pub fn open(self, name: &CStr) -> OpenRange {
        // SAFETY: the name ends in a NUL, and the tool copies it.
        unsafe { (self.push)(name.as_ptr()) };
        OpenRange(self, PhantomData)
    }
}

impl Drop for OpenRange {
    fn drop(&mut self) {
        // SAFETY: this thread has pushed the range.
        unsafe { (self.0.pop)() };
    }
}
