//! Everything that calls of one size need, allocated and compiled ahead of them.

use wavefold_ir::nests::{BufferId, BufferKind};
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::{Arena, Sizes};

use super::context::Context;
use super::shared::Shared;
use super::worker_set::WorkerSet;
use crate::compiler::{self, Alias, ChunkLoop, Origins, Plan, Purpose, Request, SavedLayout, Tuning};
use crate::memory::{Aligned, Memory, Span, zeros};
use crate::subnormals::Underflow;
use crate::threads::Lease;
use crate::{Error, Result};

/// The outputs of a call, as words.
pub type Outputs = Arena<OutputId, Vec<f32>>;

/// Where the time and memory of one call went.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// In the order in which they ran. Stages that run at once count as one.
    pub stages: Vec<StageProfile>,
    /// The weights, as the executor holds them.
    pub weight_bytes: usize,
    /// Outputs, temporaries and scratch. Inputs stay the caller's.
    pub activation_bytes: usize,
    /// The most threads that ran at once.
    pub threads: usize,
}

/// Where the time of one stage went.
#[derive(Clone, Debug, PartialEq)]
pub struct StageProfile {
    /// What the user would call its work.
    pub origins: Origins,
    /// Time spent in matmuls, as a mean over the threads.
    pub product_seconds: f64,
    /// The rest of its time.
    pub other_seconds: f64,
}

/// The memory between two passes, with as many words as [`saved_words`](crate::saved_words) says.
#[allow(missing_docs)]
pub enum Saved<'a> {
    Written(&'a mut [f32]),
    Read(&'a [f32]),
}

/// Makes any number of calls with the same sizes. On one thread, a call allocates nothing and takes no lock.
pub struct Call {
    pub(super) shared: Shared,
    purpose: Purpose,
    sizes: Sizes,
    /// The words in each buffer.
    lengths: Arena<BufferId, usize>,
    pub(super) temporaries: Arena<BufferId, Option<Aligned>>,
    aliases: Vec<Alias>,
    is_lent: Arena<BufferId, bool>,
    saved: SavedLayout,
    pub(super) memory: Memory,
    /// One for each of the plan's groups.
    worker_sets: Vec<WorkerSet>,
    chunk_loops: Vec<ChunkLoop>,
    helpers: Lease,
    handover_work: usize,
}

impl Call {
    pub(super) fn new(shared: &Shared, purpose: Purpose, sizes: &Sizes, tuning: Tuning) -> Result<Self> {
        let (schedule, vectors, formats) = (&*shared.schedule, shared.vectors, &shared.constants.formats);
        let Plan { lengths, is_allocated, aliases, is_lent, saved, groups, chunk_loops } =
            compiler::plan(&Request { schedule, purpose, sizes, vectors, formats, tuning });
        let temporaries =
            lengths.iter().map(|(id, &length)| is_allocated[id].then(|| Aligned::zeros(length)).transpose());
        Ok(Self {
            shared: shared.clone(),
            purpose,
            sizes: sizes.clone(),
            temporaries: temporaries.collect::<Result<_>>()?,
            memory: lengths.map(|_| Span::EMPTY),
            lengths,
            aliases,
            is_lent,
            saved,
            worker_sets: groups
                .iter()
                .map(|stages| WorkerSet::new(stages, vectors))
                .collect::<Result<_>>()?,
            chunk_loops,
            helpers: Lease::none(&shared.thread_pool),
            handover_work: tuning.handover_work,
        })
    }

    fn threads(&self) -> usize {
        self.worker_sets.iter().map(WorkerSet::threads).fold(1, usize::max)
    }

    /// The sizes that it was made for.
    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// Room for the outputs.
    pub fn outputs(&self) -> Result<Outputs> {
        self.outputs_reusing(|_| None)
    }

    /// Room for the outputs, in the memory that `old` offers for each if that is of the right size.
    pub fn outputs_reusing(&self, mut old: impl FnMut(OutputId) -> Option<Vec<f32>>) -> Result<Outputs> {
        let buffers = self.shared.schedule.nests.buffers.iter();
        let mut lengths: Vec<_> = buffers
            .filter_map(|(id, buffer)| match buffer.kind {
                BufferKind::Output(output) => Some((output, self.lengths[id])),
                _ => None,
            })
            .collect();
        lengths.sort();
        let room = |(id, length)| old(id).filter(|old| old.len() == length).map_or_else(|| zeros(length), Ok);
        lengths.into_iter().map(room).collect()
    }

    /// Computes the outputs from dense inputs, both as words.
    pub fn run<'a>(
        &mut self,
        inputs: &dyn Fn(InputId) -> &'a [f32],
        outputs: &mut Arena<OutputId, impl AsMut<[f32]>>,
    ) -> Result<()> {
        self.lend(inputs, outputs, Saved::Written(&mut []))?;
        self.execute(false)
    }

    /// The same for one pass, which leaves the other's inputs and outputs alone.
    pub fn run_pass<'a>(
        &mut self,
        inputs: &dyn Fn(InputId) -> &'a [f32],
        outputs: &mut Arena<OutputId, impl AsMut<[f32]>>,
        saved: Saved,
    ) -> Result<()> {
        self.lend(inputs, outputs, saved)?;
        self.execute(false)
    }

    /// Whether it reads or writes the buffer of an input or output.
    pub fn needs(&self, buffer: BufferId) -> bool {
        self.is_lent[buffer]
    }

    /// The same as [`run`](Self::run), with what the call cost. Timing each matmul slows a small cell down.
    pub fn profile<'a>(
        &mut self,
        inputs: &dyn Fn(InputId) -> &'a [f32],
        outputs: &mut Outputs,
    ) -> Result<Profile> {
        self.lend(inputs, outputs, Saved::Written(&mut []))?;
        self.execute(true)?;
        let stages = Vec::from_iter(self.worker_sets.iter_mut().map(|set| {
            let (whole, products) = (std::mem::take(&mut set.time), set.take_matmul_time());
            let [product_seconds, other_seconds] =
                [products, whole.saturating_sub(products)].map(|it| it.as_secs_f64());
            StageProfile { origins: set.origins.clone(), product_seconds, other_seconds }
        }));
        let held = self
            .temporaries
            .values()
            .flatten()
            .map(Aligned::bytes)
            .chain(self.worker_sets.iter().map(WorkerSet::scratch_bytes));
        Ok(Profile {
            stages,
            weight_bytes: self.shared.constants.data.values().flatten().map(Aligned::bytes).sum(),
            activation_bytes: held.chain(outputs.values().map(|data| size_of_val(&data[..]))).sum(),
            threads: self.threads(),
        })
    }

    /// Points `memory` at the caller's arrays, which must outlive the `execute` that follows.
    fn lend<'a>(
        &mut self,
        inputs: &dyn Fn(InputId) -> &'a [f32],
        outputs: &mut Arena<OutputId, impl AsMut<[f32]>>,
        saved: Saved,
    ) -> Result<()> {
        let (whole, given) = match saved {
            Saved::Written(words) => (Span::writing(words), words.len()),
            Saved::Read(words) => {
                assert!(self.purpose != Purpose::Forward, "a forward pass writes what is saved");
                (Span::reading(words), words.len())
            }
        };
        check_length("saved", self.saved.words, given)?;
        for (&id, &start) in &self.saved.starts {
            self.memory[id] = whole.part(start, self.lengths[id]);
        }
        for (id, buffer) in self.shared.schedule.nests.buffers.iter().filter(|&(id, _)| self.is_lent[id]) {
            let (span, given) = match buffer.kind {
                BufferKind::Input(input) => {
                    let data = inputs(input);
                    (Span::reading(data), data.len())
                }
                BufferKind::Output(output) => {
                    let data = outputs[output].as_mut();
                    (Span::writing(data), data.len())
                }
                _ => continue,
            };
            check_length(&buffer.name, self.lengths[id], given)?;
            self.memory[id] = span;
        }
        Ok(())
    }

    pub(super) fn execute(&mut self, is_timed: bool) -> Result<()> {
        for (id, constant) in self.shared.constants.data.iter() {
            match (constant, &mut self.temporaries[id]) {
                (_, Some(temporary)) => self.memory[id] = Span::writing(temporary.get_mut()),
                (Some(constant), None) => self.memory[id] = Span::reading(constant.get()),
                (None, None) => {}
            }
        }
        for &Alias { buffer, host, start } in &self.aliases {
            self.memory[buffer] = self.memory[host].part(start, self.lengths[buffer]);
        }
        let helper_count = self.threads() - 1;
        let mut context = Context {
            sizes: &self.sizes,
            memory: &self.memory,
            vectors: self.shared.vectors,
            handover_work: self.handover_work,
            is_timed,
            chunk: 0,
        };
        self.helpers.with_helpers(helper_count, |helpers| {
            let _mode = Underflow::Gradual.set();
            for ChunkLoop { groups, chunks } in &self.chunk_loops {
                for chunk in 0..*chunks {
                    context.chunk = chunk as i64;
                    self.worker_sets[groups.clone()]
                        .iter_mut()
                        .try_for_each(|worker_set| worker_set.run(helpers, &context))?;
                }
            }
            Ok(())
        })?
    }
}

pub(crate) fn check_length(name: &str, expected: usize, given: usize) -> Result<()> {
    (given == expected)
        .then_some(())
        .ok_or_else(|| Error::InvalidArgument(format!("`{name}` needs {expected} numbers, not {given}")))
}
