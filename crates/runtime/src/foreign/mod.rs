//! Calls on arrays that another framework owns, weights included, given as addresses in its own dtypes and layouts.

mod cpu;
mod transfer;

pub use cpu::CpuHost;
pub(crate) use transfer::Transfer;
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::{DType, Sizes};

use crate::{Error, Result};

/// A dense foreign array, as the part that it is of one of a model's.
#[derive(Clone, Copy, Debug)]
pub struct Piece<Id> {
    /// The model's array.
    pub array: Id,
    /// The position there of its first number.
    pub start: usize,
    /// Its rows and their width, as the model sees them.
    pub shape: [usize; 2],
    /// Whether the foreign array is the transpose of that.
    pub is_transposed: bool,
    /// That of the foreign array.
    pub dtype: DType,
    /// That of the model's array.
    pub model_dtype: DType,
}

/// All that calls must have in common to share their preparation. Each call adds an address for each piece.
#[derive(Clone, Debug)]
pub struct Signature {
    /// All at least 1.
    pub sizes: Sizes,
    /// Inputs and weights, which do not overlap. Whatever no piece covers is zeros.
    pub inputs: Vec<Option<Piece<InputId>>>,
    /// Whatever no piece covers is thrown away.
    pub outputs: Vec<Piece<OutputId>>,
}

impl<Id> Piece<Id> {
    pub(crate) fn elements(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// What it takes of the model's array.
    pub(crate) fn held_bytes(&self) -> usize {
        self.elements() * self.model_dtype.held_as().bytes()
    }

    /// Whether the model can use it as it lies, for an array of this many bytes.
    pub(crate) fn is_all_of(&self, bytes: usize) -> bool {
        let is_as_held = self.dtype == self.model_dtype && self.dtype == self.dtype.held_as();
        is_as_held && !self.is_transposed && self.held_bytes() == bytes
    }
}

impl Signature {
    /// The pieces of an input, each with its position among the addresses.
    pub(crate) fn of_input(&self, input: InputId) -> Vec<(usize, Piece<InputId>)> {
        let given = self.inputs.iter().enumerate().filter_map(|(index, piece)| Some((index, (*piece)?)));
        given.filter(|(_, piece)| piece.array == input).collect()
    }

    pub(crate) fn of_output(&self, output: OutputId) -> Vec<(usize, Piece<OutputId>)> {
        self.outputs.iter().copied().enumerate().filter(|(_, piece)| piece.array == output).collect()
    }

    pub(crate) fn check_addresses(&self, inputs: &[u64], outputs: &[u64]) -> Result<()> {
        let (wanted, given) = ((self.inputs.len(), self.outputs.len()), (inputs.len(), outputs.len()));
        if wanted != given {
            return Err(Error::InvalidArgument(format!("the call takes {wanted:?} arrays, not {given:?}")));
        }
        Ok(())
    }
}
