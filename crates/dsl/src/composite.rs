//! What operations that are made of others share. They stop at the first mistake, with `?`.

use wavefold_ir::{DType, Layout, Number, Op, Shape};

use crate::operations::rearrange;
use crate::recorder::{Handle, record, refuse};
use crate::tensor::{Tensor, apply};

/// Runs `body` so that all it records, from closures too, has the caller's line. `None` once the trace has failed.
#[track_caller]
pub(crate) fn at_callers_line<T>(body: impl FnOnce() -> Option<T>) -> Option<T> {
    let outer = record(|recorder| Ok(recorder.replace_scope_line(recorder.line)))?;
    let result = body();
    record(|recorder| Ok(recorder.replace_scope_line(outer))).and(result)
}

/// The same for one tensor, which is invalid after a mistake.
#[track_caller]
pub(crate) fn composite(body: impl FnOnce() -> Option<Tensor>) -> Tensor {
    at_callers_line(body).unwrap_or(Tensor::invalid())
}

/// Fails the trace unless a rule about these tensors holds.
pub(crate) fn demand(holds: bool, rule: &str, culprits: &[Tensor], remedy: &'static str) -> Option<()> {
    record(|recorder| {
        let values = recorder.resolve_all(&Vec::from_iter(culprits.iter().map(|tensor| tensor.0)))?;
        if holds { Ok(()) } else { refuse(format!("{rule}, but got {}", recorder.show(&values)), remedy) }
    })
}

/// The shape that two broadcast to, if there is one.
pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let length = |shape: &[usize], back: usize| shape.iter().nth_back(back).copied().unwrap_or(1);
    let both = |back| match (length(a, back), length(b, back)) {
        (1, length) | (length, 1) => Some(length),
        (first, second) => (first == second).then_some(first),
    };
    (0..a.len().max(b.len())).rev().map(both).collect()
}

impl Tensor {
    pub(crate) fn invalid() -> Self {
        Self(Handle::default())
    }

    /// The shape, unless the trace has failed.
    pub(crate) fn dims(self) -> Option<Vec<usize>> {
        record(|recorder| Ok(recorder.ty(self.0)?.shape.0.clone()))
    }

    /// Where its own elements lie.
    pub(crate) fn layout(self) -> Option<Layout> {
        Some(Layout::dense(&Shape(self.dims()?)))
    }

    #[track_caller]
    pub(crate) fn laid_out(self, layout: Layout) -> Self {
        let result = record(|recorder| {
            let result = rearrange(recorder, recorder.resolve(self.0)?, layout)?;
            Ok(recorder.handle(result))
        });
        Self(result.unwrap_or_default())
    }

    /// The number that it is filled with, if it is a constant.
    pub(crate) fn known(self) -> Option<Number> {
        match record(|recorder| Ok(recorder.made_by.get(&recorder.resolve(self.0)?).cloned()))?? {
            (Op::Constant(number, _), _) => Some(number),
            _ => None,
        }
    }

    /// A scalar of its dtype.
    #[track_caller]
    pub(crate) fn like(self, value: f64) -> Self {
        apply(Op::Constant(Number::of(value, self.dtype()), Shape::default()), &[])
    }

    /// A scalar of its dtype that no element is below.
    pub(crate) fn lowest(self) -> Self {
        let dtype = self.dtype();
        if dtype == DType::Bool {
            return self.like(0.0);
        }
        let scalar = wavefold_ir::Reduction::Max.identity(dtype);
        apply(Op::Constant(Number { scalar, dtype }, Shape::default()), &[])
    }

    /// Itself if it holds floats, and otherwise the nearest `F32`s.
    #[track_caller]
    pub(crate) fn floating(self) -> Self {
        if self.dtype().is_float() { self } else { self.converted(DType::F32) }
    }

    /// Itself if it has this dtype, which is not a reason to round a half.
    #[track_caller]
    pub(crate) fn coerced(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.converted(dtype) }
    }
}
