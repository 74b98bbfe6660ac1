//! A sum of outer products as a matmul, whose inner dimension runs over the terms.

use super::terms::{Terms, add, add_scaled};
use crate::Result;
use crate::compiler::reduction::Piece;
use crate::executor::context::Context;
use crate::kernels::element::{Held, numbers};
use crate::kernels::{MOST_ROWS, MatMul, Packing, Rows, Run, Term, Vectors};
use crate::memory::{Aligned, LINE};

/// The rows of factors that are multiplied at once, with their sums in registers.
const DEPTH: usize = 128;
/// So many of those matmuls are added up in f32, and only then to the sums in f64.
const MATMULS: usize = 16;
/// The distance between transposed columns. A power of two would put them all in a few sets of the cache.
const PITCH: usize = DEPTH + LINE;

/// The parts of one row of each factor that a piece takes.
type Pair<'a> = [&'a [f32]; 2];

/// Copies of some factors, as the kernels take them.
pub(super) struct Packed {
    transposed: Aligned,
    panels: Aligned,
    /// The sum of the last few matmuls.
    recent: Aligned,
}

impl Packed {
    /// For pieces of at most so many rows and columns.
    pub fn new([rows, columns]: [usize; 2], vectors: Vectors) -> Result<Self> {
        let columns = columns.next_multiple_of(vectors.panel);
        Ok(Self {
            transposed: Aligned::zeros(rows * PITCH)?,
            panels: Aligned::zeros(DEPTH * columns)?,
            recent: Aligned::zeros(rows * (columns + LINE))?,
        })
    }

    pub fn bytes(&self) -> usize {
        self.transposed.bytes() + self.panels.bytes() + self.recent.bytes()
    }

    /// Computes and stores a piece of a result that has these blocks, rows and columns. Long sums need `sums`.
    pub fn multiply(
        &mut self,
        terms: &mut Terms,
        piece: &Piece,
        shape: [usize; 3],
        sums: &mut [f64],
        context: &Context,
    ) {
        let (mut waiting, mut count, mut matmuls) = ([[&[][..]; 2]; 2 * DEPTH], 0, 0_usize);
        let ([blocks, k, n], width, vectors) = (shape, piece.columns.len(), context.vectors);
        let pitch = recent_pitch(width, vectors);
        let mut take_first = |waiting: &[Pair]| {
            if matmuls == MATMULS {
                sums.fill(0.0);
            }
            if matmuls > 0 && matmuls.is_multiple_of(MATMULS) {
                self.add_recent(sums, width, pitch);
            }
            let (pairs, next) = waiting.split_at(waiting.len().min(DEPTH));
            self.add_matmul(pairs, next, piece, matmuls.is_multiple_of(MATMULS), vectors);
            matmuls += 1;
        };
        terms.each(context, |term| {
            let [lefts, rights] =
                [(0, k), (1, n)].map(|(side, each)| term.factor(side).chunks(blocks * each));
            for (left, right) in lefts.zip(rights) {
                if count == waiting.len() {
                    take_first(&waiting);
                    waiting.copy_within(DEPTH.., 0);
                    count = DEPTH;
                }
                let (left, right) = (&left[piece.block * k..], &right[piece.block * n..]);
                waiting[count] = [&left[piece.rows.clone()], &right[piece.columns.clone()]];
                count += 1;
            }
        });
        (0..count.max(1)).step_by(DEPTH).for_each(|first| take_first(&waiting[first..count]));
        if matmuls > MATMULS {
            self.add_recent(sums, width, pitch);
            terms.store(0, piece, sums.chunks_exact(width), context);
        } else {
            terms.store(0, piece, self.recent.get().chunks_exact(pitch).map(|row| &row[..width]), context);
        }
    }

    /// Adds the outer products of some pairs of rows to `recent`, or to nothing if they are the first. Meanwhile it
    /// fetches the `next`, which lie too far apart for the processor to foresee.
    fn add_matmul(&mut self, pairs: &[Pair], next: &[Pair], piece: &Piece, is_first: bool, vectors: Vectors) {
        let (rows, width) = (piece.rows.len(), piece.columns.len());
        let (panel, pitch) = (Packing::new(DEPTH, width, vectors).panel, recent_pitch(width, vectors));
        let of = |data: &mut [f32], stride: usize| Rows { data: data.as_mut_ptr(), stride: stride as isize };
        let left = of(&mut self.transposed.get_mut()[..rows * PITCH], PITCH);
        let matrix = of(&mut self.panels.get_mut()[..DEPTH * width.next_multiple_of(panel)], panel);
        let out = of(&mut self.recent.get_mut()[..rows * pitch], pitch);
        // SAFETY: the copies keep to the rows of the pairs and to those three slices, which have whole vectors.
        unsafe {
            for (first, spaced) in evenly_spaced(pairs, 0) {
                let columns = Run { length: rows, from: 1, to: PITCH as isize };
                vectors.copy(
                    &mut [Run { to: 1, ..spaced }, columns],
                    pairs[first][0].as_ptr(),
                    left.at(0, first),
                );
            }
            for (first, spaced) in evenly_spaced(pairs, 1) {
                for start in (0..width).step_by(panel) {
                    let runs =
                        &mut [Run { to: matrix.stride, ..spaced }, Run::dense(panel.min(width - start))];
                    vectors.copy(runs, pairs[first][1].as_ptr().add(start), matrix.at(first, start * DEPTH));
                }
            }
            let (groups, panels) = (rows.div_ceil(MOST_ROWS), width.div_ceil(panel));
            let mut shares = next.chunks(next.len().div_ceil(groups * panels).max(1));
            for start in (0..width).step_by(panel) {
                for group in 0..groups {
                    shares.next().into_iter().flatten().flatten().for_each(|row| (vectors.fetch)(row));
                    let (first, end) = (group * rows / groups, (group + 1) * rows / groups);
                    let [left, out] = [left, out].map(|all| Rows { data: all.at(first, 0), ..all });
                    (vectors.multiply)(&MatMul {
                        columns: start / vectors.lanes..width.min(start + panel).div_ceil(vectors.lanes),
                        rows: end - first,
                        out,
                        addend: if is_first { Rows::NONE } else { out },
                        adds_last: !is_first,
                        is_reversed: false,
                        terms: &[Term {
                            left: left.into(),
                            matrix,
                            between_panels: DEPTH * panel,
                            k: pairs.len(),
                        }],
                    });
                }
            }
        }
    }

    fn add_recent(&self, sums: &mut [f64], width: usize, pitch: usize) {
        sums.chunks_exact_mut(width)
            .zip(self.recent.get().chunks_exact(pitch))
            .for_each(|(sums, recent)| add(sums, recent));
    }
}

/// The runs of pairs whose rows on one side are evenly spaced in memory, each with the index of its first.
fn evenly_spaced(pairs: &[Pair], side: usize) -> impl Iterator<Item = (usize, Run)> {
    let address = move |at: usize| pairs[at][side].as_ptr().addr() as isize / size_of::<f32>() as isize;
    let run_from = move |first: usize| {
        let steps = (first + 1..pairs.len()).map(|at| address(at) - address(at - 1));
        let from = steps.clone().next().unwrap_or(0);
        let equal = steps.take_while(|&step| step == from).count();
        // Any two rows are evenly spaced, even in different buffers.
        (first < pairs.len())
            .then_some((first, Run { length: if equal > 1 { 1 + equal } else { 1 }, from, to: 0 }))
    };
    std::iter::successors(run_from(0), move |(first, run)| run_from(first + run.length))
}

/// The same as [`Packed::multiply`] for factors of f64, which go straight into the sums.
pub(super) fn multiply_f64(
    terms: &mut Terms,
    piece: &Piece,
    [blocks, k, n]: [usize; 3],
    sums: &mut [f64],
    context: &Context,
) {
    sums.fill(0.0);
    terms.each(context, |term| {
        let [lefts, rights] =
            [(0, k), (1, n)].map(|(side, each)| numbers(term.factor(side)).chunks(blocks * each));
        for (left, right) in lefts.zip(rights) {
            let left = &left[piece.block * k..][piece.rows.clone()];
            let right = &right[piece.block * n..][piece.columns.clone()];
            for (sums, &Held(factor)) in sums.chunks_exact_mut(right.len()).zip(left) {
                add_scaled(sums, right, factor);
            }
        }
    });
    terms.store(0, piece, sums.chunks_exact(piece.columns.len()), context);
}

fn recent_pitch(width: usize, vectors: Vectors) -> usize {
    width.next_multiple_of(vectors.lanes) + LINE
}
