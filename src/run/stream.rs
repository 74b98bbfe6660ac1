//! Calls of one fixed size that allocate nothing, for threads with a deadline.

use std::fmt;

use wavefold_cpu::{Call, Outputs};
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::{Arena, Sizes};

use crate::error::quoted;
use crate::{Array, Arrays, Error, Model, Result};

/// A model on the CPU with the inputs, outputs and state of one sequence. [`Runner::stream`](crate::Runner::stream)
/// makes one.
///
/// Unless they fail, [`input_mut`](Self::input_mut), [`step`](Self::step) and [`output`](Self::output) allocate
/// nothing, take no lock and make no system call. Streams share their runner's weights, and can be moved to other
/// threads.
pub struct Stream {
    model: Model,
    call: Call,
    /// Empty for a weight.
    inputs: Arena<InputId, Vec<f32>>,
    outputs: Outputs,
    carries: Vec<(InputId, OutputId)>,
}

impl Stream {
    pub(super) fn new(model: &Model, call: Call, given: &Arrays, carries: &[(&str, &str)]) -> Result<Self> {
        let arrays = model.complete(call.sizes(), given)?;
        let own = |(id, array): (_, &Array)| {
            if model.weight(id).is_some() { Vec::new() } else { array.data().into() }
        };
        let carries = carries.iter().map(|&(input, output)| carry(model, call.sizes(), input, output));
        let mut stream = Self {
            model: model.clone(),
            inputs: arrays.iter().map(own).collect(),
            outputs: call.outputs()?,
            carries: carries.collect::<Result<_>>()?,
            call,
        };
        // A rehearsal touches all memory, so that the first step takes no page faults. That step reports a bad input.
        _ = stream.call.run(&|input| &stream.inputs[input], &mut stream.outputs);
        stream.outputs.values_mut().for_each(|output| output.fill(0.0));
        Ok(stream)
    }

    /// The numbers that the next step takes as this input. They keep their values until they are changed or carried.
    pub fn input_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        Ok(&mut self.inputs[input_named(&self.model, name)?])
    }

    /// Makes one call on this thread, and copies each carried output to its input, with 0 for a subnormal number. If it
    /// fails, nothing is carried.
    pub fn step(&mut self) -> Result<()> {
        self.call.run(&|input| &self.inputs[input], &mut self.outputs)?;
        for &(input, output) in &self.carries {
            // A graph of one step has no loop to flush its state, which would stay among the slow subnormals.
            for (state, &next) in self.inputs[input].iter_mut().zip(self.outputs[output].iter()) {
                *state = if next.is_subnormal() { 0.0 } else { next };
            }
        }
        Ok(())
    }

    /// The numbers that the latest step gave for this output; zeros before the first.
    pub fn output(&self, name: &str) -> Result<&[f32]> {
        Ok(&self.outputs[output_named(&self.model, name)?])
    }
}

fn carry(model: &Model, sizes: &Sizes, input: &str, output: &str) -> Result<(InputId, OutputId)> {
    let (program, to, from) = (model.program(), input_named(model, input)?, output_named(model, output)?);
    let [wanted, given] = [program.inputs[to].value, program.outputs[from].value]
        .map(|value| program.ty(value).dimensions(sizes));
    if wanted != given {
        return Err(Error::argument(format!(
            "output `{output}` of shape {given:?} cannot be carried to input `{input}` of shape {wanted:?}"
        )));
    }
    Ok((to, from))
}

fn input_named(model: &Model, name: &str) -> Result<InputId> {
    let inputs = || model.program().inputs.iter().filter(|(_, input)| !input.is_weight);
    let names = inputs().map(|(_, input)| &input.name);
    let found = inputs().find_map(|(id, input)| (input.name == name).then_some(id));
    found.ok_or_else(|| Error::argument(format!("there is no input `{name}` among [{}]", quoted(names))))
}

fn output_named(model: &Model, name: &str) -> Result<OutputId> {
    let outputs = &model.program().outputs;
    let names = outputs.values().map(|output| &output.name);
    let found = outputs.iter().find_map(|(id, output)| (output.name == name).then_some(id));
    found.ok_or_else(|| Error::argument(format!("there is no output `{name}` among [{}]", quoted(names))))
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("model", &self.model).finish_non_exhaustive()
    }
}
