//! Cuts a sum over whole lists into pieces of its result, which threads can take, and says where its terms lie.

use std::ops::Range;

use wavefold_ir::program::Summand;
use wavefold_ir::schedule::Member;

use super::adapt::Combining;
use super::address::{AddressMap, FixedAxes};
use super::loops::Loops;
use super::storage::Storage;
use crate::memory::LINE;

/// The most rows and columns in a piece of a matrix, which then stays in a core's cache beside its factors.
const LARGEST_PIECE: [usize; 2] = [256, 512];
/// In smaller pieces, copying the factors would take longer than multiplying them.
const SMALLEST_PIECE: [usize; 2] = [24, 128];
/// The numbers that a scattered piece should have, over all its places.
const SCATTERED_NUMBERS: usize = 1 << 18;

pub(crate) struct CompiledReduction {
    /// Each factor and then each guard, with the words in its tensor.
    pub args: Vec<(AddressMap, usize)>,
    pub factors: usize,
    pub writes: Vec<(AddressMap, FixedAxes)>,
    /// The numbers in a tensor of the result.
    pub elements: usize,
    /// Whether the terms and the result have 64 bits, rather than being f32.
    pub is_wide: bool,
    /// None for a sum of floats.
    pub combining: Option<Combining>,
    /// That of each axis.
    pub lengths: Vec<usize>,
    pub chunk_axis: Option<usize>,
    /// The axes that tell sums apart, those that terms are scattered along, and those summed over.
    pub free_axes: Vec<usize>,
    pub scattered_axes: Range<usize>,
    pub summed_axes: Range<usize>,
    /// Whether its terms are outer products.
    pub is_outer: bool,
    /// Each tensor of the result, as diagonal blocks of rows of columns.
    pub shape: [usize; 3],
    /// The most rows and columns in a piece.
    pub largest: [usize; 2],
}

/// Some rows and columns of one diagonal block of one sum.
pub(crate) struct Piece {
    pub sum: usize,
    pub block: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl CompiledReduction {
    pub(super) fn new(loops: &Loops, threads: usize, storage: &Storage) -> Self {
        let nest = loops.nest;
        let (reduction, args) = nest.list_reduction().expect("the stage holds only reductions");
        // Cursors then move along the innermost sum by additions.
        let innermost = (nest.levels()..nest.axes.len()).next_back();
        let member = Member { sweep: innermost, ..loops.member.clone() };
        let mut loops = Loops::new(&member, false, storage.schedule, storage.sizes);
        loops.along = None;
        let reads = args.iter().map(|&arg| &nest.cell[arg]).map(|read| {
            (
                AddressMap::new(read.source().expect("reductions sum reads"), &loops, storage),
                read.shape.elements() * read.dtype.words(),
            )
        });
        let writes = nest.writes.iter().map(|write| {
            let only_at = write.only_at.iter().map(|(axis, at)| (*axis, at.at(&[], storage.sizes)));
            (AddressMap::to(&write.target, &loops, storage), only_at.collect())
        });
        let mut reads = Vec::from_iter(reads);
        let mut shape = match &reduction.summand {
            Summand::Outer(shape) => shape.as_matrix().expect("verified"),
            Summand::Plain | Summand::Scatter(_) => [1, 1, nest.cell[args[0]].shape.elements()],
        };
        // One column lies in memory as one row does, and that fills the vectors.
        if let (Summand::Outer(_), [_, k, n @ 1]) = (&reduction.summand, &mut shape) {
            std::mem::swap(k, n);
            reads.swap(0, 1);
        }
        let whole = Self {
            args: reads,
            factors: reduction.summand.factors(),
            writes: writes.collect(),
            elements: nest.cell[nest.writes[0].value].shape.elements(),
            is_wide: nest.cell[args[0]].dtype.words() > 1,
            combining: storage.schedule.combinings.get(&member.nest).copied(),
            lengths: nest.axes.iter().map(|axis| axis.extent.get(storage.sizes)).collect(),
            chunk_axis: loops.chunk_axis,
            free_axes: (0..reduction.kept).filter(|axis| Some(*axis) != loops.chunk_axis).collect(),
            scattered_axes: reduction.kept..reduction.levels(),
            summed_axes: reduction.levels()..nest.axes.len(),
            is_outer: matches!(reduction.summand, Summand::Outer(_)),
            shape,
            largest: [shape[1], shape[2]],
        };
        whole.in_pieces(threads)
    }

    /// With pieces that suit the caches, and smaller ones if there would not be one for each thread.
    fn in_pieces(mut self, threads: usize) -> Self {
        let (largest, smallest) = if self.is_outer {
            (LARGEST_PIECE, SMALLEST_PIECE)
        } else {
            let widest = (SCATTERED_NUMBERS / self.places()).max(1).next_multiple_of(LINE);
            ([1, widest], [1, SMALLEST_PIECE[1]])
        };
        let lengths = [self.shape[1], self.shape[2]];
        self.largest = [0, 1].map(|side| lengths[side].div_ceil(lengths[side].div_ceil(largest[side])));
        for side in [0, 1] {
            while self.pieces() < threads && self.largest[side] >= 2 * smallest[side] {
                self.largest[side] = self.largest[side].div_ceil(2);
            }
        }
        self
    }

    /// The tensors of one sum, among which its terms are scattered.
    pub fn places(&self) -> usize {
        self.lengths[self.scattered_axes.clone()].iter().product()
    }

    /// How many pieces lie along each side of a diagonal block.
    fn across(&self) -> [usize; 2] {
        [0, 1].map(|side| self.shape[1 + side].div_ceil(self.largest[side]))
    }

    pub fn pieces(&self) -> usize {
        let sums: usize = self.free_axes.iter().map(|&axis| self.lengths[axis]).product();
        sums * self.shape[0] * self.across().iter().product::<usize>()
    }

    pub fn piece(&self, index: usize) -> Piece {
        let [down, across] = self.across();
        let [rows, columns] = [(0, index / across % down), (1, index % across)].map(|(side, at)| {
            at * self.largest[side]..((at + 1) * self.largest[side]).min(self.shape[1 + side])
        });
        let block = index / (down * across);
        Piece { sum: block / self.shape[0], block: block % self.shape[0], rows, columns }
    }
}
