//! The code of one stage, which all its workers share.

use std::sync::Arc;

use wavefold_ir::nests::Access;
use wavefold_ir::schedule::{Member, Stage};

use super::adapt::Branch;
use super::address::AddressMap;
use super::cell::{self, Code};
use super::dependences::Dependences;
use super::loops::Loops;
use super::origins::Origins;
use super::partition::Partition;
use super::reduction::CompiledReduction;
use super::storage::Storage;

pub(crate) struct CompiledStage {
    pub stage: Stage,
    pub partition: Partition,
    pub tracks: usize,
    /// As in [`Loops`].
    pub chunk_axis: Option<usize>,
    pub code: StageCode,
    pub guard: Option<Arc<Guard>>,
    pub origins: Origins,
}

/// What decides in each call whether a stage runs, as in [`Branch`].
pub(crate) struct Guard {
    pub switch: AddressMap,
    pub when: bool,
}

/// One entry for each member.
pub(crate) enum StageCode {
    Cells(Vec<Arc<CompiledMember>>),
    Reductions(Vec<Arc<CompiledReduction>>),
}

/// A cell and the loops around it.
pub(crate) struct CompiledMember {
    pub member: Member,
    pub code: Code,
    /// That of each axis.
    pub lengths: Vec<usize>,
    /// These are as in [`Loops`].
    pub along: Option<usize>,
    pub inner: Option<usize>,
    pub tracks: Vec<usize>,
    pub outer: Vec<usize>,
    pub rows: usize,
    pub inner_length: usize,
    /// The most rows in a tile, each of which has a point for each index of the inner axis.
    pub tile_rows: usize,
}

impl CompiledStage {
    pub(super) fn new(analysis: &Dependences, partition: Partition, storage: &Storage) -> Self {
        let members = analysis.members.iter();
        let code = if analysis.is_reduction() {
            let compile = |loops| Arc::new(CompiledReduction::new(loops, partition.workers, storage));
            StageCode::Reductions(members.map(compile).collect())
        } else {
            let compile = |loops| Arc::new(CompiledMember::new(loops, partition, storage));
            StageCode::Cells(members.map(compile).collect())
        };
        let guard = analysis.branch().map(|Branch { switch, when }| {
            let access = Access { buffer: switch, index: Vec::new() };
            Arc::new(Guard { switch: AddressMap::to(&access, &analysis.members[0], storage), when })
        });
        let (tracks, chunk_axis) = (analysis.tracks, analysis.members[0].chunk_axis);
        Self {
            stage: analysis.stage.clone(),
            partition,
            tracks,
            chunk_axis,
            code,
            guard,
            origins: Origins::new(analysis),
        }
    }
}

impl CompiledMember {
    fn new(loops: &Loops, partition: Partition, storage: &Storage) -> Self {
        let slice = loops.rows.div_ceil(partition.slices);
        let tile_rows = slice.div_ceil(slice.div_ceil(partition.tile_rows).max(1)).max(1);
        let steps_ahead = if partition.looks_ahead { partition.steps } else { 1 };
        Self {
            member: loops.member.clone(),
            code: cell::compile(loops, storage, tile_rows * loops.inner_length, steps_ahead),
            lengths: loops.nest.axes.iter().map(|axis| axis.extent.get(storage.sizes)).collect(),
            along: loops.along,
            tracks: loops.tracks.clone(),
            outer: loops.outer.clone(),
            rows: loops.rows,
            inner: loops.inner,
            inner_length: loops.inner_length,
            tile_rows,
        }
    }

    pub fn hyperplanes(&self) -> usize {
        let reach =
            self.member.normal.iter().zip(&self.lengths).map(|(slope, &length)| slope * (length as i64 - 1));
        (reach.sum::<i64>() + self.member.offset + 1).max(0) as usize
    }

    pub fn combinations(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.lengths[axis]).product()
    }
}
