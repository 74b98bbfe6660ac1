//! Tensors whose elements are known at import: weights, and the results of arithmetic on shapes.

use std::rc::Rc;

use wavefold_dsl::element_count;
use wavefold_ir::{Layout, Shape};

use crate::kind::Kind;
use crate::size::Size;

pub(crate) const UNNAMED: &str = "constant";

/// Elements in row-major order.
pub(crate) enum Numbers {
    Floats(Vec<f32>),
    /// A cast keeps these as they are, so their tensor may be of any kind.
    Integers(Vec<Size>),
}

#[derive(Clone)]
pub(crate) struct Known {
    pub shape: Vec<usize>,
    pub kind: Kind,
    pub numbers: Rc<Numbers>,
    /// That of the constant that it comes from, for the weight that it may become.
    pub name: Rc<str>,
}

impl FromIterator<f32> for Numbers {
    fn from_iter<I: IntoIterator<Item = f32>>(numbers: I) -> Self {
        Self::Floats(Vec::from_iter(numbers))
    }
}

impl FromIterator<Size> for Numbers {
    fn from_iter<I: IntoIterator<Item = Size>>(numbers: I) -> Self {
        Self::Integers(Vec::from_iter(numbers))
    }
}

impl Known {
    pub fn new(shape: Vec<usize>, kind: Kind, numbers: Numbers) -> Self {
        Self { shape, kind, numbers: Rc::new(numbers), name: UNNAMED.into() }
    }

    /// A vector of integers.
    pub fn integers(values: Vec<Size>) -> Self {
        Self::new(vec![values.len()], Kind::Integer, Numbers::Integers(values))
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

    pub fn as_integers(&self) -> Option<&[Size]> {
        if let Numbers::Integers(values) = &*self.numbers { Some(values) } else { None }
    }

    /// An element, unless it depends on the run-time sizes.
    pub fn number(&self, position: usize) -> Option<f64> {
        match &*self.numbers {
            Numbers::Floats(values) => Some(values[position].into()),
            Numbers::Integers(values) => values[position].fixed().map(|value| value as f64),
        }
    }

    pub fn needs_sizes(&self) -> bool {
        self.as_integers().is_some_and(|values| values.iter().any(|value| value.fixed().is_none()))
    }

    /// The number that every element is, if there is one.
    pub fn uniform(&self) -> Option<f64> {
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
