//! The edge of a model: its inputs, weights and outputs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use wavefold_dsl::{Dense, Dim, Numbers, Seed, Source, Trace};

use super::weights::Keys;
use crate::array::{Array, Metadata};

/// Declares what a model takes and returns, inside [`Model::trace`](crate::Model::trace).
///
/// The type asked for says how an array is seen: each `List` level takes one leading dimension, and the rest are
/// the tensor's shape. Only list levels can have run-time sizes.
#[derive(Debug)]
pub struct Io {
    trace: Trace,
    stacks: Mutex<Stacks>,
}

/// How a state dict holds the library's stacks that a model has declared.
#[derive(Debug, Default)]
pub(crate) struct Stacks {
    pub keys: Vec<Keys>,
    pub metadata: Metadata,
}

impl Io {
    /// An array that every call gives.
    #[track_caller]
    pub fn input<T: Dense>(&self, name: &str, dims: impl AsRef<[Dim]>) -> T {
        self.trace.input(name, dims.as_ref(), None, Source::Required)
    }

    /// An array that is all zeros in a call that does not give it.
    #[track_caller]
    pub fn optional_input<T: Dense>(&self, name: &str, dims: impl AsRef<[Dim]>) -> T {
        self.trace.input(name, dims.as_ref(), None, Source::Optional)
    }

    /// An array that the model holds: one tensor, or a list such as one tensor per layer.
    #[track_caller]
    pub fn weight<T: Dense>(&self, name: &str, array: &Array) -> T {
        self.hold(name, array, Source::Weight)
    }

    /// An array that the model holds, but that is no weight and so is never trained, such as a mask.
    #[track_caller]
    pub fn constant<T: Dense>(&self, name: &str, array: &Array) -> T {
        self.hold(name, array, Source::Literal)
    }

    /// An array that every call returns.
    #[track_caller]
    pub fn output(&self, name: &str, value: impl Dense) {
        self.trace.output(name, value);
    }

    /// A new [`Seed`], unrelated to those before it.
    ///
    /// All come from one optional scalar input, `seed`, which a [`Trainer`](crate::Trainer) changes at every step.
    /// A call that leaves it out, or gives 0, has no dropout.
    ///
    /// ```
    /// use wavefold::{Array, Arrays, List, Model, Tensor, dims};
    ///
    /// let model = Model::trace(|io| {
    ///     let (xs, seed) = (io.input::<List<Tensor>>("xs", dims!["batch", 100]), io.seed());
    ///     io.output("ys", xs.enumerate().map(|(row, x)| x.dropout(0.5, seed.at(row))));
    /// })?;
    /// let mut inputs = Arrays::from([("xs", Array::from_fn([3, 100], |_| 1.0))]);
    /// assert_eq!(model.interpret(&inputs)?["ys"], inputs["xs"]);
    /// inputs.insert("seed", Array::new([], [7.0])?);
    /// assert!(model.interpret(&inputs)?["ys"].data().iter().all(|&y| y == 0.0 || y == 2.0));
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    #[track_caller]
    pub fn seed(&self) -> Seed {
        self.trace.seed()
    }

    pub(super) fn new(trace: Trace) -> Self {
        Self { trace, stacks: Mutex::default() }
    }

    pub(crate) fn stacks(&self) -> MutexGuard<'_, Stacks> {
        self.stacks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[track_caller]
    fn hold<T: Dense>(&self, name: &str, array: &Array, source: fn(Numbers) -> Source<Numbers>) -> T {
        let dims: Vec<_> = array.shape().iter().copied().map(Dim::Fixed).collect();
        self.trace.input(name, &dims, None, source(array.to_numbers()))
    }
}
