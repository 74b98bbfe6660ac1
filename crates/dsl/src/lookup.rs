//! Positions in a list as integers, and elements at positions that the model computes.

use wavefold_ir::program::{Statement, View};
use wavefold_ir::{Affine, DType, Extent};

use crate::discrete::{BoolTensor, IntTensor};
use crate::list::List;
use crate::recorder::{Handle, record, refuse};
use crate::tensor::Tensor;
use crate::value::{Value, arranged_like, handles, levels};
use crate::views::{Viewer, view};

impl<T: Value> List<T> {
    /// The number of elements, as a scalar.
    #[track_caller]
    pub fn length(&self) -> IntTensor {
        self.counts().last()
    }

    /// Each element with its position, as a scalar.
    #[track_caller]
    pub fn enumerate(self) -> List<(IntTensor, T)> {
        self.counts().cut_like(&self).zip(self)
    }

    /// The element at a position that the model computes. A call fails if there is none.
    #[track_caller]
    pub fn get(self, index: IntTensor) -> T {
        let length = self.show_length();
        self.look_up(
            index,
            &format!("an index is out of range: it must be a whole number, at least 0 and below {length}"),
        )
    }

    /// The element at each of these positions. A call fails if there is none.
    #[track_caller]
    pub fn gather(self, indices: List<IntTensor>) -> Self {
        indices.map(|index| self.get(index))
    }

    /// The integers from 0 up to and including the length.
    #[track_caller]
    pub(crate) fn counts(&self) -> List<IntTensor> {
        let lists = handles(self);
        let counts = record(|recorder| {
            let mut viewer = Viewer::new(recorder, "enumerate", &lists)?;
            let extent = viewer.extent(Affine::from(viewer.length(0)) + 1, 1);
            view(recorder, View::Positions(extent), &[])
        });
        List(IntTensor(counts.unwrap_or_default()))
    }

    #[track_caller]
    pub(crate) fn extent(&self) -> Extent {
        let lists = handles(self);
        record(|recorder| Ok(Viewer::new(recorder, "length", &lists)?.length(0))).unwrap_or(Extent::Fixed(1))
    }

    #[track_caller]
    pub(crate) fn show_length(&self) -> String {
        let extent = self.extent();
        let shown = record(|recorder| Ok(extent.show(&recorder.program.sizes))).unwrap_or_default();
        if let Extent::Named(_) = extent { format!("the size `{shown}`") } else { shown }
    }

    /// [`get`](Self::get), with what to say if the index is out of range.
    #[track_caller]
    pub(crate) fn look_up(self, mut index: IntTensor, complaint: &str) -> T {
        index = IntTensor(Tensor(index.0).converted(DType::I64).0);
        // Padding may hold any index.
        for guard in record(|recorder| Ok(recorder.guards.clone())).unwrap_or_default() {
            index = BoolTensor(guard).select(index, 0.into());
        }
        let mut elements = Vec::new();
        for list in handles(&self) {
            elements.push(element(list, index, complaint));
        }
        arranged_like(&self.0, elements)
    }
}

#[track_caller]
fn element(list: Handle, index: IntTensor, complaint: &str) -> Handle {
    if levels(list) > 1 {
        let columns = List(List(Tensor(list))).transpose();
        return columns.map(|column| Tensor(element(column.0.0, index, complaint))).0.0;
    }
    let result = record(|recorder| {
        Viewer::new(recorder, "get", &[list])?;
        let (list, index) = (recorder.resolve(list)?, recorder.resolve(index.0)?);
        if recorder.program.ty(index).shape.elements() != 1 {
            let problem =
                format!("an index or a length must be one integer, but got {}", recorder.show(&[index]));
            return refuse(
                problem,
                "declare several as a `List<IntTensor>`, and `map` over it or use `gather`",
            );
        }
        let fault = recorder.fault(complaint);
        let result = recorder.define(recorder.program.ty(list).with_lists(Vec::new()))?;
        recorder.push(Statement::Lookup { result, list, index, fault })?;
        Ok(recorder.handle(result))
    });
    result.unwrap_or_default()
}
