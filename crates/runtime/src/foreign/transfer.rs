//! Copies between foreign arrays and a model's, which may also convert and transpose.

use std::slice;

use half::{bf16, f16};

use super::{Format, Piece};

/// One copy of a dense matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub source: (u64, Format),
    pub target: (u64, Format),
    /// That of the source.
    pub shape: [usize; 2],
    pub transposes: bool,
}

impl Transfer {
    /// From a piece at `foreign` into the model's array at `array`.
    pub fn importing<Id>(piece: &Piece<Id>, foreign: u64, array: u64) -> Self {
        let Self { source, target, shape: [rows, columns], transposes } =
            Self::exporting(piece, foreign, array);
        let shape = if transposes { [columns, rows] } else { [rows, columns] };
        Self { source: target, target: source, shape, transposes }
    }

    /// The other way.
    pub fn exporting<Id>(piece: &Piece<Id>, foreign: u64, array: u64) -> Self {
        Self {
            source: (array + (piece.start * size_of::<f32>()) as u64, Format::F32),
            target: (foreign, piece.format),
            shape: piece.shape,
            transposes: piece.is_transposed,
        }
    }

    /// # Safety
    ///
    /// Both ends must be distinct, aligned host memory of its size, which nothing else uses meanwhile.
    pub unsafe fn run_on_host(&self) {
        // SAFETY: the caller vouches for the memory, and each arm takes it in its formats.
        unsafe {
            match (self.source.1, self.target.1) {
                (Format::F32, Format::F32) => self.convert(|number: f32| number),
                (Format::F32, Format::F16) => self.convert(f16::from_f32),
                (Format::F32, Format::Bf16) => self.convert(bf16::from_f32),
                (Format::F16, _) => self.convert(f16::to_f32),
                (Format::Bf16, _) => self.convert(bf16::to_f32),
            }
        }
    }

    unsafe fn convert<A: Copy, B>(&self, convert: impl Fn(A) -> B) {
        /// A band of this many rows stays in the cache while its columns are written out.
        const BAND: usize = 16;
        let [rows, columns] = self.shape;
        // SAFETY: as for `run_on_host`.
        let (source, target) = unsafe {
            (
                slice::from_raw_parts(self.source.0 as *const A, rows * columns),
                slice::from_raw_parts_mut(self.target.0 as *mut B, rows * columns),
            )
        };
        if !self.transposes {
            return target.iter_mut().zip(source).for_each(|(to, &from)| *to = convert(from));
        }
        for (band, source) in source.chunks(BAND * columns).enumerate() {
            for (column, target) in target.chunks_mut(rows).enumerate() {
                let pairs = target[band * BAND..].iter_mut().zip(source.chunks_exact(columns));
                pairs.for_each(|(to, row)| *to = convert(row[column]));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transposed_piece_lands_in_its_place_and_comes_back() {
        let piece = Piece { array: (), start: 2, shape: [3, 17], is_transposed: true, format: Format::F16 };
        let foreign: Vec<_> = (0..51).map(|index| f16::from_f32(index as f32)).collect();
        let (mut array, mut back) = (vec![-1f32; 54], vec![f16::ZERO; 51]);
        // SAFETY: the three vectors are distinct and large enough.
        unsafe {
            Transfer::importing(&piece, foreign.as_ptr() as u64, array.as_mut_ptr() as u64).run_on_host();
            Transfer::exporting(&piece, back.as_mut_ptr() as u64, array.as_ptr() as u64).run_on_host();
        }
        assert_eq!(array[..5], [-1.0, -1.0, 0.0, 3.0, 6.0]);
        assert_eq!(array[52..], [50.0, -1.0]);
        assert_eq!(back, foreign);
    }
}
