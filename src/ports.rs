//! What a model takes and returns.

use std::fmt;

use wavefold_ir::program::ValueId;
use wavefold_ir::{Extent, join};

use crate::model::{Source, extents};
use crate::{DType, Dim, Model};

/// An input or an output of a model. `Display` gives it as `input [length, batch, 40]`, or with any dtype but `f32` as
/// `lengths [batch] i64`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name among a call's [`Arrays`](crate::Arrays).
    pub name: String,
    /// Its dimensions, outermost first. A size that follows from others is named by its formula.
    pub dims: Vec<Dim>,
    /// The kind of its numbers. An input that is given in another is converted.
    pub dtype: DType,
    /// Whether it is an input that is zeros when a call leaves it out.
    pub is_optional: bool,
}

impl Model {
    /// The arrays that a call takes. Weights are not among them.
    ///
    /// ```
    /// use wavefold::models::{Kind, Stack};
    ///
    /// let stack = Stack::new(Kind::Gru, 32, 3).input_width(40);
    /// let inputs = stack.model(&stack.random_weights(1)?)?.inputs();
    /// assert_eq!(inputs[0].to_string(), "input [length, batch, 40]");
    /// assert_eq!(inputs[1].to_string(), "h_0 [3, batch, 32] (optional)");
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn inputs(&self) -> Vec<Port> {
        let inputs =
            self.program().inputs.iter().filter(|(_, it)| !it.is_weight && !self.is_hidden(&it.name));
        let is_optional = |id| matches!(self.source(id), Source::Optional);
        inputs.map(|(id, input)| self.port(&input.name, input.value, is_optional(id))).collect()
    }

    /// The arrays that a call returns.
    pub fn outputs(&self) -> Vec<Port> {
        self.program().outputs.values().map(|output| self.port(&output.name, output.value, false)).collect()
    }

    fn port(&self, name: &str, value: ValueId, is_optional: bool) -> Port {
        let dims = extents(self.program().ty(value)).map(|extent| match extent {
            Extent::Fixed(length) => Dim::Fixed(length),
            Extent::Named(size) => Dim::Named(self.program().sizes[size].clone()),
        });
        Port { name: name.into(), dims: dims.collect(), dtype: self.program().ty(value).dtype, is_optional }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let optional = if self.is_optional { " (optional)" } else { "" };
        let dtype = if self.dtype == DType::F32 { String::new() } else { format!(" {}", self.dtype) };
        f.pad(&format!("{} [{}]{dtype}{optional}", self.name, join(&self.dims, ", ")))
    }
}
