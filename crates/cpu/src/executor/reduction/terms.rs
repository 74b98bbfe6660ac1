//! Finds the terms of a reduction in memory, and the places of its results.

use std::sync::Arc;

use wavefold_ir::{DType, Scalar};

use crate::compiler::Combining;
use crate::compiler::address::FixedAxes;
use crate::compiler::reduction::{CompiledReduction, Piece};
use crate::executor::context::Context;
use crate::executor::cursor::{Cursor, unravel};
use crate::kernels::element::{Element, Held, numbers_mut};

/// One thread's position in a reduction.
pub(super) struct Terms {
    pub compiled: Arc<CompiledReduction>,
    /// Where each argument lies at the current term.
    cursors: Vec<Cursor>,
    point: Vec<i64>,
}

/// A term that counts.
pub(super) struct Term<'a, 'call> {
    terms: &'a Terms,
    /// How many more terms the cursors hold for.
    followers: i64,
    _memory: &'call Context<'call>,
}

impl<'call> Term<'_, 'call> {
    /// The words of one argument.
    #[inline(always)]
    pub fn factor(&self, index: usize) -> &'call [f32] {
        // SAFETY: `follow` has checked the tensor, which an earlier stage wrote and none writes during this one.
        unsafe {
            std::slice::from_raw_parts(self.terms.cursors[index].data, self.terms.compiled.args[index].1)
        }
    }

    /// The same for the term that comes so many steps later, if that is known.
    pub fn later_factor(&self, index: usize, steps: i64) -> Option<&'call [f32]> {
        let Cursor { mut data, increment, .. } = self.terms.cursors[index];
        (steps <= self.followers).then(|| {
            (0..steps).for_each(|_| increment.advance(&mut data));
            // SAFETY: as above, since the cursor holds for that step too.
            unsafe { std::slice::from_raw_parts(data, self.terms.compiled.args[index].1) }
        })
    }

    /// The length of each list that it is scattered in.
    pub fn places(&self) -> &[usize] {
        &self.terms.compiled.lengths[self.terms.compiled.scattered_axes.clone()]
    }
}

impl Terms {
    pub fn new(compiled: &Arc<CompiledReduction>) -> Self {
        let (cursors, point) = (Vec::with_capacity(compiled.args.len()), vec![0; compiled.lengths.len()]);
        Self { compiled: compiled.clone(), cursors, point }
    }

    /// Moves to one of the sums.
    pub fn select(&mut self, result: usize) {
        unravel(&mut self.point, self.compiled.free_axes.iter().copied(), &self.compiled.lengths, result);
    }

    /// Visits its terms in order, but for those with a guard of 0.
    pub fn each<'call>(&mut self, context: &'call Context, mut visit: impl FnMut(Term<'_, 'call>)) {
        self.compiled.chunk_axis.inspect(|&axis| self.point[axis] = context.chunk);
        let innermost = self.compiled.summed_axes.clone().next_back();
        let steps = innermost.map_or(1, |axis| self.compiled.lengths[axis]);
        let (mut done, all) = (0, self.compiled.lengths[self.compiled.summed_axes.clone()].iter().product());
        while done < all {
            unravel(&mut self.point, self.compiled.summed_axes.clone().rev(), &self.compiled.lengths, done);
            let mut straight = (steps - done % steps) as i64;
            self.cursors.clear();
            for (map, _) in &self.compiled.args {
                let cursor = map.follow(&self.point, 1, straight, context.memory);
                straight = cursor.steps;
                self.cursors.push(cursor);
            }
            for followers in (0..straight).rev() {
                let term = Term { terms: self, followers, _memory: context };
                if (self.compiled.factors..self.compiled.args.len()).all(|guard| term.factor(guard)[0] != 0.0)
                {
                    visit(term);
                }
                self.cursors.iter_mut().for_each(|cursor| cursor.increment.advance(&mut cursor.data));
            }
            done += straight as usize;
        }
    }

    /// Stores the rows of a piece in one tensor of the current sum. They must be this thread's.
    pub fn store<'a, T: Copy + Into<f64> + 'a>(
        &mut self,
        place: usize,
        piece: &Piece,
        rows: impl Iterator<Item = &'a [T]> + Clone,
        context: &Context,
    ) {
        let [_, k, n] = self.compiled.shape;
        let runs = piece.rows.clone().map(|row| (piece.block * k + row) * n + piece.columns.start).zip(rows);
        unravel(&mut self.point, self.compiled.scattered_axes.clone().rev(), &self.compiled.lengths, place);
        let words = if self.compiled.is_wide { f64::WORDS } else { f32::WORDS };
        let holds = |only_at: &FixedAxes| only_at.iter().all(|&(axis, at)| self.point[axis] == at);
        for (map, _) in self.compiled.writes.iter().filter(|(_, only_at)| holds(only_at)) {
            let tensor = map.follow(&self.point, 1, 1, context.memory).data;
            for (start, sums) in runs.clone() {
                assert!(
                    start + sums.len() <= self.compiled.elements,
                    "bug in wavefold: a piece leaves its tensor"
                );
                // SAFETY: `follow` has checked the tensor, and pieces do not overlap.
                let run =
                    unsafe { std::slice::from_raw_parts_mut(tensor.add(start * words), sums.len() * words) };
                if self.compiled.is_wide {
                    numbers_mut(run)
                        .iter_mut()
                        .zip(sums)
                        .for_each(|(stored, &sum)| *stored = Held(sum.into()));
                } else {
                    run.iter_mut().zip(sums).for_each(|(stored, &sum)| *stored = sum.into() as f32);
                }
            }
        }
    }
}

pub(super) fn add(sums: &mut [f64], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += f64::from(term));
}

pub(super) fn add_scaled(sums: &mut [f64], terms: &[Held<f64>], factor: f64) {
    sums.iter_mut().zip(terms).for_each(|(sum, &Held(term))| *sum += factor * term);
}

/// A number as the sums hold it. An integer only lends them its bits.
pub(super) fn as_sum(number: Scalar, dtype: DType) -> f64 {
    if dtype.is_integer() { f64::from_bits(number.integer() as u64) } else { number.float() }
}

/// The terms are held in the same way.
pub(super) fn combine(
    Combining { op, dtype, .. }: Combining,
    totals: &mut [f64],
    terms: impl Iterator<Item = f64>,
) {
    let scalar =
        |held: f64| if dtype.is_integer() { Scalar::from(held.to_bits() as i64) } else { held.into() };
    for (total, term) in totals.iter_mut().zip(terms) {
        *total = as_sum(op.on(scalar(*total), scalar(term), dtype), dtype);
    }
}
