//! A sum of outer products as a matmul, whose inner dimension runs over the terms.

use super::terms::{Terms, add, add_scaled};
use crate::Result;
use crate::compiler::reduction::Piece;
use crate::executor::context::Context;
use crate::kernels::element::{Held, numbers};
use crate::kernels::{MOST_TERMS, MatMul, Packing, Rows, Term, Vectors};
use crate::memory::{Aligned, LINE};

/// The rows of factors that are multiplied at once, with their sums in registers.
const DEPTH: usize = 128;
/// So many of those matmuls are added up in f32, and only then to the sums in f64.
const MATMULS: usize = 16;
/// The distance between transposed columns. A power of two would put them all in a few sets of the cache.
const PITCH: usize = DEPTH + LINE;
/// The rows that are transposed together.
const GROUP: usize = 8;

/// Copies of some factors, as the kernels take them.
pub(super) struct Packed {
    transposed: Aligned,
    panels: Aligned,
    /// The sum of the last few matmuls. It is 0 between pieces.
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

    /// Adds all terms to the sums of a piece, in a result that has these blocks, rows and columns.
    pub fn multiply(
        &mut self,
        terms: &mut Terms,
        piece: &Piece,
        [blocks, k, n]: [usize; 3],
        sums: &mut [f64],
        context: &Context,
    ) {
        let (mut waiting, mut count) = ([[&[][..]; 2]; DEPTH], 0_usize);
        let (width, vectors) = (piece.columns.len(), context.vectors);
        terms.each(context, |term| {
            let [lefts, rights] =
                [(0, k), (1, n)].map(|(side, each)| term.factor(side).chunks(blocks * each));
            for (left, right) in lefts.zip(rights) {
                let (left, right) = (&left[piece.block * k..], &right[piece.block * n..]);
                waiting[count % DEPTH] = [&left[piece.rows.clone()], &right[piece.columns.clone()]];
                count += 1;
                if count.is_multiple_of(DEPTH) {
                    self.add_matmul(&waiting, vectors);
                }
                if count.is_multiple_of(DEPTH * MATMULS) {
                    self.add_recent(sums, width, vectors);
                }
            }
        });
        self.add_matmul(&waiting[..count % DEPTH], vectors);
        self.add_recent(sums, width, vectors);
    }

    /// Adds the outer products of some pairs of rows to `recent`.
    fn add_matmul(&mut self, pairs: &[[&[f32]; 2]], vectors: Vectors) {
        let Some(&[rows, width]) = pairs.first().map(|pair| pair.map(<[f32]>::len)).as_ref() else { return };
        let (panel, pitch) = (Packing::new(DEPTH, width, vectors).panel, recent_pitch(width, vectors));
        let transposed = &mut self.transposed.get_mut()[..rows * PITCH];
        for (group, first) in pairs.chunks(GROUP).zip((0..).step_by(GROUP)) {
            let lefts: [_; GROUP] = std::array::from_fn(|at| &group[at.min(group.len() - 1)][0][..rows]);
            for (row, to) in (0..rows).zip(transposed.chunks_exact_mut(PITCH)) {
                to[first..first + GROUP].iter_mut().zip(&lefts).for_each(|(to, left)| *to = left[row]);
            }
        }
        let panels = &mut self.panels.get_mut()[..DEPTH * width.next_multiple_of(panel)];
        for (index, [_, right]) in pairs.iter().enumerate() {
            for (part, to) in right.chunks(panel).zip(panels.chunks_exact_mut(DEPTH * panel)) {
                to[index * panel..][..part.len()].copy_from_slice(part);
            }
        }
        let of = |data: &mut [f32], stride: usize| Rows { data: data.as_mut_ptr(), stride: stride as isize };
        let out = of(&mut self.recent.get_mut()[..rows * pitch], pitch);
        let (left, matrix) = (of(transposed, PITCH), of(panels, panel));
        let matmul = MatMul {
            columns: 0..width.div_ceil(vectors.lanes),
            rows,
            out,
            addend: out,
            adds_last: true,
            is_reversed: false,
            count: 1,
            terms: [Term { left, matrix, between_panels: DEPTH * panel, k: pairs.len() }; MOST_TERMS],
        };
        // SAFETY: the three slices have these shapes, in whole vectors.
        unsafe { (vectors.multiply)(&matmul) };
    }

    fn add_recent(&mut self, sums: &mut [f64], width: usize, vectors: Vectors) {
        let recent = self.recent.get_mut().chunks_exact_mut(recent_pitch(width, vectors));
        for (sums, recent) in sums.chunks_exact_mut(width).zip(recent) {
            add(sums, recent);
            recent.fill(0.0);
        }
    }
}

/// The same as [`Packed::multiply`] for factors of f64, which go straight into the sums.
pub(super) fn multiply_f64(
    terms: &mut Terms,
    piece: &Piece,
    [blocks, k, n]: [usize; 3],
    sums: &mut [f64],
    context: &Context,
) {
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
}

fn recent_pitch(width: usize, vectors: Vectors) -> usize {
    width.next_multiple_of(vectors.lanes) + LINE
}
