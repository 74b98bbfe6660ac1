//! Recording queued work once and replaying it with one call.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys;

use super::Gpu;
use super::context::{Context, ReleasePause};
use super::driver::{Check, Raw};
use crate::Result;

/// Recorded work. It does not own the memory and functions that it uses, which must outlive its replays.
#[derive(Debug)]
pub struct Graph {
    context: Context,
    /// The driver's graph objects are not thread-safe.
    executable: Mutex<Raw<sys::CUgraphExec_st>>,
}

/// A captured graph that is not yet executable.
struct Recording(Raw<sys::CUgraph_st>);

/// While it lives, this thread's calls spoil no capture that other code has open.
struct Relaxed(sys::CUstreamCaptureMode);

impl Relaxed {
    fn begin() -> Self {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver has started, and only swaps the two modes.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Self(mode)
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: as in `begin`.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Gpu {
    /// Whether work that is queued on this stream is being recorded.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        use sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as NONE;
        let mut status = NONE;
        self.on_stream(|stream| {
            // SAFETY: the stream is alive.
            unsafe { sys::cuStreamIsCapturing(stream, &mut status) }.check("query a stream")
        })?;
        Ok(status != NONE)
    }

    /// Records, without running it, what `enqueue` queues on this stream from this thread.
    ///
    /// `enqueue` must not wait for the stream, so it cannot upload or download. Any thread may allocate and
    /// free meanwhile; other threads' work on this stream waits until the capture ends.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (_bound, _relaxed) = (self.context().bind()?, Relaxed::begin());
        let recording = self.reserve_stream(|stream| {
            let _pause = ReleasePause::begin();
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the stream is alive and reserved for this thread.
            unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.check("begin a graph")?;
            // A stream left capturing would swallow all later work, so even a panic ends the capture.
            let queued = catch_unwind(AssertUnwindSafe(enqueue));
            // SAFETY: as above.
            let ended =
                Raw::create(|out| unsafe { sys::cuStreamEndCapture(stream, out) }.check("record a graph"));
            let recording = ended.map(Recording);
            queued.unwrap_or_else(|panic| resume_unwind(panic)).and(recording)
        })?;
        let executable = Raw::create(|out| {
            // SAFETY: the recording is a whole graph, which the executable does not refer to afterwards.
            unsafe { sys::cuGraphInstantiateWithFlags(out, recording.0.get(), 0) }.check("prepare a graph")
        })?;
        Ok(Graph { context: self.context(), executable: Mutex::new(executable) })
    }

    /// Queues the graph's work on this stream.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.on_stream(|stream| {
            let executable = graph.executable.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the graph is alive and locked; whoever queued its kernels vouched for their memory.
            unsafe { sys::cuGraphLaunch(executable.get(), stream) }.check("replay a graph")
        })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: this was the graph's only owner.
        unsafe { sys::cuGraphDestroy(self.0.get()) };
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let executable = *self.executable.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (_bound, _relaxed) = (self.context.bind(), Relaxed::begin());
        // SAFETY: this was the graph's only owner, and the driver lets replays that are queued finish.
        unsafe { sys::cuGraphExecDestroy(executable.get()) };
    }
}
