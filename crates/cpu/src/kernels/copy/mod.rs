//! Copies words with a stride for each dimension on both sides, which is all that any rearrangement needs.

mod transpose;

use std::cmp::Reverse;

use wavefold_ir::Layout;

pub(super) use self::transpose::{TabledKernel, TabledTransposer};
use self::transpose::{Tables, by_squares};
use super::Vectors;
use super::lanes::{Kernel, Level};
use crate::memory::View;

/// A loop shorter than this costs more to start than to run, so a longer one goes inside it.
const SHORT: usize = 8;
/// The fewest numbers that are worth transposing as a square of vectors, as a fraction of the square.
const FEWEST_TRANSPOSED: usize = 5;

/// One loop of a copy. Its strides are in words.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub length: usize,
    pub from: isize,
    pub to: isize,
}

impl Run {
    const ONCE: Self = Self { length: 1, from: 0, to: 0 };

    /// Words that lie end to end on both sides.
    pub fn dense(length: usize) -> Self {
        Self { length, from: 1, to: 1 }
    }
}

/// Three loops, the outermost first.
pub(super) struct Block {
    runs: [Run; 3],
    from: *const f32,
    to: *mut f32,
}

pub(super) type CopyKernel = unsafe fn(&Block);

/// Merges the loops that continue each other, and puts those innermost along which either side is dense.
fn arranged(runs: &mut [Run]) -> &[Run] {
    runs.sort_unstable_by_key(|run| Reverse(run.to.unsigned_abs()));
    let mut count = 0;
    for index in 0..runs.len() {
        let run @ Run { length, from, to } = runs[index];
        match runs[..count].last_mut() {
            _ if length == 1 => {}
            Some(outer) if (outer.from, outer.to) == (length as isize * from, length as isize * to) => {
                *outer = Run { length: outer.length * length, ..run }
            }
            _ => (runs[count], count) = (run, count + 1),
        }
    }
    if let [outer @ .., inner] = &mut runs[..count]
        && !matches!(inner.from, 0 | 1)
        && let Some(dense) = outer.iter().position(|run| run.from == 1)
    {
        outer[dense..].rotate_left(1);
    }
    &runs[..count]
}

impl Vectors {
    /// Fills `target` with the transpose of a matrix that has so many columns.
    pub fn transpose(&self, source: &[f32], columns: usize, target: &mut [f32]) {
        let rows = source.len().checked_div(columns).unwrap_or(0);
        assert!(source.len() == rows * columns && target.len() == source.len(), "both are whole matrices");
        let mut runs = [
            Run { length: rows, from: columns as isize, to: 1 },
            Run { length: columns, from: 1, to: rows as isize },
        ];
        // SAFETY: the loops reach each number of the two slices once.
        unsafe { self.copy(&mut runs, source.as_ptr(), target.as_mut_ptr()) }
    }

    /// Runs loops that are given in any order.
    ///
    /// # Safety
    /// All that they reach must be valid, and what is written must overlap nothing else.
    pub(crate) unsafe fn copy(&self, runs: &mut [Run], from: *const f32, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { nested(self.copy_kernel, arranged(runs), from, to) }
    }
}

unsafe fn nested(kernel: CopyKernel, runs: &[Run], from: *const f32, to: *mut f32) {
    // SAFETY: each loop keeps to the caller's tensors.
    unsafe {
        let runs = match *runs {
            [] => [Run::ONCE, Run::ONCE, Run::dense(1)],
            [columns] => [Run::ONCE, Run::ONCE, columns],
            [rows, columns] => [Run::ONCE, rows, columns],
            [planes, rows, columns] => [planes, rows, columns],
            [outer, ref rest @ ..] => {
                return (0..outer.length as isize).for_each(|at| {
                    nested(kernel, rest, from.offset(at * outer.from), to.offset(at * outer.to))
                });
            }
        };
        kernel(&Block { runs, from, to });
    }
}

/// The loops that copy the tensor of each point.
pub(crate) struct StridedCopy {
    kernel: CopyKernel,
    runs: Vec<Run>,
    /// The same as a transposition, if that is much faster.
    tables: Option<Tables>,
}

impl StridedCopy {
    /// Between two layouts of one shape, of numbers that take so many words. Their starts are left to the views.
    pub fn new(from: &Layout, to: &Layout, words: usize, vectors: Vectors) -> Self {
        let in_words = |stride: usize| stride.wrapping_mul(words) as isize;
        let pairs = from.dimensions.iter().zip(&to.dimensions);
        let runs =
            pairs.map(|(&(length, from), &(_, to))| Run { length, from: in_words(from), to: in_words(to) });
        let mut runs = Vec::from_iter(runs.chain([Run::dense(words)]));
        let runs = arranged(&mut runs);
        Self { kernel: vectors.copy_kernel, runs: runs.into(), tables: Tables::new(runs, vectors) }
    }

    /// # Safety
    /// The views must be valid for `count` points, be those that it was made for, and not overlap.
    #[inline(never)]
    pub unsafe fn run(&self, from: View, to: View, count: usize) {
        let (points, kernel) = (Run { length: count, from: from.point, to: to.point }, self.kernel);
        // SAFETY: the caller's promise.
        unsafe {
            match self.runs[..] {
                _ if let Some(tables) = &self.tables => {
                    (0..count).for_each(|point| tables.run(from.at(point, 0), to.at(point, 0)))
                }
                _ if count == 1 => nested(kernel, &self.runs, from.data, to.data),
                [] => nested(kernel, &[points], from.data, to.data),
                [columns] => nested(kernel, arranged(&mut [points, columns]), from.data, to.data),
                [rows, columns] => nested(kernel, arranged(&mut [points, rows, columns]), from.data, to.data),
                _ => (0..count)
                    .for_each(|point| nested(kernel, &self.runs, from.at(point, 0), to.at(point, 0))),
            }
        }
    }
}

pub(super) struct Copier;

impl Kernel for Copier {
    type Work = Block;

    #[inline(always)]
    unsafe fn run<V: Level>(&Block { runs: [planes, rows, columns], from, to }: &Block) {
        let square = rows.length.min(V::LEN) * columns.length.min(V::LEN);
        let is_transposed =
            rows.from == 1 && columns.to == 1 && FEWEST_TRANSPOSED * square >= V::LEN * V::LEN;
        // SAFETY: each loop keeps to the caller's tensors.
        unsafe {
            if columns.to == 1 && matches!(columns.from, 0 | 1) {
                for plane in 0..planes.length as isize {
                    by_rows::<V>(
                        rows,
                        columns,
                        from.offset(plane * planes.from),
                        to.offset(plane * planes.to),
                    );
                }
            } else if is_transposed {
                for plane in 0..planes.length as isize {
                    by_squares::<V>(
                        rows,
                        columns,
                        from.offset(plane * planes.from),
                        to.offset(plane * planes.to),
                    );
                }
            } else {
                by_words([planes, rows, columns], from, to);
            }
        }
    }
}

/// For columns that are dense or repeat one number.
#[inline(always)]
unsafe fn by_rows<V: Level>(rows: Run, columns: Run, from: *const f32, to: *mut f32) {
    let width = columns.length;
    for row in 0..rows.length as isize {
        // SAFETY: the caller's promise.
        unsafe {
            let (from, to) = (from.offset(row * rows.from), to.offset(row * rows.to));
            let Some(last) = width.checked_sub(V::LEN) else {
                if columns.from == 0 { V::splat(*from) } else { V::load_first(from, width) }
                    .store_first(to, width);
                continue;
            };
            let mut column = 0;
            loop {
                // The last vector overlaps the one before it.
                let at = column.min(last);
                if columns.from == 0 { V::splat(*from) } else { V::load(from.add(at)) }.store(to.add(at));
                column += V::LEN;
                if column >= width {
                    break;
                }
            }
        }
    }
}

#[inline(never)]
unsafe fn by_words(mut runs: [Run; 3], from: *const f32, to: *mut f32) {
    let longest = (0..runs.len()).max_by_key(|&at| runs[at].length.min(SHORT)).unwrap_or(0);
    runs[longest..].rotate_left(1);
    let [planes, rows, columns] = runs;
    for plane in 0..planes.length as isize {
        for row in 0..rows.length as isize {
            let mut from = from.wrapping_offset(plane * planes.from + row * rows.from);
            let mut to = to.wrapping_offset(plane * planes.to + row * rows.to);
            for _ in 0..columns.length {
                // SAFETY: the caller's promise.
                unsafe { *to.cast::<u32>() = *from.cast::<u32>() };
                (from, to) = (from.wrapping_offset(columns.from), to.wrapping_offset(columns.to));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_copies_exactly_what_the_loops_name() {
        const PITCH: isize = 40;
        let source = Vec::from_iter((0..4000).map(|index| index as f32));
        let sizes = [1, 2, 3, 7, 16, 17, 35];
        let shapes = sizes.into_iter().flat_map(|rows| sizes.map(|columns| (rows, columns)));
        for (vectors, (rows, columns)) in shapes.flat_map(|shape| Vectors::all().into_iter().zip([shape; 4]))
        {
            for strides in [[PITCH, 1], [1, PITCH], [1, 0], [0, 1], [-PITCH, 2], [columns as isize, 1]] {
                let (mut target, mut expected) = (vec![-1.0; 3000], vec![-1.0; 3000]);
                let mut runs = [
                    Run { length: columns, from: strides[1], to: 1 },
                    Run { length: 2, from: 5, to: 1500 },
                    Run { length: rows, from: strides[0], to: PITCH },
                ];
                for index in 0..columns * 2 * rows {
                    let at = [index % columns, index / columns % 2, index / columns / 2];
                    let offset = |stride: fn(&Run) -> isize| {
                        runs.iter().zip(at).map(|(run, at)| stride(run) * at as isize).sum::<isize>()
                    };
                    expected[offset(|run| run.to) as usize] =
                        source[(2000 + offset(|run| run.from)) as usize];
                }
                // SAFETY: the loop above has indexed all that they reach.
                unsafe { vectors.copy(&mut runs, source.as_ptr().add(2000), target.as_mut_ptr()) };
                assert_eq!(target, expected, "{rows} by {columns} at {strides:?} with {vectors:?}");
            }
        }
    }
}
