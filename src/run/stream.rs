//! Calls of one fixed size that allocate nothing, for threads with a deadline.

use std::fmt;

use wavefold_cpu::{Call, Outputs};
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::{Arena, Number};

use super::carries::{carry, input_named, output_named};
use crate::array::number;
use crate::{Array, Arrays, DType, Element, Error, Model, Result};

/// A model on the CPU with the inputs, outputs and state of one sequence. [`Runner::stream`](crate::Runner::stream)
/// makes one.
///
/// Unless they fail, its methods allocate nothing, take no lock and make no system call. Streams share their runner's
/// weights, and can be moved to other threads.
pub struct Stream {
    model: Model,
    call: Call,
    inputs: Arena<InputId, Input>,
    outputs: Outputs,
    /// The outputs that are not held as `f32`, rounded to it. The others are empty.
    outputs_as_f32: Outputs,
    carries: Vec<(InputId, OutputId)>,
    /// The words that each carried input started with.
    starts: Vec<Vec<f32>>,
}

/// The numbers of one input. A weight has none.
#[derive(Default)]
struct Input {
    dtype: DType,
    words: Vec<f32>,
    /// What `input_mut` lends, unless the dtype is `f32`.
    as_f32: Vec<f32>,
    /// Whether `as_f32` is newer than `words`.
    is_lent: bool,
}

impl Input {
    fn new(array: &Array) -> Self {
        let as_f32 = if array.dtype() == DType::F32 { Vec::new() } else { array.data().into() };
        Self { dtype: array.dtype(), words: array.words().into(), as_f32, is_lent: false }
    }

    fn lend(&mut self) -> &mut [f32] {
        if self.dtype == DType::F32 {
            return &mut self.words;
        }
        if !std::mem::replace(&mut self.is_lent, true) {
            store(&mut self.as_f32, DType::F32, load(&self.words, self.dtype));
        }
        &mut self.as_f32
    }

    fn take_back(&mut self, model: &Model, id: InputId) -> Result<()> {
        if self.is_lent {
            let numbers = load(&self.as_f32, DType::F32).map(|it| model.admit(id, it));
            check(numbers.clone(), self.dtype).map_err(|problem| model.unconvertible(id, &problem))?;
            store(&mut self.words, self.dtype, numbers);
            self.is_lent = false;
        }
        Ok(())
    }
}

impl Stream {
    pub(super) fn new(model: &Model, call: Call, given: &Arrays, carries: &[(&str, &str)]) -> Result<Self> {
        let arrays = model.complete(call.sizes(), given)?;
        let own = |(id, array)| if model.weight(id).is_some() { Input::default() } else { Input::new(array) };
        let carries = carries.iter().map(|&(input, output)| carry(model, Some(call.sizes()), input, output));
        let carries = carries.collect::<Result<Vec<_>>>()?;
        let mut stream = Self {
            model: model.clone(),
            inputs: arrays.iter().map(own).collect(),
            outputs: call.outputs()?,
            outputs_as_f32: model.output_specs(call.sizes()).map(|spec| match spec.dtype.words() {
                1 => Vec::new(),
                words => vec![f32::NAN; spec.words() / words],
            }),
            starts: carries.iter().map(|&(input, _)| arrays[input].words().into()).collect(),
            carries,
            call,
        };
        // A rehearsal touches all memory, so that the first step takes no page faults. That step reports a bad input.
        _ = stream.call.run(&|input| &stream.inputs[input].words, &mut stream.outputs);
        stream
            .outputs
            .values_mut()
            .chain(stream.outputs_as_f32.values_mut())
            .for_each(|output| output.fill(0.0));
        Ok(stream)
    }

    /// The numbers that the next step takes as this input. They keep their values until they are changed or carried.
    ///
    /// An input of another dtype is rounded to `f32`, and the step converts it back. [`set_input`](Self::set_input) is
    /// exact.
    pub fn input_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        Ok(self.inputs[input_named(&self.model, name)?].lend())
    }

    /// Sets all the numbers of an input, converted to its dtype. If that fails, it stays as it was.
    pub fn set_input<T: Element>(&mut self, name: &str, numbers: &[T]) -> Result<()> {
        let id = input_named(&self.model, name)?;
        let input = &mut self.inputs[id];
        check_count("input", name, input.words.len() / input.dtype.words(), numbers.len())?;
        let numbers = numbers.iter().map(|number| self.model.admit(id, number.to_number()));
        check(numbers.clone(), input.dtype).map_err(|problem| self.model.unconvertible(id, &problem))?;
        store(&mut input.words, input.dtype, numbers);
        input.is_lent = false;
        Ok(())
    }

    /// Makes one call on this thread, and copies each carried output to its input, with 0 for a subnormal number. If it
    /// fails, nothing is carried.
    pub fn step(&mut self) -> Result<()> {
        for id in self.inputs.ids() {
            self.inputs[id].take_back(&self.model, id)?;
        }
        self.call.run(&|input| &self.inputs[input].words, &mut self.outputs)?;
        for (id, words) in self.outputs.iter().filter(|&(id, _)| self.model.output_dtype(id).words() > 1) {
            store(&mut self.outputs_as_f32[id], DType::F32, load(words, self.model.output_dtype(id)));
        }
        self.carry()
    }

    fn carry(&mut self) -> Result<()> {
        let numbers = |output| load(&self.outputs[output], self.model.output_dtype(output));
        for &(input, output) in &self.carries {
            let dtype = self.inputs[input].dtype;
            if dtype != self.model.output_dtype(output) {
                check(numbers(output), dtype).map_err(|problem| self.model.unconvertible(input, &problem))?;
            }
        }
        for &(input, output) in &self.carries {
            let Input { dtype, words, .. } = &mut self.inputs[input];
            if *dtype == self.model.output_dtype(output) {
                words.copy_from_slice(&self.outputs[output]);
            } else {
                store(words, *dtype, numbers(output));
            }
            flush_subnormals(words, *dtype);
        }
        Ok(())
    }

    /// Starts a new sequence: each carried input gets the value that the stream was made with.
    pub fn reset(&mut self) {
        for (&(id, _), start) in self.carries.iter().zip(&self.starts) {
            self.inputs[id].words.copy_from_slice(start);
            self.inputs[id].is_lent = false;
        }
    }

    /// The numbers that the latest step gave for this output, as `f32`; zeros before the first.
    pub fn output(&self, name: &str) -> Result<&[f32]> {
        let id = output_named(&self.model, name)?;
        Ok(if self.model.output_dtype(id).words() == 1 {
            &self.outputs[id]
        } else {
            &self.outputs_as_f32[id]
        })
    }

    /// Copies that output to `numbers`, converted as by [`Array::to_vec`]. If that fails, they stay as they were.
    pub fn read_output<T: Element>(&self, name: &str, numbers: &mut [T]) -> Result<()> {
        let id = output_named(&self.model, name)?;
        let results = load(&self.outputs[id], self.model.output_dtype(id));
        check_count("output", name, results.len(), numbers.len())?;
        check(results.clone(), T::DTYPE)
            .map_err(|problem| Error::argument(format!("in output `{name}`, {problem}")))?;
        for (number, result) in numbers.iter_mut().zip(results) {
            *number = T::from_scalar(result.scalar.cast(result.dtype, T::DTYPE));
        }
        Ok(())
    }
}

fn load(words: &[f32], dtype: DType) -> impl ExactSizeIterator<Item = Number> + Clone {
    words.chunks_exact(dtype.words()).map(move |words| number::load(words, dtype))
}

fn check(mut numbers: impl Iterator<Item = Number>, dtype: DType) -> Result<(), String> {
    numbers.try_for_each(|it| number::check(it, dtype))
}

fn store(words: &mut [f32], dtype: DType, numbers: impl Iterator<Item = Number>) {
    words
        .chunks_exact_mut(dtype.words())
        .zip(numbers)
        .for_each(|(words, it)| number::store(words, dtype, it));
}

/// A graph of one step has no loop to flush its state, which would stay among the slow subnormals.
fn flush_subnormals(words: &mut [f32], dtype: DType) {
    match dtype.held_as() {
        DType::F32 => words.iter_mut().for_each(|word| *word = if word.is_subnormal() { 0.0 } else { *word }),
        DType::F64 => {
            let subnormal = words
                .chunks_exact_mut(dtype.words())
                .filter(|words| number::load(words, dtype).get().is_subnormal());
            subnormal.for_each(|words| words.fill(0.0));
        }
        _ => {}
    }
}

fn check_count(role: &str, name: &str, wanted: usize, given: usize) -> Result<()> {
    if wanted != given {
        return Err(Error::argument(format!("{role} `{name}` has {wanted} numbers, not {given}")));
    }
    Ok(())
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("model", &self.model).finish_non_exhaustive()
    }
}
