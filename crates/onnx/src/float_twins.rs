//! Integers that were computed as floats, as a quantised graph's are. What casts them back takes those floats instead,
//! and the model then never makes the integers.

use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::DType;

use crate::context::Context;
use crate::data::Data;
use crate::value::Value;

pub(crate) struct FloatTwin {
    integers: Data,
    floats: Value,
}

impl Context<'_> {
    /// Floats that are whole, and lie within an integer dtype, as numbers of that.
    pub fn with_twin(&self, floats: Value, dtype: DType) -> Outcome<Value> {
        let integers = self.cast(&floats, dtype)?;
        self.note_twin(&integers, floats);
        Ok(integers)
    }

    pub fn note_twin(&self, integers: &Value, floats: Value) {
        if let Some(integers) = integers.as_data().filter(|it| it.term.number().is_none()).cloned() {
            self.float_twins.borrow_mut().push(FloatTwin { integers, floats });
        }
    }

    /// The same numbers in `F32`, if they were computed so.
    pub fn twin(&self, value: &Value) -> Option<Value> {
        let data = value.as_data().filter(|it| it.dtype.is_integer() && it.term.number().is_none())?;
        let is_same = |other: &Data| {
            raw::are_same(other.term.tensor(), data.term.tensor()) && other.frame == data.frame
        };
        self.float_twins.borrow().iter().rfind(|twin| is_same(&twin.integers)).map(|twin| twin.floats.clone())
    }

    /// Gives a sum in `I32` a twin if one of its sides has one, as a quantised product does that meets its bias.
    pub fn note_sum(&self, sides: &[Value], sum: &Value) -> Outcome<()> {
        if let [a, b] = sides
            && sum.dtype() == DType::I32
            && sides.iter().any(|side| self.twin(side).is_some())
        {
            self.note_twin(
                sum,
                self.zipped(&self.cast(a, DType::F32)?, &self.cast(b, DType::F32)?, |a, b| a + b)?,
            );
        }
        Ok(())
    }
}
