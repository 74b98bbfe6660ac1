//! What a model's file left open. Such a model lists its inputs and weights, but refuses what would rest on a guess.

use crate::{Error, Result};

/// Each doubt is the message that says how to settle it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Doubts {
    /// What a step computes.
    pub cell: Option<&'static str>,
    /// Which dimension of `input` counts the steps.
    pub time_axis: Option<&'static str>,
}

impl Doubts {
    pub fn reasons(self) -> impl Iterator<Item = &'static str> {
        self.cell.into_iter().chain(self.time_axis)
    }

    /// Refuses to compile or run a cell that is not known.
    pub fn check_cell(self) -> Result<()> {
        self.cell.map_or(Ok(()), |doubt| Err(Error::argument(doubt.into())))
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
