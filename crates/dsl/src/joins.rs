//! Tensors put together from parts, or with their elements moved or masked.

use wavefold_ir::{Op, Shape};

use crate::axes::{AXIS_REMEDY, Axes, Axis};
use crate::composite::{composite, demand};
use crate::constants::columns;
use crate::discrete::IntTensor;
use crate::limits::element_count;
use crate::operations::in_dtype;
use crate::tensor::{Tensor, apply};

impl Tensor {
    /// The rows of these tensors joined end to end.
    #[track_caller]
    pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
        apply(Op::Concat, &Vec::from_iter(parts))
    }

    /// These tensors joined along one dimension. They must agree in the others.
    #[track_caller]
    pub fn concat_along(axis: impl Axis, parts: impl IntoIterator<Item = Self>) -> Self {
        let parts = Vec::from_iter(parts);
        composite(|| {
            demand(!parts.is_empty(), "`concat_along` needs a tensor", &[], "give at least one")?;
            let (mut shape, axis) = (parts[0].dims()?, parts[0].axis("concat_along", axis)?);
            let (mut rows, mut length) = (Vec::new(), 0);
            for &part in &parts {
                let own = part.dims()?;
                let agrees =
                    own.len() == shape.len() && (0..own.len()).all(|at| at == axis || own[at] == shape[at]);
                let rule = format!("`concat_along` needs shapes that differ only in dimension {axis}");
                demand(agrees, &rule, &[parts[0], part], "`reshape` or `broadcast_to` them")?;
                length += own[axis];
                rows.push(part.reshape([&own[..axis], &[element_count(&own[axis..])]].concat()));
            }
            shape[axis] = length;
            Some(if rows.len() == 1 { parts[0] } else { Self::concat(rows).reshape(shape) })
        })
    }

    /// Tensors of one shape, along a new dimension that has this position in the result.
    #[track_caller]
    pub fn stack(axis: impl Axis, parts: impl IntoIterator<Item = Self>) -> Self {
        let parts = Vec::from_iter(parts);
        composite(|| {
            demand(!parts.is_empty(), "`stack` needs a tensor", &[], "give at least one")?;
            let shape = parts[0].dims()?;
            for &part in &parts {
                let remedy = "`reshape` or `broadcast_to` them";
                demand(part.dims()? == shape, "`stack` needs equal shapes", &[parts[0], part], remedy)?;
            }
            let axis = parts[0].axis_among("stack", axis, shape.len() + 1)?;
            Some(Self::concat_along(axis, parts.iter().map(|part| part.unsqueeze(axis))))
        })
    }

    /// The tensor with `before` copies of a scalar in front along one dimension, and `after` behind.
    #[track_caller]
    pub fn pad(self, axis: impl Axis, before: usize, after: usize, fill: impl Into<Self>) -> Self {
        let fill = fill.into();
        composite(|| {
            let (shape, axis) = (self.dims()?, self.axis("pad", axis)?);
            let margin = |length: usize| {
                let mut shape = shape.clone();
                shape[axis] = length;
                (length > 0).then(|| fill.filling(shape, self))
            };
            Some(Self::concat_along(axis, [margin(before), Some(self), margin(after)].into_iter().flatten()))
        })
    }

    /// This tensor, repeated to a shape and with the dtype of another. A constant stays one.
    pub(crate) fn filling(self, shape: Vec<usize>, like: Self) -> Self {
        match self.known() {
            Some(number) if self.shape().is_empty() => {
                let number = in_dtype(number, like.dtype());
                apply(Op::Constant(number, Shape(shape)), &[])
            }
            _ => self.coerced(like.dtype()).broadcast_to(shape),
        }
    }

    /// The elements in reverse order along some dimensions.
    #[track_caller]
    pub fn flip(self, axes: impl Axes) -> Self {
        let reversed = |rows: Self| {
            let width = rows.width();
            Some(if width == 1 { rows } else { rows.columns_at(rows.last_column() - columns(width)) })
        };
        composite(|| {
            self.axes("flip", &axes)?.into_iter().try_fold(self, |x, axis| x.along("flip", axis, reversed))
        })
    }

    /// The index of the last column.
    pub(crate) fn last_column(self) -> Self {
        Self(IntTensor::from(self.width() as i64 - 1).0)
    }

    /// Each element moved `by` indices up along one dimension, or down if that is negative. What leaves one end enters the
    /// other.
    #[track_caller]
    pub fn roll(self, axis: impl Axis, by: isize) -> Self {
        composite(|| {
            let axis = self.axis("roll", axis)?;
            let length = self.dims()?[axis];
            Some(match length - by.rem_euclid(length as isize) as usize {
                cut if cut == length => self,
                cut => Self::concat_along(axis, [self.narrow(axis, cut..length), self.narrow(axis, 0..cut)]),
            })
        })
    }

    /// Each matrix with zeros above a [`diagonal`](Self::diagonal).
    #[track_caller]
    pub fn tril(self, offset: isize) -> Self {
        composite(|| Some(self.diagonal_numbers("tril")?.greater(offset as i64).select(self.like(0.0), self)))
    }

    /// Each matrix with zeros below a [`diagonal`](Self::diagonal).
    #[track_caller]
    pub fn triu(self, offset: isize) -> Self {
        composite(|| Some(self.diagonal_numbers("triu")?.less(offset as i64).select(self.like(0.0), self)))
    }

    /// Each row as the diagonal of a matrix that is otherwise 0.
    #[track_caller]
    pub fn diag_embed(self) -> Self {
        composite(|| {
            let is_diagonal = columns(self.width()).unsqueeze(-1).equals(columns(self.width()));
            Some(is_diagonal.select(self.unsqueeze(-2), self.like(0.0)))
        })
    }

    /// Which diagonal each element of a matrix lies on.
    fn diagonal_numbers(self, operation: &str) -> Option<IntTensor> {
        let shape = self.dims()?;
        demand(shape.len() >= 2, &format!("`{operation}` needs a matrix"), &[self], AXIS_REMEDY)?;
        Some(IntTensor((columns(self.width()) - columns(shape[shape.len() - 2]).unsqueeze(-1)).0))
    }
}
