//! The third level: the order in which points run, and how much of each temporary stays alive.

mod aliasing;
mod factors;
mod hyperplane;
mod linear;
mod print;
mod split;
mod stages;
mod storage;
mod verify;

use std::sync::Arc;

pub use aliasing::{Alias, Aliases, Place, Sharing};
pub use linear::Separated;

use crate::nests::{Access, BufferId, Dependence, NestId, Nests};
use crate::{Affine, Arena, Extent, Sizes, Verify, dot};

/// Orders verified nests. Always succeeds, since the program's own loop order is one answer.
pub fn schedule(nests: Nests) -> Schedule {
    schedule_in(Order::Wavefront, nests)
}

/// Which orders a schedule may use.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Wavefront,
    /// Plain loops, with no skew and no overlap between recurrences: what wavefronts are measured against.
    Loops,
}

#[doc(hidden)]
pub fn schedule_in(order: Order, mut nests: Nests) -> Schedule {
    let constant = nests.constant_buffers();
    let (once, each_call): (Vec<_>, Vec<_>) =
        nests.nests.ids().partition(|&id| constant[nests.nests[id].writes[0].target.buffer]);
    // A forward pass that runs apart from its backward pass shares no stage with that.
    let forward = nests.sides().forward;
    let (first, rest): (Vec<_>, Vec<_>) = each_call.into_iter().partition(|id| forward.contains(id));
    let arranged = |group: &[NestId]| stages::arrange(order, &nests, group);
    let (prepare, run) = (arranged(&once), [arranged(&first), arranged(&rest)].concat());
    let rings = storage::assign(&mut nests, prepare.iter().chain(&run));
    Schedule { nests, prepare, run, rings, alternatives: Vec::new() }.verified_after("schedule")
}

/// Nests with an order of execution.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// What is computed.
    pub nests: Nests,
    /// Work on weights, done once.
    pub prepare: Vec<Stage>,
    /// The work of each call.
    pub run: Vec<Stage>,
    /// The temporaries of which only a window is stored.
    pub rings: Arena<BufferId, Option<Ring>>,
    /// Schedules of other algorithms for the same results, which a planner may prefer. Their inputs, weights and
    /// outputs are the same buffers.
    pub alternatives: Vec<Arc<Self>>,
}

/// Work that ends before the next stage begins.
#[derive(Clone, Debug)]
pub enum Stage {
    /// Hyperplanes, one after another.
    Wavefront(Wavefront),
    /// An ordinary loop, for cycles that no hyperplane orders and for checkpoints. It binds an axis of every nest inside.
    #[allow(missing_docs)]
    Loop { extent: Extent, body: Vec<Stage> },
}

/// Nests that share one sequence of hyperplanes. All points of a hyperplane are independent.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Wavefront {
    pub members: Vec<Member>,
}

/// A nest in a wavefront. Its point `p` lies on hyperplane `normal · p + offset`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Member {
    pub nest: NestId,
    /// The axis that each enclosing loop binds, outermost first.
    pub bound: Vec<usize>,
    pub normal: Vec<i64>,
    pub offset: i64,
    /// An axis with a normal of 1, whose index follows from the others'. None if the normal is zero.
    pub sweep: Option<usize>,
}

/// Storage of a temporary in which one axis is replaced by the last few hyperplanes.
#[derive(Clone, Debug, PartialEq)]
pub struct Ring {
    /// The axis that is not stored.
    pub axis: usize,
    /// The hyperplane of each tensor, as weights of its index.
    pub normal: Vec<i64>,
    /// How many hyperplanes are kept.
    pub window: usize,
    /// Whether each chunk of a checkpointed loop uses it afresh, so that the first axis is not stored either.
    pub is_per_chunk: bool,
}

/// One dimension of a buffer as stored.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Coordinate {
    pub index: Affine,
    pub extent: Extent,
    /// Whether the index is taken modulo the extent.
    pub wraps: bool,
}

impl Stage {
    /// The stages of each chunk, if this is a checkpointed loop.
    pub fn chunk(&self, nests: &Nests) -> Option<&[Self]> {
        let Self::Loop { extent, body } = self else { return None };
        (nests.chunks_of(self.members()[0].nest)?.extent == *extent).then_some(body)
    }

    /// The hyperplanes that follow each other in it.
    pub fn steps(&self, nests: &Nests, sizes: &Sizes) -> i64 {
        match self {
            Self::Wavefront(wavefront) => wavefront.steps(nests, sizes),
            Self::Loop { extent, body } => {
                let each: i64 = body.iter().map(|stage| stage.steps(nests, sizes)).sum();
                each.saturating_mul(extent.get(sizes) as i64)
            }
        }
    }

    /// Every member of every wavefront inside.
    pub fn members(&self) -> Vec<&Member> {
        match self {
            Self::Wavefront(wavefront) => wavefront.members.iter().collect(),
            Self::Loop { body, .. } => body.iter().flat_map(Self::members).collect(),
        }
    }
}

impl Wavefront {
    /// The member that runs a nest.
    pub fn member(&self, nest: NestId) -> Option<&Member> {
        self.members.iter().find(|member| member.nest == nest)
    }

    /// Whether its members are [list reductions](crate::nests::Nest::list_reduction), which share a stage with nothing
    /// else.
    pub fn sums(&self, nests: &Nests) -> bool {
        nests.nests[self.members[0].nest].list_reduction().is_some()
    }

    /// The number of hyperplanes.
    pub fn steps(&self, nests: &Nests, sizes: &Sizes) -> i64 {
        self.members.iter().map(|member| member.last_step(nests).at(&[], sizes) + 1).max().unwrap_or(0)
    }

    /// How many hyperplanes lie between the two ends of a dependence, if both are here and that is constant.
    pub fn lag(&self, dependence: &Dependence) -> Option<i64> {
        let (producer, consumer) = (self.member(dependence.producer)?, self.member(dependence.consumer)?);
        let read = consumer.step(&Affine::identity(consumer.normal.len()));
        dependence.pinned(&(read - producer.step(&dependence.point))).as_constant()
    }
}

impl Member {
    /// The hyperplane of a point.
    pub fn step(&self, point: &[Affine]) -> Affine {
        dot(&self.normal, point) + self.offset
    }

    /// The hyperplane of the far corner.
    pub fn last_step(&self, nests: &Nests) -> Affine {
        let corner: Vec<_> =
            nests.nests[self.nest].axes.iter().map(|axis| Affine::from(axis.extent) - 1).collect();
        self.step(&corner)
    }

    /// The axes that enumerate the points of one hyperplane.
    pub fn free_axes(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.normal.len()).filter(|axis| Some(*axis) != self.sweep && !self.bound.contains(axis))
    }

    /// The free axes split into `(rows, cells)`. Points that differ only in rows share every matrix, so one
    /// matmul serves them all.
    pub fn rows_and_cells(&self, nests: &Nests) -> (Vec<usize>, Vec<usize>) {
        let nest = &nests.nests[self.nest];
        let varying = nest.varying_axes();
        self.free_axes().partition(|axis| {
            self.normal[*axis] == 0 && nest.matmuls().all(|(_, _, matrix)| !varying[matrix].contains(axis))
        })
    }

    /// Completes `point`, whose free and bound axes are set, to lie on hyperplane `step`. False if none does.
    pub fn place(&self, point: &mut [i64], step: i64, nests: &Nests, sizes: &Sizes) -> bool {
        let Some(sweep) = self.sweep else { return step == self.offset };
        point[sweep] =
            step - self.offset - self.free_axes().map(|axis| self.normal[axis] * point[axis]).sum::<i64>();
        (0..nests.nests[self.nest].axes[sweep].extent.get(sizes) as i64).contains(&point[sweep])
    }
}

impl Schedule {
    /// Where a tensor lies in its buffer, outermost dimension first.
    pub fn coordinates(&self, access: &Access) -> Vec<Coordinate> {
        let extents = &self.nests.buffers[access.buffer].ty.lists;
        let plain = |axis: usize| Coordinate {
            index: access.index[axis].clone(),
            extent: extents[axis],
            wraps: false,
        };
        let Some(ring) = &self.rings[access.buffer] else { return (0..extents.len()).map(plain).collect() };
        let slot = Coordinate {
            index: dot(&ring.normal, &access.index),
            extent: Extent::Fixed(ring.window),
            wraps: true,
        };
        let (skewed, rows): (Vec<_>, Vec<_>) = (usize::from(ring.is_per_chunk)..extents.len())
            .filter(|&axis| axis != ring.axis)
            .partition(|&axis| ring.normal[axis] != 0);
        [slot].into_iter().chain(skewed.into_iter().chain(rows).map(plain)).collect()
    }

    /// The number of elements that a buffer stores; saturates instead of overflowing.
    pub fn elements(&self, buffer: BufferId, sizes: &Sizes) -> usize {
        let mut ty = self.nests.buffers[buffer].ty.clone();
        if let Some(ring) = &self.rings[buffer] {
            ty.lists[ring.axis] = Extent::Fixed(ring.window);
            ty.lists.drain(..usize::from(ring.is_per_chunk));
        }
        ty.elements(sizes)
    }

    /// The same in 32-bit words, as a running model [holds](crate::DType::held_as) them.
    pub fn words(&self, buffer: BufferId, sizes: &Sizes) -> usize {
        self.elements(buffer, sizes).saturating_mul(self.nests.buffers[buffer].ty.dtype.words())
    }

    /// The position in its buffer, counted in tensors, of what `access` names at a point.
    pub fn offset(&self, access: &Access, point: &[i64], sizes: &Sizes) -> i64 {
        self.coordinates(access).iter().fold(0, |offset, coordinate| {
            let (index, extent) = (coordinate.index.at(point, sizes), coordinate.extent.get(sizes) as i64);
            offset * extent + if coordinate.wraps { index.rem_euclid(extent) } else { index }
        })
    }

    /// How far apart, in tensors, `access` puts neighbours along a free axis of a hyperplane.
    ///
    /// It holds at every point; None if an index divides, or a ring would wrap between neighbours.
    pub fn stride(&self, member: &Member, axis: usize, access: &Access, sizes: &Sizes) -> Option<i64> {
        let mut direction = vec![0; member.normal.len()];
        direction[axis] = 1;
        if let Some(sweep) = member.sweep {
            direction[sweep] = -member.normal[axis];
        }
        self.coordinates(access).iter().try_fold(0, |stride, Coordinate { index, extent, wraps }| {
            index.is_linear().then_some(())?;
            let change = index.at(&direction, sizes) - index.at(&vec![0; direction.len()], sizes);
            (!wraps || change == 0).then(|| stride * extent.get(sizes) as i64 + change)
        })
    }
}
