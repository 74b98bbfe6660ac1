//! A large tensor that has not been computed yet: elementwise functions of strided views.
//!
//! Rearranging one only changes its views. So a broadcast or a transposition costs nothing, and whatever finally needs
//! the numbers can choose its loops to suit how they lie.

use wavefold_ir::Layout;

use super::code::SlotId;
use super::layouts::{cuts, distinct, loops_through, taken_from};
use crate::kernels::{Formula, RowKernel};

/// Numbers of a slot. The layout counts in numbers, and has its dimensions merged.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Strided {
    pub slot: SlotId,
    pub layout: Layout,
}

#[derive(Clone)]
pub(super) enum Expression {
    View(Strided),
    /// The views of all its arguments have equally many elements, and loops in common.
    Apply(Function, Vec<Expression>),
}

/// An elementwise function of f32.
#[derive(Clone, Copy)]
pub(super) enum Function {
    Formula(Formula),
    Kernel(RowKernel),
}

impl Expression {
    pub fn views(&self) -> Vec<&Strided> {
        match self {
            Self::View(view) => vec![view],
            Self::Apply(_, args) => args.iter().flat_map(Self::views).collect(),
        }
    }

    pub fn cuts(&self) -> Vec<usize> {
        self.views().into_iter().flat_map(|view| cuts(&view.layout)).collect()
    }

    /// How many kernels compute it.
    pub fn steps(&self) -> usize {
        match self {
            Self::View(_) => 0,
            Self::Apply(_, args) => 1 + args.iter().map(Self::steps).sum::<usize>(),
        }
    }

    /// The elements that a layout names, if that needs no copy.
    pub fn taken(&self, layout: &Layout) -> Option<Self> {
        let taken = match self {
            Self::View(view) => {
                Self::View(Strided { layout: taken_from(&view.layout, layout)?, slot: view.slot })
            }
            Self::Apply(function, args) => {
                Self::Apply(*function, args.iter().map(|arg| arg.taken(layout)).collect::<Option<_>>()?)
            }
        };
        loops_through(taken.cuts()).map(|_| taken)
    }

    /// The two factors, if it is a plain product.
    pub fn factors(&self) -> Option<&[Self]> {
        if let Self::Apply(Function::Formula(Formula::PRODUCT), factors) = self {
            Some(factors)
        } else {
            None
        }
    }

    /// Whether making it again costs less than reading it, as for an outer product.
    pub fn is_cheap(&self) -> bool {
        let repeats = |factor: &Self| matches!(factor, Self::View(view) if distinct(&view.layout) < view.layout.shape().elements());
        matches!(self, Self::View(_)) || self.factors().is_some_and(|factors| factors.iter().all(repeats))
    }
}
