//! The edge of a model: its inputs, weights and outputs.

use wavefold_ir::program::{Input, Output, Program};
use wavefold_ir::{Extent, Shape, Type, Verify};

use super::Dense;
use super::recorder::{Checked, Handle, Recorder, Recording, TraceId, record, refuse, with_recorder};
use super::value::handles;
use crate::array::Metadata;
use crate::model::{Keys, Source};
use crate::{Array, Result};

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

/// The dimensions of an input, as in `dims!["length", "batch", 64]`: names for run-time sizes, or numbers.
#[macro_export]
macro_rules! dims {
    ($($dim:expr),* $(,)?) => { [$($crate::Dim::from($dim)),*] };
}

/// Declares what a model takes and returns, inside [`Model::trace`](crate::Model::trace).
///
/// The type asked for says how an array is seen: each `List` level takes one leading dimension, and the rest are
/// the tensor's shape. Only list levels can have run-time sizes.
#[derive(Debug)]
pub struct Io(TraceId);

impl Io {
    /// An array that every call gives.
    #[track_caller]
    pub fn input<T: Dense>(&self, name: &str, dims: impl AsRef<[Dim]>) -> T {
        self.declare(name, dims.as_ref(), Source::Required)
    }

    /// An array that is all zeros in a call that does not give it.
    #[track_caller]
    pub fn optional_input<T: Dense>(&self, name: &str, dims: impl AsRef<[Dim]>) -> T {
        self.declare(name, dims.as_ref(), Source::Optional)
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

    /// Notes where a state dict keeps a weight.
    pub(crate) fn keep_keys(&self, keys: Keys) {
        record(|recorder| {
            recorder.keys.push(keys);
            Ok(())
        });
    }

    /// Notes what a state dict records beside the weights.
    pub(crate) fn keep_metadata(&self, metadata: Metadata) {
        record(|recorder| {
            recorder.metadata.extend(metadata);
            Ok(())
        });
    }

    #[track_caller]
    fn hold<T: Dense>(&self, name: &str, array: &Array, source: fn(Array) -> Source) -> T {
        let dims: Vec<_> = array.shape().iter().copied().map(Dim::Fixed).collect();
        self.declare(name, &dims, source(array.clone()))
    }

    #[track_caller]
    fn declare<T: Dense>(&self, name: &str, dims: &[Dim], source: Source) -> T {
        T::from_handle(self.declare_levels(name, dims, T::LEVELS, source))
    }

    #[track_caller]
    pub(super) fn declare_levels(&self, name: &str, dims: &[Dim], levels: usize, source: Source) -> Handle {
        let handle = record(|recorder| {
            self.check_trace(recorder)?;
            declare(recorder, name, dims, levels, source)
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

pub(super) fn declare(
    recorder: &mut Recorder,
    name: &str,
    dims: &[Dim],
    levels: usize,
    source: Source,
) -> Checked<Handle> {
    if recorder.program.inputs.values().any(|input| input.name == name) {
        return refuse(format!("two inputs or weights are named `{name}`"), "give each its own name");
    }
    let ty = input_type(&mut recorder.program, name, dims, levels)?;
    let value = recorder.define_global(ty)?;
    recorder.program.values[value].label.name = Some(name.into());
    let is_weight = matches!(source, Source::Weight(_) | Source::Literal(_));
    recorder.program.inputs.push(Input { name: name.into(), value, is_weight });
    recorder.sources.push(source);
    Ok(recorder.handle(value))
}

fn input_type(program: &mut Program, name: &str, dims: &[Dim], levels: usize) -> Checked<Type> {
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
    Ok(Type { lists, shape: Shape(shape) })
}

/// Records `define` as a verified program, with the source of each of its inputs.
#[track_caller]
pub(crate) fn trace(define: impl FnOnce(&Io)) -> Result<Recording> {
    let recording = with_recorder(|id| define(&Io(id)), check_complete)?;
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
