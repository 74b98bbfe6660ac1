//! The form in which a model's linear matrix states run in chunks.

use std::sync::Arc;

use wavefold_codegen::{Request, separate_matrix_states, with_alternatives};
use wavefold_ir::program::{Derivative, Program, differentiate};
use wavefold_ir::schedule::Schedule;

use super::Model;

/// The states are found before differentiation, so a gradient keeps what it was made of.
pub(super) struct Primal {
    program: Arc<Program>,
    derivative: Derivative,
}

impl Model {
    /// The model whose program is that `gradient`, which `derivative` has made of this one's.
    pub(crate) fn with_gradient(&self, gradient: Program, derivative: Derivative) -> Self {
        let primal = Primal { program: self.program.clone(), derivative };
        Self { primal: Some(primal.into()), ..self.with_program(gradient) }
    }

    /// The same function, with a scan of its own for each linear matrix state. None if it has no such state.
    pub(crate) fn separated_program(&self) -> Option<Program> {
        let Some(primal) = &self.primal else { return separate_matrix_states(&self.program) };
        // Checkpoints would cut into those scans.
        primal.derivative.checkpoint.is_none().then_some(())?;
        let gradient = differentiate(&separate_matrix_states(&primal.program)?, &primal.derivative).ok()?;
        Some(Program { split: self.program.split, ..gradient })
    }

    /// The schedule with its alternatives, which only the 16-bit precisions can use.
    pub(crate) fn chunked_schedule(&self) -> &Arc<Schedule> {
        self.chunked_schedule.get_or_init(|| match self.separated_program() {
            Some(separated) => Arc::new(with_alternatives(self.schedule(), &separated)),
            None => self.schedule().clone(),
        })
    }

    /// The schedule that a GPU's plans are made of.
    pub(crate) fn schedule_for(&self, request: &Request) -> &Arc<Schedule> {
        if request.allows_chunks() { self.chunked_schedule() } else { self.schedule() }
    }
}
