//! Copies whose source is dense along their rows, and whose target is along their columns. They go by squares of vectors.
#![allow(clippy::needless_range_loop, reason = "plain loops are sure to be unrolled into registers")]

use super::{Run, SHORT};
use crate::kernels::Vectors;
use crate::kernels::lanes::{Kernel, Level};
use crate::memory::LINE;

/// The most entries in a table.
const LONGEST_TABLE: usize = 1 << 12;

/// Where each row or column starts, on the side that is not dense along them.
trait Starts: Copy {
    fn count(self) -> usize;
    fn start(self, index: usize) -> isize;
}

impl Starts for (usize, isize) {
    #[inline(always)]
    fn count(self) -> usize {
        self.0
    }

    #[inline(always)]
    fn start(self, index: usize) -> isize {
        index as isize * self.1
    }
}

impl Starts for &[isize] {
    #[inline(always)]
    fn count(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn start(self, index: usize) -> isize {
        self[index]
    }
}

/// A transposition whose rows or columns are several short loops, as the channels and places of a window are.
pub(super) struct Tables {
    kernel: TabledKernel,
    outer: Vec<Run>,
    rows: Vec<isize>,
    columns: Vec<isize>,
}

pub(in crate::kernels) struct Tabled {
    tables: *const Tables,
    from: *const f32,
    to: *mut f32,
}

pub(in crate::kernels) type TabledKernel = unsafe fn(&Tabled);

impl Tables {
    /// For arranged loops, unless their innermost ones are long enough as they are.
    pub fn new(runs: &[Run], vectors: Vectors) -> Option<Self> {
        let [.., second, last] = *runs else { return None };
        (last.length < SHORT || !matches!(last.from, 0 | 1) && second.length < SHORT).then_some(())?;
        let mut outer = runs.to_vec();
        // Takes the loops that continue each other on one side, and lists their starts on the other.
        let mut table = |dense: fn(&Run) -> isize, other: fn(&Run) -> isize| {
            let mut starts = vec![0];
            while let Some(at) = outer.iter().position(|run| {
                let is_for_rows = other(run) == 1 && run.length >= SHORT;
                dense(run) == starts.len() as isize
                    && starts.len() * run.length <= LONGEST_TABLE
                    && !is_for_rows
            }) {
                let (run, inner) = (outer.remove(at), std::mem::take(&mut starts));
                starts.extend(
                    (0..run.length as isize)
                        .flat_map(|at| inner.iter().map(move |start| start + at * other(&run))),
                );
                if starts.len() >= LINE && starts.len().is_multiple_of(LINE) {
                    break;
                }
            }
            starts
        };
        let (columns, rows) = (table(|run| run.to, |run| run.from), table(|run| run.from, |run| run.to));
        (rows.len().min(columns.len()) >= SHORT).then_some(Self {
            kernel: vectors.tabled_kernel,
            outer,
            rows,
            columns,
        })
    }

    /// # Safety
    /// As for the loops that it was made from.
    pub unsafe fn run(&self, from: *const f32, to: *mut f32) {
        for index in 0..self.outer.iter().map(|run| run.length).product() {
            let (mut work, mut rest) = (Tabled { tables: self, from, to }, index);
            for run in self.outer.iter().rev() {
                let at = (rest % run.length) as isize;
                (work.from, work.to) =
                    (work.from.wrapping_offset(at * run.from), work.to.wrapping_offset(at * run.to));
                rest /= run.length;
            }
            // SAFETY: the caller's promise.
            unsafe { (self.kernel)(&work) };
        }
    }
}

pub(in crate::kernels) struct TabledTransposer;

impl Kernel for TabledTransposer {
    type Work = Tabled;

    #[inline(always)]
    unsafe fn run<V: Level>(&Tabled { tables, from, to }: &Tabled) {
        // SAFETY: the caller's promise. The tables outlive their work.
        unsafe { squares::<V>(&(&(*tables).rows)[..], &(&(*tables).columns)[..], from, to) }
    }
}

#[inline(always)]
pub(super) unsafe fn by_squares<V: Level>(rows: Run, columns: Run, from: *const f32, to: *mut f32) {
    // SAFETY: the caller's promise.
    unsafe { squares::<V>((rows.length, rows.to), (columns.length, columns.from), from, to) }
}

#[inline(always)]
unsafe fn squares<V: Level>(rows: impl Starts, columns: impl Starts, from: *const f32, to: *mut f32) {
    for row in (0..rows.count()).step_by(V::LEN) {
        for column in (0..columns.count()).step_by(V::LEN) {
            let (height, width) = (V::LEN.min(rows.count() - row), V::LEN.min(columns.count() - column));
            // SAFETY: the caller's promise.
            unsafe {
                if height == V::LEN && width == V::LEN {
                    square::<V>(rows, columns, [row, column], [V::LEN; 2], from, to);
                } else {
                    square::<V>(rows, columns, [row, column], [height, width], from, to);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn square<V: Level>(
    rows: impl Starts,
    columns: impl Starts,
    [row, column]: [usize; 2],
    [height, width]: [usize; 2],
    from: *const f32,
    to: *mut f32,
) {
    let mut vectors = [V::splat(0.0); LINE];
    for index in 0..V::LEN {
        // SAFETY: the caller's promise.
        unsafe {
            let from = from.offset(columns.start(column + index.min(width - 1))).add(row);
            vectors[index] = if height == V::LEN { V::load(from) } else { V::load_first(from, height) };
        }
    }
    for _ in 0..V::LEN.ilog2() {
        let before = vectors;
        for index in 0..V::LEN / 2 {
            [vectors[2 * index], vectors[2 * index + 1]] =
                before[index].interleave(before[index + V::LEN / 2]);
        }
    }
    for index in 0..V::LEN {
        if index < height {
            // SAFETY: the caller's promise.
            unsafe {
                let to = to.offset(rows.start(row + index)).add(column);
                if width == V::LEN { vectors[index].store(to) } else { vectors[index].store_first(to, width) }
            }
        }
    }
}
