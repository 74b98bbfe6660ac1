//! Copies between foreign arrays and a model's, which may also convert and transpose.

use std::slice;

use half::{bf16, f16};
use wavefold_cpu::Vectors;
use wavefold_ir::program::InputId;
use wavefold_ir::{DType, Scalar};

use super::{Piece, Signature, Strided};

/// One copy, whose target is dense.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub source: End,
    pub target: End,
    /// The dtype that each number is cast to on its way.
    pub via: DType,
    /// That of the source.
    pub layout: Strided,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    pub address: u64,
    pub dtype: DType,
}

impl Transfer {
    /// From a piece at `foreign` into the model's array.
    pub fn importing<Id>(piece: &Piece<Id>, foreign: u64, array: End) -> Self {
        let source = End { address: foreign, dtype: piece.dtype };
        Self { source, target: array.skip(piece.start), via: piece.model_dtype, layout: piece.layout }
    }

    /// The other way.
    pub fn exporting<Id>(piece: &Piece<Id>, foreign: u64, array: End) -> Self {
        let Self { source, target, via, mut layout } = Self::importing(piece, foreign, array);
        if layout.is_transposed() {
            let [_, rows, columns] = layout.shape;
            layout = Strided { shape: [1, columns, rows], strides: [0, 1, columns] };
        }
        Self { source: target, target: source, via, layout }
    }

    /// # Safety
    ///
    /// Both ends must be distinct, aligned host memory of its size, which nothing else uses meanwhile.
    pub unsafe fn run_on_host(&self) {
        use DType::{Bf16, F16, F32};
        // SAFETY: the caller vouches for the memory, and each arm takes it in its dtypes.
        unsafe {
            match (self.source.dtype, self.via, self.target.dtype) {
                _ if !self.transposes() && !self.layout.is_dense() => self.cast_each(),
                (F32, F32, F32) if self.transposes() => {
                    let (source, target) = self.slices();
                    Vectors::best().transpose(source, self.layout.shape[1], target);
                }
                (F32, F32, F32) => self.convert(|number: f32| number),
                (F32, F32 | F16, F16) => self.convert(f16::from_f32),
                (F32, F32 | Bf16, Bf16) => self.convert(bf16::from_f32),
                (F16, F32 | F16, F32) => self.convert(f16::to_f32),
                (Bf16, F32 | Bf16, F32) => self.convert(bf16::to_f32),
                _ => self.cast_each(),
            }
        }
    }

    /// Whether its source is a dense matrix, of which it writes the transpose.
    fn transposes(&self) -> bool {
        self.layout.is_transposed() && self.layout.strides[2] == self.layout.shape[1]
    }

    /// Both ends, which must have no gaps, and hold these types.
    unsafe fn slices<'a, A, B>(&self) -> (&'a [A], &'a mut [B]) {
        let count = self.layout.elements();
        // SAFETY: as for `run_on_host`.
        unsafe {
            (
                slice::from_raw_parts(self.source.address as *const A, count),
                slice::from_raw_parts_mut(self.target.address as *mut B, count),
            )
        }
    }

    unsafe fn cast_each(&self) {
        let Self { source, target, via, layout } = *self;
        for position in 0..layout.elements() {
            // SAFETY: as for `run_on_host`.
            unsafe {
                let number = source.read(layout.offset(position));
                target.write(position, number.cast(source.dtype, via).cast(via, target.dtype));
            }
        }
    }

    unsafe fn convert<A: Copy, B>(&self, convert: impl Fn(A) -> B) {
        /// A band of this many rows stays in the cache while its columns are written out.
        const BAND: usize = 16;
        // Those of the source.
        let [_, columns, rows] = self.layout.shape;
        // SAFETY: as for `run_on_host`.
        let (source, target) = unsafe { self.slices::<A, B>() };
        if !self.transposes() {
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

impl End {
    pub fn skip(self, numbers: usize) -> Self {
        Self { address: self.address + (numbers * self.dtype.bytes()) as u64, ..self }
    }

    /// The number at this position must lie in host memory, as for `write`.
    unsafe fn read(self, position: usize) -> Scalar {
        let (bytes, mut bits) = (self.dtype.bytes(), [0; 8]);
        // SAFETY: the caller vouches for the position, and no dtype is larger than `bits`.
        unsafe { (self.address as *const u8).add(position * bytes).copy_to(bits.as_mut_ptr(), bytes) };
        let bits = u64::from_le_bytes(bits);
        match self.dtype {
            DType::Bool => (bits != 0).into(),
            DType::F16 => f16::from_bits(bits as u16).to_f64().into(),
            DType::Bf16 => bf16::from_bits(bits as u16).to_f64().into(),
            DType::F32 => f64::from(f32::from_bits(bits as u32)).into(),
            DType::F64 => f64::from_bits(bits).into(),
            integer => integer.wrap(bits as i64).into(),
        }
    }

    unsafe fn write(self, position: usize, number: Scalar) {
        let bits: u64 = match self.dtype {
            DType::Bool => (number.float() != 0.0).into(),
            DType::F16 => f16::from_f64(number.float()).to_bits().into(),
            DType::Bf16 => bf16::from_f64(number.float()).to_bits().into(),
            DType::F32 => (number.float() as f32).to_bits().into(),
            DType::F64 => number.float().to_bits(),
            _ => number.integer() as u64,
        };
        let bytes = self.dtype.bytes();
        // SAFETY: as for `read`.
        unsafe {
            (self.address as *mut u8).add(position * bytes).copy_from(bits.to_le_bytes().as_ptr(), bytes)
        };
    }
}

/// The model's array in host memory that has a piece.
pub(super) fn held<Id>(piece: &Piece<Id>, address: u64) -> End {
    End { address, dtype: piece.model_dtype.held_as() }
}

/// Copies the pieces of an input into the model's array.
///
/// # Safety
///
/// The array must have the input's size, and each address must be host memory that holds its piece.
pub(super) unsafe fn gather(signature: &Signature, inputs: &[u64], input: InputId, array: &mut [f32]) {
    for (index, piece) in signature.of_input(input) {
        let array = held(&piece, array.as_mut_ptr() as u64);
        // SAFETY: the piece lies within the array, and the caller vouches for its address.
        unsafe { Transfer::importing(&piece, inputs[index], array).run_on_host() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transposed_piece_lands_in_its_place_and_comes_back() {
        let (dtype, model_dtype) = (DType::F16, DType::F32);
        let layout = Strided { shape: [1, 3, 17], strides: [0, 1, 3] };
        let piece = Piece { array: (), start: 2, layout, is_aligned: true, dtype, model_dtype };
        let foreign: Vec<_> = (0..51).map(|index| f16::from_f32(index as f32)).collect();
        let (mut array, mut back) = (vec![-1f32; 54], vec![f16::ZERO; 51]);
        let held = End { address: array.as_mut_ptr() as u64, dtype: model_dtype };
        // SAFETY: the three vectors are distinct and large enough.
        unsafe {
            Transfer::importing(&piece, foreign.as_ptr() as u64, held).run_on_host();
            Transfer::exporting(&piece, back.as_mut_ptr() as u64, held).run_on_host();
        }
        assert_eq!(array[..5], [-1.0, -1.0, 0.0, 3.0, 6.0]);
        assert_eq!(array[52..], [50.0, -1.0]);
        assert_eq!(back, foreign);
    }

    fn imported<A, B: Copy + Default>(foreign: [A; 3], dtype: DType, model_dtype: DType) -> [B; 3] {
        assert_eq!([size_of::<A>(), size_of::<B>()], [dtype.bytes(), model_dtype.held_as().bytes()]);
        let piece =
            Piece { array: (), start: 0, layout: Strided::dense(3), is_aligned: true, dtype, model_dtype };
        let mut held = [B::default(); 3];
        let array = End { address: held.as_mut_ptr() as u64, dtype: model_dtype.held_as() };
        // SAFETY: both arrays have three numbers of the sizes that were just checked.
        unsafe { Transfer::importing(&piece, foreign.as_ptr() as u64, array).run_on_host() };
        held
    }

    #[test]
    fn numbers_are_cast_to_the_models_dtype() {
        assert_eq!(imported::<_, i64>([5f32, -2.0, 0.0], DType::F32, DType::I64), [5, -2, 0]);
        assert_eq!(imported::<_, i64>([-1i8, 127, 3], DType::I8, DType::U8), [255, 127, 3]);
        assert_eq!(imported::<_, f32>([0i32, 256, -1], DType::I32, DType::Bool), [0.0, 1.0, 1.0]);
        assert_eq!(imported::<_, f32>([true, false, true], DType::Bool, DType::F32), [1.0, 0.0, 1.0]);
        assert_eq!(imported::<_, f32>([2049f32, 1.0, 0.5], DType::F32, DType::F16), [2048.0, 1.0, 0.5]);
    }
}
