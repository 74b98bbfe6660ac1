//! Tensors with the same elements in another arrangement.

use std::ops::Range;

use wavefold_ir::{Layout, Op, Shape};

use crate::limits::element_count;
use crate::operations::{rearrange, repeating};
use crate::recorder::{record, refuse};
use crate::tensor::{Tensor, apply};

impl Tensor {
    /// The dimensions, outermost first. There are none for a scalar, and for any tensor once the trace has failed.
    #[track_caller]
    pub fn shape(self) -> Vec<usize> {
        record(|recorder| Ok(recorder.ty(self.0)?.shape.0.clone())).unwrap_or_default()
    }

    /// The rows of these tensors joined end to end.
    #[track_caller]
    pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
        apply(Op::Concat, &Vec::from_iter(parts))
    }

    /// The same elements, in row-major order, in another shape.
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Vec<usize>>) -> Self {
        let shape = Shape(shape.into());
        self.rearranged(&format!("`reshape` to {shape} needs as many elements"), |old| {
            (element_count(&shape.0) == old.elements()).then(|| Layout::dense(&shape))
        })
    }

    /// Swaps two dimensions, counted from the outermost.
    #[track_caller]
    pub fn transpose(self, a: usize, b: usize) -> Self {
        self.rearranged(&format!("`transpose` needs dimensions {a} and {b}"), |old| {
            let mut layout = Layout::dense(old);
            (a.max(b) < old.0.len()).then(|| layout.dimensions.swap(a, b))?;
            Some(layout)
        })
    }

    /// Some consecutive indices along one dimension, counted from the outermost.
    #[track_caller]
    pub fn narrow(self, dimension: usize, kept: Range<usize>) -> Self {
        self.rearranged(&format!("`narrow` needs the indices {kept:?} in dimension {dimension}"), |old| {
            (!kept.is_empty() && kept.end <= *old.0.get(dimension)?)
                .then(|| Layout::dense(old).narrowed(dimension, kept))
        })
    }

    /// Repeats the tensor along each dimension of `shape` that it lacks or has as 1.
    #[track_caller]
    pub fn broadcast_to(self, shape: impl Into<Vec<usize>>) -> Self {
        let shape = Shape(shape.into());
        self.rearranged(&format!("`broadcast_to` {shape} needs dimensions that are 1 or end alike"), |old| {
            repeating(old, &shape)
        })
    }

    #[track_caller]
    fn rearranged(self, rule: &str, layout: impl FnOnce(&Shape) -> Option<Layout>) -> Self {
        let result = record(|recorder| {
            let value = recorder.resolve(self.0)?;
            let shape = &recorder.program.ty(value).shape;
            let result = match layout(shape) {
                Some(layout) => rearrange(recorder, value, layout)?,
                None => {
                    let problem = format!("{rule}, but got {}", recorder.show(&[value]));
                    return refuse(problem, "`shape` gives a tensor's dimensions; its lists do not count");
                }
            };
            Ok(recorder.handle(result))
        });
        Self(result.unwrap_or_default())
    }
}
