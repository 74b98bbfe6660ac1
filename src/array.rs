//! Numbers on the host: what goes into a model and what comes out.

mod named;
pub(crate) mod number;

use std::fmt;
use std::sync::{Arc, OnceLock};

use wavefold_dsl::Numbers;
pub(crate) use wavefold_dsl::element_count;
use wavefold_ir::{DType, Data, Number, Scalar};

pub use self::named::Arrays;
pub(crate) use self::named::Metadata;
use crate::error::{Error, Result};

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
        let scalars = self.scalars().map(|scalar| scalar.cast(self.dtype, dtype));
        Self::holding(self.shape.clone(), dtype, Arc::new(Data::from_scalars(dtype, scalars)))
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

/// What the rest of the crate needs.
impl Array {
    fn holding(shape: Vec<usize>, dtype: DType, data: Arc<Data>) -> Self {
        Self { shape, dtype, data, as_f32: OnceLock::new() }
    }

    /// `data` holds values of `dtype`.
    pub(crate) fn from_data(shape: Vec<usize>, dtype: DType, data: Data) -> Result<Self> {
        let wanted = element_count(&shape);
        if wanted != data.len() {
            let problem = format!("shape {shape:?} holds {wanted} numbers, but {} were given", data.len());
            return Err(Error::argument(problem));
        }
        Ok(Self::holding(shape, dtype, Arc::new(data)))
    }

    /// An array of these values of `dtype`, or an error where `Vec` would abort.
    pub(crate) fn from_scalars(
        shape: Vec<usize>,
        dtype: DType,
        scalars: impl ExactSizeIterator<Item = Scalar>,
    ) -> Result<Self> {
        let mut data = room(dtype, scalars.len())?;
        extend(&mut data, dtype, scalars);
        Self::from_data(shape, dtype, data)
    }

    /// Undoes [`words`](Self::words).
    pub(crate) fn from_words(shape: Vec<usize>, dtype: DType, words: Vec<f32>) -> Result<Self> {
        Self::from_data(shape, dtype, Data::from_words(dtype, words))
    }

    /// Zeros, or an error where [`zeros`](Self::zeros) would abort.
    pub(crate) fn try_zeros(shape: Vec<usize>) -> Result<Self> {
        Self::try_zeros_of(shape, DType::F32)
    }

    /// The same, in any dtype.
    pub(crate) fn try_zeros_of(shape: Vec<usize>, dtype: DType) -> Result<Self> {
        let count = element_count(&shape);
        let full =
            |_| Error::out_of_memory(format!("main memory has no room for an array of shape {shape:?}"));
        let mut data = room(dtype, count).map_err(full)?;
        match &mut data {
            Data::F32(numbers) => numbers.resize(count, 0.0),
            Data::F64(numbers) => numbers.resize(count, 0.0),
            Data::I64(numbers) => numbers.resize(count, 0),
        }
        Self::from_data(shape, dtype, data)
    }

    pub(crate) fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.data.scalars()
    }

    pub(crate) fn numbers(&self) -> impl ExactSizeIterator<Item = Number> + '_ {
        self.scalars().map(|scalar| Number { scalar, dtype: self.dtype })
    }

    /// Its memory, as the executors take it.
    pub(crate) fn words(&self) -> &[f32] {
        self.data.words()
    }

    /// Its memory, if that is `f32` and taking it needs no copy.
    pub(crate) fn into_unshared(self) -> Option<Vec<f32>> {
        if let Data::F32(numbers) = Arc::into_inner(self.data)? { Some(numbers) } else { None }
    }

    /// The array in another dtype, or the first number that this [cannot hold](number::check).
    pub(crate) fn converted(&self, dtype: DType) -> Result<Self, String> {
        if !number::is_held_alike(self.dtype, dtype) {
            self.numbers().try_for_each(|it| number::check(it, dtype))?;
        }
        Ok(self.cast(dtype))
    }

    /// The array as a trace holds it. The two share their numbers.
    pub(crate) fn to_numbers(&self) -> Numbers {
        Numbers { shape: self.shape.clone(), dtype: self.dtype, data: self.data.clone() }
    }

    pub(crate) fn from_numbers(numbers: &Numbers) -> Self {
        Self::holding(numbers.shape.clone(), numbers.dtype, numbers.data.clone())
    }

    /// An array of this shape, whose number at each position is this array's at `source(position)`.
    pub(crate) fn rearranged(&self, shape: Vec<usize>, source: impl FnMut(usize) -> usize) -> Self {
        let sources = (0..element_count(&shape)).map(source);
        let data = match &*self.data {
            Data::F32(numbers) => Data::F32(sources.map(|index| numbers[index]).collect()),
            Data::F64(numbers) => Data::F64(sources.map(|index| numbers[index]).collect()),
            Data::I64(numbers) => Data::I64(sources.map(|index| numbers[index]).collect()),
        };
        Self::holding(shape, self.dtype, Arc::new(data))
    }

    /// The array with its last two dimensions swapped; itself if it has fewer.
    pub(crate) fn transposed(&self) -> Self {
        let [ref leading @ .., rows, columns] = self.shape[..] else { return self.clone() };
        self.rearranged([leading, &[columns, rows]].concat(), |index| {
            let within = index % (rows * columns);
            index - within + within % rows * columns + within / rows
        })
    }
}

/// Room for this many numbers, or an error where `Vec` would abort.
pub(crate) fn reserve<T>(count: usize) -> Result<Vec<T>> {
    let mut data = Vec::new();
    let full = |_| Error::out_of_memory(format!("main memory has no room for {count} numbers"));
    data.try_reserve_exact(count).map_err(full)?;
    Ok(data)
}

/// The same, for numbers of this dtype.
pub(crate) fn room(dtype: DType, count: usize) -> Result<Data> {
    Ok(match dtype.held_as() {
        DType::I64 => Data::I64(reserve(count)?),
        DType::F64 => Data::F64(reserve(count)?),
        _ => Data::F32(reserve(count)?),
    })
}

/// Appends numbers of this dtype. Floats are rounded to it.
pub(crate) fn extend(data: &mut Data, dtype: DType, scalars: impl Iterator<Item = Scalar>) {
    match data {
        Data::F32(numbers) => numbers.extend(scalars.map(|scalar| dtype.round(scalar.float()) as f32)),
        Data::F64(numbers) => numbers.extend(scalars.map(Scalar::float)),
        Data::I64(numbers) => numbers.extend(scalars.map(Scalar::integer)),
    }
}

/// The nearest `f32`, unless only an infinity is near.
pub(crate) fn from_f64(number: f64) -> Result<f32, String> {
    match number as f32 {
        rounded if rounded.is_infinite() && number.is_finite() => {
            Err(format!("{number:e} is beyond the range of f32"))
        }
        rounded => Ok(rounded),
    }
}

/// The same integer, in the range where `f32` has them all.
pub(crate) fn from_integer(number: i128) -> Result<f32, String> {
    if number.unsigned_abs() > 1 << f32::MANTISSA_DIGITS {
        return Err(format!("the integer {number} is beyond ±2^24, so it cannot be held exactly"));
    }
    Ok(number as f32)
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
