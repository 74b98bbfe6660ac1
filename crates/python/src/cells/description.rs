//! Cells as lists of operations on one row of the batch. `wavefold/_compile/description.py` writes them, and
//! `wavefold/_graph.py` lists the operations.

use serde::{Deserialize, Deserializer, de};
use wavefold::DType;
use wavefold::internal::raw;

#[derive(Deserialize)]
pub struct Description {
    pub is_batch_first: bool,
    pub is_reversed: bool,
    pub layers: Vec<Layer>,
}

#[derive(Deserialize)]
pub struct Layer {
    pub operations: Vec<Operation>,
    /// One for each `carry` among the operations.
    pub carries: Vec<Returned>,
    pub ys: Vec<Returned>,
    /// The user's line of each operation. Only a description that is to be explained has them.
    #[serde(default)]
    pub lines: Vec<Option<String>>,
}

#[derive(Deserialize, PartialEq, Default)]
pub struct Operation {
    pub op: String,
    /// The positions of earlier operations.
    pub args: Vec<usize>,
    /// Without leading dimensions of 1.
    pub shape: Vec<usize>,
    #[serde(deserialize_with = "by_name")]
    pub dtype: DType,
    /// Counted from the end.
    #[serde(default)]
    pub axes: Vec<i64>,
    /// A float is given by the bits of its `f64`.
    #[serde(default)]
    pub numbers: Vec<i64>,
    #[serde(default)]
    pub text: Option<String>,
}

#[derive(Deserialize)]
pub struct Returned {
    /// The position of its operation.
    pub value: usize,
    /// That of the caller's tensor, if the description decides it.
    #[serde(deserialize_with = "some_by_name")]
    pub dtype: Option<DType>,
}

fn by_name<'a, D: Deserializer<'a>>(deserializer: D) -> Result<DType, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
}

fn some_by_name<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<DType>, D::Error> {
    by_name(deserializer).map(Some)
}

impl Description {
    /// Whether there are layers and steps, and each position is that of an earlier operation.
    pub fn is_whole(&self) -> bool {
        let has_steps = self.layers.first().is_some_and(|bottom| bottom.named("x").next().is_some());
        has_steps && self.layers.iter().all(Layer::refers_backwards)
    }

    pub fn uses(&self, op: &str) -> bool {
        self.layers.iter().any(|layer| layer.named(op).next().is_some())
    }
}

impl Layer {
    pub fn named<'a>(&'a self, op: &'a str) -> impl Iterator<Item = &'a Operation> {
        self.operations.iter().filter(move |operation| operation.op == op)
    }

    /// Whether both compute the same, in whatever dtypes they return it.
    pub fn is_like(&self, other: &Self) -> bool {
        self.operations == other.operations && self.returned().eq(other.returned())
    }

    fn returned(&self) -> impl Iterator<Item = usize> {
        self.carries.iter().chain(&self.ys).map(|returned| returned.value)
    }

    fn refers_backwards(&self) -> bool {
        let mut operations = self.operations.iter().enumerate();
        operations.all(|(at, operation)| operation.args.iter().all(|&arg| arg < at))
            && self.returned().all(|at| at < self.operations.len())
            && self.named("carry").count() == self.carries.len()
    }
}

impl Operation {
    /// Its first number, as a float.
    pub fn float(&self) -> Option<f64> {
        Some(f64::from_bits(self.numbers.first()?.cast_unsigned()))
    }

    /// What a call says if this check fails. Its last line, the user's place, is given to the trace.
    pub fn complaint(&self) -> Option<&str> {
        let text = self.text.as_deref()?;
        let (complaint, place) = text.split_once("\n  at ").unwrap_or((text, "wavefold.scan"));
        raw::set_subject(place);
        Some(complaint)
    }

    /// Its numbers, which must not be negative.
    pub fn sizes(&self) -> Option<Vec<usize>> {
        self.numbers.iter().map(|&number| number.try_into().ok()).collect()
    }
}
