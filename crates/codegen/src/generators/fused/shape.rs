//! The shapes of a fused kernel's blocks: what fits, and where its shared tiles lie.

use std::collections::BTreeMap;
use std::fmt;

use wavefold_ir::nests::NodeId;
use wavefold_ir::{Extent, Op};

use super::fusion::{Fusion, Lines};
use crate::context::Context;
use crate::hardware::Target;
use crate::plan::Formula;

/// The most columns of one instruction.
const WIDEST_MATMUL: usize = 256;
const MOST_WARPGROUPS: usize = 4;
/// The registers of a multiprocessor, and those that a thread needs beside its fragments.
const REGISTERS: usize = 65536;
const ADDRESSES: usize = 16;
/// Room for a barrier for each shared tile that is fetched ahead.
const HEADER_BYTES: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// Of 64 rows.
    pub(super) fragments: usize,
    /// The warpgroups of a fragment. Each has some columns of the wide values, and computes the whole ones for itself.
    pub(super) bands: usize,
    /// Whether the next step's matrices are on their way during this one.
    pub(super) prefetches: bool,
    /// The tiles of rows that a block takes one after another, if its matrices never change.
    pub(super) turns: usize,
}

/// Where a shared tile lies. One that is prefetched has two places of `bytes`, then its raw values.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub at: usize,
    pub bytes: usize,
    pub lines: usize,
}

impl Shape {
    pub(super) fn rows(self) -> usize {
        64 * self.fragments
    }

    pub(super) fn threads(self) -> usize {
        128 * self.fragments * self.bands
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefetching = if self.prefetches { ", a step's matrices fetched ahead" } else { "" };
        let turns = if self.turns > 1 { format!(", in {} turns", self.turns) } else { String::new() };
        write!(f, "blocks of {} rows and {} bands of columns{prefetching}{turns}", self.rows(), self.bands)
    }
}

impl Fusion {
    /// Every shape that fits.
    pub(super) fn shapes(&self, target: &Target) -> Vec<Shape> {
        let all = [1, 2, 4]
            .into_iter()
            .flat_map(|bands| (1..=MOST_WARPGROUPS / bands).map(move |fragments| (fragments, bands)));
        let ways: &[_] = if self.has_one_step() {
            &[(false, 1), (false, 2), (false, 4)]
        } else {
            &[(true, 1), (false, 1)]
        };
        let all = all.flat_map(|(fragments, bands)| {
            ways.iter().map(move |&(prefetches, turns)| Shape { fragments, bands, prefetches, turns })
        });
        all.filter(|&shape| self.fits(target, shape)).collect()
    }

    /// The columns of a value that one warpgroup holds.
    pub(super) fn width(&self, id: NodeId, shape: Shape) -> usize {
        let width = self.nest.cell[id].shape.width();
        if self.is_whole[id] || width == 1 { width } else { width / shape.bands }
    }

    pub(super) fn has_one_step(&self) -> bool {
        self.time.is_none_or(|time| self.nest.axes[time].extent == Extent::Fixed(1))
    }

    /// The place of each shared tile, and the end of the last.
    pub(super) fn places(&self, shape: Shape) -> (BTreeMap<NodeId, Place>, usize) {
        let mut end = HEADER_BYTES;
        let places = self.shared_tiles.iter().map(|(&id, shared_tile)| {
            let lines = if shared_tile.kind == Lines::RowsOfLeft { shape.rows() } else { shared_tile.lines };
            let place = Place {
                at: end,
                bytes: 2 * (lines.next_multiple_of(16) + 2) * shared_tile.width.next_multiple_of(32),
                lines,
            };
            end += place.bytes * if shape.prefetches && !shared_tile.is_steady { 4 } else { 1 };
            (id, place)
        });
        (places.collect(), end)
    }

    fn has_even_bands(&self, shape: Shape) -> bool {
        let is_banded = |id: NodeId| self.width(id, shape) != self.nest.cell[id].shape.width();
        let is_wide = |id: &NodeId| self.nest.cell[*id].shape.width() > 1;
        self.values().into_iter().filter(|&id| is_banded(id)).all(|id| {
            let node = &self.nest.cell[id];
            node.shape.width().is_multiple_of(8 * shape.bands)
                && (node.op() == Some(&Op::MatMul)
                    || node.args().iter().copied().filter(is_wide).all(is_banded))
        })
    }

    /// The most registers that fragments take at once.
    fn registers(&self, shape: Shape) -> usize {
        let (values, cell) = (self.values(), &self.nest.cell);
        // One number for each row takes two registers, however wide it is spread.
        let is_level = self.nest.analyse(|node, is_level| {
            let spreads = |op: &Op| op.is_elementwise() || matches!(op, Op::Constant(..));
            node.shape.width() == 1
                || node.op().is_some_and(spreads) && node.args().iter().all(|&arg| is_level[arg])
        });
        let carries = if self.has_one_step() { &[] } else { &self.nest.carries[..] };
        let lives =
            values.iter().filter(|&&id| !matches!(cell[id].op(), Some(Op::Constant(..)))).map(|&id| {
                let users = values.iter().copied().filter(|&user| self.needs(user).contains(&id));
                let users: Vec<_> = users.map(|user| self.accumulations.computed_at(user)).collect();
                let first = match cell[id].source() {
                    Some(_) if carries.iter().any(|carry| carry.read == id) => values[0],
                    Some(_) => users.iter().copied().min().unwrap_or(id),
                    None => self.accumulations.computed_at(id),
                };
                let is_carried = carries.iter().any(|carry| carry.next == id);
                let end = carries
                    .iter()
                    .map(|carry| carry.next)
                    .filter(|_| is_carried)
                    .chain(users)
                    .max()
                    .unwrap_or(id);
                // Integers are mostly columns and hashes of them, which are used up as they are made.
                let words = if cell[id].dtype.is_float() { cell[id].dtype.words() } else { 1 };
                (first..end, words * if is_level[id] { 2 } else { self.width(id, shape).div_ceil(8) * 4 })
            });
        let lives: Vec<_> = lives.collect();
        let live =
            |now: &NodeId| lives.iter().filter(|(life, _)| life.contains(now)).map(|(_, count)| count).sum();
        values.iter().map(live).max().unwrap_or(0)
    }

    pub(super) fn blocks_per_cell(&self, shape: Shape) -> Formula {
        (Formula::product(self.extents(&self.rows)) * self.tensor_rows).div_ceil(shape.rows() * shape.turns)
    }

    pub(super) fn blocks(&self, shape: Shape) -> Formula {
        self.blocks_per_cell(shape) * Formula::product(self.extents(&self.cells))
    }

    /// How many blocks share a multiprocessor.
    pub(super) fn together(&self, context: &Context, shape: Shape) -> usize {
        let target = &context.request.target;
        let registers = (self.registers(shape) + 2 * ADDRESSES).next_multiple_of(8);
        let fitting = target.blocks_sharing(self.places(shape).1);
        let wanted = self.blocks(shape).at(&context.sizes).div_ceil(target.sm_count);
        (REGISTERS / (registers * shape.threads())).min(fitting).min(wanted).max(1)
    }

    fn fits(&self, target: &Target, shape: Shape) -> bool {
        let (_, bytes) = self.places(shape);
        let registers = self.registers(shape) + ADDRESSES;
        let is_relayed = |id: &NodeId| {
            let users = self.nest.matmuls().filter(|(.., matrix)| matrix == id);
            users.count() == 1 && self.shared_tiles[id].is_aligned(&self.nest)
        };
        let changing = self.changing();
        let can_prefetch =
            (1..=HEADER_BYTES / 8).contains(&changing.len()) && changing.iter().all(is_relayed);
        bytes <= target.shared_bytes
            && registers <= (REGISTERS / shape.threads()).min(248)
            && self.has_even_bands(shape)
            && self.nest.matmuls().all(|(matmul, ..)| self.width(matmul, shape) <= WIDEST_MATMUL)
            && (can_prefetch || !shape.prefetches)
    }
}
