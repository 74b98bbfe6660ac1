//! Matrices that were quantised, held as bytes again. They are recognised by their numbers, so any front end gains.
//!
//! A number is `(byte + offset) * scale`, where the byte is signed. A panel has one *section* for each [`LONGEST_SUM`]
//! rows of its matrix. That starts with a [`Header`] for each column, and then has four rows' bytes in each word.

#[cfg(target_arch = "x86_64")]
pub(super) mod vnni;

use super::matmul::{Format, LONGEST_SUM, MatMulKernel, Packing};
use crate::Result;
use crate::memory::{Aligned, LINE};

/// The bytes in a word.
pub(super) const BYTES: usize = 4;
/// No number is more steps from zero, nor from another in its column.
const MOST_STEPS: i32 = 255;
/// A smaller matrix stays in the cache as floats, and is then quicker to multiply by floats.
const LEAST_SCALED: usize = 1 << 18;
/// With fewer rows, the headers would outweigh the bytes.
const FEWEST_ROWS: usize = 8;
/// A column's least number is taken to be at most this many steps.
const MOST_GUESSES: u8 = 8;
/// A byte at the top of a word counts this many times.
const TOP: f32 = (1 << 24) as f32;
/// The sum of a row is multiplied as two 16-bit digits, of which the lower has this many bits.
const DIGIT_BITS: u32 = 7;

/// The rows of words that start a section.
#[derive(Clone, Copy)]
enum Header {
    /// `scale / TOP`.
    Step,
    /// `offset * scale`.
    Base,
    /// The offset, once for each digit.
    Offset,
    /// The sum of the bytes.
    Sum,
}

pub(super) const HEADER_ROWS: usize = Header::Sum as usize + 1;

/// The kernels of a processor that multiplies bytes.
#[derive(Clone, Copy)]
pub(super) struct ByteKernels {
    pub integers: MatMulKernel,
    pub scaled: MatMulKernel,
}

/// How the numbers of one column of a section become bytes.
struct Steps {
    scale: f32,
    offset: i32,
}

impl Steps {
    /// None unless this scale gives every number exactly.
    fn of_size(scale: f32, column: &[f32]) -> Option<Self> {
        let (mut least, mut most) = (0, 0);
        for &number in column {
            let steps = count(number, scale);
            (steps as f32 * scale == number).then_some(())?;
            (least, most) = (least.min(steps), most.max(steps));
        }
        let offset = most.saturating_sub(i8::MAX.into()).max(0) + least.saturating_sub(i8::MIN.into()).min(0);
        (most.saturating_sub(least) <= MOST_STEPS && (scale / TOP).is_normal())
            .then_some(Self { scale, offset })
    }

    /// The same with a scale that is guessed from the number nearest to zero.
    fn of_any_size(column: &[f32]) -> Option<Self> {
        let least = column.iter().map(|it| it.abs()).filter(|&it| it > 0.0).fold(f32::INFINITY, f32::min);
        let guesses = (1..=MOST_GUESSES).map(|steps| least / f32::from(steps));
        guesses
            .flat_map(|it| [it, it.next_up(), it.next_down()])
            .find_map(|scale| Self::of_size(scale, column))
    }
}

/// The nearest number of steps.
fn count(number: f32, scale: f32) -> i32 {
    (number / scale + 0.5_f32.copysign(number)) as i32
}

impl Packing {
    /// Whether bytes repay the work of turning them into floats.
    pub fn suits_scaled(self) -> bool {
        self.k * self.n >= LEAST_SCALED
    }

    /// Packs matrices that lie end to end as bytes, if that loses nothing. Returns the format that they need.
    pub fn pack_bytes(self, matrices: &[f32]) -> Result<Option<(Format, Aligned)>> {
        let Self { k, n, panel } = self;
        if k < FEWEST_ROWS || n < LINE {
            return Ok(None);
        }
        let steps_of = |column: &[f32]| {
            Steps::of_size(1.0, column).or_else(|| self.suits_scaled().then(|| Steps::of_any_size(column))?)
        };
        let (length, mut format, mut column) =
            (self.length_as(Format::Integers), Format::Integers, Vec::new());
        let mut packed = Aligned::zeros(matrices.len() / (k * n) * length)?;
        for (from, to) in matrices.chunks_exact(k * n).zip(packed.get_mut().chunks_exact_mut(length)) {
            for (section, rows) in from.chunks(LONGEST_SUM * n).enumerate() {
                for index in 0..n {
                    column.clear();
                    column.extend(rows[index..].iter().step_by(n));
                    let Some(steps) = steps_of(&column) else { return Ok(None) };
                    if steps.scale != 1.0 {
                        format = Format::Scaled;
                    }
                    let row = index / panel * format.height(k) + format.height(section * LONGEST_SUM);
                    store_column(&column, steps, &mut to[row * panel + index % panel..], panel);
                }
            }
        }
        Ok(Some((format, packed)))
    }
}

/// Writes a column of a section, whose words are `stride` apart.
fn store_column(column: &[f32], Steps { scale, offset }: Steps, words: &mut [f32], stride: usize) {
    let mut sum = 0;
    for (row, numbers) in column.chunks(BYTES).enumerate() {
        let mut bytes = [0; BYTES];
        for (byte, &number) in bytes.iter_mut().zip(numbers) {
            let steps = count(number, scale) - offset;
            (*byte, sum) = (steps as u8, sum + steps);
        }
        words[(HEADER_ROWS + row) * stride] = f32::from_ne_bytes(bytes);
    }
    for (row, word) in [
        (Header::Step, scale / TOP),
        (Header::Base, offset as f32 * scale),
        (Header::Offset, f32::from_bits(pair(offset, offset << DIGIT_BITS) as u32)),
        (Header::Sum, f32::from_bits(sum as u32)),
    ] {
        words[row as usize * stride] = word;
    }
}

/// Two 16-bit integers in one word.
#[inline(always)]
fn pair(low: i32, high: i32) -> i32 {
    high << 16 | low & 0xffff
}

#[cfg(test)]
mod tests {
    use super::super::Vectors;
    use super::*;

    #[test]
    fn only_matrices_that_bytes_hold_exactly_become_bytes() {
        let format = |size: usize, number: &dyn Fn(usize, usize) -> f32| {
            let matrix = Vec::from_iter((0..size * size).map(|at| number(at / size, at % size)));
            Packing::new(size, size, Vectors::best()).pack_bytes(&matrix).unwrap().map(|(format, _)| format)
        };
        // With no number of a single step, the scale has to be guessed.
        let steps = |row: usize| (row % 85 * 3) as f32 - 39.0 + f32::from(row == 0);
        let scaled = |row, column| steps(row) * (0.013 + column as f32 * 1e-4);
        assert_eq!(format(256, &|row, column| row as f32 - column as f32), Some(Format::Integers));
        assert_eq!(format(257, &|row, _| row as f32), None);
        assert_eq!((format(512, &scaled), format(64, &scaled)), (Some(Format::Scaled), None));
        for stray in [0.1234, f32::NAN, f32::INFINITY, f32::MIN] {
            assert_eq!(
                format(512, &|row, column| if row + column == 1022 { stray } else { scaled(row, column) }),
                None
            );
        }
    }
}
