//! Elements in order of size. NaN counts as the largest, and equal elements keep their order.

use wavefold_ir::Op;

use crate::axes::Axis;
use crate::composite::{at_callers_line, composite, demand};
use crate::discrete::{BoolTensor, IntTensor};
use crate::tensor::{Tensor, apply};

/// So many of the largest elements are found one by one, which is faster than a sort.
const MOST_PICKED: usize = 8;

impl Tensor {
    /// The indices along one dimension, from that of the least element to that of the largest.
    #[track_caller]
    pub fn argsort(self, axis: impl Axis) -> IntTensor {
        IntTensor(composite(|| self.along("argsort", axis, |rows| Some(rows.ascending()))).0)
    }

    /// The same from the largest element to the least.
    #[track_caller]
    pub fn argsort_descending(self, axis: impl Axis) -> IntTensor {
        IntTensor(composite(|| self.along("argsort_descending", axis, |rows| Some(rows.descending()))).0)
    }

    /// The elements along one dimension, from the least to the largest.
    #[track_caller]
    pub fn sort(self, axis: impl Axis) -> Self {
        composite(|| self.along("sort", axis, |rows| Some(rows.columns_at(rows.ascending()))))
    }

    /// The same from the largest to the least.
    #[track_caller]
    pub fn sort_descending(self, axis: impl Axis) -> Self {
        composite(|| self.along("sort_descending", axis, |rows| Some(rows.columns_at(rows.descending()))))
    }

    /// The `count` largest elements along one dimension, from the largest down, and their indices.
    #[track_caller]
    pub fn top_k(self, axis: impl Axis, count: usize) -> (Self, IntTensor) {
        let found = at_callers_line(|| {
            let rows = self.move_axis(self.axis("top_k", axis)?, -1);
            let rule = format!("`top_k` needs a count from 1 to the length of its dimension, not {count}");
            demand((1..=rows.width()).contains(&count), &rule, &[self], "ask for fewer")?;
            let columns =
                if count <= MOST_PICKED { rows.picked(count) } else { rows.descending().slice(0..count) };
            Some([rows.columns_at(columns), columns].map(|part| part.move_axis(-1, axis)))
        });
        let [values, indices] = found.unwrap_or([Self::invalid(); 2]);
        (values, IntTensor(indices.0))
    }

    fn ascending(self) -> Self {
        apply(Op::ArgSort, &[self])
    }

    /// Sorting the negated elements would put NaN last.
    fn descending(self) -> Self {
        self.last_column() - self.flip(-1).ascending().flip(-1)
    }

    /// The columns of each row's largest elements.
    fn picked(self, count: usize) -> Self {
        let (mut columns, mut is_free) = (Vec::new(), BoolTensor::from(true));
        for _ in 0..count {
            let rest = is_free.select(self, self.lowest());
            let column = (rest.is_extreme(rest.row_max()) & is_free).first_column();
            is_free = is_free & !column.one_hot(self.width());
            columns.push(Self(column.0));
        }
        Self::concat_along(-1, columns)
    }
}
