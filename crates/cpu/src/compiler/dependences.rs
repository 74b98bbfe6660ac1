//! What the dependences within a stage leave free: blocks of steps, and slices of rows for threads.
//!
//! A *track* is one member of a wavefront at one index of each axis along which its matrices or hyperplanes vary,
//! such as one layer. If no track reads a later one, each can take a block of steps before the next one starts.

use std::collections::BTreeSet;

use wavefold_ir::nests::{Access, BufferId, Nest, NodeId};
use wavefold_ir::program::Summand;
use wavefold_ir::schedule::{Member, Schedule, Stage};
use wavefold_ir::{Arena, Op, Sizes};

/// An elementwise result costs about as much as this many multiplications in a matmul.
const ELEMENT_WORK: usize = 8;
/// Points whose own matrices have at most this many numbers, as a Kalman filter's do, can still share a tile: the rest
/// of their cell takes longer than their matmuls. That must make the tile this many times as tall.
const OWN_MATRIX: usize = 256;
const OWN_MATRIX_ROWS: usize = 8;

/// The axes of a member, by what the executor does with them.
pub(crate) struct Loops<'a> {
    pub member: &'a Member,
    pub nest: &'a Nest,
    /// The longest axis whose points share their matrices, or have small ones. Tiles and slices lie along it.
    pub along: Option<usize>,
    /// The other such axes.
    pub outer: Vec<usize>,
    /// The axes that tell its tracks apart.
    pub tracks: Vec<usize>,
    /// The axis of the checkpointed loop around it, which the call itself runs.
    pub chunk_axis: Option<usize>,
    /// The temporaries that it writes. Exports are read only after its stage, or in a later chunk.
    temporaries: BTreeSet<BufferId>,
    /// Those of them that hold state, which its stage reads again at a later step.
    pub carried: BTreeSet<BufferId>,
    /// The lengths of `along` and of the sweep.
    pub rows: usize,
    pub steps: usize,
    /// The axes along which each value can differ.
    pub varying: Arena<NodeId, BTreeSet<usize>>,
}

impl<'a> Loops<'a> {
    pub fn new(member: &'a Member, schedule: &'a Schedule, sizes: &Sizes) -> Self {
        let nest = &schedule.nests.nests[member.nest];
        let length = |axis: usize| nest.axes[axis].extent.get(sizes);
        let (varying, (mut outer, mut tracks)) =
            (nest.varying_axes(), member.rows_and_cells(&schedule.nests));
        let shortest =
            outer.iter().map(|&axis| length(axis)).fold(1, usize::max).saturating_mul(OWN_MATRIX_ROWS);
        let can_be_rows = |axis: usize| {
            let mut own = nest.matmuls().filter(|&(.., matrix)| varying[matrix].contains(&axis));
            member.normal[axis] == 0
                && length(axis) >= shortest
                && own.all(|(.., matrix)| nest.cell[matrix].shape.elements() <= OWN_MATRIX)
        };
        outer.extend(
            tracks.iter().position(|&axis| can_be_rows(axis)).map(|position| tracks.remove(position)),
        );
        outer.sort_by_key(|&axis| length(axis));
        let along = outer.pop();
        Self {
            member,
            nest,
            along,
            outer,
            tracks,
            chunk_axis: schedule.nests.chunks_of(member.nest).map(|_| 0),
            temporaries: written(nest).filter(|&buffer| schedule.nests.is_temporary(buffer)).collect(),
            carried: BTreeSet::new(),
            rows: along.map_or(1, length),
            steps: member.sweep.map_or(1, length),
            varying,
        }
    }

    /// Whether there are several rows, and all have the same tensor for this value.
    pub fn is_shared(&self, value: NodeId) -> bool {
        self.rows > 1 && self.along.is_some_and(|axis| !self.varying[value].contains(&axis))
    }

    fn writes(&self, buffer: BufferId) -> bool {
        self.temporaries.contains(&buffer)
    }

    pub fn reads(&self) -> impl Iterator<Item = &'a Access> + use<'a> {
        self.nest.sources().flat_map(|source| source.accesses())
    }

    /// Whether it reads what the same track wrote, as a carry or at any other distance.
    pub fn is_own_track(&self, access: &Access) -> bool {
        self.writes(access.buffer) && self.tracks.iter().all(|&axis| shift(access, axis) == Some(0))
    }
}

fn written(nest: &Nest) -> impl Iterator<Item = BufferId> {
    nest.writes.iter().map(|write| write.target.buffer)
}

/// How far ahead of the reader's own point a temporary of the same nest is read.
fn shift(access: &Access, axis: usize) -> Option<i64> {
    access.index[axis].as_shifted_axis().and_then(|(found, shift)| (found == axis).then_some(shift))
}

/// One stage, for the sizes of a call.
pub(crate) struct Dependences<'a> {
    pub stage: &'a Stage,
    pub members: Vec<Loops<'a>>,
    /// Whether tracks may take blocks of steps.
    pub has_blocks: bool,
    pub tracks: usize,
    /// Into how many slices its rows can be cut, none of which reads another.
    pub slices: usize,
    /// Its cost, in multiplications.
    pub work: usize,
}

impl<'a> Dependences<'a> {
    pub fn new(stage: &'a Stage, schedule: &'a Schedule, sizes: &Sizes) -> Self {
        let mut members: Vec<_> =
            stage.members().into_iter().map(|member| Loops::new(member, schedule, sizes)).collect();
        for position in 0..members.len() {
            let writer = &members[position];
            // A member that comes earlier can only read what an earlier step wrote.
            let earlier = members[..position].iter().flat_map(Loops::reads);
            let back = earlier.chain(writer.reads().filter(|access| writer.is_own_track(access)));
            members[position].carried =
                back.map(|access| access.buffer).filter(|&buffer| writer.writes(buffer)).collect();
        }
        let mut has_blocks =
            matches!(stage, Stage::Wavefront(_)) && members.iter().all(|loops| loops.member.sweep.is_some());
        let mut has_slices = members.iter().all(|loops| loops.rows == members[0].rows);
        for (position, reader) in members.iter().enumerate() {
            for access in reader.reads() {
                let Some(source) = members.iter().position(|loops| loops.writes(access.buffer)) else {
                    continue;
                };
                let read_row = members[source].along.and_then(|axis| access.index[axis].as_axis());
                has_slices &= read_row.is_some() && read_row == reader.along;
                has_blocks &= if source != position {
                    source < position
                } else if reader.is_own_track(access) {
                    reader.outer.iter().chain(&reader.along).all(|&axis| shift(access, axis) == Some(0))
                } else {
                    reader.tracks.iter().all(|&axis| shift(access, axis).is_some_and(|shift| shift <= 0))
                };
            }
        }
        let work = members
            .iter()
            .map(|loops| {
                work(loops.nest, sizes)
                    / loops.chunk_axis.map_or(1, |axis| loops.nest.axes[axis].extent.get(sizes))
            })
            .fold(0, usize::saturating_add);
        let tracks = members.iter().map(|loops| {
            loops
                .tracks
                .iter()
                .map(|&axis| loops.nest.axes[axis].extent.get(sizes))
                .fold(1, usize::saturating_mul)
        });
        let tracks = tracks.fold(0, usize::saturating_add);
        Self {
            stage,
            has_blocks,
            tracks,
            slices: if has_slices { members[0].rows } else { 1 },
            work,
            members,
        }
    }

    /// Whether its members are reductions.
    pub fn is_reduction(&self) -> bool {
        self.members[0].nest.list_reduction().is_some()
    }

    /// Whether it reads what an earlier stage writes.
    pub fn needs(&self, earlier: &Self) -> bool {
        let written = BTreeSet::from_iter(earlier.members.iter().flat_map(|loops| written(loops.nest)));
        self.members.iter().flat_map(Loops::reads).any(|access| written.contains(&access.buffer))
    }

    /// The buffers that one of its tracks writes and another reads.
    pub fn handed_over(&self) -> BTreeSet<BufferId> {
        let reads =
            self.members.iter().flat_map(|loops| loops.reads().filter(|access| !loops.is_own_track(access)));
        reads
            .map(|access| access.buffer)
            .filter(|&buffer| self.members.iter().any(|loops| loops.writes(buffer)))
            .collect()
    }

    /// Whether no track reads another.
    pub fn has_independent_tracks(&self) -> bool {
        self.members.len() == 1 && self.handed_over().is_empty()
    }

    pub fn rows(&self) -> usize {
        self.members.iter().map(|loops| loops.rows).fold(1, usize::max)
    }

    /// The most steps that any track takes.
    pub fn longest_track(&self) -> usize {
        self.members.iter().map(|loops| loops.steps).fold(1, usize::max)
    }
}

fn work(nest: &Nest, sizes: &Sizes) -> usize {
    let lengths = nest.axes.iter().map(|axis| axis.extent.get(sizes));
    if let Some((reduction, args)) = nest.list_reduction() {
        let first = nest.cell[args[0]].shape.elements();
        let each = match &reduction.summand {
            Summand::Outer(shape) => first.saturating_mul(shape.width()),
            Summand::Plain | Summand::Scatter(_) => first.saturating_mul(ELEMENT_WORK),
        };
        let terms =
            lengths.enumerate().filter(|(axis, _)| !(reduction.kept..reduction.levels()).contains(axis));
        return terms.map(|(_, length)| length).fold(each, usize::saturating_mul);
    }
    let each = nest.cell.values().map(|node| match node.op() {
        Some(Op::MatMul) => {
            let terms = nest.cell[node.args()[1]].shape.as_matrix().map_or(1, |[_, k, _]| k);
            node.shape.elements().saturating_mul(terms)
        }
        Some(_) => node.shape.elements() * ELEMENT_WORK,
        None => node.shape.width(),
    });
    lengths.fold(each.fold(0, usize::saturating_add), usize::saturating_mul)
}
