//! The edge of a model: its inputs, weights and outputs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use wavefold_dsl::{Dense, Dim, Numbers, Seed, Source, Trace, complain};

use super::weights::Keys;
use crate::DType;
use crate::array::{Array, Metadata};

/// Declares what a model takes and returns, inside [`Model::trace`](crate::Model::trace).
///
/// The type asked for says how an array is seen: each `List` level takes one leading dimension, and the rest are
/// the tensor's shape. Only list levels can have run-time sizes. It also sets the dtype: `f32` for a `Tensor`, `i64` for
/// an `IntTensor` and `bool` for a `BoolTensor`, whatever the dtype of the array. The methods that end in `_as` take another.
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

    /// An [`input`](Self::input) of this dtype.
    ///
    /// ```
    /// use wavefold::{Array, Arrays, DType, Model, Tensor, dims};
    ///
    /// let model = Model::trace(|io| io.output("y", io.input_as::<Tensor>("x", dims![1], DType::F64) + 1.0))?;
    /// let outputs = model.interpret(&Arrays::from([("x", Array::from_slice([1], &[1e-12])?)]))?;
    /// assert_eq!(outputs["y"].to_vec::<f64>()?, [1.0 + 1e-12]);
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    #[track_caller]
    pub fn input_as<T: Dense>(&self, name: &str, dims: impl AsRef<[Dim]>, dtype: DType) -> T {
        self.trace.input(name, dims.as_ref(), Some(dtype), Source::Required)
    }

    /// An array that is all zeros in a call that does not give it.
    #[track_caller]
    pub fn optional_input<T: Dense>(&self, name: &str, dims: impl AsRef<[Dim]>) -> T {
        self.trace.input(name, dims.as_ref(), None, Source::Optional)
    }

    /// An [`optional_input`](Self::optional_input) of this dtype.
    #[track_caller]
    pub fn optional_input_as<T: Dense>(&self, name: &str, dims: impl AsRef<[Dim]>, dtype: DType) -> T {
        self.trace.input(name, dims.as_ref(), Some(dtype), Source::Optional)
    }

    /// An array that the model holds: one tensor, or a list such as one tensor per layer.
    #[track_caller]
    pub fn weight<T: Dense>(&self, name: &str, array: &Array) -> T {
        self.weight_as(name, array, Trace::usual_dtype::<T>())
    }

    /// A [`weight`](Self::weight) of this dtype.
    #[track_caller]
    pub fn weight_as<T: Dense>(&self, name: &str, array: &Array, dtype: DType) -> T {
        self.hold(name, array, dtype, Source::Weight)
    }

    /// An array that the model holds, but that is no weight and so is never trained, such as a mask.
    #[track_caller]
    pub fn constant<T: Dense>(&self, name: &str, array: &Array) -> T {
        self.constant_as(name, array, Trace::usual_dtype::<T>())
    }

    /// A [`constant`](Self::constant) of this dtype.
    #[track_caller]
    pub fn constant_as<T: Dense>(&self, name: &str, array: &Array, dtype: DType) -> T {
        self.hold(name, array, dtype, Source::Literal)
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
    /// inputs.insert("seed", Array::from_slice([], &[7])?);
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
    fn hold<T: Dense>(
        &self,
        name: &str,
        array: &Array,
        dtype: DType,
        source: fn(Numbers) -> Source<Numbers>,
    ) -> T {
        let dims: Vec<_> = array.shape().iter().copied().map(Dim::Fixed).collect();
        let held = match array.converted(dtype) {
            Ok(held) => held,
            Err(problem) => {
                complain(
                    format!("`{name}` is declared as {dtype}, but {problem}"),
                    "declare a dtype that holds its numbers, or `cast` the array",
                );
                array.cast(dtype)
            }
        };
        self.trace.input(name, &dims, Some(dtype), source(held.to_numbers()))
    }
}
