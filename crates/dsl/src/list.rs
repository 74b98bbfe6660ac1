//! Lists, and how they are zipped together.

use crate::recorder::{Handle, record, refuse};
use crate::tensor::Tensor;
use crate::value::sealed::OneHandle;
use crate::value::{Dense, Value, handles};

/// A list in the model being traced, whose elements all have one type. Its length may be a run-time size.
// A struct of lists: the field is arranged like one element, but each handle in it names a whole list.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct List<T>(pub(crate) T);

impl<T: Value> Value for List<T> {
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
        Self(self.0.map_handles(replace))
    }
}

impl<T: Dense> Dense for List<T> {}

impl<T: Dense> OneHandle for List<T> {
    const LEVELS: usize = T::LEVELS + 1;
    const DTYPE: wavefold_ir::DType = T::DTYPE;
    type Leaf = T::Leaf;
    fn from_handle(handle: Handle) -> Self {
        Self(T::from_handle(handle))
    }
}

impl<T: Value> List<T> {
    /// The list of pairs from two lists of the same length.
    #[track_caller]
    pub fn zip<U: Value>(self, other: List<U>) -> List<(T, U)> {
        zipped((self.0, other.0))
    }

    /// The shape of the first tensor in an element.
    #[doc(hidden)]
    pub fn tensor_shape(&self) -> Vec<usize> {
        Tensor(handles(self)[0]).shape()
    }
}

impl<A: Value, B: Value> List<(A, B)> {
    /// The two lists that [`zip`](Self::zip) would make this one from.
    pub fn unzip(self) -> (List<A>, List<B>) {
        let (left, right) = self.0;
        (List(left), List(right))
    }
}

impl<T: Value> List<Vec<T>> {
    /// Like [`zip`](Self::zip), for any number of lists of one Rust type.
    #[track_caller]
    pub fn zip_all(lists: impl IntoIterator<Item = List<T>>) -> Self {
        zipped(lists.into_iter().map(|list| list.0).collect())
    }

    /// The lists that [`zip_all`](Self::zip_all) would make this one from.
    pub fn unzip_all(self) -> Vec<List<T>> {
        self.0.into_iter().map(List).collect()
    }
}

/// The list whose fields are these lists, which must have one length.
#[track_caller]
fn zipped<T: Value>(fields: T) -> List<T> {
    let lists = handles(&fields);
    record(|recorder| {
        let lists = recorder.resolve_all(&lists)?;
        let length = |list| recorder.program.ty(list).lists[0];
        match lists.windows(2).find(|pair| length(pair[0]) != length(pair[1])) {
            None => Ok(()),
            Some(pair) => refuse(
                format!("`zip` needs lists of the same length, but got {}", recorder.show(pair)),
                "declare both with the same size, or `transpose` one if its levels are in the other order",
            ),
        }
    });
    List(fields)
}
