//! What loops read, carry and return: any fixed arrangement of tensors and lists.

use crate::recorder::{Handle, record, refuse};

/// A tensor or list, or a tuple, array, `Vec` or [`record!`](crate::record) of values.
///
/// Implement it only through `record!`.
pub trait Value: Sized {
    /// The same arrangement with each handle replaced, in a fixed order.
    #[doc(hidden)]
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self;
}

/// The handles in a value, in order.
pub(crate) fn handles(value: &impl Value) -> Vec<Handle> {
    let mut found = Vec::new();
    value.map_handles(&mut |handle| {
        found.push(handle);
        handle
    });
    found
}

/// A value arranged like `pattern`. Handles that run out, as after a mistake, are invalid ones.
pub(crate) fn arranged_like<T: Value>(pattern: &T, handles: Vec<Handle>) -> T {
    let mut handles = handles.into_iter();
    pattern.map_handles(&mut |_| handles.next().unwrap_or_default())
}

/// A value for a second use. `Value` does not ask for `Clone`.
pub(crate) fn copy<T: Value>(value: &T) -> T {
    value.map_handles(&mut |handle| handle)
}

/// The matching handles of two values, which `operation` needs to be arranged alike.
#[track_caller]
pub(crate) fn paired<T: Value>(operation: &str, a: &T, b: &T) -> Vec<(Handle, Handle)> {
    let (a, b) = (handles(a), handles(b));
    if a.len() != b.len() {
        let problem =
            format!("`{operation}` needs values of one type, but got {} parts and {}", a.len(), b.len());
        record(|_| refuse::<()>(problem, "give both as many parts"));
    }
    a.into_iter().zip(b).collect()
}

/// How many lists lie around the tensors of a handle. It is 0 once the trace has failed.
#[track_caller]
pub(crate) fn levels(handle: Handle) -> usize {
    record(|recorder| Ok(recorder.ty(handle)?.lists.len())).unwrap_or(0)
}

impl<T: Value, const N: usize> Value for [T; N] {
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
        self.each_ref().map(|item| item.map_handles(replace))
    }
}

impl<T: Value> Value for Vec<T> {
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
        self.iter().map(|item| item.map_handles(replace)).collect()
    }
}

impl Value for () {
    fn map_handles(&self, _: &mut dyn FnMut(Handle) -> Handle) -> Self {}
}

macro_rules! tuple_values {
    ($(($($field:tt $ty:ident),+))+) => {$(
        impl<$($ty: Value),+> Value for ($($ty,)+) {
            fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
                ($(self.$field.map_handles(replace),)+)
            }
        }
    )+};
}

tuple_values! {
    (0 A) (0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E) (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}

/// Declares a `Copy` struct of values that loops can read, carry and return.
///
/// ```
/// # use wavefold_dsl as wavefold;
/// use wavefold::{Tensor, record};
///
/// record! { struct Cell { w: Tensor, u: Tensor, b: Tensor } }
/// ```
#[macro_export]
macro_rules! record {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $ty:ty),+ $(,)?
        }
    )+) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $ty,)+
        }

        impl $crate::Value for $name {
            fn map_handles(&self, replace: &mut dyn FnMut($crate::Handle) -> $crate::Handle) -> Self {
                Self { $($field: $crate::Value::map_handles(&self.$field, replace),)+ }
            }
        }
    )+};
}

/// A value that one array holds: a [`Tensor`](crate::Tensor), [`IntTensor`](crate::IntTensor) or
/// [`BoolTensor`](crate::BoolTensor), a `List<Tensor>`, a `List<List<Tensor>>` and so on.
/// Each list level takes one leading dimension of the array.
pub trait Dense: Value + Copy + sealed::OneHandle {}

pub(crate) mod sealed {
    use super::{Dense, Handle};

    pub trait OneHandle {
        const LEVELS: usize;
        /// That of its numbers, unless another is asked for.
        const DTYPE: wavefold_ir::DType;
        /// The tensors inside all the lists.
        type Leaf: Dense;
        fn from_handle(handle: Handle) -> Self;
    }
}

/// Makes a struct around one tensor's handle a [`Dense`] value.
macro_rules! tensor_value {
    ($name:ident, $dtype:ident) => {
        impl $crate::value::Dense for $name {}

        impl $crate::value::Value for $name {
            fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
                Self(replace(self.0))
            }
        }

        impl $crate::value::sealed::OneHandle for $name {
            const LEVELS: usize = 0;
            const DTYPE: wavefold_ir::DType = wavefold_ir::DType::$dtype;
            type Leaf = Self;
            fn from_handle(handle: Handle) -> Self {
                Self(handle)
            }
        }
    };
}

pub(crate) use tensor_value;
