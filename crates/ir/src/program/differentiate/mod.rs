//! Reverse-mode differentiation, from a program to one that also returns gradients.
//!
//! The backward pass has an *adjoint* for each statement, in reverse order: a map for each map, and for each scan a
//! scan the other way. A *primal* is a forward value as an adjoint reads it, either *saved* by the forward pass or
//! computed again. What is summed over many iterations, such as the gradient of a matrix, stays a list of factors until
//! its value is needed, and so becomes one large [`ListReduction`](super::ListReduction) after the loops. The list
//! levels that such a sum does not run over are *kept*. A *chunk* is the steps between two checkpoints.

mod activity;
mod checkpoint;
mod copy;
mod elementwise;
mod layouts;
mod lift;
mod loops;
mod matrix;
mod operations;
mod primals;
mod terms;
mod views;
mod writer;

use std::collections::{BTreeMap, BTreeSet};

pub use self::activity::{smooth_inputs, zeros_can_seed};
use self::checkpoint::SharedGuards;
pub use self::checkpoint::{Cause, Obstacle};
use self::terms::{Cotangent, Term};
use self::writer::Writer;
use super::{Input, InputId, Output, OutputId, Program, Statement, Summand, ValueId, normalize};
use crate::{DType, Extent, SizeId, Verify};

/// Which gradients a program should return.
#[derive(Clone, Debug)]
pub struct Derivative {
    /// The outputs that are differentiated, each with the name of a new input that weighs its numbers, or else with ones.
    pub seeds: Vec<(OutputId, Option<String>)>,
    /// The inputs and weights whose gradients become new outputs of these names.
    pub wanted: Vec<(InputId, String)>,
    /// A size along which only a few states are saved, and all else is computed again.
    pub checkpoint: Option<SizeId>,
}

/// Adds the backward pass to a verified program. Its inputs and outputs keep their ids.
pub fn differentiate(program: &Program, derivative: &Derivative) -> Result<Program, Obstacle> {
    let time = derivative.checkpoint.map(|size| checkpoint::time_of(program, size)).transpose()?;
    let mut program = lift::lift(normalize(program), time.map(Extent::Named)).verified_after("lift");
    let mut shared = SharedGuards::default();
    if let Some(time) = time {
        program = checkpoint::cut(&program, time, &mut shared)?.verified_after("checkpoint");
    }
    let sources = derivative.wanted.iter().map(|&(input, _)| program.inputs[input].value);
    let sources = sources.filter(|&value| program.ty(value).dtype.is_float());
    let sinks = derivative.seeds.iter().map(|&(output, _)| program.outputs[output].value);
    let active = activity::active_values(&program, sources, sinks);
    program.is_gradient = true;
    let mut forward = std::mem::take(&mut program.body);
    let mut pass = Backward {
        out: Writer::new(program),
        active,
        cotangents: BTreeMap::new(),
        adjoint_loops: Vec::new(),
        exact: BTreeSet::new(),
        ahead: Vec::new(),
        shared,
    };
    for (output, name) in &derivative.seeds {
        pass.seed(*output, name.as_deref());
    }
    pass.body(&mut forward);
    for (input, name) in &derivative.wanted {
        let value = pass.take_or_zeros(pass.out.program.inputs[*input].value);
        pass.out.program.outputs.push(Output { name: name.clone(), value });
    }
    Ok(pass.out.finish([pass.ahead, forward].concat()).verified_after("differentiate"))
}

/// The backward pass in the making.
struct Backward {
    out: Writer,
    /// The forward values that lie between a wanted input and a seeded output.
    active: BTreeSet<ValueId>,
    /// What the statements seen so far contribute to the gradient of each forward value.
    cotangents: BTreeMap<ValueId, Cotangent>,
    /// One for each forward loop whose adjoint is being written, outermost first.
    adjoint_loops: Vec<primals::AdjointLoop>,
    /// The forward values that must come back bit for bit, rather than be computed again or rounded.
    exact: BTreeSet<ValueId>,
    /// What the forward pass now needs before it begins.
    ahead: Vec<Statement>,
    shared: SharedGuards,
}

impl Backward {
    fn is_active(&self, value: ValueId) -> bool {
        self.active.contains(&value)
    }

    fn seed(&mut self, output: OutputId, name: Option<&str>) {
        let value = self.out.program.outputs[output].value;
        let mut ty = self.out.ty(value).computed_as();
        // Gradients are floats, even that of integers, which goes nowhere.
        if ty.dtype.is_integer() {
            ty.dtype = DType::F32;
        }
        let seed = match name {
            None => self.out.filled(1.0, &ty),
            Some(name) => {
                let seed = self.out.define(ty);
                self.out.program.values[seed].label.name = Some(name.into());
                self.out.program.inputs.push(Input { name: name.into(), value: seed, is_weight: false });
                seed
            }
        };
        self.contribute(value, seed, &[]);
    }

    /// Writes the adjoints of some statements. Their loops get further results, for what must be saved.
    fn body(&mut self, forward: &mut [Statement]) {
        self.matrix_step(forward);
        for statement in forward.iter_mut().rev() {
            if let Statement::Loop(looped) = statement {
                self.adjoint_of_loop(looped);
                continue;
            }
            let result = statement.results()[0];
            self.out.location = self.out.program.values[result].label.location.clone();
            let Some((gradient, guards)) = self.take_guarded(result) else { continue };
            match statement {
                Statement::Tensor { op, args, .. } => self.operation(op, args, result, gradient, &guards),
                Statement::View { view, args, .. } => self.view(view, args, gradient, &guards),
                &mut Statement::Lookup { list, index, .. } => {
                    let (summand, factors) = (
                        Summand::Scatter(self.out.ty(list).lists.clone()),
                        vec![gradient, self.primal(index)],
                    );
                    self.add_term(list, Term { summand, levels: Vec::new(), factors, guards });
                }
                Statement::ListReduction { .. } | Statement::Loop(_) => {
                    unreachable!("only gradients have list reductions")
                }
            }
        }
    }
}
