//! Sums over whole lists. Threads take pieces of each result, and go through all its terms in one fixed order.

mod outer;
mod terms;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wavefold_ir::program::checked_index;

use self::outer::{Packed, multiply_f64};
use self::terms::{Terms, add, add_scaled, as_sum, combine};
use super::context::Context;
use crate::Result;
use crate::compiler::reduction::CompiledReduction;
use crate::kernels::Vectors;
use crate::kernels::element::numbers;
use crate::memory::zeros;

/// Terms of these widths are fetched so many steps ahead. They often come last to first, which the processor cannot foresee.
const FETCHED_WIDTHS: RangeInclusive<usize> = 64..=4096;
const FETCH_LEAD: i64 = 3;

/// One thread's means to compute any piece of a stage of reductions.
pub(super) struct Reducer {
    /// One for each member.
    members: Vec<Terms>,
    /// The current piece, row by row for each place.
    sums: Vec<f64>,
    packed: Packed,
    /// The time spent in matmuls, if the call is timed.
    pub matmul_time: Duration,
}

impl Reducer {
    pub fn new(members: &[Arc<CompiledReduction>], vectors: Vectors) -> Result<Self> {
        let lengths = members.iter().map(|of| of.places().saturating_mul(of.largest[0] * of.largest[1]));
        let sums = zeros(lengths.fold(0, usize::max))?;
        let matrices = members.iter().filter(|member| member.is_outer && !member.is_wide);
        let largest = [0, 1].map(|side| matrices.clone().map(|of| of.largest[side]).fold(0, usize::max));
        Ok(Self {
            members: members.iter().map(Terms::new).collect(),
            sums: sums.into_iter().map(f64::from).collect(),
            packed: Packed::new(largest, vectors)?,
            matmul_time: Duration::ZERO,
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        size_of_val(&self.sums[..]) + self.packed.bytes()
    }

    /// The pieces of all reductions together.
    pub fn pieces(&self) -> usize {
        self.members.iter().map(|terms| terms.compiled.pieces()).sum()
    }

    /// Computes and stores one of those.
    pub fn run(&mut self, mut index: usize, context: &Context) {
        let mut has_it = |terms: &&mut Terms| {
            index.checked_sub(terms.compiled.pieces()).map(|rest| index = rest).is_none()
        };
        let terms = self.members.iter_mut().find(&mut has_it).expect("there are so many pieces");
        let (piece, shape) = (terms.compiled.piece(index), terms.compiled.shape);
        terms.select(piece.sum);
        let (width, each) = (piece.columns.len(), piece.rows.len() * piece.columns.len());
        let sums = &mut self.sums[..terms.compiled.places() * each];
        let is_wide = terms.compiled.is_wide;
        if terms.compiled.is_outer {
            let start = context.is_timed.then(Instant::now);
            if is_wide {
                multiply_f64(terms, &piece, shape, sums, context);
            } else {
                self.packed.multiply(terms, &piece, shape, sums, context);
            }
            self.matmul_time += start.map_or(Duration::ZERO, |start| start.elapsed());
        } else {
            let combining = terms.compiled.combining;
            sums.fill(combining.map_or(0.0, |it| as_sum(it.neutral, it.dtype)));
            terms.each(context, |term| {
                let mut indices = term.places().iter().enumerate();
                let place = indices.try_fold(0, |outer, (at, &length)| {
                    Some(outer * length + checked_index(numbers(term.factor(1 + at))[0].0, length)?)
                });
                let Some(sums) = place.map(|place| &mut sums[place * width..]) else { return };
                let (words, columns) = (term.factor(0), piece.columns.clone());
                if FETCHED_WIDTHS.contains(&width)
                    && !is_wide
                    && let Some(later) = term.later_factor(0, FETCH_LEAD)
                {
                    (context.vectors.fetch)(&later[columns.clone()]);
                }
                match (combining, is_wide) {
                    (None, true) => add_scaled(sums, &numbers(words)[columns], 1.0),
                    (None, false) => add(sums, &words[columns]),
                    (Some(how), true) => {
                        combine(how, sums, numbers::<f64>(words)[columns].iter().map(|it| it.0))
                    }
                    (Some(how), false) => combine(how, sums, words[columns].iter().map(|&it| it.into())),
                }
            });
            for (place, sums) in sums.chunks_exact(each).enumerate() {
                terms.store(place, &piece, sums.chunks_exact(width), context);
            }
        }
    }
}
