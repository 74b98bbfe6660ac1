//! What a name in a graph stands for: usually a tensor, but around a loop also a sequence of them.

use std::collections::HashMap;
use std::rc::Rc;

use wavefold_dsl::raw::Outcome;

use crate::size::Size;
use crate::value::Value;

pub(crate) const ONLY_THE_END: &str = "a loop that appends to a sequence can read it only at a fixed distance from its \
    end, such as -1, and it must start with that many tensors";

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
    /// In a loop that extends it, what earlier iterations left. That comes first.
    pub earlier: Option<Earlier>,
    /// Each holds tensors of one shape along its first axis, whose length may be a run-time size.
    pub runs: Vec<Rc<Value>>,
}

/// The part of a sequence that an iteration is handed.
#[derive(Clone)]
pub(crate) struct Earlier {
    /// The body's name for it.
    pub name: Rc<str>,
    /// Its last few tensors, each as a run. No others can be read.
    pub last: Vec<Rc<Value>>,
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
            Some(_) => Err(ONLY_THE_END.into()),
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
