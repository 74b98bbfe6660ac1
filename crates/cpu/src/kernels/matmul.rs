//! Register-blocked sums of matmuls. Each sum has one order, however many rows are multiplied at once.

use std::ops::Range;

use super::bytes::{BYTES, HEADER_ROWS};
use super::lanes::{Kernel, Level};
use super::{Listed, Rows, Vectors};
use crate::memory::LINE;

/// A matmul with more rows in its matrix than this is summed in parts, which keeps it accurate.
pub(crate) const LONGEST_SUM: usize = 1024;
/// The most matmuls in one sum.
pub(crate) const MOST_TERMS: usize = 32;
/// A matmul of fewer rows waits for its matrix, and so takes as long as this many.
pub(crate) const LEAST_ROWS: usize = 4;
/// The rows whose sums fit in registers.
pub(crate) const MOST_ROWS: usize = 6;
/// A single row takes this many vectors at once, so that there are enough sums to hide their latency.
const WIDEST: usize = 8;
/// The rows of a panel in one pass of a kernel's loop.
const UNROLLED: usize = 4;
/// A group of rows fetches at most this fraction of the next panel. The processor's own prefetching does the rest.
const FEWEST_PREFETCHERS: usize = 4;
/// How far ahead of its use a panel is brought into the first cache, in numbers.
const LEAD: usize = 256;

/// What the panels of a matrix hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Floats,
    /// [Bytes](super::bytes) whose scales are all 1.
    Integers,
    /// Bytes with any scales.
    Scaled,
}

impl Format {
    /// The rows of words that so many rows of a matrix take.
    #[inline(always)]
    pub fn height(self, k: usize) -> usize {
        match self {
            Self::Floats => k,
            Self::Integers | Self::Scaled => k.div_ceil(BYTES) + k.div_ceil(LONGEST_SUM) * HEADER_ROWS,
        }
    }
}

/// How matrices of `k` rows and `n` columns are packed: as `[panel][k][column]`.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    pub(super) k: usize,
    pub(super) n: usize,
    /// The columns of a panel.
    pub panel: usize,
}

impl Packing {
    pub fn new(k: usize, n: usize, vectors: Vectors) -> Self {
        Self { k, n, panel: n.next_multiple_of(vectors.lanes).clamp(1, vectors.panel) }
    }

    /// The numbers in one matrix.
    pub fn length(self) -> usize {
        self.length_as(Format::Floats)
    }

    /// The words in one matrix.
    pub fn length_as(self, format: Format) -> usize {
        format.height(self.k) * self.n.next_multiple_of(self.panel)
    }

    /// The numbers that matrices which lie end to end take when they are packed.
    pub fn packed_length(self, matrices: &[f32]) -> usize {
        matrices.len() / (self.k * self.n) * self.length()
    }

    /// The jobs that pack those matrices, each of which fills a few panels.
    pub fn jobs<'a>(
        self,
        matrices: &'a [f32],
        packed: &'a mut [f32],
    ) -> impl Iterator<Item = impl FnOnce() + 'a> + Send {
        /// A job reads this many panels' worth of each row, so that the processor sees a stream to fetch.
        const PANELS: usize = 8;
        let Self { k, n, panel } = self;
        let pairs = matrices.chunks_exact(k * n).zip(packed.chunks_exact_mut(self.length()));
        pairs.flat_map(move |(matrix, packed)| {
            packed.chunks_mut(PANELS * k * panel).enumerate().map(move |(job, panels)| {
                move || {
                    for (index, row) in matrix.chunks_exact(n).enumerate() {
                        let parts = row[job * PANELS * panel..].chunks(panel);
                        for (part, to) in parts.zip(panels.chunks_exact_mut(k * panel)) {
                            let (numbers, padding) = to[index * panel..][..panel].split_at_mut(part.len());
                            numbers.copy_from_slice(part);
                            if !padding.is_empty() {
                                padding.fill(0.0);
                            }
                        }
                    }
                }
            })
        })
    }
}

/// One matmul of a sum.
#[derive(Clone, Copy)]
pub(crate) struct Term {
    pub left: Listed,
    /// The rows of its first panel.
    pub matrix: Rows,
    pub between_panels: usize,
    pub k: usize,
}

/// `out = addend + the terms`, for some columns. All but the left sides must be valid up to a whole number of vectors,
/// and only the addend may overlap `out`.
#[derive(Clone)]
pub(crate) struct MatMul<'a> {
    /// In vectors, from the start of a panel.
    pub columns: Range<usize>,
    pub rows: usize,
    pub out: Rows,
    /// It may have no data.
    pub addend: Rows,
    /// Whether the terms are summed apart and then added, rather than added on one number at a time.
    pub adds_last: bool,
    /// Whether to take the panels from last to first. Calls that alternate start with what is still in the cache.
    pub is_reversed: bool,
    pub terms: &'a [Term],
}

pub(crate) type MatMulKernel = unsafe fn(&MatMul);

// SAFETY: it only holds addresses. Threads that split a matmul write different columns.
unsafe impl Send for MatMul<'_> {}

/// # Safety
/// As [`MatMul`] says, on a processor that has the level.
pub(super) unsafe fn multiply<V: Level>(matmul: &MatMul) {
    let MatMul { rows, ref columns, is_reversed, .. } = *matmul;
    let most = match rows {
        1 => WIDEST,
        2 => WIDEST / 2,
        _ => V::PANEL,
    };
    let (parts, groups) = ((columns.len() + most - 1) >> most.trailing_zeros(), rows.div_ceil(MOST_ROWS));
    let (fewest, larger) = if groups > 1 { (rows / groups, rows % groups) } else { (rows, 0) };
    // Each group of rows fetches a part of the next panel, so that none waits for all of it.
    let prefetch = if groups > FEWEST_PREFETCHERS {
        (V::PANEL * V::LEN).div_ceil(groups)
    } else {
        V::PANEL * V::LEN / FEWEST_PREFETCHERS
    };
    for part in 0..parts {
        let column = columns.start + most * if is_reversed { parts - 1 - part } else { part };
        let onward = if part + 1 == parts { 0 } else { 1 - 2 * isize::from(is_reversed) };
        let (width, mut row) = (most.min(columns.end - column), 0);
        for group in 0..groups {
            let height = fewest + usize::from(group < larger);
            let tile = RegisterTile {
                matmul: std::ptr::from_ref(matmul).cast(),
                row,
                column,
                onward,
                prefetch,
                prefetched: group * prefetch,
            };
            macro_rules! kernels {
                ($($rows:literal: $($vectors:literal)*;)*) => {
                    match (height, width) {
                        // SAFETY: the caller's promise, and these rows and columns are the matmul's.
                        $($(($rows, $vectors) if const { fits::<V>($rows, $vectors) } => unsafe {
                            V::run::<Sums<$rows, $vectors>>(&tile)
                        },)*)*
                        _ => unreachable!("every tile has a kernel"),
                    }
                };
            }
            kernels!(1: 1 2 3 4 5 6 7 8; 2: 1 2 3 4; 3: 1 2 3 4; 4: 1 2 3 4; 5: 1 2 3 4; 6: 1 2 3 4;);
            row += height;
        }
    }
}

const fn fits<V: Level>(rows: usize, vectors: usize) -> bool {
    rows <= 2 || vectors <= V::PANEL
}

/// The part of a matmul whose sums are in registers at once.
struct RegisterTile {
    matmul: *const MatMul<'static>,
    row: usize,
    /// In vectors.
    column: usize,
    /// Where the next panel lies, in panels from this one.
    onward: isize,
    /// The numbers of the next panel that it fetches for each row of this one, and that earlier tiles have.
    prefetch: usize,
    prefetched: usize,
}

/// Computes `M` rows of `N` vectors.
struct Sums<const M: usize, const N: usize>;

impl<const M: usize, const N: usize> Kernel for Sums<M, N> {
    type Work = RegisterTile;

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain loops are sure to be unrolled into registers")]
    unsafe fn run<V: Level>(tile: &RegisterTile) {
        // SAFETY: the matmul outlives its tiles, and every address lies in the tile's own rows and columns.
        unsafe {
            let RegisterTile { row, column, onward, prefetch, prefetched, .. } = *tile;
            let &MatMul { out, addend, adds_last, terms, .. } = &*tile.matmul;
            let mut sums = [[V::splat(0.0); N]; M];
            if !addend.data.is_null() && !adds_last {
                for m in 0..M {
                    for n in 0..N {
                        sums[m][n] = V::load(addend.at(row + m, (column + n) * V::LEN));
                    }
                }
            }
            for &Term { left, matrix, between_panels, k } in terms {
                let mut lefts = [matrix.data; M];
                for m in 0..M {
                    lefts[m] = left.at(row + m);
                }
                // Otherwise the compiler derives each row's address from the last, in every pass of the loop.
                let lefts = if M > 3 { std::hint::black_box(lefts) } else { lefts };
                let mut from = matrix.at(0, column / V::PANEL * between_panels);
                let mut next =
                    from.wrapping_offset(onward * between_panels as isize).wrapping_add(prefetched * k);
                // Where a core is shared, the count of instructions is the limit, so full panels get a loop with fewer.
                let panel = V::PANEL * V::LEN;
                let passes = if N >= V::PANEL && matrix.stride == panel as isize { k / UNROLLED } else { 0 };
                for pass in 0..passes {
                    for offset in 0..UNROLLED {
                        if M > 3 && offset * LINE < UNROLLED * panel / FEWEST_PREFETCHERS {
                            V::fetch_far(next.wrapping_add(offset * LINE));
                        }
                        add_row(
                            &mut sums,
                            lefts,
                            pass * UNROLLED + offset,
                            from.add(offset * panel),
                            between_panels,
                        );
                    }
                    (from, next) =
                        (from.wrapping_add(UNROLLED * panel), next.wrapping_add(UNROLLED * prefetch));
                }
                for index in passes * UNROLLED..k {
                    add_row(&mut sums, lefts, index, from, between_panels);
                    from = from.wrapping_offset(matrix.stride);
                }
            }
            if adds_last {
                for m in 0..M {
                    for n in 0..N {
                        sums[m][n] = sums[m][n].add(V::load(addend.at(row + m, (column + n) * V::LEN)));
                    }
                }
            }
            for m in 0..M {
                for n in 0..N {
                    sums[m][n].store(out.at(row + m, (column + n) * V::LEN));
                }
            }
        }
    }
}

/// Adds column `index` of the left side times the row of the matrix at `from`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain loops are sure to be unrolled into registers")]
unsafe fn add_row<V: Level, const M: usize, const N: usize>(
    sums: &mut [[V; N]; M],
    lefts: [*mut f32; M],
    index: usize,
    from: *const f32,
    between_panels: usize,
) {
    let mut weights = [V::splat(0.0); N];
    for n in 0..N {
        let at = from.wrapping_add(n / V::PANEL * between_panels + n % V::PANEL * V::LEN);
        // SAFETY: a vector of one of the caller's panels.
        weights[n] = unsafe { V::load(at) };
        if M > 2 && (n * V::LEN).is_multiple_of(LINE) {
            V::fetch_near(at.wrapping_add(LEAD));
        }
    }
    for m in 0..M {
        // SAFETY: a number of one of the caller's rows.
        let factor = V::splat(unsafe { *lefts[m].add(index) });
        for n in 0..N {
            sums[m][n] = weights[n].mul_add(factor, sums[m][n]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_register_tile_of_every_level_gives_exact_sums_of_small_integers() {
        let numbers =
            |count, seed| Vec::from_iter((0..count).map(|index| ((index * 7 + seed) % 11) as f32 - 5.0));
        for vectors in Vectors::all() {
            for (rows, across) in (1..=13).flat_map(|rows| (1..=9).map(move |across| (rows, across))) {
                let (k, n) = (9, across * vectors.lanes);
                let (mut left, matrix, mut out) =
                    (numbers(rows * k, 1), numbers(k * n, 2), numbers(rows * n, 3));
                let exact = |at: usize| {
                    out[at] + (0..k).map(|i| left[at / n * k + i] * matrix[i * n + at % n]).sum::<f32>()
                };
                let (expected, packing) =
                    (Vec::from_iter((0..rows * n).map(exact)), Packing::new(k, n, vectors));
                let mut packed = vec![f32::NAN; packing.packed_length(&matrix)];
                packing.jobs(&matrix, &mut packed).for_each(|job| job());
                let of = |data: &mut [f32], stride| Rows { data: data.as_mut_ptr(), stride: stride as isize };
                let (left, matrix, sums) =
                    (of(&mut left, k), of(&mut packed, packing.panel), of(&mut out, n));
                let matmul = MatMul {
                    columns: 0..across,
                    rows,
                    out: sums,
                    addend: sums,
                    adds_last: across % 2 == 0,
                    is_reversed: rows % 2 == 0,
                    terms: &[Term { left: left.into(), matrix, between_panels: k * packing.panel, k }],
                };
                // SAFETY: the arrays have these shapes, in whole vectors.
                unsafe { (vectors.multiply)(&matmul) };
                assert_eq!(out, expected, "{rows} rows of {across} vectors with {vectors:?}");
            }
        }
    }
}
