//! A GPU's primary context, and the release of resources that its streams may still be using.
//!
//! Releasing waits for the whole context, and such a wait invalidates every graph capture in progress, on any
//! thread and in any capture mode. So releases are put off until no capture is open.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;

use super::driver::{Check, Raw};
use crate::Result;

/// A primary context. It is kept until the process ends, so that no resource can outlive it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Context(Raw<sys::CUctx_st>);

impl Context {
    pub(super) fn retain(device: sys::CUdevice) -> Result<Self> {
        // SAFETY: the device came from the started driver.
        Raw::create(|out| unsafe { sys::cuDevicePrimaryCtxRetain(out, device) }.check("open the GPU"))
            .map(Self)
    }

    /// Makes this the calling thread's context until the result is dropped.
    ///
    /// Other libraries, such as PyTorch, take the thread's context for its current GPU, so it must not stay changed.
    pub(crate) fn bind(self) -> Result<Binding> {
        // SAFETY: the driver has started, since it gave this context.
        let previous = Raw::create(|out| unsafe { sys::cuCtxGetCurrent(out) }.check("select the GPU"))?.get();
        if previous == self.0.get() {
            return Ok(Binding { previous: None });
        }
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxSetCurrent(self.0.get()) }.check("select the GPU")?;
        Ok(Binding { previous: Some(previous) })
    }

    /// Calls `destroy` once all work queued so far has ended. It must not itself release anything.
    pub(crate) fn release(self, destroy: impl FnOnce() + Send + 'static) {
        let mut releases = releases();
        releases.waiting.push((self, Box::new(destroy)));
        releases.run_unless_capturing();
    }
}

/// Gives the thread its previous context back.
#[must_use]
pub(crate) struct Binding {
    /// None if nothing was changed, and null if the thread had no context.
    previous: Option<sys::CUcontext>,
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: it was current on this thread, which a binding cannot leave.
            unsafe { sys::cuCtxSetCurrent(previous) };
        }
    }
}

/// Puts off all releases for as long as it lives.
pub(super) struct ReleasePause(());

impl ReleasePause {
    pub(super) fn begin() -> Self {
        releases().pauses += 1;
        Self(())
    }
}

impl Drop for ReleasePause {
    fn drop(&mut self) {
        let mut releases = releases();
        releases.pauses -= 1;
        releases.run_unless_capturing();
    }
}

struct Releases {
    pauses: usize,
    waiting: Vec<(Context, Box<dyn FnOnce() + Send>)>,
}

fn releases() -> MutexGuard<'static, Releases> {
    static RELEASES: Mutex<Releases> = Mutex::new(Releases { pauses: 0, waiting: Vec::new() });
    RELEASES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Releases {
    fn run_unless_capturing(&mut self) {
        if self.pauses > 0 {
            return;
        }
        for (context, destroy) in self.waiting.drain(..) {
            if let Ok(_bound) = context.bind() {
                // SAFETY: the context is bound. If the wait fails, its work has been aborted.
                unsafe { sys::cuCtxSynchronize() };
                destroy();
            }
        }
    }
}
