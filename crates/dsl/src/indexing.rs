//! Reads and writes at indices that the model computes. A call fails if one is out of range.

use wavefold_ir::{DType, Op, Reduction};

use crate::axes::Axis;
use crate::composite::{composite, demand};
use crate::constants::{columns, fast_columns};
use crate::discrete::{BoolTensor, IntTensor};
use crate::limits::element_count;
use crate::tensor::{Tensor, apply};

/// The rows of a scatter's arguments, all with the same leading dimensions. An index of -1 writes nothing.
struct Writes {
    target: Tensor,
    index: Tensor,
    source: Tensor,
}

impl Writes {
    fn scattered(&self, how: Reduction, values: Tensor) -> Tensor {
        apply(Op::Scatter { how, width: self.target.width() }, &[values, self.index])
    }

    /// The largest of each element of the target and those that are written to it.
    fn largest(self) -> Tensor {
        let own = columns(self.target.width()).broadcast_to(self.target.shape());
        let values = Tensor::concat([self.target, self.source]);
        Self { index: Tensor::concat([own, self.index]), ..self }.scattered(Reduction::Max, values)
    }
}

impl Tensor {
    /// For each element of `index`, the one at the same place here, but at that index along one dimension. Both have one
    /// rank, and `index` is no longer in any other dimension.
    #[track_caller]
    pub fn gather(self, axis: impl Axis, index: IntTensor) -> Self {
        composite(|| {
            let (source, index, shape) = (self.as_rows(), Self(index.0).as_rows(), Self(index.0).dims()?);
            let axis = source.axis("gather", axis)?;
            source.require_room("gather", axis, index)?;
            let rows = source.cut_to(&index.dims()?, Some(axis)).move_axis(axis, -1);
            let picked = rows.columns_at(index.checked_below(rows.width())?.move_axis(axis, -1));
            Some(picked.move_axis(-1, axis).reshape(shape))
        })
    }

    /// The slices at some indices along one dimension. The dimensions of `index` take its place.
    #[track_caller]
    pub fn index_select(self, axis: impl Axis, index: IntTensor) -> Self {
        composite(|| {
            let (shape, axis) = (self.dims()?, self.axis("index_select", axis)?);
            let (outer, inner) = (&shape[..axis], &shape[axis + 1..]);
            let (index, size) = (Self(index.0).checked_below(shape[axis])?, element_count(inner));
            let starts = || Self((IntTensor(index.0) * size as i64).0).flatten().unsqueeze(-1);
            let places = if size == 1 { index } else { starts() + columns(size) };
            let rows = self.reshape([outer, &[shape[axis] * size]].concat());
            Some(rows.columns_at(places.flatten()).reshape([outer, &index.dims()?, inner].concat()))
        })
    }

    /// The tensor with each element of `source` written where [`gather`](Self::gather) would read it. Of several for one
    /// place, the last wins. `source` may also be a scalar.
    #[track_caller]
    pub fn scatter(self, axis: impl Axis, index: IntTensor, source: impl Into<Self>) -> Self {
        self.written("scatter", axis, index, source.into(), |writes| {
            let writers = fast_columns(writes.index.width()).broadcast_to(writes.index.shape());
            let last = writes.scattered(Reduction::Max, writers);
            last.less(last.like(0.0))
                .select(writes.target, writes.source.columns_at(last.converted(DType::I64)))
        })
    }

    /// As [`scatter`](Self::scatter), but it adds every element to its place.
    #[track_caller]
    pub fn scatter_add(self, axis: impl Axis, index: IntTensor, source: impl Into<Self>) -> Self {
        let add = |writes: Writes| writes.target + writes.scattered(Reduction::Sum, writes.source);
        self.written("scatter_add", axis, index, source.into(), add)
    }

    /// As [`scatter`](Self::scatter), but each place gets the largest of its own element and those for it.
    #[track_caller]
    pub fn scatter_max(self, axis: impl Axis, index: IntTensor, source: impl Into<Self>) -> Self {
        self.written("scatter_max", axis, index, source.into(), Writes::largest)
    }

    /// The same with the least.
    #[track_caller]
    pub fn scatter_min(self, axis: impl Axis, index: IntTensor, source: impl Into<Self>) -> Self {
        self.written("scatter_min", axis, index, source.into(), |Writes { target, index, source }| {
            let reversed = Writes { target: target.order_reversed(), index, source: source.order_reversed() };
            reversed.largest().coerced(target.dtype()).order_reversed()
        })
    }

    #[track_caller]
    fn written(
        self,
        operation: &str,
        axis: impl Axis,
        index: IntTensor,
        source: Self,
        write: impl FnOnce(Writes) -> Self,
    ) -> Self {
        composite(|| {
            let (target, index) = (self.as_rows(), Self(index.0).as_rows());
            let (axis, shape, wanted) = (target.axis(operation, axis)?, target.dims()?, index.dims()?);
            target.require_room(operation, axis, index)?;
            let given = source.dims()?;
            let covers =
                given.len() == wanted.len() && given.iter().zip(&wanted).all(|(has, needs)| has >= needs);
            let rule = format!("`{operation}` needs an element for each index");
            demand(
                given.is_empty() || covers,
                &rule,
                &[source, index],
                "`broadcast_to` the shape of the index",
            )?;
            let mut source =
                if covers { source.cut_to(&wanted, None) } else { source }.filling(wanted.clone(), self);
            let mut index = index.checked_below(shape[axis])?;
            for other in (0..shape.len()).filter(|&other| other != axis) {
                let missing = shape[other] - wanted[other];
                index = index.pad(other, 0, missing, index.like(-1.0));
                source = source.pad(other, 0, missing, source.like(0.0));
            }
            let [target, index, source] = [target, index, source].map(|part| part.move_axis(axis, -1));
            let result = write(Writes { target, index, source }).coerced(self.dtype());
            Some(result.move_axis(-1, axis).reshape(self.dims()?))
        })
    }

    /// The columns of each row that some `I64`s name, or 0 where there is none.
    pub(crate) fn columns_at(self, index: Self) -> Self {
        apply(Op::Gather, &[self, index])
    }

    /// A scalar as a row of one, and any other tensor as it is.
    fn as_rows(self) -> Self {
        if self.shape().is_empty() { self.reshape([1]) } else { self }
    }

    fn require_room(self, operation: &str, axis: usize, index: Self) -> Option<()> {
        let (own, wanted) = (self.dims()?, index.dims()?);
        let fits = own.len() == wanted.len() && (0..own.len()).all(|at| at == axis || wanted[at] <= own[at]);
        let rule = format!(
            "`{operation}` needs an index of the same rank, which is longer only in dimension {axis}"
        );
        demand(fits, &rule, &[self, index], "`unsqueeze` and `broadcast_to` the index, or use `index_select`")
    }

    /// The start of each dimension, but for one that is `spared`.
    fn cut_to(self, shape: &[usize], spared: Option<usize>) -> Self {
        (0..shape.len())
            .filter(|&axis| Some(axis) != spared)
            .fold(self, |x, axis| x.narrow(axis, 0..shape[axis]))
    }

    /// These indices as `I64`s. A call fails unless they are from 0 to below `length`.
    fn checked_below(self, length: usize) -> Option<Self> {
        demand(self.dtype().is_integer(), "an index must hold integers", &[self], "use `to_int`")?;
        let index = self.to_int();
        (index.greater(-1) & index.less(length as i64))
            .assert(&format!("an index is out of range: it must be at least 0 and below {length}"));
        Some(Self(index.0))
    }
}

impl IntTensor {
    /// A row that is true only in the column that this integer names, if there is one.
    #[track_caller]
    pub fn one_hot(self, width: usize) -> BoolTensor {
        // An integer that `F32` has to round stays beyond the last column.
        let columns = fast_columns(width);
        columns.equals(Tensor(self.0).converted(columns.dtype()))
    }
}
