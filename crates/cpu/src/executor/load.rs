//! Loads weights, and makes calls that use them.

use std::collections::HashSet;
use std::sync::Arc;

use wavefold_ir::nests::{BufferId, BufferKind, Nest, Source};
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Extent, Sizes};

use super::call::{Call, check_length};
use super::shared::{Constants, Shared};
use crate::compiler::{Adapted, Purpose, Tuning, nests_of, pack};
use crate::kernels::Vectors;
use crate::memory::{Span, Spares};
use crate::threads::ThreadPool;
use crate::{Error, Result};

/// A schedule with its weights loaded and prepared. Clones share them, and its idle threads.
#[derive(Clone)]
pub struct Executor(Shared);

/// Makes executors of one schedule from one set of weights after another, as training needs.
pub struct Loader {
    bare: Shared,
    /// The work on weights. Each load gives it memory for its buffers, and takes that back.
    prepare: Call,
    /// The words of each buffer that this work writes.
    written: Vec<(BufferId, usize)>,
    /// The buffers that calls read.
    needed: HashSet<BufferId>,
    spares: Spares,
    threads: usize,
}

impl Loader {
    /// It uses at most so many `threads`. They come from the `pool`, as do those of its executors.
    pub fn new(schedule: &Schedule, vectors: Vectors, pool: ThreadPool, threads: usize) -> Result<Self> {
        Self::of(Shared::bare(Arc::new(Adapted::new(schedule)), vectors, pool), threads)
    }

    fn of(bare: Shared, threads: usize) -> Result<Self> {
        let schedule = &bare.schedule;
        // No work on weights depends on a size.
        let sizes = schedule.nests.sizes.map(|_| 1);
        let prepare = Call::new(&bare, Purpose::Prepare, &sizes, Tuning::new(threads))?;
        let written = prepare.temporaries.iter().filter_map(|(id, it)| Some((id, it.as_ref()?.get().len())));
        let sources = nests_of(schedule, &schedule.run).flat_map(Nest::sources);
        let needed = sources.flat_map(Source::accesses).map(|access| schedule.viewed(access.buffer));
        let (written, needed) = (written.collect(), needed.collect());
        Ok(Self { bare, prepare, written, needed, spares: Spares::default(), threads })
    }

    /// Changes the most threads that it uses. A change frees its spare memory.
    pub fn set_threads(&mut self, threads: usize) -> Result<()> {
        if threads != self.threads {
            *self = Self::of(self.bare.clone(), threads)?;
        }
        Ok(())
    }

    /// Takes the weights, does the work that depends on them alone, and packs the matrices. `fill` must write every
    /// word of a weight.
    pub fn load(&mut self, fill: &(dyn Fn(InputId, &mut [f32]) + Sync)) -> Result<Executor> {
        let (pool, threads) = (self.bare.thread_pool.clone(), self.threads);
        let parts = self.weight_memory()?;
        let words = parts.iter().map(|(.., part)| part.len()).sum();
        pool.copiers(threads)
            .run(words, parts.into_iter().map(|(_, input, part)| move || fill(input, part)))?;
        self.finish(false)
    }

    /// Keeps the memory of an executor for the next load, unless a clone or a call still has its weights. From then on it
    /// also keeps what a load needs meanwhile.
    pub fn recycle(&mut self, executor: Executor) {
        self.spares.is_keeping = true;
        if let Some(mut constants) = Arc::into_inner(executor.0.constants) {
            constants.data.values_mut().filter_map(Option::take).for_each(|it| self.spares.give_back(it));
        }
    }

    fn copy<'a>(mut self, weights: &dyn Fn(InputId) -> &'a [f32], allows_bytes: bool) -> Result<Executor> {
        let schedule = self.bare.schedule.clone();
        for (buffer, input, part) in self.weight_memory()? {
            let given = weights(input);
            check_length(&schedule.nests.buffers[buffer].name, part.len(), given.len())?;
            part.copy_from_slice(given);
        }
        self.finish(allows_bytes)
    }

    /// Where each weight must be written. One may have several places.
    fn weight_memory(&mut self) -> Result<Vec<(BufferId, InputId, &mut [f32])>> {
        let (schedule, sizes, mut all) = (&self.bare.schedule, self.prepare.sizes().clone(), Vec::new());
        for ((id, buffer), memory) in schedule.nests.buffers.iter().zip(self.prepare.temporaries.values_mut())
        {
            let BufferKind::Weights(parts) = &buffer.kind else { continue };
            let mut rest = memory.insert(self.spares.take(schedule.words(id, &sizes))?).get_mut();
            let length = rest.len() / parts.len();
            all.extend(
                parts.iter().map(|&part| (id, part, rest.split_off_mut(..length).expect("parts are equal"))),
            );
        }
        Ok(all)
    }

    fn finish(&mut self, allows_bytes: bool) -> Result<Executor> {
        let Self { bare, prepare, spares, .. } = self;
        for &(id, words) in &self.written {
            if prepare.temporaries[id].is_none() {
                prepare.temporaries[id] = Some(spares.take(words)?);
            }
        }
        prepare.execute(false)?;

        let mut data = bare.schedule.nests.buffers.map(|_| None);
        for id in data.ids() {
            match prepare.temporaries[id].take() {
                Some(memory) if !self.needed.contains(&id) => spares.give_back(memory),
                memory => data[id] = memory,
            }
        }
        let copiers = bare.thread_pool.copiers(self.threads);
        let formats = pack(&bare.schedule, &mut data, bare.vectors, allows_bytes, spares, copiers)?;
        Ok(Executor(Shared { constants: Arc::new(Constants { data, formats }), ..bare.clone() }))
    }
}

impl Executor {
    /// Copies the weights, does the work that depends on them alone, and packs the matrices.
    pub fn new<'a>(
        schedule: Arc<Schedule>,
        vectors: Vectors,
        weights: &dyn Fn(InputId) -> &'a [f32],
    ) -> Result<Self> {
        Loader::new(&schedule, vectors, ThreadPool::default(), 1)?.copy(weights, false)
    }

    /// The same for weights that seldom change, whose quantised matrices are then held as bytes where that is faster.
    pub fn compact<'a>(
        schedule: Arc<Schedule>,
        vectors: Vectors,
        weights: &dyn Fn(InputId) -> &'a [f32],
    ) -> Result<Self> {
        Loader::new(&schedule, vectors, ThreadPool::default(), 1)?.copy(weights, true)
    }

    /// The same schedule and threads with other weights, none of which are held as bytes.
    pub fn with_weights<'a>(&self, weights: &dyn Fn(InputId) -> &'a [f32]) -> Result<Self> {
        let Shared { schedule, vectors, thread_pool, .. } = self.0.clone();
        Loader::of(Shared::bare(schedule, vectors, thread_pool), 1)?.copy(weights, false)
    }

    /// Gets ready for calls with these sizes.
    pub fn call(&self, sizes: &Sizes, tuning: Tuning) -> Result<Call> {
        self.call_for(Purpose::Run, sizes, tuning)
    }

    /// The same for the forward pass alone, of a schedule that has [`saved_words`](crate::saved_words).
    pub fn forward(&self, sizes: &Sizes, tuning: Tuning) -> Result<Call> {
        self.call_for(Purpose::Forward, sizes, tuning)
    }

    /// And for its backward pass.
    pub fn backward(&self, sizes: &Sizes, tuning: Tuning) -> Result<Call> {
        self.call_for(Purpose::Backward, sizes, tuning)
    }

    fn call_for(&self, purpose: Purpose, sizes: &Sizes, tuning: Tuning) -> Result<Call> {
        let names = &self.0.schedule.nests.sizes;
        if sizes.len() != names.len() {
            let (expected, given) = (names.len(), sizes.len());
            return Err(Error::InvalidArgument(format!("the model has {expected} sizes, not {given}")));
        }
        let mut extents = self.0.schedule.nests.nests.values().flat_map(Nest::extents);
        match extents.find(|extent| matches!(*extent, Extent::Named(size) if sizes[size] == 0)) {
            Some(empty) => Err(Error::InvalidArgument(format!(
                "this schedule needs `{}` to be at least 1",
                empty.show(names)
            ))),
            None => Call::new(&self.0, purpose, sizes, tuning),
        }
    }
}

impl Call {
    /// Whether its code can take the weights of `executor`, which comes from the same [`Loader`] as its own, or from
    /// [`Executor::with_weights`]. That is always so unless its own is [compact](Executor::compact).
    pub fn suits(&self, executor: &Executor) -> bool {
        Arc::ptr_eq(&self.shared.schedule, &executor.0.schedule)
            && self.shared.constants.formats == executor.0.constants.formats
    }

    /// The same code and memory with the weights of an executor that it [suits](Self::suits).
    #[must_use]
    pub fn with_weights_of(mut self, executor: &Executor) -> Self {
        assert!(self.suits(executor), "the schedules or the formats of their weights differ");
        self.shared = executor.0.clone();
        self
    }

    /// Lets go of its weights, so that they can be [recycled](Loader::recycle). Running it then panics, until it gets others.
    pub fn release_weights(&mut self) {
        let Constants { data, formats } = &*self.shared.constants;
        self.shared.constants = Arc::new(Constants { data: data.map(|_| None), formats: formats.clone() });
        self.memory.values_mut().for_each(|span| *span = Span::EMPTY);
    }
}
