//! Internal to wavefold, with no stable interface: the f32 executor for CPUs.
//!
//! It follows a schedule in blocks of steps and tiles of rows, on several threads.
//!
//! For the sizes of a call, `order` finds what the dependences leave free, `cut` chooses tiles, blocks and threads, and
//! `storage` and `lodging` place the buffers. `code` compiles each cell. To run, a `team` deals work to each `worker`,
//! whose `tile` follows `route`s through memory and hands its `tasks` to the `kernels`. A `total` has no tiles.

mod call;
mod code;
mod crew;
mod cut;
mod denormals;
mod error;
mod inline;
mod kernels;
mod lodging;
mod memory;
mod ops;
mod order;
mod pool;
mod route;
mod share;
mod storage;
mod tasks;
mod team;
mod tile;
mod total;
mod worker;

use std::collections::HashSet;
use std::sync::Arc;

use wavefold_ir::nests::{BufferId, BufferKind, Nest, NodeId, Source};
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Arena, Extent, Op, Sizes};

use self::call::Purpose;
pub use self::call::{Call, Outputs, Profile};
pub use self::cut::Tuning;
pub use self::error::{Error, Result};
use self::kernels::Packing;
pub use self::kernels::Vectors;
use self::memory::Aligned;
pub use self::memory::zeros;
use self::pool::Pool;

/// A schedule with its weights loaded and prepared. Clones share them, and its idle threads.
#[derive(Clone)]
pub struct Executor {
    schedule: Arc<Schedule>,
    vectors: Vectors,
    constants: Arc<Constants>,
    pool: Pool,
}

/// What calls read of the weights and of the work done on them.
struct Constants {
    data: Arena<BufferId, Option<Aligned>>,
    is_packed: Arena<BufferId, bool>,
}

impl Executor {
    /// Copies the weights, does the work that depends on them alone, and packs the matrices.
    pub fn new<'a>(
        schedule: Arc<Schedule>,
        vectors: Vectors,
        weights: &dyn Fn(InputId) -> &'a [f32],
    ) -> Result<Self> {
        Self::load(inline::inline(schedule), vectors, Pool::default(), weights)
    }

    /// The same schedule and threads with other weights.
    pub fn with_weights<'a>(&self, weights: &dyn Fn(InputId) -> &'a [f32]) -> Result<Self> {
        Self::load(self.schedule.clone(), self.vectors, self.pool.clone(), weights)
    }

    fn load<'a>(
        schedule: Arc<Schedule>,
        vectors: Vectors,
        pool: Pool,
        weights: &dyn Fn(InputId) -> &'a [f32],
    ) -> Result<Self> {
        // No work on weights depends on a size.
        let (buffers, sizes) = (&schedule.nests.buffers, schedule.nests.sizes.map(|_| 1));
        let constants =
            Arc::new(Constants { data: buffers.map(|_| None), is_packed: buffers.map(|_| false) });
        let bare = Self { schedule: schedule.clone(), vectors, constants, pool };
        let mut call = Call::new(&bare, Purpose::Prepare, &sizes, Tuning::new(1))?;
        for (id, buffer) in buffers.iter() {
            let BufferKind::Weights(parts) = &buffer.kind else { continue };
            let length = schedule.elements(id, &sizes) / parts.len();
            let stacked = call.temporaries[id].insert(Aligned::zeros(length * parts.len())?);
            for (index, part) in parts.iter().map(|&part| weights(part)).enumerate() {
                call::check_length(&buffer.name, length, part.len())?;
                stacked.get_mut()[index * length..][..length].copy_from_slice(part);
            }
        }
        call.execute(false)?;

        let mut data = call.temporaries;
        let sources = nests_of(&schedule, &schedule.run).flat_map(Nest::sources);
        let needed: HashSet<_> = sources.flat_map(Source::accesses).map(|access| access.buffer).collect();
        buffers.ids().filter(|id| !needed.contains(id)).for_each(|id| data[id] = None);
        let is_packed = only_matrices(&schedule, data.map(Option::is_some));
        for (id, buffer) in buffers.iter().filter(|(id, _)| is_packed[*id]) {
            if let (Some(plain), Some([_, k, n])) = (&mut data[id], buffer.ty.shape.as_matrix()) {
                *plain = Packing::new(k, n, vectors).pack(plain.get())?;
            }
        }
        Ok(Self { constants: Arc::new(Constants { data, is_packed }), ..bare })
    }

    /// Gets ready for calls with these sizes.
    pub fn call(&self, sizes: &Sizes, tuning: Tuning) -> Result<Call> {
        let names = &self.schedule.nests.sizes;
        if sizes.len() != names.len() {
            let (expected, given) = (names.len(), sizes.len());
            return Err(Error::InvalidArgument(format!("the model has {expected} sizes, not {given}")));
        }
        let mut extents = self.schedule.nests.nests.values().flat_map(Nest::extents);
        match extents.find(|extent| matches!(*extent, Extent::Named(size) if sizes[size] == 0)) {
            Some(empty) => Err(Error::InvalidArgument(format!(
                "this schedule needs `{}` to be at least 1",
                empty.show(names)
            ))),
            None => Call::new(self, Purpose::Run, sizes, tuning),
        }
    }
}

/// Narrows some buffers to those that calls read only as the matrices of products, and only among each other.
fn only_matrices(schedule: &Schedule, mut chosen: Arena<BufferId, bool>) -> Arena<BufferId, bool> {
    let is_matrix = |nest: &Nest, id: NodeId| {
        let mut users = nest.cell.values().filter(|node| node.args().contains(&id));
        nest.cell[id].source().is_some()
            && nest.cell[id].shape.elements() > 0
            && nest.writes.iter().all(|write| write.value != id)
            && users.all(|user| user.op() == Some(&Op::MatMul) && user.args()[0] != id)
    };
    loop {
        let before = chosen.clone();
        for nest in nests_of(schedule, &schedule.run) {
            for (id, source) in nest.cell.iter().filter_map(|(id, node)| Some((id, node.memory()?))) {
                if !(source.accesses().all(|access| chosen[access.buffer]) && is_matrix(nest, id)) {
                    source.accesses().for_each(|access| chosen[access.buffer] = false);
                }
            }
        }
        if chosen == before {
            return chosen;
        }
    }
}

fn nests_of<'a>(schedule: &'a Schedule, stages: &'a [Stage]) -> impl Iterator<Item = &'a Nest> {
    stages.iter().flat_map(Stage::members).map(|member| &schedule.nests.nests[member.nest])
}
