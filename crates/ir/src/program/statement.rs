//! What passes over a program ask of any statement.

use super::{Loop, Statement, ValueId};
use crate::Extent;

impl Statement {
    /// The values that it defines for the statements after it.
    pub(super) fn results(&self) -> Vec<ValueId> {
        match self {
            Self::Tensor { result, .. }
            | Self::View { result, .. }
            | Self::Lookup { result, .. }
            | Self::Total { result, .. } => vec![*result],
            Self::Loop(Loop { carries, results, .. }) => carries
                .iter()
                .map(|carry| carry.last)
                .chain(results.iter().map(|result| result.list))
                .collect(),
        }
    }

    /// The values that it takes, leaving out those that only a loop's body names.
    pub(super) fn args(&self) -> Vec<ValueId> {
        match self {
            Self::Tensor { args, .. } | Self::View { args, .. } | Self::Total { args, .. } => args.clone(),
            Self::Lookup { list, index, .. } => vec![*list, *index],
            Self::Loop(Loop { reads, carries, .. }) => {
                reads.iter().map(|read| read.list).chain(carries.iter().map(|carry| carry.initial)).collect()
            }
        }
    }

    /// The same statement, which is no loop, with another result and other arguments.
    pub(super) fn renamed(&self, result: ValueId, args: &[ValueId]) -> Self {
        match self.clone() {
            Self::Tensor { op, .. } => Self::Tensor { result, op, args: args.into() },
            Self::View { view, .. } => Self::View { result, view, args: args.into() },
            Self::Total { total, .. } => Self::Total { result, total, args: args.into() },
            Self::Lookup { fault, .. } => Self::Lookup { result, list: args[0], index: args[1], fault },
            Self::Loop(_) => unreachable!("a loop has no single result"),
        }
    }
}

impl Loop {
    /// A loop that does nothing yet.
    pub(super) fn over(extent: Extent) -> Self {
        Self {
            extent,
            dilation: 1,
            reads: Vec::new(),
            carries: Vec::new(),
            body: Vec::new(),
            results: Vec::new(),
        }
    }
}
