//! Tensors whose elements are known at import: weights, and the results of arithmetic on shapes.

use std::rc::Rc;

use wavefold_dsl::element_count;
use wavefold_ir::{DType, Data, Layout, Number, Scalar, Shape};

use crate::size::Size;

pub(crate) const UNNAMED: &str = "constant";

/// Elements in row-major order.
pub(crate) enum Numbers {
    Fixed(Data),
    /// Whole numbers, of which at least one depends on the run-time sizes.
    Sizes(Vec<Size>),
}

#[derive(Clone)]
pub(crate) struct Known {
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub numbers: Rc<Numbers>,
    /// That of the constant that it comes from, for the weight that it may become.
    pub name: Rc<str>,
}

impl Numbers {
    /// Halves stay as exact as the model would compute them.
    pub fn of_scalars(dtype: DType, scalars: impl IntoIterator<Item = Scalar>) -> Self {
        Self::Fixed(Data::from_scalars(dtype.computed_as(), scalars))
    }

    pub fn of_sizes(dtype: DType, sizes: Vec<Size>) -> Self {
        let fixed = sizes.iter().map(|size| Some(Number::integer(size.fixed()?, dtype).scalar));
        fixed.collect::<Option<Vec<_>>>().map_or(Self::Sizes(sizes), |fixed| Self::of_scalars(dtype, fixed))
    }
}

impl Known {
    pub fn new(shape: Vec<usize>, dtype: DType, numbers: Numbers) -> Self {
        Self { shape, dtype, numbers: Rc::new(numbers), name: UNNAMED.into() }
    }

    /// A vector of integers.
    pub fn integers(values: Vec<Size>) -> Self {
        Self::new(vec![values.len()], DType::I64, Numbers::of_sizes(DType::I64, values))
    }

    /// One number, in every element of a shape.
    pub fn filled(shape: Vec<usize>, number: Number) -> Self {
        let scalars = std::iter::repeat_n(number.scalar, element_count(&shape));
        Self::new(shape, number.dtype, Numbers::of_scalars(number.dtype, scalars))
    }

    /// Whether it comes from a tensor of the file.
    pub fn is_named(&self) -> bool {
        &*self.name != UNNAMED
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn reshaped(self, shape: Vec<usize>) -> Self {
        Self { shape, ..self }
    }

    pub fn count(&self) -> usize {
        element_count(&self.shape)
    }

    /// An element, unless it depends on the run-time sizes.
    pub fn number(&self, position: usize) -> Option<Number> {
        let scalar = match &*self.numbers {
            Numbers::Fixed(Data::F32(numbers)) => f64::from(numbers[position]).into(),
            Numbers::Fixed(Data::F64(numbers)) => numbers[position].into(),
            Numbers::Fixed(Data::I64(numbers)) => numbers[position].into(),
            Numbers::Sizes(sizes) => Number::integer(sizes[position].fixed()?, self.dtype).scalar,
        };
        Some(Number { scalar, dtype: self.dtype })
    }

    /// An element, if it is whole.
    pub fn size(&self, position: usize) -> Option<Size> {
        match &*self.numbers {
            Numbers::Sizes(sizes) => Some(sizes[position].clone()),
            Numbers::Fixed(_) => Size::of_number(self.number(position)?),
        }
    }

    /// Every element, if all are whole.
    pub fn sizes(&self) -> Option<Vec<Size>> {
        (0..self.count()).map(|position| self.size(position)).collect()
    }

    pub fn needs_sizes(&self) -> bool {
        matches!(*self.numbers, Numbers::Sizes(_))
    }

    /// The number that every element is, if there is one.
    pub fn uniform(&self) -> Option<Number> {
        let first = (self.count() > 0).then(|| self.number(0))??;
        (1..self.count()).all(|position| self.number(position) == Some(first)).then_some(first)
    }

    pub fn layout(&self) -> Layout {
        Layout::dense(&Shape(self.shape.clone()))
    }

    /// Its elements as those of a shape that it broadcasts to.
    pub fn broadcast_layout(&self, shape: &[usize]) -> Layout {
        let missing = std::iter::repeat_n((1, 0), shape.len() - self.shape.len());
        let own = missing.chain(self.layout().dimensions).zip(shape);
        let dimensions =
            own.map(|((length, stride), &wanted)| (wanted, if length == 1 { 0 } else { stride }));
        Layout { start: 0, dimensions: dimensions.collect() }
    }
}
