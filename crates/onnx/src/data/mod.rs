//! Tensors that the model computes, as lists of rows.
//!
//! Each ONNX axis lies in list levels, in the row, or nowhere. So transposing, squeezing and expanding only relabel,
//! and an axis moves between the lists and the row only when an operator needs it on the other side.

mod frame;
mod rows;

pub(crate) use frame::{Axis, Frame};
pub(crate) use rows::MOST_PIECES;

use wavefold_dsl::Tensor;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::{Affine, DType};

use crate::term::Term;

#[derive(Clone)]
pub(crate) struct Data {
    /// Lists of tensors of any shape, each of which holds one row. A number repeats along every axis.
    pub term: Term,
    pub frame: Frame,
    /// That of the graph. The term is computed as it is, but may be an `F32` for a half or a boolean, or the reverse.
    pub dtype: DType,
}

impl Data {
    /// Lists of one element are seen through, so that an axis of length 1 can always broadcast.
    pub fn new(term: impl Into<Term>, frame: Frame, dtype: DType) -> Self {
        let term = term.into();
        let data =
            Self { term: if term.number().is_some() { term.computed_as(dtype) } else { term }, frame, dtype };
        let Some(&axis) = data.frame.list_axes().iter().find(|&&axis| data.frame.size(axis).is(1)) else {
            return data;
        };
        let frame = data.frame.without(axis, 1.into());
        // A failure is the trace's mistake, which the next check reports.
        Self::new(data.viewed(&frame).map_or(data.term, Term::from), frame, dtype)
    }

    /// Its rows under the lists of another frame, which has lists wherever this one does.
    pub fn viewed(&self, frame: &Frame) -> Outcome<Tensor> {
        let mut index = vec![Affine::default(); self.frame.lists.len()];
        for axis in self.frame.list_axes() {
            if self.frame.factors(axis) == frame.factors(axis) {
                let pairs = self.frame.levels(axis).iter().zip(frame.levels(axis));
                pairs.for_each(|(&own, &other)| index[own] = Affine::axis(other));
            } else {
                self.frame.spread(axis, frame.index(axis)?, &mut index);
            }
        }
        raw::reindex(self.term.tensor(), frame.lists.clone(), index)
    }
}
