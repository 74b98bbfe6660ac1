//! The first level: nested loops over lists, as the user wrote them.

mod condition;
mod differentiate;
mod gradient_rule;
mod interpret;
mod label;
mod normalize;
mod print;
mod reduction;
mod statement;
mod verify;
mod view;

use std::collections::BTreeSet;

pub use condition::{Condition, Relation};
pub use differentiate::{Cause, Derivative, Obstacle, differentiate, smooth_inputs, zeros_can_seed};
pub use gradient_rule::GradientRule;
pub use interpret::interpret;
pub use label::{Label, Place};
pub use normalize::normalize;
pub use reduction::{ListReduction, Summand};
pub use view::View;

pub use crate::op::FaultId;
use crate::{Arena, Extent, Formulas, GradientRuleId, Op, SizeId, Sizes, Type, id};

id!(
    /// A tensor or list, defined once.
    ValueId, "%"
);
id!(
    /// An input of the program.
    InputId, "in"
);
id!(
    /// An output of the program.
    OutputId, "out"
);

/// The type and label of a value.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Value {
    pub ty: Type,
    pub label: Label,
}

/// An array that the program reads.
#[derive(Clone, Debug)]
pub struct Input {
    /// The name that callers supply it under.
    pub name: String,
    /// The value that it defines.
    pub value: ValueId,
    /// Whether it stays the same across calls, so that work on it is done once. Its extents are then fixed.
    pub is_weight: bool,
}

/// An array that the program returns.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Output {
    pub name: String,
    pub value: ValueId,
}

/// A whole model. It has no tuples: a list of records is one list per field.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Program {
    /// The names of the run-time sizes.
    pub sizes: Arena<SizeId, String>,
    pub formulas: Formulas,
    pub requirements: Vec<Requirement>,
    pub conditions: Vec<Condition>,
    /// The message of each fault.
    pub faults: Arena<FaultId, String>,
    pub gradient_rules: Arena<GradientRuleId, GradientRule>,
    pub values: Arena<ValueId, Value>,
    pub inputs: Arena<InputId, Input>,
    pub body: Vec<Statement>,
    pub outputs: Arena<OutputId, Output>,
    /// Tensors that are saved for a backward pass, and may be stored as roughly as the operands of matmuls.
    pub may_round: BTreeSet<ValueId>,
    /// Whether it has a backward pass, and so cannot be differentiated.
    pub is_gradient: bool,
    /// Set if its two passes are to run in separate calls.
    pub split: Option<Split>,
}

/// How many of a gradient's first inputs and outputs are those of its forward pass, which has no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Split {
    pub inputs: usize,
    pub outputs: usize,
}

/// One step of a body. It may use any value defined before it in this or an enclosing body.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Statement {
    Tensor {
        result: ValueId,
        op: Op,
        args: Vec<ValueId>,
    },
    View {
        result: ValueId,
        view: View,
        args: Vec<ValueId>,
    },
    /// The tensor of a list at a computed index, which is an `I64`. It is a fault if the list has none there.
    Lookup {
        result: ValueId,
        list: ValueId,
        index: ValueId,
        fault: FaultId,
    },
    /// Never inside a scan, unless that [is checkpointed](Loop::is_checkpointed).
    ListReduction {
        result: ValueId,
        reduction: ListReduction,
        args: Vec<ValueId>,
    },
    Loop(Loop),
}

/// What a view needs of a run-time size, checked before each call.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Requirement {
    pub size: SizeId,
    pub rule: Rule,
    /// The user's name for the view, and their line.
    pub label: Label,
}

/// A condition on the length of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Rule {
    AtLeast(usize),
    AtMost(usize),
    MultipleOf(usize),
}

impl Rule {
    /// Whether a length meets it.
    pub fn allows(self, length: usize) -> bool {
        match self {
            Self::AtLeast(least) => length >= least,
            Self::AtMost(most) => length <= most,
            Self::MultipleOf(factor) => length.is_multiple_of(factor),
        }
    }
}

/// The position that a computed index names in a list of this length, if it names one.
pub fn checked_index(index: i64, length: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&index| index < length)
}

/// A scan, or a map if it has no carries.
#[derive(Clone, Debug)]
pub struct Loop {
    /// The number of iterations.
    pub extent: Extent,
    /// How many iterations a carry takes to come back. So many start from the initial value.
    pub dilation: usize,
    /// Lists defined before the loop, each with the value that names its element in the body.
    pub reads: Vec<Elements>,
    /// State handed from each iteration to the next.
    pub carries: Vec<Carry>,
    /// One iteration.
    pub body: Vec<Statement>,
    /// Values of the body, each with the list that collects them after the loop.
    pub results: Vec<Elements>,
    /// Whether it is an outermost scan over chunks of time, each of which must end before the next begins.
    pub is_checkpointed: bool,
}

/// A list outside a loop and its element inside.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Elements {
    pub list: ValueId,
    pub element: ValueId,
}

/// The four faces of one carried tensor or list, all of one type.
#[derive(Clone, Copy, Debug)]
pub struct Carry {
    /// Its value before the loop.
    pub initial: ValueId,
    /// Defined by the loop: its value at the start of an iteration.
    pub current: ValueId,
    /// Its value at the end of an iteration.
    pub next: ValueId,
    /// Defined by the loop: its value afterwards.
    pub last: ValueId,
}

impl Program {
    /// The type of a value.
    pub fn ty(&self, value: ValueId) -> &Type {
        &self.values[value].ty
    }

    /// The same program with every size that is zero in `sizes` fixed at zero.
    ///
    /// Later levels assume that a run-time size is at least 1, which spares every kernel a boundary case.
    pub fn with_empty(&self, sizes: &Sizes) -> Self {
        fn visit(body: &mut [Statement], fix: &impl Fn(&mut Extent)) {
            for statement in body {
                match statement {
                    Statement::Loop(looped) => {
                        fix(&mut looped.extent);
                        visit(&mut looped.body, fix);
                    }
                    Statement::View { view, .. } => view.extents_mut().iter_mut().for_each(fix),
                    Statement::ListReduction {
                        reduction: ListReduction { summand: Summand::Scatter(extents), .. },
                        ..
                    } => extents.iter_mut().for_each(fix),
                    Statement::Tensor { .. } | Statement::Lookup { .. } | Statement::ListReduction { .. } => {
                    }
                }
            }
        }
        let fix = |extent: &mut Extent| {
            if extent.get(sizes) == 0 {
                *extent = Extent::Fixed(0);
            }
        };
        let mut program = self.clone();
        program.values.values_mut().flat_map(|value| &mut value.ty.lists).for_each(fix);
        visit(&mut program.body, &fix);
        program
    }
}
