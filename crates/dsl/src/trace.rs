//! The edge of a model: its inputs, weights and outputs.

use std::fmt;

use wavefold_ir::program::{Input, Output, Program};
use wavefold_ir::{DType, Extent, Shape, Type, Verify};

use crate::recorder::{Checked, Handle, Recorder, TraceId, complain, record, refuse, with_recorder};
use crate::recording::{Numbers, Recording, Source, TraceError};
use crate::value::{Dense, handles};

/// One dimension of an input. [`dims!`](crate::dims) makes them from numbers and names.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// The same in every call.
    Fixed(usize),
    /// Read from the inputs of each call. Dimensions of one name are equal.
    Named(String),
}

impl From<usize> for Dim {
    fn from(length: usize) -> Self {
        Self::Fixed(length)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(length) => length.fmt(f),
            Self::Named(name) => f.pad(name),
        }
    }
}

/// The dimensions of an input, as in `dims!["length", "batch", 64]`: names for run-time sizes, or numbers.
#[macro_export]
macro_rules! dims {
    ($($dim:expr),* $(,)?) => { [$($crate::Dim::from($dim)),*] };
}

/// A trace in progress, which declares what its model takes and returns.
///
/// The type asked for says how an array is seen: each `List` level takes one leading dimension.
#[derive(Debug)]
pub struct Trace(TraceId);

impl Trace {
    /// An array that a call gives, or that the model holds in this shape and [dtype](Self::usual_dtype).
    #[track_caller]
    pub fn input<T: Dense>(
        &self,
        name: &str,
        dims: &[Dim],
        dtype: Option<DType>,
        source: Source<Numbers>,
    ) -> T {
        let dtype = dtype.unwrap_or(T::DTYPE);
        if (dtype.is_float(), dtype.is_integer()) != (T::DTYPE.is_float(), T::DTYPE.is_integer()) {
            let problem = format!("`{name}` is declared as {dtype}, but used as a tensor of {}", T::DTYPE);
            complain(
                problem,
                "use `Tensor` for floats, `IntTensor` for integers and `BoolTensor` for booleans",
            );
        }
        T::from_handle(self.declare_levels(name, dims, T::LEVELS, dtype, source))
    }

    /// The dtype of an input that names none.
    pub fn usual_dtype<T: Dense>() -> DType {
        T::DTYPE
    }

    /// An array that every call returns.
    #[track_caller]
    pub fn output(&self, name: &str, value: impl Dense) {
        let handle = handles(&value)[0];
        record(|recorder| {
            self.check_trace(recorder)?;
            let value = recorder.resolve(handle)?;
            if recorder.depth() > 0 {
                let problem = format!("output `{name}` is declared inside a loop");
                return refuse(
                    problem,
                    "return the value from the loop's body, and output the loop's result",
                );
            }
            if recorder.program.outputs.values().any(|output| output.name == name) {
                return refuse(format!("two outputs are named `{name}`"), "give each its own name");
            }
            Ok(recorder.program.outputs.push(Output { name: name.into(), value }))
        });
    }

    #[track_caller]
    pub(crate) fn declare_levels(
        &self,
        name: &str,
        dims: &[Dim],
        levels: usize,
        dtype: DType,
        source: Source<Numbers>,
    ) -> Handle {
        let handle = record(|recorder| {
            self.check_trace(recorder)?;
            declare(recorder, name, dims, levels, dtype, source)
        });
        handle.unwrap_or_default()
    }

    fn check_trace(&self, recorder: &Recorder) -> Checked<()> {
        if recorder.id != self.0 {
            return refuse(
                "this `io` belongs to another trace",
                "use the one that this `Model::trace` gives",
            );
        }
        Ok(())
    }
}

pub(crate) fn declare(
    recorder: &mut Recorder,
    name: &str,
    dims: &[Dim],
    levels: usize,
    dtype: DType,
    source: Source<Numbers>,
) -> Checked<Handle> {
    if recorder.input_names.insert(name.into(), 2).is_some() {
        return refuse(format!("two inputs or weights are named `{name}`"), "give each its own name");
    }
    let ty = input_type(&mut recorder.program, name, dims, levels, dtype)?;
    let value = recorder.define_global(ty)?;
    recorder.program.values[value].label.name = Some(name.into());
    let is_weight = matches!(source, Source::Weight(_) | Source::Literal(_));
    recorder.program.inputs.push(Input { name: name.into(), value, is_weight });
    recorder.sources.push(source);
    Ok(recorder.handle(value))
}

fn input_type(program: &mut Program, name: &str, dims: &[Dim], levels: usize, dtype: DType) -> Checked<Type> {
    if dims.len() < levels {
        let problem = format!("`{name}` is used as {levels} levels of lists, but has rank {}", dims.len());
        return refuse(problem, "give one dimension for each `List` level, then the tensor's shape");
    }
    let (mut lists, mut shape) = (Vec::new(), Vec::new());
    for (index, dim) in dims.iter().enumerate() {
        match (dim, index < levels) {
            (Dim::Fixed(0), _) => {
                return refuse(
                    format!("`{name}` has a dimension of 0"),
                    "make every fixed dimension at least 1",
                );
            }
            (&Dim::Fixed(length), true) => lists.push(Extent::Fixed(length)),
            (&Dim::Fixed(length), false) => shape.push(length),
            (Dim::Named(size), true) => {
                let known = program
                    .sizes
                    .ids()
                    .find(|&id| program.sizes[id] == *size && !program.formulas.derives(id));
                lists.push(Extent::Named(known.unwrap_or_else(|| program.sizes.push(size.clone()))));
            }
            (Dim::Named(size), false) => {
                let problem =
                    format!("a tensor's shape is static, but `{name}` has the run-time size `{size}` in it");
                return refuse(problem, "add a `List` level for each dimension up to the last named one");
            }
        }
    }
    Ok(Type { lists, shape: Shape(shape), dtype })
}

/// Records `define` as a verified program, with the source of each of its inputs.
#[track_caller]
pub fn trace(define: impl FnOnce(Trace)) -> Result<Recording, TraceError> {
    let recording = with_recorder(|id| define(Trace(id)), check_complete)?;
    Ok(Recording { program: recording.program.verified_after("trace"), ..recording })
}

fn check_complete(recorder: &mut Recorder) -> Checked<()> {
    let program = &recorder.program;
    if program.outputs.is_empty() {
        return refuse("the model has no outputs", "declare one with `io.output`");
    }
    for (size, name) in program.sizes.iter().filter(|&(size, _)| !program.formulas.derives(size)) {
        let mut required =
            program.inputs.iter().filter(|&(id, _)| matches!(recorder.sources[id], Source::Required));
        if !required.any(|(_, input)| program.ty(input.value).lists.contains(&Extent::Named(size))) {
            let problem =
                format!("only optional inputs have the size `{name}`, so a call may leave it unknown");
            return refuse(problem, "check its spelling, or declare one of them with `io.input`");
        }
    }
    Ok(())
}
