//! What passes over a program ask of any statement.

use std::collections::BTreeSet;

use super::{Loop, Statement, ValueId};
use crate::{Extent, Op, Unary};

impl Statement {
    /// The values that it defines for the statements after it.
    pub fn results(&self) -> Vec<ValueId> {
        match self {
            Self::Tensor { result, .. }
            | Self::View { result, .. }
            | Self::Lookup { result, .. }
            | Self::ListReduction { result, .. } => vec![*result],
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
            Self::Tensor { args, .. } | Self::View { args, .. } | Self::ListReduction { args, .. } => {
                args.clone()
            }
            Self::Lookup { list, index, .. } => vec![*list, *index],
            Self::Loop(Loop { reads, carries, .. }) => {
                reads.iter().map(|read| read.list).chain(carries.iter().map(|carry| carry.initial)).collect()
            }
        }
    }

    /// All the values from before it that it names.
    pub fn uses(&self) -> Vec<ValueId> {
        let inside = if let Self::Loop(looped) = self { looped.outside_values() } else { Vec::new() };
        [self.args(), inside].concat()
    }

    /// The same statement for the sake of its result alone, which needs nothing that only a gradient rule reads.
    pub(super) fn without_gradient_rule(&self) -> Self {
        match self {
            Self::Tensor { result, op: Op::CustomGradient { .. }, args } => {
                Self::Tensor { result: *result, op: Op::Unary(Unary::Detach), args: vec![args[0]] }
            }
            _ => self.clone(),
        }
    }

    /// The loop that it is, if it is one, and all within that.
    pub fn loops(&self) -> Vec<&Loop> {
        let Self::Loop(looped) = self else { return Vec::new() };
        [looped].into_iter().chain(looped.body.iter().flat_map(Self::loops)).collect()
    }

    /// Replaces each value that it names and does not define, also within a loop.
    pub(super) fn rename_uses(&mut self, rename: &impl Fn(ValueId) -> ValueId) {
        match self {
            Self::Tensor { args, .. } | Self::View { args, .. } | Self::ListReduction { args, .. } => {
                args.iter_mut().for_each(|arg| *arg = rename(*arg));
            }
            Self::Lookup { list, index, .. } => (*list, *index) = (rename(*list), rename(*index)),
            Self::Loop(looped) => looped.rename_uses(rename),
        }
    }

    /// The same statement, which is no loop, with another result and other arguments.
    pub fn renamed(&self, result: ValueId, args: &[ValueId]) -> Self {
        match self.clone() {
            Self::Tensor { op, .. } => Self::Tensor { result, op, args: args.into() },
            Self::View { view, .. } => Self::View { result, view, args: args.into() },
            Self::ListReduction { reduction, .. } => {
                Self::ListReduction { result, reduction, args: args.into() }
            }
            Self::Lookup { fault, .. } => Self::Lookup { result, list: args[0], index: args[1], fault },
            Self::Loop(_) => unreachable!("a loop has no single result"),
        }
    }
}

impl Loop {
    /// A loop that does nothing yet.
    pub fn over(extent: Extent) -> Self {
        Self {
            extent,
            dilation: 1,
            reads: Vec::new(),
            carries: Vec::new(),
            body: Vec::new(),
            results: Vec::new(),
            is_checkpointed: false,
        }
    }

    /// Whether it is nothing but a [matrix step](Op::Matrix), which every pass must leave as it is.
    pub fn is_matrix_scan(&self) -> bool {
        self.body.iter().any(|statement| matches!(statement, Statement::Tensor { op: Op::Matrix(..), .. }))
    }

    /// The values that it defines for its body and in it.
    pub(super) fn own_values(&self) -> BTreeSet<ValueId> {
        let given =
            self.reads.iter().map(|read| read.element).chain(self.carries.iter().map(|it| it.current));
        given.chain(self.body.iter().flat_map(Statement::results)).collect()
    }

    /// The values that an iteration carries on or yields.
    pub(super) fn leaving(&self) -> impl Iterator<Item = ValueId> {
        self.carries.iter().map(|it| it.next).chain(self.results.iter().map(|it| it.element))
    }

    pub(super) fn rename_uses(&mut self, rename: &impl Fn(ValueId) -> ValueId) {
        self.reads.iter_mut().for_each(|read| read.list = rename(read.list));
        self.carries.iter_mut().for_each(|it| (it.initial, it.next) = (rename(it.initial), rename(it.next)));
        self.body.iter_mut().for_each(|statement| statement.rename_uses(rename));
        self.results.iter_mut().for_each(|result| result.element = rename(result.element));
    }

    /// The values from before it that its iterations name.
    pub(super) fn outside_values(&self) -> Vec<ValueId> {
        let named: BTreeSet<_> = self.body.iter().flat_map(Statement::uses).chain(self.leaving()).collect();
        named.difference(&self.own_values()).copied().collect()
    }
}
