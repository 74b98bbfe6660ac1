//! Everything that calls of one size need, allocated and compiled ahead of them.

use std::ops::Range;
use std::time::Instant;

use wavefold_ir::nests::{BufferId, BufferKind};
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::schedule::Stage;
use wavefold_ir::{Arena, Sizes};

use crate::crew::Crew;
use crate::cut::Tuning;
use crate::denormals::Underflow;
use crate::lodging::{Lodger, lodge};
use crate::memory::{Aligned, Memory, Span, zeros};
use crate::order::Freedom;
use crate::pool::Hired;
use crate::storage::Storage;
use crate::tile::Context;
use crate::{Error, Result};
use crate::{Executor, nests_of};

/// The outputs of a call.
pub type Outputs = Arena<OutputId, Vec<f32>>;

/// Where the time and memory of one call went.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Profile {
    /// Time spent in matrix products, as a mean over the threads.
    pub product_seconds: f64,
    /// The rest of the call.
    pub other_seconds: f64,
    /// The weights, as the executor holds them.
    pub weight_bytes: usize,
    /// Outputs, temporaries and scratch. Inputs stay the caller's.
    pub activation_bytes: usize,
    /// The most threads that ran at once.
    pub threads: usize,
}

/// Makes any number of calls with the same sizes. On one thread, a call allocates nothing and takes no lock.
pub struct Call {
    executor: Executor,
    sizes: Sizes,
    /// The numbers in each buffer.
    lengths: Arena<BufferId, usize>,
    pub(crate) temporaries: Arena<BufferId, Option<Aligned>>,
    lodgers: Vec<Lodger>,
    memory: Memory,
    crews: Vec<Crew>,
    /// Consecutive crews, and for how many chunks they run.
    rounds: Vec<(Range<usize>, usize)>,
    helpers: Hired,
    handover_work: usize,
}

/// Which of a schedule's stages a call runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// The work on weights, whose temporaries are its results.
    Prepare,
    Run,
}

impl Call {
    pub(crate) fn new(executor: &Executor, purpose: Purpose, sizes: &Sizes, tuning: Tuning) -> Result<Self> {
        let (schedule, buffers) = (&*executor.schedule, &executor.schedule.nests.buffers);
        let stages = if purpose == Purpose::Run { &schedule.run } else { &schedule.prepare };
        let mut is_written = buffers.map(|_| false);
        for write in nests_of(schedule, stages).flat_map(|nest| &nest.writes) {
            is_written[write.target.buffer] = true;
        }

        let mut storage = Storage::new(schedule, sizes, executor.vectors, &executor.constants.is_packed);
        let stages = stages.iter().filter(|stage| !storage.absorb(stage, |buffer| is_written[buffer]));
        let outermost: Vec<_> = stages.collect();
        let is_plain = |stage: &Stage| stage.chunk(&schedule.nests).is_none();
        let (mut stages, mut shifts, mut rounds, mut times) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for group in outermost.chunk_by(|a, b| is_plain(a) && is_plain(b)) {
            let (inner, chunks) = match group[0] {
                Stage::Loop { extent, body } if !is_plain(group[0]) => {
                    (body.iter().collect(), extent.get(sizes))
                }
                _ => (group.to_vec(), 1),
            };
            let own = Vec::from_iter(inner.into_iter().map(|stage| Freedom::new(stage, schedule, sizes)));
            let first = shifts.len();
            for cuts in tuning.shifts(&own) {
                // What any stage of a loop touches is alive throughout it.
                times.extend(cuts.iter().map(|_| if chunks > 1 { first } else { shifts.len() }));
                shifts.push(cuts);
            }
            rounds.push((first..shifts.len(), chunks));
            stages.extend(own);
        }
        for (stage, cut) in stages.iter().zip(shifts.iter().flatten()) {
            // A track may be this many hyperplanes further ahead of its readers.
            for buffer in stage.handed_over() {
                storage.windows[buffer] += cut.turns * cut.steps - 1;
            }
        }
        let lodgers = if purpose == Purpose::Run {
            lodge(times.into_iter().zip(&stages), &storage)
        } else {
            Vec::new()
        };

        let lengths: Arena<_, _> = buffers.ids().map(|buffer| storage.elements(buffer)).collect();
        let temporaries = buffers.iter().map(|(id, buffer)| {
            let lies_elsewhere = matches!(buffer.kind, BufferKind::Output(_))
                || storage.host(id) != id
                || lodgers.iter().any(|lodger| lodger.buffer == id);
            (is_written[id] && !lies_elsewhere).then(|| Aligned::zeros(lengths[id])).transpose()
        });
        let temporaries = temporaries.collect::<Result<_>>()?;
        let (mut crews, mut first) = (Vec::new(), 0);
        for cuts in &shifts {
            crews.push(Crew::new(&stages[first..], cuts, &storage)?);
            first += cuts.len();
        }
        let (memory, helpers) = (buffers.map(|_| Span::EMPTY), Hired::none(&executor.pool));
        Ok(Self {
            executor: executor.clone(),
            sizes: sizes.clone(),
            lengths,
            temporaries,
            lodgers,
            memory,
            crews,
            rounds,
            helpers,
            handover_work: tuning.handover_work,
        })
    }

    /// The same code and memory with the weights of `executor`, which [`Executor::with_weights`] made from its own.
    #[must_use]
    pub fn with_weights_of(mut self, executor: &Executor) -> Self {
        assert!(std::sync::Arc::ptr_eq(&self.executor.schedule, &executor.schedule), "the schedules differ");
        self.executor = executor.clone();
        self
    }

    fn threads(&self) -> usize {
        self.crews.iter().map(Crew::threads).fold(1, usize::max)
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
        let buffers = self.executor.schedule.nests.buffers.iter();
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

    /// Computes the outputs from dense inputs.
    pub fn run<'a>(
        &mut self,
        inputs: &dyn Fn(InputId) -> &'a [f32],
        outputs: &mut Arena<OutputId, impl AsMut<[f32]>>,
    ) -> Result<()> {
        self.lend(inputs, outputs)?;
        self.execute(false)
    }

    /// The same as [`run`](Self::run), with what the call cost. Timing each product slows a small cell down.
    pub fn profile<'a>(
        &mut self,
        inputs: &dyn Fn(InputId) -> &'a [f32],
        outputs: &mut Outputs,
    ) -> Result<Profile> {
        let start = Instant::now();
        self.lend(inputs, outputs)?;
        self.execute(true)?;
        let products = self.crews.iter_mut().map(Crew::take_products).sum();
        let held = self
            .temporaries
            .values()
            .flatten()
            .map(Aligned::bytes)
            .chain(self.crews.iter().map(Crew::scratch_bytes));
        Ok(Profile {
            other_seconds: start.elapsed().saturating_sub(products).as_secs_f64(),
            product_seconds: products.as_secs_f64(),
            weight_bytes: self.executor.constants.data.values().flatten().map(Aligned::bytes).sum(),
            activation_bytes: held.chain(outputs.values().map(|data| size_of_val(&data[..]))).sum(),
            threads: self.threads(),
        })
    }

    /// Points `memory` at the caller's arrays, which must outlive the `execute` that follows.
    fn lend<'a>(
        &mut self,
        inputs: &dyn Fn(InputId) -> &'a [f32],
        outputs: &mut Arena<OutputId, impl AsMut<[f32]>>,
    ) -> Result<()> {
        for (id, buffer) in self.executor.schedule.nests.buffers.iter() {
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

    pub(crate) fn execute(&mut self, is_timed: bool) -> Result<()> {
        for (id, constant) in self.executor.constants.data.iter() {
            match (constant, &mut self.temporaries[id]) {
                (_, Some(temporary)) => self.memory[id] = Span::writing(temporary.get_mut()),
                (Some(constant), None) => self.memory[id] = Span::reading(constant.get()),
                (None, None) => {}
            }
        }
        for &Lodger { buffer, host, start } in &self.lodgers {
            self.memory[buffer] = self.memory[host].part(start, self.lengths[buffer]);
        }
        let helpers = self.helpers.get(self.threads() - 1)?;
        let mut context = Context {
            sizes: &self.sizes,
            memory: &self.memory,
            vectors: self.executor.vectors,
            handover_work: self.handover_work,
            is_timed,
            chunk: 0,
        };
        let _mode = Underflow::Gradual.set();
        for (crews, chunks) in &self.rounds {
            for chunk in 0..*chunks {
                context.chunk = chunk as i64;
                self.crews[crews.clone()].iter_mut().try_for_each(|crew| crew.run(helpers, &context))?;
            }
        }
        Ok(())
    }
}

pub(crate) fn check_length(name: &str, expected: usize, given: usize) -> Result<()> {
    (given == expected)
        .then_some(())
        .ok_or_else(|| Error::InvalidArgument(format!("`{name}` needs {expected} numbers, not {given}")))
}
