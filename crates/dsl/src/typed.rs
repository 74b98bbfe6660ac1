//! The operations of [`Tensor`] that also make sense on integers and booleans, under those types.

use std::ops::Range;

use wavefold_ir::DType;

use crate::axes::{Axes, Axis};
use crate::discrete::{BoolTensor, IntTensor};
use crate::tensor::Tensor;

/// Methods whose arguments after `;` are of the same type as `self`, and whose result is wrapped if it says `=>`.
macro_rules! delegate {
    ($(
        $method:ident($($arg:ident: $ty:ty),* $(; $($peer:ident),+)?) $(=> $wrapper:ident)? $(-> $plain:ty)?;
    )+) => {$(
        #[doc = concat!("As [`Tensor::", stringify!($method), "`].")]
        #[track_caller]
        pub fn $method(self, $($arg: $ty,)* $($($peer: impl Into<Self>),+)?) -> $($wrapper)? $($plain)? {
            let result = Tensor(self.0).$method($($arg,)* $($(Tensor($peer.into().0)),+)?);
            $(let result = $wrapper(result.0);)?
            result
        }
    )+};
}

macro_rules! on_any_dtype {
    ($($name:ident),+) => {$(
        impl $name {
            delegate! {
                shape() -> Vec<usize>;
                width() -> usize;
                dtype() -> DType;
                named(name: &str) => Self;
                zeros_like() => Self;
                reshape(shape: impl Into<Vec<usize>>) => Self;
                flatten() => Self;
                broadcast_to(shape: impl Into<Vec<usize>>) => Self;
                transpose(a: impl Axis, b: impl Axis) => Self;
                t() => Self;
                permute(order: impl Axes) => Self;
                move_axis(from: impl Axis, to: impl Axis) => Self;
                unsqueeze(axis: impl Axis) => Self;
                squeeze(axis: impl Axis) => Self;
                at(axis: impl Axis, index: impl Axis) => Self;
                slice(columns: Range<usize>) => Self;
                narrow(axis: impl Axis, kept: Range<usize>) => Self;
                step_by(axis: impl Axis, step: usize) => Self;
                unfold(axis: impl Axis, size: usize, step: usize) => Self;
                diagonal(offset: isize) => Self;
                diag_embed() => Self;
                tril(offset: isize) => Self;
                triu(offset: isize) => Self;
                flip(axes: impl Axes) => Self;
                roll(axis: impl Axis, by: isize) => Self;
                pad(axis: impl Axis, before: usize, after: usize; fill) => Self;
                gather(axis: impl Axis, index: IntTensor) => Self;
                index_select(axis: impl Axis, index: IntTensor) => Self;
                scatter(axis: impl Axis, index: IntTensor; source) => Self;
                sum(axes: impl Axes) => IntTensor;
                cumsum(axis: impl Axis) => IntTensor;
                any(axes: impl Axes) -> BoolTensor;
                all(axes: impl Axes) -> BoolTensor;
                argmax() -> IntTensor;
                argmin() -> IntTensor;
                argmax_along(axes: impl Axes) -> IntTensor;
                argmin_along(axes: impl Axes) -> IntTensor;
            }

            /// As [`Tensor::concat`].
            #[track_caller]
            pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
                Self(Tensor::concat(parts.into_iter().map(|part| Tensor(part.0))).0)
            }

            /// As [`Tensor::concat_along`].
            #[track_caller]
            pub fn concat_along(axis: impl Axis, parts: impl IntoIterator<Item = Self>) -> Self {
                Self(Tensor::concat_along(axis, parts.into_iter().map(|part| Tensor(part.0))).0)
            }

            /// As [`Tensor::stack`].
            #[track_caller]
            pub fn stack(axis: impl Axis, parts: impl IntoIterator<Item = Self>) -> Self {
                Self(Tensor::stack(axis, parts.into_iter().map(|part| Tensor(part.0))).0)
            }
        }
    )+};
}

on_any_dtype!(IntTensor, BoolTensor);

impl IntTensor {
    delegate! {
        abs() => Self;
        sign() => Self;
        max(; other) => Self;
        min(; other) => Self;
        clamp(; low, high) => Self;
        pow(; exponent) => Self;
        div_floor(; divisor) => Self;
        remainder(; divisor) => Self;
        matmul(; matrix) => Self;
        batch_matmul(; other) => Self;
        prod(axes: impl Axes) => Self;
        amax(axes: impl Axes) => Self;
        amin(axes: impl Axes) => Self;
        cumprod(axis: impl Axis) => Self;
        cummax(axis: impl Axis) => Self;
        cummin(axis: impl Axis) => Self;
        sort(axis: impl Axis) => Self;
        sort_descending(axis: impl Axis) => Self;
        argsort(axis: impl Axis) -> Self;
        argsort_descending(axis: impl Axis) -> Self;
        scatter_add(axis: impl Axis, index: IntTensor; source) => Self;
        scatter_max(axis: impl Axis, index: IntTensor; source) => Self;
        scatter_min(axis: impl Axis, index: IntTensor; source) => Self;
    }

    /// As [`Tensor::top_k`].
    #[track_caller]
    pub fn top_k(self, axis: impl Axis, count: usize) -> (Self, Self) {
        let (values, indices) = Tensor(self.0).top_k(axis, count);
        (Self(values.0), indices)
    }

    /// As [`Tensor::einsum`].
    #[track_caller]
    pub fn einsum(equation: &str, operands: impl IntoIterator<Item = Self>) -> Self {
        Self(Tensor::einsum(equation, operands.into_iter().map(|operand| Tensor(operand.0))).0)
    }
}
