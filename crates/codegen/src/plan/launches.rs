//! Launches whose sizes are formulas, with the loops and conditions around them, and their expansion into commands.

use super::commands::{Command, Launch, LibraryMatmul};
use super::formula::{Bindings, Formula, VariableId};
use crate::cuda::KernelId;

/// One statement of the host's side of a plan.
#[derive(Clone, Debug)]
pub(crate) enum HostStatement {
    /// Left out if it has no blocks.
    Launch {
        kernel: KernelId,
        blocks: Formula,
        integers: Vec<Formula>,
    },
    /// The template with these rows and batches. Left out if it has no batches.
    Matmul {
        template: LibraryMatmul,
        rows: Formula,
        batches: [Formula; 2],
    },
    Let {
        variable: VariableId,
        value: Formula,
    },
    If {
        condition: Formula,
        then: Vec<Self>,
        otherwise: Vec<Self>,
    },
    /// A loop over `[from, to, by]`, which the host unrolls.
    For {
        variable: VariableId,
        range: [Formula; 3],
        body: Vec<Self>,
    },
    /// As [`Command::Repeat`].
    Repeat {
        times: Formula,
        body: Vec<Self>,
    },
}

/// Appends the commands of some statements.
pub(super) fn expand(statements: &[HostStatement], bindings: &mut Bindings, commands: &mut Vec<Command>) {
    for statement in statements {
        match statement {
            HostStatement::Launch { kernel, blocks, integers } => {
                let blocks = bindings.count(blocks);
                if blocks > 0 {
                    let integers = integers.iter().map(|integer| bindings.integer(integer)).collect();
                    commands.push(Command::Launch(Launch { kernel: *kernel, blocks, integers }));
                }
            }
            HostStatement::Matmul { template, rows, batches: [first, end] } => {
                let (rows, batches) = (bindings.count(rows), bindings.count(first)..bindings.count(end));
                if !batches.is_empty() {
                    commands.push(Command::Matmul(LibraryMatmul { rows, batches, ..template.clone() }));
                }
            }
            HostStatement::Let { variable, value } => bindings.set(*variable, bindings.value(value)),
            HostStatement::If { condition, then, otherwise } => {
                expand(if bindings.value(condition) != 0 { then } else { otherwise }, bindings, commands)
            }
            HostStatement::For { variable, range: [from, to, by], body } => {
                for index in (bindings.value(from)..bindings.value(to)).step_by(bindings.count(by)) {
                    bindings.set(*variable, index);
                    expand(body, bindings, commands);
                }
            }
            HostStatement::Repeat { times, body } => {
                let mut repeated = Vec::new();
                expand(body, bindings, &mut repeated);
                commands.push(Command::Repeat { times: bindings.count(times), body: repeated });
            }
        }
    }
}

/// The statements, and all those inside them.
pub(super) fn flattened(statements: &[HostStatement]) -> Vec<&HostStatement> {
    let each = statements.iter().flat_map(|statement| {
        let inner = match statement {
            HostStatement::If { then, otherwise, .. } => [flattened(then), flattened(otherwise)].concat(),
            HostStatement::For { body, .. } | HostStatement::Repeat { body, .. } => flattened(body),
            _ => Vec::new(),
        };
        [statement].into_iter().chain(inner)
    });
    each.collect()
}
