//! What the dependences within a stage leave free: blocks of steps, and slices of rows for threads.
//!
//! A *track* is one member of a wavefront at one index of each axis along which its matrices or hyperplanes vary,
//! such as one layer. If no track reads a later one, each can take a block of steps before the next one starts.

use std::collections::BTreeSet;

use wavefold_ir::nests::{BufferId, Nest};
use wavefold_ir::program::Summand;
use wavefold_ir::schedule::Stage;
use wavefold_ir::{Op, Sizes};

use super::adapt::{Adapted, Branch};
use super::loops::{Loops, shift, written};

/// An elementwise result costs about as much as this many multiplications in a matmul.
const ELEMENT_WORK: usize = 8;

/// One stage, for the sizes of a call.
pub(crate) struct Dependences<'a> {
    schedule: &'a Adapted,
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
    pub fn new(stage: &'a Stage, schedule: &'a Adapted, sizes: &Sizes) -> Self {
        let is_alone = matches!(stage, Stage::Wavefront(wavefront) if wavefront.members.len() == 1);
        let mut members: Vec<_> =
            stage.members().into_iter().map(|member| Loops::new(member, is_alone, schedule, sizes)).collect();
        for position in 0..members.len() {
            let writer = &members[position];
            // A member that comes earlier can only read what an earlier step wrote.
            let earlier = members[..position].iter().flat_map(Loops::reads);
            let own = writer.reads().filter(|access| writer.is_own_track(access) && writer.folds.is_empty());
            let back = earlier.chain(own);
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
            schedule,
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

    /// The side of a choice that needs it, if only one does.
    pub fn branch(&self) -> Option<Branch> {
        self.schedule.branches.get(&self.members[0].member.nest).copied()
    }

    /// Whether it reads what an earlier stage writes.
    pub fn needs(&self, earlier: &Self) -> bool {
        let written = BTreeSet::from_iter(earlier.members.iter().flat_map(|loops| written(loops.nest)));
        let read =
            self.members.iter().flat_map(Loops::reads).map(|access| self.schedule.viewed(access.buffer));
        read.chain(self.branch().map(|branch| branch.switch)).any(|buffer| written.contains(&buffer))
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
