//! What flows along the edges of a graph.

use wavefold_dsl::raw::Outcome;
use wavefold_ir::Extent;

use crate::data::{Axis, Data, Frame};
use crate::kind::Kind;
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
    pub fn filled(shape: &[Size], kind: Kind, number: f64) -> Self {
        Data { term: number.into(), frame: Frame::repeating(shape), kind }.into()
    }

    pub fn scalar(number: f64) -> Self {
        Self::filled(&[], Kind::Float, number)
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

    pub fn kind(&self) -> Kind {
        match self {
            Self::Known(known) => known.kind,
            Self::Data(data) => data.kind,
        }
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        match self {
            Self::Known(known) => Known { kind, ..known }.into(),
            Self::Data(data) => Data { kind, ..data }.into(),
        }
    }

    pub fn as_known(&self) -> Option<&Known> {
        if let Self::Known(known) = self { Some(known) } else { None }
    }

    pub fn as_data(&self) -> Option<&Data> {
        if let Self::Data(data) = self { Some(data) } else { None }
    }

    /// The number that every element is, if that is known.
    pub fn uniform(&self) -> Option<f64> {
        match self {
            Self::Known(known) => known.uniform(),
            Self::Data(data) => data.term.number(),
        }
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

    /// Itself, unless it is beyond the limits.
    pub fn bounded(self) -> Outcome<Self> {
        check_shape(&self.shape()).map(|()| self)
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
