//! One step of a recurrence that is linear in a matrix of state, in the one form that all such cells share.
//!
//! Each head has a state `S` of keys by values. `'` transposes, and the decay scales the rows.
//!
//! ```text
//! no feedback:   S = decay * S + strength * key value'
//! delta rule:    S = decay * S;  S = S + strength * key (value - S' key)'
//! low rank:      S = decay * S + key value' + feedback_key (S' probe)'
//! reading = S' query
//! ```
//!
//! No user writes it. A back end that can run it faster than its parts puts it in a scan of its own.

mod definition;

use std::fmt;

pub(super) use self::definition::apply;
use crate::{Shape, ensure};

/// The sizes and the kind of a step. Its operands may have any shape with the right number of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct MatrixStep {
    pub heads: usize,
    pub keys: usize,
    pub values: usize,
    /// How many such steps it takes in a row. That is the outermost dimension of each operand and of the readings.
    pub sub_steps: usize,
    pub decay: Decay,
    /// Whether the decay is given as its logarithm.
    pub is_logarithm: bool,
    pub feedback: Feedback,
    /// Always for the delta rule, and never with other feedback.
    pub has_strength: bool,
    /// Whether the query reads the state before the step, rather than after it.
    pub reads_first: bool,
    /// Whether a decay of zero stands for a choice of zeros, so that it clears even NaN. The zeros that the choice has
    /// put into a query or a probe then read nothing either.
    pub has_resets: bool,
    /// Whether each head's state lies as values by keys.
    pub is_transposed: bool,
}

/// What a decay differs by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Decay {
    None,
    PerHead,
    PerKey,
}

/// How the state affects what is written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Feedback {
    None,
    Delta,
    LowRank,
}

/// What a step takes, in the order of its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum MatrixOperand {
    State,
    Query,
    Key,
    Value,
    Decay,
    Strength,
    Probe,
    FeedbackKey,
}

/// What an operation gives of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MatrixResult {
    /// Its only argument, the state before the step, as the other operations take it. A backward pass reads this, so
    /// its buffer has no other use, and a back end may keep less in its place.
    Before,
    /// Of the state by the query.
    Reading,
    /// The state after the step.
    After,
    /// That of an operand. It also takes the gradients of the state after the step and of the reading.
    Gradient(MatrixOperand),
}

impl MatrixStep {
    /// Those that this kind of step has.
    pub fn operands(&self) -> Vec<MatrixOperand> {
        use MatrixOperand::*;
        let decay = (self.decay != self::Decay::None).then_some(Decay);
        let strength = self.has_strength.then_some(Strength);
        let feedback = [Probe, FeedbackKey].into_iter().filter(|_| self.feedback == Feedback::LowRank);
        [State, Query, Key, Value].into_iter().chain(decay).chain(strength).chain(feedback).collect()
    }

    /// The position of an operand among the arguments.
    pub fn position(&self, operand: MatrixOperand) -> Option<usize> {
        self.operands().iter().position(|&it| it == operand)
    }

    /// The numbers that one head has of an operand, in one sub-step.
    pub fn width(&self, operand: MatrixOperand) -> usize {
        match operand {
            MatrixOperand::State => self.keys * self.values,
            MatrixOperand::Value => self.values,
            MatrixOperand::Strength => 1,
            MatrixOperand::Decay if self.decay != Decay::PerKey => 1,
            _ => self.keys,
        }
    }

    /// All the numbers of an operand.
    pub fn elements(&self, operand: MatrixOperand) -> usize {
        self.heads * self.width(operand) * if operand == MatrixOperand::State { 1 } else { self.sub_steps }
    }

    pub(super) fn result_shape(&self, result: MatrixResult, args: &[&Shape]) -> Result<Shape, String> {
        use MatrixOperand::{State, Value};
        let (taken, like) = match result {
            MatrixResult::Before => (vec![State], State),
            MatrixResult::Reading => (self.operands(), Value),
            MatrixResult::After => (self.operands(), State),
            MatrixResult::Gradient(operand) => ([self.operands(), vec![State, Value]].concat(), operand),
        };
        let sizes = taken.iter().map(|&operand| self.elements(operand));
        ensure!(sizes.eq(args.iter().map(|it| it.elements())), "the arguments do not suit {self}");
        let position = self.position(like).ok_or_else(|| format!("{self} has no {like}"))?;
        Ok(args[position].clone())
    }
}

impl fmt::Display for MatrixStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} heads of {} keys by {} values", self.heads, self.keys, self.values)?;
        f.write_str(match self.decay {
            Decay::None => ", no decay",
            Decay::PerHead => ", a decay for each head",
            Decay::PerKey => ", a decay for each key",
        })?;
        f.write_str(match self.feedback {
            Feedback::None => "",
            Feedback::Delta => ", the delta rule",
            Feedback::LowRank => ", feedback of rank 1",
        })?;
        if self.sub_steps > 1 {
            write!(f, ", {} sub-steps", self.sub_steps)?;
        }
        f.write_str(if self.reads_first { ", read before each step" } else { "" })
    }
}

impl fmt::Display for MatrixOperand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FeedbackKey => f.write_str("feedback_key"),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

impl fmt::Display for MatrixResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Before => f.write_str("state_before"),
            Self::Reading => f.write_str("reading"),
            Self::After => f.write_str("state_after"),
            Self::Gradient(operand) => write!(f, "{operand}_gradient"),
        }
    }
}
