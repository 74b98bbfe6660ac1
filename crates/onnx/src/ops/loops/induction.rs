//! Finds what a loop's body computes from the iteration number alone.
//!
//! Exporters write a scan as a `while` loop: a counter, a test of it, and a Gather at it. Seeing through those gives the
//! trip count and the scanned lists, which the scheduler needs to find a wavefront.

use std::collections::HashMap;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::DType;

use crate::proto::{self, Node};
use crate::size::Size;
use crate::stored::dtype_numbered;
use crate::value::Value;

/// Larger strides are left to the model, so that none overflows.
const LARGEST_STRIDE: u64 = 1 << 16;

/// The scalar that is `start + stride * i` in iteration `i`.
#[derive(Clone)]
pub(super) struct Progression {
    pub start: Size,
    pub stride: i64,
}

impl Progression {
    pub fn fixed(value: &Value) -> Option<Self> {
        let start = (value.rank() == 0).then(|| value.size_at(0))??;
        Some(Self { start, stride: 0 })
    }

    pub fn at(&self, iteration: &Size) -> Size {
        &self.start + &iteration.scaled(self.stride)
    }

    fn plus(&self, other: &Self, sign: i64) -> Option<Self> {
        let start = (&self.start + &other.start.scaled(sign)).bounded().ok()?;
        let stride = self.stride + sign * other.stride;
        (stride.unsigned_abs() <= LARGEST_STRIDE).then_some(Self { start, stride })
    }
}

/// What is known of a condition.
#[derive(Clone, Default)]
pub(super) struct Condition {
    /// It is false in the iteration that has any of these numbers. They may be negative, which counts as 0.
    pub ends: Vec<Size>,
    /// Whether it is true in every iteration before those.
    pub is_exact: bool,
}

impl Condition {
    pub const TRUE: Self = Self { ends: Vec::new(), is_exact: true };
}

/// The facts about a body's values, by name.
pub(super) struct Induction<'a> {
    pub progressions: HashMap<&'a str, Progression>,
    pub conditions: HashMap<&'a str, Condition>,
    /// Finds a tensor that is the same in every iteration.
    pub invariant: &'a dyn Fn(&str) -> Option<Value>,
}

impl<'a> Induction<'a> {
    pub fn progression(&self, name: &str) -> Option<Progression> {
        self.progressions.get(name).cloned().or_else(|| Progression::fixed(&(self.invariant)(name)?))
    }

    pub fn condition(&self, name: &str) -> Condition {
        let is_true = |value: Value| value.uniform().is_some() && !value.is_zero();
        match self.conditions.get(name) {
            Some(condition) => condition.clone(),
            None if (self.invariant)(name).is_some_and(is_true) => Condition::TRUE,
            None => Condition::default(),
        }
    }

    /// Adds what follows for a node's result.
    pub fn learn(&mut self, node: &'a Node) -> Outcome<()> {
        let ([output], true) = (&node.output[..], proto::is_standard(&node.domain)) else { return Ok(()) };
        let target = node.attribute.iter().find(|it| it.name == "to" && it.ref_attr_name.is_empty());
        let target = target.and_then(|attribute| dtype_numbered(attribute.i).ok());
        let sum = |a: &str, b: &str, sign| self.progression(a)?.plus(&self.progression(b)?, sign);
        let (mut progression, mut condition) = (None, None);
        match (&*node.op_type, &node.input[..]) {
            ("Identity", [x]) => (progression, condition) = (self.progression(x), Some(self.condition(x))),
            ("Cast", [x]) => match target {
                Some(DType::I32 | DType::I64 | DType::F32 | DType::F64) => progression = self.progression(x),
                Some(DType::Bool) => condition = Some(self.condition(x)),
                _ => {}
            },
            ("Add", [a, b]) => progression = sum(a, b, 1),
            ("Sub", [a, b]) => progression = sum(a, b, -1),
            ("Less", [a, b]) | ("Greater", [b, a]) => condition = is_above(sum(b, a, -1), 0)?,
            ("LessOrEqual", [a, b]) | ("GreaterOrEqual", [b, a]) => condition = is_above(sum(b, a, -1), -1)?,
            ("And", [a, b]) => {
                let (a, b) = (self.condition(a), self.condition(b));
                let mut ends = a.ends;
                for end in b.ends {
                    if !ends.contains(&end) {
                        ends.push(end);
                    }
                }
                condition = Some(Condition { ends, is_exact: a.is_exact && b.is_exact });
            }
            _ => {}
        }
        self.progressions.extend(progression.map(|it| (&**output, it)));
        self.conditions.extend(condition.map(|it| (&**output, it)));
        Ok(())
    }
}

/// The condition that a falling margin is still above `floor`.
fn is_above(margin: Option<Progression>, floor: i64) -> Outcome<Option<Condition>> {
    let Some(Progression { start, stride: stride @ ..0 }) = margin else { return Ok(None) };
    let room = &start + -floor;
    let end = if stride == -1 { room } else { (&room + (-stride - 1)).over(-stride)? };
    Ok(Some(Condition { ends: vec![end], is_exact: true }))
}
