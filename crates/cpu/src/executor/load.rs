//! Loads weights, and makes calls that use them.

use std::collections::HashSet;
use std::sync::Arc;

use wavefold_ir::nests::{BufferKind, Nest, Source};
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Extent, Sizes};

use super::call::{Call, check_length};
use super::shared::{Constants, Shared};
use super::thread_pool::ThreadPool;
use crate::compiler::{Adapted, Purpose, Tuning, nests_of, pack};
use crate::kernels::Vectors;
use crate::memory::Aligned;
use crate::{Error, Result};

/// A schedule with its weights loaded and prepared. Clones share them, and its idle threads.
#[derive(Clone)]
pub struct Executor(Shared);

impl Executor {
    /// Copies the weights, does the work that depends on them alone, and packs the matrices.
    pub fn new<'a>(
        schedule: Arc<Schedule>,
        vectors: Vectors,
        weights: &dyn Fn(InputId) -> &'a [f32],
    ) -> Result<Self> {
        let adapted = Adapted::new(&schedule);
        Self::load(Arc::new(adapted), vectors, ThreadPool::default(), weights, false)
    }

    /// The same for weights that seldom change, whose quantised matrices are then held as bytes where that is faster.
    pub fn compact<'a>(
        schedule: Arc<Schedule>,
        vectors: Vectors,
        weights: &dyn Fn(InputId) -> &'a [f32],
    ) -> Result<Self> {
        Self::load(Arc::new(Adapted::new(&schedule)), vectors, ThreadPool::default(), weights, true)
    }

    /// The same schedule and threads with other weights, none of which are held as bytes.
    pub fn with_weights<'a>(&self, weights: &dyn Fn(InputId) -> &'a [f32]) -> Result<Self> {
        Self::load(self.0.schedule.clone(), self.0.vectors, self.0.thread_pool.clone(), weights, false)
    }

    fn load<'a>(
        schedule: Arc<Adapted>,
        vectors: Vectors,
        thread_pool: ThreadPool,
        weights: &dyn Fn(InputId) -> &'a [f32],
        allows_bytes: bool,
    ) -> Result<Self> {
        // No work on weights depends on a size.
        let (buffers, sizes) = (&schedule.nests.buffers, schedule.nests.sizes.map(|_| 1));
        let constants = Arc::new(Constants { data: buffers.map(|_| None), formats: buffers.map(|_| None) });
        let bare = Shared { schedule: schedule.clone(), vectors, constants, thread_pool };
        let mut call = Call::new(&bare, Purpose::Prepare, &sizes, Tuning::new(1))?;
        for (id, buffer) in buffers.iter() {
            let BufferKind::Weights(parts) = &buffer.kind else { continue };
            let length = schedule.words(id, &sizes) / parts.len();
            let stacked = call.temporaries[id].insert(Aligned::zeros(length * parts.len())?);
            for (index, part) in parts.iter().map(|&part| weights(part)).enumerate() {
                check_length(&buffer.name, length, part.len())?;
                stacked.get_mut()[index * length..][..length].copy_from_slice(part);
            }
        }
        call.execute(false)?;

        let mut data = call.temporaries;
        let sources = nests_of(&schedule, &schedule.run).flat_map(Nest::sources);
        let needed: HashSet<_> =
            sources.flat_map(Source::accesses).map(|access| schedule.viewed(access.buffer)).collect();
        buffers.ids().filter(|id| !needed.contains(id)).for_each(|id| data[id] = None);
        let formats = pack(&schedule, &mut data, vectors, allows_bytes)?;
        Ok(Self(Shared { constants: Arc::new(Constants { data, formats }), ..bare }))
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
    /// Whether its code can take the weights of `executor`, which [`Executor::with_weights`] made from its own. That
    /// is always so unless its own is [compact](Executor::compact).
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
}
