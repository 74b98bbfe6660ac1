//! What loops read, carry and return: any fixed arrangement of tensors and lists.

use super::recorder::{record, refuse};
use super::{BoolTensor, Handle, IntTensor, List, Tensor};

/// A tensor or list, or a tuple, array, `Vec` or [`record!`](crate::record) of values.
///
/// Implement it only through `record!`.
pub trait Value: Sized {
    /// The same arrangement with each handle replaced, in a fixed order.
    #[doc(hidden)]
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self;
}

/// The handles in a value, in order.
pub(super) fn handles(value: &impl Value) -> Vec<Handle> {
    let mut found = Vec::new();
    value.map_handles(&mut |handle| {
        found.push(handle);
        handle
    });
    found
}

/// A value arranged like `pattern`. Handles that run out, as after a mistake, are invalid ones.
pub(super) fn arranged_like<T: Value>(pattern: &T, handles: Vec<Handle>) -> T {
    let mut handles = handles.into_iter();
    pattern.map_handles(&mut |_| handles.next().unwrap_or_default())
}

/// A value for a second use. `Value` does not ask for `Clone`.
pub(super) fn copy<T: Value>(value: &T) -> T {
    value.map_handles(&mut |handle| handle)
}

/// The matching handles of two values, which `operation` needs to be arranged alike.
#[track_caller]
pub(super) fn paired<T: Value>(operation: &str, a: &T, b: &T) -> Vec<(Handle, Handle)> {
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
pub(super) fn levels(handle: Handle) -> usize {
    record(|recorder| Ok(recorder.ty(handle)?.lists.len())).unwrap_or(0)
}

/// Applies `body` inside all the lists of some handles, which must have the same lists.
#[track_caller]
pub(super) fn at_leaves(lists: Vec<Handle>, body: Box<dyn FnOnce(Vec<Tensor>) -> Tensor + '_>) -> Handle {
    let is_list = levels(lists[0]) > 0;
    let tensors = lists.into_iter().map(Tensor);
    match is_list {
        true => List::zip_all(tensors.map(List)).map(|inner| Tensor(at_leaves(handles(&inner), body))).0.0,
        false => body(tensors.collect()).0,
    }
}

impl<T: Value> Value for List<T> {
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
        Self(self.0.map_handles(replace))
    }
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
            fn map_handles(&self, replace: &mut dyn FnMut($crate::internal::Handle) -> $crate::internal::Handle) -> Self {
                Self { $($field: $crate::Value::map_handles(&self.$field, replace),)+ }
            }
        }
    )+};
}

/// A value that one array holds: a [`Tensor`], [`IntTensor`] or [`BoolTensor`], a `List<Tensor>`, a `List<List<Tensor>>` and so on.
/// Each list level takes one leading dimension of the array.
pub trait Dense: Value + Copy + sealed::OneHandle {}

impl<T: Dense> Dense for List<T> {}

pub(super) mod sealed {
    use super::{BoolTensor, Dense, Handle, IntTensor, List, Tensor, Value};

    pub trait OneHandle {
        const LEVELS: usize;
        /// The tensors inside all the lists.
        type Leaf: Dense;
        fn from_handle(handle: Handle) -> Self;
    }

    macro_rules! tensors {
        ($($name:ident),+) => {$(
            impl Dense for $name {}

            impl Value for $name {
                fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
                    Self(replace(self.0))
                }
            }

            impl OneHandle for $name {
                const LEVELS: usize = 0;
                type Leaf = Self;
                fn from_handle(handle: Handle) -> Self {
                    Self(handle)
                }
            }
        )+};
    }

    tensors!(Tensor, IntTensor, BoolTensor);

    impl<T: Dense> OneHandle for List<T> {
        const LEVELS: usize = T::LEVELS + 1;
        type Leaf = T::Leaf;
        fn from_handle(handle: Handle) -> Self {
            Self(T::from_handle(handle))
        }
    }
}
