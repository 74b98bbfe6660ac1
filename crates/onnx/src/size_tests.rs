//! Booleans that only compare run-time sizes. The model computes them, but a loop that begins on one needs its meaning.

use wavefold_dsl::{Tensor, raw};

use crate::context::Context;
use crate::size::Size;
use crate::value::Value;

pub(crate) struct SizeTest {
    result: Tensor,
    /// It holds in the calls in which all of these are positive.
    margins: Vec<Size>,
}

impl Context<'_> {
    /// The margins of a single boolean, if it is a constant or such a test.
    pub fn margins(&self, value: &Value) -> Option<Vec<Size>> {
        if value.uniform().is_some() {
            return Some(if value.is_zero() { vec![0.into()] } else { Vec::new() });
        }
        let (tensor, tests) = (single(value)?, self.size_tests.borrow());
        tests.iter().rfind(|test| raw::are_same(test.result, tensor)).map(|test| test.margins.clone())
    }

    /// Remembers the result of an operator, if it is such a test.
    pub fn note_size_test(&self, operator: &str, inputs: &[Value], result: &Value) {
        let (Some(result), [a, b]) = (single(result), inputs) else { return };
        let excess = |more: &Value, less: &Value, extra: i64| {
            Some(vec![&(&more.size_at(0)? - &less.size_at(0)?) + extra])
        };
        let margins = match operator {
            "Greater" => excess(a, b, 0),
            "Less" => excess(b, a, 0),
            "GreaterOrEqual" => excess(a, b, 1),
            "LessOrEqual" => excess(b, a, 1),
            "And" => self.margins(a).zip(self.margins(b)).map(|(mut first, second)| {
                first.retain(|margin| !second.contains(margin));
                [first, second].concat()
            }),
            _ => None,
        };
        self.size_tests.borrow_mut().extend(margins.map(|margins| SizeTest { result, margins }));
    }
}

/// The tensor of a value that the model computes, if that has one element.
fn single(value: &Value) -> Option<Tensor> {
    let is_single = value.uniform().is_none() && value.shape().iter().all(|size| size.is(1));
    Some(value.as_data().filter(|_| is_single)?.term.tensor())
}
