//! Picks the elements of tensors that are known at import.

use std::rc::Rc;

use wavefold_dsl::element_count;
use wavefold_dsl::raw::Outcome;
use wavefold_ir::Layout;

use crate::context::Context;
use crate::known::{Known, Numbers};
use crate::limits::SIZE_COST;

impl Context<'_> {
    /// A tensor whose element `i` is element `from(i).1` of part `from(i).0`. The parts have one dtype.
    pub fn picked(
        &self,
        parts: &[&Known],
        shape: Vec<usize>,
        from: impl Fn(usize) -> (usize, usize),
    ) -> Outcome<Known> {
        let (count, places) = (element_count(&shape), 0..element_count(&shape));
        let (dtype, places) = (parts[0].dtype, places.map(from));
        let numbers = if parts.iter().any(|part| part.needs_sizes()) {
            self.spend(count.saturating_mul(SIZE_COST))?;
            let sizes: Option<_> = places.map(|(part, position)| parts[part].size(position)).collect();
            Numbers::of_sizes(dtype, sizes.ok_or("fractions and sizes cannot be joined in one constant")?)
        } else {
            self.spend(count.saturating_mul(dtype.words()))?;
            let numbers = places.filter_map(|(part, position)| parts[part].number(position));
            Numbers::of_scalars(dtype, numbers.map(|number| number.scalar))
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
