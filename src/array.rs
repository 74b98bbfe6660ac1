//! Numbers on the host: what goes into a model and what comes out.

mod held;
mod named;
pub(crate) mod number;

use std::fmt;
use std::sync::{Arc, OnceLock};

pub(crate) use wavefold_dsl::element_count;
use wavefold_ir::{DType, Data};

pub(crate) use self::held::{reserve, room};
pub use self::named::Arrays;
pub(crate) use self::named::Metadata;
use crate::error::Result;

/// A dense row-major array of numbers of one [`DType`]. Clones share their numbers until one is changed.
///
/// Two arrays are equal if their shapes and values are, whatever their dtypes.
#[derive(Clone)]
pub struct Array {
    shape: Vec<usize>,
    dtype: DType,
    data: Arc<Data>,
    /// What [`data`](Self::data) gives for integers and `f64`.
    as_f32: OnceLock<Arc<Vec<f32>>>,
}

impl Array {
    /// An array of `f32`. The numbers must be as many as the shape holds. [`from_slice`](Self::from_slice) takes other
    /// types.
    pub fn new(shape: impl Into<Vec<usize>>, data: impl Into<Vec<f32>>) -> Result<Self> {
        Self::from_data(shape.into(), DType::F32, Data::F32(data.into()))
    }

    /// An array whose numbers are `element(0)`, `element(1)` and so on, in row-major order.
    ///
    /// # Panics
    /// As `Vec` does, if the array cannot fit in memory.
    pub fn from_fn(shape: impl Into<Vec<usize>>, element: impl FnMut(usize) -> f32) -> Self {
        let shape = shape.into();
        let data = Data::F32((0..element_count(&shape)).map(element).collect());
        Self::holding(shape, DType::F32, Arc::new(data))
    }

    /// An array of `f32` zeros.
    ///
    /// # Panics
    /// As `Vec` does, if the array cannot fit in memory.
    pub fn zeros(shape: impl Into<Vec<usize>>) -> Self {
        Self::from_fn(shape, |_| 0.0)
    }

    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The kind of its numbers.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The numbers as `f32`. Integers and `f64` are rounded to it, in a copy that the array keeps;
    /// [`to_vec`](Self::to_vec) gives them exactly.
    pub fn data(&self) -> &[f32] {
        match &*self.data {
            Data::F32(numbers) => numbers,
            _ => self.as_f32.get_or_init(|| Arc::new(self.cast(DType::F32).into_data())),
        }
    }

    /// The numbers, to change in place. An array of another dtype first becomes one of `f32`.
    pub fn data_mut(&mut self) -> &mut [f32] {
        if self.dtype != DType::F32 {
            *self = self.cast(DType::F32);
        }
        match Arc::make_mut(&mut self.data) {
            Data::F32(numbers) => numbers,
            _ => unreachable!("it has been cast"),
        }
    }

    /// The numbers as `f32`, without the shape.
    pub fn into_data(mut self) -> Vec<f32> {
        self.data_mut();
        match Arc::unwrap_or_clone(self.data) {
            Data::F32(numbers) => numbers,
            _ => unreachable!("it has been cast"),
        }
    }

    /// The array in another dtype, as NumPy's `astype` gives it. Floats round, fractions are cut off towards zero,
    /// integers wrap around, and all but 0 is true.
    ///
    /// ```
    /// use wavefold::{Array, DType};
    ///
    /// let bytes = Array::new([3], [2.9, -1.0, 256.0])?.cast(DType::U8);
    /// assert_eq!(bytes.to_vec::<u8>()?, [2, 255, 0]);
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    ///
    /// # Panics
    /// As `Vec` does, if the array cannot fit in memory.
    #[must_use]
    pub fn cast(&self, dtype: DType) -> Self {
        if number::is_held_alike(self.dtype, dtype) {
            return Self { dtype, ..self.clone() };
        }
        let data = match (&*self.data, dtype) {
            // NumPy's default, and so worth a loop that is vectorised.
            (Data::F64(numbers), DType::F32) => {
                Data::F32(numbers.iter().map(|&number| number as f32).collect())
            }
            _ => Data::from_scalars(dtype, self.scalars().map(|scalar| scalar.cast(self.dtype, dtype))),
        };
        Self::holding(self.shape.clone(), dtype, Arc::new(data))
    }

    /// `‖self - reference‖ / ‖reference‖` in the L2 norm, computed in `f64`. It is infinite if the shapes differ or a
    /// number is not finite, so that no such mismatch passes a comparison with a tolerance.
    pub fn relative_error(&self, reference: &Self) -> f64 {
        let (mut error, mut norm) = (0.0, 0.0);
        for (got, want) in self.numbers().zip(reference.numbers()) {
            error += number::difference(got, want).powi(2);
            norm += want.get().powi(2);
        }
        if self.shape != reference.shape || !error.is_finite() {
            f64::INFINITY
        } else if error == 0.0 {
            0.0
        } else {
            (error / norm).sqrt()
        }
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        let have_equal_values = || match self.dtype == other.dtype {
            true => self.data == other.data,
            false => self.numbers().zip(other.numbers()).all(|(a, b)| number::are_equal(a, b)),
        };
        self.shape == other.shape && have_equal_values()
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        write!(f, "Array{:?} ", self.shape)?;
        if self.dtype != DType::F32 {
            write!(f, "{} ", self.dtype)?;
        }
        let mut list = f.debug_list();
        for it in self.numbers().take(SHOWN) {
            list.entry(&format_args!("{}", number::show(it)));
        }
        if self.data.len() <= SHOWN { list.finish() } else { list.finish_non_exhaustive() }
    }
}
