//! Numbers on the host: what goes into a model and what comes out.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use wavefold_dsl::Numbers;
pub(crate) use wavefold_dsl::element_count;

use crate::error::{Error, Result, quoted};

/// A dense row-major array of `f32`. Clones share their numbers until one is changed.
#[derive(Clone, PartialEq)]
pub struct Array {
    shape: Vec<usize>,
    data: Arc<Vec<f32>>,
}

impl Array {
    /// An array of these numbers, which must be as many as the shape holds.
    pub fn new(shape: impl Into<Vec<usize>>, data: impl Into<Vec<f32>>) -> Result<Self> {
        let (shape, data) = (shape.into(), data.into());
        let wanted = element_count(&shape);
        if wanted != data.len() {
            let problem = format!("shape {shape:?} holds {wanted} numbers, but {} were given", data.len());
            return Err(Error::argument(problem));
        }
        Ok(Self { shape, data: Arc::new(data) })
    }

    /// An array whose numbers are `element(0)`, `element(1)` and so on, in row-major order.
    ///
    /// # Panics
    /// As `Vec` does, if the array cannot fit in memory.
    pub fn from_fn(shape: impl Into<Vec<usize>>, element: impl FnMut(usize) -> f32) -> Self {
        let shape = shape.into();
        Self { data: Arc::new((0..element_count(&shape)).map(element).collect()), shape }
    }

    /// An array of zeros.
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

    /// The numbers.
    pub fn data(&self) -> &[f32] {
        &self.data
    }

    /// The numbers, to change in place.
    pub fn data_mut(&mut self) -> &mut [f32] {
        Arc::make_mut(&mut self.data).as_mut_slice()
    }

    /// The numbers, without the shape.
    pub fn into_data(self) -> Vec<f32> {
        Arc::unwrap_or_clone(self.data)
    }

    /// `‖self - reference‖ / ‖reference‖` in the L2 norm. It is infinite if the shapes differ or a number
    /// is not finite, so that no such mismatch passes a comparison with a tolerance.
    pub fn relative_error(&self, reference: &Self) -> f64 {
        let (mut error, mut norm) = (0.0, 0.0);
        for (&got, &want) in self.data().iter().zip(reference.data()) {
            error += (f64::from(got) - f64::from(want)).powi(2);
            norm += f64::from(want).powi(2);
        }
        if self.shape != reference.shape || !error.is_finite() {
            f64::INFINITY
        } else if error == 0.0 {
            0.0
        } else {
            (error / norm).sqrt()
        }
    }

    /// The array as a trace holds it. The two share their numbers.
    pub(crate) fn to_numbers(&self) -> Numbers {
        let data = Arc::new(wavefold_ir::Data::F32(self.data.to_vec()));
        Numbers { shape: self.shape.clone(), dtype: wavefold_ir::DType::F32, data }
    }

    pub(crate) fn from_numbers(numbers: &Numbers) -> Self {
        Self { shape: numbers.shape.clone(), data: Arc::new(numbers.data.words().to_vec()) }
    }

    /// The numbers, unless taking them would need a copy.
    pub(crate) fn into_unshared(self) -> Option<Vec<f32>> {
        Arc::into_inner(self.data)
    }

    /// Zeros, or an error where [`zeros`](Self::zeros) would abort.
    pub(crate) fn try_zeros(shape: Vec<usize>) -> Result<Self> {
        let (mut data, count) = (Vec::new(), element_count(&shape));
        data.try_reserve_exact(count).map_err(|_| {
            Error::out_of_memory(format!("main memory has no room for an array of shape {shape:?}"))
        })?;
        data.resize(count, 0.0);
        Self::new(shape, data)
    }

    /// The array with its last two dimensions swapped; itself if it has fewer.
    pub(crate) fn transposed(&self) -> Self {
        let [ref leading @ .., rows, columns] = self.shape[..] else { return self.clone() };
        Self::from_fn([leading, &[columns, rows]].concat(), |index| {
            let within = index % (rows * columns);
            self.data[index - within + within % rows * columns + within / rows]
        })
    }
}

/// Room for this many numbers, or an error where `Vec` would abort.
pub(crate) fn reserve(count: usize) -> Result<Vec<f32>> {
    let mut data = Vec::new();
    let full = |_| Error::out_of_memory(format!("main memory has no room for {count} numbers"));
    data.try_reserve_exact(count).map_err(full)?;
    Ok(data)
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

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.data.split_at(self.data.len().min(16));
        write!(f, "Array{:?} ", self.shape)?;
        let mut list = f.debug_list();
        list.entries(shown);
        if rest.is_empty() { list.finish() } else { list.finish_non_exhaustive() }
    }
}

/// What the names and shapes of saved weights do not show, such as a stack's direction.
pub(crate) type Metadata = BTreeMap<String, String>;

/// Arrays by name, in the order they were added.
///
/// A model's weights also carry what their names and shapes do not show, such as a stack's direction. A safetensors
/// file keeps that, and so does a clone; arrays that are collected anew do not.
#[derive(Clone, Debug, Default)]
pub struct Arrays {
    entries: Vec<(String, Array)>,
    pub(crate) metadata: Metadata,
}

impl Arrays {
    /// No arrays.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an array, or replaces and returns the one of that name.
    pub fn insert(&mut self, name: impl Into<String>, array: Array) -> Option<Array> {
        let name = name.into();
        match self.position(&name) {
            Some(position) => Some(std::mem::replace(&mut self.entries[position].1, array)),
            None => {
                self.entries.push((name, array));
                None
            }
        }
    }

    /// Takes out the array of this name.
    pub fn remove(&mut self, name: &str) -> Option<Array> {
        self.position(name).map(|position| self.entries.remove(position).1)
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.position(name).map(|position| &self.entries[position].1)
    }

    /// Each name with its array.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Array)> {
        self.entries.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// The number of arrays.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no arrays.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The largest [`Array::relative_error`] among the arrays; infinite if the names differ.
    pub fn relative_error(&self, reference: &Self) -> f64 {
        if self.len() != reference.len() {
            return f64::INFINITY;
        }
        let error = |(name, want)| self.get(name).map_or(f64::INFINITY, |got| got.relative_error(want));
        reference.iter().map(error).fold(0.0, f64::max)
    }

    pub(crate) fn with_metadata(self, metadata: Metadata) -> Self {
        Self { metadata, ..self }
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.entries.iter().position(|(other, _)| other == name)
    }
}

/// Only the names and the arrays matter, in any order.
impl PartialEq for Arrays {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|(name, array)| other.get(name) == Some(array))
    }
}

/// Panics if there is no such array; [`Arrays::get`] does not.
impl Index<&str> for Arrays {
    type Output = Array;

    #[track_caller]
    fn index(&self, name: &str) -> &Array {
        match self.get(name) {
            Some(array) => array,
            None => panic!("no array `{name}` among {}", quoted(self.iter().map(|(name, _)| name))),
        }
    }
}

impl<Name: Into<String>> FromIterator<(Name, Array)> for Arrays {
    fn from_iter<Entries: IntoIterator<Item = (Name, Array)>>(entries: Entries) -> Self {
        let mut arrays = Self::new();
        for (name, array) in entries {
            arrays.insert(name, array);
        }
        arrays
    }
}

impl<Name: Into<String>, const N: usize> From<[(Name, Array); N]> for Arrays {
    fn from(entries: [(Name, Array); N]) -> Self {
        entries.into_iter().collect()
    }
}
