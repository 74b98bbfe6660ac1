//! Decides what the executor does with each axis of a member.

use std::collections::BTreeSet;

use wavefold_ir::nests::{Access, BufferId, Nest, NodeId};
use wavefold_ir::schedule::{Member, Schedule};
use wavefold_ir::{Affine, Arena, Sizes, Var};

use super::folds::{Fold, folds};
use crate::memory::LINE;

/// Points whose own matrices have at most this many numbers, as a Kalman filter's do, can still share a tile: the rest
/// of their cell takes longer than their matmuls. That must make the tile this many times as tall.
const OWN_MATRIX: usize = 256;
const OWN_MATRIX_ROWS: usize = 8;
/// A tile takes all of an inner axis if its largest value then has no more numbers than this.
const INNER_ELEMENTS: usize = 1 << 14;

/// The axes of a member, by what the executor does with them.
pub(crate) struct Loops<'a> {
    /// As it runs: one that only folds has no sweep.
    pub member: Member,
    pub nest: &'a Nest,
    /// An axis whose points can share a tile. Tiles and slices lie along it.
    pub along: Option<usize>,
    /// A second one, all of which is in every tile, as the width of an image is. Only parallel work has it.
    pub inner: Option<usize>,
    /// The other such axes.
    pub outer: Vec<usize>,
    /// The axes that tell its tracks apart.
    pub tracks: Vec<usize>,
    /// The axis of the checkpointed loop around it, which the call itself runs.
    pub chunk_axis: Option<usize>,
    /// The carries that combine the rows of its tiles, in order.
    pub folds: Vec<Fold<'a>>,
    /// The temporaries that it writes. Exports are read only after its stage, or in a later chunk.
    temporaries: BTreeSet<BufferId>,
    /// Those of them that hold state, which its stage reads again at a later step.
    pub carried: BTreeSet<BufferId>,
    /// The lengths of `along`, of `inner` and of the sweep.
    pub rows: usize,
    pub inner_length: usize,
    pub steps: usize,
    /// The axes along which each value can differ.
    pub varying: Arena<NodeId, BTreeSet<usize>>,
}

impl<'a> Loops<'a> {
    /// If it `is_alone` in its stage, no other member's rows need match its own.
    pub fn new(member: &Member, is_alone: bool, schedule: &'a Schedule, sizes: &Sizes) -> Self {
        let nest = &schedule.nests.nests[member.nest];
        let lengths = Vec::from_iter(nest.axes.iter().map(|axis| axis.extent.get(sizes)));
        let (outer, tracks) = member.rows_and_cells(&schedule.nests);
        let mut loops = Self {
            member: member.clone(),
            nest,
            along: None,
            inner: None,
            outer,
            tracks,
            chunk_axis: schedule.nests.chunks_of(member.nest).map(|_| 0),
            folds: Vec::new(),
            temporaries: written(nest).filter(|&buffer| schedule.nests.is_temporary(buffer)).collect(),
            carried: BTreeSet::new(),
            rows: 1,
            inner_length: 1,
            steps: 1,
            varying: nest.varying_axes(),
        };
        loops.add_rows_with_own_matrices(&lengths);
        loops.outer.sort_by_key(|&axis| lengths[axis]);
        if is_alone && nest.list_reduction().is_none() {
            match member.sweep {
                Some(sweep) => loops.fold_along(sweep, schedule, &lengths),
                None => loops.follow_memory(&lengths),
            }
        }
        loops.along = loops.along.or_else(|| loops.outer.pop());
        let length = |axis: Option<usize>| axis.map_or(1, |axis| lengths[axis]);
        (loops.rows, loops.inner_length) = (length(loops.along), length(loops.inner));
        loops.steps = length(loops.member.sweep);
        loops
    }

    /// Lets the points along one axis share tiles although some of their matrices differ, if those are small, or are
    /// outweighed by those that they share, as in a decoder that attends to each row's own memory.
    fn add_rows_with_own_matrices(&mut self, lengths: &[usize]) {
        let longest = self.outer.iter().map(|&axis| lengths[axis]).fold(1, usize::max);
        let can_be_rows = |axis: usize| {
            let sizes = |is_own: bool| {
                let matrices = self.nest.matmuls().map(|(.., matrix)| matrix);
                let chosen = matrices.filter(|&matrix| self.varying[matrix].contains(&axis) == is_own);
                Vec::from_iter(chosen.map(|matrix| self.nest.cell[matrix].shape.elements()))
            };
            let (own, shared) = (sizes(true), sizes(false));
            let is_long = lengths[axis] >= longest.saturating_mul(OWN_MATRIX_ROWS);
            let mostly_shares = shared.iter().sum::<usize>() >= own.iter().sum();
            self.member.normal[axis] == 0
                && (is_long && own.iter().all(|&size| size <= OWN_MATRIX)
                    || mostly_shares && (is_long || longest == 1))
        };
        let position = self.tracks.iter().position(|&axis| can_be_rows(axis));
        self.outer.extend(position.map(|position| self.tracks.remove(position)));
    }

    /// Makes the steps the rows, if the member only folds, and has more steps than rows or enough for work without matrices.
    fn fold_along(&mut self, sweep: usize, schedule: &'a Schedule, lengths: &[usize]) {
        let is_long = self.outer.iter().all(|&axis| lengths[axis] < lengths[sweep])
            || lengths[sweep] >= LINE && self.nest.matmuls().next().is_none();
        let shares_matrices = self.nest.matmuls().all(|(.., matrix)| !self.varying[matrix].contains(&sweep));
        if let Some(folds) = folds(&self.member, schedule).filter(|_| is_long && shares_matrices) {
            (self.folds, self.along) = (folds, Some(sweep));
            (self.member.sweep, self.member.normal[sweep], self.member.offset) = (None, 0, 0);
            self.tracks.splice(..0, std::mem::take(&mut self.outer));
        }
    }

    /// For parallel work, takes the axes along which its result is dense. Threads share the others as tracks.
    fn follow_memory(&mut self, lengths: &[usize]) {
        let largest = self.largest_value(&self.outer);
        let closest_first = |access: &Access| {
            let axes = access.index.iter().rev().flat_map(by_stride);
            Vec::from_iter(axes.filter(|axis| self.outer.contains(axis) && lengths[*axis] > 1))
        };
        let written = closest_first(&self.nest.writes[0].target);
        // Narrow tensors share their cache lines with their neighbours, so both ends of a transposition must be in a tile.
        let read = self.reads().next().filter(|_| largest < LINE).map(closest_first).unwrap_or_default();
        if let Some(&first) = written.first() {
            let second = read.first().into_iter().chain(&written).copied().find(|&axis| axis != first);
            if second.is_some() && lengths[first].saturating_mul(largest) <= INNER_ELEMENTS {
                (self.inner, self.along) = (Some(first), second);
            } else if lengths[first] >= LINE {
                self.along = Some(first);
            }
        }
        self.along = self.along.or_else(|| self.outer.pop());
        let others = self.outer.drain(..).filter(|axis| ![self.along, self.inner].contains(&Some(*axis)));
        let mut others = Vec::from_iter(others);
        others.sort_by_key(|axis| written.iter().position(|other| other == axis));
        self.tracks.splice(..0, others);
    }

    /// The numbers in the largest value that differs along these axes.
    pub fn largest_value(&self, axes: &[usize]) -> usize {
        let own =
            self.nest.cell.iter().filter(|(id, _)| axes.iter().any(|axis| self.varying[*id].contains(axis)));
        own.map(|(_, node)| node.shape.elements()).fold(1, usize::max)
    }

    /// Whether a value can differ between the points of a tile.
    pub fn varies_in_tile(&self, value: NodeId) -> bool {
        [self.along, self.inner].iter().flatten().any(|axis| self.varying[value].contains(axis))
    }

    /// Whether there are several rows, and all have the same tensor for this value.
    pub fn is_shared(&self, value: NodeId) -> bool {
        self.rows > 1 && !self.varies_in_tile(value)
    }

    pub fn writes(&self, buffer: BufferId) -> bool {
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

pub(super) fn written(nest: &Nest) -> impl Iterator<Item = BufferId> {
    nest.writes.iter().map(|write| write.target.buffer)
}

/// How far ahead of the reader's own point a temporary of the same nest is read.
pub(super) fn shift(access: &Access, axis: usize) -> Option<i64> {
    access.index[axis].as_shifted_axis().and_then(|(found, shift)| (found == axis).then_some(shift))
}

/// The axes that a function is linear in, from the least factor to the largest.
fn by_stride(function: &Affine) -> Vec<usize> {
    let mut terms = Vec::from_iter(function.terms());
    terms.sort_by_key(|(_, factor)| factor.unsigned_abs());
    terms
        .into_iter()
        .filter_map(|(var, _)| if let Var::Axis(axis) = var { Some(*axis) } else { None })
        .collect()
}
