//! Which elements of each value a thread owns, and where in memory those lie.

use std::collections::{BTreeMap, BTreeSet};

use crate::cuda::Expr;
use crate::tile::{Axis, Operation, Position, Tile, Value, elements};

/// An index or a position, as a function of the thread's element.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Place {
    Fixed(usize),
    Element,
    /// Each term has a stride.
    Sum {
        start: usize,
        terms: Vec<(Place, usize)>,
    },
    Digit {
        of: Box<Place>,
        unit: usize,
        length: usize,
    },
}

/// One for each axis of a value.
pub(super) type Indices = Vec<Place>;

impl Place {
    pub fn of(position: &Position, indices: &Indices) -> Self {
        let (mut start, mut terms) = (position.start, Vec::new());
        for (index, &stride) in indices.iter().zip(&position.strides).filter(|&(_, &stride)| stride > 0) {
            match index {
                Self::Fixed(index) => start += index * stride,
                _ => terms.push((index.clone(), stride)),
            }
        }
        let sum = if terms.is_empty() { Self::Fixed(start) } else { Self::Sum { start, terms } };
        position.wrap.into_iter().fold(sum, |sum, size| sum.digit(1, size))
    }

    pub fn digit(&self, unit: usize, length: usize) -> Self {
        match self {
            Self::Fixed(index) => Self::Fixed(index / unit % length),
            _ => Self::Digit { of: self.clone().into(), unit, length },
        }
    }

    pub fn at(&self, element: &Expr) -> Expr {
        match self {
            Self::Fixed(index) => (*index).into(),
            Self::Element => element.clone(),
            Self::Sum { start, terms } => {
                terms.iter().fold(Expr::Int(0), |sum, (term, stride)| sum + term.at(element) * *stride)
                    + *start
            }
            Self::Digit { of, unit, length } => of.at(element) / *unit % *length,
        }
    }
}

/// The axes that are divided among threads, each with the index that a thread has.
#[derive(Default)]
pub(super) struct Ownership {
    indices: BTreeMap<Axis, Place>,
    /// The threads of one row.
    pub elements: usize,
}

impl Ownership {
    /// None unless each thread can have as much of every state and store as the others do.
    pub fn new(tile: &Tile) -> Option<Self> {
        let mut mixed = BTreeSet::new();
        for (_, value) in tile.body.values.iter().filter(|(id, _)| tile.order.is_recurrent[*id]) {
            mixed.extend(value.mixed_axes());
            if let Operation::Move { position, .. } = &value.op {
                let filled = value.axes.iter().zip(&position.strides).filter(|&(_, &stride)| stride > 0);
                mixed.extend(filled.map(|(&axis, _)| axis));
            }
        }
        let (mut indices, mut count) = (BTreeMap::new(), None);
        let free =
            |value: &Value| Vec::from_iter(value.axes.iter().copied().filter(|axis| !mixed.contains(axis)));
        let mut results = Vec::from_iter(tile.body.values.values().filter(|value| value.has_effect()));
        results.sort_by_key(|value| elements(&free(value)));
        for value in results {
            // States that never meet have axes of their own.
            if value.axes.iter().all(|axis| !indices.contains_key(axis)) && count != Some(1) {
                let free = free(value);
                for (at, &axis) in free.iter().enumerate() {
                    indices.insert(axis, Place::Element.digit(elements(&free[at + 1..]), axis.length));
                }
            }
            let divided =
                Vec::from_iter(value.axes.iter().copied().filter(|axis| indices.contains_key(axis)));
            (*count.get_or_insert(elements(&divided)) == elements(&divided)).then_some(())?;
        }
        Some(Self { indices, elements: count? })
    }

    /// The thread's elements of a value with these axes, in order. None if there are more than `most`.
    pub fn own(&self, axes: &[Axis], most: usize) -> Option<Vec<Indices>> {
        axes.iter().try_fold(vec![Vec::new()], |outer: Vec<Indices>, axis| {
            let count = if self.indices.contains_key(axis) { 1 } else { axis.length };
            (outer.len().saturating_mul(count) <= most).then_some(())?;
            let index = |at| self.indices.get(axis).cloned().unwrap_or(Place::Fixed(at));
            let each =
                outer.iter().flat_map(|outer| (0..count).map(|at| [&outer[..], &[index(at)]].concat()));
            Some(each.collect())
        })
    }
}
