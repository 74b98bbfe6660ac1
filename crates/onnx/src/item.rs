//! What a name in a graph stands for: usually a tensor, but around a loop also a sequence of them.

use std::collections::HashMap;
use std::rc::Rc;

use wavefold_dsl::raw::Outcome;

use crate::size::Size;
use crate::value::Value;

pub(crate) type Names<'a> = HashMap<&'a str, Item>;

#[derive(Clone)]
pub(crate) enum Item {
    Tensor(Value),
    Sequence(Sequence),
    /// A result that cannot be translated, and why. That is an error only if something uses it.
    Unsupported(Rc<str>),
}

/// Tensors in order. It exists only at import: the model sees the tensors that are taken from it.
#[derive(Clone, Default)]
pub(crate) struct Sequence {
    /// In a loop that extends it, the body's name for what earlier iterations left. That comes first, and cannot be read.
    pub earlier: Option<Rc<str>>,
    /// Each holds tensors of one shape along its first axis, whose length may be a run-time size.
    pub runs: Vec<Rc<Value>>,
}

impl Item {
    pub fn tensor(&self) -> Outcome<&Value> {
        match self {
            Self::Tensor(value) => Ok(value),
            Self::Sequence(_) => Err("a sequence stands where only a tensor is supported".into()),
            Self::Unsupported(reason) => Err(reason.to_string()),
        }
    }

    pub fn sequence(&self) -> Outcome<&Sequence> {
        match self {
            Self::Tensor(_) => Err("a tensor stands where a sequence is needed".into()),
            Self::Sequence(sequence) => Ok(sequence),
            Self::Unsupported(reason) => Err(reason.to_string()),
        }
    }
}

pub(crate) fn tensors(items: &[Item]) -> Outcome<Vec<Value>> {
    items.iter().map(|item| item.tensor().cloned()).collect()
}

impl Sequence {
    /// The runs of all its tensors.
    pub fn whole(&self) -> Outcome<&[Rc<Value>]> {
        match self.earlier {
            None => Ok(&self.runs),
            Some(_) => Err("a loop that changes a sequence can only append to it, and cannot read it".into()),
        }
    }

    pub fn length(&self) -> Outcome<Size> {
        self.whole()?.iter().try_fold(Size::default(), |total, run| (&total + &run.size(0)).bounded())
    }
}

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        Self::Tensor(value)
    }
}
