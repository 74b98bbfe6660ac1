//! Finds the terms of a total in memory, and the places of its results.

use std::ops::Range;

use crate::code::Pins;
use crate::order::Loops;
use crate::route::{Found, Route};
use crate::storage::Storage;
use crate::tile::Context;
use crate::worker::set;

pub(super) struct Terms {
    /// Each factor and then each guard, with the numbers in its tensor.
    args: Vec<(Route, usize)>,
    factors: usize,
    /// Where those lie at the current term.
    found: Vec<Found>,
    writes: Vec<(Route, Pins)>,
    /// The numbers in a tensor of the result.
    elements: usize,
    point: Vec<i64>,
    lengths: Vec<usize>,
    chunks: Option<usize>,
    /// The axes that tell sums apart, those that terms are scattered along, and those summed over.
    kept: Vec<usize>,
    places: Range<usize>,
    summed: Range<usize>,
}

/// A term that counts.
pub(super) struct Term<'a, 'call> {
    terms: &'a Terms,
    _memory: &'call Context<'call>,
}

impl<'call> Term<'_, 'call> {
    #[inline(always)]
    pub fn factor(&self, index: usize) -> &'call [f32] {
        // SAFETY: `follow` has checked the tensor, which an earlier stage wrote and none writes during this one.
        unsafe { std::slice::from_raw_parts(self.terms.found[index].data, self.terms.args[index].1) }
    }

    /// The length of each list that it is scattered in.
    pub fn places(&self) -> &[usize] {
        &self.terms.lengths[self.terms.places.clone()]
    }
}

impl Terms {
    /// The sweep of `loops` is the innermost axis that is summed over.
    pub fn new(loops: &Loops, storage: &Storage) -> Self {
        let nest = loops.nest;
        let (total, args) = nest.total().expect("the stage holds only totals");
        let reads = args.iter().map(|&arg| &nest.cell[arg]).map(|read| {
            (Route::new(read.source().expect("totals sum reads"), loops, storage), read.shape.elements())
        });
        let writes = nest.writes.iter().map(|write| {
            let pins = write.only_at.iter().map(|(axis, at)| (*axis, at.at(&[], storage.sizes)));
            (Route::to(&write.target, loops, storage), pins.collect())
        });
        Self {
            args: reads.collect(),
            factors: total.summand.factors(),
            found: Vec::with_capacity(args.len()),
            writes: writes.collect(),
            elements: nest.cell[nest.writes[0].value].shape.elements(),
            point: vec![0; nest.axes.len()],
            lengths: nest.axes.iter().map(|axis| axis.extent.get(storage.sizes)).collect(),
            chunks: loops.chunks,
            kept: (0..total.kept).filter(|axis| Some(*axis) != loops.chunks).collect(),
            places: total.kept..total.levels(),
            summed: total.levels()..nest.axes.len(),
        }
    }

    /// How many sums there are, each with its own terms.
    pub fn results(&self) -> usize {
        self.kept.iter().map(|&axis| self.lengths[axis]).product()
    }

    /// The tensors of one of those.
    pub fn places(&self) -> usize {
        self.lengths[self.places.clone()].iter().product()
    }

    /// Moves to one of the sums.
    pub fn select(&mut self, result: usize) {
        set(&mut self.point, self.kept.iter().copied(), &self.lengths, result);
    }

    /// Visits its terms in order, but for those with a guard of 0.
    pub fn each<'call>(&mut self, context: &'call Context, mut visit: impl FnMut(Term<'_, 'call>)) {
        self.chunks.inspect(|&axis| self.point[axis] = context.chunk);
        let innermost = self.summed.clone().next_back();
        let steps = innermost.map_or(1, |axis| self.lengths[axis]);
        let (mut done, all) = (0, self.lengths[self.summed.clone()].iter().product());
        while done < all {
            set(&mut self.point, self.summed.clone().rev(), &self.lengths, done);
            let mut straight = (steps - done % steps) as i64;
            self.found.clear();
            for (route, _) in &self.args {
                let found = route.follow(&self.point, 1, straight, context.sizes, context.memory);
                straight = found.steps;
                self.found.push(found);
            }
            for _ in 0..straight {
                let term = Term { terms: self, _memory: context };
                if (self.factors..self.args.len()).all(|guard| term.factor(guard)[0] != 0.0) {
                    visit(term);
                }
                self.found.iter_mut().for_each(|found| found.motion.advance(&mut found.data));
            }
            done += straight as usize;
        }
    }

    /// Stores runs of numbers in one tensor of the current sum, each from its position on. They must be this thread's.
    pub fn store<'a>(
        &mut self,
        place: usize,
        runs: impl Iterator<Item = (usize, &'a [f64])> + Clone,
        context: &Context,
    ) {
        set(&mut self.point, self.places.clone().rev(), &self.lengths, place);
        let holds = |pins: &Pins| pins.iter().all(|&(axis, at)| self.point[axis] == at);
        for (route, _) in self.writes.iter().filter(|(_, pins)| holds(pins)) {
            let tensor = route.follow(&self.point, 1, 1, context.sizes, context.memory).data;
            for (start, sums) in runs.clone() {
                assert!(start + sums.len() <= self.elements, "bug in wavefold: a piece leaves its tensor");
                // SAFETY: `follow` has checked the tensor, and pieces do not overlap.
                let run = unsafe { std::slice::from_raw_parts_mut(tensor.add(start), sums.len()) };
                run.iter_mut().zip(sums).for_each(|(stored, &sum)| *stored = sum as f32);
            }
        }
    }
}
