//! What tracing gives: a program with the numbers that it holds, or the first mistake.

use std::panic::Location;
use std::sync::Arc;

use wavefold_ir::program::{InputId, Program};
use wavefold_ir::{Arena, DType, Data};

/// A finished trace.
pub struct Recording {
    /// The verified program.
    pub program: Program,
    /// Where each of its inputs comes from.
    pub sources: Arena<InputId, Source<Numbers>>,
}

/// The numbers of an array that a model holds.
#[derive(Clone, Debug)]
pub struct Numbers {
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    /// The kind of its numbers.
    pub dtype: DType,
    /// As many as the shape holds, in row-major order.
    pub data: Arc<Data>,
}

/// Where the numbers of a program's input come from.
#[derive(Clone, Debug)]
pub enum Source<A> {
    /// Every call gives them.
    Required,
    /// A call gives them, or else they are zeros.
    Optional,
    /// The model holds them.
    Weight(A),
    /// The same for numbers that an importer made up or that count something, which are neither shown nor trained.
    Literal(A),
}

impl<A> Source<A> {
    /// The same source, with any numbers in another form.
    pub fn map<B>(&self, convert: impl FnOnce(&A) -> B) -> Source<B> {
        match self {
            Self::Required => Source::Required,
            Self::Optional => Source::Optional,
            Self::Weight(numbers) => Source::Weight(convert(numbers)),
            Self::Literal(numbers) => Source::Literal(convert(numbers)),
        }
    }
}

/// A rule of the language that a model's code broke.
#[derive(Debug)]
pub struct TraceError {
    /// The rule, and the types that broke it.
    pub problem: String,
    /// The line of the model's code.
    pub location: &'static Location<'static>,
    /// What to do about it.
    pub remedy: &'static str,
}
