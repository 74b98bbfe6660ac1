//! Sums over whole lists. Threads take pieces of each result, and go through all its terms in one fixed order.

mod outer;
mod terms;

use std::ops::Range;
use std::time::{Duration, Instant};

use wavefold_ir::program::{Summand, checked_index};
use wavefold_ir::schedule::Member;

use self::outer::Packed;
use self::terms::Terms;
use super::memory::{LINE, zeros};
use super::order::{Freedom, Loops};
use super::storage::Storage;
use super::tile::Context;
use crate::Result;

/// The most rows and columns in a piece of a matrix, which then stays in a core's cache beside its factors.
const LARGEST_PIECE: [usize; 2] = [192, 512];
/// In smaller pieces, copying the factors would take longer than multiplying them.
const SMALLEST_PIECE: [usize; 2] = [24, 128];
/// The numbers that a scattered piece should have, over all its places.
const SCATTERED_NUMBERS: usize = 1 << 18;

/// One thread's means to compute any piece of a stage of totals.
pub(super) struct Adder {
    results: Vec<Pieces>,
    /// The current piece, row by row for each place.
    sums: Vec<f64>,
    packed: Packed,
    /// The time spent in products, if the call is timed.
    pub products: Duration,
}

/// One total, cut into pieces.
struct Pieces {
    terms: Terms,
    is_outer: bool,
    /// Each tensor of the result, as blocks of rows of columns.
    shape: [usize; 3],
    /// The most rows and columns in a piece.
    largest: [usize; 2],
}

/// Some rows and columns of one block.
struct Piece {
    block: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Pieces {
    fn new(loops: &Loops, threads: usize, storage: &Storage) -> Self {
        let (total, args) = loops.nest.total().expect("the stage holds only totals");
        // Routes then move along the innermost sum by additions.
        let innermost = (loops.nest.levels()..loops.nest.axes.len()).next_back();
        let member = Member { sweep: innermost, ..loops.member.clone() };
        let mut loops = Loops::new(&member, storage.schedule, storage.sizes);
        loops.along = None;
        let terms = Terms::new(&loops, storage);
        let (shape, largest, smallest) = match &total.summand {
            Summand::Outer(shape) => (shape.as_matrix().expect("verified"), LARGEST_PIECE, SMALLEST_PIECE),
            Summand::Plain | Summand::Scatter(_) => {
                let widest = (SCATTERED_NUMBERS / terms.places()).max(1).next_multiple_of(LINE);
                ([1, 1, loops.nest.cell[args[0]].shape.elements()], [1, widest], [1, SMALLEST_PIECE[1]])
            }
        };
        let even = |side: usize| shape[1 + side].div_ceil(shape[1 + side].div_ceil(largest[side]));
        let is_outer = matches!(total.summand, Summand::Outer(_));
        let mut pieces = Self { terms, is_outer, shape, largest: [even(0), even(1)] };
        for side in [0, 1] {
            while pieces.count() < threads && pieces.largest[side] >= 2 * smallest[side] {
                pieces.largest[side] = pieces.largest[side].div_ceil(2);
            }
        }
        pieces
    }

    /// How many pieces lie along each side of a block.
    fn across(&self) -> [usize; 2] {
        [0, 1].map(|side| self.shape[1 + side].div_ceil(self.largest[side]))
    }

    fn count(&self) -> usize {
        self.terms.results() * self.shape[0] * self.across().iter().product::<usize>()
    }

    /// Moves to the result that has this piece.
    fn select(&mut self, index: usize) -> Piece {
        let [down, across] = self.across();
        let [rows, columns] = [(0, index / across % down), (1, index % across)].map(|(side, at)| {
            at * self.largest[side]..((at + 1) * self.largest[side]).min(self.shape[1 + side])
        });
        let block = index / (down * across);
        self.terms.select(block / self.shape[0]);
        Piece { block: block % self.shape[0], rows, columns }
    }
}

impl Adder {
    pub fn new(stage: &Freedom, threads: usize, storage: &Storage) -> Result<Self> {
        let results = Vec::from_iter(stage.members.iter().map(|loops| Pieces::new(loops, threads, storage)));
        let numbers = |of: &Pieces| of.terms.places().saturating_mul(of.largest[0] * of.largest[1]);
        let sums = zeros(results.iter().map(numbers).fold(0, usize::max))?;
        let matrices = results.iter().filter(|pieces| pieces.is_outer);
        let largest = [0, 1].map(|side| matrices.clone().map(|of| of.largest[side]).fold(0, usize::max));
        let packed = Packed::new(largest, storage.vectors)?;
        Ok(Self {
            results,
            sums: sums.into_iter().map(f64::from).collect(),
            packed,
            products: Duration::ZERO,
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        size_of_val(&self.sums[..]) + self.packed.bytes()
    }

    /// The pieces of all totals together.
    pub fn pieces(&self) -> usize {
        self.results.iter().map(Pieces::count).sum()
    }

    /// Computes and stores one of those.
    pub fn run(&mut self, mut index: usize, context: &Context) {
        let mut has_it =
            |pieces: &&mut Pieces| index.checked_sub(pieces.count()).map(|rest| index = rest).is_none();
        let pieces = self.results.iter_mut().find(&mut has_it).expect("there are so many pieces");
        let (piece, [_, k, n], terms) = (pieces.select(index), pieces.shape, &mut pieces.terms);
        let (width, each) = (piece.columns.len(), piece.rows.len() * piece.columns.len());
        let sums = &mut self.sums[..terms.places() * each];
        sums.fill(0.0);
        if pieces.is_outer {
            let start = context.is_timed.then(Instant::now);
            self.packed.multiply(terms, &piece, pieces.shape, sums, context);
            self.products += start.map_or(Duration::ZERO, |start| start.elapsed());
        } else {
            terms.each(context, |term| {
                let mut indices = term.places().iter().enumerate();
                let place = indices.try_fold(0, |outer, (at, &length)| {
                    Some(outer * length + checked_index(term.factor(1 + at)[0].into(), length)?)
                });
                if let Some(place) = place {
                    add(&mut sums[place * width..], &term.factor(0)[piece.columns.clone()]);
                }
            });
        }
        for (place, sums) in sums.chunks_exact(each).enumerate() {
            let starts = piece.rows.clone().map(|row| (piece.block * k + row) * n + piece.columns.start);
            terms.store(place, starts.zip(sums.chunks_exact(width)), context);
        }
    }
}

fn add(sums: &mut [f64], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += f64::from(term));
}
