//! Sums of matmuls by bytes, with AVX-512's products of four bytes at a time.
//!
//! Left sides that are integers within 255 of each other become unsigned bytes, by subtracting the least. Two further
//! terms then make up for that and for the matrix's offsets. For any other left side, the bytes become floats in registers.
//! Either way the addend comes last, so both ways give the same bits while the sums are exact.
#![allow(clippy::needless_range_loop, reason = "plain loops are sure to be unrolled into registers")]

use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::{BYTES, ByteKernels, DIGIT_BITS, HEADER_ROWS, Header, MOST_STEPS, pair};
use crate::kernels::matmul::{MOST_ROWS, MOST_TERMS, MatMul, Term};

const LANES: usize = 16;
/// The vectors across a panel.
const PANEL: usize = 4;
/// The most rows that are bytes at once, and the words that those may take.
const BLOCK_ROWS: usize = 48;
const BLOCK_WORDS: usize = 8 << 10;

/// None unless the processor has the instructions, beside those of its level.
pub(in crate::kernels) fn kernels() -> Option<ByteKernels> {
    (is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vnni"))
        .then_some(ByteKernels { integers, scaled })
}

/// Some rows of all the left sides, as bytes.
struct Block {
    /// Each row has its terms end to end, in whole words. A vector may spill past the last.
    words: [MaybeUninit<i32>; BLOCK_WORDS + LANES],
    pitch: usize,
    /// The sum of each row of each term, as two digits.
    sums: [[MaybeUninit<i32>; MOST_TERMS]; BLOCK_ROWS],
    /// What a byte of 0 stands for.
    least: i32,
}

/// The part of a matmul whose sums are in registers at once.
#[derive(Clone, Copy)]
struct RegisterTile<'a> {
    matmul: &'a MatMul<'a>,
    row: usize,
    /// In vectors.
    column: usize,
    /// Where the words lie that it fetches for a later tile, from those that it reads. It is in panels and in vectors.
    onward: (isize, usize),
}

/// Calls the instance of a kernel for so many rows and vectors.
macro_rules! sized {
    ($kernel:ident $args:tt, $size:expr) => {
        sized!($kernel $args, $size, 1: 1 2 3 4; 2: 1 2 3 4; 3: 1 2 3 4; 4: 1 2 3 4; 5: 1 2 3 4; 6: 1 2 3 4;)
    };
    ($kernel:ident $args:tt, $size:expr, $($rows:literal: $($vectors:literal)*;)*) => {
        match $size {
            $($(($rows, $vectors) => $kernel::<$rows, $vectors> $args,)*)*
            _ => unreachable!("every tile has a kernel"),
        }
    };
}

/// Visits the tiles of some rows, each with its rows and vectors.
#[inline(always)]
fn each_tile(matmul: &MatMul, rows: Range<usize>, mut visit: impl FnMut(RegisterTile, (usize, usize))) {
    let (columns, groups) = (&matmul.columns, rows.len().div_ceil(MOST_ROWS));
    let (panels, fewest, larger) = (columns.len().div_ceil(PANEL), rows.len() / groups, rows.len() % groups);
    for panel in 0..panels {
        let column = columns.start + PANEL * if matmul.is_reversed { panels - 1 - panel } else { panel };
        let onward = if panel + 1 == panels { 0 } else { 1 - 2 * isize::from(matmul.is_reversed) };
        let mut row = rows.start;
        for group in 0..groups {
            let height = fewest + usize::from(group < larger);
            let tile = RegisterTile { matmul, row, column, onward: (onward, group % PANEL) };
            visit(tile, (height, PANEL.min(columns.end - column)));
            row += height;
        }
    }
}

/// # Safety
/// As [`MatMul`] says, for matrices of bytes, on a processor that has the instructions.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn scaled(matmul: &MatMul) {
    if matmul.rows > 0 {
        // SAFETY: the caller's promise.
        each_tile(matmul, 0..matmul.rows, |tile, size| unsafe { sized!(float_sums(tile), size) });
    }
}

/// # Safety
/// The same, and every scale is 1.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn integers(matmul: &MatMul) {
    let pitch: usize = matmul.terms.iter().map(|term| term.k.div_ceil(BYTES)).sum();
    let blocks = matmul.rows.div_ceil(BLOCK_ROWS.min(BLOCK_WORDS / pitch)).max(1);
    let mut block = Block {
        words: [const { MaybeUninit::uninit() }; _],
        pitch,
        sums: [const { [const { MaybeUninit::uninit() }; _] }; _],
        least: 0,
    };
    let height = matmul.rows.div_ceil(blocks).max(1);
    for first in (0..matmul.rows).step_by(height) {
        let rows = first..matmul.rows.min(first + height);
        // SAFETY: the caller's promise, and the block has room for so many rows.
        unsafe {
            if block.fill(matmul.terms, rows.clone()) {
                each_tile(matmul, rows, |tile, size| {
                    sized!(integer_sums(tile, &block, tile.row - first), size)
                });
            } else {
                each_tile(matmul, rows, |tile, size| sized!(float_sums(tile), size));
            }
        }
    }
}

impl Block {
    /// False if these rows do not fit in bytes.
    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    unsafe fn fill(&mut self, terms: &[Term], rows: Range<usize>) -> bool {
        let (mut least, mut most) = (_mm512_setzero_si512(), _mm512_setzero_si512());
        let (start, count) = (self.words.as_mut_ptr().cast::<i32>(), rows.len() * self.pitch);
        // SAFETY: it keeps to the caller's rows, and to the words with their spill. Every one of `count` gets written.
        unsafe {
            let mut to = start;
            for (row, sums) in rows.zip(&mut self.sums) {
                let mut fractions = 0;
                for (term, stored_sum) in terms.iter().zip(sums) {
                    let (from, mut sum) = (term.left.at(row), _mm512_setzero_si512());
                    for column in (0..term.k).step_by(LANES) {
                        let numbers = _mm512_maskz_loadu_ps(first_lanes(term.k - column), from.add(column));
                        let whole = _mm512_cvttps_epi32(numbers);
                        fractions |= _mm512_cmpneq_ps_mask(_mm512_cvtepi32_ps(whole), numbers);
                        (least, most) = (_mm512_min_epi32(least, whole), _mm512_max_epi32(most, whole));
                        sum = _mm512_add_epi32(sum, whole);
                        _mm_storeu_si128(to.add(column / BYTES).cast(), _mm512_cvtepi32_epi8(whole));
                    }
                    let sum = _mm512_reduce_add_epi32(sum);
                    stored_sum.write(pair(sum & ((1 << DIGIT_BITS) - 1), sum >> DIGIT_BITS));
                    to = to.add(term.k.div_ceil(BYTES));
                }
                if fractions != 0 {
                    return false;
                }
            }
            self.least = _mm512_reduce_min_epi32(least);
            // The low bytes wrap round to the right differences.
            let shift = _mm512_set1_epi8(self.least as i8);
            for word in (0..count).step_by(LANES) {
                let bytes = _mm512_maskz_loadu_epi32(first_lanes(count - word), start.add(word));
                _mm512_storeu_epi32(start.add(word), _mm512_sub_epi8(bytes, shift));
            }
        }
        _mm512_reduce_max_epi32(most).saturating_sub(self.least) <= MOST_STEPS
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1_u32 << count.min(LANES)) - 1) as __mmask16
}

impl RegisterTile<'_> {
    /// `N` vectors of one row of words of a term's section.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn words<const N: usize>(self, term: &Term, row: usize) -> [__m512i; N] {
        let (from, mut words) = (self.start(term, row), [_mm512_setzero_si512(); N]);
        for n in 0..N {
            // SAFETY: the caller's promise.
            words[n] = unsafe { _mm512_loadu_epi32(from.add(n * LANES).cast()) };
        }
        words
    }

    #[inline(always)]
    fn start(self, term: &Term, row: usize) -> *mut f32 {
        term.matrix.at(row, self.column / PANEL * term.between_panels)
    }

    /// Fetches its share of the same row of the next panel.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn fetch_onward(self, term: &Term, row: usize) {
        let next = self.start(term, row).wrapping_offset(self.onward.0 * term.between_panels as isize);
        _mm_prefetch::<_MM_HINT_T1>(next.wrapping_add(self.onward.1 * LANES).cast());
    }

    /// Stores one vector of sums, with its addend.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn store(self, m: usize, n: usize, mut sums: __m512) {
        let (&MatMul { out, addend, .. }, row, column) =
            (self.matmul, self.row + m, (self.column + n) * LANES);
        // SAFETY: the caller's promise.
        unsafe {
            if !addend.data.is_null() {
                sums = _mm512_add_ps(sums, _mm512_loadu_ps(addend.at(row, column)));
            }
            _mm512_storeu_ps(out.at(row, column), sums);
        }
    }
}

/// Computes `M` rows of `N` vectors from the rows of a block, from `first` on.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn integer_sums<const M: usize, const N: usize>(tile: RegisterTile, block: &Block, first: usize) {
    // SAFETY: every address lies in the tile's own rows and columns, and the block has been filled for them.
    unsafe {
        let mut start = [_mm512_setzero_si512(); N];
        for term in tile.matmul.terms {
            let sums = tile.words::<N>(term, Header::Sum as usize);
            (0..N).for_each(|n| start[n] = _mm512_add_epi32(start[n], sums[n]));
        }
        (0..N).for_each(|n| start[n] = _mm512_mullo_epi32(start[n], _mm512_set1_epi32(block.least)));

        let (mut sums, mut left) = ([start; M], block.words.as_ptr().cast::<i32>().add(first * block.pitch));
        for (index, &term) in tile.matmul.terms.iter().enumerate() {
            let offsets = tile.words::<N>(&term, Header::Offset as usize);
            for m in 0..M {
                let row_sum =
                    _mm512_set1_epi32(block.sums.get_unchecked(first + m).get_unchecked(index).assume_init());
                for n in 0..N {
                    sums[m][n] = _mm512_dpwssd_epi32(sums[m][n], row_sum, offsets[n]);
                }
            }
            for row in HEADER_ROWS..HEADER_ROWS + term.k.div_ceil(BYTES) {
                let weights = tile.words::<N>(&term, row);
                tile.fetch_onward(&term, row);
                for m in 0..M {
                    let bytes = _mm512_set1_epi32(*left.add(m * block.pitch));
                    for n in 0..N {
                        sums[m][n] = _mm512_dpbusd_epi32(sums[m][n], bytes, weights[n]);
                    }
                }
                left = left.add(1);
            }
        }
        for m in 0..M {
            for n in 0..N {
                tile.store(m, n, _mm512_cvtepi32_ps(sums[m][n]));
            }
        }
    }
}

/// Computes `M` rows of `N` vectors from left sides of any floats.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn float_sums<const M: usize, const N: usize>(tile: RegisterTile) {
    // SAFETY: every address lies in the tile's own rows and columns.
    unsafe {
        let mut sums = [[_mm512_setzero_ps(); N]; M];
        for &term in tile.matmul.terms {
            let mut lefts = [term.matrix.data; M];
            (0..M).for_each(|m| lefts[m] = term.left.at(tile.row + m));
            let header = [tile.words(&term, Header::Step as usize), tile.words(&term, Header::Base as usize)];
            let whole_rows = term.k / BYTES;
            for row in 0..whole_rows {
                if M > 2 {
                    tile.fetch_onward(&term, HEADER_ROWS + row);
                }
                let words = tile.words(&term, HEADER_ROWS + row);
                for byte in 0..BYTES {
                    add_row(&mut sums, lefts, row * BYTES + byte, words, header);
                }
            }
            for index in whole_rows * BYTES..term.k {
                add_row(&mut sums, lefts, index, tile.words(&term, HEADER_ROWS + whole_rows), header);
            }
        }
        for m in 0..M {
            for n in 0..N {
                tile.store(m, n, sums[m][n]);
            }
        }
    }
}

/// Adds column `index` of the left sides times that row of the matrix, whose bytes are among `words`.
#[inline(always)]
unsafe fn add_row<const M: usize, const N: usize>(
    sums: &mut [[__m512; N]; M],
    lefts: [*mut f32; M],
    index: usize,
    words: [__m512i; N],
    [steps, bases]: [[__m512i; N]; 2],
) {
    // SAFETY: the caller has the instructions, and its rows have this column.
    unsafe {
        // This moves one byte of each word to its top, and clears the others.
        let firsts = _mm512_set4_epi32(0x0c80_8080, 0x0880_8080, 0x0480_8080, 0x0080_8080);
        let to_top = _mm512_add_epi32(firsts, _mm512_set1_epi32(((index % BYTES) as i32) << 24));
        let mut weights = [_mm512_setzero_ps(); N];
        for n in 0..N {
            let top = _mm512_cvtepi32_ps(_mm512_shuffle_epi8(words[n], to_top));
            weights[n] = _mm512_fmadd_ps(top, _mm512_castsi512_ps(steps[n]), _mm512_castsi512_ps(bases[n]));
        }
        for m in 0..M {
            let factor = _mm512_set1_ps(*lefts[m].add(index));
            for n in 0..N {
                sums[m][n] = _mm512_fmadd_ps(weights[n], factor, sums[m][n]);
            }
        }
    }
}
