//! The form in which a model's linear matrix states run in chunks.

use std::sync::Arc;

use wavefold_codegen::{Plan, Request, Strategy, carries_matrix, separate_matrix_states, with_alternatives};
use wavefold_ir::Precision;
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
        if option_against_chunks(request).is_none() { self.chunked_schedule() } else { self.schedule() }
    }

    /// Why the planner was offered no chunks, in words that follow "because". None if it was, or if nobody would wonder.
    pub(crate) fn reason_against_chunks(&self, plan: &Plan) -> Option<&'static str> {
        let is_linear = !self.chunked_schedule().alternatives.is_empty();
        match option_against_chunks(&plan.request) {
            Some(reason) => is_linear.then_some(reason),
            None => {
                let is_tiled =
                    plan.work().iter().any(|work| work.is_recurrent && work.layout.generator == "tile");
                (!is_linear && is_tiled && carries_matrix(&self.schedule().nests)).then_some(
                    "its step was not recognised as scaling its rows, adding outer products and reading it",
                )
            }
        }
    }
}

fn option_against_chunks(request: &Request) -> Option<&'static str> {
    if request.is_step_by_step {
        Some("`step_by_step` rules that out")
    } else if request.strategy != Strategy::Auto {
        Some("another strategy was asked for")
    } else {
        (!matches!(request.precision, Precision::F16 | Precision::Bf16)).then_some("that needs f16 or bf16")
    }
}
