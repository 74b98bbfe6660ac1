//! What a model's file left open. Such a model lists its inputs and weights, but refuses what would rest on a guess.

use crate::{Error, Result};

/// Each doubt is the message that says how to settle it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Doubts {
    /// What a step computes.
    pub cell: Option<&'static str>,
    /// Which dimension of `input` counts the steps.
    pub time_axis: Option<&'static str>,
    /// For a state dict, the kind of call that it was opened for.
    pub example: Option<Example>,
}

/// What `inputs_like` has settled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Example {
    pub is_batched: bool,
    pub has_lengths: bool,
    pub has_reset: bool,
}

impl Doubts {
    pub fn reasons(self) -> impl Iterator<Item = &'static str> {
        self.cell.into_iter().chain(self.time_axis)
    }

    /// Refuses to compile or run a cell that is not known.
    pub fn check_cell(self) -> Result<()> {
        self.cell.map_or(Ok(()), |doubt| Err(Error::argument(doubt.into())))
    }

    /// Refuses an input that the state dict would take if it had been opened for this call.
    pub fn check_example(self, name: &str, shape: &[usize]) -> Result<()> {
        let Some(Example { is_batched, has_lengths, has_reset }) = self.example else { return Ok(()) };
        let opened_for = match (name, shape.len()) {
            ("input", 2) if is_batched => "with a batch dimension",
            ("input", 3) if !is_batched => "without a batch dimension",
            ("lengths", _) if !has_lengths => "without `lengths`",
            ("reset", _) if !has_reset => "without `reset`",
            _ => return Ok(()),
        };
        Err(Error::input(format!(
            "input `{name}` has shape {shape:?}, but the state dict was opened for calls {opened_for}; open it with \
             this call's inputs as `inputs_like`"
        )))
    }

    /// Refuses a call whose `input` has this shape, unless it is one step of one row whichever way it is read.
    pub fn check_time_axis(self, shape: &[usize]) -> Result<()> {
        match self.time_axis {
            Some(doubt) if shape.iter().rev().skip(1).any(|&length| length != 1) => {
                Err(Error::input(format!("input `input` has shape {shape:?}, which is ambiguous: {doubt}")))
            }
            _ => Ok(()),
        }
    }
}
