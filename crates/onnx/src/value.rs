//! What flows along the edges of a graph.

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{DType, Extent, Number};

use crate::data::{Axis, Data, Frame};
use crate::known::Known;
use crate::limits::{MOST_ELEMENTS, MOST_RANK};
use crate::size::{Size, show, sizes};

#[derive(Clone)]
pub(crate) enum Value {
    Known(Known),
    Data(Data),
}

impl Value {
    /// A tensor of one number, which takes no room.
    pub fn filled(shape: &[Size], dtype: DType, number: f64) -> Self {
        Data::new(number, Frame::repeating(shape), dtype).into()
    }

    pub fn scalar(dtype: DType, number: f64) -> Self {
        Self::filled(&[], dtype, number)
    }

    pub fn shape(&self) -> Vec<Size> {
        match self {
            Self::Known(known) => sizes(&known.shape),
            Self::Data(data) => data.frame.shape(),
        }
    }

    pub fn size(&self, axis: usize) -> Size {
        self.shape().swap_remove(axis)
    }

    /// A dimension that has to be fixed.
    pub fn length(&self, axis: usize) -> Outcome<usize> {
        self.size(axis).length().ok_or_else(|| {
            format!(
                "dimension {axis} of {} must be fixed, but is known only at run time",
                show(&self.shape())
            )
        })
    }

    pub fn rank(&self) -> usize {
        match self {
            Self::Known(known) => known.shape.len(),
            Self::Data(data) => data.frame.axes.len(),
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Known(known) => known.dtype,
            Self::Data(data) => data.dtype,
        }
    }

    pub fn as_known(&self) -> Option<&Known> {
        if let Self::Known(known) = self { Some(known) } else { None }
    }

    pub fn as_data(&self) -> Option<&Data> {
        if let Self::Data(data) = self { Some(data) } else { None }
    }

    /// The number that every element is, if that is known.
    pub fn uniform(&self) -> Option<Number> {
        match self {
            Self::Known(known) => known.uniform(),
            Self::Data(data) => data.term.number(),
        }
    }

    /// Whether every element is known to be 0.
    pub fn is_zero(&self) -> bool {
        self.uniform().is_some_and(|number| number.get() == 0.0)
    }

    /// An element, if it is known.
    pub fn number_at(&self, position: usize) -> Option<Number> {
        self.as_known().map_or_else(|| self.uniform(), |known| known.number(position))
    }

    /// An element, if it is known as a function of the run-time sizes.
    pub fn size_at(&self, position: usize) -> Option<Size> {
        self.as_known().map_or_else(|| Size::of_number(self.uniform()?), |known| known.size(position))
    }

    pub fn is_empty(&self) -> bool {
        self.shape().iter().any(|size| size.is(0))
    }

    /// Whether its elements may differ along an axis.
    pub fn varies(&self, axis: usize) -> bool {
        match self {
            Self::Known(known) => known.shape[axis] > 1 && known.uniform().is_none(),
            Self::Data(data) => !matches!(data.frame.axes[axis], Axis::Repeat(_)),
        }
    }

    /// The lists that an axis is made of, if it is.
    pub fn factors(&self, axis: usize) -> Option<Vec<Extent>> {
        Some(self.as_data()?.frame.factors(axis)).filter(|factors| !factors.is_empty())
    }

    /// What to lay out a loop by, when each of its points takes all of these axes. It is not for computing with.
    pub fn apart_from(&self, axes: &[usize]) -> Self {
        let Self::Data(data) = self else { return self.clone() };
        let frame = axes.iter().fold(data.frame.clone(), |frame, &axis| frame.without(axis, 1.into()));
        Data { frame, ..data.clone() }.into()
    }
}

/// The dtype of values that must all have one. There is at least one of them.
pub(crate) fn common_dtype<'a>(values: impl IntoIterator<Item = &'a Value>) -> Outcome<DType> {
    let mut dtypes = values.into_iter().map(Value::dtype);
    let first = dtypes.next().unwrap_or_default();
    match dtypes.find(|&dtype| dtype != first) {
        Some(other) => Err(format!("it needs one element type, but has {first} and {other}")),
        None => Ok(first),
    }
}

pub(crate) fn check_shape(shape: &[Size]) -> Outcome<()> {
    if shape.len() > MOST_RANK {
        return Err(format!("a tensor of rank {} is beyond the limit of {MOST_RANK}", shape.len()));
    }
    let fixed = shape.iter().filter_map(Size::length).map(|length| length.max(1));
    if fixed.fold(1, usize::saturating_mul) > MOST_ELEMENTS {
        let limit = MOST_ELEMENTS.ilog2();
        return Err(format!("a tensor of shape {} is beyond the limit of 2^{limit} numbers", show(shape)));
    }
    Ok(())
}

impl From<Known> for Value {
    fn from(known: Known) -> Self {
        Self::Known(known)
    }
}

impl From<Data> for Value {
    fn from(data: Data) -> Self {
        Self::Data(data)
    }
}
