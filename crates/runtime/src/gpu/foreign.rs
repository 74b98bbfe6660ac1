//! Foreign calls on a GPU.
//!
//! A call keeps nothing on the device. It packs the weights anew, in a workspace that its caller lends, and only queues
//! work on its caller's stream. So no weight can be stale, calls need no order among them, and one can be captured.
//! A caller's allocator soon repeats its addresses, and calls that come again with the same ones are replayed as graphs.
//!
//! Nothing waits for a call, and the replay of a graph runs no host code at all. So a call that fails on the device
//! spoils all its results, and leaves the cause for the next call to report.

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use wavefold_codegen::{Command, Parameter, Plan, Ranges, Request};
use wavefold_ir::Sizes;
use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::Schedule;

use super::compiler::Compiler;
use super::error_flag::cause;
use super::loaded::Loaded;
use super::placement::{FOREIGN_ALIGNMENT, Place, Placement, Saved, narrow_dtype};
use super::queue::{Addresses, Queue, Step};
use super::replay::Replay;
use super::transfer::{Guard, Move, Mover};
use crate::cuda::{Gpu, HostFlag};
use crate::foreign::{Lent, Pass, Signature};
use crate::{Error, Result};

/// How many calls' addresses are remembered, with their graphs.
const MOST_REPLAYS: usize = 256;
/// Recording a graph takes as long as several calls, so the addresses must first have shown that they come again.
const PLAIN_RUNS: usize = 3;

/// A model whose weights come with each call.
pub struct GpuHost {
    compiler: Compiler,
    mover: OnceLock<Result<Mover>>,
    /// By the address of its queue, and then all that it was lent.
    replays: Mutex<HashMap<Vec<u64>, Replay>>,
    loaded: Mutex<Vec<Arc<Loaded>>>,
    /// Where a call that has failed leaves its error flag.
    report: HostFlag,
    was_captured: AtomicBool,
}

/// The work and the memory of one pass of calls of one signature.
pub struct GpuCall {
    signature: Signature,
    loaded: Arc<Loaded>,
    queue: Arc<Queue>,
    /// That of each of the queue's addresses.
    places: Vec<Place>,
    /// The position among those of the call's own flag, so that a failure spoils no other. None if no kernel raises it.
    error_flag: Option<usize>,
    /// What each call borrows.
    pub workspace_bytes: usize,
    /// What the forward pass saves, which is 0 if it has no room.
    pub saved_bytes: usize,
}

impl GpuHost {
    /// Only the sizes of `weights` matter.
    pub fn new<'w>(
        gpu: &Gpu,
        schedule: Arc<Schedule>,
        weights: &dyn Fn(InputId) -> &'w [f32],
        request: Request,
    ) -> Result<Self> {
        let mut ranges = Ranges::new(&schedule.nests, weights);
        ranges.forget_weights();
        let (mover, replays, loaded, was_captured) = Default::default();
        let compiler = Compiler::new(gpu, schedule, ranges, request)?;
        Ok(Self { compiler, mover, replays, loaded, report: gpu.host_flag()?, was_captured })
    }

    /// Whether a caller's graph has recorded a call. This must then outlive that graph.
    pub fn was_captured(&self) -> bool {
        self.was_captured.load(Ordering::Relaxed)
    }

    /// Compiles if need be, and lays out the memory and every launch's arguments.
    pub fn prepare(&self, signature: Signature, pass: Pass) -> Result<GpuCall> {
        let (loaded, mover) = self.load(&signature)?;
        let (plan, sizes) = (&loaded.plan, &signature.sizes);
        let (commands, saved) = Self::work(plan, sizes, pass);
        let mut queue = Queue::new(plan, &[&plan.preparation_for(&commands, sizes), &commands], sizes)?;
        let mut placement =
            Placement::new(plan, &self.compiler.schedule.nests, &signature, &queue.storage, &saved);

        // The backward pass of a forward pass that has failed must fail too.
        let saved_flag = (saved.bytes > 0).then_some(Place::Saved(0));
        let may_fail =
            plan.kernels.values().flat_map(|it| it.parameters()).any(|it| it == Parameter::ErrorFlag);
        let error_flag = may_fail.then(|| match pass {
            Pass::Forward { .. } => placement.error_flag(saved_flag, None),
            Pass::Backward { .. } => placement.error_flag(None, saved_flag),
        });
        let guard = error_flag.map(|error_flag| Guard { error_flag, report: self.report.address() });
        let Placement { places, imports, mut exports, workspace_bytes, .. } = placement;
        exports.retain(|it| guard.is_some() || !matches!(it, Move::Guard { .. }));
        let steps = |moves: &[Move], guard| -> Result<_> {
            Ok(mover.launches(moves, guard)?.into_iter().map(Step::Transfers).collect())
        };
        queue.surround(steps(&imports, None)?, steps(&exports, guard)?);
        let (queue, saved_bytes) = (Arc::new(queue), saved.bytes);
        Ok(GpuCall { signature, loaded, queue, places, error_flag, workspace_bytes, saved_bytes })
    }

    /// The commands of a pass, and what it saves or finds saved.
    fn work(plan: &Plan, sizes: &Sizes, pass: Pass) -> (Vec<Command>, Saved) {
        let Some(passes) = plan.passes(sizes) else { return (plan.commands(sizes), Saved::default()) };
        let saved = Saved::new(plan.saved(&passes).into_iter().map(|it| (it, plan.bytes(it, sizes))));
        let [forward, backward] = passes;
        match pass {
            Pass::Forward { room } if saved.bytes <= room => (forward, saved),
            Pass::Backward { room } if saved.bytes <= room => (backward, saved),
            Pass::Forward { .. } => (forward, Saved::default()),
            Pass::Backward { .. } => ([forward, backward].concat(), Saved::default()),
        }
    }

    /// The kernels for a call. That of the transfers is compiled beside the first plan's.
    fn load(&self, signature: &Signature) -> Result<(Arc<Loaded>, &Mover)> {
        let mover = || self.mover.get_or_init(|| Mover::new(&self.compiler));
        let loaded = std::thread::scope(|scope| {
            let beside = self.mover.get().is_none().then(|| scope.spawn(mover));
            let loaded = self.load_plan(signature);
            beside.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
            loaded
        });
        Ok((loaded?, mover().as_ref().map_err(Error::clone)?))
    }

    fn load_plan(&self, signature: &Signature) -> Result<Arc<Loaded>> {
        self.compiler.typical_sizes(&signature.sizes)?;
        let (request, sizes) = planned_for(&self.compiler.schedule, &self.compiler.request, signature);
        let typical = self.compiler.typical_sizes(&sizes)?;
        let mut all = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let suits = |it: &&Arc<Loaded>| {
            it.tuned_for == typical && it.plan.request.narrow_arrays == request.narrow_arrays
        };
        if let Some(known) = all.iter().find(suits) {
            return Ok(known.clone());
        }
        let plan = self.compiler.plan_as(request, &typical)?;
        if plan.uses_library() {
            return Err(Error::InvalidArgument("cuBLAS cannot follow a foreign call's stream".into()));
        }
        let loaded = self.compiler.load(plan, typical, all.iter().map(Arc::as_ref))?;
        Ok(all.push_mut(Arc::new(loaded)).clone())
    }

    /// Queues a call that this has prepared. It reports, once, an earlier one that has failed on the device.
    ///
    /// # Safety
    ///
    /// `stream` must belong to this GPU's primary context. Each address must hold its piece, or as many bytes as the call
    /// says, until the stream has run the call. Nothing that is written may overlap anything else. What a backward pass
    /// finds saved must be what its forward pass left.
    pub unsafe fn enqueue(&self, call: &GpuCall, lent: &Lent, stream: u64) -> Result<()> {
        call.signature.check_addresses(lent.inputs, lent.outputs)?;
        if let raised @ 1.. = self.report.take() {
            return Err(Error::Earlier(cause(&self.compiler.schedule, raised).into()));
        }
        // A thread without a context, as autograd's may be, would otherwise set one for each launch.
        let _bound = self.compiler.gpu.context().bind()?;
        // SAFETY: the caller vouches for the stream.
        let gpu = unsafe { self.compiler.gpu.on_foreign_stream(stream) };
        if gpu.is_capturing()? {
            self.was_captured.store(true, Ordering::Relaxed);
            return call.queue.run(&gpu, &call.loaded, &call.addresses(lent)?);
        }
        let key = [&[Arc::as_ptr(&call.queue) as u64, lent.workspace, lent.saved], lent.inputs, lent.outputs]
            .concat();
        let mut replays = self.replays.lock().unwrap_or_else(PoisonError::into_inner);
        let run = |replay: &mut Replay| replay.run_on(&gpu, &self.compiler.gpu, &call.loaded, PLAIN_RUNS);
        if let Some(replay) = replays.get_mut(&key) {
            return run(replay);
        }
        if replays.len() >= MOST_REPLAYS {
            replays.clear();
        }
        run(replays.entry(key).or_insert(Replay::new(call.queue.clone(), call.addresses(lent)?)))
    }
}

impl GpuCall {
    fn addresses(&self, lent: &Lent) -> Result<Addresses> {
        let storage = Vec::from_iter(self.places.iter().map(|place| place.address(lent)));
        if storage[..self.queue.storage.len()].iter().any(|it| !it.is_multiple_of(FOREIGN_ALIGNMENT as u64)) {
            return Err(Error::InvalidArgument(format!(
                "an array is not aligned to {FOREIGN_ALIGNMENT} bytes"
            )));
        }
        Ok(Addresses { error_flag: self.error_flag.map_or(0, |position| storage[position]), storage })
    }
}

/// What the planner is asked for calls of a signature, and at which sizes.
pub fn planned_for(schedule: &Schedule, request: &Request, signature: &Signature) -> (Request, Sizes) {
    let fewest_rows = fewest_rows(schedule);
    let mut sizes = signature.sizes.map(|&size| planned_size(size).max(fewest_rows));
    schedule.nests.formulas.apply(&mut sizes);
    let narrow = narrow_dtype(request.precision);
    let is_narrow = |dtype| narrow.is_some() && dtype == narrow;
    let buffers = schedule.nests.buffers.iter().filter(|(_, buffer)| match buffer.kind {
        BufferKind::Input(input) => is_narrow(signature.input_dtypes[input]),
        BufferKind::Output(output) => is_narrow(signature.output_dtypes[output]),
        _ => false,
    });
    let narrow_arrays = buffers.map(|(id, _)| id).collect();
    (Request { narrow_arrays, ..request.clone() }, sizes.map(|&size| size.max(1)))
}

/// The size whose plan serves this one. Round sizes, which people choose, have their own, and the others share a few.
fn planned_size(size: usize) -> usize {
    let is_round = size >> size.trailing_zeros() < 8;
    if is_round { size } else { size.next_power_of_two() }
}

/// Small batches share a plan, unless a single row has so much state that blocks should divide it.
fn fewest_rows(schedule: &Schedule) -> usize {
    const ONE_TILE: usize = 8;
    const LARGE_STATE: usize = 4096;
    let mut states = (schedule.nests.nests.values())
        .flat_map(|nest| nest.carries.iter().map(|carry| nest.cell[carry.next].shape.elements()));
    if states.any(|elements| elements >= LARGE_STATE) { 1 } else { ONE_TILE }
}
