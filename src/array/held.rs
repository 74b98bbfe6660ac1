//! An array's numbers as they are held: for files, traces and executors.

use std::sync::{Arc, OnceLock};

use wavefold_dsl::Numbers;
use wavefold_ir::{DType, Data, Number, Scalar};

use super::{Array, element_count, number};
use crate::error::{Error, Result};

impl Array {
    pub(super) fn holding(shape: Vec<usize>, dtype: DType, data: Arc<Data>) -> Self {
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
        match &mut data {
            Data::F32(numbers) => numbers.extend(scalars.map(|scalar| dtype.round(scalar.float()) as f32)),
            Data::F64(numbers) => numbers.extend(scalars.map(Scalar::float)),
            Data::I64(numbers) => numbers.extend(scalars.map(Scalar::integer)),
        }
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

    pub(crate) fn scalar(&self, position: usize) -> Scalar {
        match &*self.data {
            Data::F32(numbers) => f64::from(numbers[position]).into(),
            Data::F64(numbers) => numbers[position].into(),
            Data::I64(numbers) => numbers[position].into(),
        }
    }

    pub(crate) fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.data.scalars()
    }

    pub(crate) fn numbers(&self) -> impl ExactSizeIterator<Item = Number> + '_ {
        self.scalars().map(|scalar| Number { scalar, dtype: self.dtype })
    }

    pub(crate) fn held(&self) -> &Data {
        &self.data
    }

    /// Its memory, as the executors take it.
    pub(crate) fn words(&self) -> &[f32] {
        self.data.words()
    }

    /// Its memory, which is copied unless [`into_unshared`](Self::into_unshared) would give it.
    pub(crate) fn into_words(mut self) -> Vec<f32> {
        match Arc::get_mut(&mut self.data) {
            Some(Data::F32(numbers)) => std::mem::take(numbers),
            _ => self.words().to_vec(),
        }
    }

    /// Its memory, if that is `f32` and taking it needs no copy.
    pub(crate) fn into_unshared(self) -> Option<Vec<f32>> {
        if let Data::F32(numbers) = Arc::into_inner(self.data)? { Some(numbers) } else { None }
    }

    /// The array in another dtype, or the first number that this [cannot hold](number::check).
    pub(crate) fn converted(&self, dtype: DType) -> Result<Self, String> {
        let cast = self.cast(dtype);
        let is_only_rounded =
            || dtype == DType::F32 && !cast.data().iter().any(|number| number.is_infinite());
        if !number::is_held_alike(self.dtype, dtype) && !is_only_rounded() {
            self.numbers().try_for_each(|it| number::check(it, dtype))?;
        }
        Ok(cast)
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

    /// The numbers of these arrays one after another, in the dtype that holds them all.
    pub(crate) fn joined(shape: Vec<usize>, parts: &[Self]) -> Result<Self> {
        let dtype = parts.iter().map(Self::dtype).reduce(DType::promoted).unwrap_or_default();
        let mut words = reserve(element_count(&shape).saturating_mul(dtype.words()))?;
        parts.iter().for_each(|part| words.extend_from_slice(part.cast(dtype).words()));
        Self::from_words(shape, dtype, words)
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
