//! Tensors whose elements are known at import: weights, and the results of arithmetic on shapes.

use std::rc::Rc;

use wavefold_ir::{Layout, Shape};

use super::Outcome;
use super::context::Context;
use super::limits::INTEGER_COST;
use super::size::Size;
use super::value::Kind;
use crate::array::element_count;

pub(super) const UNNAMED: &str = "constant";

/// Elements in row-major order.
pub(super) enum Numbers {
    Floats(Vec<f32>),
    /// A cast keeps these as they are, so their tensor may be of any kind.
    Integers(Vec<Size>),
}

#[derive(Clone)]
pub(super) struct Known {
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

impl Context<'_> {
    /// A tensor whose element `i` is element `from(i).1` of part `from(i).0`. The parts hold numbers of one sort.
    pub fn picked(
        &self,
        parts: &[&Known],
        shape: Vec<usize>,
        from: impl Fn(usize) -> (usize, usize),
    ) -> Outcome<Known> {
        let (count, places) = (element_count(&shape), 0..element_count(&shape));
        let numbers = match parts.iter().map(|part| part.as_integers()).collect::<Option<Vec<_>>>() {
            Some(parts) => {
                self.spend(count.saturating_mul(INTEGER_COST))?;
                places.map(from).map(|(part, position)| parts[part][position].clone()).collect()
            }
            None => {
                self.spend(count)?;
                let number =
                    |(part, position): (usize, usize)| parts[part].number(position).map(|x| x as f32);
                let numbers: Option<_> = places.map(from).map(number).collect();
                numbers.ok_or("floats and sizes cannot be joined in one constant")?
            }
        };
        let name = parts.iter().find(|part| part.is_named()).unwrap_or(&parts[0]).name.clone();
        Ok(Known { shape, numbers: Rc::new(numbers), name, ..parts[0].clone() })
    }

    /// The elements that a layout names.
    pub fn rearranged(&self, known: &Known, layout: &Layout) -> Outcome<Known> {
        let shape = layout.shape().0;
        let dense = Layout::dense(&layout.shape()).dimensions;
        let stays = layout.dimensions.iter().zip(&dense).all(|(own, dense)| own.0 == 1 || own == dense);
        if stays && layout.start == 0 && element_count(&shape) == known.count() {
            return Ok(known.clone().reshaped(shape));
        }
        // Weights that a graph uses at many nodes stay one weight.
        let key = (Rc::as_ptr(&known.numbers), layout.clone());
        if let Some((_, numbers)) = self.rearrangements.borrow().get(&key) {
            return Ok(Known { shape, numbers: numbers.clone(), ..known.clone() });
        }
        let result = self.picked(&[known], shape, |index| (0, layout.position(index)))?;
        self.rearrangements.borrow_mut().insert(key, (known.numbers.clone(), result.numbers.clone()));
        Ok(result)
    }

    /// The elements at these indices along one axis, whose place `dimensions` take in the shape.
    pub fn taken(
        &self,
        known: &Known,
        axis: usize,
        dimensions: &[usize],
        index: impl Fn(usize) -> usize,
    ) -> Outcome<Known> {
        let (inner, count) = (element_count(&known.shape[axis + 1..]), element_count(dimensions));
        let shape = [&known.shape[..axis], dimensions, &known.shape[axis + 1..]].concat();
        self.picked(&[known], shape, |at| {
            let (outer, along) = (at / inner / count, at / inner % count);
            (0, (outer * known.shape[axis] + index(along)) * inner + at % inner)
        })
    }
}
