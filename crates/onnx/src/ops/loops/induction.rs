//! Finds what a loop's body computes from the iteration number alone.
//!
//! Exporters write a scan as a `while` loop: a counter, a test of it, and a Gather at it. Seeing through those gives the
//! trip count and the scanned lists, which the scheduler needs to find a wavefront.

use std::collections::HashMap;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::DType;

use crate::context::Context;
use crate::proto::{self, Graph, Node};
use crate::size::Size;
use crate::stored::dtype_numbered;
use crate::value::Value;

/// Larger strides are left to the model, so that none overflows.
const LARGEST_STRIDE: u64 = 1 << 16;
const MOST_ENDS: usize = 8;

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

    fn times(&self, other: &Self) -> Option<Self> {
        let factor = i64::from(i16::try_from(other.start.fixed().filter(|_| other.stride == 0)?).ok()?);
        let stride = self.stride * factor;
        (stride.unsigned_abs() <= LARGEST_STRIDE).then(|| Self { start: self.start.scaled(factor), stride })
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
    /// It is false from the iteration that has any of these numbers on. They may be negative.
    pub ends: Vec<Size>,
    /// Whether it is true in every iteration before those.
    pub is_exact: bool,
}

impl Condition {
    pub const TRUE: Self = Self { ends: Vec::new(), is_exact: true };

    fn is_false(&self) -> bool {
        self.ends.iter().any(|end| end.is_at_most(0))
    }

    fn and(mut self, other: Self) -> Self {
        for end in other.ends {
            // Leaving one out only makes the bound looser.
            if self.ends.len() == MOST_ENDS {
                return Self { is_exact: false, ..self };
            }
            if !self.ends.contains(&end) {
                self.ends.push(end);
            }
        }
        Self { is_exact: self.is_exact && other.is_exact, ..self }
    }
}

#[derive(Clone)]
pub(super) enum Fact {
    Scalar(Progression),
    /// The same as a vector of one element, which is what Slice takes.
    Vector(Progression),
    Condition(Condition),
    /// A scalar that a branch of an If defines.
    Constant(Value),
}

/// The facts about a body's values, by name.
pub(super) struct Induction<'a> {
    pub context: &'a Context<'a>,
    pub facts: HashMap<&'a str, Fact>,
    /// Finds a tensor that is the same in every iteration.
    pub invariant: &'a dyn Fn(&str) -> Option<Value>,
}

impl<'a> Induction<'a> {
    fn fact(&self, name: &str) -> Option<Fact> {
        self.facts.get(name).cloned().or_else(|| (self.invariant)(name).map(Fact::Constant))
    }

    pub fn scalar(&self, name: &str) -> Option<Progression> {
        match self.fact(name)? {
            Fact::Scalar(progression) => Some(progression),
            Fact::Constant(value) => Progression::fixed(&value),
            _ => None,
        }
    }

    pub fn vector(&self, name: &str) -> Option<Progression> {
        match self.fact(name)? {
            Fact::Vector(progression) => Some(progression),
            Fact::Constant(value) if value.shape() == [1.into()] => {
                Some(Progression { start: value.size_at(0)?, stride: 0 })
            }
            _ => None,
        }
    }

    pub fn condition(&self, name: &str) -> Condition {
        match self.fact(name) {
            Some(Fact::Condition(condition)) => condition,
            Some(Fact::Constant(value)) if value.is_zero() => {
                Condition { ends: vec![0.into()], is_exact: true }
            }
            Some(Fact::Constant(value)) if value.uniform().is_some() => Condition::TRUE,
            _ => Condition::default(),
        }
    }

    /// Adds what follows for a node's results.
    pub fn learn(&mut self, node: &'a Node) -> Outcome<()> {
        let facts = match &*node.op_type {
            _ if !proto::is_standard(&node.domain) => Vec::new(),
            "If" => self.of_branches(node)?.into_iter().map(Fact::Condition).collect(),
            _ => Vec::from_iter(self.of_operator(node)?),
        };
        // The other branch of an If may have used the same names.
        node.output.iter().for_each(|name| drop(self.facts.remove(&**name)));
        self.facts.extend(node.output.iter().map(String::as_str).zip(facts));
        Ok(())
    }

    fn of_operator(&self, node: &Node) -> Outcome<Option<Fact>> {
        let attribute =
            |name| node.attribute.iter().find(|it| it.name == name && it.ref_attr_name.is_empty());
        let sum = |a: &str, b: &str, sign| self.scalar(a)?.plus(&self.scalar(b)?, sign);
        let product = |a: &str, b: &str| self.scalar(a)?.times(&self.scalar(b)?);
        Ok(match (&*node.op_type, &node.input[..]) {
            ("Constant", []) => attribute("value").and_then(|value| self.constant(value.t.as_ref()?)),
            ("Identity", [x]) => self.fact(x),
            ("Cast", [x]) => match attribute("to").and_then(|to| dtype_numbered(to.i).ok()) {
                Some(DType::I32 | DType::I64 | DType::F32 | DType::F64) => self.scalar(x).map(Fact::Scalar),
                Some(DType::Bool) => Some(Fact::Condition(self.condition(x))),
                _ => None,
            },
            ("Unsqueeze", [x, ..]) => self.scalar(x).map(Fact::Vector),
            ("Add", [a, b]) => sum(a, b, 1).map(Fact::Scalar),
            ("Sub", [a, b]) => sum(a, b, -1).map(Fact::Scalar),
            ("Mul", [a, b]) => product(a, b).or_else(|| product(b, a)).map(Fact::Scalar),
            ("Less", [a, b]) | ("Greater", [b, a]) => is_above(sum(b, a, -1), 0)?.map(Fact::Condition),
            ("LessOrEqual", [a, b]) | ("GreaterOrEqual", [b, a]) => {
                is_above(sum(b, a, -1), -1)?.map(Fact::Condition)
            }
            ("And", [a, b]) => Some(Fact::Condition(self.condition(a).and(self.condition(b)))),
            _ => None,
        })
    }

    fn constant(&self, tensor: &proto::Tensor) -> Option<Fact> {
        let known = tensor.dims.is_empty().then(|| self.context.read("", tensor))?.ok()?;
        Some(Fact::Constant(known.into()))
    }

    /// The results of an If as conditions. TorchScript writes `and` and `break` with a branch that is false.
    fn of_branches(&mut self, node: &'a Node) -> Outcome<Vec<Condition>> {
        let graph = |name| node.attribute.iter().find(|it| it.name == name)?.g.as_deref();
        let ([test], Some(yes), Some(no)) = (&node.input[..], graph("then_branch"), graph("else_branch"))
        else {
            return Ok(Vec::new());
        };
        let (test, yes, no) = (self.condition(test), self.of_branch(yes)?, self.of_branch(no)?);
        let results = yes.into_iter().zip(no).map(|(yes, no)| match (yes.is_false(), no.is_false()) {
            (_, true) => test.clone().and(yes),
            (true, _) => Condition { is_exact: false, ..no },
            _ => Condition::default(),
        });
        Ok(results.collect())
    }

    fn of_branch(&mut self, graph: &'a Graph) -> Outcome<Vec<Condition>> {
        for tensor in &graph.initializer {
            self.facts.remove(&*tensor.name);
            self.facts.extend(self.constant(tensor).map(|fact| (&*tensor.name, fact)));
        }
        graph.node.iter().try_for_each(|node| self.learn(node))?;
        Ok(graph.output.iter().map(|info| self.condition(&info.name)).collect())
    }
}

/// The condition that a falling margin is still above `floor`.
fn is_above(margin: Option<Progression>, floor: i64) -> Outcome<Option<Condition>> {
    let Some(Progression { start, stride: stride @ ..0 }) = margin else { return Ok(None) };
    let room = &start + -floor;
    let end = if stride == -1 { room } else { (&room + (-stride - 1)).over(-stride)? };
    Ok(Some(Condition { ends: vec![end], is_exact: true }))
}
