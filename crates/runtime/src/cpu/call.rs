//! Everything that calls of one size need, allocated and compiled ahead of them.

use std::time::Instant;

use wavefold_ir::nests::{BufferId, BufferKind};
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Arena, Sizes};

use super::crew::{Crew, Tuning};
use super::memory::{Aligned, Memory, Span, zeros};
use super::order::Freedom;
use super::route::Storage;
use super::tile::Context;
use super::{Executor, nests_of};
use crate::{Error, Result};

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
    /// Which of the schedule's stages it runs.
    stages: fn(&Schedule) -> &[Stage],
    sizes: Sizes,
    /// The numbers in each buffer.
    lengths: Arena<BufferId, usize>,
    pub(super) temporaries: Arena<BufferId, Option<Aligned>>,
    memory: Memory,
    panel: usize,
    crews: Vec<Crew>,
}

impl Call {
    pub(super) fn new(
        executor: &Executor,
        stages: fn(&Schedule) -> &[Stage],
        sizes: &Sizes,
        tuning: Tuning,
    ) -> Result<Self> {
        let (schedule, panel) = (&*executor.schedule, executor.vectors.panel());
        let (buffers, is_packed) = (&schedule.nests.buffers, &executor.constants.is_packed);
        let freedoms: Vec<_> =
            stages(schedule).iter().map(|stage| Freedom::new(stage, schedule, sizes)).collect();
        let shifts = tuning.shifts(&freedoms);

        let least = schedule.rings.map(|ring| ring.as_ref().map_or(1, |ring| ring.window));
        let (mut windows, mut is_spread) = (least.clone(), buffers.map(|_| false));
        for (stage, cut) in freedoms.iter().zip(shifts.iter().flatten()).filter(|(stage, _)| stage.has_blocks)
        {
            for write in stage.members.iter().flat_map(|loops| &loops.nest.writes) {
                is_spread[write.target.buffer] =
                    cut.turns > 1 && schedule.rings[write.target.buffer].is_some();
            }
            // A track may be this many hyperplanes further ahead of its readers.
            stage
                .handed_over()
                .for_each(|buffer| windows[buffer] = least[buffer] + cut.turns * cut.steps - 1);
        }
        let storage = Storage { schedule, sizes, windows, is_spread, is_packed, panel };
        let lengths: Arena<_, _> = buffers.ids().map(|buffer| storage.elements(buffer)).collect();

        let mut temporaries = buffers.map(|_| None);
        for buffer in
            nests_of(schedule, stages(schedule)).flat_map(|nest| &nest.writes).map(|w| w.target.buffer)
        {
            if !matches!(buffers[buffer].kind, BufferKind::Output(_)) && temporaries[buffer].is_none() {
                temporaries[buffer] = Some(Aligned::zeros(lengths[buffer])?);
            }
        }
        let (mut crews, mut first) = (Vec::new(), 0);
        for cuts in &shifts {
            crews.push(Crew::new(&freedoms, first, cuts, &storage)?);
            first += cuts.len();
        }
        let (executor, sizes, memory) = (executor.clone(), sizes.clone(), buffers.map(|_| Span::EMPTY));
        Ok(Self { executor, stages, sizes, lengths, temporaries, memory, panel, crews })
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
    pub fn run<'a>(&mut self, inputs: &dyn Fn(InputId) -> &'a [f32], outputs: &mut Outputs) -> Result<()> {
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
            threads: self.crews.iter().map(Crew::threads).fold(1, usize::max),
        })
    }

    /// Points `memory` at the caller's arrays, which must outlive the `execute` that follows.
    fn lend<'a>(&mut self, inputs: &dyn Fn(InputId) -> &'a [f32], outputs: &mut Outputs) -> Result<()> {
        for (id, buffer) in self.executor.schedule.nests.buffers.iter() {
            let (span, given) = match buffer.kind {
                BufferKind::Input(input) => {
                    let data = inputs(input);
                    (Span::reading(data), data.len())
                }
                BufferKind::Output(output) => (Span::writing(&mut outputs[output]), outputs[output].len()),
                _ => continue,
            };
            check_length(&buffer.name, self.lengths[id], given)?;
            self.memory[id] = span;
        }
        Ok(())
    }

    pub(super) fn execute(&mut self, is_timed: bool) -> Result<()> {
        for (id, constant) in self.executor.constants.data.iter() {
            match (constant, &mut self.temporaries[id]) {
                (_, Some(temporary)) => self.memory[id] = Span::writing(temporary.get_mut()),
                (Some(constant), None) => self.memory[id] = Span::reading(constant.get()),
                (None, None) => {}
            }
        }
        let vectors = (self.executor.vectors, self.panel);
        let context = Context { sizes: &self.sizes, memory: &self.memory, vectors, is_timed };
        self.crews.iter_mut().try_for_each(|crew| crew.run((self.stages)(&self.executor.schedule), &context))
    }
}

pub(super) fn check_length(name: &str, expected: usize, given: usize) -> Result<()> {
    (given == expected)
        .then_some(())
        .ok_or_else(|| Error::InvalidArgument(format!("`{name}` needs {expected} numbers, not {given}")))
}
