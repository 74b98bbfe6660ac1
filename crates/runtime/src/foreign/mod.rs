//! Calls on arrays that another framework owns, weights included, given as addresses in its own dtypes and layouts.

mod cpu;
mod cpu_weights;
mod strided;
mod transfer;

pub use cpu::{CpuCall, CpuHost};
pub use strided::Strided;
pub(crate) use transfer::{End, Transfer};
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::{Arena, DType, Sizes};

use crate::{Error, Result};

/// A foreign array, as the part that it is of one of a model's. An output is dense, or a transposed matrix.
#[derive(Clone, Copy, Debug)]
pub struct Piece<Id> {
    /// The model's array.
    pub array: Id,
    /// The position there of its first number.
    pub start: usize,
    /// Where its numbers lie in the foreign array, in the model's order.
    pub layout: Strided,
    /// Whether its address suits any kernel of the device.
    pub is_aligned: bool,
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
    /// For each of the model's inputs, a dtype that it could be held in without loss. Both passes must say the same.
    pub input_dtypes: Arena<InputId, Option<DType>>,
    /// The same for its outputs.
    pub output_dtypes: Arena<OutputId, Option<DType>>,
}

impl<Id> Piece<Id> {
    pub(crate) fn elements(&self) -> usize {
        self.layout.elements()
    }

    /// Whether the model can use it as it lies, for an array of this many bytes that it holds as `held`.
    pub(crate) fn is_all_of(&self, bytes: usize, held: DType) -> bool {
        let needs_no_cast = self.dtype == held && [held, DType::F32].contains(&self.model_dtype);
        needs_no_cast && self.layout.is_dense() && self.is_aligned && self.elements() * held.bytes() == bytes
    }
}

/// What a call runs of a model. One that is not [split](wavefold_ir::program::Split) has only a forward pass.
///
/// The caller gives both passes the same memory, with this much room, for what the forward pass saves. If that is too
/// little, nothing is saved, and the backward pass runs the forward one again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Pass {
    Forward { room: usize },
    Backward { room: usize },
}

/// Where one call's arrays lie.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Lent<'a> {
    /// One for each piece of the signature, of which an absent one may have any.
    pub inputs: &'a [u64],
    pub outputs: &'a [u64],
    pub workspace: u64,
    pub saved: u64,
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
