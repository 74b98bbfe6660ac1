//! Saves a large state only at checkpoints, where a call on the CPU would otherwise fill the memory with it. A GPU's
//! kernels do that by themselves.

use wavefold_ir::program::{Program, Statement, ValueId};
use wavefold_ir::{Extent, Sizes};

use super::Interface;
use crate::{Gradient, Model};

/// A state is large if it has so many times the numbers that a step reads and returns, as a matrix for each head does.
const LEAST_RATIO: usize = 4;
/// Up to so many numbers, saving it at every step is faster than computing it twice.
const MOST_SAVED: usize = 1 << 26;

/// How to make the same gradient with checkpoints.
pub(super) struct Checkpoints {
    forward: Model,
    gradient: Gradient,
    /// The state's numbers, and the loops around them. The last is time.
    numbers: usize,
    loops: Vec<Extent>,
}

impl Checkpoints {
    /// None unless the model has a large state.
    pub fn new(forward: &Model, gradient: Gradient) -> Option<Self> {
        let (program, mut loops) = (forward.program(), Vec::new());
        let numbers = large_state(program, &program.body, &mut loops)?;
        let &Extent::Named(time) = loops.last()? else { return None };
        Some(Self {
            forward: forward.clone(),
            gradient: gradient.checkpoint_over(&program.sizes[time]),
            numbers,
            loops,
        })
    }

    pub fn are_needed(&self, sizes: &Sizes) -> bool {
        self.loops.iter().map(|extent| extent.get(sizes)).fold(self.numbers, usize::saturating_mul)
            > MOST_SAVED
    }
}

impl Interface {
    /// The same arrays and passes with checkpoints, if the model allows them.
    pub(super) fn with_checkpoints(&self) -> Option<Self> {
        let Checkpoints { forward, gradient, .. } = self.checkpoints.as_ref()?;
        let model = forward.gradient(gradient).ok()?;
        let model =
            model.with_program(Program { split: self.model.program().split, ..model.program().clone() });
        let (inputs, outputs, backward) = (self.inputs.clone(), self.outputs.clone(), self.backward.clone());
        Some(Self { model, inputs, outputs, backward, checkpoints: None })
            .filter(|it| it.is_split() == self.is_split())
    }
}

/// The numbers of the first one. It adds the extents of its scan and of the loops around that.
fn large_state(program: &Program, body: &[Statement], loops: &mut Vec<Extent>) -> Option<usize> {
    let numbers = |value: ValueId| program.ty(value).shape.elements();
    body.iter().find_map(|statement| {
        let Statement::Loop(looped) = statement else { return None };
        let state: usize = looped.carries.iter().map(|carry| numbers(carry.current)).sum();
        let step: usize = looped.reads.iter().chain(&looped.results).map(|list| numbers(list.element)).sum();
        let found =
            if state > LEAST_RATIO * step { state } else { large_state(program, &looped.body, loops)? };
        loops.insert(0, looped.extent);
        Some(found)
    })
}
