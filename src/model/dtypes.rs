//! Arrays that are given in another dtype than the model takes.

use wavefold_ir::Number;
use wavefold_ir::program::{InputId, OutputId};

use crate::array::number;
use crate::{Array, Arrays, DType, Error, Model, Result};

impl Model {
    /// The dtype of an input or a weight.
    pub(crate) fn dtype(&self, input: InputId) -> DType {
        self.program.ty(self.program.inputs[input].value).dtype
    }

    pub(crate) fn output_dtype(&self, output: OutputId) -> DType {
        self.program.ty(self.program.outputs[output].value).dtype
    }

    /// The input of this name, unless the model holds it.
    pub(crate) fn find_input(&self, name: &str) -> Option<InputId> {
        self.program
            .inputs
            .iter()
            .find_map(|(id, input)| (input.name == name && !input.is_weight).then_some(id))
    }

    /// An array in the dtype of this input or weight. Only floats are rounded.
    pub(crate) fn convert(&self, input: InputId, array: &Array) -> Result<Array> {
        let dtype = self.dtype(input);
        if array.dtype() != dtype && self.padded_indices.contains(&input) {
            let indices =
                array.numbers().map(|it| self.admit(input, it)).map(|it| it.scalar.cast(it.dtype, dtype));
            return Array::from_scalars(array.shape().into(), dtype, indices);
        }
        array.converted(dtype).map_err(|problem| self.unconvertible(input, &problem))
    }

    /// The number itself, or -1 if it is no integer but may be the [padding](super::padding) of this input.
    pub(crate) fn admit(&self, input: InputId, given: Number) -> Number {
        let is_wild = self.padded_indices.contains(&input) && !number::fits(given, DType::I64);
        if is_wild { Number::integer(-1, DType::I64) } else { given }
    }

    /// The same for a call's inputs. Unknown ones stay, for [`bind`](Self::bind) to refuse.
    pub(crate) fn convert_inputs(&self, given: &Arrays) -> Result<Arrays> {
        let converted = given.iter().map(|(name, array)| match self.find_input(name) {
            Some(input) => Ok((name, self.convert(input, array)?)),
            None => Ok((name, array.clone())),
        });
        converted.collect()
    }

    pub(crate) fn unconvertible(&self, input: InputId, problem: &str) -> Error {
        let (dtype, input) = (self.dtype(input), &self.program.inputs[input]);
        let problem = format!("`{}` takes {dtype}, but {problem}", input.name);
        if input.is_weight {
            Error::weights(format!("weight {problem}"))
        } else {
            Error::input(format!("input {problem}"))
        }
    }
}
