//! Tensors that the model computes, as lists of rows.
//!
//! Each ONNX axis lies in list levels, in the row, or nowhere. So transposing, squeezing and expanding only relabel,
//! and an axis moves between the lists and the row only when an operator needs it on the other side.

mod fit;
mod frame;
mod ranges;
mod regroup;
mod rows;

pub(super) use frame::{Axis, Frame};
pub(super) use ranges::Windows;

use super::term::Term;
use super::value::Kind;

#[derive(Clone)]
pub(super) struct Data {
    /// Lists of tensors of any shape, each of which holds one row. A number repeats along every axis.
    pub term: Term,
    pub frame: Frame,
    pub kind: Kind,
}

impl Data {
    /// Lists of one element are seen through, so that an axis of length 1 can always broadcast.
    pub fn new(term: impl Into<Term>, frame: Frame, kind: Kind) -> Self {
        let data = Self { term: term.into(), frame, kind };
        let Some(&axis) = data.frame.list_axes().iter().find(|&&axis| data.frame.size(axis).is(1)) else {
            return data;
        };
        let frame = data.frame.without(axis, 1.into());
        // A failure is the trace's mistake, which the next check reports.
        Self::new(data.viewed(&frame).map_or(data.term, Term::from), frame, kind)
    }
}
