//! A model with its own weights, memory and stream.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use wavefold_codegen::{Plan, Ranges, Request, Storage};
use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, Sizes};

use super::compiler::Compiler;
use super::error_flag::{ErrorFlag, Receipt};
use super::profile::{self, KernelProfile};
use super::queue::{Addresses, Queue};
use super::replay::Replay;
use super::tuning::{self, Candidate};
use super::weights::{Packed, Packing, Weights};
use crate::cuda::{Gpu, Memory, Record};
use crate::{Error, Result};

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
    compiler: Compiler,
    /// The typical sizes that take another rank than the request's.
    ranks: Vec<(Sizes, usize)>,
    // Each of the next five refers to those after it, and so is dropped first.
    /// That of the plan in use, once it has had to pack again.
    packing: Option<Packing>,
    /// The latest is the last.
    recent: Vec<Recent>,
    workspace: Option<Workspace>,
    /// The one in use is the last.
    plans: Vec<Packed>,
    weights: Weights,
    error_flag: Arc<ErrorFlag>,
    compile_ms: f64,
}

/// The work and the memory of calls of one size.
struct Workspace {
    sizes: Sizes,
    queue: Arc<Queue>,
    memory: HashMap<Storage, Memory>,
}

/// A call that may come again.
struct Recent {
    /// The address and size of each of its arrays.
    arrays: Vec<Option<(u64, usize)>>,
    replay: Replay,
}

impl Executor {
    /// Uploads the weights. Nothing is compiled before the sizes are known.
    pub fn new<'w>(
        gpu: &Gpu,
        schedule: Arc<Schedule>,
        weights: &dyn Fn(InputId) -> &'w [f32],
        request: Request,
    ) -> Result<Self> {
        let ranges = Ranges::new(&schedule.nests, weights);
        Ok(Self {
            weights: Weights::upload(gpu, &schedule.nests, weights)?,
            error_flag: ErrorFlag::new(gpu, &schedule)?,
            compiler: Compiler::new(gpu, schedule, ranges, request)?,
            ranks: Vec::new(),
            packing: None,
            recent: Vec::new(),
            workspace: None,
            plans: Vec::new(),
            compile_ms: 0.0,
        })
    }

    /// Plans, compiles and packs for calls of these sizes, unless that has been done for sizes like them.
    pub fn prepare(&mut self, sizes: &Sizes) -> Result<&Plan> {
        let typical = self.compiler.typical_sizes(sizes)?;
        if self.plans.last().is_none_or(|packed| packed.loaded.tuned_for != typical) {
            let tuned = self.ranks.iter().find(|(other, _)| *other == typical);
            let rank = tuned.map_or(self.compiler.request.rank, |&(_, rank)| rank);
            let packed = self.load(typical, rank)?;
            self.plans.push(packed);
        }
        Ok(&self.plans.last().expect("one was there or has been added").loaded.plan)
    }

    /// Plans that share their kernels also share their packed weights.
    fn load(&mut self, typical: Sizes, rank: usize) -> Result<Packed> {
        /// Each holds the weights once more.
        const MOST_PLANS: usize = 3;
        self.unbind();
        let began = Instant::now();
        let plan = self.compiler.plan(&typical, rank)?;
        let loaded = self.compiler.load(plan, typical, self.plans.iter().map(|packed| &packed.loaded))?;
        let shares = |packed: &Packed| Arc::ptr_eq(&packed.loaded.kernels, &loaded.kernels);
        if let Some(known) = self.plans.iter().position(shares) {
            return Ok(Packed { loaded, ..self.plans.remove(known) });
        }
        self.compile_ms = began.elapsed().as_secs_f64() * 1e3;
        self.plans.drain(..self.plans.len().saturating_sub(MOST_PLANS - 1));
        self.weights.pack(loaded, self.error_flag.address())
    }

    fn unbind(&mut self) {
        self.packing = None;
        self.recent.clear();
        self.workspace = None;
    }

    /// Queues a call. When its sizes and addresses are those of a recent one, nothing is allocated or awaited.
    pub fn enqueue(&mut self, call: &Call) -> Result<Receipt> {
        self.bind(call)?;
        let (recent, packed) =
            self.recent.last_mut().zip(self.plans.last_mut()).expect("binding leaves both");
        if packed.is_stale {
            let new = || self.weights.packing(packed, self.error_flag.address());
            let packing = self.packing.take().map_or_else(new, Ok)?;
            self.packing.insert(packing).replay.run(&self.compiler.gpu, &packed.loaded)?;
            packed.is_stale = false;
        }
        recent.replay.run(&self.compiler.gpu, &packed.loaded)?;
        Ok(self.error_flag.receipt())
    }

    /// Makes the call the most recent one.
    fn bind(&mut self, call: &Call) -> Result<()> {
        /// Enough for callers that alternate between a few sets of arrays.
        const MOST_RECENT: usize = 8;
        self.consult(ErrorFlag::check)?;
        if self.workspace.as_ref().is_none_or(|workspace| workspace.sizes != *call.sizes) {
            self.resize(call.sizes)?;
        }
        let arrays = call.inputs.values().copied().chain(call.outputs.values().copied().map(Some));
        let arrays = arrays.map(|memory| memory.map(|memory| (memory.address(), memory.bytes())));
        let recent = match self.recent.iter().position(|it| it.arrays.iter().copied().eq(arrays.clone())) {
            Some(known) => self.recent.remove(known),
            None => Recent { arrays: arrays.collect(), replay: self.place(call)? },
        };
        self.recent.drain(..self.recent.len().saturating_sub(MOST_RECENT - 1));
        self.recent.push(recent);
        Ok(())
    }

    /// Makes the workspace one for these sizes, and keeps whatever memory still has the right size.
    fn resize(&mut self, sizes: &Sizes) -> Result<()> {
        self.prepare(sizes)?;
        self.recent.clear();
        let plan = &self.plans.last().expect("the sizes are prepared").loaded.plan;
        let queue = Arc::new(Queue::of_call(plan, sizes)?);
        let mut memory = self.workspace.take().map(|workspace| workspace.memory).unwrap_or_default();
        memory.retain(|storage, held| {
            queue.storage.contains(storage) && held.bytes() == plan.bytes(*storage, sizes)
        });
        // Calls of another size may have left tags that this one would not overwrite.
        memory.values().try_for_each(|held| self.compiler.gpu.fill(held, 0))?;
        self.workspace = Some(Workspace { sizes: sizes.clone(), queue, memory });
        Ok(())
    }

    /// Finds the memory of a call: its arrays, the weights, or else the workspace, which grows to suit.
    fn place(&mut self, call: &Call) -> Result<Replay> {
        let (workspace, packed) =
            self.workspace.as_mut().zip(self.plans.last()).expect("the sizes are bound before the arrays");
        let (gpu, plan) = (&self.compiler.gpu, &packed.loaded.plan);
        let mut address = |&storage: &Storage| {
            let bytes = plan.bytes(storage, call.sizes);
            let given = match self.compiler.kind(storage) {
                Some(&BufferKind::Input(input)) => call.inputs[input],
                Some(&BufferKind::Output(output)) => Some(call.outputs[output]),
                _ => None,
            };
            if let Some(given) = given.filter(|given| given.bytes() < bytes) {
                let held = given.bytes();
                return Err(Error::InvalidArgument(format!(
                    "an array holds {held} bytes where {bytes} are needed"
                )));
            }
            match self.weights.find(packed, storage).or(given).or(workspace.memory.get(&storage)) {
                Some(memory) => Ok(memory.address()),
                None => Ok(workspace.memory.entry(storage).or_insert(gpu.zeros(bytes)?).address()),
            }
        };
        let storage = workspace.queue.storage.iter().map(&mut address).collect::<Result<_>>();
        // A call that does not fit must not keep the part of it that did.
        let storage = storage.inspect_err(|_| self.unbind())?;
        let queue = self.workspace.as_ref().expect("it was just used").queue.clone();
        Ok(Replay::new(queue, Addresses { storage, error_flag: self.error_flag.address() }))
    }

    /// Waits for the queued calls.
    pub fn finish(&mut self) -> Result<()> {
        self.consult(ErrorFlag::wait)
    }

    /// One word that later kernels can read. It is not 0 if a call has failed, until that has been reported.
    pub fn error_flag(&self) -> Memory {
        self.error_flag.memory()
    }

    /// Reports a failure unless a receipt already has. The next call then starts afresh.
    fn consult(&mut self, ask: fn(&ErrorFlag) -> Result<()>) -> Result<()> {
        let (was_reported, outcome) = (self.error_flag.was_reported(), ask(&self.error_flag));
        if outcome.is_err() {
            self.compiler.gpu.synchronize()?;
            self.unbind();
            self.error_flag = ErrorFlag::new(&self.compiler.gpu, &self.compiler.schedule)?;
        }
        if was_reported { Ok(()) } else { outcome }
    }
}

/// Weights.
impl Executor {
    /// Queues copies of new values for some weights, each of its own size. The next call packs them.
    pub fn set_weights(&mut self, given: &[(InputId, &Memory)]) -> Result<()> {
        if !self.weights.have_changed && self.compiler.ranges.forget_weights() {
            self.unbind();
            self.plans.clear();
        }
        self.plans.iter_mut().for_each(|packed| packed.is_stale = true);
        self.weights.replace(given)
    }

    /// The present values of a weight. None if no call needs it and it has never been replaced.
    pub fn download_weight(&self, input: InputId) -> Result<Option<Vec<f32>>> {
        self.weights.download(input)
    }
}

/// Tuning.
impl Executor {
    /// The cost model's best few plans that differ in their kernels, its favourite first.
    pub fn candidates(&self, sizes: &Sizes) -> Vec<Candidate> {
        tuning::candidates(&self.compiler, sizes)
    }

    /// Puts the candidates' kernels in the cache. One that does not compile fails again when it is chosen.
    pub fn compile_ahead(&self, candidates: &[Candidate]) {
        tuning::compile_ahead(&self.compiler, candidates);
    }

    /// Where the winner among these candidates is kept.
    pub fn record(&self, sizes: &Sizes, candidates: &[Candidate]) -> Record {
        tuning::record(&self.compiler, sizes, candidates)
    }

    /// Loads the plan of this rank, and keeps to it for sizes like these. If that fails, the old rank stands.
    pub fn choose(&mut self, sizes: &Sizes, rank: usize) -> Result<()> {
        let typical = self.compiler.typical_sizes(sizes)?;
        let chosen = self.load(typical.clone(), rank)?;
        self.plans.retain(|packed| packed.loaded.tuned_for != typical);
        self.plans.push(chosen);
        self.ranks.retain(|(other, _)| *other != typical);
        self.ranks.push((typical, rank));
        Ok(())
    }
}

/// Measurements.
impl Executor {
    /// Times each launch of one warm call.
    pub fn profile(&mut self, call: &Call) -> Result<Vec<KernelProfile>> {
        self.enqueue(call)?;
        let (recent, packed) = self.recent.last().zip(self.plans.last()).expect("a call leaves both");
        let kernels = profile::measure(&self.compiler.gpu, &packed.loaded, &recent.replay)?;
        self.finish().map(|()| kernels)
    }

    /// The kernels and library calls of the latest call.
    pub fn launches(&self) -> usize {
        self.recent.last().map_or(0, |recent| recent.replay.queue.steps().count())
    }

    /// The time from planning to loaded kernels, for the plan in use.
    pub fn compile_ms(&self) -> f64 {
        self.compile_ms
    }

    /// The memory of the weights, as given and as packed.
    pub fn weight_bytes(&self) -> usize {
        self.weights.bytes() + self.plans.iter().map(Packed::bytes).sum::<usize>()
    }

    /// The memory that the latest call needed beside weights, inputs and outputs.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.iter().flat_map(|workspace| workspace.memory.values()).map(Memory::bytes).sum()
    }
}
