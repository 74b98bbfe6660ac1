//! Runs a schedule on a GPU: plans for the sizes of a call, compiles, packs the weights and queues the work.

mod alarm;
mod candidates;
mod foreign;
mod labels;
mod loaded;
mod profile;
mod queue;
mod target;
mod transfer;
mod weights;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

pub use alarm::Receipt;
pub use candidates::Candidate;
pub use foreign::{FOREIGN_ALIGNMENT, GpuCall, GpuHost};
pub use profile::{KernelProfile, KernelResources};
pub use target::target;
use wavefold_codegen::{Plan, Ranges, Request, Storage, plan, typical_sizes};
use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, Sizes};

use self::alarm::Alarm;
use self::loaded::Loaded;
use self::queue::Queue;
use self::weights::{Packing, Weights};
use crate::cuda::{Gpu, Memory};
use crate::{Error, Result};

/// Kernels count steps and rows in 32 bits, several to an element.
const LARGEST_SIZE: usize = 1 << 28;

/// The arrays of one call, as dense f32.
pub struct Call<'a> {
    /// All at least 1.
    pub sizes: &'a Sizes,
    /// None for a weight, or for zeros.
    pub inputs: Arena<InputId, Option<&'a Memory>>,
    /// Where the results go.
    pub outputs: Arena<OutputId, &'a Memory>,
}

/// A model on one GPU stream.
pub struct Executor {
    gpu: Gpu,
    schedule: Arc<Schedule>,
    ranges: Ranges,
    request: Request,
    /// The typical sizes that take another rank than the request's.
    ranks: Vec<(Sizes, usize)>,
    // Each of the next four refers to those after it, and so is dropped first.
    /// That of the plan in use, once it has had to pack again.
    packing: Option<Packing>,
    queues: Vec<Queue>,
    workspace: Option<Workspace>,
    /// The one in use is the last.
    loaded: Vec<Loaded>,
    weights: Weights,
    alarm: Arc<Alarm>,
    compile_ms: f64,
}

/// The memory of calls of one size.
struct Workspace {
    sizes: Sizes,
    memory: HashMap<Storage, Memory>,
}

impl Executor {
    /// Uploads the weights. Nothing is compiled before the sizes are known.
    pub fn new<'w>(
        gpu: &Gpu,
        schedule: Arc<Schedule>,
        weights: &dyn Fn(InputId) -> &'w [f32],
        request: Request,
    ) -> Result<Self> {
        let uploaded = Weights::upload(gpu, &schedule.nests, weights)?;
        let (ranges, alarm) = (Ranges::new(&schedule.nests, weights), Alarm::new(gpu, &schedule)?);
        Ok(Self {
            gpu: gpu.clone(),
            schedule,
            ranges,
            request,
            ranks: Vec::new(),
            packing: None,
            queues: Vec::new(),
            workspace: None,
            loaded: Vec::new(),
            weights: uploaded,
            alarm,
            compile_ms: 0.0,
        })
    }

    /// Plans, compiles and packs for calls of these sizes, unless that has been done for sizes like them.
    pub fn prepare(&mut self, sizes: &Sizes) -> Result<&Plan> {
        check_sizes(&self.schedule, sizes)?;
        let typical = typical_sizes(&self.schedule, sizes);
        if self.loaded.last().is_none_or(|loaded| loaded.tuned_for != typical) {
            self.unbind();
            let rank = self.rank_for(&typical);
            let loaded = self.load(typical, rank)?;
            self.loaded.push(loaded);
        }
        Ok(&self.loaded.last().expect("one was there or has been added").plan)
    }

    /// Many sizes come to the same kernels, which then keep their packed weights.
    fn load(&mut self, sizes: Sizes, rank: usize) -> Result<Loaded> {
        /// Each holds the weights once more.
        const MOST_LOADED: usize = 3;
        let began = Instant::now();
        let request = Request { rank, ..self.request.clone() };
        let plan = plan(&self.schedule, &self.ranges, &request, &sizes).map_err(Error::InvalidArgument)?;
        let source = plan.cuda();
        if let Some(known) = self.loaded.iter().position(|loaded| loaded.source == source) {
            return Ok(Loaded { plan, tuned_for: sizes, ..self.loaded.remove(known) });
        }
        self.loaded.drain(..self.loaded.len().saturating_sub(MOST_LOADED - 1));
        let loaded = Loaded::new(&self.gpu, plan, source, &self.request.target.arch, sizes)?;
        self.compile_ms = began.elapsed().as_secs_f64() * 1e3;
        self.pack_weights(loaded)
    }

    fn unbind(&mut self) {
        self.packing = None;
        self.queues.clear();
        self.workspace = None;
    }

    /// Queues a call. When its sizes and addresses are those of a recent one, nothing is allocated or awaited.
    pub fn enqueue(&mut self, call: &Call) -> Result<Receipt> {
        self.bind(call)?;
        self.repack_weights()?;
        let (queue, loaded) = self.queues.last_mut().zip(self.loaded.last()).expect("binding leaves both");
        queue.run(&self.gpu, loaded)?;
        Ok(self.alarm.receipt())
    }

    /// Makes the call's queue the last one.
    fn bind(&mut self, call: &Call) -> Result<()> {
        /// Enough for callers that alternate between a few sets of arrays.
        const MOST_QUEUES: usize = 8;
        self.consult(Alarm::check)?;
        if self.workspace.as_ref().is_none_or(|workspace| workspace.sizes != *call.sizes) {
            self.prepare(call.sizes)?;
            self.queues.clear();
        }
        let arrays = call.inputs.values().copied().chain(call.outputs.values().copied().map(Some));
        let arrays = arrays.map(|memory| memory.map(|memory| (memory.address(), memory.bytes())));
        let queue = match self.queues.iter().position(|queue| queue.arrays.iter().copied().eq(arrays.clone()))
        {
            Some(known) => self.queues.remove(known),
            None => self.new_queue(call)?.for_arrays(arrays.collect()),
        };
        self.queues.drain(..self.queues.len().saturating_sub(MOST_QUEUES - 1));
        self.queues.push(queue);
        Ok(())
    }

    fn new_queue(&mut self, call: &Call) -> Result<Queue> {
        let previous = self.workspace.take();
        let loaded = self.loaded.last().expect("sizes are prepared before they are bound");
        let is_resized = previous.as_ref().is_none_or(|workspace| workspace.sizes != *call.sizes);
        let mut memory = previous.map(|workspace| workspace.memory).unwrap_or_default();
        let commands = loaded.plan.commands(call.sizes);
        let needed = loaded.plan.addressed_by(&commands);
        memory.retain(|&storage, held| {
            needed.contains(&storage) && held.bytes() == loaded.plan.bytes(storage, call.sizes)
        });
        let mut addresses: HashMap<_, _> = self.weight_addresses(loaded).collect();
        for storage in needed.into_iter().filter(|&storage| !loaded.plan.holds_weights(storage)) {
            let bytes = loaded.plan.bytes(storage, call.sizes);
            let given = match storage {
                // A plan may add temporaries of its own.
                Storage::Buffer(buffer) => match self.schedule.nests.buffers.get(buffer).map(|it| &it.kind) {
                    Some(&BufferKind::Input(input)) => call.inputs[input],
                    Some(&BufferKind::Output(output)) => Some(call.outputs[output]),
                    _ => None,
                },
                Storage::Scratch(_) => None,
            };
            if let Some(given) = given {
                if given.bytes() < bytes {
                    return Err(Error::InvalidArgument(format!(
                        "an array holds {} bytes where {bytes} are needed",
                        given.bytes()
                    )));
                }
                addresses.insert(storage, given.address());
                continue;
            }
            let (held, is_new) = match memory.remove(&storage) {
                Some(held) => (held, false),
                None => (self.gpu.alloc(bytes)?, true),
            };
            // Calls of another size may have left tags that this one would not overwrite.
            if is_new || is_resized {
                self.gpu.fill(&held, 0)?;
            }
            addresses.insert(storage, held.address());
            memory.insert(storage, held);
        }
        self.workspace = Some(Workspace { sizes: call.sizes.clone(), memory });
        Queue::new(loaded, commands, call.sizes, addresses, self.alarm.address())
    }

    /// Waits for the queued calls.
    pub fn finish(&mut self) -> Result<()> {
        self.consult(Alarm::wait)
    }

    /// One word that later kernels can read. It is not 0 if a call has failed, until that has been reported.
    pub fn alarm(&self) -> Memory {
        self.alarm.memory()
    }

    /// Reports a failure unless a receipt already has. The next call then starts afresh.
    fn consult(&mut self, ask: fn(&Alarm) -> Result<()>) -> Result<()> {
        let (was_reported, outcome) = (self.alarm.was_reported(), ask(&self.alarm));
        if outcome.is_err() {
            self.gpu.synchronize()?;
            self.unbind();
            self.alarm = Alarm::new(&self.gpu, &self.schedule)?;
        }
        if was_reported { Ok(()) } else { outcome }
    }

    /// Times each launch of one warm call.
    pub fn profile(&mut self, call: &Call) -> Result<Vec<KernelProfile>> {
        self.enqueue(call)?;
        let (queue, loaded) = self.queues.last().zip(self.loaded.last()).expect("a call leaves both");
        let kernels = profile::measure(&self.gpu, loaded, queue)?;
        self.finish().map(|()| kernels)
    }

    /// The kernels and library calls of the latest call.
    pub fn launches(&self) -> usize {
        self.queues.last().map_or(0, |queue| queue.steps().count())
    }

    /// The time from planning to loaded kernels, for the plan in use.
    pub fn compile_ms(&self) -> f64 {
        self.compile_ms
    }

    /// The memory of the weights, as given and as packed.
    pub fn weight_bytes(&self) -> usize {
        self.weights
            .buffers
            .values()
            .chain(self.loaded.iter().flat_map(|loaded| loaded.weights.values()))
            .map(Memory::bytes)
            .sum()
    }

    /// The memory that the latest call needed beside weights, inputs and outputs.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.iter().flat_map(|workspace| workspace.memory.values()).map(Memory::bytes).sum()
    }
}

fn check_sizes(schedule: &Schedule, sizes: &Sizes) -> Result<()> {
    if let Some((size, value)) = sizes.iter().find(|(_, value)| !(1..=LARGEST_SIZE).contains(*value)) {
        let name = &schedule.nests.sizes[size];
        return Err(Error::InvalidArgument(format!(
            "`{name}` is {value}, and a GPU takes 1 to {LARGEST_SIZE}"
        )));
    }
    Ok(())
}
